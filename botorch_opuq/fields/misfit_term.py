"""The residuals between one measured output and the flat vector of a layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.fields.channels import Channel, ChannelSelection, select_channels
from botorch_opuq.fields.functionals import (
    SquaredResiduals,
    SumOfSquares,
    add_squared_residuals,
)
from botorch_opuq.fields.interpolation import as_points
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.observation import Observation
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.fields.output_spec import has_nodes_of, infer_dims
from botorch_opuq.fields.point_sampling import PointSampler


class MisfitTerm(NamedTuple):
    """The measurement of one output.

    Attributes:
        channel: The values that it is compared with.
        target: The measured values, NaN where there is none or its weight is 0.
        scales: `sqrt(weights) / noise_std`, with the form of `target`.
        has_explicit_points: Whether the coordinates of `target` come from `at`.
        is_name_optional: Whether `channel` is only the name of the target's single column.
    """

    channel: Channel
    target: Observation
    scales: Observation
    has_explicit_points: bool
    is_name_optional: bool = False


def bind_term(term: MisfitTerm, layout: OutputLayout) -> SquaredResiduals:
    """Build the scaled residuals of the measured values of `term`, for vectors on `layout`."""
    target = term.target
    is_anonymous = layout.names == ("",) and not layout.blocks[0].labels
    if is_anonymous and term.is_name_optional:
        term = term._replace(channel=None)
    if target.labels and term.channel is None and layout.names != ("",):
        return add_squared_residuals([bind_term(part, layout) for part in _split_term(term)])
    selection = select_channels(layout, term.channel)
    block = selection.block
    if target.values.is_complex() and not block.is_complex:
        raise ValueError(
            f"Expected a real Misfit target for {selection.describe()}, got complex values."
        )
    if target.labels and block.labels and selection.size == block.layout.size:
        if not set(target.labels) <= set(block.labels):
            raise ValueError(
                f"Expected the labels of the Misfit target to be among {list(block.labels)}, got "
                f"{list(target.labels)}."
            )
        target = target.reindex(block.labels)
        term = term._replace(target=target, scales=term.scales.reindex(block.labels))
    dims = block.dims or infer_dims([target], selection.domain)
    if dims and set(dims) == set(target.dims):
        target = target.transpose_to(dims)
        term = term._replace(target=target, scales=term.scales.transpose_to(dims))
    read: Callable[[Tensor], Tensor] = selection.read_values
    if _is_on_nodes(term, selection):
        values, scales = (_flatten_on_nodes(x, selection) for x in (target, term.scales))
    else:
        read, values, scales = _sample_at_points(term, selection)
    is_measured = ~values.isnan()
    if block.is_complex:
        values = torch.view_as_real(values.to(torch.complex128)).T.flatten()
        is_measured = is_measured.repeat(2)
        scales = scales.repeat(2)
    is_linear = not isinstance(read, PointSampler) or read.is_linear
    if not bool((is_measured & (scales == 1)).all()):
        read = partial(_read_scaled_values, read, is_measured.nonzero()[:, 0], scales[is_measured])
    return (SumOfSquares if is_linear else SquaredResiduals)(read, (values * scales)[is_measured])


def _split_term(term: MisfitTerm) -> list[MisfitTerm]:
    """Convert a labelled target to one term for the output of each label."""
    return [
        term._replace(
            channel=label,
            target=term.target.select_channel(index),
            scales=term.scales.select_channel(index),
        )
        for index, label in enumerate(term.target.labels)
    ]


def _is_on_nodes(term: MisfitTerm, selection: ChannelSelection) -> bool:
    """Return whether the target has one value per node, and needs no interpolation."""
    source = selection.block.domain_source
    if term.target.coordinates is None:
        if source == "derived":
            raise ValueError(
                f"Expected coordinates for the Misfit target, because {selection.describe()} has "
                "its own points in every run, got a bare array. Pass at=, or a Field as the target."
            )
        return True
    if source == "default" and not term.has_explicit_points:
        steps = term.target.coordinates.diff(dim=0)
        is_unordered_curve = steps.shape[1] == 1 and bool((steps > 0).any() & (steps < 0).any())
        if term.target.values.numel() != selection.size or is_unordered_curve:
            raise ValueError(
                f"Expected coordinates for {selection.describe()} of shape {selection.shape}, to "
                f"compare it with a target at {len(term.target.coordinates)} points, got none. "
                "Pass domain=, or return a Field from the simulator."
            )
        return True
    domain = selection.domain
    return (
        domain is not None and not selection.block.is_moving and has_nodes_of(term.target, domain)
    )


def _flatten_on_nodes(observation: Observation, selection: ChannelSelection) -> Tensor:
    values = observation.values
    shape = (*values.shape[:-1], *(observation.grid_shape or values.shape[-1:]))
    expected_sizes = [size for size in selection.shape if size != 1]
    sizes = [size for size in shape if size != 1]
    flattened_grid_sizes = [*expected_sizes[:1], math.prod(expected_sizes[1:])]
    if sizes not in (expected_sizes, [math.prod(expected_sizes)], flattened_grid_sizes):
        raise ValueError(
            f"Expected the Misfit target to be one field of shape {selection.shape}, got shape "
            f"{shape}. Put channels first; for a measurement at other points, pass at=."
        )
    return Layout(selection.shape, selection.domain).drop_masked_values(values.flatten())


def _sample_at_points(
    term: MisfitTerm, selection: ChannelSelection
) -> tuple[PointSampler, Tensor, Tensor]:
    """Build the sampler at the measured points, and flatten the target and scales to match it."""
    assert term.target.coordinates is not None
    values = torch.atleast_2d(term.target.values)
    domain = selection.require_domain("a Misfit at given points")
    if len(values) != selection.channel_count or term.target.coordinates.shape[1] != domain.dim:
        raise ValueError(
            f"Expected a Misfit target of {selection.channel_count} channels in {domain.dim} "
            f"dimensions, got {len(values)} channels in {term.target.coordinates.shape[1]}. "
            "Select the measured channel with channel=."
        )
    is_used = ~values.isnan().all(0)
    if not bool(is_used.any()):
        return (
            PointSampler.from_points(selection, domain.nodes[:1]),
            values[:, 0],
            values[:, 0].real,
        )
    points = as_points(term.target.coordinates[is_used], domain, "at")
    scales = torch.atleast_2d(term.scales.values)[:, is_used]
    return (
        PointSampler.from_points(selection, points),
        values[:, is_used].flatten(),
        scales.flatten(),
    )


def _read_scaled_values(
    read: Callable[[Tensor], Tensor], indices: Tensor, scales: Tensor, values: Tensor
) -> Tensor:
    return read(values).index_select(-1, indices.to(values.device)) * scales.to(values)
