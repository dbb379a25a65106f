"""Estimation of the white-noise variance from the singular values of a data matrix."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from botorch_opuq.utils.chunking import iterate_chunks

# All constants are empirical.
# The largest noise eigenvalue of a finite sample fluctuates around the Marchenko-Pastur edge.
_BULK_EDGE_MARGIN = 1.1
# A plateau needs enough modes and degrees of freedom to be distinguishable from signal.
_MIN_PLATEAU_MODES = 4
_MIN_PLATEAU_FRACTION = 0.25
_MIN_PLATEAU_DEGREES_OF_FREEDOM = 100
# The whiteness is 1 for white noise, and near 0 for smooth or sparse residuals.
_MIN_PLATEAU_WHITENESS = 0.7
# That of Laplace noise, and twice that of Gaussian noise.
_MAX_NOISE_KURTOSIS = 6
# The roughness is averaged over the last modes, which contain the least signal.
_ROUGHNESS_MODE_COUNT = 16
# These bound the cost of the search for neighbouring columns.
_SAMPLED_COLUMNS = 128
_MAX_NEIGHBOR_MODES = 64


class NoiseEstimate(NamedTuple):
    """The white noise that is consistent with a singular value spectrum.

    Attributes:
        max_variance: An estimated upper bound on the variance per value; infinite if unknown.
        signal_rank: The number of modes above the noise level.
        has_noise_plateau: Whether the remaining modes are numerous, of similar energy and
            uncorrelated between columns, as those of white noise are.
    """

    max_variance: float
    signal_rank: int
    has_noise_plateau: bool


def estimate_noise(
    energies: Tensor, coefficients: Tensor, modes: Tensor, row_count: int
) -> NoiseEstimate:
    """Find the first mode that lies within the Marchenko-Pastur bulk of the remaining modes.

    Args:
        energies: The `k` squared singular values above rounding error, in descending order.
        coefficients: The `n x r` float64 coordinates of the rows in `modes`.
        modes: `r x m` leading right singular vectors, where `r <= k`.
        row_count: The number of independent rows of the decomposed matrix.

    Returns:
        The estimate, in the units of the decomposed matrix.
    """
    mode_count = len(energies)
    column_count = modes.shape[1]
    if mode_count < min(row_count, column_count):  # Noise would give the matrix full rank.
        return NoiseEstimate(0.0, mode_count, False)
    if mode_count < 2:
        is_scalar_output = column_count == 1 and row_count > 0
        return NoiseEstimate(float("inf") if is_scalar_output else 0.0, mode_count, False)

    # Entry i treats the first i modes as signal, and the residual matrix as noise.
    ranks = torch.arange(mode_count, device=modes.device).to(energies)
    residual_rows = row_count - ranks
    residual_columns = column_count - ranks
    degrees_of_freedom = residual_rows * residual_columns
    variances = energies.flip(0).cumsum(0).flip(0) / degrees_of_freedom
    unit_bulk_edges = (residual_rows.sqrt() + residual_columns.sqrt()).square()
    is_in_bulk = energies <= _BULK_EDGE_MARGIN * variances * unit_bulk_edges
    signal_rank = max(int(is_in_bulk.int().argmax()), 1)
    if signal_rank >= len(modes):
        return NoiseEstimate(0.0, signal_rank, False)

    whiteness = _compute_whiteness(coefficients, modes, signal_rank)
    min_plateau_modes = max(_MIN_PLATEAU_MODES, int(_MIN_PLATEAU_FRACTION * mode_count))
    has_noise_plateau = (
        mode_count - signal_rank >= min_plateau_modes
        and bool(degrees_of_freedom[signal_rank] >= _MIN_PLATEAU_DEGREES_OF_FREEDOM)
        and whiteness > _MIN_PLATEAU_WHITENESS
    )
    noise_fraction = 1 if has_noise_plateau else whiteness
    max_variance = float(variances[signal_rank]) * noise_fraction
    return NoiseEstimate(max_variance, signal_rank, has_noise_plateau)


def _compute_whiteness(coefficients: Tensor, modes: Tensor, signal_rank: int) -> float:
    """Score how much the modes after `signal_rank` resemble white noise, from 0 to 1.

    White noise differs between similar columns, unlike a smooth field, and is spread over all rows,
    unlike a narrow moving peak. Neither property depends on the order of the columns.

    Args:
        coefficients: The `n x r` coordinates of the rows, where `r` is at least 2.
        modes: The `r x m` right singular vectors.
        signal_rank: The number of leading modes that are not tested.
    """
    tail_count = min(len(modes) - signal_rank, len(modes) // 2, _ROUGHNESS_MODE_COUNT)
    tail = modes[-tail_count:]
    columns = _sample_columns(tail)

    # The neighbours are chosen without the tail, so that its noise is independent of the choice.
    leading_count = min(len(modes) - tail_count, _MAX_NEIGHBOR_MODES)
    singular_values = coefficients[:, :leading_count].norm(dim=0)
    neighbors = _find_nearest_columns(modes[:leading_count], singular_values, columns)
    values = tail[:, columns].double()
    neighbor_values = tail[:, neighbors].double()
    weights = 1 / values.square().sum(0)
    differences = (values - neighbor_values).square().sum(0)
    totals = (values.square() + neighbor_values.square()).sum(0)
    roughness = float((weights @ differences) / (weights @ totals))

    # Each row and column is standardised, because the noise level may vary along both.
    residuals = normalize(coefficients[:, signal_rank:]) @ modes[signal_rank:, columns].double()
    kurtosis = (len(residuals) + 2) * normalize(residuals, dim=0).pow(4).sum(0).median()
    return min(roughness, 1.0) * min(float(_MAX_NOISE_KURTOSIS / kurtosis), 1.0)


def _sample_columns(modes: Tensor) -> Tensor:
    """Sample column indices systematically, in proportion to their energy in `r x m` modes."""
    energies, order = torch.linalg.vector_norm(modes, dim=0).double().square().sort()
    cumulative_energies = energies.cumsum(0)
    quantiles = (torch.arange(_SAMPLED_COLUMNS, device=modes.device) + 0.5) / _SAMPLED_COLUMNS
    return order[torch.searchsorted(cumulative_energies, quantiles * cumulative_energies[-1])]


def _find_nearest_columns(modes: Tensor, singular_values: Tensor, columns: Tensor) -> Tensor:
    """Find the nearest other column of `diag(singular_values) @ modes` to each of `columns`."""
    queries = modes[:, columns].T * singular_values
    candidates = []
    for chunk in iterate_chunks(modes.shape[1], len(columns)):
        distances = torch.cdist(queries, modes[:, chunk].T * singular_values)
        indices = torch.arange(chunk.start, chunk.stop, device=modes.device)
        nearest = distances.masked_fill_(columns[:, None] == indices, torch.inf).min(1)
        candidates.append((nearest.values, indices[nearest.indices]))
    distances, indices = (torch.stack(parts) for parts in zip(*candidates, strict=True))
    return indices.gather(0, distances.argmin(0, keepdim=True))[0]
