"""The assessment of stored results against the schema that all of them imply."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TypeAlias

import torch
from torch import Tensor

from botorch_opuq.campaign.run import Run
from botorch_opuq.fields.output_schema import DomainLike, OutputReader, OutputSchema
from botorch_opuq.fields.quantities import Quantity
from botorch_opuq.fields.results import RunResult

TargetShapes: TypeAlias = Mapping[str, Sequence[int]]
"""The shapes of the `Misfit` targets, by output name."""

ParameterConverter: TypeAlias = Callable[[Tensor], object]
"""Maps an input to the `parameters` argument of a quantity."""

_CACHED_QUANTITY_COUNT = 64


def get_result(run: Run) -> RunResult:
    """Return the result of a run that has one."""
    assert run.result is not None
    return run.result


def collect_target_shapes(quantities: Iterable[OutputReader]) -> TargetShapes:
    """Return the shapes that the targets of `quantities` impose."""
    return {
        name: shape
        for quantity in quantities
        for name, shape in quantity.get_required_outputs().items()
        if shape is not None
    }


class Assessment:
    """Judges runs against one schema. Each answer is computed once per run.

    Args:
        schema: The expected form of the results.
        to_parameters: Converts a run's input for the quantities that depend on it.

    Attributes:
        explain_mismatch: Maps a run to the reason why its result does not fit, or to None.
        is_partial: Maps a run that fits to whether its result has an unobserved value.
    """

    def __init__(self, schema: OutputSchema, to_parameters: ParameterConverter) -> None:
        self.schema = schema
        self.explain_mismatch = cache(lambda run: schema.explain_mismatch(get_result(run)))
        self.is_partial = cache(lambda run: schema.is_partial(get_result(run)))
        self._to_parameters = to_parameters
        self._get_value_cache: Callable[[_IdentityKey], dict[Run, float]] = lru_cache(
            _CACHED_QUANTITY_COUNT
        )(lambda quantity_key: {})

    def evaluate_quantity(self, quantity: Quantity, runs: Sequence[Run]) -> list[float]:
        """Evaluate `quantity` on the own points of `runs`; NaN where a needed value is missing."""
        values = self._get_value_cache(_IdentityKey(quantity))
        for run in runs:
            if run not in values:
                parameters = self._to_parameters(run.x)
                values[run] = quantity.evaluate_result(get_result(run), parameters, self.schema)
        return [values[run] for run in runs]


class ResultAssessor:
    """Infers the schema from the domain, the targets and the agreement of the runs.

    Args:
        quantities: The campaign's objective and constraint quantities.
        to_parameters: Converts a run's input for the quantities that depend on it.

    Attributes:
        target_shapes: The shapes that `quantities` impose.
    """

    def __init__(self, quantities: Sequence[Quantity], to_parameters: ParameterConverter) -> None:
        self.target_shapes = collect_target_shapes(quantities)
        self._quantities = quantities
        self._to_parameters = to_parameters
        self._last_key: tuple[object, ...] | None = None
        self._last_assessment: Assessment | None = None

    def assess_runs(
        self, runs: tuple[Run, ...], domain: DomainLike, stored_target_shapes: TargetShapes
    ) -> Assessment | None:
        """Return the assessment for `runs`, or None if there are none.

        Args:
            runs: The runs that have a result, in completion order.
            domain: The campaign's domain.
            stored_target_shapes: The target shapes of earlier goals in the same directory.
        """
        if not runs:
            return None
        key = (runs, domain, stored_target_shapes)
        if key != self._last_key:
            self._last_assessment = self._select_assessment(runs, domain, stored_target_shapes)
            self._last_key = key
        return self._last_assessment

    def _select_assessment(
        self, runs: Sequence[Run], domain: DomainLike, stored_target_shapes: TargetShapes
    ) -> Assessment:
        readers: list[OutputReader] = list(self._quantities)
        if not self.target_shapes:
            readers.append(_StoredTargets(stored_target_shapes))
        assessment = self._infer_assessment(runs, domain, readers)
        if any(assessment.explain_mismatch(run) is None for run in runs):
            return assessment
        # An earlier goal's target that fits no run was a mistake. So is, most likely, a target that
        # the only result cannot be a truncation of: its quantity then reports the cause.
        may_be_truncated = assessment.schema.may_be_truncated(get_result(runs[0]))
        if not self.target_shapes or (len(runs) == 1 and not may_be_truncated):
            return self._infer_assessment(runs, domain, [])
        return assessment

    def _infer_assessment(
        self, runs: Sequence[Run], domain: DomainLike, readers: Sequence[OutputReader]
    ) -> Assessment:
        inputs = torch.stack([run.x for run in runs])
        schema = OutputSchema.infer([get_result(run) for run in runs], domain, readers, inputs)
        assert schema is not None
        previous = self._last_assessment
        if previous is not None and previous.schema == schema:
            return previous
        return Assessment(schema, self._to_parameters)


@dataclass(frozen=True)
class _StoredTargets:
    shapes: TargetShapes

    def get_required_outputs(self) -> dict[str, tuple[int, ...] | None]:
        return {name: tuple(shape) for name, shape in self.shapes.items()}


class _IdentityKey:
    """Hashes an object by identity, and keeps it alive. A user's quantity may be unhashable."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other._value is self._value
