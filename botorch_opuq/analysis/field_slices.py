"""The line or plane of a predicted field that a plot shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.analysis.holdout_predictions import (
    align_results,
    flatten_with_gaps,
    predict_observation,
    select_output,
)
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.observation import Observation
from botorch_opuq.fields.output_layout import OutputBlock
from botorch_opuq.fields.results import RunResult, parse_result
from botorch_opuq.models.operator_model import OperatorModel


@torch.no_grad()
def predict_field_slice(
    model: OperatorModel,
    x: Any,
    truth: Any,
    output: str | None,
    index: tuple[int, ...] | int,
    dim: int,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Predict one input, and select a slice of one output.

    Args:
        model, x, truth, output, index: As for `plot_curve`.
        dim: The number of dimensions of the slice.

    Returns:
        The `... x dim` coordinates of the slice, and each field on it by title, NaN where masked.
    """
    block = _select_block(model, output)
    X = torch.atleast_2d(model.parse_inputs(x)).flatten(0, -2)
    if len(X) != 1:
        raise ValueError(f"Expected `x` to be one input, got {len(X)}. Pass a single row.")
    observation = None if truth is None else _parse_truth(model, block, truth)
    domain = block.layout.domain or Domain.grid(*map(range, block.layout.shape))
    is_grid = domain.scattered is None
    mask = torch.tensor(True) if domain.mask is None else domain.mask
    if observation is not None and observation.coordinates is not None:
        _, mean, std = predict_observation(model, X[0], block, observation)
        coordinates = observation.coordinates
        is_grid = domain.dim == 1
        mask = torch.tensor(True)
    else:
        mean, std = (select_output(values, block.name) for values in model.predict(X))
        coordinates = domain.coords
        if block.is_moving:
            coordinates = select_output(model.predict_coordinates(X), block.name)[0]
    shape = (*block.layout.channel_shape, *coordinates.shape[:-1])
    fields = {"mean": mean.real.cpu().reshape(shape)}
    if observation is not None:
        true_field = observation.values.real.cpu().reshape(shape)
        error = (fields["mean"] - true_field).abs()
        fields = {"truth": true_field, **fields, "absolute error": error}
    fields["σ"] = std.cpu().reshape(shape)
    indices = _validate_slice_index(index, block, domain.dim, is_grid, dim)
    return coordinates.cpu().expand(*shape, -1)[indices][..., -dim:].numpy(), {
        title: values.where(mask, torch.nan)[indices].numpy() for title, values in fields.items()
    }


def _select_block(model: OperatorModel, output: str | None) -> OutputBlock:
    blocks = {block.name: block for block in model.output_layout.blocks if block.layout.shape}
    if output is None and len(blocks) == 1:
        return next(iter(blocks.values()))
    if output not in blocks:
        raise ValueError(f"Expected `output` to be one of {list(blocks)}, got {output!r}.")
    return blocks[output]


def _parse_truth(model: OperatorModel, block: OutputBlock, truth: Any) -> Observation:
    """Parse a run's whole result, or only the output `block`."""
    result = parse_result(truth)
    if result.is_plain and model.output_layout.is_plain:
        values: Tensor = flatten_with_gaps(result[""].values, block.layout)
        return Observation(block.layout.unflatten(values))
    if not isinstance(truth, Mapping) and list(result) == [""] and not result[""].labels:
        result = RunResult({block.name: result[""]})
    return align_results(model, [result])[0][block.name]


def _validate_slice_index(
    index: tuple[int, ...] | int, block: OutputBlock, field_dim: int, is_grid: bool, dim: int
) -> tuple[int, ...]:
    """Return one index per leading axis. The index of a single channel may be omitted."""
    layout = block.layout
    indices = tuple(np.atleast_1d(index).astype(int).tolist())
    expected_count = len(layout.channel_shape) + (field_dim - dim if is_grid else 0)
    if layout.channel_shape == (1,) and len(indices) < expected_count:
        indices = (0, *indices)
    has_slice = field_dim >= dim if is_grid else field_dim == dim
    if len(indices) != expected_count or not has_slice:
        raise ValueError(
            f"Expected `index` to reduce a field of shape {layout.shape} in {field_dim} "
            f"dimension(s) to {dim}, got {indices}. Pass an index for each leading axis, and use "
            "plot_curve for a line and plot_field for a plane."
        )
    return indices
