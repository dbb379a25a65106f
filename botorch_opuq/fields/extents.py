"""Whether runs of different extents along an axis were interrupted, or differ in geometry."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from botorch_opuq.fields.grid_mesh import compute_end_tolerances

# Empirical: the cross-validated R² above which the inputs determine an end.
_MIN_EXPLAINED_VARIANCE = 0.8
_COMPARISON_POINT_COUNT = 64


def infer_complete_end(
    axes: list[NDArray], profiles: list[NDArray], inputs: NDArray | None
) -> float | None:
    """Infer the upper end of a complete run, or None if each run's own end is its geometry.

    That is the end of most runs, unless their inputs set it. It is also the largest end if several
    runs reach it, and the ends of the others look like interruptions.

    Args:
        axes: The increasing coordinates of each of `n` runs.
        profiles: Their `c x k` values.
        inputs: Their `n x d` inputs, or None if unknown.
    """
    ends = np.array([axis[-1] for axis in axes])
    tolerance = _compute_tolerance(axes)
    median = np.quantile(ends, 0.5, method="lower")
    has_end = np.abs(ends - median) <= tolerance
    if 2 * has_end.sum() > len(ends):
        is_geometry = inputs is not None and _is_set_by_inputs(ends, has_end, inputs, tolerance)
        return None if is_geometry else float(median)
    has_end = ends >= ends.max() - tolerance
    if inputs is None or has_end.sum() < 2 or _is_set_by_inputs(ends, has_end, inputs, tolerance):
        return None
    is_geometry = _is_explained_by_inputs(ends, inputs) or _is_stretching_closer(axes, profiles)
    return None if is_geometry else float(ends.max())


def choose_extents(axes: list[NDArray], profiles: list[NDArray], inputs: NDArray) -> NDArray:
    """Choose the `n x 2` intervals that correspond to each other; equal if nothing stretches.

    Ends that the runs do not share are geometry, unless they look like interruptions: the inputs
    do not explain them, and the runs are more alike in fixed coordinates.

    Args:
        axes, profiles, inputs: As for `infer_complete_end`.
    """
    own_extents = np.array([axis[[0, -1]] for axis in axes])
    if max(map(len, axes)) == 1:
        return np.full_like(own_extents, np.median(own_extents))
    starts = -_choose_ends([-axis[::-1] for axis in axes], inputs)
    extents = np.c_[starts, _choose_ends(axes, inputs)]
    is_geometry = all(
        not np.ptp(ends) or _is_explained_by_inputs(ends, inputs) for ends in extents.T
    )
    if is_geometry or _is_stretching_closer(axes, profiles):
        return extents
    fixed_extent = [extents[:, 0].min(), extents[:, 1].max()]
    return np.tile(fixed_extent, (len(axes), 1))


def _choose_ends(axes: list[NDArray], inputs: NDArray) -> NDArray:
    """Return the upper end that most runs share, `n` times, or else each run's own.

    A solver that steps past the end, or stops just before it, shares it up to one step.
    """
    ends = np.array([axis[-1] for axis in axes])
    penultimates = np.array([axis[-2:][0] for axis in axes])
    candidates = np.sort(ends[ends >= penultimates.max()])
    tolerance = _compute_tolerance(axes)
    counts = np.searchsorted(candidates, candidates + tolerance, "right") - np.arange(
        len(candidates)
    )
    end = candidates[counts.argmax()]
    is_shared = 2 * counts.max() > len(axes)
    if is_shared and _is_set_by_inputs(ends, np.abs(ends - end) <= tolerance, inputs, tolerance):
        return ends
    is_within_step = 2 * (2 * ends - penultimates >= candidates[0]).sum() > len(axes)
    if is_shared or (is_within_step and not _is_explained_by_inputs(ends, inputs)):
        return np.full_like(ends, end)
    return ends


def _is_explained_by_inputs(ends: NDArray, inputs: NDArray) -> bool:
    """Test whether a linear regression on all inputs, or on one, predicts left-out ends."""
    scaled = (inputs - inputs.mean(0)) / np.ptp(inputs, axis=0).clip(1e-300)
    best_input = np.abs(ends @ scaled / np.linalg.norm(scaled, axis=0).clip(1e-300)).argmax()
    for regressors in (scaled, scaled[:, [best_input]]):
        if len(ends) >= regressors.shape[1] + 4:
            design = np.c_[np.ones(len(ends)), regressors]
            inverse = np.linalg.pinv(design)
            leverages = (design * inverse.T).sum(1)
            residuals = (ends - design @ (inverse @ ends)) / (1 - leverages).clip(1e-12)
            if np.mean(residuals**2) < (1 - _MIN_EXPLAINED_VARIANCE) * ends.var():
                return True
    return False


def _is_stretching_closer(axes: list[NDArray], profiles: list[NDArray]) -> bool:
    """Compare consecutive runs at equal fractions of their extents, and at equal coordinates."""
    fractions = np.linspace(0, 1, _COMPARISON_POINT_COUNT)

    def sample(run: int, lower: float, upper: float) -> NDArray:
        points = lower + (upper - lower) * fractions
        return np.array([np.interp(points, axes[run], channel) for channel in profiles[run]])

    squared_differences = np.zeros((2, len(profiles[0])))
    for run in range(1, len(axes)):
        overlap = max(axes[run - 1][0], axes[run][0]), min(axes[run - 1][-1], axes[run][-1])
        if overlap[0] >= overlap[1]:
            continue
        stretched = sample(run, *axes[run][[0, -1]]) - sample(run - 1, *axes[run - 1][[0, -1]])
        fixed = sample(run, *overlap) - sample(run - 1, *overlap)
        # Both sums omit the same samples where a run has gaps.
        differences = np.where(np.isnan(stretched + fixed), 0, [stretched, fixed])
        squared_differences += (differences**2).sum(2)
    shares = squared_differences / squared_differences.sum(0).clip(1e-300)
    return bool(shares[0].sum() <= shares[1].sum())


def _compute_tolerance(axes: list[NDArray]) -> float:
    return float(np.median([compute_end_tolerances(axis)[1] for axis in axes]))


def _is_set_by_inputs(ends: NDArray, has_end: NDArray, inputs: NDArray, tolerance: float) -> bool:
    """Test whether the runs `has_end` share their end only because they share some inputs.

    A discrete length has that effect, and so has a search that converges to a bound of a length.
    The inputs that those runs share must then determine the end of every run.
    """
    is_constant = np.ptp(inputs[has_end], axis=0) == 0
    if has_end.all() or not is_constant.any():
        return False
    _, first_rows, groups = np.unique(
        inputs[:, is_constant], axis=0, return_index=True, return_inverse=True
    )
    return bool((np.abs(ends - ends[first_rows[groups.ravel()]]) <= 2 * tolerance).all())
