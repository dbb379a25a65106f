"""One-dimensional quadrature weights."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# With the first seven Gregory coefficients, the rule has order 8 and positive weights.
_GREGORY_COEFFICIENTS = (
    1 / 12,
    1 / 24,
    19 / 720,
    3 / 160,
    863 / 60480,
    275 / 24192,
    33953 / 3628800,
)
# An axis is uniform up to a few float32 rounding errors, but at most 1% of its spacing.
_ROUNDING_TOLERANCE = 3e-7
_SPACING_TOLERANCE = 1e-2


def is_uniform(axis: Tensor) -> bool:
    """Test whether an axis is evenly spaced, up to single-precision rounding.

    Args:
        axis: `n` monotonic coordinates.
    """
    uniform_axis = torch.linspace(
        axis[0], axis[-1], len(axis), dtype=axis.dtype, device=axis.device
    )
    tolerance = torch.minimum(
        _ROUNDING_TOLERANCE * axis.abs().max(),
        _SPACING_TOLERANCE * (axis[-1] - axis[0]).abs() / len(axis),
    )
    return bool((axis - uniform_axis).abs().max() <= tolerance)


def compute_trapezoid_weights(axis: Tensor) -> Tensor:
    """Compute the weights of the trapezoid rule.

    Args:
        axis: `n` monotonic coordinates.

    Returns:
        `n` weights. A single point has weight 1.
    """
    if len(axis) == 1:
        return torch.ones_like(axis)
    half_widths = axis.diff().abs() / 2
    return pad(half_widths, (0, 1)) + pad(half_widths, (1, 0))


def compute_periodic_weights(axis: Tensor) -> Tensor:
    """Compute the weights of the periodic trapezoid rule.

    Args:
        axis: `n` evenly spaced coordinates, without the end point of the period.

    Returns:
        `n` weights, each equal to the spacing.
    """
    return torch.ones_like(axis) * (axis[-1] - axis[0]).abs() / (len(axis) - 1)


def compute_high_order_weights(axis: Tensor) -> Tensor:
    """Compute weights of order 8 on a uniform axis, and of order 4 on a non-uniform one.

    Args:
        axis: `n` monotonic coordinates.

    Returns:
        `n` positive weights: those of the trapezoid rule, if a high-order weight is not positive.
    """
    if len(axis) < 3:
        return compute_trapezoid_weights(axis)
    if is_uniform(axis):
        weights = _compute_gregory_weights(axis)
    else:
        weights = _compute_piecewise_cubic_weights(axis)
    return weights if bool((weights > 0).all()) else compute_trapezoid_weights(axis)


def _compute_gregory_weights(axis: Tensor) -> Tensor:
    """Correct the trapezoid rule at both ends with finite differences."""
    # On 9 points, end corrections of width 8 would give a negative weight.
    width = 7 if len(axis) == 9 else min(len(axis), len(_GREGORY_COEFFICIENTS) + 1)
    differences = torch.eye(width, dtype=axis.dtype, device=axis.device)
    end_correction = torch.zeros_like(axis)
    end_correction[0] = -0.5
    for coefficient in _GREGORY_COEFFICIENTS[: width - 1]:
        differences = -differences.diff(dim=0)
        end_correction[:width] -= coefficient * differences[0]
    return (1 + end_correction + end_correction.flip(0)) * compute_periodic_weights(axis)


def _compute_piecewise_cubic_weights(axis: Tensor) -> Tensor:
    """Integrate, over each cell, the polynomial that interpolates its four nearest nodes."""
    node_count = len(axis)
    powers = torch.arange(min(node_count, 4), device=axis.device)
    cell_indices = torch.arange(node_count - 1, device=axis.device)
    first_indices = (cell_indices - 1).clamp(0, node_count - len(powers))
    indices = first_indices[:, None] + powers
    cell_widths = axis.diff()[:, None]
    local_nodes = (axis[indices] - axis[:-1, None]) / cell_widths
    moments = (1 / (powers + 1).to(axis)).expand_as(local_nodes)
    vandermonde = local_nodes[:, None, :] ** powers[:, None]
    local_weights = torch.linalg.solve(vandermonde, moments[..., None])[..., 0]
    cell_weights = local_weights * cell_widths.abs()
    return torch.zeros_like(axis).index_add(0, indices.flatten(), cell_weights.flatten())
