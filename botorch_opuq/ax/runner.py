"""An Ax runner whose trials return fields."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from ax.api.protocols.runner import IRunner, TrialStatus
from ax.core.base_trial import BaseTrial
from ax.utils.common.logger import get_logger

from botorch_opuq.ax.trial_results import (
    TrialResults,
    UnusableFieldError,
    has_finite_value,
    report_metrics,
)
from botorch_opuq.fields.results import parse_result


class FieldRunner(IRunner):
    """An `IRunner` for `FieldClient.run_trials`. A subclass also implements `fetch_field`."""

    @abstractmethod
    def fetch_field(self, trial_index: int, trial_metadata: Mapping[str, Any]) -> object:
        """Fetch the result of a trial that `poll_trial` reported as completed.

        Args:
            trial_index: The index of the trial.
            trial_metadata: The JSON data that `run_trial` returned.

        Returns:
            Any result that `FieldClient.complete_trial` takes as `field`. One without a finite
            number marks the trial as failed.
        """

    def poll_trial_status(self, trials: Iterable[BaseTrial]) -> dict[TrialStatus, set[int]]:
        """Poll `trials`, store the fields of the completed ones, and group indices by status."""
        trials_by_index = {trial.index: trial for trial in trials}
        statuses = super().poll_trial_status(trials_by_index.values())
        finished_trials = [
            trials_by_index[index] for index in sorted(statuses.pop(TrialStatus.COMPLETED, ()))
        ]
        # Every field is stored before the first one is judged, which may raise.
        stored_trials = []
        for trial in finished_trials:
            failure_reason = self._store_field(trial)
            if failure_reason is None:
                stored_trials.append(trial)
            else:
                _record_failure(trial, failure_reason)
            status = TrialStatus.COMPLETED if failure_reason is None else TrialStatus.FAILED
            statuses.setdefault(status, set()).add(trial.index)
        if stored_trials:
            _report_quantities(stored_trials)
        return statuses

    def _store_field(self, trial: BaseTrial) -> str | None:
        """Fetch and store the field of `trial`, and return the reason if the trial has failed."""
        field = self.fetch_field(trial.index, trial.run_metadata)
        try:
            result = parse_result(field)
        except ValueError as error:
            return str(error)
        TrialResults.from_experiment(trial.experiment).store_result(trial, result)
        return None if has_finite_value(result) else "Expected a finite value in field, got none."


def _report_quantities(trials: list[BaseTrial]) -> None:
    results = TrialResults.from_experiment(trials[0].experiment)
    indices = [trial.index for trial in trials]
    previous_assessments = results.assess_trials()
    try:
        metrics = results.assess_new_trials(indices)
    except UnusableFieldError as error:
        for trial in trials:
            _record_failure(trial, str(error))
            trial.mark_failed(unsafe=True)
        raise
    for trial in trials:
        report_metrics(trial, metrics[trial.index])
    results.update_metrics(previous_assessments, indices)


def _record_failure(trial: BaseTrial, reason: str) -> None:
    get_logger(__name__).warning("Trial %d failed: %s", trial.index, reason)
    # Ax's column for the reason holds only 100 characters.
    trial.update_run_metadata({"failure": reason})
