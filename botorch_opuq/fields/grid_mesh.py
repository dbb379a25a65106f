"""The points of a run that form a tensor-product grid, which includes every curve in 1-D."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from botorch_opuq.fields.newton_interpolation import interpolate_rows
from botorch_opuq.fields.quadrature import compute_high_order_weights, is_uniform
from botorch_opuq.utils.chunking import iterate_chunks

# Relative to the magnitude of the coordinates. It accepts points that were rounded to float32.
ROUNDING_TOLERANCE = 2e-7
# An upper estimate of the temporary elements per interpolated value, which sets the chunk size.
_ELEMENTS_PER_VALUE = 8
# A distance of more than this fraction of the end step is resolved, however long the axis is.
_END_STEP_FRACTION = 0.01
# Below this ratio of the ends of a geometric axis, its logarithm interpolates no better.
_MIN_LOG_AXIS_RATIO = 100


def is_logarithmic(axis: NDArray) -> bool:
    """Test whether an increasing axis spans decades in equal ratios, as a frequency sweep does."""
    spans_decades = len(axis) > 2 and 0 < _MIN_LOG_AXIS_RATIO * axis[0] <= axis[-1]
    return spans_decades and is_uniform(torch.from_numpy(np.log(axis)))


def compute_end_tolerances(axis: NDArray) -> NDArray:
    """Compute how far rounding may have moved the first and the last coordinate of an axis.

    The float32 resolution alone would exceed the steps of timestamps, and those at the start of a
    logarithmic axis.

    Args:
        axis: Distinct, increasing coordinates.

    Returns:
        2 distances.
    """
    resolutions = ROUNDING_TOLERANCE * np.abs(axis[[0, -1]])
    if len(axis) == 1:
        return resolutions
    steps = np.diff(axis)
    limit = min(resolutions.max(), steps.mean() / 2)
    return np.maximum(resolutions, _END_STEP_FRACTION * steps[[0, -1]]).clip(max=limit)


class MeshInterpolation(NamedTuple):
    """Values at `q` points, extrapolated where the mesh does not cover them.

    Attributes:
        values: `c x q` values.
        variances: `c x q` estimates of their squared errors.
        is_covered: `q` flags that are False for points outside the mesh's region.
    """

    values: NDArray
    variances: NDArray
    is_covered: NDArray


@dataclass(frozen=True, eq=False)
class GridMesh:
    """A tensor-product grid with its nodes in C order.

    Attributes:
        axes: The increasing coordinates along each axis. An axis of length 1 is ignored.
    """

    axes: tuple[NDArray, ...]

    @cached_property
    def nodes(self) -> NDArray:
        """The `k x dim` coordinates."""
        return np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(self.axes))

    @cached_property
    def weights(self) -> NDArray:
        """The `k` quadrature weights."""
        factors = [compute_high_order_weights(torch.from_numpy(axis)).numpy() for axis in self.axes]
        return reduce(np.multiply.outer, factors).ravel()

    def stretch(self, lower: NDArray, upper: NDArray) -> GridMesh:
        """Map the grid affinely onto the box with the `dim` corners `lower` and `upper`."""
        ends = zip(self.axes, lower, upper, strict=True)
        return GridMesh(tuple(np.interp(axis, axis[[0, -1]], [*pair]) for axis, *pair in ends))

    def find_nearest_nodes(self, points: NDArray) -> NDArray:
        """Find the `q` indices of the nodes nearest to `q x dim` points."""
        indices = [
            np.searchsorted((axis[1:] + axis[:-1]) / 2, column)
            for axis, column in zip(self.axes, points.T, strict=True)
        ]
        return np.ravel_multi_index(indices, [len(axis) for axis in self.axes])

    def compute_gradients(self, values: NDArray) -> NDArray:
        """Compute the `c x k x dim` nodal gradients of `c x k` values."""
        grid = values.reshape(len(values), *map(len, self.axes))
        gradients = [
            np.gradient(grid, axis, axis=index + 1, edge_order=2 if len(axis) > 2 else 1)
            if len(axis) > 1
            else np.zeros_like(grid)
            for index, axis in enumerate(self.axes)
        ]
        return np.stack(gradients, -1).reshape(*values.shape, -1)

    def interpolate(self, values: NDArray, points: NDArray) -> MeshInterpolation:
        """Interpolate finite `c x k` values at `q x dim` points, one axis after the other."""
        elements_per_point = _ELEMENTS_PER_VALUE * values.size // len(self.axes[0])
        # Points of another grid share their first coordinates, and with them most of the work.
        first_coordinates, groups = np.unique(points[:, 0], return_inverse=True)
        results = np.empty((2, len(values), len(points)))
        for chunk in iterate_chunks(len(first_coordinates), elements_per_point):
            is_selected = (groups >= chunk.start) & (groups < chunk.stop)
            results[:, :, is_selected] = self._interpolate_axes(values, points[is_selected])
        return MeshInterpolation(results[0], results[1], self.contains(points))

    def contains(self, points: NDArray) -> NDArray:
        """Flag the `q x dim` points that are within the extent of every axis.

        Solvers often omit the initial state, so an axis reaches one step below its first node, and
        a logarithmic one also contains 0. An evenly spaced axis may hold cell centres, so it
        reaches half a step above its last node.
        """
        is_inside = np.ones(len(points), bool)
        for axis, column in zip(self.axes, points.T, strict=True):
            if len(axis) > 1:
                start_tolerance, end_tolerance = compute_end_tolerances(axis)
                margin = (axis[-1] - axis[-2]) / 2 if is_uniform(torch.from_numpy(axis)) else 0
                if is_logarithmic(axis):
                    is_inside &= (column >= axis[0] ** 2 / axis[1]) | (column == 0)
                else:
                    is_inside &= column >= 2 * axis[0] - axis[1] - start_tolerance
                is_inside &= column <= axis[-1] + margin + end_tolerance
        return is_inside

    def _interpolate_axes(self, values: NDArray, points: NDArray) -> tuple[NDArray, NDArray]:
        """Eliminate the axes in order. Points with equal leading coordinates share one row."""
        table = values.T.reshape(1, -1)
        variances = np.zeros_like(table)
        rows = np.zeros(len(points), int)
        for axis, column in zip(self.axes, points.T, strict=True):
            if len(axis) == 1:
                continue
            coordinates, ranks = np.unique(column, return_inverse=True)
            keys, rows = np.unique(rows * len(coordinates) + ranks, return_inverse=True)
            parent_rows, ranks = np.divmod(keys, len(coordinates))
            shape = (len(table), len(axis), -1)
            nearest = GridMesh((axis,)).find_nearest_nodes(coordinates[ranks, None])
            table, errors = _interpolate_along_axis(
                axis, table.reshape(shape), parent_rows, coordinates[ranks]
            )
            variances = variances.reshape(shape)[parent_rows, nearest] + errors**2
        return table[rows].T, variances[rows].T


def _interpolate_along_axis(
    axis: NDArray, values: NDArray, rows: NDArray, points: NDArray
) -> tuple[NDArray, NDArray]:
    """Call `interpolate_rows`; on a logarithmic axis, in the scale with the smaller error."""
    estimates, errors = interpolate_rows(axis, values, rows, points)
    if not is_logarithmic(axis):
        return estimates, errors
    is_positive = points > 0
    log_points = np.log(np.where(is_positive, points, axis[0]))
    log_estimates, log_errors = interpolate_rows(np.log(axis), values, rows, log_points)
    use_log = is_positive[:, None] & ((log_errors < errors) | (points < axis[0])[:, None])
    return np.where(use_log, log_estimates, estimates), np.where(use_log, log_errors, errors)
