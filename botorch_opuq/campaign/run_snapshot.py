"""An immutable view of a campaign's runs, with their derived statuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from botorch_opuq.campaign.result_assessment import Assessment, get_result
from botorch_opuq.campaign.run import Run, RunStatus
from botorch_opuq.fields.observation import Field
from botorch_opuq.fields.output_schema import DomainLike, OutputSchema
from botorch_opuq.fields.quantities import Quantity
from botorch_opuq.fields.results import RunResult

OutputBatch: TypeAlias = Tensor | list[Field]
"""One output of `n` runs: `n x *shape` values, or `n` fields if the runs have their own points."""

ResultBatch: TypeAlias = OutputBatch | dict[str, OutputBatch]
"""The results of `n` runs: one batch, or a batch for each output name."""


@dataclass(frozen=True, eq=False)
class RunSnapshot:
    """The runs of a campaign at one instant. Outcomes that arrive later do not change it.

    Attributes:
        runs: All runs, in creation order.
        input_template: An empty `0 x *input_shape` tensor with the inputs' dtype and device.
        domain: The given or the stored domain.
        assess_runs: Maps the runs that have a result to their assessment.
    """

    runs: tuple[Run, ...]
    input_template: Tensor
    domain: DomainLike
    assess_runs: Callable[[tuple[Run, ...]], Assessment | None]

    @cached_property
    def budget_runs(self) -> tuple[Run, ...]:
        """The runs that count against the budget: all but the cancelled ones."""
        return tuple(run for run in self.runs if not run.is_cancelled)

    @cached_property
    def pending_runs(self) -> tuple[Run, ...]:
        """The runs that await an outcome, in creation order."""
        return tuple(run for run in self.runs if run.is_pending)

    @cached_property
    def failed_runs(self) -> tuple[Run, ...]:
        """The runs whose input failed, in creation order."""
        return tuple(run for run in self.runs if run.is_failed)

    @cached_property
    def completed_runs(self) -> tuple[Run, ...]:
        """The runs that have a result or have failed, in completion order."""
        completed = (run for run in self.runs if run.is_completed)
        return tuple(sorted(completed, key=lambda run: run.completion_index or 0))

    @cached_property
    def result_runs(self) -> tuple[Run, ...]:
        """The successful and the set-aside runs, in completion order."""
        return tuple(run for run in self.completed_runs if run.has_result)

    @cached_property
    def successful_runs(self) -> tuple[Run, ...]:
        """The complete and the partial runs, in completion order."""
        return tuple(run for run in self.result_runs if self.get_reason(run) is None)

    @cached_property
    def set_aside_runs(self) -> tuple[Run, ...]:
        """The runs whose result does not fit the schema, in completion order."""
        return tuple(run for run in self.result_runs if self.get_reason(run) is not None)

    @cached_property
    def assessment(self) -> Assessment:
        """The assessment of the results. There must be at least one."""
        assessment = self.assess_runs(self.result_runs)
        assert assessment is not None
        return assessment

    @property
    def schema(self) -> OutputSchema | None:
        """The expected form of the results, or None if there is no result."""
        return self.assessment.schema if self.result_runs else None

    @property
    def next_round_index(self) -> int:
        """The index of the first round that has not selected an input yet."""
        round_indices = (run.round_index for run in self.runs if run.round_index is not None)
        return max(round_indices, default=-1) + 1

    def select_runs(self, runs: tuple[Run, ...]) -> RunSnapshot:
        """Return a snapshot of some `runs` that keeps this snapshot's schema."""
        return replace(self, runs=runs, assess_runs=lambda runs: self.assessment)

    def get_reason(self, run: Run) -> str | None:
        """Return why `run` failed or was set aside, or None if neither applies."""
        return self.assessment.explain_mismatch(run) if run.has_result else run.failure_reason

    def get_status(self, run: Run) -> RunStatus:
        """Derive the status of `run`."""
        if not run.is_completed:
            return RunStatus.CANCELLED if run.is_cancelled else RunStatus.PENDING
        if self.get_reason(run) is not None:
            return RunStatus.FAILED if run.is_failed else RunStatus.SET_ASIDE
        return RunStatus.PARTIAL if self.assessment.is_partial(run) else RunStatus.COMPLETE

    def stack_inputs(self, runs: Sequence[Run]) -> Tensor:
        """Copy the inputs of `n` runs into an `n x *input_shape` tensor."""
        return torch.stack([run.x for run in runs]) if runs else self.input_template

    def stack_excluded_inputs(self) -> Tensor:
        """Copy the simulated and the asked inputs of all runs that are not cancelled."""
        asked_inputs = [run.asked_x[None] for run in self.budget_runs if run.asked_x is not None]
        return torch.cat([self.stack_inputs(self.budget_runs), *asked_inputs])

    def align_results(self, runs: Sequence[Run]) -> list[RunResult]:
        """Convert the results of successful `runs` to the form of the schema."""
        return [self.assessment.schema.align(get_result(run)) for run in runs]

    def stack_results(self, runs: Sequence[Run]) -> ResultBatch:
        """Copy the results of successful `runs` into the form that the simulator returns."""
        if not runs:
            return self.input_template.new_empty(0, 0)
        results = self.align_results(runs)
        batches: dict[str, OutputBatch] = {}
        for spec in self.assessment.schema.specs:
            values: list[Any] = [result[spec.name].to_value() for result in results]
            batches[spec.name] = values if spec.shape is None else torch.stack(values)
        return batches[""] if list(batches) == [""] else batches

    def evaluate_quantities(self, quantities: Sequence[Quantity], runs: Sequence[Run]) -> Tensor:
        """Evaluate `k` quantities on `n` successful runs, each on its own points.

        Returns:
            `n x k` float64 values, with NaN where a quantity needs an unobserved value.
        """
        columns = [
            self.assessment.evaluate_quantity(quantity, runs) if runs else []
            for quantity in quantities
        ]
        values = torch.tensor(columns, dtype=torch.float64, device=self.input_template.device)
        return values.view(len(quantities), len(runs)).T.contiguous()
