"""Estimation of the covariance between the output modes' errors, from LOO residuals."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.gp.cross_fitting import CrossValidationResiduals


@dataclass(frozen=True)
class _ErrorModeConstants:
    """Empirical settings of the error covariance."""

    # A variance estimated from few or heavy-tailed errors is itself uncertain, so it is multiplied
    # by `1 + count_inflation / count + concentration_inflation / effective count`. Both values
    # were tuned for the coverage of the benchmarks, and have no derivation.
    count_inflation: int = 8
    concentration_inflation: int = 4
    # Keeps the noise-free fraction of the variance, a divisor, positive.
    max_noise_fraction: float = 0.999
    # Relative to the largest eigenvalue. The mean's weights are divided by the standard
    # deviations, which must therefore stay above the rounding error of the eigendecomposition.
    min_relative_eigenvalue: float = 1e-14


_CONSTANTS = _ErrorModeConstants()


class ErrorModes(NamedTuple):
    """The eigendecomposition of an `r x r` error covariance, per unit of the GP's variance.

    Attributes:
        stds: The `r` standard deviations, in descending order.
        directions: `r x r`, with the eigenvectors as columns.
    """

    stds: Tensor
    directions: Tensor

    @property
    def covariance_root(self) -> Tensor:
        """The `r x r` matrix `L` for which the covariance is `L @ L.T`."""
        return self.directions * self.stds


def estimate_error_modes(
    loo_errors: CrossValidationResiduals,
    loo_log_scales: Tensor,
    prior_variances: Tensor,
    noise_variances: Tensor,
    jitter: Tensor,
) -> ErrorModes:
    """Estimate the covariance of the standardised residuals.

    Args:
        loo_errors: The residuals at `n` runs.
        loo_log_scales: `n` logarithms of calibration factors on `loo_errors.variances`.
        prior_variances: The `r` variances of the targets.
        noise_variances: The `n` noise variances within `loo_errors.variances`. The sampling error
            that white noise causes is removed from the spectrum.
        jitter: The jitter within `loo_errors.variances`. A residual whose variance is mostly jitter
            carries no information on the scale, so `prior_variances` replaces that fraction of it.

    Returns:
        The error modes.
    """
    run_count, mode_count = loo_errors.residuals.shape
    loo_stds = (loo_errors.variances * loo_log_scales.exp()).sqrt()
    standardized_residuals = loo_errors.residuals / loo_stds[:, None]
    squared_norms = standardized_residuals.square().sum(1)
    held_out_squared_norms = squared_norms[loo_errors.is_held_out]
    optimism_correction = held_out_squared_norms.mean() / squared_norms.mean().clamp_min(1e-300)

    run_weights = (1 - jitter / loo_errors.variances).clamp(0, 1)
    prior_weight = 1 - run_weights.mean()
    scatter_matrix = (
        optimism_correction * (run_weights * standardized_residuals.T) @ standardized_residuals
        + prior_weight * torch.diag(prior_variances) / run_count
    )
    covariance = scatter_matrix / (run_weights.sum() + prior_weight)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)

    # White noise alone gives eigenvalues up to the Marchenko-Pastur edge.
    noise_fraction = (noise_variances / loo_errors.variances).mean()
    noise_fraction = noise_fraction.clamp(0, _CONSTANTS.max_noise_fraction)
    noise_edge = noise_fraction / mode_count * (1 + (mode_count / run_count) ** 0.5) ** 2
    signal_eigenvalues = (eigenvalues - noise_edge).relu() / (1 - noise_fraction)
    variance_inflation = _compute_variance_inflation(held_out_squared_norms)
    variances = signal_eigenvalues * variance_inflation + noise_fraction / mode_count
    min_variance = _CONSTANTS.min_relative_eigenvalue * variances.max() + 1e-60
    return ErrorModes(variances.clamp_min(min_variance).sqrt().flip(0), eigenvectors.flip(1))


def _compute_variance_inflation(squared_norms: Tensor) -> Tensor:
    """Return the factor that accounts for the sampling error of the mean of `squared_norms`."""
    concentration_term = (
        _CONSTANTS.concentration_inflation
        * squared_norms.square().sum()
        / squared_norms.sum().square().clamp_min(1e-300)
    )
    return 1 + _CONSTANTS.count_inflation / len(squared_norms) + concentration_term
