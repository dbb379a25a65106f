"""Interpolation and quadrature on the unstructured nodes of a run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from botorch_opuq.fields.grid_mesh import MeshInterpolation
from botorch_opuq.fields.triangulation import choose_axis_scales, compute_measures, triangulate
from botorch_opuq.utils.chunking import iterate_chunks

# The simplices with the nearest centroids are tried first, and more for the remaining points.
_CANDIDATE_COUNTS = (2, 8, 48)
# The remaining constants are empirical. Distances are in units of the nearest simplex's size.
_COVERED_DISTANCE = 0.6
_MAX_EXTRAPOLATION_DISTANCE = 2
# The least-squares fit of a gradient uses two rings of neighbours if one has too few.
_MIN_NEIGHBORS_PER_MONOMIAL = 1.7
_RELATIVE_RIDGE = 1e-4


class MeshLocation(NamedTuple):
    """The points of a mesh nearest to `q` query points.

    Attributes:
        vertices: `q x (m + 1)` node indices of the simplices.
        barycentric: `q x (m + 1)` non-negative weights of those nodes.
        offsets: `q x active_dim` normalised vectors to the query points; zero inside the mesh.
    """

    vertices: NDArray
    barycentric: NDArray
    offsets: NDArray


@dataclass(frozen=True, eq=False)
class SimplexMesh:
    """Segments, triangles or tetrahedra, with a piecewise quadratic interpolant.

    Attributes:
        nodes: `k x dim` distinct coordinates.
        active_axes: The indices of the coordinates that vary. The others are ignored.
        scales: The unit of each active axis in which distances are measured.
        simplices: `s x (m + 1)` node indices, where `m` is the intrinsic dimension.
        multiplicities: `s` factors of the simplices' measures.
    """

    nodes: NDArray
    active_axes: NDArray
    scales: NDArray
    simplices: NDArray
    multiplicities: NDArray

    @classmethod
    def from_nodes(cls, nodes: NDArray) -> SimplexMesh:
        """Triangulate `k x dim` distinct nodes that vary along at least two axes."""
        active_axes = np.flatnonzero(np.ptp(nodes, axis=0))
        scales = choose_axis_scales(nodes[:, active_axes])
        return cls(nodes, active_axes, scales, *triangulate(nodes[:, active_axes] / scales))

    def move_nodes(self, nodes: NDArray) -> SimplexMesh:
        """Return the mesh with the same connectivity at other `k x dim` coordinates."""
        return replace(self, nodes=nodes)

    def normalize(self, points: NDArray) -> NDArray:
        """Convert `... x dim` coordinates to `... x active_dim` isotropic ones."""
        return points[..., self.active_axes] / self.scales

    @property
    def is_embedded(self) -> bool:
        """Whether the mesh is a curve or surface in a space of higher dimension."""
        return self.simplices.shape[1] <= len(self.active_axes)

    @cached_property
    def weights(self) -> NDArray:
        """The `k` quadrature weights, exact for piecewise linear functions."""
        measures = compute_measures(self.nodes[:, self.active_axes][self.simplices])
        vertex_count = self.simplices.shape[1]
        shares = np.repeat(measures * self.multiplicities / vertex_count, vertex_count)
        return np.bincount(self.simplices.ravel(), shares, len(self.nodes))

    @cached_property
    def edges(self) -> NDArray:
        """The `e x 2` node indices of the distinct edges."""
        pairs = list(combinations(range(self.simplices.shape[1]), 2))
        edges = np.sort(self.simplices[:, pairs].reshape(-1, 2), 1).astype(np.int64)
        keys = np.unique(edges[:, 0] * len(self.nodes) + edges[:, 1])
        return np.stack(np.divmod(keys, len(self.nodes)), 1)

    @cached_property
    def spacings(self) -> NDArray:
        """The `k` mean normalised lengths of the edges at each node."""
        ends = self._unit_nodes[self.edges]
        lengths = np.repeat(np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1), 2)
        counts = np.bincount(self.edges.ravel(), minlength=len(self.nodes))
        totals = np.bincount(self.edges.ravel(), lengths, len(self.nodes))
        return np.where(counts > 0, totals / counts.clip(1), lengths.min())

    def find_nearest_nodes(self, points: NDArray) -> NDArray:
        """Find the `q` indices of the nodes nearest to `q x dim` points."""
        return self._node_tree.query(self.normalize(points))[1]

    def compute_gradients(self, values: NDArray) -> NDArray:
        """Compute the `c x k x dim` nodal gradients of `c x k` values."""
        gradients = np.zeros((*values.shape, self.nodes.shape[1]))
        gradients[..., self.active_axes] = self._compute_unit_gradients(values) / self.scales
        return gradients

    def locate(self, points: NDArray) -> MeshLocation:
        """Find the simplex that contains, or is nearest to, each of `q x dim` points."""
        unit_points = self.normalize(points)
        distances, nearest = self._node_tree.query(unit_points)
        vertices = np.repeat(nearest[:, None], self.simplices.shape[1], 1)
        barycentric = np.zeros(vertices.shape)
        barycentric[:, 0] = 1
        tolerances = 1e-9 * self.spacings[nearest]
        for candidate_count in _CANDIDATE_COUNTS:
            pending = np.flatnonzero(distances > tolerances)
            ranks = range(1, min(candidate_count, len(self.simplices)) + 1)
            for chunk in iterate_chunks(len(pending), 64 * candidate_count):
                rows = pending[chunk]
                candidates = self.simplices[self._centroid_tree.query(unit_points[rows], ranks)[1]]
                corners = self._unit_nodes[candidates] - unit_points[rows, None, None]
                weights = project_origin(corners)
                gaps = np.linalg.norm(np.einsum("qsv,qsvd->qsd", weights, corners), axis=2)
                closer = np.flatnonzero(gaps.min(1) < distances[rows])
                best = gaps.argmin(1)[closer]
                vertices[rows[closer]] = candidates[closer, best]
                barycentric[rows[closer]] = weights[closer, best]
                distances[rows[closer]] = gaps[closer, best]
        offsets = unit_points - np.einsum("qv,qvd->qd", barycentric, self._unit_nodes[vertices])
        return MeshLocation(vertices, barycentric, offsets * (distances > tolerances)[:, None])

    def interpolate(self, values: NDArray, points: NDArray) -> MeshInterpolation:
        """Interpolate finite `c x k` values at `q x dim` points.

        The gradient at each end of an edge gives one estimate of the curvature along it. Their
        difference estimates the error, and limits the quadratic term next to a shock. The result
        stays within the range of `values`, so its extrema are those that the solver reported.
        """
        vertices, barycentric, offsets = self.locate(points)
        corner_values = values[:, vertices]
        gradients = self._compute_unit_gradients(values)[:, vertices]
        corners = self._unit_nodes[vertices]
        estimates = (corner_values * barycentric).sum(2)
        errors = np.zeros_like(estimates)
        for first, second in combinations(range(vertices.shape[1]), 2):
            edges = corners[:, second] - corners[:, first]
            increments = corner_values[..., second] - corner_values[..., first]
            start = np.einsum("cqd,qd->cq", gradients[:, :, first], edges) - increments
            end = increments - np.einsum("cqd,qd->cq", gradients[:, :, second], edges)
            limits = np.where(start * end > 0, 2 * np.minimum(np.abs(start), np.abs(end)), 0)
            bubble = barycentric[:, first] * barycentric[:, second]
            estimates += bubble * ((start + end) / 2).clip(-limits, limits)
            errors += bubble * np.abs(start - end) / 2

        distances = np.linalg.norm(offsets, axis=1) / (self.spacings[vertices] * barycentric).sum(1)
        increments = np.einsum("qv,cqvd,qd->cq", barycentric, gradients, offsets)
        estimates += increments / np.maximum(distances / _MAX_EXTRAPOLATION_DISTANCE, 1)
        errors += np.abs(increments) * np.minimum(distances, 1) / 2
        is_covered = distances <= _COVERED_DISTANCE
        excess = np.linalg.norm(offsets, axis=1) / np.ptp(self._unit_nodes, axis=0).max()
        errors += np.ptp(values, axis=1)[:, None] * excess * ~is_covered
        bounded = estimates.clip(values.min(1, keepdims=True), values.max(1, keepdims=True))
        return MeshInterpolation(bounded, errors**2 + (bounded - estimates) ** 2, is_covered)

    @cached_property
    def _unit_nodes(self) -> NDArray:
        return self.normalize(self.nodes)

    @cached_property
    def _node_tree(self) -> KDTree:
        return KDTree(self._unit_nodes)

    @cached_property
    def _centroid_tree(self) -> KDTree:
        return KDTree(self._unit_nodes[self.simplices].mean(1))

    def _compute_unit_gradients(self, values: NDArray) -> NDArray:
        return np.stack([(operator @ values.T).T for operator in self._gradient_operators], 2)

    @cached_property
    def _gradient_operators(self) -> list[csr_array]:
        """One `k x k` derivative matrix per active axis, from local quadratic fits.

        Neighbours follow the edges, so no fit reaches across a hole or a slit.
        """
        node_count = len(self.nodes)
        intrinsic_dim = self.simplices.shape[1] - 1
        shape = (node_count, node_count)
        indices = np.arange(node_count)
        sources, targets = np.r_[self.edges, self.edges[:, ::-1], np.c_[indices, indices]].T
        adjacency = csr_array((np.ones(len(sources)), (sources, targets)), shape)
        monomial_count = intrinsic_dim * (intrinsic_dim + 3) // 2
        is_small = np.diff(adjacency.indptr) <= _MIN_NEIGHBORS_PER_MONOMIAL * monomial_count + 1
        is_kept = is_small[sources] | (sources == targets)
        expansion = csr_array((np.ones(is_kept.sum()), (sources[is_kept], targets[is_kept])), shape)
        pattern = expansion @ adjacency

        entries = np.zeros((pattern.nnz, len(self.active_axes)))
        counts = np.diff(pattern.indptr)
        for count in np.unique(counts[counts > 1]):
            rows = np.flatnonzero(counts == count)
            positions = pattern.indptr[rows, None] + np.arange(count)
            neighbors = pattern.indices[positions]
            offsets = self._unit_nodes[neighbors] - self._unit_nodes[rows, None]
            weights = _fit_gradient_weights(offsets, intrinsic_dim)
            weights[neighbors == rows[:, None]] = -weights.sum(1)
            entries[positions] = weights
        return [csr_array((column, pattern.indices, pattern.indptr), shape) for column in entries.T]


def project_origin(corners: NDArray) -> NDArray:
    """Compute the barycentric coordinates of the origin in simplices, clamped to their interior.

    Args:
        corners: `... x (m + 1) x dim` vertices.

    Returns:
        `... x (m + 1)` non-negative weights that sum to 1.
    """
    edges = corners[..., 1:, :] - corners[..., :1, :]
    gram = np.einsum("...id,...jd->...ij", edges, edges)
    gram = gram * (1 + 1e-14 * np.eye(gram.shape[-1])) + 1e-300 * np.eye(gram.shape[-1])
    moments = -np.einsum("...id,...d->...i", edges, corners[..., 0, :])
    solution = np.linalg.solve(gram, moments[..., None])[..., 0]
    weights = np.concatenate([1 - solution.sum(-1, keepdims=True), solution], -1).clip(0)
    return weights / weights.sum(-1, keepdims=True)


def _fit_gradient_weights(offsets: NDArray, intrinsic_dim: int) -> NDArray:
    """Compute the weights that map differences at `k x j x dim` offsets to a gradient.

    The fit uses whitened tangent coordinates, so stretched cells do not affect its conditioning.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(offsets.swapaxes(1, 2) @ offsets)
    variances = eigenvalues[:, -intrinsic_dim:] + 1e-14 * eigenvalues[:, -1:] + 1e-300
    whitening = eigenvectors[..., -intrinsic_dim:] / np.sqrt(variances / offsets.shape[1])[:, None]
    local = offsets @ whitening
    pairs = np.array(list(combinations_with_replacement(range(intrinsic_dim), 2)))
    monomials = np.concatenate([local, local[..., pairs].prod(3)], 2)
    weighted = monomials / ((local**2).sum(2, keepdims=True) + 1e-2) ** 3
    normal_matrix = weighted.swapaxes(1, 2) @ monomials
    ridge = np.r_[np.full(intrinsic_dim, 1e-10), np.full(len(pairs), _RELATIVE_RIDGE)]
    inverse = np.linalg.inv(normal_matrix + np.diag(ridge))
    return weighted @ inverse[..., :intrinsic_dim] @ whitening.swapaxes(1, 2)
