"""The fields of an experiment's trials: stored as they came, and judged against one another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import pandas as pd
from ax.core.base_trial import BaseTrial
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.trial import Trial
from ax.exceptions.core import UnsupportedError
from ax.utils.common.logger import get_logger

from botorch_opuq.ax.experiment_config import FieldExperimentConfig
from botorch_opuq.ax.storage import PAYLOAD_KEY, read_config_property
from botorch_opuq.fields.output_schema import OutputSchema
from botorch_opuq.fields.results import RunResult
from botorch_opuq.models.payloads import Payload, pack_result, unpack_result

# The attribute of an `Experiment` that holds its `TrialResults`, and thus the user's code.
_RESULTS_ATTRIBUTE = "botorch_opuq"

_logger = get_logger(__name__)


class Assessment(NamedTuple):
    """A trial's field, judged against the schema.

    Attributes:
        result: The aligned field, or None if it is set aside.
        metrics: The finite values of the quantities, from the trial's own points.
        mismatch: The reason why the field is set aside, or None.
        may_be_truncated: Whether that reason may be an early end of the simulation.
    """

    result: RunResult | None
    metrics: dict[str, float]
    mismatch: str | None = None
    may_be_truncated: bool = False


class UnusableFieldError(UnsupportedError, ValueError):
    """No field fits the domain or the targets, which suggests a mistake in the set-up.

    Ax's orchestrator retries, and thereby hides, an error that is no `UnsupportedError`.
    """


class TrialResults:
    """Reads and writes the trials' fields, and keeps Ax's metrics consistent with them.

    Args:
        experiment: The experiment, to which this object attaches itself.
        config: Its configuration.
    """

    def __init__(self, experiment: Experiment, config: FieldExperimentConfig) -> None:
        self.experiment = experiment
        self.config = config
        self._results: dict[int, tuple[Payload, RunResult]] = {}
        self._assessments: dict[int, Assessment] = {}
        self._schema_description: object = None
        setattr(experiment, _RESULTS_ATTRIBUTE, self)

    @classmethod
    def from_experiment(cls, experiment: Experiment) -> TrialResults:
        """Return the results of `experiment`, restoring its stored configuration if necessary."""
        results = getattr(experiment, _RESULTS_ATTRIBUTE, None)
        if results is not None:
            return results
        payload = read_config_property(experiment)
        if payload is None:
            raise ValueError(
                "Expected an experiment with its configuration, got one whose configuration is "
                "stored separately. Load it with a loader of FieldClient."
            )
        return cls(experiment, FieldExperimentConfig.from_payload(payload, experiment.search_space))

    def __eq__(self, other: object) -> bool:
        """Compare by type only. Ax compares all attributes of experiments, also their payloads."""
        return isinstance(other, TrialResults)

    def get_result(self, trial_index: int) -> RunResult | None:
        """Return the field of the trial `trial_index` as it was stored, or None if it has none."""
        payload = self.experiment.trials[trial_index].run_metadata.get(PAYLOAD_KEY)
        if payload is None:
            return None
        cached_payload, result = self._results.get(trial_index, (None, None))
        if result is None or cached_payload != payload:
            result = unpack_result(payload, f"the field of trial {trial_index}")
            self._results[trial_index] = (dict(payload), result)
            self._assessments.pop(trial_index, None)
        return result

    def store_result(self, trial: BaseTrial, result: RunResult) -> None:
        """Put `result` into the run metadata of `trial`, without any check."""
        trial.update_run_metadata({PAYLOAD_KEY: pack_result(result)})

    def assess_trials(self, running_indices: Iterable[int] = ()) -> dict[int, Assessment]:
        """Judge the fields of the completed trials against the schema on which they agree.

        Args:
            running_indices: Further trials, which are about to be completed.

        Returns:
            The assessments by trial index, in increasing order.
        """
        indices = {trial.index for trial in self.experiment.completed_trials}
        results = {
            index: result
            for index in sorted(indices.union(running_indices))
            if (result := self.get_result(index)) is not None
        }
        table = pd.DataFrame([self.experiment.trials[i].arms[0].parameters for i in results])
        schema = OutputSchema.infer(
            list(results.values()),
            self.config.model_config.domain,
            self.config.quantities.values(),
            pd.get_dummies(table).fillna(0).to_numpy(float) if results else None,
        )
        if schema is None:
            return {}
        if schema.to_description() != self._schema_description:
            self._schema_description = schema.to_description()
            self._assessments = {}
        for index, result in results.items():
            if index not in self._assessments:
                self._assessments[index] = self._assess_result(index, result, schema)
        return {index: self._assessments[index] for index in results}

    def assess_new_trials(self, trial_indices: Sequence[int]) -> dict[int, dict[str, float]]:
        """Judge the stored fields of the running trials `trial_indices`.

        Returns:
            The metrics of each, by its index.

        Raises:
            UnusableFieldError: If no field fits the schema, and early ends do not explain that.
        """
        assessments = self.assess_trials(trial_indices)
        is_unusable = all(item.result is None for item in assessments.values())
        for index in trial_indices:
            mismatch = assessments[index].mismatch
            # A solver may end early, but hardly twice with the same length.
            is_repeated = [item.mismatch for item in assessments.values()].count(mismatch) > 1
            if is_unusable and (is_repeated or not assessments[index].may_be_truncated):
                raise UnusableFieldError(
                    f"The field of trial {index} is stored, but does not fit the domain or the "
                    f"quantities. {mismatch}"
                )
            if mismatch is not None:
                _logger.warning("Trial %d is set aside. %s", index, mismatch)
        return {index: assessments[index].metrics for index in trial_indices}

    def update_metrics(
        self, previous_assessments: Mapping[int, Assessment], new_indices: Sequence[int]
    ) -> bool:
        """Correct the metrics of the trials that a change of the schema has affected.

        Args:
            previous_assessments: The result of `assess_trials` without the new trials.
            new_indices: The indices of the new trials.

        Returns:
            Whether any metric has changed.
        """
        assessments = self.assess_trials(new_indices)
        changed_indices = [
            index
            for index, previous in previous_assessments.items()
            if previous.metrics != assessments[index].metrics
        ]
        for index in changed_indices:
            self._replace_metrics(index, previous_assessments[index], assessments[index])
            if assessments[index].mismatch is not None:
                _logger.warning("Trial %d is set aside. %s", index, assessments[index].mismatch)
        return bool(changed_indices)

    def _assess_result(self, index: int, result: RunResult, schema: OutputSchema) -> Assessment:
        if mismatch := schema.explain_mismatch(result):
            return Assessment(None, {}, mismatch, schema.may_be_truncated(result))
        aligned_result = schema.align(result)
        if schema.is_empty(aligned_result):
            return Assessment(None, {}, "Expected a finite value in its outputs, got none.")
        (arm,) = self.experiment.trials[index].arms
        values = {
            name: quantity.evaluate_result(result, arm.parameters, schema)
            for name, quantity in self.config.quantities.items()
        }
        metrics = {name: value for name, value in values.items() if math.isfinite(value)}
        return Assessment(aligned_result, metrics)

    def _replace_metrics(self, index: int, previous: Assessment, current: Assessment) -> None:
        """Replace the final rows of a trial's quantities, and keep those of earlier steps."""
        table = self.experiment.data.full_df.reset_index(drop=True)
        rows = table[(table["trial_index"] == index) & table["metric_name"].isin(previous.metrics)]
        if "step" in rows:
            rows = rows.sort_values("step")
        self.experiment.data = Data(df=table.drop(rows.groupby("metric_name").tail(1).index))
        report_metrics(self.experiment.trials[index], current.metrics)


def report_metrics(trial: BaseTrial, metrics: Mapping[str, float]) -> None:
    """Attach the final values `metrics`, if there are any, to `trial`."""
    if metrics:
        # NaN is Ax's progression value for a result that is not part of a time series.
        cast(Trial, trial).update_trial_data([(math.nan, metrics)])


def has_finite_value(result: RunResult) -> bool:
    """Return whether any output of `result` has a finite value."""
    return not OutputSchema(()).is_empty(result)
