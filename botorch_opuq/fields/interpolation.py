"""Twice-differentiable interpolation of a field between the nodes of its domain."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.lagrange import LagrangeInterpolator, find_cell_indices
from botorch_opuq.fields.polyharmonic import PolyharmonicInterpolator
from botorch_opuq.fields.stencil import Stencil, raise_if_outside_domain
from botorch_opuq.utils.validation import ArrayLike, as_tensor, check_finite

# Relative to the extent of an axis. It accepts end points that were rounded to float32.
_BOUNDARY_TOLERANCE = 1e-6


class _InterpolationFactor(NamedTuple):
    """One factor of a tensor-product interpolant, and the coordinate axes that it reads."""

    axis_indices: list[int]
    interpolator: LagrangeInterpolator | PolyharmonicInterpolator


def as_points(points: ArrayLike, domain: Domain, name: str) -> Tensor:
    """Convert and validate coordinates.

    Args:
        points: `... x dim` coordinates. In one dimension, the last axis is optional.
        domain: The domain that defines `dim`.
        name: The argument name for error messages.

    Returns:
        `... x dim` float64 coordinates on the CPU.
    """
    coordinates = as_tensor(points, name).to("cpu", torch.float64)
    if domain.dim == 1 and (coordinates.ndim < 2 or coordinates.shape[-1] != 1):
        coordinates = coordinates[..., None]
    if coordinates.shape[-1:] != (domain.dim,) or not coordinates.numel():
        raise ValueError(
            f"Expected {name} to contain one or more points of {domain.dim} coordinates, got "
            f"shape {tuple(coordinates.shape)}. Put the coordinates on the last axis, in the axis "
            "order of the domain."
        )
    check_finite(coordinates.detach().reshape(-1, domain.dim), name)
    return coordinates


def compute_stencil(domain: Domain, points: Tensor, *, coarse: bool = False) -> Stencil:
    """Compute the stencil that interpolates a field at `points`.

    Grid axes use quartic Lagrange polynomials. Scattered points, and the axes along which a mask
    varies, use polyharmonic splines.

    Args:
        domain: The domain of the field.
        points: `k x dim` float64 coordinates on the CPU.
        coarse: Whether to use a lower-order rule. The difference between the two rules estimates
            the interpolation error.

    Returns:
        A `k x width` stencil whose weights are differentiable in `points`.
    """
    factors, grid_to_unmasked = _build_factors(domain)
    indices = torch.zeros_like(points[:, :1], dtype=torch.int64)
    weights = torch.ones_like(points[:, :1])
    for axis_indices, interpolator in factors:
        factor_stencil = interpolator.compute_stencil(points[:, axis_indices], coarse)
        indices = (indices[:, :, None] + factor_stencil.indices[:, None]).flatten(1)
        weights = (weights[:, :, None] * factor_stencil.weights[:, None]).flatten(1)
    return Stencil(indices if grid_to_unmasked is None else grid_to_unmasked[indices], weights)


def check_inside_domain(domain: Domain, points: Tensor) -> None:
    """Raise a `ValueError` for points beyond a non-periodic axis or in a fully masked cell.

    On a scattered domain, `compute_stencil` detects outside points instead.

    Args:
        domain: The domain.
        points: `k x dim` coordinates on the CPU.
    """
    cell_indices = []
    columns = points.detach().T
    for axis, periodic, coordinates in zip(domain.axes, domain.periodic, columns, strict=False):
        if not periodic:
            lower, upper = axis.aminmax()
            distances = (coordinates - coordinates.clamp(lower, upper)).abs()
            raise_if_outside_domain(points, distances > _BOUNDARY_TOLERANCE * (upper - lower))
        cell_indices.append(find_cell_indices(axis, periodic, coordinates))
    if domain.mask is None:
        return
    corner_flags = []
    for offsets in product((0, 1), repeat=domain.dim):
        corner = tuple(
            (cells + offset) % size
            for cells, offset, size in zip(cell_indices, offsets, domain.shape, strict=True)
        )
        corner_flags.append(domain.mask[corner])
    raise_if_outside_domain(points, ~torch.stack(corner_flags).any(0))


@lru_cache(maxsize=8)
def _build_factors(domain: Domain) -> tuple[list[_InterpolationFactor], Tensor | None]:
    """Build the factors and, with a mask, the map from flat grid indices to unmasked indices."""
    # The result is cached, so it must not depend on the caller's default device or mode.
    with torch.device("cpu"), torch.inference_mode(False):
        if domain.scattered is not None:
            return [_build_scattered_factor(domain.scattered)], None
        grid_to_unmasked = None if domain.mask is None else domain.mask.flatten().cumsum(0) - 1
        return _build_grid_factors(domain), grid_to_unmasked


def _build_scattered_factor(nodes: Tensor) -> _InterpolationFactor:
    node_count, dim = nodes.shape
    node_indices = torch.arange(node_count)
    if dim > 1:
        return _InterpolationFactor(list(range(dim)), PolyharmonicInterpolator(nodes, node_indices))
    axis, inverse_indices = nodes[:, 0].unique(return_inverse=True)
    flat_indices = node_indices.new_zeros(len(axis)).scatter(0, inverse_indices, node_indices)
    return _InterpolationFactor([0], LagrangeInterpolator(axis, False, flat_indices))


def _build_grid_factors(domain: Domain) -> list[_InterpolationFactor]:
    """Build one factor per axis, but a joint one for the axes along which the mask varies."""
    flat_indices = torch.arange(math.prod(domain.shape)).view(domain.shape)
    factors = []
    masked_axes = []
    for index, axis in enumerate(domain.axes):
        if domain.mask is not None and bool(domain.mask.diff(dim=index).any()):
            masked_axes.append(index)
        else:
            offsets = _select_axes(flat_indices, [index])
            interpolator = LagrangeInterpolator(axis, domain.periodic[index], offsets)
            factors.append(_InterpolationFactor([index], interpolator))
    if domain.mask is not None and masked_axes:
        meshgrid = torch.meshgrid(*(domain.axes[index] for index in masked_axes), indexing="ij")
        nodes = torch.stack(meshgrid, -1)
        mask = _select_axes(domain.mask, masked_axes)
        offsets = _select_axes(flat_indices, masked_axes)
        cell_counts = nodes.new_tensor(nodes.shape[:-1])
        joint_interpolator = PolyharmonicInterpolator(nodes[mask], offsets[mask], cell_counts)
        factors.append(_InterpolationFactor(masked_axes, joint_interpolator))
    return factors


def _select_axes(grid: Tensor, axis_indices: list[int]) -> Tensor:
    """Keep the given axes of `grid`, and take index 0 along all others."""
    return grid[tuple(slice(None) if index in axis_indices else 0 for index in range(grid.ndim))]
