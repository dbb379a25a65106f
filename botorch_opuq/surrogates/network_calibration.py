"""Pure functions that calibrate a network's predictive variance on its held-out errors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.gp.std_scaling import estimate_quantile_scale
from botorch_opuq.posteriors.factored_gaussian import MAX_POINTWISE_MODES
from botorch_opuq.surrogates.uncertainty import NLL


@dataclass(frozen=True)
class _CalibrationConstants:
    """Empirical settings of the calibration."""

    # Limits on the stationary fraction of the variance, so that neither term vanishes: the
    # network errs even at its training runs, and σ must grow away from them.
    min_stationary_fraction: float = 0.01
    max_stationary_fraction: float = 0.9
    # A coarse grid suffices for two parameters that are fitted to few runs.
    grid_size: int = 9
    # The center of a weak quadratic prior, halfway between ignoring and trusting the network's σ.
    prior_std_exponent: float = 0.5
    # Subtracting the noise variance never removes more than the rest of the error variance.
    min_signal_fraction: float = 0.1
    # Added to each run's squared norm, relative to the median, so that normalising the runs does
    # not amplify those with near-zero errors.
    relative_norm_floor: float = 0.1
    # A single run has no held-out error, so σ is three standard deviations of its own values.
    single_run_variance: float = 9.0


_CONSTANTS = _CalibrationConstants()


class NetworkResiduals(NamedTuple):
    """A network's errors at `n` runs, in standardised output units. Held-out runs come first.

    Attributes:
        standardized_residuals: The `n x m` errors, divided by the network's σ if it has one.
        mean_squared_errors: The `n` mean squares of the undivided errors.
        std_levels: The `n` root mean squares of the network's σ, or ones.
        held_out_count: The number of runs that the network was not trained on.
    """

    standardized_residuals: Tensor
    mean_squared_errors: Tensor
    std_levels: Tensor
    held_out_count: int

    @property
    def calibration_rows(self) -> slice:
        """The held-out runs, or all runs if none is held out."""
        return slice(self.held_out_count or None)

    @property
    def training_error(self) -> Tensor:
        """The geometric mean of `mean_squared_errors` over the training runs."""
        return self.mean_squared_errors[self.held_out_count :].log().mean().exp()


class VarianceMixture(NamedTuple):
    """The variance of a run's errors, up to a constant factor.

    variance = std_level ** (2 * std_exponent) * (stationary_weight + gp_weight * gp_variance)
    """

    std_exponent: Tensor
    stationary_weight: Tensor
    gp_weight: Tensor


class NetworkVarianceCalibration(NamedTuple):
    """The calibrated scale of a network's errors.

    Attributes:
        process_weights: The variances of the stationary process and of the GP.
        std_exponent: The power to which the level of the network's σ is raised.
        std_limits: The range to which that level is clamped.
    """

    process_weights: Tensor
    std_exponent: Tensor
    std_limits: Tensor


def estimate_field_error_modes(residuals: NetworkResiduals) -> Tensor:
    """Compute the leading principal modes of the errors, rescaled to keep each output's variance.

    The runs are normalised, and the held-out runs have the same total weight as the training runs.

    Args:
        residuals: Errors that are not all zero.

    Returns:
        `r x m` modes, with a mean variance of 1 per output.
    """
    errors = residuals.standardized_residuals
    held_out_count = residuals.held_out_count
    squared_norms = torch.linalg.vector_norm(errors, dim=1).square()
    run_weights = torch.ones_like(squared_norms) / (len(errors) - held_out_count)
    run_weights[:held_out_count] = 1 / max(held_out_count, 1)
    floored_norms = squared_norms + _CONSTANTS.relative_norm_floor * squared_norms.median() + 1e-30
    weighted_errors = errors * (run_weights / floored_norms).sqrt()[:, None]
    gram_matrix = (weighted_errors @ weighted_errors.T).double()
    eigenvectors = torch.linalg.eigh(gram_matrix).eigenvectors.flip(1)
    modes = eigenvectors[:, :MAX_POINTWISE_MODES].T.to(errors) @ weighted_errors
    output_stds = torch.linalg.vector_norm(weighted_errors, dim=0)
    modes *= output_stds / torch.linalg.vector_norm(modes, dim=0).clamp_min(1e-30)
    return modes / output_stds.square().mean().sqrt()


def fit_variance_mixture(residuals: NetworkResiduals, gp_variances: Tensor) -> VarianceMixture:
    """Fit the log mean squared errors of the calibration runs by grid search.

    The network's σ was trained on training errors, which vary more or less than held-out errors;
    hence the exponent. The stationary term is at least the training error, within limits.

    Args:
        residuals: The errors at `n` runs.
        gp_variances: The GP's `n` LOO variances.

    Returns:
        The best mixture.
    """
    rows = residuals.calibration_rows
    log_errors = (residuals.mean_squared_errors[rows] + 1e-30).log()
    typical_gp_variance = gp_variances[rows].log().mean().exp()
    max_fraction = _CONSTANTS.max_stationary_fraction
    min_fraction = (residuals.training_error.log() - log_errors.mean()).exp()
    min_fraction = min_fraction.clamp(_CONSTANTS.min_stationary_fraction, max_fraction)
    grid = torch.linspace(
        0, 1, _CONSTANTS.grid_size, dtype=log_errors.dtype, device=log_errors.device
    )
    fraction_grid = min_fraction * (max_fraction / min_fraction) ** grid
    exponents, fractions = torch.cartesian_prod(grid, fraction_grid).T[..., None]

    process_variances = fractions + (1 - fractions) * gp_variances[rows] / typical_gp_variance
    log_variances = 2 * exponents * residuals.std_levels[rows].log() + process_variances.log()
    misfits = (log_errors - log_variances).var(1, correction=0) * len(log_errors)
    penalties = (exponents[:, 0] - _CONSTANTS.prior_std_exponent).square()
    best_index = (misfits + penalties).argmin()
    fraction = fractions[best_index, 0]
    return VarianceMixture(exponents[best_index, 0], fraction, (1 - fraction) / typical_gp_variance)


def calibrate_network_variance(
    residuals: NetworkResiduals,
    modes: Tensor,
    gp_variances: Tensor | None,
    noise_variance: Tensor,
    uncertainty: NLL,
    dtype: torch.dtype,
) -> NetworkVarianceCalibration:
    """Fit the scale of the errors so that 2σ has the Gaussian coverage on the calibration runs.

    Args:
        residuals: The errors at `n` runs.
        modes: The `r x m` error modes, in standardised units.
        gp_variances: The GP's `n` LOO variances, or None if there is no GP.
        noise_variance: The mean noise variance in standardised units, which σ excludes.
        uncertainty: The method. With a σ head but neither calibration nor a GP, σ is unchanged.
        dtype: The dtype of the result.

    Returns:
        The calibration.
    """
    std_levels = residuals.std_levels
    process_weights = std_levels.new_tensor([1, 0], dtype=dtype)
    if uncertainty.head and not uncertainty.calibrate and gp_variances is None:
        no_limits = process_weights.new_tensor([0, torch.finfo(torch.float32).max])
        return NetworkVarianceCalibration(process_weights, process_weights.new_ones(()), no_limits)
    std_limits = torch.stack(std_levels.aminmax()).to(dtype)
    if uncertainty.calibrate and not residuals.held_out_count:
        return NetworkVarianceCalibration(
            _CONSTANTS.single_run_variance * process_weights, std_limits.new_zeros(()), std_limits
        )

    has_gp = gp_variances is not None
    if gp_variances is None:
        gp_variances = torch.ones_like(std_levels)
    mixture = fit_variance_mixture(residuals, gp_variances)
    if has_gp:
        process_weights = torch.stack([mixture.stationary_weight, mixture.gp_weight])
    process_stds = (process_weights[0] + process_weights[1] * gp_variances).sqrt()
    # The residuals are already divided by the first power of the level.
    run_stds = std_levels ** (mixture.std_exponent - 1) * process_stds
    output_stds = torch.linalg.vector_norm(modes, dim=0).clamp_min(1e-30)
    rows = residuals.calibration_rows
    z_scores = residuals.standardized_residuals[rows] / output_stds
    z_scores /= run_stds[rows, None].to(z_scores)
    std_scale = estimate_quantile_scale(z_scores)
    signal_fraction = 1 - noise_variance / residuals.mean_squared_errors[rows].mean()
    signal_fraction = signal_fraction.clamp_min(_CONSTANTS.min_signal_fraction)
    process_weights = process_weights * std_scale**2 * signal_fraction
    return NetworkVarianceCalibration(
        process_weights.to(dtype), mixture.std_exponent.to(dtype), std_limits
    )
