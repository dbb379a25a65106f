"""The stored facts about one simulation run."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from torch import Tensor

from botorch_opuq.fields.results import RunResult


class RunStatus(StrEnum):
    """The state of a run. It is derived from all runs, and is not stored."""

    PENDING = auto()
    COMPLETE = auto()
    PARTIAL = auto()
    SET_ASIDE = auto()
    FAILED = auto()
    CANCELLED = auto()


class RunOrigin(Enum):
    """The source of a run's input. `EXTERNAL` inputs were told without having been asked for."""

    INITIAL_DESIGN = auto()
    ACQUISITION = auto()
    EXTERNAL = auto()


@dataclass(frozen=True, eq=False)
class RunOutcome:
    """What a simulation produced: a result, a failure, or a result without any finite value.

    Attributes:
        result: The unvalidated result, or None.
        failure_reason: The error text, or None if the simulation succeeded.
        seconds: The duration of the simulation, if it was measured.
    """

    result: RunResult | None = None
    failure_reason: str | None = None
    seconds: float | None = None

    @classmethod
    def from_result(cls, result: RunResult, seconds: float | None = None) -> RunOutcome:
        """Wrap `result`, which counts as a failure if it has no finite value."""
        if any(bool(output.values.isfinite().any()) for output in result.values()):
            return cls(result, None, seconds)
        return cls(result, "Expected at least one finite value in the result, got none.", seconds)


@dataclass(frozen=True, eq=False)
class Run:
    """One simulation. A run that has a usable result never changes.

    Attributes:
        run_id: The index in creation order.
        x: The input, of shape `*input_shape`; once the run has completed, the simulated one.
        origin: The source of `x`.
        round_index: The round that selected `x`; None unless `origin` is `ACQUISITION`.
        asked_x: The input that was asked for, if it differs from `x`.
        completion_index: The index in completion order; None if the run is pending or cancelled.
        result: The result as the simulator returned it.
        failure_reason: The error text; None unless the input failed.
        seconds: The duration of the simulation, if it was measured.
        is_cancelled: Whether the run was cancelled while it was pending.
        owner: The token of the `ask` or `run` call that claimed the run.
        is_started: Whether `owner` has begun an attempt that has not ended.
        error_count: The number of attempts that raised an exception.
        worker_loss_count: The number of attempts whose worker died.
        crashed_owners: The tokens of the owners whose process died during an attempt.
    """

    run_id: int
    x: Tensor
    origin: RunOrigin
    round_index: int | None = None
    asked_x: Tensor | None = None
    completion_index: int | None = None
    result: RunResult | None = None
    failure_reason: str | None = None
    seconds: float | None = None
    is_cancelled: bool = False
    owner: str | None = None
    is_started: bool = False
    error_count: int = 0
    worker_loss_count: int = 0
    crashed_owners: tuple[str, ...] = ()

    @property
    def is_completed(self) -> bool:
        """Whether the run has a result or has failed."""
        return self.completion_index is not None

    @property
    def is_pending(self) -> bool:
        """Whether the run awaits an outcome."""
        return not (self.is_completed or self.is_cancelled)

    @property
    def is_failed(self) -> bool:
        """Whether the input failed."""
        return self.failure_reason is not None

    @property
    def has_result(self) -> bool:
        """Whether the run has a result with a finite value, which may still be set aside."""
        return self.is_completed and not self.is_failed
