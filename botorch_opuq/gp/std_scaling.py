"""Robust estimators of the factor by which a predictive standard deviation must be scaled."""

from dataclasses import dataclass

import torch
from torch import Tensor

_TWO_STD_COVERAGE = 0.9545
"""The probability that a Gaussian lies within two standard deviations of its mean."""


@dataclass(frozen=True)
class _ScalingConstants:
    """Settings of the scale estimators."""

    # Empirical: the two-σ coverage that `estimate_mean_absolute_scale` retains under heavy tails.
    # Tuned for the coverage of the benchmarks.
    min_two_std_coverage: float = 0.93
    # Empirical: `1 + small_sample_inflation / n` widens the interval as Student's t does.
    small_sample_inflation: int = 2
    # Larger inputs are subsampled, because `torch.quantile` sorts its input and limits its size.
    max_sample_size: int = 2**21


_CONSTANTS = _ScalingConstants()


def estimate_quantile_scale(standardized_residuals: Tensor) -> Tensor:
    """Estimate the factor on σ that gives held-out errors the Gaussian coverage at 2σ.

    Unlike a mean square, a quantile is not dominated by one outlying run.

    Args:
        standardized_residuals: The `n x m` errors of `n` runs, divided by σ.

    Returns:
        A scalar, inflated for small `n`; 1 if all errors are 0 or NaN.
    """
    magnitudes = _subsample_magnitudes(standardized_residuals)
    if not len(magnitudes):
        return standardized_residuals.new_ones(())
    inflation = 1 + _CONSTANTS.small_sample_inflation / len(standardized_residuals)
    return magnitudes.quantile(_TWO_STD_COVERAGE) / 2 * inflation


def estimate_mean_absolute_scale(standardized_residuals: Tensor) -> Tensor:
    """Estimate the factor on σ that gives many errors the mean absolute value of a Gaussian.

    Under heavy tails this fits the bulk of the errors better than a mean square does.

    Args:
        standardized_residuals: Errors divided by σ, of any shape.

    Returns:
        A scalar, large enough that 2σ covers 93% of the errors; 1 if all are 0 or NaN.
    """
    magnitudes = _subsample_magnitudes(standardized_residuals)
    if not len(magnitudes):
        return standardized_residuals.new_ones(())
    scale = magnitudes.mean() * (torch.pi / 2) ** 0.5
    return scale.maximum(magnitudes.quantile(_CONSTANTS.min_two_std_coverage) / 2)


def _subsample_magnitudes(values: Tensor) -> Tensor:
    """Return a strided sample of the absolute values, without zeros and NaNs."""
    # An odd stride does not alias with grids whose size is a power of two.
    stride = 1 + 2 * (values.numel() // _CONSTANTS.max_sample_size)
    magnitudes = values.flatten()[::stride].abs()
    return magnitudes[magnitudes > 0]
