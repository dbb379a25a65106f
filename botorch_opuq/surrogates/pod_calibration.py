"""Variance calibration of a GP on POD coefficients. No function modifies its arguments."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.data.pod import POD
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.gp.cross_fitting import CrossValidationResiduals
from botorch_opuq.gp.deep_kernel_gp import DeepKernelGP
from botorch_opuq.gp.error_modes import ErrorModes, estimate_error_modes
from botorch_opuq.gp.std_scaling import estimate_mean_absolute_scale, estimate_quantile_scale
from botorch_opuq.gp.variance_calibration import VarianceCalibration
from botorch_opuq.surrogates.truncation import TruncationResidual
from botorch_opuq.surrogates.uncertainty import NLL
from botorch_opuq.utils.chunking import iterate_chunks


@dataclass(frozen=True)
class _CalibrationConstants:
    """Empirical settings of the calibration."""

    # If more of the LOO variance is noise, the residuals say little about how the model error
    # depends on the input, so the variance scale is constant.
    max_heteroscedastic_noise_fraction: float = 0.5
    # Identical outputs give no scale. Up to this many runs are no evidence of a constant function,
    # so σ is the outputs' magnitude; more runs are, so σ is this small fraction of it.
    max_uninformative_runs: int = 2
    constant_output_std: float = 1e-6
    # A sample of the outputs suffices to estimate one factor.
    max_sampled_outputs: int = 512
    # From this run count, σ fits the bulk of the errors instead of their 95% quantile. The scale
    # changes discontinuously here.
    min_runs_for_mean_absolute_scale: int = 2048
    # Scattered observations may leave parts of the domain untested, so they can reduce σ only to
    # this fraction of the estimate from imputed fields. Tuned for the coverage of the benchmarks.
    min_scattered_scale_ratio: float = 0.75


_CONSTANTS = _CalibrationConstants()


class PODVarianceCalibration(NamedTuple):
    """The error covariance of the fields, in the POD's scaled units.

    Attributes:
        gp_calibration: The input-dependent scale of the GP's variance.
        error_modes: The covariance within the POD basis, per unit of that variance.
        truncation_variance: The total variance outside the basis, per unit of that variance.
    """

    gp_calibration: VarianceCalibration
    error_modes: ErrorModes
    truncation_variance: Tensor

    @property
    def total_variance(self) -> Tensor:
        """The variance summed over the field, per unit of the GP's variance."""
        return self.error_modes.stds.square().sum() + self.truncation_variance


def calibrate_pod_variance(
    gp: DeepKernelGP,
    runs: TrainingTensors,
    pod: POD,
    loo_errors: CrossValidationResiduals,
    truncation: TruncationResidual,
    noise_variances: Tensor,
    uncertainty: NLL,
) -> PODVarianceCalibration:
    """Estimate the error covariance of the fields from cross-validation residuals.

    Args:
        gp: The GP, fitted to `pod.coefficients`.
        runs: The `n` training runs.
        pod: The POD of their outputs.
        loo_errors: The result of `gp.fit`.
        truncation: The residuals outside the POD basis, which add to the errors.
        noise_variances: The `n` noise variances within `loo_errors.variances`.
        uncertainty: Selects the parts of the calibration.

    Returns:
        The calibration.
    """
    noise_fraction = (noise_variances / loo_errors.variances).mean()
    is_mostly_noise = bool(noise_fraction > _CONSTANTS.max_heteroscedastic_noise_fraction)
    field_error_norms = loo_errors.residuals.norm(dim=1).hypot(truncation.norms)
    gp_calibration = gp.compute_variance_calibration(
        runs.inputs,
        loo_errors._replace(residuals=field_error_norms[:, None]),
        homoscedastic=is_mostly_noise or not uncertainty.head,
    )
    loo_log_scales = gp_calibration.loo_log_scales
    prior_variances = pod.coefficients.square().mean(0)
    error_modes = estimate_error_modes(
        loo_errors, loo_log_scales, prior_variances, noise_variances, gp.jitter
    )
    if not prior_variances.any():
        is_constant = len(runs) > _CONSTANTS.max_uninformative_runs
        std = _CONSTANTS.constant_output_std if is_constant else 1.0
        error_modes = error_modes._replace(stds=torch.full_like(error_modes.stds, std))
    calibrated_errors = loo_errors._replace(variances=loo_errors.variances * loo_log_scales.exp())
    truncation_variance = (truncation.norms.square() / calibrated_errors.variances).mean()
    if gp.has_neural_mean and uncertainty.calibrate and not noise_variances.any():
        # The mean networks were trained on most runs, so only the held-out runs determine σ.
        truncation_variances = truncation_variance * truncation.variance_fractions
        std_scale = _estimate_held_out_scale(
            runs, pod, calibrated_errors, error_modes.covariance_root, truncation_variances
        )
        error_modes = error_modes._replace(stds=error_modes.stds * std_scale)
        truncation_variance = truncation_variance * std_scale**2
    return PODVarianceCalibration(gp_calibration, error_modes, truncation_variance)


def _estimate_held_out_scale(
    runs: TrainingTensors,
    pod: POD,
    loo_errors: CrossValidationResiduals,
    covariance_root: Tensor,
    truncation_variances: Tensor,
) -> Tensor:
    """Estimate the factor on σ from the pointwise errors of the held-out runs.

    Args:
        runs: The training runs.
        pod: The POD of their outputs.
        loo_errors: The residuals of the coefficients.
        covariance_root: The `r x r` root of their covariance, per unit of `loo_errors.variances`.
        truncation_variances: The `m` variances outside the basis, in the same unit.
    """

    def predict_loo_moments(rows: Tensor, columns: Tensor | slice) -> tuple[Tensor, Tensor]:
        basis = pod.basis[:, columns].double()
        scale = pod.scale[columns]
        mean = (pod.coefficients[rows] - loo_errors.residuals[rows]) @ basis
        unit_variances = (covariance_root.T @ basis).square().sum(0) + truncation_variances[columns]
        std = (loo_errors.variances[rows, None] * unit_variances).sqrt()
        return pod.center[columns] + scale * mean, scale * std

    output_count = len(truncation_variances)
    held_out_rows = loo_errors.is_held_out.nonzero()[:, 0]
    permutation = torch.randperm(output_count, device=held_out_rows.device)
    columns = permutation[: _CONSTANTS.max_sampled_outputs]
    mean, std = predict_loo_moments(held_out_rows, columns)
    z_scores = (runs.outputs[held_out_rows[:, None], columns] - mean) / std
    if len(runs) < _CONSTANTS.min_runs_for_mean_absolute_scale:
        return estimate_quantile_scale(z_scores)
    field_scale = estimate_mean_absolute_scale(z_scores)
    if runs.locations is None or runs.observed_values is None:
        return field_scale

    # Imputed fields overstate the errors, so the observed values are used as well.
    point_z_scores = []
    for chunk in iterate_chunks(len(held_out_rows), output_count):
        rows = held_out_rows[chunk]
        mean, std = predict_loo_moments(rows, slice(None))
        point_errors = runs.observed_values[rows] - runs.locations.interpolate(mean, rows)
        point_z_scores.append(point_errors / runs.locations.interpolate(std, rows))
    point_scale = estimate_mean_absolute_scale(torch.cat(point_z_scores))
    return point_scale.maximum(_CONSTANTS.min_scattered_scale_ratio * field_scale)
