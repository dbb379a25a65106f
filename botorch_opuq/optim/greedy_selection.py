"""Greedy batch selection with a rank-one update of the covariance after each selection."""

from __future__ import annotations

import torch
from torch import Tensor

from botorch_opuq.posteriors.latent_process import LatentProcess

# The relative jitter, which is empirical, limits the amplification of rounding errors by repeated
# rank-one updates. The absolute jitter prevents a division by zero.
_RELATIVE_JITTER = 1e-9
_ABSOLUTE_JITTER = 1e-300


def select_greedily(
    process: LatentProcess, pending_count: int, q: int, weights: Tensor | None
) -> list[int]:
    """Select `q` of `n` candidates, conditioning on each before selecting the next.

    Args:
        process: A Gaussian process at `pending_count` pending points, followed by the candidates.
        pending_count: The number of pending points, on which the process is conditioned first.
        q: The batch size, at most `n`.
        weights: `n` weights, to select the candidate that most reduces the weighted sum of standard
            deviations, to first order. With None, the candidate of largest variance is selected.

    Returns:
        `q` distinct indices into the candidates, in the order of selection.
    """
    covariance = process.covariance.clone()
    # These are views, which follow the in-place updates of `covariance`.
    variance = covariance.diagonal()
    candidate_covariance = covariance[pending_count:, pending_count:]
    noise = process.noise_variance + process.jitter + _RELATIVE_JITTER * variance + _ABSOLUTE_JITTER

    def condition_on_point(index: int) -> None:
        factor = covariance[index] / (variance[index].relu() + noise[index]).sqrt()
        covariance.addr_(factor, factor, alpha=-1)

    for index in range(pending_count):
        condition_on_point(index)
    selected_indices: list[int] = []
    is_available = torch.ones_like(variance[pending_count:], dtype=torch.bool)
    squared_covariance = torch.empty_like(candidate_covariance)
    for _ in range(q):
        scores = variance[pending_count:].relu()
        if weights is not None:
            noisy_variance = scores + noise[pending_count:]
            torch.square(candidate_covariance, out=squared_covariance)
            variance_weights = weights.to(noisy_variance) / noisy_variance.sqrt()
            scores = variance_weights @ squared_covariance / noisy_variance
        index = int(scores.where(is_available, -1).argmax())
        selected_indices.append(index)
        is_available[index] = False
        condition_on_point(pending_count + index)
    return selected_indices
