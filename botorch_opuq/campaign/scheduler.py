"""The automatic loop over ask and tell: the order of runs, worker utilisation and progress."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field

from torch import Tensor
from tqdm.auto import tqdm

from botorch_opuq.campaign.dispatcher import SimulationDispatcher
from botorch_opuq.campaign.failure_policy import FailurePolicy
from botorch_opuq.campaign.run import Run
from botorch_opuq.campaign.run_session import RunSession
from botorch_opuq.training.cuda_graphs import allow_cuda_graphs

# Empirical. A prefetched input is selected with one result fewer, so the scheduler prefetches only
# if an ask would leave a worker idle for more than this fraction of a simulation.
_PREFETCH_TIME_FRACTION = 0.02
_FOREIGN_RUN_POLL_SECONDS = 0.2


@dataclass(kw_only=True)
class SimulationScheduler:
    """Asks for inputs and dispatches them until a budget is spent.

    Attributes:
        session: Claims the runs.
        dispatcher: Executes the simulations.
        failure_policy: Records their errors, and decides when these stop the loop.
        budget: The total number of runs, including those already in the log.
        q: The batch size and, on an executor, the number of runs in flight.
        ask_runs: Maps a batch size and `budget` to new pending runs. It returns none if the budget
            or the search space is exhausted.
        to_simulator_input: Converts a run's input to the simulator's argument.
        check_results: Raises if the results reveal a mistake in the set-up.
        get_best_value: Returns the best feasible objective value for display, if there is one.
    """

    session: RunSession
    dispatcher: SimulationDispatcher
    failure_policy: FailurePolicy
    budget: int
    q: int | None
    ask_runs: Callable[[int | None, int], list[Run]]
    to_simulator_input: Callable[[Tensor], object]
    check_results: Callable[[], None]
    get_best_value: Callable[[], float | None]
    _queued_runs: deque[Run] = field(default_factory=deque, init=False)
    _isolated_run_ids: set[int] = field(default_factory=set, init=False)
    _ask_seconds: float = field(default=0.0, init=False)
    _is_space_exhausted: bool = field(default=False, init=False)

    def run_simulations(self, *, show_progress: bool) -> None:
        """Simulate the pending runs and then new ones, until `budget` runs have completed."""
        is_interrupted = True
        with (
            self.dispatcher.signals,
            allow_cuda_graphs(self.dispatcher.is_serial),
            tqdm(total=self.budget, unit="run", disable=not show_progress) as progress_bar,
        ):
            try:
                self._run_loop(progress_bar)
                self.failure_policy.raise_if_failed()
                is_interrupted = False
            except Exception as error:
                if not self.dispatcher.signals.signal_count:
                    self.dispatcher.wait_for_discardable_runs(error)
                    self._collect_outcomes(block=False)
                    is_interrupted = False
                raise
            finally:
                self.dispatcher.shut_down(is_interrupted=is_interrupted)

    def _run_loop(self, progress_bar: tqdm) -> None:
        while True:
            self.dispatcher.signals.raise_if_interrupted()
            self.check_results()
            self._update_progress(progress_bar)
            should_stop = self.failure_policy.should_stop()
            has_submitted = not should_stop and self._submit_next_run()
            if self.dispatcher.active_attempts:
                self._collect_outcomes(block=not has_submitted)
            elif not has_submitted:
                if should_stop or not self._should_wait_for_foreign_runs():
                    return
                time.sleep(_FOREIGN_RUN_POLL_SECONDS)

    def _submit_next_run(self) -> bool:
        """Submit a run if one can start now, and return whether one could."""
        active_ids = set(self.dispatcher.active_attempts)
        free_slot_count = self._count_slots() - len(active_ids)
        if free_slot_count <= 0 or not self._isolated_run_ids.isdisjoint(active_ids):
            return False
        if not self._queued_runs:
            self._queued_runs.extend(self._acquire_runs(free_slot_count))
        if not self._queued_runs:
            return False
        run = self._queued_runs[0]
        if run.worker_loss_count:  # It runs alone, so that a further loss is attributable.
            if active_ids:
                return False
            self._isolated_run_ids.add(run.run_id)
            self.dispatcher.check_executor()
        try:
            self.dispatcher.submit_run(self._queued_runs.popleft(), self.to_simulator_input(run.x))
        except BrokenExecutor as error:  # The losses of the runs in flight must still be counted.
            self.failure_policy.set_fatal_error(error)
        return True

    def _acquire_runs(self, free_slot_count: int) -> list[Run]:
        """Claim pending runs, or else ask for new ones, or else claim one that may crash."""
        snapshot = self.session.run_log.take_snapshot()
        active_ids = self.dispatcher.active_attempts
        running_count = sum(run.run_id in active_ids for run in snapshot.pending_runs)
        remaining_count = self.budget - len(snapshot.completed_runs) - running_count
        if remaining_count <= 0:
            return []
        if runs := self.session.claim_pending_runs(min(free_slot_count, remaining_count)):
            return runs
        if self._has_unused_budget() and not self._is_space_exhausted:
            start_time = time.monotonic()
            batch_size = self.q if self.dispatcher.is_serial else free_slot_count
            runs = self.ask_runs(batch_size, self.budget)
            self._ask_seconds = time.monotonic() - start_time
            if runs:
                return runs
            self._is_space_exhausted = self._has_unused_budget()
        if not active_ids and (run := self.session.claim_suspect_run()) is not None:
            self._isolated_run_ids.add(run.run_id)
            return [run]
        return []

    def _has_unused_budget(self) -> bool:
        return len(self.session.run_log.take_snapshot().budget_runs) < self.budget

    def _collect_outcomes(self, *, block: bool) -> None:
        """Handle the attempts that have ended, and queue those that need another attempt."""
        signals = self.dispatcher.signals
        while (attempt := self.dispatcher.pop_ended_attempt(block=block)) is not None:
            block = False
            outcome = attempt.outcome
            assert outcome is not None
            if attempt.recording_error is not None:
                raise attempt.recording_error
            if isinstance(outcome.error, KeyboardInterrupt | SystemExit):
                raise outcome.error
            is_signalled = signals.signal_count > attempt.signal_count
            with signals.defer_signals():
                run = self.failure_policy.handle_outcome(
                    attempt.run, outcome, is_signalled=is_signalled
                )
            if outcome.error_kind is not None and run.is_pending:
                self._queued_runs.append(run)

    def _count_slots(self) -> int:
        """Count the runs that may be in flight, given the duration of the last ask."""
        if self.q is not None:
            return self.q
        worker_count = self.dispatcher.get_worker_count()
        max_idle_seconds = _PREFETCH_TIME_FRACTION * self.dispatcher.last_duration_seconds
        return worker_count + (worker_count > 1 and self._ask_seconds > max_idle_seconds > 0)

    def _should_wait_for_foreign_runs(self) -> bool:
        completed_runs = self.session.run_log.take_snapshot().completed_runs
        return len(completed_runs) < self.budget and self.session.has_foreign_runs()

    def _update_progress(self, progress_bar: tqdm) -> None:
        if progress_bar.disable:
            return
        completed_count = len(self.session.run_log.take_snapshot().completed_runs)
        if completed_count == progress_bar.n:
            return
        if (best_value := self.get_best_value()) is not None:
            progress_bar.set_postfix(best=f"{best_value:.6g}", refresh=False)
        progress_bar.update(completed_count - progress_bar.n)
