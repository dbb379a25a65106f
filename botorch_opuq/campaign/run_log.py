"""The record of a campaign's runs, in memory and optionally on disk."""

from __future__ import annotations

import threading
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from botorch_opuq.campaign.domain_resolution import resolve_domain
from botorch_opuq.campaign.result_assessment import (
    Assessment,
    ResultAssessor,
    TargetShapes,
    get_result,
)
from botorch_opuq.campaign.run import Run, RunOrigin, RunOutcome
from botorch_opuq.campaign.run_matching import has_same_result
from botorch_opuq.campaign.run_owners import RunOwners
from botorch_opuq.campaign.run_snapshot import RunSnapshot
from botorch_opuq.campaign.run_store import WRITE_LOCK, RunStore
from botorch_opuq.fields.output_schema import DomainLike

_ASK_LOCK = "ask"


class RunLog:
    """Stores every outcome before it is judged. Any number of threads and processes may write.

    Args:
        input_template: `0 x *input_shape`, with the dtype and device of the inputs.
        domain: The domain of the results, or None for the stored one.
        assessor: Judges the results for the snapshots.
        store: Where the runs are persisted, or None to keep them in memory only.

    Attributes:
        owners: The tokens with which pending runs are claimed.
    """

    def __init__(
        self,
        input_template: Tensor,
        domain: DomainLike,
        assessor: ResultAssessor,
        store: RunStore | None,
    ) -> None:
        self.owners = RunOwners(None if store is None else store.locks)
        self._input_template = input_template
        self._domain = domain
        self._assessor = assessor
        self._store = store
        self._stored_target_shapes: TargetShapes = {}
        self._are_settings_saved = False
        self._saved_runs: dict[int, Run] = {}
        self._unsaved_runs: dict[int, Run] = {}
        self._runs = ChainMap(self._unsaved_runs, self._saved_runs)
        self._snapshot: RunSnapshot | None = None
        self._mutex = threading.RLock()
        self._ask_mutex = threading.RLock()
        self._load_changed_runs()
        self._load_settings()

    def take_snapshot(self) -> RunSnapshot:
        """Return an immutable view of the runs so far, including those of other processes."""
        with self._mutex:
            self._load_changed_runs()
            if self._snapshot is None:
                runs = tuple(self._list_runs())
                self._snapshot = RunSnapshot(
                    runs, self._input_template, self._domain, self._assess_runs
                )
            return self._snapshot

    @contextmanager
    def serialize_asks(self) -> Iterator[None]:
        """Exclude other selections of inputs, so that each sees the earlier ones' runs."""
        store = self._store
        with self._ask_mutex, nullcontext() if store is None else store.locks.hold_lock(_ASK_LOCK):
            yield

    @contextmanager
    def open_transaction(self) -> Iterator[Mapping[int, Run]]:
        """Hold the write lock, and save what `put_run` and `put_outcome` receive. Keep it short.

        If the directory cannot be locked, read or written, the body still runs before the error is
        raised. Its outcomes then stay in memory until a later transaction saves them.

        Yields:
            A live mapping from run id to the current state of the run.
        """
        with self._mutex, ExitStack() as stack:
            stack.callback(self._discard_unsaved_changes)
            try:
                if self._store is not None:
                    stack.enter_context(self._store.locks.hold_lock(WRITE_LOCK))
                    self._load_changed_runs()
                    self._save_settings(self._store)
            except BaseException:
                yield self._runs
                raise
            yield self._runs
            self._save_runs()

    def put_run(self, run: Run) -> Run:
        """Add or replace `run` within a transaction, and return it."""
        self._unsaved_runs[run.run_id] = run
        self._snapshot = None
        return run

    def put_outcome(self, run_id: int | None, x: Tensor, outcome: RunOutcome) -> Run:
        """Complete a run within a transaction. No result is dropped, and none is stored twice.

        A result supersedes a failure or a cancellation. A second, different result for the same
        run becomes a new run. A failure changes only a pending run.

        Args:
            run_id: The run, or None for an input that was not asked for.
            x: The `*input_shape` input that was simulated.
            outcome: Its outcome.

        Returns:
            The run that has the outcome, or else the run that it left unchanged.
        """
        run = None if run_id is None else self._runs[run_id]
        if run is not None and not run.is_pending:
            if outcome.failure_reason is not None:
                return run
            for other in self._list_runs() if run.has_result else ():
                is_same_run = other is run or (
                    other.origin is RunOrigin.EXTERNAL and torch.equal(other.x, x)
                )
                if is_same_run and has_same_result(other, outcome):
                    return other
        if run is None or run.has_result:
            run = Run(self._get_next_run_id(), x, RunOrigin.EXTERNAL)
        if run.asked_x is None and not torch.equal(run.x.nan_to_num(), x.nan_to_num()):
            run = replace(run, asked_x=run.x)
        indices = (other.completion_index for other in self._iterate_run_states())
        completed_run = replace(
            run,
            x=x.clone(),
            completion_index=max((index for index in indices if index is not None), default=-1) + 1,
            result=outcome.result and outcome.result.to(self._input_template.device),
            failure_reason=outcome.failure_reason,
            seconds=outcome.seconds,
            is_cancelled=False,
            is_started=False,
        )
        return self.put_run(completed_run)

    def add_pending_runs(
        self, X: Tensor, origin: RunOrigin, round_index: int | None, owner: str | None
    ) -> list[Run]:
        """Store inputs as pending.

        Args:
            X: `n x *input_shape` inputs.
            origin: The source of the inputs.
            round_index: The round that selected them, if `origin` is `ACQUISITION`.
            owner: The token of the session that claims them, or None if `ask` hands them out.

        Returns:
            The `n` new runs.
        """
        with self.open_transaction():
            owner = owner or self.owners.register_asker()
            return [
                self.put_run(Run(run_id, x.clone(), origin, round_index, owner=owner))
                for run_id, x in enumerate(X, self._get_next_run_id())
            ]

    def reopen_failed_runs(self, run_ids: Iterable[int], owner: str | None = None) -> list[int]:
        """Make the failed ones among `run_ids` pending runs of `owner`, and return their ids."""
        with self.open_transaction() as runs:
            failed_runs = [run for run in self.get_runs(run_ids) if run.is_failed]
            for run in failed_runs:
                x = run.x if run.asked_x is None else run.asked_x
                self.put_run(Run(run.run_id, x, run.origin, run.round_index, owner=owner))
            return [run.run_id for run in failed_runs if runs[run.run_id].is_pending]

    def cancel_runs(self, run_ids: Iterable[int]) -> list[int]:
        """Cancel the pending ones among `run_ids`, and return their ids."""
        with self.open_transaction():
            return [
                self.put_run(replace(run, is_cancelled=True, is_started=False)).run_id
                for run in self.get_runs(run_ids)
                if run.is_pending
            ]

    def get_runs(self, run_ids: Iterable[int]) -> list[Run]:
        """Look up `run_ids` within a transaction, and raise a `ValueError` for an unknown one."""
        try:
            return [self._runs[run_id] for run_id in run_ids]
        except KeyError as error:
            raise ValueError(
                f"Expected `run_ids` of this campaign's {len(self._runs)} runs, got {error}. Take "
                "them from `pending_ids` or `to_dataframe()`."
            ) from None

    def adopt_domain(self, domain: DomainLike) -> None:
        """Use `domain` from now on, and store it with the next transaction."""
        with self._mutex:
            self._domain = domain
            self._are_settings_saved = False
            self._snapshot = None

    def _list_runs(self) -> list[Run]:
        runs = self._saved_runs | self._unsaved_runs
        return [runs[run_id] for run_id in sorted(runs)]

    def _iterate_run_states(self) -> Iterator[Run]:
        """Yield the saved and the unsaved state of each run."""
        yield from self._saved_runs.values()
        yield from self._unsaved_runs.values()

    def _get_next_run_id(self) -> int:
        return max(self._runs, default=-1) + 1

    def _assess_runs(self, runs: Sequence[Run]) -> Assessment | None:
        with self._mutex:
            return self._assessor.assess_runs(tuple(runs), self._domain, self._stored_target_shapes)

    def _load_changed_runs(self) -> None:
        if self._store is None:
            return
        changed_runs = self._store.read_changed_runs(self._input_template)
        if changed_runs:
            self._saved_runs.update((run.run_id, run) for run in changed_runs)
            self._snapshot = None
        # Another process may have changed a run, or used its id, while its outcome was unsaved.
        conflicts = [
            (run, self._unsaved_runs.pop(run.run_id))
            for run in changed_runs
            if run.run_id in self._unsaved_runs
        ]
        for saved_run, run in conflicts:
            is_new = run.origin is RunOrigin.EXTERNAL and not torch.equal(run.x, saved_run.x)
            outcome = RunOutcome(run.result, run.failure_reason, run.seconds)
            self.put_outcome(None if is_new else run.run_id, run.x, outcome)
        for run, revision in changed_runs.items():
            self._store.mark_as_loaded(run, revision)

    def _load_settings(self) -> None:
        if self._store is not None:
            results = [get_result(run) for run in self._list_runs() if run.has_result]
            stored_domain = self._store.read_domain()
            path = self._store.domain_path
            self._domain = resolve_domain(self._domain, stored_domain, results, path)
            self._stored_target_shapes = self._store.read_target_shapes()
            self._snapshot = None

    def _save_settings(self, store: RunStore) -> None:
        """Save the domain and the header on the first write, so that reading changes no file."""
        if not self._are_settings_saved:
            self._load_settings()
            store.write_settings(
                self._domain, self._assessor.target_shapes or self._stored_target_shapes
            )
            self._are_settings_saved = True

    def _save_runs(self) -> None:
        for run in list(self._unsaved_runs.values()):
            revision = b"" if self._store is None else self._store.write_run(run)
            self._saved_runs[run.run_id] = run
            del self._unsaved_runs[run.run_id]
            if self._store is not None:
                self._store.mark_as_loaded(run, revision)
        owners = {run.owner for run in self._saved_runs.values() if run.is_pending}
        self.owners.unregister_idle_asker(owners)

    def _discard_unsaved_changes(self) -> None:
        """Roll back the changes that a transaction could not save, except for outcomes."""
        for run in list(self._unsaved_runs.values()):
            if not run.is_completed:
                del self._unsaved_runs[run.run_id]
                self._snapshot = None
