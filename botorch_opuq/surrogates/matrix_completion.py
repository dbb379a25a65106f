"""Completion of a matrix of runs by values, given a covariance between the runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from botorch_opuq.data.blocks import expand_blocks, reduce_blocks
from botorch_opuq.data.gap_interpolation import (
    UncertainValues,
    fill_unobserved_columns,
    interpolate_gaps,
)
from botorch_opuq.data.transforms import compute_unit_variance_scaling
from botorch_opuq.gp.column_conditioning import ColumnPrior


@dataclass(frozen=True)
class _CompletionConstants:
    """Empirical settings of the completion."""

    # Alternations between the posterior and the maximum-likelihood scale of each column.
    kernel_step_count: int = 3
    # `λ`, relative to the mean eigenvalue of `K⁻¹ Y Yᵀ`.
    kernel_weight: float = 1e-3
    # Each group of columns costs one factorisation per sweep.
    group_count: int = 12
    sweep_count: int = 2
    # `1 + scale_inflation / degrees of freedom` accounts for the sampling error of a scale.
    scale_inflation: int = 4
    # A variance far above this multiple of the mean LOO variance is an extrapolation, and grows
    # by `extrapolation_inflation` times itself.
    extrapolation_ratio: float = 10.0
    extrapolation_inflation: float = 3.0
    # The number of principal modes that represent the correlation of the errors over a field.
    correlation_mode_count: int = 7


_CONSTANTS = _CompletionConstants()


class MatrixCompletion:
    """Estimates the missing and noisy entries of an `n x m` matrix.

    The prior is matrix normal: the rows covary as a kernel `K`, and the covariance of the columns
    is unknown. Integrating that out, a column given all others is Gaussian with a covariance
    proportional to `λ K + Y Yᵀ`. This conditional uses both the neighbouring runs and the
    observed part of the same run. Its variance is optimistic, because `Y` contains the estimates,
    so the variances are those under `K` alone.

    Args:
        values: `n x m` float64 values, NaN where unobserved.
        variances: Their `n x m` finite error variances; 0 for exact values.
        channel_sizes: The sizes of the channels.

    Attributes:
        means: The current `n x m` estimates, in the units of `values`.
        variances: Their error variances.
    """

    def __init__(self, values: Tensor, variances: Tensor, channel_sizes: Sequence[int]) -> None:
        self._channel_sizes = channel_sizes
        self._is_column_observed = values.isfinite().any(0)
        interpolated = interpolate_gaps(values, channel_sizes)
        self._observations = UncertainValues(interpolated.means, interpolated.variances + variances)
        column_means = values.nanmean(0)
        deviations = interpolate_gaps(values - column_means, channel_sizes).means
        is_extrapolated = interpolated.variances.isinf()
        means = (column_means + deviations).where(is_extrapolated, interpolated.means)
        self._store_estimates(means, torch.zeros_like(means))

    def update_estimates(self, kernel_matrix: Tensor, noise_variances: Tensor) -> None:
        """Recompute `means` and `variances`.

        Args:
            kernel_matrix: The `n x n` covariance of the runs, for values of total variance 1.
            noise_variances: The `n` parts of its diagonal that are observation noise.
        """
        columns = self._is_column_observed
        center, scale = compute_unit_variance_scaling(self.means, self._channel_sizes)
        scaled_means = (self.means - center) / scale
        observations = UncertainValues(
            ((self._observations.means - center) / scale)[:, columns],
            (self._observations.variances / scale.square())[:, columns],
        )
        # A column with few observations may vary as much as any other of its channel.
        peak_variances = reduce_blocks(
            scaled_means.square().mean(0), self._channel_sizes, torch.amax
        )
        mean_variances = [1 / (size * len(self._channel_sizes)) for size in self._channel_sizes]
        prior_scales = peak_variances.maximum(scale.new_tensor(mean_variances))
        prior_scales = expand_blocks(prior_scales, self._channel_sizes)[columns]

        posterior, observation_counts = _condition_on_kernel(
            kernel_matrix, scaled_means[:, columns], observations, prior_scales
        )
        scaled_means[:, columns] = _condition_on_other_columns(
            kernel_matrix, noise_variances, posterior.means, observations, observation_counts
        )
        variances = torch.zeros_like(scaled_means)
        variances[:, columns] = posterior.variances
        is_exact = self._observations.variances == 0
        means = self._observations.means.where(is_exact, center + scale * scaled_means)
        self._store_estimates(means, variances * scale.square())

    def compute_correlation_modes(self, kernel_matrix: Tensor) -> Tensor:
        """Return `j x m` modes with unit column norms, for the correlation of errors in a field.

        The first is constant, so that the errors never cancel in an integral.
        """
        innovations = normalize(ColumnPrior(kernel_matrix).whiten_columns(self.means), 2, 0, 1e-300)
        eigenvectors = torch.linalg.eigh(innovations @ innovations.T).eigenvectors
        modes = eigenvectors[:, -_CONSTANTS.correlation_mode_count :].T @ innovations
        return normalize(pad(modes, (0, 0, 1, 0), value=1), dim=0)

    def _store_estimates(self, means: Tensor, variances: Tensor) -> None:
        filled = fill_unobserved_columns(means, self._is_column_observed, self._channel_sizes)
        self.means = filled.means
        self.variances = variances + filled.variances


def _condition_on_kernel(
    kernel_matrix: Tensor, estimates: Tensor, observations: UncertainValues, prior_scales: Tensor
) -> tuple[UncertainValues, Tensor]:
    """Return the posterior of independent columns, and their effective observation counts."""
    prior = ColumnPrior(kernel_matrix)
    counts = observations.variances.isfinite().sum(0).to(estimates)
    for _ in range(_CONSTANTS.kernel_step_count):
        freedom = (counts - 1).clamp_min(0)
        scales = prior.whiten_columns(estimates).square().sum(0) / freedom.clamp_min(1)
        scales = scales * (1 + _CONSTANTS.scale_inflation / freedom.clamp_min(1))
        scales = scales + prior_scales / (1 + freedom) ** 2
        posterior = prior.condition_columns(estimates, observations, scales)
        estimates = posterior.means
        leverages = posterior.variances / observations.variances
        counts = leverages.where(observations.variances > 0, 1).sum(0)
    # The scales were estimated where there are observations, so they may not hold far from those.
    variance_ratios = posterior.variances / (scales * prior.loo_variances.mean())
    extrapolation_weights = variance_ratios / (variance_ratios + _CONSTANTS.extrapolation_ratio)
    inflations = 1 + _CONSTANTS.extrapolation_inflation * extrapolation_weights
    return UncertainValues(posterior.means, posterior.variances * inflations), counts


def _condition_on_other_columns(
    kernel_matrix: Tensor,
    noise_variances: Tensor,
    estimates: Tensor,
    observations: UncertainValues,
    counts: Tensor,
) -> Tensor:
    """Condition each group of columns on `λ K + Y Yᵀ`, where `Y` holds the other groups.

    The first sweep starts with the best observed columns, and uses only those already updated.
    That is exact if the runs end early; the later sweeps serve gaps at other positions.
    """
    mean_eigenvalue = ColumnPrior(kernel_matrix).whiten_columns(estimates).square().sum(1).mean()
    # The noise keeps its full weight, so that no column is regressed on the noise of others.
    kernel_term = _CONSTANTS.kernel_weight * kernel_matrix + torch.diag(noise_variances)
    kernel_term *= mean_eigenvalue + 1e-30
    estimates = estimates.clone()

    def compute_scatter(columns: Tensor) -> Tensor:
        centered = estimates[:, columns] - estimates[:, columns].mean(0)
        return centered @ centered.T

    is_exact = (observations.variances == 0).all(0)
    covariance = kernel_term + compute_scatter(is_exact)
    order = counts.argsort(descending=True, stable=True)
    order = order[~is_exact[order]]
    groups = [group for group in order.tensor_split(_CONSTANTS.group_count) if len(group)]
    for sweep in range(_CONSTANTS.sweep_count):
        for columns in groups:
            if sweep:
                covariance -= compute_scatter(columns)
            prior = ColumnPrior(covariance)
            squared_norms = prior.whiten_columns(estimates[:, columns]).square().sum(0)
            scales = squared_norms / counts[columns].clamp_min(1) + 1e-30
            group = UncertainValues(*(tensor[:, columns] for tensor in observations))
            estimates[:, columns] = prior.condition_columns(
                estimates[:, columns], group, scales
            ).means
            covariance += compute_scatter(columns)
    return estimates
