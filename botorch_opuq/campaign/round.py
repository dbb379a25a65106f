"""The state of a campaign that an acquisition rule receives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from botorch_opuq.campaign.run_snapshot import ResultBatch, RunSnapshot
from botorch_opuq.fields.output_schema import OutputSchema
from botorch_opuq.fields.quantities import Quantity
from botorch_opuq.fields.results import RunResult


class Round(int):
    """The zero-based index of a round of model-based selection, with the data at its start.

    The attributes are read-only. Each tensor is a copy from an immutable snapshot, so outcomes
    that arrive during the round do not change it.
    """

    _snapshot: RunSnapshot
    _q: int | None

    @classmethod
    def from_snapshot(cls, snapshot: RunSnapshot, q: int | None = None) -> Self:
        """Create the round that follows the runs of `snapshot`.

        Args:
            snapshot: The runs so far.
            q: The requested batch size, or None if the acquisition rule decides.
        """
        round = cls(snapshot.next_round_index)
        round._snapshot = snapshot
        round._q = q
        return round

    @property
    def q(self) -> int | None:
        """The requested batch size, or None if the acquisition rule decides."""
        return self._q

    @property
    def X(self) -> Tensor:
        """The `n x *input_shape` inputs of the complete and partial runs, in completion order."""
        return self._snapshot.stack_inputs(self._snapshot.successful_runs)

    @property
    def Y(self) -> ResultBatch:
        """The `n` results at `X`, in the form of `Campaign.Y`."""
        return self._snapshot.stack_results(self._snapshot.successful_runs)

    @property
    def results(self) -> list[RunResult]:
        """The `n` results at `X`, aligned with `schema`."""
        return self._snapshot.align_results(self._snapshot.successful_runs)

    @property
    def schema(self) -> OutputSchema | None:
        """The expected form of the results, or None if there is no result."""
        return self._snapshot.schema

    @property
    def pending(self) -> Tensor:
        """The inputs that were asked for and have no outcome yet."""
        return self._snapshot.stack_inputs(self._snapshot.pending_runs)

    @property
    def failed(self) -> Tensor:
        """The inputs whose simulation failed."""
        return self._snapshot.stack_inputs(self._snapshot.failed_runs)

    @property
    def failure_history(self) -> list[bool]:
        """Whether each finished run failed, in completion order."""
        return [run.is_failed for run in self._snapshot.completed_runs]

    @property
    def set_aside(self) -> Tensor:
        """The inputs whose result is stored, but does not fit `schema`."""
        return self._snapshot.stack_inputs(self._snapshot.set_aside_runs)

    @property
    def excluded_X(self) -> Tensor:
        """The inputs not to propose again: those simulated or asked for, unless cancelled."""
        return self._snapshot.stack_excluded_inputs()

    def evaluate_quantities(self, quantities: Sequence[Quantity]) -> Tensor:
        """Evaluate `k` quantities on each run's own points. Values are cached per quantity object.

        Returns:
            `n x k` float64 values at `X`, with NaN where a quantity needs an unobserved value.
        """
        return self._snapshot.evaluate_quantities(quantities, self._snapshot.successful_runs)
