"""What the scheduler and a simulator exchange besides the input and the result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path


class SimulatorSetupError(ValueError):
    """The simulator cannot run for any input. The campaign stops, and the run stays pending."""


class SimulationInterruptedError(RuntimeError):
    """The simulation was stopped on request, so its run stays pending."""


@dataclass
class RunContext:
    """The files of one run. A simulator in a thread, a process or a Dask worker gets the same.

    Attributes:
        directory: The run's own directory, which exists only once a simulator has created it.
        stop_path: A file that the scheduler creates to stop the simulations in flight.
        is_temporary: Whether the campaign has no directory, so that no run can be resumed.
        call_count: The number of external programs that this attempt has started so far.
    """

    directory: Path
    stop_path: Path
    is_temporary: bool
    call_count: int = 0

    def create_parent_directory(self) -> None:
        """Create the parent of `directory` and `stop_path`. A temporary one is private."""
        self.directory.parent.mkdir(0o700 if self.is_temporary else 0o777, True, exist_ok=True)

    def check_stop_request(self) -> None:
        """Raise a `SimulationInterruptedError` if the scheduler has requested a stop."""
        if self.stop_path.exists():
            raise SimulationInterruptedError("The campaign was interrupted.")

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the result of `get_run_context` in the calling thread."""
        token = _ACTIVE_CONTEXT.set(self)
        try:
            yield
        finally:
            _ACTIVE_CONTEXT.reset(token)


_ACTIVE_CONTEXT: ContextVar[RunContext | None] = ContextVar("run_context", default=None)


def get_run_context() -> RunContext | None:
    """Return the context of the run that this thread simulates, or None outside a campaign."""
    return _ACTIVE_CONTEXT.get()
