"""The prediction interface of a model of a field. The computations are in `inference`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from botorch_opuq.data.dataset import FieldDataset
from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.inference.export import export_program
from botorch_opuq.inference.new_runs import NewRuns, flatten_runs, parse_new_runs
from botorch_opuq.inference.point_prediction import predict_at_points
from botorch_opuq.inference.prediction import (
    OutputValues,
    Prediction,
    predict_coordinates,
    predict_fields,
    predict_mean_fields,
    predict_mean_values,
    predict_values,
)
from botorch_opuq.inference.predictor import FieldPredictor, get_batch_shape
from botorch_opuq.inference.regridding import RegriddingPredictor, needs_regridding
from botorch_opuq.inference.solution import Solution
from botorch_opuq.models.base import FactoredGaussianModel
from botorch_opuq.networks.base import Architecture
from botorch_opuq.posteriors.conditioning import ConditioningData
from botorch_opuq.posteriors.latent_process import LatentProcess
from botorch_opuq.posteriors.output_distribution import OutputDistribution
from botorch_opuq.search_space.space import SearchSpace
from botorch_opuq.surrogates.base import DistributionPredictor, Surrogate
from botorch_opuq.utils.autograd import disable_inference_mode, enable_grad_if_required
from botorch_opuq.utils.devices import check_device_is_supported
from botorch_opuq.utils.modules import replace_children
from botorch_opuq.utils.validation import as_tensor


class FieldModel(FactoredGaussianModel):
    """A BoTorch model with one output for each of a field's `m` unmasked values.

    This is the interface on which `QuantityModel` depends. `OperatorModel` adds construction from
    the user's data, fitting, saving and quantities.

    Args:
        architecture: The network configuration from which `surrogate` was built.
        data: The training data.
        surrogate: The fitted or unfitted surrogate.
    """

    def __init__(
        self, architecture: Architecture, data: TrainingData, surrogate: Surrogate
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.data = data
        self.surrogate = surrogate
        self._observations: tuple[NewRuns, ...] = ()
        self._conditioning_data: tuple[ConditioningData, ...] = ()
        self._shares_modules = False
        self.register_state_dict_post_hook(_make_state_contiguous)

    @property
    def num_outputs(self) -> int:
        return self.output_layout.size

    @property
    def batch_shape(self) -> torch.Size:
        return get_batch_shape(self._conditioning_data)

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The `n x d` inputs of the training runs, followed by any that were conditioned on."""
        blocks = [self.data.X, *(batch.X.to(self.data.X) for batch in self._observations)]
        batch_shape = torch.broadcast_shapes(*(block.shape[:-2] for block in blocks))
        blocks = [block.expand(*batch_shape, -1, -1) for block in blocks]
        return (torch.cat(blocks, -2) if self._observations else self.data.X,)

    @property
    def input_layout(self) -> Layout:
        """The layout of one row of `train_X`."""
        return self.data.input_layout

    @property
    def output_layout(self) -> OutputLayout:
        """The layout of the `m` values of one run."""
        return self.data.output_layout

    @property
    def search_space(self) -> SearchSpace | None:
        """The named parameters, given or inferred from labels; None for unlabelled inputs."""
        return self.data.search_space

    @property
    def domain(self) -> Domain | dict[str, Domain] | None:
        """The domain on which `predict` gives each output: given, or built from the runs."""
        domains = {block.name: block.layout.domain for block in self.output_layout.blocks}
        return domains.get("", {name: domain for name, domain in domains.items() if domain})

    @property
    def dataset(self) -> FieldDataset:
        """The training runs, each with its own points if it has any."""
        return self.data.get_dataset()

    @property
    def device(self) -> torch.device:
        """The device of the training fields and the predictions."""
        return self.data.Y.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the training fields and the predictions."""
        return self.data.Y.dtype

    @property
    def elements_per_input(self) -> int:
        """The approximate number of temporary tensor elements that evaluating one input needs."""
        return self.surrogate.elements_per_input

    @property
    def is_fitted(self) -> bool:
        """Whether the model can predict."""
        return self.surrogate.is_fitted

    @property
    def is_conditioned(self) -> bool:
        """Whether the model is conditioned on observations other than its training data."""
        return bool(self._conditioning_data)

    @property
    def fitted_surrogate(self) -> Surrogate:
        """The surrogate. Raises a `RuntimeError` if it is not fitted."""
        if not self.is_fitted:
            raise RuntimeError(
                "Expected a fitted model, got one that has not been fitted. "
                "Call model.fit(seed=0) first."
            )
        return self.surrogate

    @property
    def predictor(self) -> FieldPredictor:
        """The predictor of the current fit. Raises a `RuntimeError` if there is no fit."""
        return FieldPredictor(self.data, self.fitted_surrogate, self._conditioning_data)

    @property
    def noise_std(self) -> OutputValues:
        """The standard deviation of the observation noise, given or inferred, shaped as a field."""
        std = self.fitted_surrogate.noise_variance.sqrt().to(self.dtype)
        return self.output_layout.unflatten_std(std)

    @property
    def outlier_rows(self) -> list[int]:
        """The indices of the training runs in which the fit found a divergence or a penalty."""
        return self.fitted_surrogate.outlier_rows.tolist()

    def _predict_outputs(self, X: Tensor, observation_noise: bool) -> OutputDistribution:
        gaussian = self.predictor.predict_distribution(X, observation_noise)
        return OutputDistribution(gaussian, None, self.num_outputs)

    def _build_output_predictor(self) -> Callable[[Tensor], OutputDistribution]:
        predict_distribution = self.build_predictor()
        return lambda X: OutputDistribution(predict_distribution(X), None, self.num_outputs)

    def _get_training_data(self) -> TrainingData:
        return self.data

    def parse_inputs(self, X: Any) -> Tensor:
        """Convert inputs in any form of `train_X` to the `... x d` tensor that `posterior` takes.

        Args:
            X: The inputs. Labels are matched with those of `train_X`.
        """
        return self.data.parse_inputs(X)

    def has_training_inputs(self, X: Tensor) -> bool:
        """Return whether the `n x d` inputs `X` are the rows of `train_X`, in their order."""
        return torch.equal(self.data.X.to(X), X)

    def flatten_results(self, X: Any, Y: Any) -> Tensor:
        """Convert further runs to `n x m` values on the model's nodes, NaN where unobserved.

        Args:
            X: `n` inputs, in any form of `train_X`.
            Y: Their results, in any form of `train_Y`.
        """
        return flatten_runs(self.predictor, X, Y).values.to(self.device)

    def condition_on_observations(self, X: Any, Y: Any, noise: Tensor | None = None) -> Self:  # type: ignore[override]
        """Return a model conditioned on further runs, with the same network and error modes.

        Args:
            X: `batch x k x d` inputs, or `k` inputs in any form of `train_X`.
            Y: `fantasies x batch x k x m` flat values, or results in any form of `train_Y`. NaN
                is unobserved.
            noise: Variances that broadcast to `... x k x m`; by default, the model's own.
        """
        observations = parse_new_runs(self.predictor, X, Y, noise)
        self._shares_modules = True
        # Share the child modules but not their registry, so that refitting `self` has no effect.
        conditioned = replace_children(self)
        if observations.X.shape[-2]:
            conditioned._add_observations(observations)
        return conditioned

    def _add_observations(self, observations: NewRuns) -> None:
        X, values, *variances = observations
        noise, errors = (None if item is None else item.to(self.device) for item in variances)
        conditioning_data = ConditioningData.from_observations(
            self.build_predictor()(X), values.to(self.device), noise, errors
        )
        self._observations += (observations,)
        self._conditioning_data += (conditioning_data,)

    def _copy_shared_modules(self) -> None:
        """Stop sharing the child modules with conditioned models, before they are modified."""
        if self._shares_modules:
            self._modules = copy.deepcopy(self._modules)
            self._shares_modules = False

    @disable_inference_mode()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        check_device_is_supported(fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device)
        converted = fn(self.data.Y.new_empty(0))
        if (converted.dtype, converted.device) == (self.dtype, self.device):
            return super()._apply(fn, recurse)
        self._copy_shared_modules()
        super()._apply(fn, recurse)
        all_observations = self._observations
        self._observations = ()
        self._conditioning_data = ()
        for observations in all_observations:
            self._add_observations(observations)
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        if self.is_conditioned:
            raise RuntimeError(
                "Expected an unconditioned model for load_state_dict, got a conditioned one. Load "
                "the state into the model from which it was conditioned, and condition it again."
            )
        self._copy_shared_modules()
        super()._load_from_state_dict(*args)

    def predict(
        self,
        X: Any,
        *,
        at: Any = None,
        observation_noise: bool = False,
        domain: Domain | None = None,
    ) -> Prediction:
        """Predict the marginal mean and standard deviation of the outputs.

        The result is differentiable in `X` and `at` if they require gradients.

        Args:
            X: `n` inputs in any form of `train_X`. An FNO also accepts inputs at another
                resolution, and then predicts at that resolution.
            at: `... x dim` points at which to predict, in place of the domain's nodes; a list with
                one array of points per input; or a dict of either by output name.
            observation_noise: Whether `std` includes the observation noise.
            domain: The grid of inputs at another resolution. Required only if it is masked.

        Returns:
            `mean` and `std`, each `n x [channels] x *grid` with zeros at masked points. With `at`,
            each is `n x [channels] x ...`, or a list of `n` tensors if `at` is such a list. For
            named outputs, each is a dict. The `std` of a complex value is `sqrt(E|error|²)`.
        """
        predictor = self.predictor
        if at is None and needs_regridding(predictor, self.architecture, X, domain):
            X = as_tensor(X, "X")
            regridding_predictor = RegriddingPredictor(predictor, tuple(X.shape[1:]), domain)
            with enable_grad_if_required(X):
                return regridding_predictor.predict(X, observation_noise)
        if domain is not None:
            raise ValueError(
                "Expected domain= only for an FNO with a pointwise decoder, one real output and no "
                f"at=, input_map or conditioning, got {domain}. Omit it, and pass points as at=."
            )
        if at is not None:
            return predict_at_points(predictor, self.parse_inputs(X), at, observation_noise)
        return predict_fields(predictor, self.parse_inputs(X), observation_noise)

    def predict_mean(self, X: Any) -> OutputValues:
        """Compute `predict(X).mean` on the training grid, without the cost of `std`.

        Args:
            X: `n` inputs in any form of `train_X`.
        """
        return predict_mean_fields(self.predictor, self.parse_inputs(X))

    def predict_values(self, X: Any, *, observation_noise: bool = False) -> Prediction:
        """Predict the `n x m` flat mean and standard deviation, ordered as in `posterior`.

        Args:
            X: `n` inputs in any form of `train_X`.
            observation_noise: Whether `std` includes the observation noise.
        """
        return predict_values(self.predictor, self.parse_inputs(X), observation_noise)

    def predict_coordinates(self, X: Any) -> OutputValues:
        """Predict the `n x *grid x dim` coordinates of the values of `predict(X)`.

        They are those of `domain`, unless the geometry depends on the input. For named outputs,
        the result is a dict of the outputs that have a domain.

        Args:
            X: `n` inputs in any form of `train_X`.
        """
        return predict_coordinates(self.predictor, self.parse_inputs(X))

    def solution(self, x: Any, *, observation_noise: bool = False) -> Solution:
        """Return the prediction for one input as a function of position, with derivatives.

        Args:
            x: One input, in any form of a row of `train_X`.
            observation_noise: Whether `std` includes the observation noise.
        """
        return Solution(self.predictor, x, observation_noise)

    def export(self) -> torch.export.ExportedProgram:
        """Export `predict` as a `torch.export` program from `n` inputs to `(mean, std)`.

        The program takes a tensor with the dtype and row shape of `train_X`, for any `n`. If a
        geometry moves, `predict_coordinates` is its third result.
        """
        return export_program(self.predictor)

    def get_completed_values(self) -> Tensor:
        """Return the `n x m` training values, with posterior means for all but exact ones."""
        data = self.data
        if bool(self.fitted_surrogate.noise_variance.any()) or data.observation_points is not None:
            return predict_mean_values(self.predictor, data.X)
        # The sum is NaN if any value is, and needs no temporary of the size of the data.
        if not self.outlier_rows and not bool(data.Y.sum().isnan()):
            return data.Y
        is_exact = data.Y.isfinite()
        is_exact[self.outlier_rows] = False
        return data.Y.where(is_exact, predict_mean_values(self.predictor, data.X))

    def get_denoised_fields(self) -> OutputValues:
        """Return `get_completed_values()` in the shapes of `predict(train_X).mean`."""
        return self.output_layout.unflatten(self.get_completed_values())

    def get_search_model(self) -> Self:
        """Return the view of this fit that the default search uses: one with fixed error modes.

        A variance that follows a moving peak raises the sampled maximum at every uncertain input,
        so that expected improvement explores more and converges more slowly.
        """
        surrogate = self.fitted_surrogate.remove_localization()
        if surrogate is self.surrogate or self.is_conditioned:
            return self
        return replace_children(self, surrogate=surrogate)

    def build_predictor(self, weights: Tensor | None = None) -> DistributionPredictor:
        """Build the differentiable map from `... x q x d` inputs to their noiseless distribution.

        Args:
            weights: `m x k` weights, to predict `field @ weights` in place of the field.
        """
        return self.predictor.build_distribution_predictor(weights)

    def compute_total_variance_process(self, X: Tensor) -> LatentProcess:
        """Compute the process whose covariance is the field's, summed over its `m` values.

        Args:
            X: `n x d` inputs.
        """
        return self.predictor.compute_total_variance_process(X)

    def compute_mean_norms(self, X: Tensor) -> Tensor:
        """Compute the `n x channels` Euclidean norms of the posterior mean.

        Args:
            X: `n x d` inputs.
        """
        return self.predictor.compute_mean_norms(X)

    def get_output_basis(self) -> Tensor | None:
        """Return `j x m` fields that span every mean and sample, or None if there are none."""
        return self.predictor.get_output_basis()


def _make_state_contiguous(
    module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object
) -> None:
    """Replace the views in a state dict by contiguous copies, which safetensors requires."""
    for key, value in state_dict.items():
        if key.startswith(prefix) and isinstance(value, Tensor):
            state_dict[key] = value.contiguous()
