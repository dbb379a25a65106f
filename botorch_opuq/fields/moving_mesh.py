"""Differentiable, batched quadrature and interpolation on a reference domain whose nodes move."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.mesh import get_simplex_mesh
from botorch_opuq.fields.stencil import Stencil
from botorch_opuq.utils.autograd import disable_inference_mode
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.devices import get_device_copy

# The simplices around this many nearest nodes are searched for the one that contains a point.
_NEAREST_NODE_COUNT = 3
# Keeps the barycentric coordinates of a collapsed simplex finite.
_JITTER = 1e-12


class _Connectivity(NamedTuple):
    """The `SimplexMesh` of a domain as tensors, and the `nodes x degree` simplices at each node."""

    active_axes: Tensor
    scales: Tensor
    simplices: Tensor
    multiplicities: Tensor
    incident_simplices: Tensor


def compute_moving_weights(domain: Domain, node_coordinates: Tensor) -> Tensor:
    """Compute the quadrature weights of moved nodes.

    Args:
        domain: The reference domain.
        node_coordinates: `... x nodes x dim` coordinates.

    Returns:
        `... x nodes` weights.
    """
    if domain.scattered is None:
        weights = get_device_copy(domain.weights, node_coordinates.device).flatten()
        stretches = _get_grid_stretches(domain, node_coordinates)[1]
        return stretches.prod(-1, keepdim=True) * weights.to(stretches)
    mesh = _get_connectivity(domain, node_coordinates.device)
    corners = node_coordinates[..., mesh.active_axes][..., mesh.simplices, :]
    edges = corners[..., 1:, :] - corners[..., :1, :]
    if edges.shape[-1] == edges.shape[-2]:
        volumes = _compute_determinants(edges).abs()
    else:
        squared_volumes = _compute_determinants(edges @ edges.mT)
        volumes = squared_volumes.clamp_min(torch.finfo(edges.dtype).tiny).sqrt()
    vertex_count = mesh.simplices.shape[1]
    shares = volumes * mesh.multiplicities.to(volumes) / math.factorial(vertex_count)
    return torch.zeros_like(node_coordinates[..., 0]).index_add(
        -1, mesh.simplices.flatten(), shares.repeat_interleave(vertex_count, -1)
    )


def interpolate_on_moving_mesh(
    domain: Domain, node_coordinates: Tensor, values: Tensor, points: Tensor
) -> Tensor:
    """Interpolate linearly between moved nodes. An outside point gets a boundary value.

    Args:
        domain: The reference domain.
        node_coordinates: `... x nodes x dim` coordinates.
        values: `... x c x nodes` values.
        points: `q x dim` coordinates.

    Returns:
        `... x c x q` values.
    """
    compute_stencil = _compute_grid_stencil if domain.scattered is None else _compute_mesh_stencil
    indices, weights = compute_stencil(domain, node_coordinates, points.to(node_coordinates))
    flat_indices = indices.flatten(-2)[..., None, :].expand(*values.shape[:-1], -1)
    corner_values = values.gather(-1, flat_indices).unflatten(-1, indices.shape[-2:])
    return (corner_values * weights[..., None, :, :]).sum(-1)


def _get_grid_stretches(domain: Domain, node_coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """Get the `... x dim` origin of a moved grid, and the stretch factors of its axes."""
    nodes = get_device_copy(domain.nodes, node_coordinates.device).to(node_coordinates)
    extents = nodes[-1] - nodes[0]
    origins = node_coordinates[..., 0, :]
    stretches = (node_coordinates[..., -1, :] - origins) / extents.where(extents > 0, 1)
    return origins, stretches.clamp_min(_JITTER).where(extents > 0, 1)


def _compute_grid_stencil(domain: Domain, node_coordinates: Tensor, points: Tensor) -> Stencil:
    origins, stretches = _get_grid_stretches(domain, node_coordinates)
    offsets = (points - origins[..., None, :]) / stretches[..., None, :]
    weights = torch.ones_like(offsets[..., :1])
    indices = torch.zeros_like(weights, dtype=torch.int64)
    for reference_axis, column in zip(domain.axes, offsets.unbind(-1), strict=True):
        if len(reference_axis) == 1:
            continue
        axis = get_device_copy(reference_axis, points.device)
        coordinates = column.to(axis)[..., None] + axis[0]
        cells = (torch.searchsorted(axis, coordinates.detach()) - 1).clamp(0, len(axis) - 2)
        fractions = ((coordinates - axis[cells]) / axis.diff()[cells]).clamp(0, 1).to(weights)
        indices = indices * len(axis) + cells
        indices = torch.cat([indices, indices + 1], -1)
        weights = torch.cat([weights * (1 - fractions), weights * fractions], -1)
    return Stencil(indices, weights)


def _compute_mesh_stencil(domain: Domain, node_coordinates: Tensor, points: Tensor) -> Stencil:
    mesh = _get_connectivity(domain, points.device)
    scales = mesh.scales.to(points)
    nodes = (node_coordinates[..., mesh.active_axes] / scales).reshape(
        -1, node_coordinates.shape[-2], len(scales)
    )
    unit_points = points[:, mesh.active_axes] / scales
    rows = torch.arange(len(nodes), device=points.device)[:, None, None]
    selections = []
    with torch.no_grad():
        for chunk in iterate_chunks(len(nodes), len(points) * nodes[0].numel()):
            squared_distances = (nodes[chunk, None] - unit_points[:, None]).square().sum(-1)
            nearest = squared_distances.topk(min(_NEAREST_NODE_COUNT, nodes.shape[1]), -1, False)[1]
            candidates = mesh.incident_simplices[nearest].flatten(-2)
            corners = nodes[rows[chunk, None], mesh.simplices[candidates]]
            corners = corners - unit_points[:, None, None]
            gaps = (_project_origin(corners)[..., None] * corners).sum(-2).norm(dim=-1)
            selections.append(candidates.gather(-1, gaps.argmin(-1, keepdim=True))[..., 0])
    indices = mesh.simplices[torch.cat(selections)]
    weights = _project_origin(nodes[rows, indices] - unit_points[:, None])
    shape = (*node_coordinates.shape[:-2], *indices.shape[1:])
    return Stencil(indices.reshape(shape), weights.reshape(shape))


def _project_origin(corners: Tensor) -> Tensor:
    """Compute the clamped barycentric coordinates of the origin in `... x v x dim` simplices."""
    edges = (corners[..., 1:, :] - corners[..., :1, :]).double()
    gram = edges @ edges.mT
    gram = gram + torch.diag_embed(_JITTER * gram.diagonal(dim1=-2, dim2=-1) + _JITTER**3)
    solution = torch.linalg.solve(gram, -edges @ corners[..., 0, :, None].double())[..., 0]
    weights = torch.cat([1 - solution.sum(-1, keepdim=True), solution], -1).clamp_min(0)
    return (weights / weights.sum(-1, keepdim=True)).to(corners)


def _compute_determinants(matrices: Tensor) -> Tensor:
    """Expand determinants of order 1 to 3, which is much faster than an LU factorisation."""
    rows = matrices.unbind(-2)
    if len(rows) == 1:
        return rows[0][..., 0]
    if len(rows) == 2:
        return rows[0][..., 0] * rows[1][..., 1] - rows[0][..., 1] * rows[1][..., 0]
    return (rows[0] * torch.linalg.cross(rows[1], rows[2])).sum(-1)


@lru_cache(maxsize=8)
@disable_inference_mode()
def _get_connectivity(domain: Domain, device: torch.device) -> _Connectivity:
    mesh = get_simplex_mesh(domain.nodes.numpy())
    vertices = mesh.simplices.ravel()
    counts = np.bincount(vertices, minlength=len(mesh.nodes))
    # A node with fewer simplices than the maximum repeats them.
    positions = (counts.cumsum() - counts)[:, None] + np.arange(counts.max()) % counts.clip(1)[
        :, None
    ]
    incident = np.argsort(vertices, kind="stable").take(positions, mode="clip")
    arrays = (
        mesh.active_axes,
        mesh.scales,
        mesh.simplices.astype(np.int64),
        mesh.multiplicities,
        incident // mesh.simplices.shape[1],
    )
    return _Connectivity(*(torch.tensor(array, device=device) for array in arrays))
