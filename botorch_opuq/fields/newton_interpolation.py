"""Essentially non-oscillatory Newton interpolation along one axis, with an error estimate."""

import numpy as np
from numpy.typing import NDArray

# The highest term only estimates the error, so the interpolant has at most degree 8.
_MAX_DEGREE = 9
# Empirical. It keeps the stencil centred unless the other side is much smoother.
_CENTERING_EXPONENT = 3
# Empirical: no cell of a resolved function is this much steeper than both of its neighbours.
_SHOCK_SLOPE_RATIO = 3
# Extrapolated values stay constant beyond this fraction of the extent, or one cell if larger.
_MAX_EXTRAPOLATION = 0.1


def interpolate_rows(
    axis: NDArray, values: NDArray, rows: NDArray, points: NDArray
) -> tuple[NDArray, NDArray]:
    """Evaluate one row of `values` at each point.

    Beyond an end, a row is continued by point reflection, `f(end + d) = 2 f(end) - f(end - d)`,
    which does not amplify noise in short end cells.

    Args:
        axis: `k >= 2` non-decreasing coordinates. An interior coordinate may occur twice, with
            the left and the right limit of a jump as values.
        values: `row_count x k x channel_count` finite values.
        rows: `q` row indices.
        points: `q` coordinates.

    Returns:
        The `q x channel_count` values and their estimated absolute errors.
    """
    clamped = points.clip(axis[0], axis[-1])
    outside = np.flatnonzero(clamped != points)
    offsets = (points - clamped)[outside]
    end_widths = np.where(offsets < 0, axis[1] - axis[0], axis[-1] - axis[-2])
    limits = np.maximum(_MAX_EXTRAPOLATION * (axis[-1] - axis[0]), end_widths)
    steps = offsets.clip(-limits, limits)
    estimates, errors = _sum_newton_series(
        axis, values, np.r_[rows, rows[outside]], np.r_[clamped, clamped[outside] - steps]
    )
    increments = estimates[outside] - estimates[len(points) :]
    estimates[outside] += increments
    ranges = np.ptp(values, axis=1)[rows[outside]]
    excess = (np.abs(offsets - steps) / (axis[-1] - axis[0]))[:, None]
    errors[outside] += np.abs(increments) * (offsets / steps)[:, None] / 2 + excess * ranges
    return estimates[: len(points)], errors[: len(points)]


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _sum_newton_series(
    axis: NDArray, values: NDArray, rows: NDArray, points: NDArray
) -> tuple[NDArray, NDArray]:
    """Grow each cell's stencil towards its smoother side, and truncate at the smallest terms.

    Both choices use the midpoint of the cell, so the interpolant is continuous.
    """
    extent = axis[-1] - axis[0]
    cells = (np.searchsorted(axis, points, "right") - 1).clip(0, len(axis) - 2)
    lower = axis[cells, None]
    upper = axis[cells + 1, None]
    midpoints = (lower + upper) / 2
    fractions = (points[:, None] - lower) / (upper - lower)
    estimates = (1 - fractions) * values[rows, cells] + fractions * values[rows, cells + 1]
    term_sizes = np.abs(values[rows, cells + 1] - values[rows, cells]) / 2
    midpoint_products = ((upper - lower) / extent) ** 2 / 4
    products = -4 * fractions * (1 - fractions) * midpoint_products

    differences = np.diff(values, axis=1) / (np.diff(axis) / extent)[:, None]
    starts = np.broadcast_to(cells[:, None], estimates.shape)
    channels = np.arange(values.shape[2])
    best_estimates = estimates
    best_sizes = np.full_like(estimates, np.inf)
    errors = term_sizes
    largest_sizes = term_sizes
    for degree in range(2, _MAX_DEGREE + 1):
        widths = (axis[degree:] - axis[:-degree]) / extent
        differences = np.diff(differences, axis=1) / widths[:, None]
        # Non-finite differences mark stencils that leave the axis or cross a jump.
        padded = np.full((len(values), len(axis) + 1, len(channels)), np.nan)
        padded[:, 1 : 1 + len(widths)] = differences
        left = padded[rows[:, None], starts, channels]
        right = padded[rows[:, None], starts + 1, channels]
        left_nodes = axis.take(starts - 1, mode="clip")
        right_nodes = axis.take(starts + degree, mode="clip")
        bias = ((right_nodes - midpoints) / (midpoints - left_nodes)) ** _CENTERING_EXPONENT
        use_left = np.isfinite(left) & ~(np.abs(left) >= bias * np.abs(right))
        coefficients = np.where(use_left, left, right)
        is_available = np.isfinite(coefficients)
        next_sizes = np.where(is_available, np.abs(coefficients * midpoint_products), term_sizes)

        # One small term can be accidental, as at an inflection point; two in a row are not.
        sizes = np.maximum(term_sizes, next_sizes)
        best_estimates = np.where(sizes < best_sizes, estimates, best_estimates)
        # One-sided terms also decay inside a shock, so the error includes the rejected side.
        largest_sizes = np.maximum(largest_sizes, sizes)
        rejected_sizes = np.abs(np.where(use_left, right, left) * midpoint_products)
        rejected_sizes = np.nan_to_num(rejected_sizes, posinf=0).clip(max=largest_sizes)
        errors = np.where(sizes < best_sizes, np.maximum(sizes, rejected_sizes), errors)
        best_sizes = np.minimum(sizes, best_sizes)

        estimates = estimates + np.where(is_available, coefficients * products, 0)
        term_sizes = next_sizes
        new_nodes = np.where(use_left, left_nodes, right_nodes)
        products = products * (points[:, None] - new_nodes) / extent
        midpoint_products = midpoint_products * (midpoints - new_nodes) / extent
        starts = starts - use_left
    lower_bounds, upper_bounds, jumps = _analyze_slopes(axis, values, rows, cells)
    bounded = best_estimates.clip(lower_bounds, upper_bounds)
    errors = np.maximum(errors, jumps / 2) * 4 * fractions * (1 - fractions)
    return bounded, errors + np.abs(bounded - best_estimates)


def _analyze_slopes(
    axis: NDArray, values: NDArray, rows: NDArray, cells: NDArray
) -> tuple[NDArray, NDArray, NDArray]:
    """Compare the slope in each cell with those in the two adjacent cells.

    Returns:
        Lower and upper bounds of the values, which exceed the range of the cell's ends only at a
        peak, and the part of the cell's increment that is a shock at an unknown position.
    """
    window = cells[:, None] + np.arange(-1, 3)
    widths = np.diff(axis.take(window, mode="clip"), axis=1)[..., None]
    window_values = values[rows[:, None], window.clip(0, len(axis) - 1)]
    # Each slope times the width of the cell. It is NaN beyond an end of the axis, and at a jump.
    increments = np.diff(window_values, axis=1) * widths[:, 1:2] / np.where(widths, widths, np.nan)
    left, center, right = increments.swapaxes(0, 1)
    # A concave function stays below the extensions of the adjacent chords.
    heights = np.array([left, -right, left - center, center - right])
    limits = np.ptp(window_values, axis=1)
    ends = window_values[:, 1:3]
    jumps = np.abs(center) - _SHOCK_SLOPE_RATIO * np.maximum(np.abs(left), np.abs(right))
    return (
        ends.min(1) - np.nan_to_num(np.fmin.reduce(-heights)).clip(0, limits),
        ends.max(1) + np.nan_to_num(np.fmin.reduce(heights)).clip(0, limits),
        np.nan_to_num(jumps).clip(0),
    )
