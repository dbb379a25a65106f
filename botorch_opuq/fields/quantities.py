"""The built-in quantities of interest, which serve as objectives and constraints."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from botorch_opuq.fields.channels import Channel, ChannelSelection, get_output_name, select_channels
from botorch_opuq.fields.functionals import (
    Functional,
    LinearFunctional,
    NonlinearFunctional,
    SumOfSquares,
)
from botorch_opuq.fields.interpolation import as_points
from botorch_opuq.fields.misfit import Misfit
from botorch_opuq.fields.observed_run import ObservedRun
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.fields.output_schema import RequiredOutputs
from botorch_opuq.fields.point_sampling import PointSampler
from botorch_opuq.fields.quantity import (
    BuiltinQuantity,
    CallableQuantity,
    CombinedQuantity,
    Constraint,
    NegatedQuantity,
    Quantity,
    QuantityLike,
    as_quantity,
    bind_quantity,
)
from botorch_opuq.fields.user_functionals import ParameterDecoder
from botorch_opuq.utils.validation import ArrayLike, as_tensor

__all__ = [
    "CallableQuantity",
    "CombinedQuantity",
    "Constraint",
    "CrossingTime",
    "Integral",
    "Maximum",
    "Mean",
    "Misfit",
    "NegatedQuantity",
    "Output",
    "PointValue",
    "Quantity",
    "QuantityLike",
    "Variance",
    "as_quantity",
    "bind_quantity",
]


class _ChannelQuantity(BuiltinQuantity):
    """A quantity of the values that `channel` selects."""

    channel: Channel

    def get_required_outputs(self) -> RequiredOutputs:
        return {get_output_name(self.channel): None}

    def build_functional(
        self, layout: OutputLayout, search_space: ParameterDecoder | None = None
    ) -> Functional:
        return self._build_for_selection(select_channels(layout, self.channel), layout.size)

    @abstractmethod
    def _build_for_selection(self, selection: ChannelSelection, size: int) -> Functional:
        """Build the functional of flat vectors of `size` values."""


class _QuadratureQuantity(_ChannelQuantity):
    """A quantity that uses the quadrature weights of one channel."""

    def evaluate_run(self, run: ObservedRun) -> Tensor:
        layout, values = run.for_quadrature
        return self.build_functional(layout)(values)


@dataclass(frozen=True, kw_only=True)
class Integral(_QuadratureQuantity):
    """The integral over the domain, computed with its quadrature weights.

    Attributes:
        channel: The name or index of the channel; required if there are several.
    """

    channel: Channel = None

    def _build_for_selection(self, selection: ChannelSelection, size: int) -> Functional:
        selection.require_one_real_channel("Integral").require_domain("Integral")
        if selection.block.is_moving:
            return NonlinearFunctional(partial(_compute_integral, selection))
        return _embed_weights(selection.compute_weights(), selection, size)


@dataclass(frozen=True, kw_only=True)
class Mean(_QuadratureQuantity):
    """The integral divided by the measure of the domain; without a domain, the arithmetic mean.

    Attributes:
        channel: The name or index of the channel; required if there is a domain and several.
    """

    channel: Channel = None

    def _build_for_selection(self, selection: ChannelSelection, size: int) -> Functional:
        if selection.require_one_real_channel("Mean").block.is_moving:
            return NonlinearFunctional(partial(_compute_mean, selection))
        weights = selection.compute_weights()
        return _embed_weights(weights / weights.sum(), selection, size)


@dataclass(frozen=True, kw_only=True)
class Variance(_QuadratureQuantity):
    """The `Mean` of the squared deviation from the field's own `Mean`.

    Attributes:
        channel: The name or index of the channel; required if there is a domain and several.
    """

    channel: Channel = None

    def _build_for_selection(self, selection: ChannelSelection, size: int) -> Functional:
        if selection.require_one_real_channel("Variance").block.is_moving:
            return NonlinearFunctional(partial(_compute_variance, selection))
        weights = selection.compute_weights()
        project = partial(_compute_weighted_deviations, selection, weights / weights.sum())
        return SumOfSquares(project, torch.zeros_like(weights))


@dataclass(frozen=True, eq=False)
class PointValue(_ChannelQuantity):
    """The interpolated value at one point.

    Attributes:
        point: `dim` coordinates, in the units of the domain.
        channel: The name or index of the channel; required if there are several.
    """

    point: ArrayLike
    channel: Channel = None

    def _build_for_selection(self, selection: ChannelSelection, size: int) -> Functional:
        domain = selection.require_one_real_channel("PointValue").require_domain("PointValue")
        points = as_points(as_tensor(self.point, "point").reshape(1, -1), domain, "point").detach()
        if points.shape != (1, domain.dim):
            raise ValueError(
                f"Expected point to have {domain.dim} coordinates, got "
                f"{points.flatten().tolist()}. Pass a single point."
            )
        sampler = PointSampler.from_points(selection, points)
        if sampler.stencil is None or not sampler.is_linear:
            return NonlinearFunctional(partial(_sample_single_point, sampler))
        indices, weights = sampler.stencil
        nodal_weights = weights.new_zeros(selection.size).index_add(0, indices[0], weights[0])
        return _embed_weights(nodal_weights, selection, size)


@dataclass(frozen=True, kw_only=True)
class Maximum(_ChannelQuantity):
    """The largest unmasked value.

    Attributes:
        channel: The name or index of the channel, or None for all channels of the only field.
    """

    channel: Channel = None

    def _build_for_selection(self, selection: ChannelSelection, size: int) -> Functional:
        return NonlinearFunctional(partial(_compute_maximum, selection.require_real("Maximum")))


@dataclass(frozen=True)
class Output(BuiltinQuantity):
    """The value of a scalar output.

    Attributes:
        name: Its key in the simulator's dict, its label, or its position in a tuple.
    """

    name: str | int

    def get_required_outputs(self) -> RequiredOutputs:
        return {str(self.name): None}

    def build_functional(
        self, layout: OutputLayout, search_space: ParameterDecoder | None = None
    ) -> Functional:
        labels = layout.blocks[0].labels
        if layout.names == ("",) and not labels and isinstance(self.name, int):
            # A tuple of numbers is one vector, so a position is an entry of it.
            labels = tuple(map(str, range(layout.blocks[0].layout.shape[0])))
            layout = OutputLayout((replace(layout.blocks[0], labels=labels),))
        selection = select_channels(layout, str(self.name)).require_real("Output")
        if selection.size != 1:
            raise ValueError(
                f"Expected output {self.name!r} to be a scalar, got shape {selection.shape}. "
                f"Reduce it with a quantity such as Mean(channel={self.name!r})."
            )
        weights = torch.ones(1, dtype=torch.float64, device="cpu")
        return _embed_weights(weights, selection, layout.size)


@dataclass(frozen=True)
class CrossingTime(_ChannelQuantity):
    """The smallest coordinate at which a curve reaches `level`, by linear interpolation.

    The curve may rise or fall to the level. If it never reaches it, the value is
    `end + (end - start) * closest_distance / initial_distance`, where the distances are those from
    the level. That is later than any crossing, joins continuously with a crossing at `end`, and
    decreases as the curve approaches the level.

    Attributes:
        level: The value to reach.
        channel: The name or index of the channel; required if there are several.
    """

    level: float
    channel: Channel = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", float(self.level))
        if not math.isfinite(self.level):
            raise ValueError(f"Expected a finite level for CrossingTime, got {self.level}.")

    def _build_for_selection(self, selection: ChannelSelection, size: int) -> Functional:
        domain = selection.require_one_real_channel("CrossingTime").require_domain("CrossingTime")
        if domain.dim != 1:
            raise ValueError(
                f"Expected a curve for CrossingTime, got a field in {domain.dim} dimensions. "
                "Return the curve as an output of its own, and select it with channel=."
            )
        order = domain.nodes[:, 0].argsort(stable=True)
        return NonlinearFunctional(partial(_compute_crossing_time, selection, order, self.level))


def _embed_weights(weights: Tensor, selection: ChannelSelection, size: int) -> LinearFunctional:
    flat_weights = weights.new_zeros(size)
    flat_weights[selection.flat_slice] = weights
    return LinearFunctional(flat_weights)


def _compute_integral(selection: ChannelSelection, values: Tensor) -> Tensor:
    return (selection.compute_weights(values) * selection.read_values(values)).sum(-1)


def _compute_mean(selection: ChannelSelection, values: Tensor) -> Tensor:
    weights = selection.compute_weights(values)
    return (weights * selection.read_values(values)).sum(-1) / weights.sum(-1)


def _compute_variance(selection: ChannelSelection, values: Tensor) -> Tensor:
    weights = selection.compute_weights(values)
    deviations = selection.read_values(values) - _compute_mean(selection, values)[..., None]
    return (weights * deviations.square()).sum(-1) / weights.sum(-1)


def _compute_weighted_deviations(
    selection: ChannelSelection, weights: Tensor, values: Tensor
) -> Tensor:
    selected = selection.read_values(values)
    weights = weights.to(values)
    return (selected - (selected @ weights)[..., None]) * weights.sqrt()


def _sample_single_point(sampler: PointSampler, values: Tensor) -> Tensor:
    return sampler(values)[..., 0]


def _compute_maximum(selection: ChannelSelection, values: Tensor) -> Tensor:
    return selection.read_values(values).max(-1).values


def _compute_crossing_time(
    selection: ChannelSelection, order: Tensor, level: float, values: Tensor
) -> Tensor:
    order = order.to(values.device)
    offsets = selection.read_values(values)[..., order] - level
    times = selection.read_node_coordinates(values)[..., order, 0].expand_as(offsets)
    distances = offsets * offsets[..., :1].sign()
    # A missing value ends the search like a crossing does, and makes the interpolation NaN.
    is_reached = ~(distances > 0)
    after = is_reached.int().argmax(-1, keepdim=True)
    cell = torch.cat([(after - 1).clamp_min(0), after], -1)
    first_distance, second_distance = distances.gather(-1, cell).unbind(-1)
    drop = (first_distance - second_distance).where(after[..., 0] > 0, 1)
    first_time, second_time = times.gather(-1, cell).unbind(-1)
    crossing_time = first_time + (second_time - first_time) * first_distance / drop
    is_crossed = is_reached.any(-1)
    remaining_fraction = distances.amin(-1) / distances[..., 0].where(~is_crossed, 1)
    late_time = times[..., -1] + (times[..., -1] - times[..., 0]) * remaining_fraction
    return crossing_time.where(is_crossed, late_time)
