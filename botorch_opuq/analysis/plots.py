"""Matplotlib plots of predictions and campaigns. No function shows or saves a figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from botorch_opuq.analysis.field_slices import predict_field_slice
from botorch_opuq.analysis.holdout_predictions import get_model_likelihood
from botorch_opuq.analysis.metrics import check_coverage_level
from botorch_opuq.campaign.campaign import Campaign
from botorch_opuq.campaign.model_builder import ModelT
from botorch_opuq.models.operator_model import OperatorModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

_SUBPLOT_WIDTH_INCHES = 4.2
_SUBPLOT_HEIGHT_INCHES = 3.3
# Non-negative objective values whose maximum exceeds this multiple of their minimum get a log axis.
_LOG_SCALE_RATIO = 1000
_SIGNED_FIELD_NAMES = ("truth", "mean")


def create_subplots(row_count: int, column_count: int) -> tuple[Figure, np.ndarray]:
    """Create a figure outside pyplot's global state.

    Args:
        row_count: The number of rows of subplots.
        column_count: The number of columns of subplots.

    Returns:
        The figure, and its `row_count x column_count` array of axes.
    """
    from matplotlib.figure import Figure  # Deferred, because the import is slow.

    size = (_SUBPLOT_WIDTH_INCHES * column_count, _SUBPLOT_HEIGHT_INCHES * row_count)
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def plot_curve(
    model: OperatorModel,
    x: Any,
    truth: Any = None,
    *,
    output: str | None = None,
    index: tuple[int, ...] | int = (),
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the predictive mean and band of one input along a line.

    Args:
        model: A fitted model.
        x: One input.
        truth: The result of `x`, to plot as well. A `Field` is compared at its own points.
        output: The name of the output, if several have a domain. A complex one shows its real part.
        index: Indices into the field's leading axes, such as its channel, that select one curve.
        level: The coverage probability of the band.
        ax: The axes to draw on; new ones by default.

    Returns:
        The axes.
    """
    check_coverage_level(level)
    coordinates, fields = predict_field_slice(model, x, truth, output, index, dim=1)
    order = coordinates[:, 0].argsort()
    abscissa = coordinates[order, 0]
    mean = fields["mean"][order]
    half_width = fields["σ"][order] * get_model_likelihood(model).compute_interval_half_width(level)
    ax = ax or _create_axes()
    (mean_line,) = ax.plot(abscissa, mean, label="mean")
    ax.fill_between(
        abscissa,
        mean - half_width,
        mean + half_width,
        color=mean_line.get_color(),
        alpha=0.25,
        linewidth=0,
        label=f"{100 * level:g}% band",
    )
    if truth is not None:
        ax.plot(abscissa, fields["truth"][order], "k--", linewidth=1, label="truth")
    ax.legend(fontsize="small")
    return ax


def plot_field(
    model: OperatorModel,
    x: Any,
    truth: Any = None,
    *,
    output: str | None = None,
    index: tuple[int, ...] | int = (),
) -> Figure:
    """Plot the predictive mean and σ of one input over a plane.

    Truth and mean share a colour scale, and so do the absolute error and σ.

    Args:
        model: A fitted model.
        x: One input.
        truth: The result of `x`. If given, it and the absolute error are plotted as well.
        output: The name of the output, if several have a domain. A complex one shows its real part.
        index: Indices into the field's leading axes, such as its time, that select one plane.

    Returns:
        A figure with one subplot per plotted field.
    """
    coordinates, fields = predict_field_slice(model, x, truth, output, index, dim=2)
    horizontal, vertical = np.moveaxis(coordinates, -1, 0)
    figure, axes = create_subplots(1, len(fields))
    for ax, (name, values) in zip(axes[0], fields.items(), strict=True):
        is_signed = name in _SIGNED_FIELD_NAMES
        scale_values = np.stack(
            [field for key, field in fields.items() if (key in _SIGNED_FIELD_NAMES) == is_signed]
        )
        style = {
            "vmin": np.nanmin(scale_values) if is_signed else 0,
            "vmax": np.nanmax(scale_values),
            "cmap": "viridis" if is_signed else "magma",
        }
        mappable: ScalarMappable
        if values.ndim == 2:
            mappable = ax.pcolormesh(horizontal, vertical, values, shading="nearest", **style)
        else:
            mappable = ax.scatter(horizontal, vertical, c=values, s=12, **style)
        figure.colorbar(mappable)
        ax.set_title(name)
    return figure


def plot_campaign(campaign: Campaign[ModelT], *, ax: Axes | None = None) -> Axes:
    """Plot the goal's quantity for each result, and the best feasible value so far.

    Args:
        campaign: A campaign whose goal is `Maximize` or `Minimize`.
        ax: The axes to draw on; new ones by default.

    Returns:
        The axes.
    """
    values, is_feasible, running_best = (series.cpu().numpy() for series in campaign.history)
    result_counts = np.arange(1, len(values) + 1)
    ax = ax or _create_axes()
    is_observed = ~np.isnan(values)
    is_infeasible = is_observed & ~is_feasible
    ax.plot(result_counts[is_feasible], values[is_feasible], ".", label="run")
    if is_infeasible.any():
        counts = result_counts[is_infeasible]
        ax.plot(counts, values[is_infeasible], "x", color="gray", label="infeasible")
    if not is_observed.all():
        counts = result_counts[~is_observed]
        transform = ax.get_xaxis_transform()
        ax.plot(counts, 0 * counts, "|", transform=transform, color="gray", label="no value")
    ax.step(result_counts, running_best, where="post", label="best so far")
    ax.set(xlabel="results", ylabel="objective")
    ax.locator_params(axis="x", integer=True)
    if is_observed.any() and np.nanmax(values) > _LOG_SCALE_RATIO * np.nanmin(values) >= 0:
        ax.set_yscale("log")
    ax.legend(fontsize="small")
    return ax


def _create_axes() -> Axes:
    _, axes = create_subplots(1, 1)
    return axes[0, 0]
