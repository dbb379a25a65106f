"""The base of all surrogates whose mean is a network trained by gradient descent."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor, nn

from botorch_opuq.data.blocks import expand_blocks
from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.pod import compute_pod
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.data.transforms import AffineScaler
from botorch_opuq.networks.base import Architecture, get_default_learning_rate
from botorch_opuq.networks.conv_deeponet import ConvDeepONet
from botorch_opuq.networks.deeponet import DeepONet, DeepONetModule
from botorch_opuq.networks.fno import FNO
from botorch_opuq.networks.log_std_networks import MeanLogStdNetwork
from botorch_opuq.networks.pod_deeponet import PODDeepONet, PODDeepONetModule
from botorch_opuq.networks.user_module import UserModuleConfig, UserModuleWrapper
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.surrogates.base import Surrogate
from botorch_opuq.surrogates.imputation_error import ImputationError
from botorch_opuq.surrogates.run_completion import complete_runs
from botorch_opuq.training.adam import Adam
from botorch_opuq.training.cuda_graphs import allow_cuda_graphs
from botorch_opuq.training.losses import compute_relative_l2_loss, downweight_noisy_errors
from botorch_opuq.utils.chunking import iterate_chunks

NetworkFunction: TypeAlias = Callable[[Tensor], Tensor | tuple[Tensor, ...]]
"""Maps a batch of inputs to the mean, or to the mean and the log standard deviation."""

_CUDA_GRAPH_ARCHITECTURES = (PODDeepONet, DeepONet, ConvDeepONet, FNO)
"""Exactly these types are known to be safe to capture. A subclass may run arbitrary code."""


@dataclass(frozen=True)
class _NetworkConstants:
    """Empirical settings of the network surrogates."""

    # Rough activation counts, which only determine chunk sizes.
    activations_per_input_value: int = 32
    activations_per_scattered_value: int = 64
    # A warm start trains for this multiple of the fraction of runs that are new, within limits.
    warm_start_step_multiplier: int = 2
    min_warm_start_step_fraction: float = 0.1
    # A user's module counts as pretrained if it explains over half of the output variance on a
    # few runs, which a randomly initialised module does not.
    max_pretrained_error: float = 0.5
    pretrained_check_runs: int = 16
    # Beyond this many standard deviations from an imputed value, the target was precise enough to
    # be trained on, so the deviation is the network's ordinary error.
    max_deviation: float = 3.0


_CONSTANTS = _NetworkConstants()


class NetworkOutput(NamedTuple):
    """A network's flat prediction.

    Attributes:
        mean: `... x m`.
        log_std: `... x t`, each value for `m / t` consecutive outputs; or None.
    """

    mean: Tensor
    log_std: Tensor | None = None


class NetworkSurrogate(Surrogate):
    """Networks that train in float32 on standardised values, and predict in the data's dtype.

    Args:
        layouts: The layouts of the inputs and outputs.
        architecture: Builds each network.
        training_config: The optimiser settings, or None for the defaults.
        buffer_names: The buffers of the subclass.
        network_count: The number of networks.
        predicts_std: Whether the networks also output a log standard deviation.

    Attributes:
        networks: One network, or the members of an ensemble.
        input_scaler, output_scaler: Standardise the values. Fields have one center and scale per
            channel, so that the units do not depend on the position.
        uses_original_units: Non-empty if a user's module bypasses the scalers, because it is
            frozen or pretrained.
        training_run_count: The number of runs in the last fit.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "network_surrogate",
        1,
        tensors={
            **Surrogate.base_tensors,
            "uses_original_units": TensorSchema("uses_original_units", "1"),
            "training_run_count": TensorSchema("training_run_count", ""),
        },
        children={
            "networks": "networks",
            "imputation_error": "imputation_error",
            "input_scaler": "input_scaler",
            "output_scaler": "output_scaler",
        },
    )
    supports_warm_start = True

    uses_original_units: Tensor
    training_run_count: Tensor

    def __init__(
        self,
        layouts: OperatorLayouts,
        architecture: Architecture,
        training_config: Adam | None,
        *buffer_names: str,
        network_count: int = 1,
        predicts_std: bool = False,
    ) -> None:
        super().__init__(layouts, "uses_original_units", "training_run_count", *buffer_names)
        self.training_config = training_config or Adam()
        if self.training_config.rate is None:
            default_rate = get_default_learning_rate(architecture)
            self.training_config = replace(self.training_config, rate=default_rate)
        self.is_frozen = isinstance(architecture, UserModuleConfig) and architecture.frozen
        self._supports_cuda_graphs = type(architecture) in _CUDA_GRAPH_ARCHITECTURES
        self._warm_start_step_fraction = 1.0
        with torch.device("cpu"):
            networks = [
                architecture.build(layouts.inputs, layouts.outputs, sigma=predicts_std)
                for _ in range(network_count)
            ]
        self.networks = nn.ModuleList(networks).requires_grad_(False).eval()
        self.input_scaler = AffineScaler()
        self.output_scaler = AffineScaler()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self.is_fitted:
            self.networks.to(self.noise_variance.dtype)

    def train(self, mode: bool = True) -> Self:
        """Ignore `mode`: the networks are in training mode only during `fit`."""
        return self

    @property
    def elements_per_input(self) -> int:
        input_count = math.prod(self.layouts.inputs.shape)
        output_count = len(self.networks) * self.layouts.outputs.size
        output_count += self.imputation_error.elements_per_input
        return _CONSTANTS.activations_per_input_value * input_count + output_count

    def fit(self, runs: TrainingTensors, previous: Surrogate | None) -> None:
        runs, imputation_error, error_rows = complete_runs(runs, self.layouts)
        self._initialize_fit(runs, previous)
        self.imputation_error = ImputationError().to(error_rows.device)
        self._fit_networks(runs, is_warm_start=previous is not None)
        if self._has_external_std:
            return
        # An uncertain imputation hardly constrains the networks, so their deviation is an error.
        for chunk in iterate_chunks(len(error_rows), self.elements_per_input):
            rows = error_rows[chunk]
            deviations = self.predict_distribution(runs.inputs[rows]).mean - runs.outputs[rows]
            stds = imputation_error.stds[chunk]
            stds.hypot_(deviations.abs().minimum(_CONSTANTS.max_deviation * stds))
        self.imputation_error = imputation_error

    @property
    def _has_external_std(self) -> bool:
        """Whether σ is independent of the training runs, and so of their missing values."""
        return False

    @abstractmethod
    def _fit_networks(self, runs: TrainingTensors, *, is_warm_start: bool) -> None:
        """Train the initialised networks on runs with finite outputs, and call `_finalize_fit`."""

    def build_point_predictor(self, inputs: Tensor) -> Callable[[Tensor], Tensor] | None:
        evaluators = [
            network.build_point_evaluator(self._scale_inputs(inputs))
            for network in self.networks
            if isinstance(network, DeepONetModule)
        ]
        if not evaluators or self.layouts.outputs.block_sizes is not None:
            return None
        channel_count = self.layouts.outputs.channel_count
        center, scale = self._get_output_scaling(channel_count)
        if (self.output_scaler.scale.view(channel_count, -1) != scale[:, None]).any():
            return None  # A channel with several scales is defined only at its nodes.

        def predict_mean(points: Tensor) -> Tensor:
            values = torch.stack([evaluate(points)[0] for evaluate in evaluators]).mean(0)
            return center[:, None] + scale[:, None] * values.unflatten(1, (channel_count, -1))

        return predict_mean

    # Prediction

    def _scale_inputs(self, inputs: Tensor) -> Tensor:
        """Standardise `n x p` inputs, and give them the shape and dtype that the networks take."""
        dtype = self.noise_variance.dtype if self.is_fitted else torch.float32
        return self.layouts.inputs.unflatten(self.input_scaler(inputs).to(dtype))

    def _get_output_scaling(self, value_count: int) -> tuple[Tensor, Tensor]:
        """Return the centers and scales of `value_count` values, split evenly over the channels."""
        channel_count = self.layouts.outputs.channel_count
        repeats = value_count // channel_count
        center = self.output_scaler.center.view(channel_count, -1)[:, 0]
        scale = self.output_scaler.scale.view(channel_count, -1)[:, 0]
        return center.repeat_interleave(repeats), scale.repeat_interleave(repeats)

    def _flatten_output(self, output: Tensor) -> Tensor:
        """Flatten each row, and drop the masked values if the row holds the whole grid."""
        layout = self.layouts.outputs
        rows = output.reshape(output.shape[0], -1)
        return layout.drop_masked_values(rows) if rows.shape[1] == math.prod(layout.shape) else rows

    def _call_network(self, network: NetworkFunction, inputs: Tensor) -> NetworkOutput:
        """Evaluate `network` at `n x p` inputs. The mean is in the network's own units."""
        scaled_inputs = self._scale_inputs(inputs)
        if not self.uses_original_units.numel():
            outputs = network(scaled_inputs)
        elif isinstance(network, MeanLogStdNetwork):
            outputs = (
                network.mean_network(self.layouts.inputs.unflatten(inputs)),
                network.log_std_network(scaled_inputs),
            )
        else:
            outputs = network(self.layouts.inputs.unflatten(inputs))
        if not isinstance(outputs, tuple):
            outputs = (outputs,)
        output = NetworkOutput(*map(self._flatten_output, outputs[:2]))
        if output.mean.shape != (inputs.shape[0], self.layouts.outputs.size):
            raise ValueError(
                f"Expected the network to return {len(inputs)} fields of shape "
                f"{self.layouts.outputs.shape}, got {len(output.mean)} rows of "
                f"{output.mean.shape[1]} values. Change its last layer."
            )
        return output

    def _predict_outputs(self, network: NetworkFunction, inputs: Tensor) -> NetworkOutput:
        """Evaluate `network` at `... x p` inputs. The mean is in the user's units."""
        mean, log_std = self._call_network(network, inputs.flatten(0, -2))
        mean = mean.to(torch.promote_types(inputs.dtype, self.noise_variance.dtype))
        if not self.uses_original_units.numel():
            scaler = self.output_scaler
            mean = scaler.center.to(mean).addcmul(mean, scaler.scale.to(mean))
        batch_shape = inputs.shape[:-1]
        return NetworkOutput(
            mean.unflatten(0, batch_shape),
            None if log_std is None else log_std.unflatten(0, batch_shape),
        )

    def _predict_at_observation_points(
        self, network: nn.Module, runs: TrainingTensors, rows: Tensor | slice
    ) -> NetworkOutput:
        """Return the standardised `n x (channels k)` outputs at the points of scattered runs."""
        locations = runs.locations
        assert locations is not None
        if isinstance(network, DeepONetModule):
            scaled_inputs = self._scale_inputs(runs.inputs[rows])
            return NetworkOutput(*network.evaluate_at(scaled_inputs, locations.points[rows]))
        mean, log_std = self._call_network(network, runs.inputs[rows])
        if log_std is not None:
            log_std = locations.interpolate(expand_to_field(log_std, mean), rows)
        if self.uses_original_units.numel():
            mean = self.output_scaler(mean)
        return NetworkOutput(locations.interpolate(mean, rows), log_std)

    def _impute_outputs(self, runs: TrainingTensors) -> TrainingTensors:
        """Return `runs` with whole fields; scattered runs are imputed with the first network."""
        if runs.observed_values is None:
            return runs
        network = self.networks[0]
        value_count = runs.observed_values.shape[1]
        center, scale = self._get_output_scaling(value_count)

        def predict_chunk(chunk: slice) -> tuple[Tensor, Tensor]:
            point_values = self._predict_at_observation_points(network, runs, chunk).mean
            fields = self._predict_outputs(network, runs.inputs[chunk]).mean
            return fields, center + scale * point_values

        point_elements = _CONSTANTS.activations_per_scattered_value * value_count
        return runs.impute_outputs(predict_chunk, self.elements_per_input + point_elements)

    # Training

    def _initialize_fit(self, runs: TrainingTensors, previous: Surrogate | None) -> None:
        """Set the scalers and the initial weights, from `previous` if there is one."""
        if previous is not None:
            self._load_warm_start(previous, len(runs))
        device = runs.outputs.device
        self.training_run_count = torch.tensor(len(runs), device=device)
        self.to(device)
        self.networks.float()
        if previous is None:
            input_block_count = self.layouts.input_channel_count or self.layouts.inputs.size
            self.input_scaler.fit(runs.inputs, input_block_count)
            self.output_scaler.fit(runs.outputs, self.layouts.scale_block_sizes)
            self._initialize_user_modules(runs)
            self._initialize_pod_trunks(runs)

    def _load_warm_start(self, previous: Surrogate, run_count: int) -> None:
        """Copy the state of `previous`, and shorten the default schedule if few runs are new."""
        self.load_state_dict(previous.state_dict())
        self.noise_variance = self.noise_variance[:0]
        if self.training_config.epochs is None:
            new_run_fraction = 1 - int(self.training_run_count) / run_count
            step_fraction = _CONSTANTS.warm_start_step_multiplier * new_run_fraction
            step_fraction = max(step_fraction, _CONSTANTS.min_warm_start_step_fraction)
            self._warm_start_step_fraction = min(step_fraction, 1)

    def _initialize_user_modules(self, runs: TrainingTensors) -> None:
        """Choose the units of a user's module, and reinitialise all copies except the first."""
        wrappers = [module for module in self.modules() if isinstance(module, UserModuleWrapper)]
        if not wrappers:
            return
        self.uses_original_units = runs.outputs.new_ones(1)
        stride = math.ceil(len(runs) / _CONSTANTS.pretrained_check_runs)
        rows = torch.arange(len(runs), device=runs.outputs.device)[::stride]
        errors, _ = self._compute_errors(self.networks[0], runs, rows)
        is_pretrained = errors.square().mean() < _CONSTANTS.max_pretrained_error
        if not (self.is_frozen or is_pretrained):
            self.uses_original_units = runs.outputs.new_ones(0)
        for wrapper in wrappers[1:]:
            wrapper.reinitialize_weights()

    def _initialize_pod_trunks(self, runs: TrainingTensors) -> None:
        """Set the trunks of POD-DeepONets to the POD modes, scaled by their standard deviations."""
        networks = [module for module in self.modules() if isinstance(module, PODDeepONetModule)]
        if not networks:
            return
        pod = compute_pod(runs.outputs, self.layouts.scale_block_sizes, len(networks[0].trunk))
        mode_stds = pod.coefficients.square().mean(0).sqrt()[:, None]
        modes = mode_stds * pod.basis * pod.scale / self.output_scaler.scale
        for network in networks:
            network.set_trunk(self.output_scaler(pod.center), modes)

    def _finalize_fit(self, runs: TrainingTensors) -> None:
        """Cast the networks to the data's dtype, and mark the surrogate as fitted."""
        self.networks.to(runs.outputs.dtype)
        self.noise_variance = runs.outputs.new_zeros(self.layouts.outputs.size)

    def _compute_errors(
        self, network: nn.Module, runs: TrainingTensors, rows: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the standardised errors at the observed values of `rows`, and the log std.

        The errors at imputed values are downweighted, and those at missing points are 0.
        """
        if runs.observed_values is not None:
            mean, log_std = self._predict_at_observation_points(network, runs, rows)
            center, scale = self._get_output_scaling(runs.observed_values.shape[1])
            targets = (runs.observed_values[rows] - center) / scale
            is_observed = ~targets.isnan()
            # The factors preserve each run's mean square over its observed values.
            observed_fractions = is_observed.float().mean(1, keepdim=True)
            factors = observed_fractions.rsqrt().where(is_observed, 0)
            return (mean - targets.nan_to_num()).float() * factors, log_std
        mean, log_std = self._call_network(network, runs.inputs[rows])
        # Indexing with a tensor copies, so the in-place operations leave `runs` unchanged.
        targets = runs.outputs[rows]
        scale = self.output_scaler.scale.to(targets)
        if self.uses_original_units.numel():
            errors = ((mean - targets) / scale).float()
        else:
            targets.sub_(self.output_scaler.center.to(targets)).div_(scale)
            errors = mean - targets.to(mean)
        if runs.error_variances is not None:
            target_variances = runs.error_variances[rows] / self.output_scaler.scale.square()
            errors = downweight_noisy_errors(errors, target_variances.float())
        return errors, log_std

    def _compute_channel_weights(self, runs: TrainingTensors) -> Tensor | None:
        """Return `m` weights under which all channels count equally; None for equal sizes."""
        sizes = self.layouts.scale_block_sizes
        if len(set(sizes)) == 1:
            return None
        weights = [sum(sizes) / (len(sizes) * size) for size in sizes]
        return expand_blocks(runs.outputs.new_tensor(weights, dtype=torch.float32), sizes)

    def _standardize_noise(self, runs: TrainingTensors, rows: Tensor) -> Tensor | None:
        """Return the known noise variances of `rows` in standardised units, if any."""
        if runs.noise_variances is None:
            return None
        scale = self.output_scaler.scale
        if runs.observed_values is not None:
            _, scale = self._get_output_scaling(runs.observed_values.shape[1])
        return (runs.noise_variances[rows] / scale**2).float()

    def _train_network(
        self,
        network: nn.Module,
        compute_loss: Callable[[Tensor], Tensor],
        rows: Tensor,
        schedule_fraction: float = 1.0,
    ) -> None:
        """Minimise a loss over the parameters of `network` that are not frozen.

        Args:
            network: Trained in place.
            compute_loss: Maps a batch of row indices to a scalar.
            rows: The indices of the training runs.
            schedule_fraction: Scales both the step count and the learning rate.
        """
        if self.is_frozen:
            if not isinstance(network, MeanLogStdNetwork):
                return
            network = network.log_std_network
        network.train()
        with allow_cuda_graphs(self._supports_cuda_graphs):
            self.training_config.minimize_loss(
                network.parameters(),
                compute_loss,
                rows,
                step_fraction=schedule_fraction * self._warm_start_step_fraction,
                learning_rate_factor=schedule_fraction * self._warm_start_step_fraction**0.5,
            )
        network.eval()

    def _train_mean(self, network: nn.Module, runs: TrainingTensors) -> None:
        """Train `network` on all runs with the relative L2 loss."""
        relative_norms = runs.compute_relative_norms(self.layouts.scale_block_sizes)
        channel_weights = self._compute_channel_weights(runs)

        def compute_loss(rows: Tensor) -> Tensor:
            errors, _ = self._compute_errors(network, runs, rows)
            noise_variances = self._standardize_noise(runs, rows)
            return compute_relative_l2_loss(
                errors, noise_variances, relative_norms[rows], channel_weights
            )

        all_rows = torch.arange(len(runs), device=runs.inputs.device)
        self._train_network(network, compute_loss, all_rows)


def expand_to_field(values: Tensor, field: Tensor) -> Tensor:
    """Repeat each value over consecutive entries of a field.

    Args:
        values: `... x t`, where `t` divides `m`.
        field: `... x m`. Only its size is used.

    Returns:
        `... x m`.
    """
    repeats = field.shape[-1] // values.shape[-1]
    return values[..., None].expand(*values.shape, repeats).flatten(-2)
