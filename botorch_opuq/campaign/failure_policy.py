"""Decides whether an error fails its run, repeats it, or stops the campaign."""

from __future__ import annotations

from concurrent.futures import BrokenExecutor
from dataclasses import replace
from itertools import takewhile

from botorch_opuq.campaign.run import Run
from botorch_opuq.campaign.run_session import RunSession
from botorch_opuq.campaign.simulation import ErrorKind, SimulationOutcome
from botorch_opuq.fields.results import RunResult

# The limits are empirical: high enough that isolated failures rarely reach them, and low enough
# that a broken simulator does not consume the budget.
_MAX_CONSECUTIVE_FAILURES = 20
# The limits while no run has succeeded. Four Sobol points cover each quarter of every parameter.
_MAX_STARTUP_FAILURES = {ErrorKind.BUG: 1, ErrorKind.POSSIBLE_BUG: 4, ErrorKind.INPUT: 8}
# Only the first loss can be another run's fault, because the later attempts run alone.
_MAX_WORKER_LOSSES = 3


class FailurePolicy:
    """Records the errors of one `run` call, and detects when it must stop.

    Args:
        session: Receives the failures.
        max_retries: The number of further attempts for an input that fails.
        initial_design_size: Raises the limit on initial failures, so the whole design is tried.
    """

    def __init__(self, session: RunSession, max_retries: int, initial_design_size: int) -> None:
        self._session = session
        self._max_retries = max_retries
        self._startup_limits = dict(_MAX_STARTUP_FAILURES)
        self._startup_limits[ErrorKind.INPUT] = max(
            _MAX_STARTUP_FAILURES[ErrorKind.INPUT], initial_design_size
        )
        self._completions: list[tuple[int, SimulationOutcome]] = []
        self._fatal_error: BaseException | None = None

    def handle_outcome(self, run: Run, outcome: SimulationOutcome, *, is_signalled: bool) -> Run:
        """Record an attempt's error, if it has one. The dispatcher has stored a usable result.

        Args:
            run: The simulated run.
            outcome: The attempt's outcome.
            is_signalled: Whether the campaign received a signal after the attempt's submission.

        Returns:
            The updated run, which is still pending if it needs another attempt.
        """
        kind = outcome.error_kind
        if kind is ErrorKind.INFRASTRUCTURE or isinstance(outcome.error, BrokenExecutor):
            self.set_fatal_error(outcome.error)
        if kind is None:
            self._completions.append((run.run_id, replace(outcome, arrays=None)))
        elif is_signalled or kind in (ErrorKind.INTERRUPTION, ErrorKind.INFRASTRUCTURE):
            self._session.abandon_attempt(run)
        elif kind is ErrorKind.WORKER_LOSS:
            return self._record_worker_loss(run, outcome)
        else:
            return self._record_failure(run, outcome, self._max_retries)
        return run

    def set_fatal_error(self, error: BaseException | None) -> None:
        """Stop the campaign with `error`, unless an earlier error stops it."""
        self._fatal_error = self._fatal_error or error

    def should_stop(self) -> bool:
        """Return whether to submit nothing. A run in flight can still end a series of failures."""
        if self._fatal_error is not None:
            return True
        failures = self._list_consecutive_failures()
        limit = _MAX_CONSECUTIVE_FAILURES
        if failures and len(failures) == len(self._completions):
            kinds = (outcome.error_kind or ErrorKind.INPUT for _, outcome in failures)
            limit = min(limit, max(self._startup_limits[kind] for kind in kinds))
        return len(failures) >= limit

    def raise_if_failed(self) -> None:
        """Raise if the campaign has to stop, or has ended without any result."""
        if self._fatal_error is not None:
            self._fatal_error.add_note(
                "The unfinished runs stay pending. Call `run` again once the cause is corrected, "
                "with a new executor if this one is broken."
            )
            raise self._fatal_error
        failures = self._list_consecutive_failures()
        snapshot = self._session.run_log.take_snapshot()
        if not failures or (snapshot.successful_runs and not self.should_stop()):
            return
        latest_run, latest_outcome = failures[0]
        remedy = "If the inputs are not the cause, call `retry_failed()` before the next `run`."
        bug_kinds = (ErrorKind.BUG, ErrorKind.POSSIBLE_BUG)
        if suspect_runs := [run for run, outcome in failures if outcome.error_kind in bug_kinds]:
            self._session.reopen_runs(suspect_runs)
            remedy = (
                f"This indicates a mistake in the simulator, so {len(suspect_runs)} of the runs "
                "stay pending. Correct it and call `run` again. If the inputs are the cause, call "
                "`campaign.fail(campaign.pending)` first."
            )
        raise RuntimeError(
            f"The last {len(failures)} simulations all failed, the latest with: "
            f"{snapshot.get_reason(latest_run)}\n{remedy}"
        ) from latest_outcome.error

    def _record_worker_loss(self, run: Run, outcome: SimulationOutcome) -> Run:
        run = self._session.record_worker_loss(run)
        if run.worker_loss_count < _MAX_WORKER_LOSSES:
            return run
        reason = (
            f"The worker or the program was killed in each of {run.worker_loss_count} attempts to "
            f"simulate this input, most recently with: {outcome.reason}"
        )
        return self._record_failure(
            run, replace(outcome, error_kind=ErrorKind.INPUT, reason=reason), max_retries=0
        )

    def _record_failure(self, run: Run, outcome: SimulationOutcome, max_retries: int) -> Run:
        if outcome.arrays is not None and run.error_count >= max_retries:
            result = RunResult.from_arrays(outcome.arrays)
            run = self._session.record_result(run, result, outcome.seconds)
        else:
            run = self._session.record_failure(run, outcome.reason, outcome.seconds, max_retries)
        if not run.is_pending:
            self._completions.append((run.run_id, replace(outcome, arrays=None)))
        return run

    def _list_consecutive_failures(self) -> list[tuple[Run, SimulationOutcome]]:
        """List the failed or set-aside runs since the latest success, latest first."""
        snapshot = self._session.run_log.take_snapshot()
        runs = {run.run_id: run for run in snapshot.runs}
        completions = ((runs[run_id], outcome) for run_id, outcome in reversed(self._completions))
        return list(takewhile(lambda item: snapshot.get_reason(item[0]) is not None, completions))
