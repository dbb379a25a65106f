"""The runs of a simulator, parsed from any form in which users hold them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from botorch_opuq.data.noise_variances import align_variances, parse_variances
from botorch_opuq.fields.observation import Field
from botorch_opuq.fields.output_schema import DomainLike, OutputSchema
from botorch_opuq.fields.results import RunResult, parse_result, parse_results
from botorch_opuq.search_space.space import (
    SearchSpace,
    SearchSpaceLike,
    as_search_space,
    infer_search_space,
)
from botorch_opuq.utils.validation import SliceableArray, as_tensor


@dataclass(frozen=True, eq=False)
class FieldDataset:
    """The inputs and results of `n` runs. Arrays on disk are not read until they are accessed.

    Attributes:
        inputs: `n x *input_shape` inputs in the user's units.
        results: The result of each run as it was parsed; `get_result` aligns one.
        variances: The noise variances of each run as they were parsed, or None if unknown.
        schema: The outputs that the results have.
        search_space: The named parameters that the columns of `inputs` are, or None.
    """

    inputs: SliceableArray
    results: Sequence[RunResult]
    variances: Sequence[RunResult] | None
    schema: OutputSchema
    search_space: SearchSpace | None = None

    @classmethod
    def from_runs(
        cls,
        train_X: Any,
        train_Y: Any,
        train_Yvar: Any = None,
        *,
        domain: DomainLike = None,
        search_space: SearchSpaceLike | None = None,
        train_at: Any = None,
        infer_labels: bool = True,
    ) -> FieldDataset:
        """Parse the arguments of a model.

        Args:
            train_X: An array with one row per run, or labelled inputs such as a DataFrame.
            train_Y: Any batch of results that `parse_results` accepts.
            train_Yvar: Noise variances in any form of `train_Y`, one per run, or one for all.
            domain: The domain of the outputs, or a domain for each named output.
            search_space: The parameters. If it has no names, they come from any labels.
            train_at: The `k` or `k x dim` points of each run, if `train_Y` holds only values.
            infer_labels: Whether labels of `train_X` define a search space.
        """
        space = None if search_space is None else as_search_space(search_space)
        if space is None or space.names is None:
            space = infer_search_space(train_X) if infer_labels else None
        inputs = train_X if space is None else space.parse_inputs(train_X, "train_X")
        inputs = _as_run_array(inputs)
        if train_at is None:
            results = parse_run_results(train_Y, train_X)
        else:
            results = _attach_points(train_Y, train_at)
        check_run_counts(len(inputs), len(results))
        schema = OutputSchema.infer(results, domain, inputs=inputs)
        assert schema is not None
        variances = parse_variances(train_Yvar, train_X, len(results))
        return cls(inputs, results, variances, schema, space)

    def __len__(self) -> int:
        return len(self.inputs)

    def get_result(self, index: int) -> RunResult:
        """Get the result of run `index`, aligned with the schema."""
        result = self.results[index]
        try:
            return self.schema.align(result)
        except ValueError as error:
            # A failed run may be a single NaN, whatever the form of the others.
            if self.schema.is_empty(result):
                like = next(iter(result.values())).values
                return RunResult({spec.name: spec.align(None, like) for spec in self.schema.specs})
            raise ValueError(f"The result of run {index} does not fit. {error}") from error

    def get_variances(self, index: int) -> RunResult:
        """Get the noise variance of each value of `get_result(index)`. Requires `variances`."""
        assert self.variances is not None
        if self.schema.is_empty(self.results[index]):
            missing = self.get_result(index)
            return RunResult({k: replace(v, values=v.values.real) for k, v in missing.items()})
        try:
            return align_variances(self.variances[index], self.results[index], self.schema)
        except ValueError as error:
            raise ValueError(f"train_Yvar does not fit run {index}. {error}") from error

    def select_runs(self, indices: Sequence[int]) -> FieldDataset:
        """Return the dataset of the runs at `indices`, with the same schema."""
        inputs = as_tensor([self.inputs[index : index + 1] for index in indices], "train_X")
        variances = self.variances
        return replace(
            self,
            inputs=inputs.flatten(0, 1),
            results=[self.results[index] for index in indices],
            variances=None if variances is None else [variances[index] for index in indices],
        )


def parse_run_results(values: Any, inputs: Any) -> Sequence[RunResult]:
    """Call `parse_results`, except on parsed results, which it would copy into one array.

    Args:
        values: A batch of results.
        inputs: The runs' inputs as the user passed them.
    """
    if isinstance(values, list | tuple) and all(isinstance(value, RunResult) for value in values):
        return values
    return parse_results(values, inputs)


def check_run_counts(input_count: int, result_count: int) -> None:
    """Raise a `ValueError` unless `input_count` equals `result_count`."""
    if input_count != result_count:
        raise ValueError(
            f"Expected X and Y to have one row per run, got {input_count} and {result_count} rows. "
            "Put the runs on the first axis."
        )


def _as_run_array(values: Any) -> SliceableArray:
    """Return `n x *input_shape` inputs, without reading them from disk."""
    if len(getattr(values, "shape", ())) < 2:
        values = as_tensor(values, "train_X")
        values = values[:, None] if values.ndim == 1 else values
    if not len(values.shape) or not math.prod(values.shape):
        raise ValueError(
            f"Expected train_X to contain at least one run, got shape {tuple(values.shape)}. "
            "Simulate some inputs first, or use a Campaign to select them."
        )
    return cast(SliceableArray, values)


def _attach_points(train_Y: Any, train_at: Any) -> list[RunResult]:
    """Combine the `[channels] x k` values and the points of each run to a `Field`."""
    run_values, run_points = (
        batch if isinstance(batch, list | tuple) else as_tensor(batch, name, allow_complex=True)
        for batch, name in ((train_Y, "train_Y"), (train_at, "train_at"))
    )
    if len(run_values) != len(run_points):
        raise ValueError(
            f"Expected train_at to hold the points of each of the {len(run_values)} runs, got "
            f"{len(run_points)} rows. For points that all runs share, pass domain= instead."
        )
    return [
        parse_result(Field(values, points, channel_axis=0))
        for values, points in zip(run_values, run_points, strict=True)
    ]
