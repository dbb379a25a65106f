"""The reference for runs on unstructured meshes: its nodes, and whether they move."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from botorch_opuq.data.outline import Outline
from botorch_opuq.data.registration import Registration
from botorch_opuq.fields.mesh import get_simplex_mesh
from botorch_opuq.fields.simplex_mesh import SimplexMesh

# All constants are empirical. Distances are in units of the local node spacing.
# Two discretisations of one outline differ by this much, plus a multiple of their roughness.
_REMESHING_DISTANCE = 0.1
_DISTANCE_PER_ROUGHNESS = 4
# A property that fewer runs have is attributed to errors in the reconstruction of their meshes.
_OUTLIER_FRACTION = 0.1
_MAX_POOLING_GROWTH = 4
# Refining a surface, or the boundary of a solid, could otherwise multiply the size of the model.
_MAX_ADDED_NODES = 2000
_REGRESSION_PASSES = 2
# A corner of the reference that fewer runs have is a defect of its mesh.
_MIN_LANDMARK_FRACTION = 0.8


class _Topology(NamedTuple):
    """The properties of a mesh that a morph cannot change."""

    active_axes: tuple[int, ...]
    is_embedded: bool
    component_count: int


_topology_cache: WeakKeyDictionary[SimplexMesh, _Topology] = WeakKeyDictionary()


def build_reference_mesh(
    meshes: Sequence[SimplexMesh], inputs: NDArray
) -> tuple[SimplexMesh, list[NDArray] | None]:
    """Build the reference of `n` meshes.

    If their outlines differ but have one topology, a typical mesh is morphed onto each. Otherwise
    the reference is fixed, and covers the union of their regions at their finest resolution.

    Args:
        meshes: The mesh of each run.
        inputs: Their `n x d` inputs.

    Returns:
        The reference and, if the geometry moves, the `nodes x dim` coordinates in each run.
    """
    if all(np.array_equal(mesh.nodes, meshes[0].nodes) for mesh in meshes):
        return meshes[0], None
    topologies = [_get_topology(mesh) for mesh in meshes]
    common_topology = max(topologies, key=topologies.count)
    typical = _choose_typical_mesh(
        [
            mesh
            for mesh, topology in zip(meshes, topologies, strict=True)
            if topology == common_topology
        ]
    )
    outlier_count = _OUTLIER_FRACTION * len(meshes)
    if (
        len(meshes) - topologies.count(common_topology) > outlier_count
        or sum(_is_displaced(typical, mesh) for mesh in meshes) <= outlier_count
    ):
        return _pool_nodes(typical, meshes), None
    reference = _refine_outline(typical)
    # An outlier of another intrinsic dimension has no comparable outline, and is not morphed.
    rows = [row for row, topology in enumerate(topologies) if topology[:2] == common_topology[:2]]
    morphs = _morph_jointly(reference, [meshes[row] for row in rows], inputs[rows])
    morphs_by_row = dict(zip(rows, morphs, strict=True))
    return reference, [morphs_by_row.get(row, reference.nodes) for row in range(len(meshes))]


def morph_reference(reference: SimplexMesh, mesh: SimplexMesh, predicted_nodes: NDArray) -> NDArray:
    """Compute the `nodes x dim` coordinates of the reference in a further run's region.

    Args:
        reference: The reference mesh.
        mesh: The run's mesh.
        predicted_nodes: The `nodes x dim` coordinates that the other runs predict.
    """
    if _get_topology(mesh)[:2] != _get_topology(reference)[:2]:
        return predicted_nodes
    registration = _get_registration(reference)[0]
    target = Outline.from_mesh(mesh, reference)
    prior_mean = registration.fit_coefficients(predicted_nodes)
    landmark_pairs = registration.match_landmarks(target, prior_mean)
    return registration.morph_nodes(target, registration.refine(target, prior_mean, landmark_pairs))


def _morph_jointly(
    reference: SimplexMesh, meshes: Sequence[SimplexMesh], inputs: NDArray
) -> list[NDArray]:
    """Register each mesh, and then again from a linear regression of the morphs on the inputs.

    An outline does not determine how far nodes slide along it. The regression makes that a smooth
    function of the inputs; otherwise it would be noise to the model.
    """
    registration, cache = _get_registration(reference)
    for mesh in meshes:
        if mesh not in cache:
            target = Outline.from_mesh(mesh, reference)
            cache[mesh] = target, registration.register(target)
    targets = [cache[mesh][0] for mesh in meshes]
    coefficients = np.array([cache[mesh][1] for mesh in meshes])
    design = np.c_[
        np.ones(len(inputs)), (inputs - inputs.mean(0)) / np.ptp(inputs, axis=0).clip(1e-300)
    ]
    smoother = design @ np.linalg.pinv(design, 1e-6)
    for _ in range(_REGRESSION_PASSES):
        prior_means = np.tensordot(smoother, coefficients, 1)
        matches = list(map(registration.match_landmarks, targets, coefficients))
        counts = np.bincount(np.concatenate(matches, 1)[0])
        matches = [
            pairs[:, counts[pairs[0]] >= _MIN_LANDMARK_FRACTION * len(meshes)] for pairs in matches
        ]
        coefficients = np.array(list(map(registration.refine, targets, prior_means, matches)))
    return list(map(registration.morph_nodes, targets, coefficients))


@lru_cache(maxsize=4)
def _get_registration(
    reference: SimplexMesh,
) -> tuple[Registration, WeakKeyDictionary[SimplexMesh, tuple[Outline, NDArray]]]:
    """Get the registration of a reference, and its cache of outlines and independent morphs."""
    return Registration(reference), WeakKeyDictionary()


def _get_topology(mesh: SimplexMesh) -> _Topology:
    if mesh not in _topology_cache:
        component_count = Outline.from_mesh(mesh, mesh).component_count
        _topology_cache[mesh] = _Topology(
            tuple(mesh.active_axes), mesh.is_embedded, component_count
        )
    return _topology_cache[mesh]


def _choose_typical_mesh(meshes: list[SimplexMesh]) -> SimplexMesh:
    """Choose a fine mesh with a central outline.

    The candidates change only when their number doubles, so cached morphs survive most refits.
    """
    candidates = meshes[: 2 ** (len(meshes).bit_length() - 1)]
    outlines = [Outline.from_mesh(mesh, candidates[0]) for mesh in candidates]
    probes = np.concatenate([outline.centroids for outline in outlines])
    probes = probes[:: len(probes) // 256 + 1]
    projections = np.array([outline.project(probes)[0] for outline in outlines])
    deviations = ((projections - projections.mean(0)) ** 2).sum((1, 2))
    node_counts = np.array([len(mesh.nodes) for mesh in candidates])
    is_fine = node_counts >= 0.9 * np.median(node_counts)
    return candidates[int(np.where(is_fine, deviations, np.inf).argmin())]


def _is_displaced(reference: SimplexMesh, mesh: SimplexMesh) -> bool:
    """Test whether a part of either outline is further from the other than remeshing explains."""
    if _get_topology(mesh) != _get_topology(reference):
        return False
    outlines = [Outline.from_mesh(each, reference) for each in (reference, mesh)]
    roughness = max(outline.roughness for outline in outlines)
    for source, target in (outlines, outlines[::-1]):
        distances = target.project(source.corners[:, 0])[1]
        # The local median ignores single missing nodes.
        distance = np.median(distances[source.neighbors], 1).max()
        if distance > _REMESHING_DISTANCE + _DISTANCE_PER_ROUGHNESS * roughness:
            return True
    return False


def _refine_outline(mesh: SimplexMesh) -> SimplexMesh:
    """Bisect the edges at the outline, where extrema lie and the runs' nodes differ in phase."""
    is_on_outline = np.isin(mesh.edges, Outline.from_mesh(mesh, mesh).facets).any(1)
    midpoints = mesh.nodes[mesh.edges[is_on_outline]].mean(1)
    if len(midpoints) > max(len(mesh.nodes) // 2, _MAX_ADDED_NODES):
        return mesh
    refined = get_simplex_mesh(np.unique(np.r_[mesh.nodes, midpoints], axis=0))
    return refined if _get_topology(refined) == _get_topology(mesh) else mesh


def _pool_nodes(typical: SimplexMesh, meshes: Sequence[SimplexMesh]) -> SimplexMesh:
    """Add the nodes of other meshes wherever they are finer than, or outside, the typical one."""
    max_node_count = _MAX_POOLING_GROWTH * max(len(mesh.nodes) for mesh in meshes)
    is_constant = np.ptp(typical.nodes, axis=0) == 0
    min_distance = 1.0
    while True:
        nodes = typical.nodes
        for mesh in meshes:
            nearest = nodes[
                KDTree(typical.normalize(nodes)).query(typical.normalize(mesh.nodes))[1]
            ]
            distances = np.linalg.norm(mesh.normalize(nearest - mesh.nodes), axis=1)
            added = mesh.nodes[distances > min_distance * mesh.spacings]
            nodes = np.r_[nodes, np.where(is_constant, nodes[0], added)]
        if len(nodes) <= max_node_count:
            return get_simplex_mesh(np.unique(nodes, axis=0))
        min_distance *= 1.5
