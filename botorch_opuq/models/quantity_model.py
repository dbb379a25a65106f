"""The BoTorch model of scalar quantities of a field."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from botorch.sampling import MCSampler
from torch import Tensor

from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.fields.functionals import (
    Functional,
    LinearFunctional,
    SquaredResiduals,
)
from botorch_opuq.fields.quantities import QuantityLike, bind_quantity
from botorch_opuq.models.base import FactoredGaussianModel
from botorch_opuq.models.evaluation_plan import (
    AffineMap,
    EvaluationPlan,
    build_evaluation_plan,
    stack_linear_functionals,
)
from botorch_opuq.models.field_model import FieldModel
from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian
from botorch_opuq.posteriors.output_distribution import OutputDistribution
from botorch_opuq.surrogates.base import Surrogate
from botorch_opuq.utils.autograd import disable_inference_mode
from botorch_opuq.utils.modules import restrict_to_device_transfer

_MIN_VARIANCE = 1e-300
"""Near the smallest normal float64; prevents division by a variance of zero."""
_PROBE_RUN_COUNT = 4
"""The number of training runs at which a user's function is tested for a gradient."""


class _PlanCacheKey(NamedTuple):
    """The state of the field model on which an `EvaluationPlan` depends."""

    surrogate: Surrogate
    state_version: int
    dtype: torch.dtype
    device: torch.device


class QuantityModel(FactoredGaussianModel):
    """A model with one output per quantity. `OperatorModel.quantity` creates one.

    Linear quantities have an exact Gaussian posterior, for which the field is never materialised.
    Nonlinear quantities are computed from samples of the field.

    Args:
        field_model: The model of the field.
        functionals: One function per output, from `... x m` flat fields to `...` values.
    """

    def __init__(self, field_model: FieldModel, functionals: Sequence[Functional]) -> None:
        super().__init__()
        self.field_model = field_model
        self.functionals = tuple(functionals)
        self._plan_cache: tuple[_PlanCacheKey, EvaluationPlan] | None = None

    @classmethod
    @disable_inference_mode()
    def from_quantities(cls, field_model: FieldModel, quantities: Sequence[QuantityLike]) -> Self:
        """Create the model, and validate the quantities by evaluating them on a training field.

        Args:
            field_model: The model of the field.
            quantities: One or more `Quantity` objects or differentiable functions of the field.
        """
        if not quantities:
            raise ValueError(
                "Expected at least one quantity, got none. Pass one such as Integral()."
            )
        layout = field_model.output_layout
        space = field_model.search_space
        model = cls(field_model, [bind_quantity(item, layout, space) for item in quantities])
        model.evaluate_quantities(*field_model.data.get_example_runs(1))
        return model

    @classmethod
    @disable_inference_mode()
    def from_output_indices(cls, field_model: FieldModel, indices: Sequence[int]) -> Self:
        """Create the model of some values of the field.

        Args:
            field_model: The model of the field.
            indices: Indices into the `m` unmasked values.
        """
        weights = torch.zeros(
            len(indices), field_model.num_outputs, dtype=torch.float64, device=field_model.device
        )
        weights[range(len(indices)), list(indices)] = 1
        return cls(field_model, [LinearFunctional(row) for row in weights])

    @property
    def num_outputs(self) -> int:
        return len(self.functionals)

    @property
    def batch_shape(self) -> torch.Size:
        return self.field_model.batch_shape

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The inputs of the field model's runs, as for a GPyTorch model."""
        return self.field_model.train_inputs

    @cached_property
    def is_differentiable(self) -> bool:
        """Whether every quantity has a gradient that a search can follow."""
        with disable_inference_mode():
            runs = self.field_model.data.get_example_runs(_PROBE_RUN_COUNT)
            return all(functional.is_differentiable(*runs) for functional in self.functionals)

    def subset_output(self, idcs: list[int]) -> QuantityModel:
        """Return the model of some of the quantities.

        Args:
            idcs: The indices of the quantities to keep.
        """
        return QuantityModel(self.field_model, [self.functionals[index] for index in idcs])

    def evaluate_quantities(self, values: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Compute the `... x k` quantities of given fields.

        Args:
            values: `... x m` unmasked values.
            inputs: Their `... x d` inputs; required if a quantity is a function of the parameters.
        """
        return _evaluate_functionals(self.functionals, inputs, values)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Ignore dtype casts: analytic acquisition functions cast to the dtype of the candidates.
        template = self.field_model.data.Y[:0]
        if fn(template).device == template.device:
            return self
        return super()._apply(restrict_to_device_transfer(fn), recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plan_cache": None}

    def _get_affine_map(self) -> AffineMap | None:
        """Return the map from the field to the quantities, or None if any is nonlinear."""
        return stack_linear_functionals(self.functionals, self.field_model.device)

    def _predict_outputs(self, X: Tensor, observation_noise: bool) -> OutputDistribution:
        noise_variance = self.field_model.fitted_surrogate.noise_variance
        if observation_noise and bool(noise_variance.any()):
            return self._predict_noisy_outputs(X, noise_variance)
        return self._predict_with_plan(self._get_evaluation_plan(), X)

    def _build_output_predictor(self) -> Callable[[Tensor], OutputDistribution]:
        return partial(self._predict_with_plan, self._get_evaluation_plan())

    def _get_training_data(self) -> TrainingData:
        return self.field_model.data

    def _predict_with_plan(self, plan: EvaluationPlan, X: Tensor) -> OutputDistribution:
        gaussian = plan.predict_distribution(X)
        transform = None
        if plan.functionals is not None:
            transform = self._bind_inputs(plan.functionals, X)
        return OutputDistribution(gaussian, transform, self.num_outputs)

    def _bind_inputs(
        self, functionals: Sequence[Functional], X: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """Return the map from the `... x q x m` values at `X` to their quantities."""
        needs_inputs = any(functional.needs_inputs for functional in functionals)
        inputs = (
            self.field_model.parse_inputs(X).to(self.field_model.device) if needs_inputs else None
        )
        return partial(_evaluate_functionals, functionals, inputs)

    def _predict_noisy_outputs(self, X: Tensor, noise_variance: Tensor) -> OutputDistribution:
        """Predict the quantities of fields whose `m` values have independent noise."""
        affine_map = self._get_affine_map()
        if affine_map is None:
            gaussian = self.field_model.predictor.predict_distribution(X, observation_noise=True)
            return OutputDistribution(
                gaussian, self._bind_inputs(self.functionals, X), self.num_outputs
            )
        gaussian = self._get_evaluation_plan().predict_distribution(X)
        noise_factors = torch.linalg.qr(
            noise_variance.sqrt()[:, None] * affine_map.weights, mode="r"
        ).R
        gaussian = gaussian.replace_noise(torch.ones_like(noise_factors[:, 0]), noise_factors)
        return OutputDistribution(gaussian, None, self.num_outputs)

    def build_residual_function(
        self, x: Tensor, values: Tensor
    ) -> Callable[[Tensor], Tensor] | None:
        """Build the least-squares residuals of the first quantity, for the posterior mean.

        The mean is shifted by a constant field, so that it equals `values` at `x`.

        Args:
            x: One input of size `d`.
            values: The `m` finite values of the run at `x`.

        Returns:
            A differentiable map from `n x d` inputs to `n x k` residuals, or None unless the first
            quantity is a negated sum of squares.
        """
        plan = self._get_evaluation_plan()
        objective = None if plan.functionals is None else plan.functionals[0]
        if not isinstance(objective, SquaredResiduals) or objective.sign > 0:
            return None
        layout = self.field_model.output_layout
        observed_values = (values if values.ndim == 1 else layout.flatten(values)).double()
        if plan.projection is not None:
            observed_values = observed_values @ plan.projection
        bias_correction = observed_values - plan.predict_distribution(x[None].double()).mean

        def compute_residuals(X: Tensor) -> Tensor:
            corrected_mean = plan.predict_distribution(X).mean + bias_correction
            return objective.project(corrected_mean) - objective.target.to(bias_correction)

        return compute_residuals

    def _get_evaluation_plan(self) -> EvaluationPlan:
        """Return the cached plan, rebuilt if the field model was refitted, reloaded or moved."""
        field_model = self.field_model
        surrogate = field_model.fitted_surrogate
        key = _PlanCacheKey(
            surrogate, surrogate.state_version, field_model.dtype, field_model.device
        )
        if self._plan_cache is None or self._plan_cache[0] != key:
            self._plan_cache = (key, build_evaluation_plan(field_model, self.functionals))
        return self._plan_cache[1]

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> Self:  # type: ignore[override]
        """Return a model conditioned on observed values of linear quantities.

        Args:
            X: `batch x k x d` inputs.
            Y: `fantasies x batch x k x num_outputs` values.
            noise: Variances that broadcast to `Y`; by default, the field model's own.
        """
        affine_map = self._get_affine_map()
        if affine_map is None:
            raise NotImplementedError(
                "Expected linear quantities to condition on, got a nonlinear one. Condition the "
                "field model on whole fields, and call quantity() on the result."
            )
        if Y.shape[-2:] != (X.shape[-2], self.num_outputs):
            raise ValueError(
                f"Expected Y of shape ... x {X.shape[-2]} x {self.num_outputs}, got "
                f"{tuple(Y.shape)}. To condition on whole fields, use the field model."
            )
        prior = self.field_model.build_predictor()(X)
        weights, offsets = affine_map
        fields = prior.compute_conditional_mean(weights.to(prior.mean), Y - offsets.to(Y))
        field_noise = None if noise is None else _compute_field_noise(prior, weights, noise)
        field_model = self.field_model.condition_on_observations(X, fields, field_noise)
        return type(self)(field_model, self.functionals)

    def fantasize(
        self, X: Tensor, sampler: MCSampler, observation_noise: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """Return a batch of models, each conditioned on one posterior sample at `X`.

        Args:
            X: `batch x k x d` inputs.
            sampler: Draws the samples: of the quantities if all are linear, or else of the field.
            observation_noise: Noise variances of the quantities, which must then be linear.
            kwargs: Passed to `condition_on_observations`.
        """
        if self._get_affine_map() is not None:
            return super().fantasize(X, sampler, observation_noise, **kwargs)
        if observation_noise is not None:
            raise NotImplementedError(
                "Expected observation_noise=None for a nonlinear quantity, got a tensor, which "
                "does not determine the noise of the field. Fantasize with the field model, and "
                "call quantity() on the result."
            )
        return type(self)(self.field_model.fantasize(X, sampler, **kwargs), self.functionals)


def _evaluate_functionals(
    functionals: Sequence[Functional], inputs: Tensor | None, values: Tensor
) -> Tensor:
    return torch.stack([functional(values, inputs) for functional in functionals], -1)


def _compute_field_noise(
    prior: FactoredGaussian, weights: Tensor, quantity_noise: Tensor
) -> Tensor:
    """Compute field noise variances with the quantities' mean noise-to-signal ratio."""
    quantity_variance = prior.project(weights).mode_variance.clamp_min(_MIN_VARIANCE)
    noise_to_signal_ratio = quantity_noise / quantity_variance
    return noise_to_signal_ratio.mean(-1, keepdim=True) * prior.mode_variance
