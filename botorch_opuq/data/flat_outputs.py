"""Conversion of a dataset's results to flat vectors, on one reference domain per output."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import filterfalse
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from botorch_opuq.data.dataset import FieldDataset
from botorch_opuq.data.noise_variances import check_variances
from botorch_opuq.data.precision import exceeds_float32_range
from botorch_opuq.data.regridding import (
    RegriddedOutput,
    regrid_new_observations,
    regrid_observations,
)
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.interpolation import check_inside_domain
from botorch_opuq.fields.observation import Observation
from botorch_opuq.fields.output_layout import OutputBlock, OutputLayout
from botorch_opuq.fields.results import ArrayResults, RunResult
from botorch_opuq.utils.chunking import concatenate_chunks, iterate_chunks
from botorch_opuq.utils.devices import check_device_is_supported
from botorch_opuq.utils.validation import as_tensor


class FlatOutputs(NamedTuple):
    """The results of `n` runs as real vectors.

    Attributes:
        layout: The layout of the `m` values that a model predicts.
        values: `n x m` values, or `n x (channel_count * k)` at `observation_points`. NaN is
            unobserved.
        noise_variances: Known variances that broadcast to `values`, or None.
        error_variances: `n x m` variances of the interpolation error, or None.
        observation_points: `n x k x dim` points, if they are too sparse for interpolation.
    """

    layout: OutputLayout
    values: Tensor
    noise_variances: Tensor | None = None
    error_variances: Tensor | None = None
    observation_points: Tensor | None = None


def flatten_dataset(dataset: FieldDataset, features: Tensor) -> FlatOutputs:
    """Build the layout of a dataset, and copy its results chunk by chunk.

    Args:
        dataset: The runs.
        features: `n x p` finite features of their inputs, for regridding.
    """
    template = _create_template(dataset)
    regridded = {}
    for spec in dataset.schema.specs:
        if spec.shape is not None:
            continue
        observations = [dataset.get_result(index)[spec.name] for index in range(len(dataset))]
        if _lie_on_nodes(observations, spec.domain):
            continue
        variances = None
        if dataset.variances is not None:
            variances = [
                _split_variances(dataset.get_variances(index)[spec.name], spec.is_complex)
                for index in range(len(dataset))
            ]
            for variance, observation in zip(variances, observations, strict=True):
                check_variances(variance.to(observation.values.device), observation.channel_values)
        output = regrid_observations(observations, features, spec.domain, noise_variances=variances)
        if output.is_sparse and len(dataset.schema.specs) == 1:
            layout = OutputLayout.from_schema(dataset.schema)
            return _pad_sparse_runs(layout, observations, variances, template)
        regridded[spec.name] = output
    layout = OutputLayout.from_schema(
        dataset.schema,
        {name: output.domain for name, output in regridded.items()},
        [name for name, output in regridded.items() if output.node_coordinates is not None],
    )
    return _assemble_outputs(dataset, layout, regridded, template)


def flatten_new_runs(
    dataset: FieldDataset, layout: OutputLayout, predict_values: Callable[[], Tensor]
) -> FlatOutputs:
    """Flatten further runs onto an existing layout.

    Args:
        dataset: The runs, with the schema of `layout` and without variances.
        layout: The layout of a model.
        predict_values: Returns the model's `n x m` means, whose coordinates initialise the
            registration of a moving geometry.
    """
    regridded = {}
    for spec, block in zip(dataset.schema.specs, layout.blocks, strict=True):
        domain = block.layout.domain
        if spec.shape is not None or domain is None:
            continue
        observations = [dataset.get_result(index)[spec.name] for index in range(len(dataset))]
        coordinates = None
        if block.is_moving:
            coordinates = block.get_node_coordinates(
                predict_values()[:, layout.get_slice(spec.name)]
            )
        elif _lie_on_nodes(observations, domain):
            continue
        regridded[spec.name] = regrid_new_observations(observations, domain, coordinates)
    return _assemble_outputs(dataset, layout, regridded, _create_template(dataset))


def _create_template(dataset: FieldDataset) -> Tensor:
    """Create an empty tensor with the widest real dtype of a run, on its accelerator if any."""
    results = map(dataset.get_result, range(len(dataset)))
    result = next(filterfalse(dataset.schema.is_empty, results), None) or dataset.get_result(0)
    tensors = [observation.values.real for observation in result.values()]
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    device = max((tensor.device for tensor in tensors), key=lambda device: device.type != "cpu")
    check_device_is_supported(device)
    return torch.empty(0, dtype=dtype, device=device)


def _lie_on_nodes(observations: Sequence[Observation], domain: Domain | None) -> bool:
    return domain is not None and all(
        observation.coordinates is not None
        and torch.equal(observation.coordinates.cpu(), domain.nodes)
        for observation in observations
    )


def _split_variances(observation: Observation, is_complex: bool) -> Tensor:
    """Get `channels x k` variances. Real and imaginary parts each take half of a complex one."""
    variances = observation.channel_values
    return variances.repeat(2, 1) / 2 if is_complex else variances


def _assemble_outputs(
    dataset: FieldDataset,
    layout: OutputLayout,
    regridded: Mapping[str, RegriddedOutput],
    template: Tensor,
) -> FlatOutputs:
    """Concatenate the blocks: regridded ones from `regridded`, and the others from `dataset`."""

    def assemble(
        get_regridded: Callable[[RegriddedOutput], Sequence[Tensor | None]],
        read_block: Callable[[int, OutputBlock], Tensor] | None,
        template: Tensor,
    ) -> Tensor:
        def read_chunk(chunk: slice) -> Tensor:
            indices = range(len(dataset))[chunk]
            rows = template.new_zeros(len(indices), layout.size)
            for block in layout.blocks:
                columns = rows[:, layout.get_slice(block.name)]
                if block.name in regridded:
                    parts = get_regridded(regridded[block.name])
                    flat = torch.cat([p[chunk].flatten(1) for p in parts if p is not None], 1)
                    columns[:, : flat.shape[1]] = flat
                elif read_block is not None:
                    for row, index in zip(columns, indices, strict=True):
                        row.copy_(read_block(index, block))
            return rows

        return concatenate_chunks(len(dataset), layout.size, read_chunk)

    def get_values(output: RegriddedOutput) -> list[Tensor | None]:
        coordinates = output.node_coordinates
        return [output.values, None if coordinates is None else coordinates.mT]

    def read_values(index: int, block: OutputBlock) -> Tensor:
        return _flatten_observation(dataset.get_result(index)[block.name], block)

    def read_variances(index: int, block: OutputBlock) -> Tensor:
        observation = dataset.get_variances(index)[block.name]
        if block.is_complex:
            halves = observation.values / 2
            observation = Observation(torch.complex(halves, halves), observation.coordinates)
        return _flatten_observation(observation, block)

    values = _read_plain_array(dataset.results, layout, template)
    if values is None:
        values = assemble(get_values, read_values, template)
    if exceeds_float32_range(values, layout.channel_sizes):
        template = template.double()
    noise_variances = None
    if dataset.variances is not None:
        noise_variances = _read_plain_array(dataset.variances, layout, template, per_run=True)
        if noise_variances is None:
            noise_variances = assemble(
                lambda output: [output.noise_variances], read_variances, template
            )
        for chunk in iterate_chunks(*values.shape):
            check_variances(noise_variances[chunk], values[chunk])
    error_variances = None
    if any(bool(output.variances.any()) for output in regridded.values()):
        error_variances = assemble(lambda output: [output.variances], None, template)
    return FlatOutputs(layout, values, noise_variances, error_variances)


def _flatten_observation(observation: Observation, block: OutputBlock) -> Tensor:
    """Flatten an aligned observation that is an array, or lies on the nodes of `block`."""
    if observation.coordinates is None:
        return block.flatten(observation.values)
    return observation.channel_values.flatten()


def _read_plain_array(
    results: Sequence[RunResult], layout: OutputLayout, template: Tensor, per_run: bool = False
) -> Tensor | None:
    """Copy one real array of whole fields without parsing each row; None for any other results.

    Args:
        results: The values or the variances of `n` runs.
        layout: The layout of the `n x m` result.
        template: Has the dtype and device of the result.
        per_run: Whether one number per run is also valid, which gives an `n x 1` result.
    """
    if not isinstance(results, ArrayResults) or not layout.is_plain or layout.blocks[0].labels:
        return None
    row_shape = tuple(results.array.shape[1:])
    row_size = math.prod(row_shape)
    is_single_number = per_run and row_size == 1
    if row_shape != layout.layout.shape and not is_single_number:
        return None

    def read_chunk(chunk: slice) -> Tensor:
        rows = as_tensor(results.array[chunk], "the runs").detach().reshape(-1, row_size)
        rows = rows if is_single_number else layout.layout.drop_masked_values(rows)
        return rows.to(template)

    values = concatenate_chunks(len(results), row_size, read_chunk)
    # The sum is finite only if all values are, and is much cheaper than a test of each.
    is_finite = bool(values.sum().isfinite())
    return values if is_finite else values.nan_to_num_(math.nan, math.nan, math.nan)


def _pad_sparse_runs(
    layout: OutputLayout,
    observations: Sequence[Observation],
    variances: Sequence[Tensor] | None,
    template: Tensor,
) -> FlatOutputs:
    """Pad all runs to the same number of points, with NaN values at a repeated point."""
    domain = layout.layout.domain
    assert domain is not None
    point_sets = [o.coordinates.cpu() for o in observations if o.coordinates is not None]
    all_points = torch.cat(point_sets)
    check_inside_domain(domain, all_points)
    point_count = max(map(len, point_sets))
    padded_points = all_points[0].repeat(len(point_sets), point_count, 1)
    for row, points in zip(padded_points, point_sets, strict=True):
        if len(points):
            row[:] = points[0]
            row[: len(points)] = points

    def stack_rows(rows: Sequence[Tensor]) -> Tensor:
        padded = [pad(row, (0, point_count - row.shape[1]), value=math.nan) for row in rows]
        return torch.stack([row.to(template).flatten() for row in padded])

    return FlatOutputs(
        layout,
        stack_rows([observation.channel_values for observation in observations]),
        None if variances is None else stack_rows(variances),
        observation_points=padded_points.to(template.device),
    )
