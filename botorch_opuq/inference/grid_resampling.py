"""Grids of another resolution over the same region, and linear interpolation between them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.networks.grid import Grid

_ENDPOINT_TOLERANCE = 1e-4
"""The fraction of an axis's length by which endpoints may differ; above float32 rounding."""
_FALLBACK_WEIGHT = 1e-20
"""The weight of the field's mean, which matters only at points with no unmasked neighbour."""


def resize_grid(grid: Grid, shape: tuple[int, ...], domain: Domain | None) -> Grid:
    """Build a grid of another resolution over the same region.

    Args:
        grid: The training grid.
        shape: The new axis sizes.
        domain: The user's domain of the new grid, which is validated. Required if `grid` is masked.
    """
    if grid.domain is None:
        if domain is not None:
            raise ValueError(
                f"Expected domain=None for a model that has no domain, got {domain}. Omit domain=."
            )
        return replace(grid, shape=shape)
    if domain is None and grid.domain.mask is not None:
        raise ValueError(
            f"Expected X on the grid {grid.shape} of the model's mask, got the grid {shape}. "
            "Pass the new grid and its mask as domain=."
        )
    axes = map(_resample_axis, grid.domain.axes, shape, grid.periodic)
    resampled_domain = Domain.grid(*axes, periodic=grid.periodic)
    if domain is None:
        return replace(grid, shape=shape, domain=resampled_domain)
    spatial_domain = Grid.from_layouts(Layout(shape), Layout(domain.shape, domain)).domain
    assert spatial_domain is not None
    if not (
        all(map(_have_equal_endpoints, spatial_domain.axes, resampled_domain.axes))
        and spatial_domain.shape == shape
        and spatial_domain.periodic == grid.periodic
        and (spatial_domain.mask is None) == (grid.domain.mask is None)
    ):
        raise ValueError(
            f"Expected a domain that covers the model's {grid.domain} with the grid {shape} of X, "
            f"got {domain}. Keep the endpoints, the periodic axes and the masked region."
        )
    return replace(grid, shape=shape, domain=spatial_domain)


def _resample_axis(axis: Tensor, size: int, is_periodic: bool) -> np.ndarray:
    """Interpolate an axis's coordinates at `size` equally spaced fractional indices."""
    last_index = len(axis) if is_periodic else len(axis) - 1
    indices = np.linspace(0, last_index, size, endpoint=not is_periodic)
    extended_axis = np.append(axis.numpy(), float(2 * axis[-1] - axis[-2]))
    return np.interp(indices, range(len(extended_axis)), extended_axis)


def _have_equal_endpoints(axis: Tensor, expected_axis: Tensor) -> bool:
    error = (axis[[0, -1]] - expected_axis[[0, -1]]).abs().max()
    return bool(error < _ENDPOINT_TOLERANCE * (expected_axis[-1] - expected_axis[0]).abs())


def build_mask_weights(grid: Grid, template: Tensor) -> Tensor:
    """Build `*grid.shape` weights that are 1 at unmasked points and 0 elsewhere.

    Args:
        grid: The grid, with or without a mask.
        template: Determines the dtype and the device.
    """
    mask = None if grid.domain is None else grid.domain.mask
    return template.new_ones(grid.shape) if mask is None else mask.to(template)


def resample_values(values: Tensor, source: Grid, target: Grid) -> Tensor:
    """Interpolate multilinearly between two grids, from the unmasked source points only.

    Args:
        values: `... x *source.shape`.
        source: The grid of `values`.
        target: The grid of the result.

    Returns:
        `... x *target.shape` values.
    """
    weights = build_mask_weights(source, values)
    dim = weights.ndim
    weighted_values = values * weights
    mean = weighted_values.flatten(-dim).sum(-1) / weights.sum()
    for (source_axis, _), (target_axis, _), is_periodic in zip(
        source.axis_quadratures, target.axis_quadratures, source.periodic, strict=True
    ):
        period = 1 if is_periodic else None
        hat_functions = [
            np.interp(target_axis.numpy(), source_axis.numpy(), unit_vector, period=period)
            for unit_vector in np.eye(len(source_axis))
        ]
        interpolation_matrix = values.new_tensor(np.array(hat_functions))
        weighted_values = weighted_values.movedim(-dim, -1) @ interpolation_matrix
        weights = weights.movedim(-dim, -1) @ interpolation_matrix
    fallback = _FALLBACK_WEIGHT * mean.view(*mean.shape, *[1] * dim)
    return (weighted_values + fallback) / (weights + _FALLBACK_WEIGHT)
