"""Batch selection from a discrete set, with a minimum distance between the points."""

from __future__ import annotations

import warnings

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions.warnings import OptimizationWarning
from torch import Tensor

from botorch_opuq.acquisition.evaluation import DEFAULT_MAX_BATCH_SIZE, evaluate_acquisition
from botorch_opuq.utils.validation import ArrayLike, as_tensor, check_count, check_finite


def optimize_acqf_spaced(
    acq_function: AcquisitionFunction,
    q: int,
    choices: ArrayLike,
    min_distance: float = 0.0,
    *,
    max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
) -> tuple[Tensor, Tensor]:
    """Select the best choice, exclude all choices within `min_distance` of it, and repeat.

    This is equation 4 of Winovich et al. Every choice is evaluated once. Choices within
    `min_distance` of `acq_function.X_pending` are excluded too.

    Args:
        acq_function: Any acquisition function.
        q: The batch size.
        choices: `n x d` candidates.
        min_distance: Euclidean, in the units of `choices`. Duplicates are excluded even at 0.
        max_batch_size: The maximum number of choices per call of `acq_function`.

    Returns:
        The `q x d` points, best first, and their `q` acquisition values. If fewer than `q` choices
        satisfy `min_distance`, those are returned with an `OptimizationWarning`.
    """
    check_count(q, "q")
    check_count(max_batch_size, "max_batch_size")
    if not min_distance >= 0:
        raise ValueError(
            f"Expected min_distance >= 0, got {min_distance}. Pass 0 to exclude only duplicates."
        )
    points = as_tensor(choices, "choices").detach()
    if points.ndim != 2 or not points.numel():
        raise ValueError(
            f"Expected choices of shape n x d with n > 0, got {tuple(points.shape)}. "
            "Pass one candidate per row."
        )
    check_finite(points, "choices")
    values = evaluate_acquisition(acq_function, points, max_batch_size).to(points.device)
    is_available = torch.ones_like(values, dtype=torch.bool)

    def exclude_neighborhood(center: Tensor) -> None:
        is_available.logical_and_((points - center).norm(dim=1) > min_distance)

    X_pending = getattr(acq_function, "X_pending", None)
    if X_pending is not None:
        for pending_point in X_pending.to(points):
            exclude_neighborhood(pending_point)
    selected_indices: list[int] = []
    while len(selected_indices) < q and bool(is_available.any()):
        available_indices = is_available.nonzero()[:, 0]
        index = int(available_indices[values[available_indices].argmax()])
        selected_indices.append(index)
        exclude_neighborhood(points[index])
    if len(selected_indices) < q:
        warnings.warn(
            f"Expected {q} choices more than {min_distance:g} apart, got only "
            f"{len(selected_indices)}. Lower min_distance or q, or add choices.",
            OptimizationWarning,
            stacklevel=2,
        )
    return points[selected_indices], values[selected_indices]
