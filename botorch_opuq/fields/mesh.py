"""Quadrature and interpolation on a run's own points, in any order and with repeats and gaps.

Geometry is computed on the CPU, as for a `Domain`. Results are on the device of the arguments.
"""

from __future__ import annotations

import hashlib
import math
import threading
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from botorch_opuq.fields.grid_mesh import ROUNDING_TOLERANCE, GridMesh, MeshInterpolation
from botorch_opuq.fields.newton_interpolation import interpolate_rows
from botorch_opuq.fields.simplex_mesh import SimplexMesh

Mesh = GridMesh | SimplexMesh

# A mesh with its search trees and gradient operators takes about 1 kB per node.
_MAX_CACHED_NODES = 500_000
# Relative to the largest extent. A coordinate that varies less is constant up to rounding.
_CONSTANT_AXIS_TOLERANCE = 1e-15

_mesh_cache: OrderedDict[bytes, SimplexMesh] = OrderedDict()
_mesh_cache_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class PointSet:
    """The points of one run, and the mesh of the distinct ones.

    Attributes:
        mesh: Its nodes are in lexicographic order, so it does not depend on the points' order.
        node_indices: The `k` indices of the points among the nodes.
    """

    mesh: Mesh
    node_indices: NDArray

    @classmethod
    def from_coordinates(cls, coordinates: NDArray) -> PointSet:
        """Build the mesh of `k x dim` float64 coordinates, or get it from the cache."""
        extents = np.ptp(coordinates, axis=0)
        is_constant = extents <= _CONSTANT_AXIS_TOLERANCE * extents.max()
        coordinates = np.where(is_constant, coordinates.min(0), coordinates) + 0.0  # No -0.0.
        order = np.lexsort(coordinates.T[::-1])
        is_first = np.r_[True, np.diff(coordinates[order], axis=0).any(1)]
        node_indices = np.empty_like(order)
        node_indices[order] = is_first.cumsum() - 1
        nodes = coordinates[order[is_first]]
        axes = tuple(np.unique(column) for column in nodes.T)
        is_grid = math.prod(map(len, axes)) == len(nodes)
        return cls(GridMesh(axes) if is_grid else get_simplex_mesh(nodes), node_indices)

    def average_repeats(self, values: NDArray) -> NDArray:
        """Convert `c x k` values to nodal ones: the midrange of the finite values at each node."""
        lower, upper = self._compute_ranges(values)
        return lower + (upper - lower) / 2

    def interpolate(self, values: NDArray, points: NDArray) -> MeshInterpolation:
        """Interpolate `c x k` values at `q x dim` points.

        Each channel is interpolated between its finite values. It is NaN at a point whose
        nearest node has none.
        """
        result = self._interpolate_observed(values, points)
        # A slice, or a run that stopped at its first point, has no extent along some axes. They
        # are ignored only if all points lie in one parallel slice.
        nodes = self.mesh.nodes
        is_compared = (np.ptp(nodes, axis=0) == 0) & (
            np.ptp(points, axis=0) > ROUNDING_TOLERANCE * np.ptp(nodes, axis=0).max()
        ) | (len(nodes) == 1)
        is_in_slice = np.isclose(points, nodes[0], ROUNDING_TOLERANCE, 0)[:, is_compared].all(1)
        return result._replace(is_covered=result.is_covered & is_in_slice)

    def _interpolate_observed(self, values: NDArray, points: NDArray) -> MeshInterpolation:
        nodal_values = self.average_repeats(values)
        is_observed = np.isfinite(nodal_values)
        if np.array_equal(points, self.mesh.nodes):
            return MeshInterpolation(
                nodal_values, np.zeros_like(nodal_values), np.ones(len(points), bool)
            )
        if is_observed.all():
            return self._interpolate_complete(values, points)

        estimates = np.full((len(values), len(points)), np.nan)
        variances = np.zeros_like(estimates)
        groups: dict[bytes, list[int]] = {}
        for channel in np.flatnonzero(is_observed.any(1)).tolist():
            groups.setdefault(is_observed[channel].tobytes(), []).append(channel)
        for channels in groups.values():
            is_kept = is_observed[channels[0], self.node_indices]
            subset = PointSet.from_coordinates(self.mesh.nodes[self.node_indices[is_kept]])
            result = subset.interpolate(values[channels][:, is_kept], points)
            estimates[channels] = result.values
            variances[channels] = result.variances
        is_covered = self.mesh.interpolate(np.zeros_like(nodal_values[:1]), points).is_covered
        estimates[~is_observed[:, self.mesh.find_nearest_nodes(points)]] = np.nan
        return MeshInterpolation(estimates, variances, is_covered)

    def _compute_ranges(self, values: NDArray) -> tuple[NDArray, NDArray]:
        """Compute the smallest and the largest finite value of each channel at each node."""
        order = np.argsort(self.node_indices)
        starts = np.flatnonzero(np.diff(self.node_indices[order], prepend=-1))
        ordered = np.where(np.isfinite(values), values, np.nan)[:, order]
        return np.fmin.reduceat(ordered, starts, 1), np.fmax.reduceat(ordered, starts, 1)

    def _interpolate_complete(self, values: NDArray, points: NDArray) -> MeshInterpolation:
        """Interpolate without gaps. In 1-D, distinct values at one coordinate are a jump."""
        lower, upper = self._compute_ranges(values)
        middle = lower + (upper - lower) / 2
        jumps = 1 + np.flatnonzero((lower != upper).any(0)[1:-1])
        if points.shape[1] > 1 or not len(jumps):
            return self.mesh.interpolate(middle, points)
        assert isinstance(self.mesh, GridMesh)
        is_rising = middle[:, jumps + 1] >= middle[:, jumps - 1]
        middle[:, jumps] = np.where(is_rising, upper[:, jumps], lower[:, jumps])
        left_limits = np.where(is_rising, lower[:, jumps], upper[:, jumps])
        axis = np.insert(self.mesh.axes[0], jumps, self.mesh.axes[0][jumps])
        table = np.insert(middle, jumps, left_limits, 1).T[None]
        estimates, errors = interpolate_rows(axis, table, np.zeros(len(points), int), points[:, 0])
        return MeshInterpolation(estimates.T, errors.T**2, self.mesh.contains(points))


def get_simplex_mesh(nodes: NDArray) -> SimplexMesh:
    """Triangulate `k x dim` distinct nodes, through a least-recently-used cache."""
    key = hashlib.sha256(nodes.tobytes()).digest() + bytes([nodes.shape[1]])
    with _mesh_cache_lock:
        mesh = _mesh_cache.pop(key, None) or SimplexMesh.from_nodes(nodes.copy())
        while sum(len(cached.nodes) for cached in _mesh_cache.values()) > _MAX_CACHED_NODES:
            _mesh_cache.popitem(last=False)
        _mesh_cache[key] = mesh
    return mesh


def to_float64_array(tensor: Tensor) -> NDArray:
    """Convert a real tensor on any device to a float64 array."""
    return tensor.detach().to("cpu", torch.float64).numpy()


def compute_mesh_weights(coordinates: Tensor) -> Tensor:
    """Compute the quadrature weights of a run's points. Holes and concavities are excluded.

    Args:
        coordinates: `k x dim` coordinates. Repeated points share their weight equally.

    Returns:
        `k` float64 lengths, areas or volumes.
    """
    point_set = PointSet.from_coordinates(to_float64_array(coordinates))
    weights = point_set.mesh.weights / np.bincount(point_set.node_indices)
    return torch.from_numpy(weights[point_set.node_indices]).to(coordinates.device)


def interpolate_on_mesh(coordinates: Tensor, values: Tensor, points: Tensor) -> Tensor:
    """Interpolate a run's values between its own points.

    Args:
        coordinates: `k x dim` coordinates of the values.
        values: `... x k` real values, with NaN where they are unobserved.
        points: `q x dim` coordinates.

    Returns:
        `... x q` values; NaN outside the run's region, and where the nearest value is NaN.
    """
    point_set = PointSet.from_coordinates(to_float64_array(coordinates))
    channel_values = to_float64_array(values).reshape(-1, len(coordinates))
    result = point_set.interpolate(channel_values, to_float64_array(points))
    estimates = np.where(result.is_covered, result.values, np.nan)
    return torch.from_numpy(estimates).to(values).reshape(*values.shape[:-1], len(points))
