"""Interpolation of the gaps in each run, along the flat index of each channel.

No coordinates are needed. The variances come from the curvature of the data along the index, so
they are large where consecutive values are not neighbours, as on an unordered mesh.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class _GapConstants:
    """Empirical settings of the uncertainty at columns that no run observed."""

    # At this fraction of the channel's size from an observation, a value is unrelated to it.
    correlation_length: float = 0.25
    # The standard deviation of such a value, relative to that of the channel's observed values.
    relative_prior_std: float = 2.0
    # The standard deviation of a channel without any observation, whose units are unknown.
    unknown_channel_std: float = 1e6


_CONSTANTS = _GapConstants()


class UncertainValues(NamedTuple):
    """Values with independent Gaussian errors.

    Attributes:
        means: `n x m` finite values.
        variances: `n x m`; 0 for exact values, and infinite for arbitrary ones.
    """

    means: Tensor
    variances: Tensor


def interpolate_gaps(values: Tensor, channel_sizes: Sequence[int]) -> UncertainValues:
    """Interpolate the NaN values of each run from its other values, by cubic polynomials.

    Args:
        values: `n x m`, NaN where unobserved.
        channel_sizes: The sizes of the channels, which are interpolated separately.

    Returns:
        The values. Before the first and after the last observation of a run, they continue that
        observation, or are 0 if there is none, and have an infinite variance.
    """
    channels = [_interpolate_channel(channel) for channel in values.split(channel_sizes, 1)]
    return UncertainValues(*(torch.cat(tensors, 1) for tensors in zip(*channels, strict=True)))


def fill_unobserved_columns(
    values: Tensor, is_observed: Tensor, channel_sizes: Sequence[int]
) -> UncertainValues:
    """Fill the columns that no run observed, for which other runs are no evidence.

    Args:
        values: `n x m`, finite in the observed columns.
        is_observed: `m` flags.
        channel_sizes: The sizes of the channels.

    Returns:
        The values, with finite variances that are 0 in the observed columns.
    """
    values = values.where(is_observed, torch.nan)
    means, variances = interpolate_gaps(values, channel_sizes)
    prior_stds = []
    for channel in values.split(channel_sizes, 1):
        size = channel.shape[1]
        previous_indices, next_indices = _find_neighbors(channel[:1].isfinite())
        indices = torch.arange(size, device=values.device)
        previous_distances = (indices - previous_indices).where(previous_indices >= 0, size)
        distances = previous_distances.minimum(
            (next_indices - indices).where(next_indices < size, size)
        )
        fractions = (distances.to(values) / (_CONSTANTS.correlation_length * size)).clamp_max(1)
        # Interpolation has a second-order error, and constant extrapolation a first-order one.
        is_interior = (previous_indices >= 0) & (next_indices < size)
        fractions = fractions.square().where(is_interior, fractions)
        spread = (channel - channel.nanmean()).square().nanmean().sqrt()
        spread = spread.where(spread > 0, channel.abs().nanmean())
        stds = _CONSTANTS.relative_prior_std * spread * fractions
        prior_stds.append(stds.nan_to_num(_CONSTANTS.unknown_channel_std))
    variances = variances.nan_to_num(posinf=0) + torch.cat(prior_stds, 1).square()
    return UncertainValues(means, variances.where(~is_observed, 0))


def _interpolate_channel(values: Tensor) -> UncertainValues:
    """Interpolate the gaps of `n x k` values."""
    size = values.shape[1]
    is_observed = values.isfinite()
    previous_indices, next_indices = _find_neighbors(is_observed)
    indices = torch.arange(size, device=values.device)
    previous_distances = (indices - previous_indices).to(values)
    next_distances = (next_indices - indices).to(values)

    def gather_neighbors(tensor: Tensor) -> tuple[Tensor, Tensor]:
        padded = pad(tensor, (1, 1), value=torch.nan)
        return padded.gather(1, previous_indices + 1), padded.gather(1, next_indices + 1)

    previous_values, next_values = gather_neighbors(values)
    linear = previous_values.lerp(
        next_values, previous_distances / (previous_distances + next_distances)
    )
    distance_products = previous_distances * next_distances
    # The second divided differences at the observed values, with the opposite sign.
    curvatures = (values - linear) / distance_products
    neighbor_curvatures = torch.stack(gather_neighbors(curvatures))
    means = linear + distance_products * neighbor_curvatures.nanmean(0).nan_to_num()
    # The other runs reveal structure that lies entirely within a gap.
    squared_curvatures = neighbor_curvatures.square().nanmean(0)
    squared_curvatures = squared_curvatures + curvatures.square().nanmean(0).nan_to_num()
    variances = (distance_products.square() * squared_curvatures).where(means.isfinite(), torch.nan)
    variances = variances.nan_to_num(torch.inf, torch.inf)
    nearest_values = previous_values.where(previous_indices >= 0, next_values).nan_to_num()
    means = means.where(means.isfinite(), nearest_values)
    return UncertainValues(values.where(is_observed, means), variances.where(~is_observed, 0))


def _find_neighbors(is_observed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `n x k` indices of the previous and next observed values; -1 and `k` if none."""
    size = is_observed.shape[1]
    indices = torch.arange(size, device=is_observed.device)
    previous_indices = pad(indices.where(is_observed, -1), (1, 0), value=-1).cummax(1).values
    next_indices = pad(indices.where(is_observed, size), (0, 1), value=size)
    return previous_indices[:, :-1], next_indices.flip(1).cummin(1).values.flip(1)[:, 1:]
