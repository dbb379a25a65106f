"""Parsing of `train_Yvar`, which has any form of `train_Y`, or fewer values that broadcast."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from botorch_opuq.fields.observation import Observation
from botorch_opuq.fields.output_schema import OutputSchema
from botorch_opuq.fields.results import RunResult, parse_results
from botorch_opuq.utils.validation import as_tensor


def parse_variances(train_Yvar: Any, train_X: Any, run_count: int) -> Sequence[RunResult] | None:
    """Parse noise variances into one result per run.

    Args:
        train_Yvar: A batch of variances, one number, a dict of those by output name, or None.
        train_X: The inputs as the user passed them, whose labels order the rows.
        run_count: The number of runs.
    """
    if train_Yvar is None:
        return None
    variances = parse_results(_repeat_numbers(train_Yvar, run_count), train_X)
    if len(variances) != run_count:
        raise ValueError(
            f"Expected train_Yvar to have train_Y's shape, one value for each of the {run_count} "
            f"runs or a single value, got {len(variances)} rows. Expand it to one of these."
        )
    return variances


def align_variances(variances: RunResult, result: RunResult, schema: OutputSchema) -> RunResult:
    """Expand and order one run's variances like `schema.align(result)`.

    Args:
        variances: The parsed variances. Those without labels or coordinates follow `result`.
        result: The parsed result of the run.
        schema: The outputs.

    Returns:
        Real variances, which are NaN for an output that `variances` omits.
    """
    observations = dict(variances)
    labels = variances[""].labels if "" in variances else ()
    if labels and "" not in result:
        observations = {label: variances[""].select_channel(i) for i, label in enumerate(labels)}
    elif variances.is_plain and variances[""].values.numel() == 1:
        observations = dict.fromkeys(result, variances[""])
    if "" not in result:
        omitted_names = set(schema.names) - {k for k in result if not result[k].is_placeholder}
        observations = {k: item for k, item in observations.items() if k not in omitted_names}
    for name in observations.keys() & result.keys():
        variance = observations[name]
        if variance.values.is_complex():
            raise ValueError("Expected real variances, got complex ones. Pass E|noise|².")
        if variance.coordinates is None and not variance.labels and not variance.dims:
            values = _expand_values(variance.values, result[name])
            observations[name] = replace(result[name], values=values)
    aligned = schema.align(RunResult(observations))
    for name, observation in schema.align(result).items():
        points = aligned[name].coordinates
        if points is not None and not torch.equal(points.cpu(), observation.coordinates.cpu()):  # type: ignore[union-attr]
            raise ValueError(
                f"Expected variances at the {observation.values.shape[-1]} points of the run's "
                f"Field, got {len(points)} other points. Pass the same coordinates."
            )
    return RunResult(
        {name: replace(output, values=output.values.real) for name, output in aligned.items()}
    )


def check_variances(variances: Tensor, values: Tensor) -> None:
    """Raise a `ValueError` unless every observed value has a finite, non-negative variance.

    Args:
        variances: Variances that broadcast to `values`.
        values: `n x m` values, NaN where unobserved.
    """
    is_invalid = ~(variances.isfinite() & (variances >= 0)) & values.isfinite()
    if bool(is_invalid.any()):
        example = float(variances.expand_as(values)[is_invalid][0])
        raise ValueError(
            f"Expected train_Yvar to be finite and non-negative at every observed value, got "
            f"{example:g}. Pass noise variances for all outputs, with 0 for exact values. To "
            "exclude a value, set it to NaN in train_Y."
        )


def _repeat_numbers(variances: Any, run_count: int) -> Any:
    """Replace a single number, also inside a dict, by one copy per run."""
    if isinstance(variances, Mapping):
        return {name: _repeat_numbers(value, run_count) for name, value in variances.items()}
    if not _is_single_number(variances):
        return variances
    return as_tensor(variances, "train_Yvar").reshape(1).expand(run_count)


def _is_single_number(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == 1 and _is_single_number(value[0])
    return isinstance(value, Real) or set(getattr(value, "shape", [0])) <= {1}


def _expand_values(values: Tensor, observation: Observation) -> Tensor:
    """Give `values` the shape of `observation.values`, from any shape that its `Field` had."""
    shape = observation.values.shape
    values = values.squeeze()
    if not values.ndim:
        return values.expand(shape)
    template = observation.values
    if observation.grid_shape:
        template = template.unflatten(-1, observation.grid_shape)
    template = template.squeeze()
    is_transposed = values.shape != template.shape and observation.coordinates is not None
    candidate = values.movedim(-1, 0) if is_transposed else values
    if candidate.shape != template.shape:
        raise ValueError(
            f"Expected one variance, or the result's shape {tuple(template.shape)}, got shape "
            f"{tuple(values.shape)}. Expand the variances to one of these."
        )
    return candidate.reshape(shape)
