"""Moments of a predicted field at arbitrary points, on a reference built from per-run grids."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.grid_mesh import GridMesh
from botorch_opuq.fields.mesh import Mesh, get_simplex_mesh, to_float64_array
from botorch_opuq.fields.moving_mesh import interpolate_on_moving_mesh
from botorch_opuq.fields.stencil import raise_if_outside_domain

# In units of the geometry's extent. Points further outside indicate wrong units or axis order.
_MAX_OUTSIDE_DISTANCE = 3
# A predicted axis keeps this fraction of the reference's extent, so that it stays increasing.
_MIN_STRETCH = 1e-3


def predict_on_mesh(
    domain: Domain,
    points: Tensor,
    mean: Tensor,
    covariance_root: Tensor,
    variances: Tensor,
    *,
    is_moving: bool,
) -> tuple[Tensor, Tensor]:
    """Evaluate the Gaussian prediction for one input at fixed points.

    To first order, the error at a fixed point is that of the nodal value minus the gradient times
    that of the node's coordinates. Errors that merely slide a node along the field cancel.

    Args:
        domain: The reference domain.
        points: `q x dim` coordinates.
        mean: `C x nodes`: `c` value channels, then `dim` coordinate channels if `is_moving`.
        covariance_root: `r x C x nodes` factors of the correlated part of the covariance.
        variances: `C x nodes` variances of the independent part.
        is_moving: Whether the coordinates of the nodes are predicted too.

    Returns:
        The `c x q` mean and standard deviation. The latter includes the errors of the geometry,
        of interpolation and of extrapolation. Both are differentiable in the nodal moments,
        and the mean is twice differentiable in `points`.

    Raises:
        ValueError: If a point is several times the geometry's size away from it.
    """
    channel_count = len(mean) - domain.dim * is_moving
    values, coordinates = np.split(to_float64_array(mean), [channel_count])
    mesh = _get_predicted_mesh(domain, coordinates.T if is_moving else None)
    query_points = to_float64_array(points)
    _check_distances(query_points, np.r_[mesh.nodes, domain.nodes.numpy()])

    roots = covariance_root[:, :channel_count]
    nodal_variances = variances[:channel_count]
    if is_moving:
        gradients = torch.from_numpy(mesh.compute_gradients(values)).to(mean)
        roots = roots - torch.einsum("cnd,rdn->rcn", gradients, covariance_root[:, channel_count:])
        nodal_variances = nodal_variances + (gradients**2 * variances[channel_count:].T).sum(2)
    tiny = torch.finfo(mean.dtype).tiny
    std = (nodal_variances + roots.square().sum(0)).clamp_min(tiny).sqrt()
    nodal_std = to_float64_array(std)

    result = mesh.interpolate(np.r_[values, nodal_std], query_points)
    point_mean, point_std = np.split(result.values, 2)
    # Extrapolation, or the quadratic term, must not make the standard deviation vanish.
    nearest_std = nodal_std[:, mesh.find_nearest_nodes(query_points)]
    point_std = np.maximum(point_std, nearest_std * np.where(result.is_covered, 0.5, 1))
    point_std = np.sqrt(point_std**2 + result.variances[:channel_count])
    moments = torch.from_numpy(np.stack([point_mean, point_std])).to(mean)

    # The limited interpolant is not smooth. Terms whose value is zero supply its derivatives.
    if mean.requires_grad or std.requires_grad:
        nodes = mean[channel_count:].T if is_moving else domain.nodes.to(mean)
        nodal_moments = torch.cat([mean[:channel_count], std.to(mean)])
        linear = interpolate_on_moving_mesh(domain, nodes, nodal_moments, points.detach())
        moments = moments + (linear - linear.detach()).view_as(moments)
    if points.requires_grad:
        return moments[0] + _expand_in_points(mesh, values, points).to(mean), moments[1]
    return moments[0], moments[1]


def _expand_in_points(mesh: Mesh, values: NDArray, points: Tensor) -> Tensor:
    """Build `c x q` zeros that have the gradient and Hessian of the field at `q x dim` points."""
    offsets = points - points.detach()
    derivatives = []
    for order in (1, 2):
        values = mesh.compute_gradients(values).swapaxes(1, 2).reshape(-1, len(mesh.nodes))
        at_points = torch.from_numpy(mesh.interpolate(values, to_float64_array(points)).values)
        derivatives.append(at_points.to(points).unflatten(0, (-1, *[points.shape[1]] * order)))
    gradients, hessians = derivatives
    slopes = gradients + torch.einsum("cijq,qj->ciq", hessians, offsets) / 2
    return (slopes * offsets.T).sum(1)


def _get_predicted_mesh(domain: Domain, node_coordinates: NDArray | None) -> Mesh:
    if domain.scattered is not None:
        mesh = get_simplex_mesh(domain.nodes.numpy())
        return mesh if node_coordinates is None else mesh.move_nodes(node_coordinates)
    grid = GridMesh(tuple(axis.numpy() for axis in domain.axes))
    if node_coordinates is None:
        return grid
    lower = node_coordinates[0]
    upper = np.maximum(node_coordinates[-1], lower + _MIN_STRETCH * np.ptp(grid.nodes, axis=0))
    return grid.stretch(lower, upper)


def _check_distances(points: NDArray, nodes: NDArray) -> None:
    extents = np.ptp(nodes, axis=0)
    distances = np.abs(points - points.clip(nodes.min(0), nodes.max(0)))
    is_outside = ((distances > _MAX_OUTSIDE_DISTANCE * extents) & (extents > 0)).any(1)
    raise_if_outside_domain(torch.from_numpy(points), torch.from_numpy(is_outside))
