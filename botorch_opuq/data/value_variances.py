"""Separation of per-value noise variances into a level per run and outliers above that level."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.data.blocks import expand_blocks


@dataclass(frozen=True)
class _VarianceConstants:
    """Empirical thresholds."""

    # Below this multiple of the typical variance, equal weights lose little efficiency.
    max_variance_ratio: float = 10.0
    # A deviation of this many standard deviations is signal, even at a noisy value.
    min_significant_z_score: float = 5.0


_CONSTANTS = _VarianceConstants()


def compute_typical_variances(variances: Tensor, channel_sizes: Sequence[int]) -> Tensor:
    """Model the variances as the product of a median per channel and a median factor per run.

    Args:
        variances: `n x m`, NaN where unobserved.
        channel_sizes: The sizes of the channels.

    Returns:
        `n x m` finite variances.
    """
    medians = torch.stack([channel.nanmedian() for channel in variances.split(channel_sizes, 1)])
    channel_levels = expand_blocks(medians.nan_to_num(), channel_sizes)
    run_factors = (variances / channel_levels).where(channel_levels > 0, torch.nan).nanmedian(1)
    return run_factors.values.nan_to_num(1)[:, None] * channel_levels


def find_variance_outliers(variances: Tensor, typical_variances: Tensor) -> Tensor:
    """Flag the `variances` that are too far above `typical_variances` to share their weight."""
    return variances > _CONSTANTS.max_variance_ratio * typical_variances


def find_uninformative_values(
    values: Tensor, variances: Tensor, channel_sizes: Sequence[int]
) -> Tensor:
    """Flag the values whose standard deviation exceeds the amplitude of their whole channel.

    Args:
        values: `n x m`, NaN where unobserved.
        variances: Their `n x m` noise variances, NaN where unobserved.
        channel_sizes: The sizes of the channels.

    Returns:
        `n x m` flags. A value with a typical variance for its channel is never flagged.
    """
    flags = []
    for channel, channel_variances in zip(
        values.split(channel_sizes, 1), variances.split(channel_sizes, 1), strict=True
    ):
        # The lower quartile is still typical if most values are flagged by a large variance.
        low_variance = channel_variances.where(
            channel_variances <= channel_variances.nanmedian(), torch.nan
        ).nanmedian()
        is_outlier = find_variance_outliers(channel_variances, low_variance)
        deviations = (channel - channel.where(~is_outlier, torch.nan).nanmedian()).abs()
        stds = channel_variances.sqrt()
        is_signal = ~is_outlier | (deviations > _CONSTANTS.min_significant_z_score * stds)
        amplitude = deviations.where(is_signal, 0).nan_to_num().max()
        flags.append(is_outlier & (stds > amplitude))
    return torch.cat(flags, 1)
