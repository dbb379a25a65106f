"""The claims and attempts of one `Campaign.run` call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from botorch_opuq.campaign.crash_attribution import is_crash_cause, is_crash_suspect
from botorch_opuq.campaign.run import Run, RunOutcome
from botorch_opuq.campaign.run_log import RunLog
from botorch_opuq.campaign.run_owners import is_session_owner
from botorch_opuq.fields.results import parse_result
from botorch_opuq.search_space.space import SearchSpace


class RunSession:
    """Owns the pending runs that it simulates, so that no other process simulates them too.

    All methods are thread-safe. Those that record an outcome also work after `close`.

    Args:
        run_log: The campaign's runs.
        search_space: The goal's search space, or None for a pool without labels.

    Attributes:
        owner: The token that marks the runs of this session.
    """

    def __init__(self, run_log: RunLog, search_space: SearchSpace | None) -> None:
        self._search_space = search_space
        self.run_log = run_log
        # A run that `ask` hands out later is being simulated elsewhere, even if the asker exits.
        self._initially_pending_ids = {run.run_id for run in run_log.take_snapshot().pending_runs}
        self.owner = run_log.owners.register_session()

    def close(self) -> None:
        """Release all claims. Unfinished attempts do not count as crashes. It is idempotent."""
        try:
            with self.run_log.open_transaction() as runs:
                for run in list(runs.values()):
                    if self._owns_run(run) and run.is_started:
                        self.run_log.put_run(replace(run, is_started=False))
        finally:
            self.run_log.owners.unregister_session(self.owner)

    def claim_pending_runs(self, max_count: int) -> list[Run]:
        """Claim at most `max_count` pending runs that have no live owner and are not suspects."""
        with self.run_log.open_transaction() as runs:
            free_runs = self._release_orphaned_runs(list(runs.values()))
            claimable_runs = [run for run in free_runs if not is_crash_suspect(run)]
            return [self._claim_run(run) for run in claimable_runs[: max(0, max_count)]]

    def claim_suspect_run(self) -> Run | None:
        """Claim a run that may kill the process, and fail those that evidently do.

        Simulate it alone and after all other runs, so that a further crash is attributable.
        """
        with self.run_log.open_transaction() as runs:
            suspects = filter(is_crash_suspect, self._release_orphaned_runs(list(runs.values())))
            for run in sorted(suspects, key=lambda run: len(run.crashed_owners)):
                if not is_crash_cause(run, list(runs.values())):
                    return self._claim_run(run)
                reason = (
                    f"The process died during each of {len(run.crashed_owners)} attempts to "
                    "simulate this input."
                )
                self.run_log.put_outcome(run.run_id, run.x, RunOutcome(failure_reason=reason))
            return None

    def has_foreign_runs(self) -> bool:
        """Return whether to wait for pending runs that other processes own.

        These are the runs of other sessions and, until a dead owner would have been detected, the
        runs that `ask` handed out.
        """
        return any(
            is_session_owner(run.owner)
            or (self._is_adoptable(run) and self.run_log.owners.is_undecided(run.owner))
            for run in self.run_log.take_snapshot().pending_runs
            if run.owner is not None and run.owner != self.owner
        )

    def start_attempt(self, run: Run, *, may_kill_process: bool = True) -> bool:
        """Store that `run` begins. Return False if it was told or cancelled after its claim.

        Args:
            run: A run of this session.
            may_kill_process: Whether the simulation runs in this process. If not, the death of
                this process does not count against `run`.
        """
        with self.run_log.open_transaction() as runs:
            current_run = runs[run.run_id]
            if self._owns_run(current_run) and may_kill_process:
                self.run_log.put_run(replace(current_run, is_started=True))
            return self._owns_run(current_run)

    def record_result(self, run: Run, value: object, seconds: float) -> Run:
        """Store what the simulator returned, without any check against the other runs.

        Args:
            run: The simulated run.
            value: The return value. It fails the run if it has no finite number.
            seconds: The duration of the simulation.

        Returns:
            The completed run.
        """
        try:
            outcome = RunOutcome.from_result(parse_result(value), seconds)
        except (ValueError, TypeError) as error:
            outcome = RunOutcome(failure_reason=str(error), seconds=seconds)
        with self.run_log.open_transaction():
            return self.run_log.put_outcome(run.run_id, run.x, outcome)

    def record_failure(self, run: Run, reason: str, seconds: float, max_retries: int = 0) -> Run:
        """Store that an attempt failed because of its input.

        Args:
            run: The simulated run.
            reason: The error text.
            seconds: The duration of the attempt.
            max_retries: The number of failed attempts after which the run still stays pending.

        Returns:
            The updated run.
        """
        with self.run_log.open_transaction() as runs:
            run = runs[run.run_id]
            if not self._owns_run(run):
                return run
            run = self._end_attempt(replace(run, error_count=run.error_count + 1))
            if run.error_count <= max_retries:
                return run
            return self.run_log.put_outcome(run.run_id, run.x, RunOutcome(None, reason, seconds))

    def record_worker_loss(self, run: Run) -> Run:
        """Store that the worker of `run` died, and return the updated run, which stays pending."""
        with self.run_log.open_transaction() as runs:
            run = runs[run.run_id]
            return self._end_attempt(replace(run, worker_loss_count=run.worker_loss_count + 1))

    def abandon_attempt(self, run: Run) -> None:
        """End the attempt of `run` after an error of the infrastructure. The run stays pending."""
        with self.run_log.open_transaction() as runs:
            self._end_attempt(runs[run.run_id])

    def reopen_runs(self, runs: Iterable[Run]) -> None:
        """Make failed `runs` pending again, because the set-up and not their input was at fault."""
        self.run_log.reopen_failed_runs([run.run_id for run in runs], self.owner)

    def _owns_run(self, run: Run) -> bool:
        return run.is_pending and run.owner == self.owner

    def _claim_run(self, run: Run) -> Run:
        return self.run_log.put_run(replace(run, owner=self.owner))

    def _end_attempt(self, run: Run) -> Run:
        return self.run_log.put_run(replace(run, is_started=False)) if self._owns_run(run) else run

    def _is_adoptable(self, run: Run) -> bool:
        is_asked = run.owner is not None and not is_session_owner(run.owner)
        return not is_asked or run.run_id in self._initially_pending_ids

    def _violates_parameter_constraints(self, run: Run) -> bool:
        """Test a pending run, which may be older than the current constraints."""
        space = self._search_space
        if space is None or not space.parameter_constraints:
            return False
        return not bool(space.contains(run.x[None]))

    def _release_orphaned_runs(self, runs: list[Run]) -> list[Run]:
        """Remove inactive owners from `runs`, count their crashes, and list the unowned runs."""
        candidates = [run for run in runs if run.is_pending and self._is_adoptable(run)]
        owners = {run.owner for run in candidates if run.owner is not None}
        active_owners = set(filter(self.run_log.owners.is_active, owners))
        free_runs = []
        for run in sorted(candidates, key=lambda run: run.run_id):
            if run.owner in active_owners:
                continue
            if run.owner is not None:
                crashed_owners = run.crashed_owners + ((run.owner,) if run.is_started else ())
                run = replace(run, owner=None, is_started=False, crashed_owners=crashed_owners)
                self.run_log.put_run(run)
            if self._violates_parameter_constraints(run):
                self.run_log.put_run(replace(run, is_cancelled=True))
            else:
                free_runs.append(run)
        return free_runs
