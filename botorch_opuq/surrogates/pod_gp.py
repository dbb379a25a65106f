"""The default surrogate: a POD basis whose coefficients are a deep-kernel GP."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from botorch_opuq.data.blocks import expand_blocks, reduce_blocks
from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.pod import POD, compute_pod
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.gp.cross_fitting import CrossValidationResiduals
from botorch_opuq.gp.deep_kernel_gp import DeepKernelGP
from botorch_opuq.gp.error_modes import ErrorModes
from botorch_opuq.gp.kernels import KernelConfig
from botorch_opuq.gp.means import NeuralMean
from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian, project_modes
from botorch_opuq.posteriors.latent_process import LatentProcess
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.surrogates.base import DistributionPredictor, Surrogate
from botorch_opuq.surrogates.denoising import (
    compute_basis_noise_factors,
    is_spectral_tail_noise,
    shrink_outliers,
)
from botorch_opuq.surrogates.error_localization import ErrorLocalization
from botorch_opuq.surrogates.pod_calibration import PODVarianceCalibration, calibrate_pod_variance
from botorch_opuq.surrogates.run_completion import complete_runs
from botorch_opuq.surrogates.scattered_imputation import impute_fields
from botorch_opuq.surrogates.truncation import TruncationResidual
from botorch_opuq.surrogates.uncertainty import NLL
from botorch_opuq.training.adam import Adam
from botorch_opuq.training.likelihoods import GAUSSIAN
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.modules import replace_children


@dataclass(frozen=True)
class _PODGPConstants:
    """Empirical settings of the fit."""

    # Each step of reweighted least squares costs one GP fit.
    irls_step_count: int = 4
    # A smaller fraction of the variance outside the basis is not worth storing modes for.
    min_truncation_fraction: float = 1e-3


_CONSTANTS = _PODGPConstants()


class PODGPSurrogate(Surrogate):
    """Predicts `center + gp.mean(x) @ mean_basis + z(x) @ error_modes`, plus a shared error.

    Each entry of `z` is an independent copy of the GP's centred posterior. The POD basis is rotated
    and scaled so that the errors along its rows are independent and have the GP's variance. The
    mean basis is therefore the first `r` error modes, and both are views of one buffer.

    Where cross-validation favours it, `localization` rescales the error modes at each input.

    Args:
        layouts: The layouts of the inputs and outputs.
        kernel_config: The terms of the GP's kernel.
        uncertainty: Selects the parts of the method.
        training_config: If given, the GP has a neural mean that is trained with these settings.

    Attributes:
        center: The `m` mean outputs.
        modes: The `r x m` mean basis, followed by any modes of the error outside its span.
        shared_factors: `j x m` factors of the noise that the POD retains from its runs.
        pointwise_variances: The `2 x m` column sums of squares of `modes` and `shared_factors`.
        total_mode_variance: The sum of squares of `modes`, with each channel standardised.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "pod_gp",
        1,
        tensors={
            **Surrogate.base_tensors,
            "center": TensorSchema("center", "m"),
            "modes": TensorSchema("modes", "r m"),
            "shared_factors": TensorSchema("shared_factors", "j m"),
            "pointwise_variances": TensorSchema("pointwise_variances", "2 m"),
            "total_mode_variance": TensorSchema("total_mode_variance", ""),
        },
        children={
            "gp": "gp",
            "imputation_error": "imputation_error",
            "localization": "localization",
        },
    )

    center: Tensor
    modes: Tensor
    shared_factors: Tensor
    pointwise_variances: Tensor
    total_mode_variance: Tensor

    def __init__(
        self,
        layouts: OperatorLayouts,
        kernel_config: KernelConfig,
        uncertainty: NLL,
        training_config: Adam | None,
    ) -> None:
        super().__init__(
            layouts,
            "center",
            "modes",
            "shared_factors",
            "pointwise_variances",
            "total_mode_variance",
        )
        self.gp = DeepKernelGP(kernel_config)
        self.localization = ErrorLocalization()
        self.uncertainty = uncertainty
        self.training_config = training_config

    @property
    def has_fixed_modes(self) -> bool:
        return self.localization.is_empty

    @property
    def mean_basis(self) -> Tensor:
        """The `r x m` fields that the GP's mean coefficients multiply."""
        return self.modes[: self.gp.mode_count]

    @property
    def error_modes(self) -> Tensor:
        """The fields that the latent processes multiply; one row without `uncertainty.modes`."""
        return self.modes if self.uncertainty.modes else self.pointwise_variances[:1].sqrt()

    @property
    def elements_per_input(self) -> int:
        if self.imputation_error.is_empty:
            return self.gp.elements_per_input
        imputation_elements = self.imputation_error.elements_per_input + self.shared_factors.numel()
        return self.gp.elements_per_input + imputation_elements

    # Prediction

    def predict_distribution(self, inputs: Tensor) -> FactoredGaussian:
        distribution = self._build_distribution(
            inputs, self.center, self.mean_basis, self.error_modes, self.shared_factors
        )
        distribution = replace(distribution, squared_norms=self.pointwise_variances)
        return self.imputation_error.add_to_distribution(distribution, inputs)

    def compute_total_variance_process(self, inputs: Tensor) -> tuple[LatentProcess, Tensor]:
        return self.gp.evaluate_at(inputs), self.total_mode_variance.expand(len(inputs))

    def build_predictor(self, weights: Tensor) -> DistributionPredictor:
        """Project the bases once, so that a prediction's cost is independent of the field size."""
        if not self.has_fixed_modes:
            return super().build_predictor(weights)
        center = self.center.double() @ weights
        modes = _multiply_in_float64(self.modes, weights)
        mean_basis = modes[: self.gp.mode_count]
        if not self.uncertainty.modes:
            modes = self.error_modes.double() @ weights
        identity = torch.eye(weights.shape[1], dtype=weights.dtype, device=weights.device)
        error_modes = project_modes(modes, identity)
        shared_factors = project_modes(self.shared_factors, weights)
        error = self.imputation_error
        run_factors = None if error.is_empty else error.project_factors(weights)

        def predict_projection(inputs: Tensor) -> FactoredGaussian:
            distribution = self._build_distribution(
                inputs, center, mean_basis, error_modes, shared_factors
            )
            return error.add_to_distribution(distribution, inputs, run_factors)

        return predict_projection

    def remove_localization(self) -> Self:
        if self.has_fixed_modes:
            return self
        return replace_children(self, localization=ErrorLocalization())

    def compute_mean_norms(self, inputs: Tensor) -> Tensor:
        chunks = iterate_chunks(len(inputs), self.elements_per_input)
        means = torch.cat([self.gp.evaluate_at(inputs[chunk]).mean for chunk in chunks])
        # The center is an additional basis field with the coefficient 1.
        coefficients = pad(means, (1, 0), value=1)
        field_count = coefficients.shape[1]
        channel_sizes = self.layouts.outputs.channel_sizes
        gram_matrices = coefficients.new_zeros(len(channel_sizes), field_count, field_count)
        centers = self.center[None].split(channel_sizes, 1)
        mean_bases = self.mean_basis.split(channel_sizes, 1)
        for gram_matrix, center, basis in zip(gram_matrices, centers, mean_bases, strict=True):
            for chunk in iterate_chunks(center.shape[1], 2 * len(self.modes)):
                fields = torch.cat([center[:, chunk], basis[:, chunk]]).double()
                gram_matrix.addmm_(fields, fields.T)
        squared_norms = (coefficients @ gram_matrices * coefficients).sum(2)
        return squared_norms.relu().sqrt().T

    def get_output_basis(self) -> Tensor | None:
        if not (self.uncertainty.modes and self.has_fixed_modes and self.imputation_error.is_empty):
            return None
        return torch.cat([self.center[None], self.modes, self.shared_factors])

    def _build_distribution(
        self,
        inputs: Tensor,
        center: Tensor,
        mean_basis: Tensor,
        error_modes: Tensor,
        shared_factors: Tensor,
    ) -> FactoredGaussian:
        process = self.gp.evaluate_at(inputs)
        mean = linear(process.mean.to(mean_basis), mean_basis.T, center)
        mean = mean.to(torch.promote_types(inputs.dtype, self.center.dtype))
        scale = None
        if not self.has_fixed_modes:
            scale = self.localization.compute_std_scale(process.mean).to(mean)
        return FactoredGaussian(mean, process, error_modes, shared_factors, scale)

    # Fitting

    def fit(self, runs: TrainingTensors, previous: Surrogate | None) -> None:
        runs, self.imputation_error, _ = complete_runs(runs, self.layouts, self.gp.kernel.config)
        is_gaussian = self.uncertainty.distribution is GAUSSIAN
        if runs.locations is not None and not is_gaussian:
            raise ValueError(
                "Expected the Gaussian likelihood for the default DeepONet with train_at, got "
                f"{self.uncertainty.likelihood!r}. Omit `likelihood`, or use network=DeepONet()."
            )
        if runs.locations is not None:
            imputed = impute_fields(runs, self.gp, self.layouts, self.training_config)
            runs = replace(imputed.runs, locations=runs.locations, observed_values=runs.values)
            self._fit_from_pod(runs, imputed.pod, imputed.neural_mean)
        elif is_gaussian:
            self._fit_from_pod(runs, compute_pod(runs.outputs, self.layouts.scale_block_sizes))
        else:
            self._fit_with_irls(runs)

    def _fit_with_irls(self, runs: TrainingTensors) -> None:
        """Fit by iteratively reweighted least squares. What is removed counts as noise."""
        channel_sizes = self.layouts.scale_block_sizes
        fields = runs.outputs
        for _ in range(_CONSTANTS.irls_step_count):
            pod = compute_pod(fields, channel_sizes)
            loo_errors = self._fit_gp(runs, pod, noise_variances=None, cross_fit=False)
            fields = shrink_outliers(runs.outputs, pod, loo_errors, self.uncertainty.distribution)
        self._fit_from_pod(replace(runs, outputs=fields), compute_pod(fields, channel_sizes))
        if self.uncertainty.noise:
            removed_variances = (runs.outputs - fields).square().mean(0)
            channel_variances = reduce_blocks(removed_variances, channel_sizes)
            self.noise_variance += expand_blocks(channel_variances, channel_sizes)

    def _fit_from_pod(
        self, runs: TrainingTensors, pod: POD, neural_mean: NeuralMean | None = None
    ) -> None:
        """Fit the GP and calibrate it. Takes ownership of `pod`, whose basis becomes `modes`."""
        infers_noise = self.uncertainty.noise and neural_mean is None
        is_denoised = (
            infers_noise
            and pod.noise_estimate.has_noise_plateau
            and is_spectral_tail_noise(runs.inputs, pod, self.layouts.input_channel_count)
        )
        if is_denoised:
            pod = pod.truncate(pod.noise_estimate.signal_rank)
        run_count, mode_count = pod.coefficients.shape
        noise_variances = _compute_coefficient_noise(runs, pod, is_denoised)
        loo_errors = self._fit_gp(
            runs, pod, noise_variances, self.uncertainty.calibrate, neural_mean
        )
        if noise_variances is None:
            if infers_noise:
                self.gp.split_noise_from_nugget(mode_count * pod.noise_estimate.max_variance)
            noise_variances = self.gp.noise_variance.expand(run_count)
        self.center = pod.center.to(runs.outputs)
        self._store_noise(runs, pod, is_denoised)

        is_truncated = not is_denoised and mode_count < min(run_count - 1, runs.outputs.shape[1])
        truncation = TruncationResidual.from_pod(runs.outputs, pod, is_truncated=is_truncated)
        if not pod.coefficients.any():
            # Identical outputs define no direction, so the error is uniform over the field.
            pod = replace(pod, basis=torch.full_like(pod.basis, pod.basis.shape[1] ** -0.5))
        calibration = calibrate_pod_variance(
            self.gp, runs, pod, loo_errors, truncation, noise_variances, self.uncertainty
        )
        self._store_calibration(calibration, runs.outputs, pod, truncation, loo_errors)

    def _fit_gp(
        self,
        runs: TrainingTensors,
        pod: POD,
        noise_variances: Tensor | None,
        cross_fit: bool,
        neural_mean: NeuralMean | None = None,
    ) -> CrossValidationResiduals:
        return self.gp.fit(
            runs.inputs,
            pod.coefficients,
            noise_variances,
            channel_count=self.layouts.input_channel_count,
            cross_fit=cross_fit,
            training_config=self.training_config,
            neural_mean=neural_mean,
        )

    def _store_noise(self, runs: TrainingTensors, pod: POD, is_denoised: bool) -> None:
        """Set the observation noise: from the POD's spectrum if `is_denoised`, else from the GP."""
        if is_denoised:
            noise_variance = pod.noise_estimate.max_variance * pod.scale.square()
            self.shared_factors = compute_basis_noise_factors(runs.outputs, pod)
        else:
            noise_variance = self.gp.noise_variance / len(pod.basis) * pod.scale.square()
            self.shared_factors = pod.basis[:0].clone()
        self.noise_variance = noise_variance.to(runs.outputs)

    def _store_calibration(
        self,
        calibration: PODVarianceCalibration,
        fields: Tensor,
        pod: POD,
        truncation: TruncationResidual,
        loo_errors: CrossValidationResiduals,
    ) -> None:
        """Apply `calibration` to the GP, and build `modes`. `pod` is invalid afterwards."""
        total_variance = calibration.total_variance
        prior_variance = pod.coefficients.square().mean(0).sum()
        self.gp.set_variance_calibration(calibration.gp_calibration)
        self.gp.whiten_outputs(calibration.error_modes, prior_variance / total_variance)
        self.total_mode_variance = total_variance.to(fields)

        outside_modes = None
        if calibration.truncation_variance > _CONSTANTS.min_truncation_fraction * total_variance:
            outside_modes = truncation.sample_modes(fields, pod, calibration.truncation_variance)
        elif self.uncertainty.modes and self.uncertainty.head:
            variances = loo_errors.variances * calibration.gp_calibration.loo_log_scales.exp()
            outside_modes = self.localization.fit(
                pod,
                loo_errors._replace(variances=variances),
                calibration.error_modes,
                self.layouts.scale_block_sizes,
            )
        mean_basis = _transform_basis_in_place(pod.basis, pod.scale, calibration.error_modes)
        if outside_modes is None:
            self.modes = mean_basis.contiguous()
        else:
            self.modes = torch.cat([mean_basis, outside_modes])
        self.pointwise_variances = torch.stack(
            [self.modes.norm(dim=0).square(), self.shared_factors.norm(dim=0).square()]
        )


def _compute_coefficient_noise(runs: TrainingTensors, pod: POD, is_denoised: bool) -> Tensor | None:
    """Return the `n` noise variances summed over the POD coefficients, or None if unknown."""
    if runs.noise_variances is not None:
        output_weights = torch.linalg.vector_norm(pod.basis, dim=0).square() / pod.scale.square()
        chunks = iterate_chunks(*runs.outputs.shape)
        return torch.cat(
            [runs.noise_variances[chunk].double() @ output_weights for chunk in chunks]
        )
    if is_denoised:
        return pod.center.new_full((len(runs),), len(pod.basis) * pod.noise_estimate.max_variance)
    return None


def _transform_basis_in_place(basis: Tensor, scale: Tensor, error_modes: ErrorModes) -> Tensor:
    """Overwrite the `r x m` `basis` with the error modes in the user's units, and return it.

    The basis can be as large as the training data, so it is not copied.
    """
    transform = error_modes.covariance_root.T
    for chunk in iterate_chunks(basis.shape[1], len(transform)):
        basis[:, chunk] = transform @ basis[:, chunk].double() * scale[chunk]
    return basis


def _multiply_in_float64(modes: Tensor, weights: Tensor) -> Tensor:
    """Return `modes @ weights` in float64, without a float64 copy of `modes`."""
    chunks = iterate_chunks(modes.shape[1], len(modes))
    return torch.stack([modes[:, chunk].double() @ weights[chunk] for chunk in chunks]).sum(0)
