"""The BoTorch model of a simulator that returns a field."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self, get_args

import torch
from torch import Tensor, nn

from botorch_opuq.data.dataset import FieldDataset
from botorch_opuq.data.outliers import OutlierPolicy, OutlierReporter
from botorch_opuq.data.screening import screen_runs
from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.output_schema import DomainLike
from botorch_opuq.fields.quantities import QuantityLike
from botorch_opuq.models.config import ModelConfig, apply_config_defaults
from botorch_opuq.models.field_model import FieldModel
from botorch_opuq.models.input_transform import InputTransformLike, build_parameter_specs
from botorch_opuq.models.model_file import save_model
from botorch_opuq.models.quantity_model import QuantityModel
from botorch_opuq.networks.base import Architecture, uses_function_inputs
from botorch_opuq.networks.user_module import UserModuleConfig
from botorch_opuq.search_space.space import SearchSpaceLike
from botorch_opuq.surrogates.base import Surrogate
from botorch_opuq.surrogates.factory import build_surrogate
from botorch_opuq.surrogates.uncertainty import NLL, Uncertainty
from botorch_opuq.training.adam import Adam
from botorch_opuq.utils.autograd import disable_inference_mode
from botorch_opuq.utils.hashing import compute_row_hashes
from botorch_opuq.utils.seeding import fork_seeded_rng
from botorch_opuq.utils.validation import check_count


class _WarmStartKey(NamedTuple):
    """The properties that a model must share with its warm start."""

    network: Architecture | type[nn.Module]
    uncertainty: Uncertainty
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    output_names: tuple[str, ...]
    channel_sizes: tuple[int, ...]
    reference_nodes: list[int]


class OperatorModel(FieldModel):
    """A neural operator with predictive uncertainty. Its outputs are the `m` unmasked values.

    All data is in the user's units, as tensors or arrays. The model takes its device and dtype
    from `train_Y`. The prediction methods are inherited from `FieldModel`.

    Args:
        network: An architecture, or any module from `n x *input shape` to the field. A module is
            copied, and the original is never modified.
        train_X: `n x d` parameters, or `n x [channels] x *grid` functions. The labels of a
            DataFrame, a dict, a list of dicts or an xarray object name the parameters.
        train_Y: `n x [channels] x *grid` fields, or one result per run: an array, a `Field`, a
            number, or a dict of those. Values may be complex, and NaN or masked if unobserved.
        train_Yvar: Known noise variances: in any form of `train_Y`, one per run, or one for all.
        domain: The trailing axes of `train_Y`, or a dict of them by output name.
        input_domain: The trailing axes of the input functions.
        train_at: The `k x dim` points of each run, whose `[channels] x k` values are in `train_Y`.
            It is equivalent to passing a `Field` per run.
        input_map: A differentiable map from `n x d` parameters to the network's input functions.
        offset: A differentiable map from `n` inputs to a known additive term of their fields.
        uncertainty: `NLL()` by default; or `Ensemble`, `Dropout`, `NoUncertainty`.
        training: The optimiser settings for minibatch training.
        frozen: Add uncertainty to a trained module without changing its weights or its mean.
        search_space: A dict of `Real`, `Integer` and `Categorical` parameters by name.
        input_transform: The default DeepONet's transform of each parameter: "auto" to select it by
            marginal likelihood, "log", "sqrt" or None. Pass one for all parameters, a list with one
            per parameter, or a dict by parameter name. `print(model)` shows the selection.

    Attributes:
        config: The arguments other than the training data.
        model_type: The literal that identifies the class in a model file.
    """

    model_type: ClassVar[str] = "operator_model"

    @disable_inference_mode()
    def __init__(
        self,
        network: Architecture | nn.Module,
        train_X: Any,
        train_Y: Any,
        train_Yvar: Any = None,
        *,
        domain: DomainLike = None,
        input_domain: Domain | None = None,
        train_at: Any = None,
        input_map: Callable[[Tensor], Tensor] | None = None,
        offset: Callable[[Tensor], Any] | None = None,
        uncertainty: Uncertainty | None = None,
        training: Adam | None = None,
        frozen: bool = False,
        search_space: SearchSpaceLike | None = None,
        input_transform: InputTransformLike = "auto",
    ) -> None:
        config = ModelConfig(
            network=network,
            domain=domain,
            input_domain=input_domain,
            input_map=input_map,
            offset=offset,
            uncertainty=uncertainty,
            training=training,
            frozen=frozen,
            search_space=search_space,
            input_transform=input_transform,
        )
        config = apply_config_defaults(config)
        input_domain = config.input_domain
        # Masked input values may be NaN, which no parameter can be.
        has_input_mask = input_map is None and getattr(input_domain, "mask", None) is not None
        dataset = FieldDataset.from_runs(
            train_X,
            train_Y,
            train_Yvar,
            domain=config.domain,
            search_space=config.search_space,
            train_at=train_at,
            infer_labels=not has_input_mask,
        )
        self._initialize(config, TrainingData(dataset, input_domain, input_map, offset))

    def _initialize(self, config: ModelConfig, data: TrainingData) -> None:
        network = config.network
        architecture = (
            UserModuleConfig(network, config.frozen) if isinstance(network, nn.Module) else network
        )
        uncertainty = config.uncertainty or NLL()
        parameters = build_parameter_specs(config.input_transform, data)
        with fork_seeded_rng(0, data.Y.device):
            surrogate = build_surrogate(
                architecture, uncertainty, config.training, data.layouts, parameters
            )
        super().__init__(architecture, data, surrogate.to(data.Y))
        self.config = replace(config, uncertainty=uncertainty)
        self.uncertainty = uncertainty
        self._parameter_specs = parameters

    @classmethod
    def from_config(
        cls,
        config: ModelConfig,
        train_X: Any,
        train_Y: Any,
        train_Yvar: Any = None,
        *,
        train_at: Any = None,
    ) -> Self:
        """Create an unfitted model from a configuration and training data.

        Args:
            config: The network, the domains and the other settings.
            train_X: The inputs; see `OperatorModel`.
            train_Y: Their results.
            train_Yvar: Known noise variances.
            train_at: The points of each run, if `train_Y` holds only values.
        """
        return cls(
            network=config.network,
            train_X=train_X,
            train_Y=train_Y,
            train_Yvar=train_Yvar,
            domain=config.domain,
            input_domain=config.input_domain,
            train_at=train_at,
            input_map=config.input_map,
            offset=config.offset,
            uncertainty=config.uncertainty,
            training=config.training,
            frozen=config.frozen,
            search_space=config.search_space,
            input_transform=config.input_transform,
        )

    @classmethod
    @disable_inference_mode()
    def from_dataset(cls, config: ModelConfig, dataset: FieldDataset) -> Self:
        """Create an unfitted model of runs that are already parsed.

        Args:
            config: The settings. The dataset supplies the output domains and the parameter names.
            dataset: The runs.
        """
        return cls.from_training_data(
            config, TrainingData(dataset, config.input_domain, config.input_map, config.offset)
        )

    @classmethod
    def from_training_data(cls, config: ModelConfig, data: TrainingData) -> Self:
        """Create an unfitted model without calling the constructor, which would parse `data` again.

        Args:
            config: The settings with which `data` was built.
            data: The training data.
        """
        model = cls.__new__(cls)
        model._initialize(config, data)
        return model

    @property
    def supports_warm_start(self) -> bool:
        """Whether `fit` continues from the weights of a `warm_start` model."""
        return self.surrogate.supports_warm_start

    def can_warm_start_from(self, previous: OperatorModel) -> bool:
        """Return whether `previous` is a valid `warm_start` for `fit`."""
        is_supported = self.supports_warm_start and previous.is_fitted
        return is_supported and previous._get_warm_start_key() == self._get_warm_start_key()

    def fit(
        self,
        seed: int = 0,
        *,
        warm_start: OperatorModel | None = None,
        outliers: OutlierPolicy = "warn",
    ) -> Self:
        """Train on the model's data, in place.

        Args:
            seed: Determines the result. The caller's random state is left unchanged.
            warm_start: A fitted model with the same configuration, trained on the first rows of
                this model's data. Networks trained by Adam continue from its weights, with a new
                optimiser state. The default DeepONet needs none, and always trains from scratch.
            outliers: The treatment of diverged runs and penalty values. `"warn"` ignores them with
                an `OutlierWarning`, `"drop"` ignores them silently, and `"keep"` trains on them.

        Returns:
            The model itself.
        """
        check_count(seed, "seed", minimum=0)
        if outliers not in get_args(OutlierPolicy):
            raise ValueError(
                f"Expected outliers to be one of {get_args(OutlierPolicy)}, got {outliers!r}. Omit "
                "it to ignore diverged runs with a warning."
            )
        if self.is_conditioned:
            raise RuntimeError(
                "Expected an unconditioned model to fit, got a conditioned one. Create a new model "
                "from all runs."
            )
        previous = None if warm_start is None else self._validate_warm_start(warm_start)
        with disable_inference_mode(), torch.no_grad(), fork_seeded_rng(seed, self.device):
            runs = screen_runs(
                self.data,
                drop_outliers=outliers != "keep",
                split_channels=not uses_function_inputs(self.architecture),
            )
            if outliers == "warn":
                OutlierReporter().report_new_runs("training rows", runs.outlier_rows)
            tensors, replicate_variance = runs.tensors.merge_duplicate_inputs()
            surrogate = build_surrogate(
                self.architecture,
                self.uncertainty,
                self.config.training,
                runs.layouts,
                self._parameter_specs,
            )
            surrogate.to(tensors.outputs).fit(tensors, previous)
            surrogate.requires_float64 = tensors.outputs.new_ones(int(runs.requires_float64))
            surrogate.outlier_rows = self.data.Y.new_tensor(runs.outlier_rows, dtype=torch.long)
        if replicate_variance is not None:
            surrogate.set_noise_variance(replicate_variance)
        self.surrogate = surrogate
        return self

    def _get_warm_start_key(self) -> _WarmStartKey:
        network = self.config.network
        return _WarmStartKey(
            network=type(network) if isinstance(network, nn.Module) else network,
            uncertainty=self.uncertainty,
            input_shape=self.data.layouts.inputs.shape,
            output_shape=self.data.layouts.outputs.shape,
            output_names=self.output_layout.names,
            channel_sizes=self.output_layout.channel_sizes,
            reference_nodes=[
                int(compute_row_hashes(block.layout.domain.nodes.reshape(1, -1)))
                for block in self.output_layout.blocks
                if block.domain_source == "derived" and block.layout.domain is not None
            ],
        )

    def _validate_warm_start(self, warm_start: OperatorModel) -> Surrogate:
        """Check that `warm_start` is compatible and fitted, and return its surrogate."""
        expected = self._get_warm_start_key()
        actual = warm_start._get_warm_start_key()
        if actual != expected:
            raise ValueError(
                "Expected warm_start to have this model's network, uncertainty, shapes and nodes "
                f"{tuple(expected)}, got {tuple(actual)}. Fit without warm_start."
            )
        return warm_start.fitted_surrogate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and its training data to one file, which `load` reads.

        Args:
            path: The file to create or replace.
        """
        if self.is_conditioned:
            raise RuntimeError(
                "Expected an unconditioned model to save, got a conditioned one. Save the model "
                "from which it was conditioned."
            )
        save_model(path, self.model_type, self.config, self.data, self.surrogate)

    def quantity(self, *quantities: QuantityLike) -> QuantityModel:
        """Return a BoTorch model with one output per quantity. It reflects this model's later fits.

        Args:
            quantities: `Quantity` objects or differentiable functions of the field, as separate
                arguments or in one list.
        """
        if len(quantities) == 1 and isinstance(quantities[0], list | tuple):
            quantities = tuple(quantities[0])
        return QuantityModel.from_quantities(self, quantities)

    def subset_output(self, idcs: list[int]) -> QuantityModel:
        """Return a model of some values of the field.

        Args:
            idcs: Indices into the `m` unmasked values.
        """
        return QuantityModel.from_output_indices(self, idcs)
