"""Execution of simulations, in the calling thread or on an executor."""

from __future__ import annotations

import logging
import queue
import tempfile
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from botorch_opuq.campaign.executors import ExecutorAdapter
from botorch_opuq.campaign.external.run_directory import remove_markers, wait_for_program
from botorch_opuq.campaign.external.simulator import ExternalSimulator
from botorch_opuq.campaign.run import Run
from botorch_opuq.campaign.run_context import RunContext
from botorch_opuq.campaign.run_session import RunSession
from botorch_opuq.campaign.signals import SignalMonitor
from botorch_opuq.campaign.simulation import ErrorKind, SimulationOutcome, Simulator, run_simulation
from botorch_opuq.fields.results import RunResult

_LOGGER = logging.getLogger(__name__)

# Blocking waits time out, so that the scheduler notices workers that join the executor.
_POLL_INTERVAL_SECONDS = 1.0
# A batch system signals processes one by one, so a program can fail before the campaign's signal.
_MAX_SIGNAL_DELAY_SECONDS = 0.2
_PROGRAM_EXIT_TIMEOUT_SECONDS = 10.0


@dataclass(eq=False)
class Attempt:
    """One submission of a run.

    Attributes:
        run: The run, as it was at the submission.
        context: Its files.
        signal_count: The number of signals that preceded the submission.
        future: The executor's future, until it is done.
        outcome: None until the attempt has ended.
        end_time: The value of `time.monotonic()` when it ended.
        recording_error: The error that kept the result from being stored, if any.
    """

    run: Run
    context: RunContext
    signal_count: int
    future: Future[SimulationOutcome] | None = None
    outcome: SimulationOutcome | None = None
    end_time: float = 0.0
    recording_error: Exception | None = None


class SimulationDispatcher:
    """Submits runs to a simulator, and stores each result as soon as it arrives.

    Errors are left to the caller's thread, which alone knows whether a signal has caused them.

    Args:
        simulate: The simulator.
        executor: Runs the simulations, or None to run them in the calling thread.
        session: Receives the results. `shut_down` closes it.
        directory: The campaign's directory, if it has one.

    Attributes:
        signals: Must be entered while runs are submitted.
        active_attempts: The attempts that were submitted and not yet removed, by run id.
        last_duration_seconds: The duration of the latest successful simulation, or 0.
    """

    def __init__(
        self,
        simulate: Simulator,
        executor: ExecutorAdapter | None,
        session: RunSession,
        directory: Path | None,
    ) -> None:
        self.signals = SignalMonitor()
        self.active_attempts: dict[int, Attempt] = {}
        self.last_duration_seconds = 0.0
        self._simulate = simulate
        self._executor = executor
        self._session = session
        token = uuid.uuid4().hex
        self._is_temporary = directory is None
        self._directory = (
            Path(tempfile.gettempdir(), f"opuq-{token}")
            if directory is None
            else directory.absolute() / "simulations"
        )
        self._stop_path = self._directory / f".stop-{token}"
        self._ended_attempts: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
        self._is_shut_down = False
        self._mutex = threading.Lock()

    @property
    def is_serial(self) -> bool:
        """Whether simulations run in the calling thread."""
        return self._executor is None

    def get_worker_count(self) -> int:
        """Return the number of simulations that can run at once, and at least 1."""
        return 1 if self._executor is None else max(1, self._executor.get_worker_count())

    def check_executor(self) -> None:
        """Raise the executor's error if a worker cannot even receive the simulator."""
        if self._executor is not None:
            self._executor.submit_task(callable, self._simulate).result()

    def submit_run(self, run: Run, x: object) -> None:
        """Simulate `run`, whose input is `x`. Without an executor, block until it has ended."""
        context = RunContext(
            self._directory / f"{run.run_id:06d}", self._stop_path, self._is_temporary
        )
        attempt = Attempt(run, context, self.signals.signal_count)
        may_kill_process = not isinstance(self._simulate, ExternalSimulator) and (
            self._executor is None or self._executor.shares_process
        )
        with self.signals.defer_signals():
            if not self._session.start_attempt(run, may_kill_process=may_kill_process):
                return
            if self._executor is None:
                outcome = run_simulation(self._simulate_interruptibly, x, context)
                self.active_attempts[run.run_id] = attempt
                self._end_attempt(attempt, outcome)
                return
            attempt.future = self._executor.submit_task(run_simulation, self._simulate, x, context)
            self.active_attempts[run.run_id] = attempt
            attempt.future.add_done_callback(partial(self._handle_future, attempt))

    def pop_ended_attempt(self, *, block: bool) -> Attempt | None:
        """Remove and return an attempt that has ended, if there is one.

        Args:
            block: Whether to wait for one, up to the poll interval.
        """
        try:
            attempt = self._ended_attempts.get(block, _POLL_INTERVAL_SECONDS)
        except queue.Empty:
            return None
        del self.active_attempts[attempt.run.run_id]
        assert attempt.outcome is not None
        if attempt.outcome.error_kind is not None:
            delay_seconds = min(attempt.outcome.seconds, _MAX_SIGNAL_DELAY_SECONDS)
            time.sleep(max(0.0, attempt.end_time + delay_seconds - time.monotonic()))
        return attempt

    def wait_for_discardable_runs(self, error: Exception) -> None:
        """Wait for the simulations whose results would be lost once `error` has propagated."""
        if self._executor is None or not self._executor.discards_running_tasks:
            return
        if running_count := len(self._list_running_attempts()):
            _LOGGER.warning(
                "Waiting for %d simulations before raising %r. Press Ctrl-C to abandon them.",
                running_count,
                error,
            )
        while self._list_running_attempts() and self._executor.get_worker_count():
            time.sleep(_MAX_SIGNAL_DELAY_SECONDS)

    def shut_down(self, *, is_interrupted: bool) -> None:
        """Cancel the runs that have not started, and close the session after the last one ends.

        Args:
            is_interrupted: Whether to end the external programs too.
        """
        attempts = self._list_running_attempts()
        try:
            if attempts and is_interrupted:
                with suppress(OSError):
                    attempts[0].context.create_parent_directory()
                    self._stop_path.touch()
            self._cancel_attempts(attempts, is_interrupted=is_interrupted)
            if is_interrupted:
                deadline = time.monotonic() + _PROGRAM_EXIT_TIMEOUT_SECONDS
                for attempt in self.active_attempts.values():
                    wait_for_program(attempt.context.directory, deadline)
        finally:
            self._is_shut_down = True
            self._close_if_idle()

    def _cancel_attempts(self, attempts: list[Attempt], *, is_interrupted: bool) -> None:
        for attempt in attempts:
            assert self._executor is not None
            future = attempt.future
            self._session.abandon_attempt(attempt.run)
            # After an error, `wait_for_discardable_runs` leaves only runs that have no worker.
            if future is not None and not (
                self._executor.discards_running_tasks and is_interrupted
            ):
                future.cancel()

    def _simulate_interruptibly(self, x: object) -> object:
        with self.signals.defer_signals(False):
            return self._simulate(x)

    def _list_running_attempts(self) -> list[Attempt]:
        return [item for item in list(self.active_attempts.values()) if item.outcome is None]

    def _handle_future(self, attempt: Attempt, future: Future[SimulationOutcome]) -> None:
        """Run in the executor's thread, so that a model fit cannot delay storing a result."""
        assert self._executor is not None
        try:
            outcome = future.result()
        except BaseException as error:
            is_loss = self._executor.is_worker_loss(error)
            kind = ErrorKind.WORKER_LOSS if is_loss else ErrorKind.INFRASTRUCTURE
            outcome = SimulationOutcome.from_error(error, kind, seconds=0.0)
        # While a future is referenced, Dask repeats its task if the worker with the result dies.
        attempt.future = None
        self._end_attempt(attempt, outcome)

    def _end_attempt(self, attempt: Attempt, outcome: SimulationOutcome) -> None:
        try:
            if outcome.arrays is not None:
                if outcome.error_kind is None:
                    result = RunResult.from_arrays(outcome.arrays)
                    self._session.record_result(attempt.run, result, outcome.seconds)
                    self.last_duration_seconds = outcome.seconds
                remove_markers(attempt.context.directory)
        except Exception as error:
            attempt.recording_error = error
        attempt.end_time = time.monotonic()
        attempt.outcome = outcome
        self._ended_attempts.put(attempt)
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        with self._mutex:
            if self._is_shut_down and not self._list_running_attempts():
                with suppress(OSError):  # `rmdir` fails unless the directory exists and is empty.
                    self._stop_path.unlink(missing_ok=True)
                    if self._is_temporary:
                        self._directory.rmdir()
                self._session.close()
