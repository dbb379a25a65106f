"""The outline of a mesh: the boundary of a region, or the whole of a curve or surface."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from botorch_opuq.fields.simplex_mesh import SimplexMesh, project_origin
from botorch_opuq.fields.triangulation import (
    compute_measures,
    find_boundary_facets,
    label_components,
)

_CANDIDATE_FACET_COUNT = 8
# Empirical: a smaller component is a gap between irregular nodes, or a degenerate simplex.
_MIN_COMPONENT_NODES_PER_DIM = 4
# Of the mean normal projector at a node. In 2-D, this is a turn of 37 degrees.
_MIN_CORNER_SHARPNESS = 0.1


class Landmarks(NamedTuple):
    """The corners of an outline.

    Attributes:
        nodes: `j` node indices.
        points: `j x dim` coordinates.
        directions: `j` rows, each the normalised mean orientation of the adjacent facets.
        turns: `j` angles between those orientations.
        spacings: `j` local node spacings.
    """

    nodes: NDArray
    points: NDArray
    directions: NDArray
    turns: NDArray
    spacings: NDArray


@dataclass(frozen=True, eq=False)
class Outline:
    """The `f` facets of an outline, in the normalised coordinates of a reference mesh.

    Attributes:
        facets: `f x v` node indices.
        corners: `f x v x dim` coordinates of those nodes.
        spacings: `f` local node spacings.
        projectors: `f x dim x dim` orthogonal projectors onto the facets' normal spaces.
        orientations: `f x j` outward unit normals; for a curve or surface, which has no outside,
            the flattened projectors.
        labels: `f` indices of the connected components, from the largest extent to the smallest.
    """

    facets: NDArray
    corners: NDArray
    spacings: NDArray
    projectors: NDArray
    orientations: NDArray
    labels: NDArray

    @classmethod
    def from_mesh(cls, mesh: SimplexMesh, reference: SimplexMesh) -> Outline:
        """Extract the outline of `mesh`, in the coordinates of `reference.normalize`."""
        nodes = reference.normalize(mesh.nodes)
        facets, opposites = (
            (mesh.simplices, None) if mesh.is_embedded else find_boundary_facets(mesh.simplices)
        )
        sources = facets[:, :1].repeat(facets.shape[1], 1).ravel()
        node_labels = label_components(len(nodes), sources, facets.ravel())
        if mesh.is_embedded:  # Gaps in a reconstructed curve or surface are not topology.
            node_labels[:] = 0
        sizes = np.bincount(node_labels)
        minimum_size = min(_MIN_COMPONENT_NODES_PER_DIM * nodes.shape[1], sizes.max())
        is_kept = sizes[node_labels[facets[:, 0]]] >= minimum_size
        facets = facets[is_kept]
        corners = nodes[facets]
        labels = np.unique(node_labels[facets[:, 0]], return_inverse=True)[1]
        extents = [
            np.ptp(corners[labels == label], axis=(0, 1)).sum() for label in np.unique(labels)
        ]
        labels = np.argsort(np.argsort(extents)[::-1])[labels]

        edges = corners[:, 1:] - corners[:, :1]
        tangents = np.linalg.qr(edges.swapaxes(1, 2))[0]
        projectors = np.eye(nodes.shape[1]) - tangents @ tangents.swapaxes(1, 2)
        orientations = projectors.reshape(len(facets), -1) / 2
        if opposites is not None:
            normals = np.einsum("fij,fj->fi", projectors, corners[:, 0] - nodes[opposites[is_kept]])
            orientations = normals / np.linalg.norm(normals, axis=1, keepdims=True)
        lengths = np.linalg.norm(edges, axis=2).mean(1)
        centroids = corners.mean(1)
        neighbors = KDTree(centroids).query(centroids, range(1, min(5, len(facets)) + 1))[1]
        spacings = np.median(lengths[neighbors], 1)
        return cls(facets, corners, spacings, projectors, orientations, labels)

    @property
    def component_count(self) -> int:
        """The number of connected components: in a connected region, 1 plus the number of holes."""
        return int(self.labels.max()) + 1

    @cached_property
    def centroids(self) -> NDArray:
        """The `f x dim` centroids of the facets."""
        return self.corners.mean(1)

    @cached_property
    def measures(self) -> NDArray:
        """The `f` lengths or areas of the facets."""
        return compute_measures(self.corners)

    @cached_property
    def neighbors(self) -> NDArray:
        """The `f x j` indices of the facets nearest to each facet, starting with itself."""
        return self._find_facets(self.centroids, 4 * self.corners.shape[1] - 1)

    @cached_property
    def roughness(self) -> float:
        """The typical deviation of an orientation from its neighbours' mean; 0 if smooth."""
        nearest = self.orientations[self.neighbors[:, 1 : self.corners.shape[1] + 1]]
        if not nearest.size:
            return 0.0
        return float(np.median(np.linalg.norm(self.orientations - nearest.mean(1), axis=1)))

    @cached_property
    def landmarks(self) -> Landmarks:
        """The corners, where the adjacent normals span all directions, and curve ends."""
        vertex_count, dim = self.corners.shape[1:]
        nodes, first, inverse, counts = np.unique(self.facets.ravel(), True, True, True)
        points = self.corners.reshape(-1, dim)[first]
        spacings = self.spacings[first // vertex_count]
        projectors = np.zeros((len(nodes), dim, dim))
        orientations = np.zeros((len(nodes), self.orientations.shape[1]))
        np.add.at(projectors, inverse, self.projectors.repeat(vertex_count, 0))
        np.add.at(orientations, inverse, self.orientations.repeat(vertex_count, 0))
        sharpness = np.linalg.eigvalsh(projectors)[:, 0] / counts + (counts == 1) * (
            vertex_count == 2
        )
        rows = np.flatnonzero(sharpness > _MIN_CORNER_SHARPNESS)
        means = orientations[rows] / counts[rows, None]
        lengths = np.linalg.norm(means, axis=1, keepdims=True) / np.linalg.norm(
            self.orientations[0]
        )
        turns = np.where(counts[rows] > 1, 2 * np.arccos(lengths[:, 0].clip(0, 1)), np.pi)
        return Landmarks(
            nodes[rows], points[rows], means / lengths.clip(1e-12), turns, spacings[rows]
        )

    def project(self, points: NDArray) -> tuple[NDArray, NDArray]:
        """Project `q x dim` points onto the outline.

        Returns:
            The `q x dim` projections, and the `q` distances in units of the local spacing.
        """
        candidates = self._find_facets(points, _CANDIDATE_FACET_COUNT)
        corners = self.corners[candidates] - points[:, None, None]
        offsets = np.einsum("qfv,qfvd->qfd", project_origin(corners), corners)
        distances = np.linalg.norm(offsets, axis=2)
        best = np.arange(len(points)), distances.argmin(1)
        return points + offsets[best], distances[best] / self.spacings[candidates[best]]

    def _find_facets(self, points: NDArray, count: int) -> NDArray:
        return self._tree.query(points, range(1, min(count, len(self.facets)) + 1))[1]

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.centroids)
