"""A network with a log-σ head, trained by the negative log-likelihood and then calibrated."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.pod import POD, compute_pod
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.gp.deep_kernel_gp import DeepKernelGP
from botorch_opuq.gp.kernels import KernelConfig
from botorch_opuq.networks.base import Architecture
from botorch_opuq.networks.log_std_networks import MeanLogStdNetwork
from botorch_opuq.networks.user_module import UserModuleWrapper
from botorch_opuq.posteriors.factored_gaussian import MAX_POINTWISE_MODES, FactoredGaussian
from botorch_opuq.posteriors.latent_process import LatentProcess, RBFProcess, SumProcess
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.surrogates.network_base import NetworkSurrogate, expand_to_field
from botorch_opuq.surrogates.network_calibration import (
    NetworkResiduals,
    calibrate_network_variance,
    estimate_field_error_modes,
)
from botorch_opuq.surrogates.uncertainty import NLL
from botorch_opuq.training.adam import Adam
from botorch_opuq.training.losses import compute_log_std_loss, compute_relative_l2_loss
from botorch_opuq.utils.chunking import iterate_chunks


@dataclass(frozen=True)
class _NLLConstants:
    """Empirical settings of training and calibration."""

    # Every fourth run is held out while there are few, so that calibration has several, and every
    # eighth after that. The second set is a subset of the first.
    dense_holdout_period: int = 4
    sparse_holdout_period: int = 8
    min_runs_for_sparse_holdout: int = 40
    # The σ loss has a small weight, so that layers shared with the mean serve the mean.
    log_std_loss_weight: float = 0.01
    # A short, slow schedule adds the held-out runs without invalidating the calibration.
    fine_tuning_fraction: float = 0.1
    # Prevents overflow: σ is at most about 3,000 standard deviations of the outputs.
    max_log_std: float = 8.0
    # These bound the memory of the calibration, which holds one field per run.
    max_held_out_runs: int = 256
    max_training_runs: int = 96
    max_pod_runs: int = 256
    # The stationary process is correlated over this multiple of the median distance between
    # neighbouring runs.
    lengthscale_per_spacing: int = 2
    # Noise cannot be predicted, so a noise estimate far above the network's error is signal.
    max_noise_to_error_ratio: float = 1.5
    # Limits on the GP's noise floor, relative to the total variance: the minimum keeps the GP
    # from being exact, and the maximum keeps its variance dependent on the distance to the runs.
    min_noise_floor: float = 1e-7
    max_noise_floor: float = 0.01


_CONSTANTS = _NLLConstants()


class NetworkNLLSurrogate(NetworkSurrogate):
    """Predicts `mean(x) + σ(x) * (z(x) @ modes)`.

    Each entry of `z` is the sum of a stationary process, for the error that remains at the
    training runs, and a GP posterior, whose variance grows away from them.

    Args:
        layouts: The layouts of the inputs and outputs.
        architecture: Builds the network.
        uncertainty: Selects the parts of the method.
        training_config: The optimiser settings, or None for the defaults.

    Attributes:
        modes: The `r x m` error modes, in the user's units.
        mode_variance: Each output's sum of squares over the standardised modes, divided by `m`.
        process_weights, std_exponent, std_limits: See `NetworkVarianceCalibration`.
        lengthscale: That of the stationary process, in scaled inputs.
        uses_module_std: Non-empty if σ is the one that a frozen user's module returns.
        gp: Provides only a variance. None without `uncertainty.last_stage`.
        warm_start_network: The network before fine-tuning on the held-out runs. A warm start
            continues from it, so that those runs remain held out.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "network_nll",
        1,
        tensors={
            **NetworkSurrogate.schema.tensors,
            "modes": TensorSchema("modes", "r m"),
            "process_weights": TensorSchema("process_weights", "2"),
            "lengthscale": TensorSchema("lengthscale", ""),
            "mode_variance": TensorSchema("mode_variance", "m"),
            "std_exponent": TensorSchema("std_exponent", ""),
            "std_limits": TensorSchema("std_limits", "2"),
            "uses_module_std": TensorSchema("uses_module_std", "1", is_optional=True),
        },
        children={
            **NetworkSurrogate.schema.children,
            "gp": "gp",
            "warm_start_network": "warm_start_network",
        },
    )

    modes: Tensor
    process_weights: Tensor
    lengthscale: Tensor
    mode_variance: Tensor
    std_exponent: Tensor
    std_limits: Tensor
    uses_module_std: Tensor

    def __init__(
        self,
        layouts: OperatorLayouts,
        architecture: Architecture,
        uncertainty: NLL,
        training_config: Adam | None,
    ) -> None:
        super().__init__(
            layouts,
            architecture,
            training_config,
            "modes",
            "process_weights",
            "lengthscale",
            "mode_variance",
            "std_exponent",
            "std_limits",
            "uses_module_std",
            predicts_std=uncertainty.head,
        )
        self.uncertainty = uncertainty
        self.gp = DeepKernelGP(KernelConfig(use_features=False)) if uncertainty.last_stage else None
        self.warm_start_network = copy.deepcopy(self.networks[0]) if uncertainty.calibrate else None

    @property
    def elements_per_input(self) -> int:
        if self.gp is None or not self.gp.is_fitted:
            return super().elements_per_input
        return super().elements_per_input + self.gp.elements_per_input

    @property
    def _has_external_std(self) -> bool:
        return self.uses_module_std.numel() > 0

    def predict_distribution(self, inputs: Tensor) -> FactoredGaussian:
        mean, log_std = self._predict_outputs(self.networks[0], inputs)
        scale = None
        if self._has_external_std:
            scale = self._predict_module_std(inputs).to(mean)
        elif log_std is not None:
            scale = expand_to_field(self._compute_calibrated_std(log_std.to(mean)), mean)
        process = self._build_latent_process(inputs)
        distribution = FactoredGaussian(mean, process, self.modes, self.modes[:0], scale)
        return self.imputation_error.add_to_distribution(distribution, inputs)

    def compute_total_variance_process(self, inputs: Tensor) -> tuple[LatentProcess, Tensor]:
        if self._has_external_std:
            variances = torch.cat(
                [
                    (self._predict_module_std(inputs[chunk]) / self.output_scaler.scale)
                    .square()
                    .mean(1)
                    for chunk in iterate_chunks(len(inputs), self.elements_per_input)
                ]
            )
            return self._build_latent_process(inputs), variances
        if not self.uncertainty.head:
            return self._build_latent_process(inputs), self.mode_variance.sum().expand(len(inputs))
        chunks = iterate_chunks(len(inputs), self.elements_per_input)
        log_stds = torch.cat([self._predict_log_std(inputs[chunk]) for chunk in chunks])
        variances = self._compute_calibrated_std(log_stds.to(self.mode_variance)).square()
        process = self._build_latent_process(inputs)
        return process, variances @ self.mode_variance.view(variances.shape[1], -1).sum(1)

    def _fit_networks(self, runs: TrainingTensors, *, is_warm_start: bool) -> None:
        if self.is_frozen and self._call_user_module(runs.inputs[:2])[1] is not None:
            self._fit_module_std_correlations(runs)
            return
        network = self.networks[0]
        if is_warm_start and self.warm_start_network is not None:
            network.load_state_dict(self.warm_start_network.state_dict())
        rows = torch.arange(len(runs), device=runs.inputs.device)
        is_held_out = _select_held_out_runs(rows) & self.uncertainty.calibrate
        compute_loss = self._build_loss(runs)
        self._train_network(network, compute_loss, rows[~is_held_out])
        noise_variance = self._calibrate_variance(self._impute_outputs(runs), is_held_out)
        if self.warm_start_network is not None:
            self.warm_start_network.load_state_dict(network.state_dict())
            if not self.is_frozen:
                # A separate log-σ network keeps the weights with which it was calibrated.
                if isinstance(network, MeanLogStdNetwork):
                    network = network.mean_network
                self._train_network(network, compute_loss, rows, _CONSTANTS.fine_tuning_fraction)
        self._finalize_fit(runs)
        self.set_noise_variance(noise_variance)

    # Prediction

    def _predict_log_std(self, inputs: Tensor) -> Tensor:
        """Return the `n x t` log σ at `n x p` inputs, skipping a separate mean network."""
        network = self.networks[0]
        if isinstance(network, MeanLogStdNetwork):
            return self._flatten_output(network.log_std_network(self._scale_inputs(inputs)))
        log_std = self._call_network(network, inputs).log_std
        assert log_std is not None
        return log_std

    def _call_user_module(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a frozen module's mean and its own std, if any, at `n x p` inputs."""
        wrapper = next(item for item in self.modules() if isinstance(item, UserModuleWrapper))
        return wrapper.predict_moments(self.layouts.inputs.unflatten(inputs))

    def _predict_module_std(self, inputs: Tensor) -> Tensor:
        """Return a frozen module's own `... x m` std at `... x p` inputs."""
        _, std = self._call_user_module(inputs.flatten(0, -2))
        assert std is not None
        return self._flatten_output(std).unflatten(0, inputs.shape[:-1])

    def _compute_std(self, log_std: Tensor) -> Tensor:
        return log_std.clamp_max(_CONSTANTS.max_log_std).exp() + self.uncertainty.floor

    def _compute_calibrated_std(self, log_std: Tensor) -> Tensor:
        """Return `... x t` values of σ, with their root mean square clamped and exponentiated."""
        std = self._compute_std(log_std)
        level = std.square().mean(-1, keepdim=True).sqrt()
        return std / level * level.clamp(*self.std_limits) ** self.std_exponent

    def _build_latent_process(self, inputs: Tensor) -> LatentProcess:
        stationary_process = RBFProcess(self.input_scaler(inputs) / self.lengthscale)
        terms: list[tuple[Tensor, LatentProcess]] = [(self.process_weights[0], stationary_process)]
        if self.gp is not None and not self._has_external_std:
            terms.append((self.process_weights[1], self.gp.evaluate_at(inputs)))
        return SumProcess(*terms)

    # Training and calibration

    def _fit_module_std_correlations(self, runs: TrainingTensors) -> None:
        """Keep a frozen module's own std, and estimate only the correlations of its errors."""
        runs = self._impute_outputs(runs)
        rows = torch.randperm(len(runs), device=runs.inputs.device)[: _CONSTANTS.max_held_out_runs]
        stds = self._predict_module_std(runs.inputs[rows])
        if not bool(((stds >= 0) & stds.isfinite()).all()):
            raise ValueError(
                "Expected the module's second output to be a finite, non-negative std, got values "
                f"from {float(stds.min()):g} to {float(stds.max()):g}. If it is log σ, return its "
                "exponential."
            )
        errors = (
            self._predict_outputs(self.networks[0], runs.inputs[rows]).mean - runs.outputs[rows]
        )
        # The constant mode is the prior: one run's worth of fully correlated errors.
        modes = torch.ones_like(runs.outputs[:1])
        if self.uncertainty.modes:
            z_scores = (errors / stds).nan_to_num(0, 0, 0).to(modes)
            samples = torch.cat([modes, z_scores])
            eigenvectors = torch.linalg.eigh(samples @ samples.T).eigenvectors.flip(1)
            modes = eigenvectors[:, :MAX_POINTWISE_MODES].T @ samples
        self.modes = normalize(modes, dim=0)
        self.lengthscale = self._estimate_lengthscale(runs.inputs[rows]).to(modes)
        self.process_weights = modes.new_tensor([1, 0])
        self.uses_module_std = modes.new_ones(1)
        self._finalize_fit(runs)

    def _build_loss(self, runs: TrainingTensors) -> Callable[[Tensor], Tensor]:
        """Return the training loss, as a function of a batch of row indices."""
        relative_norms = runs.compute_relative_norms(self.layouts.scale_block_sizes)
        channel_weights = self._compute_channel_weights(runs)
        likelihood = self.uncertainty.distribution
        is_joint = self.uncertainty.head and not self.uncertainty.detach
        if is_joint and runs.error_variances is not None:
            # A jointly trained σ would undo a scaling of the errors, so they count as noise.
            known_noise = 0 if runs.noise_variances is None else runs.noise_variances
            total_variances = runs.error_variances + known_noise
            runs = replace(runs, noise_variances=total_variances, error_variances=None)

        def compute_loss(rows: Tensor) -> Tensor:
            errors, log_std = self._compute_errors(self.networks[0], runs, rows)
            noise_variances = self._standardize_noise(runs, rows)
            if log_std is not None and not self.uncertainty.detach:
                variances = expand_to_field(self._compute_std(log_std).square(), errors)
                if noise_variances is not None:
                    variances = variances + noise_variances
                losses = likelihood.compute_nll(errors, variances)
                return (losses if channel_weights is None else losses * channel_weights).mean()
            mean_loss = compute_relative_l2_loss(
                errors, noise_variances, relative_norms[rows], channel_weights, likelihood
            )
            if log_std is None:
                return mean_loss
            error_norms = torch.linalg.vector_norm(errors.detach().view(*log_std.shape, -1), dim=2)
            rms_errors = error_norms * (log_std.shape[1] / errors.shape[1]) ** 0.5
            log_std_loss = compute_log_std_loss(rms_errors + self.uncertainty.floor, log_std)
            return mean_loss + _CONSTANTS.log_std_loss_weight * log_std_loss

        return compute_loss

    def _calibrate_variance(self, runs: TrainingTensors, is_held_out: Tensor) -> Tensor:
        """Fit the modes and the latent process. Return the `m` inferred noise variances."""
        permutation = torch.randperm(len(runs), device=is_held_out.device)
        held_out_rows = permutation[is_held_out[permutation]][: _CONSTANTS.max_held_out_runs]
        training_rows = permutation[~is_held_out[permutation]][: _CONSTANTS.max_training_runs]
        rows = torch.cat([held_out_rows, training_rows])
        residuals = self._compute_residuals(runs, rows, len(held_out_rows))
        self.lengthscale = self._estimate_lengthscale(runs.inputs[rows]).to(runs.outputs)

        output_scale = self.output_scaler.scale
        inferred_noise = torch.zeros_like(output_scale)
        gp_variances = None
        if self.uncertainty.noise or self.gp is not None:
            channel_sizes = self.layouts.scale_block_sizes
            pod = compute_pod(
                runs.outputs, channel_sizes, MAX_POINTWISE_MODES, _CONSTANTS.max_pod_runs
            )
            if self.uncertainty.noise:
                inferred_noise = self._infer_noise_variance(pod, residuals)
            if self.gp is not None:
                gp_variances = self._fit_gp(self.gp, runs, pod, residuals.training_error)[rows]

        modes = torch.ones_like(residuals.standardized_residuals[:1])
        if self.uncertainty.modes and residuals.standardized_residuals.any():
            modes = estimate_field_error_modes(residuals)
        noise_variance = inferred_noise
        if runs.noise_variances is not None:
            noise_variance = runs.noise_variances[rows[residuals.calibration_rows]].mean(0)
        calibration = calibrate_network_variance(
            residuals,
            modes,
            gp_variances,
            (noise_variance / output_scale**2).mean(),
            self.uncertainty,
            runs.outputs.dtype,
        )
        self.modes = (modes * output_scale).to(runs.outputs)
        self.mode_variance = modes.square().sum(0).to(runs.outputs) / modes.shape[1]
        self.process_weights = calibration.process_weights
        self.std_exponent = calibration.std_exponent
        self.std_limits = calibration.std_limits
        return inferred_noise

    def _compute_residuals(
        self, runs: TrainingTensors, rows: Tensor, held_out_count: int
    ) -> NetworkResiduals:
        """Evaluate the network's errors at `rows`, whose first `held_out_count` are held out."""
        standardized_residuals = rows.new_empty(
            len(rows), runs.outputs.shape[1], dtype=torch.float32
        )
        mean_squared_errors = torch.empty_like(rows, dtype=torch.float64)
        std_levels = torch.ones_like(mean_squared_errors)
        for chunk in iterate_chunks(len(rows), self.elements_per_input):
            errors, log_std = self._compute_errors(self.networks[0], runs, rows[chunk])
            mean_squared_errors[chunk] = errors.square().mean(1) + 1e-30
            if log_std is not None:
                std = self._compute_std(log_std)
                errors = errors / expand_to_field(std, errors)
                std_levels[chunk] = std.square().mean(1).sqrt()
            standardized_residuals[chunk] = errors
        return NetworkResiduals(
            standardized_residuals, mean_squared_errors, std_levels, held_out_count
        )

    def _estimate_lengthscale(self, inputs: Tensor) -> Tensor:
        """Derive the stationary lengthscale from the spacing of `n x p` inputs."""
        scaled_inputs = self.input_scaler(inputs)
        distances = torch.cdist(scaled_inputs, scaled_inputs).fill_diagonal_(torch.inf)
        median_spacing = distances.amin(1).median().nan_to_num(posinf=1.0)
        return _CONSTANTS.lengthscale_per_spacing * median_spacing

    def _infer_noise_variance(self, pod: POD, residuals: NetworkResiduals) -> Tensor:
        """Return the `m` noise variances of the POD's spectrum, or zeros if it shows no noise."""
        noise_variance = pod.noise_estimate.max_variance * pod.scale.square()
        standardized_noise = (noise_variance / self.output_scaler.scale**2).mean()
        max_noise = _CONSTANTS.max_noise_to_error_ratio * residuals.mean_squared_errors.mean()
        if pod.noise_estimate.has_noise_plateau and standardized_noise < max_noise:
            return noise_variance
        return torch.zeros_like(noise_variance)

    def _fit_gp(
        self, gp: DeepKernelGP, runs: TrainingTensors, pod: POD, training_error: Tensor
    ) -> Tensor:
        """Fit and calibrate `gp` on the POD coefficients. Return its `n` LOO variances.

        The network's `training_error` becomes the GP's nugget, because the network still errs
        where the GP alone would be exact.
        """
        noise_floor = training_error * (self.output_scaler.scale / pod.scale).square().sum()
        noise_floor = noise_floor.clamp(_CONSTANTS.min_noise_floor, _CONSTANTS.max_noise_floor)
        loo_errors = gp.fit(
            runs.inputs,
            pod.coefficients,
            noise_floor.expand(len(runs)),
            channel_count=self.layouts.input_channel_count,
        )
        gp.merge_noise_into_nugget()
        calibration = gp.compute_variance_calibration(
            runs.inputs, loo_errors, homoscedastic=not self.uncertainty.head
        )
        gp.set_variance_calibration(calibration)
        return loo_errors.variances * calibration.loo_log_scales.exp()


def _select_held_out_runs(rows: Tensor) -> Tensor:
    """Flag the held-out runs among `rows = arange(n)`.

    The choice depends on the index, so that a warm start has not been trained on these runs.
    """
    period = _CONSTANTS.sparse_holdout_period
    if len(rows) < _CONSTANTS.min_runs_for_sparse_holdout:
        period = _CONSTANTS.dense_holdout_period
    first_index = 1 if len(rows) == 2 else 2
    return rows % period == first_index
