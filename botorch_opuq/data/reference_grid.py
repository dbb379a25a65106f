"""The reference for runs on curves or tensor-product grids: its axes, and whether they stretch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from botorch_opuq.fields.extents import choose_extents
from botorch_opuq.fields.grid_mesh import GridMesh

# A curve is oversampled, so that the second interpolation, from the reference, adds little error.
# A noisy one is not: the model identifies noise by its independence between neighbouring nodes.
_CURVE_OVERSAMPLING = 2
_MIN_CURVE_NODES = 128
_MAX_OVERSAMPLED_NODES = 1024
# Coordinates that differ by less than this fraction of their magnitude are one node.
_MERGE_TOLERANCE = 1e-12
# Normalised differences of noise have one size at every order; those of a resolved curve decay.
_NOISE_DIFFERENCE_ORDERS = (6, 8)
_MIN_NOISE_DIFFERENCE_RATIO = 0.7
_NOISE_TEST_RUN_COUNT = 10
# Empirical: weaker noise, relative to the range of the values, matters less than the resolution.
_MIN_RELATIVE_NOISE = 1e-3


def build_reference_grid(
    meshes: Sequence[GridMesh], values: Sequence[NDArray], inputs: NDArray
) -> tuple[GridMesh, list[GridMesh] | None]:
    """Build a grid with the mean density of the runs' nodes.

    Args:
        meshes: The grid of each of `n` runs.
        values: Their `c x k` nodal values.
        inputs: Their `n x d` inputs.

    Returns:
        The reference and, if the extent is geometry, its image in each run.
    """
    dim = len(meshes[0].axes)
    is_curve = sum(len(axis) > 1 for axis in meshes[0].axes) <= 1
    reference_axes = []
    extents = np.empty((len(meshes), 2, dim))
    for index in range(dim):
        axes = [mesh.axes[index] for mesh in meshes]
        profiles = [_average_other_axes(*run, index) for run in zip(meshes, values, strict=True)]
        extents[..., index] = choose_extents(axes, profiles, inputs)
        lower, upper = np.median(extents[..., index], 0)
        mapped_axes = [
            axis if (start, end) == (lower, upper) else _map_axis(axis, start, end, lower, upper)
            for axis, (start, end) in zip(axes, extents[..., index], strict=True)
        ]
        is_oversampled = is_curve and not _is_noisy(axes, profiles)
        reference_axes.append(_pool_axes(mapped_axes, lower, upper, is_oversampled))
    reference = GridMesh(tuple(reference_axes))
    if not np.ptp(extents, axis=0).any():
        return reference, None
    return reference, [reference.stretch(*corners) for corners in extents]


def _map_axis(axis: NDArray, start: float, end: float, lower: float, upper: float) -> NDArray:
    return lower + (axis - start) * (upper - lower) / ((end - start) or 1)


def _average_other_axes(mesh: GridMesh, values: NDArray, index: int) -> NDArray:
    grid = np.moveaxis(values.reshape(len(values), *map(len, mesh.axes)), index + 1, 1)
    return grid.reshape(*grid.shape[:2], -1).mean(2)


def _is_noisy(axes: list[NDArray], profiles: list[NDArray]) -> bool:
    """Test whether noise dominates the high-order differences of every channel in a typical run."""
    sizes = []
    stride = max(1, len(axes) // _NOISE_TEST_RUN_COUNT)
    for axis, profile in zip(axes[::stride], profiles[::stride], strict=True):
        observed = np.flatnonzero(np.isfinite(profile).all(0))[:_MAX_OVERSAMPLED_NODES]
        if len(observed) >= 2 * max(_NOISE_DIFFERENCE_ORDERS):
            values = profile[:, observed]
            # A curve on graded steps may be smooth in the index, though not in the coordinate.
            differences = [
                np.minimum(
                    _compute_difference_size(axis[observed], values, order),
                    _compute_difference_size(observed, values, order),
                )
                for order in _NOISE_DIFFERENCE_ORDERS
            ]
            sizes.append([*differences, np.ptp(values, axis=1)])
    if not sizes:
        return False
    lower_order, higher_order, ranges = np.median(sizes, 0)
    limits = np.maximum(_MIN_NOISE_DIFFERENCE_RATIO * lower_order, _MIN_RELATIVE_NOISE * ranges)
    return bool((higher_order > limits).all())


def _compute_difference_size(axis: NDArray, values: NDArray, order: int) -> NDArray:
    """Compute the `c` median sizes of the divided differences, with weights of unit norm."""
    windows = sliding_window_view(axis, order + 1)
    distances = (windows[:, :, None] - windows[:, None]) / np.ptp(windows, axis=1)[:, None, None]
    weights = 1 / (distances + np.eye(order + 1)).prod(2)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return np.median(np.abs((sliding_window_view(values, order + 1, 1) * weights).sum(2)), 1)


def _pool_axes(axes: list[NDArray], lower: float, upper: float, is_oversampled: bool) -> NDArray:
    """Return the union of the axes if it is small, and else quantiles of their mean density."""
    pooled = np.unique(np.concatenate([*axes, [lower, upper]]).clip(lower, upper))
    pooled = pooled[np.r_[True, np.diff(pooled) > _MERGE_TOLERANCE * np.abs(pooled[1:])]]
    node_count = int(np.quantile([len(axis) for axis in axes], 0.9))
    if is_oversampled:
        oversampled_count = max(_CURVE_OVERSAMPLING * node_count, _MIN_CURVE_NODES)
        node_count = max(node_count, min(oversampled_count, _MAX_OVERSAMPLED_NODES))
    if len(pooled) <= max(map(len, axes)) + 1:
        return pooled
    knots = np.r_[pooled[: -1 : max(1, len(pooled) // (4 * node_count))], pooled[-1]]
    ranks = sum(np.interp(knots, axis, np.linspace(0, 1, len(axis))) for axis in axes)
    # The uniform term bridges intervals that no run covers.
    ranks = ranks + 0.05 * len(axes) * (knots - lower) / (upper - lower)
    return np.unique(np.interp(np.linspace(ranks[0], ranks[-1], max(node_count, 2)), ranks, knots))
