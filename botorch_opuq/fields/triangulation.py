"""Reconstruction of simplices from nodes: a region with holes, a surface or a curve."""

from __future__ import annotations

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import Delaunay, KDTree

from botorch_opuq.utils.chunking import iterate_chunks

# Relative to the node spacing. It breaks the ties of cospherical and coplanar nodes.
_PERTURBATION = 1e-6
# The remaining constants are empirical.
# Neighbourhoods are flat along a direction whose relative singular value is below this.
_MAX_FLAT_THICKNESS = 0.2
_MAX_SAMPLED_NODES = 500
# A void starts at a simplex whose circumradius is this many times that of the simplices around
# it, and extends over neighbours with a smaller ratio. Both grow with the mesh's irregularity.
_MIN_VOID_CORE_RATIO = 2.2
_VOID_CORE_EXPONENT = 3
_MIN_VOID_RATIO = 1.6
_VOID_EXPONENT = 2
_MAX_REGULAR_RATIO = 4
_MAX_REMAINING_TURN = 0.25
_SURFACE_NEIGHBOR_COUNT = 16
_CURVE_NEIGHBOR_COUNT = 12


class Triangulation(NamedTuple):
    """Simplices of `m + 1` vertices, where `m` is the intrinsic dimension.

    Attributes:
        simplices: `s x (m + 1)` node indices.
        multiplicities: `s` factors of their measures; below 1 where surface triangles overlap.
    """

    simplices: NDArray
    multiplicities: NDArray


def choose_axis_scales(nodes: NDArray) -> NDArray:
    """Choose the unit of each axis in which the neighbourhoods of the nodes are most isotropic.

    The candidates are one unit for all axes, the extent of each, and its mean step.

    Args:
        nodes: `k x dim` distinct coordinates, none of them constant.

    Returns:
        `dim` positive lengths.
    """
    extents = np.ptp(nodes, axis=0)
    level_counts = np.array([len(np.unique(column)) for column in nodes.T])
    candidates = [
        np.full_like(extents, extents.max()),
        extents,
        extents * level_counts.max() / level_counts,
    ]
    scores = [_compute_thicknesses(nodes / scales).prod() for scales in candidates]
    # Random points are isotropic in any unit, so a later candidate needs a clear advantage.
    return candidates[int(np.argmax(np.array(scores) * [1.1, 1, 0.9]))]


def triangulate(nodes: NDArray) -> Triangulation:
    """Connect nodes to simplices of their intrinsic dimension.

    Args:
        nodes: `k x dim` distinct coordinates in isotropic units, with `k >= 2` and `dim >= 2`.
    """
    dim = nodes.shape[1]
    spacings = KDTree(nodes).query(nodes, [2])[0]
    offsets = np.random.default_rng(0).uniform(-1, 1, nodes.shape)
    perturbed = nodes - nodes.mean(0) + _PERTURBATION * spacings * offsets
    local_dim = int((_compute_thicknesses(nodes) > _MAX_FLAT_THICKNESS).sum())
    if len(nodes) > dim + 1:
        simplices = _triangulate_region(perturbed)
        simplices = simplices[_is_nondegenerate(nodes[simplices])]
        # Stretched cells also give flat neighbourhoods, but most of their nodes are interior.
        if len(simplices) and (
            local_dim == dim or 2 * len(np.unique(find_boundary_facets(simplices)[0])) < len(nodes)
        ):
            return Triangulation(simplices, np.ones(len(simplices)))
    elif len(nodes) == dim + 1 and _is_nondegenerate(nodes[None])[0]:
        return Triangulation(np.arange(dim + 1)[None], np.ones(1))
    if min(local_dim, dim - 1) >= 2:
        surface = _triangulate_surface(perturbed)
        if len(surface.simplices):
            return surface
    return _connect_curve(nodes)


def find_boundary_facets(simplices: NDArray) -> tuple[NDArray, NDArray]:
    """Find the facets that belong to one simplex only.

    Args:
        simplices: `s x (m + 1)` node indices.

    Returns:
        The `f x m` node indices of the facets, and the `f` indices of the opposite nodes.
    """
    vertex_count = simplices.shape[1]
    rotations = np.concatenate([np.roll(simplices, shift, 1) for shift in range(vertex_count)])
    facets = np.sort(rotations[:, 1:], 1)
    order = np.lexsort(facets.T)
    is_distinct = np.r_[True, np.diff(facets[order], axis=0).any(1), True]
    boundary = order[is_distinct[1:] & is_distinct[:-1]]
    return facets[boundary], rotations[boundary, 0]


def compute_measures(vertices: NDArray) -> NDArray:
    """Compute the `s` lengths, areas or volumes of simplices with `s x (m + 1) x dim` vertices."""
    edges = vertices[:, 1:] - vertices[:, :1]
    if edges.shape[1] == edges.shape[2]:
        return np.abs(np.linalg.det(edges)) / math.factorial(edges.shape[1])
    gram_determinants = np.linalg.det(edges @ edges.swapaxes(1, 2))
    return np.sqrt(gram_determinants.clip(0)) / math.factorial(edges.shape[1])


def label_components(node_count: int, sources: NDArray, targets: NDArray) -> NDArray:
    """Label the connected components of a graph whose edges join `sources` and `targets`."""
    graph = coo_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _compute_thicknesses(nodes: NDArray) -> NDArray:
    """Compute the `dim` median singular values of neighbourhoods, relative to the largest."""
    samples = nodes[:: -(-len(nodes) // _MAX_SAMPLED_NODES)]
    neighbor_count = min(3 * nodes.shape[1], len(nodes))
    neighborhoods = nodes[KDTree(nodes).query(samples, neighbor_count)[1]]
    centered = neighborhoods - neighborhoods.mean(1, keepdims=True)
    eigenvalues = np.linalg.eigvalsh(centered.swapaxes(1, 2) @ centered).clip(0)
    return np.sqrt(np.median(eigenvalues / eigenvalues[:, -1:], 0))


def _is_nondegenerate(vertices: NDArray) -> NDArray:
    """Flag the simplices that are not flat up to the perturbation or single-precision rounding."""
    lengths = np.linalg.norm(vertices[:, 1:] - vertices[:, :1], axis=2)
    return compute_measures(vertices) > 10 * _PERTURBATION * lengths.prod(1)


def _triangulate_region(nodes: NDArray) -> NDArray:
    """Remove the holes and concavities from the Delaunay triangulation."""
    delaunay = Delaunay(nodes)
    simplices = delaunay.simplices
    # Each facet of the lifted paraboloid is the equation of a circumsphere.
    slopes = -2 * delaunay.paraboloid_scale * np.minimum(delaunay.equations[:, -2:-1], -1e-30)
    radii = np.linalg.norm(delaunay.equations[:, :-2] / slopes - nodes[simplices[:, 0]], axis=1)
    node_radii = np.full(len(nodes), np.inf)
    np.minimum.at(node_radii, simplices, radii[:, None])
    ratios = radii / node_radii[simplices].max(1)
    irregularity = np.quantile(ratios[ratios < _MAX_REGULAR_RATIO], 0.9)

    is_large = ratios > max(_MIN_VOID_RATIO, irregularity**_VOID_EXPONENT)
    is_core = ratios > max(_MIN_VOID_CORE_RATIO, irregularity**_VOID_CORE_EXPONENT)
    is_link = is_large[:, None] & is_large[delaunay.neighbors] & (delaunay.neighbors >= 0)
    labels = label_components(len(simplices), is_link.nonzero()[0], delaunay.neighbors[is_link])
    is_kept = ~np.isin(labels, labels[is_core])
    if nodes.shape[1] == 2:
        is_kept ^= _find_boundary_defects(nodes, simplices, delaunay.neighbors, is_kept)
    return simplices[is_kept]


def _find_boundary_defects(
    nodes: NDArray, triangles: NDArray, neighbors: NDArray, is_kept: NDArray
) -> NDArray:
    """Flag the triangles that cut across a re-entrant corner, or whose absence leaves a notch.

    Their size is ordinary, but toggling one straightens the boundary at both ends of its base.
    """
    corners = (nodes @ np.array([1, 1j]))[triangles]
    angles = np.abs(
        np.angle((np.roll(corners, 1, 1) - corners) / (np.roll(corners, 2, 1) - corners))
    )
    turns = np.bincount(triangles[is_kept].ravel(), angles[is_kept].ravel(), len(nodes)) - np.pi
    before = turns[triangles]
    after = before + np.where(is_kept[:, None], -angles, angles)
    # The neighbour at the index of a vertex is across the opposite edge.
    is_apex = (neighbors < 0) | ~is_kept[neighbors]
    is_apex_interior = np.isclose(np.maximum(before, after), np.pi)
    base_before = (np.abs(before) * ~is_apex).sum(1)
    base_after = (np.abs(after) * ~is_apex).sum(1)
    is_straighter = base_after < _MAX_REMAINING_TURN * base_before
    return (is_apex.sum(1) == 1) & (is_apex & is_apex_interior).any(1) & is_straighter


@np.errstate(divide="ignore", invalid="ignore")
def _triangulate_surface(nodes: NDArray) -> Triangulation:
    """Collect the Delaunay triangles around each node in its own tangent plane."""
    neighbor_count = min(_SURFACE_NEIGHBOR_COUNT, len(nodes) - 1)
    neighbors = KDTree(nodes).query(nodes, range(2, neighbor_count + 2))[1]
    pairs = np.array(list(combinations(range(neighbor_count), 2)))
    triangles = []
    for chunk in iterate_chunks(len(nodes), neighbor_count**3):
        offsets = nodes[neighbors[chunk]] - nodes[chunk, None]
        directions = offsets / (offsets**2).sum(2, keepdims=True)
        tangents = np.linalg.eigh(directions.swapaxes(1, 2) @ directions)[1][..., -2:]
        planar = (offsets @ tangents) @ np.array([1, 1j])
        # Projection must not move a node of the opposite sheet of a thin body closer.
        planar *= np.linalg.norm(offsets, axis=2) / np.abs(planar)
        first, second = planar[:, pairs[:, 0]], planar[:, pairs[:, 1]]
        centers = first * second * (first - second).conj() / (2j * (first.conj() * second).imag)
        radii = np.abs(centers)
        is_empty = np.abs(planar[:, None] - centers[..., None]).min(2) > radii * (1 - 1e-10)
        smallest_radii = np.where(is_empty, radii, np.inf).min(1, keepdims=True)
        rows, columns = np.nonzero(is_empty & (radii < _MAX_REGULAR_RATIO * smallest_radii))
        rows += chunk.start
        triangles.append(np.c_[rows, neighbors[rows[:, None], pairs[columns]]])
    simplices, votes = np.unique(np.sort(np.concatenate(triangles), 1), return_counts=True, axis=0)
    is_kept = _is_nondegenerate(nodes[simplices])
    return Triangulation(simplices[is_kept], votes[is_kept] / 3)


def _connect_curve(nodes: NDArray) -> Triangulation:
    """Join each node to its nearest neighbour, and to the nearest one on the opposite side."""
    neighbor_count = min(_CURVE_NEIGHBOR_COUNT, len(nodes) - 1)
    neighbors = KDTree(nodes).query(nodes, range(2, neighbor_count + 2))[1]
    offsets = nodes[neighbors] - nodes[:, None]
    is_opposite = (offsets * offsets[:, :1]).sum(2) < 0
    indices = np.arange(len(nodes))
    opposites = neighbors[indices, is_opposite.argmax(1)]
    segments = np.r_[np.c_[indices, neighbors[:, 0]], np.c_[indices, opposites]]
    simplices = np.unique(np.sort(segments, 1), axis=0)
    return Triangulation(simplices, np.ones(len(simplices)))
