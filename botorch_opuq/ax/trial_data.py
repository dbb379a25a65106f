"""The training data that the adapter passes to the generator."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import compress

from botorch.utils.datasets import SupervisedDataset
from torch import Tensor

from botorch_opuq.ax.experiment_config import FieldExperimentConfig
from botorch_opuq.ax.search_space import InputTransform
from botorch_opuq.fields.results import RunResult
from botorch_opuq.models.operator_model import OperatorModel


@dataclass(frozen=True, eq=False)
class TrialData:
    """The `n` trials whose fields fit the schema, complete or partial, with `k` metrics.

    Attributes:
        experiment_config: The quantities and the model configuration.
        input_transform: Holds the search space, and maps `X` to Ax's transformed inputs.
        metric_names: The `k` names of the columns of `Y`.
        trial_indices: The `n` indices of the trials.
        X: `n x d` inputs in the user's units.
        Y: `n x k` observed metrics in the user's units, NaN where unknown.
        Yvar: Their `n x k` noise variances, NaN where unknown.
        results: The `n` fields.
        metric_means: The `k` values that Ax subtracts from the metrics.
        metric_stds: The `k` values by which Ax then divides them.
        warm_start: A model fitted to the first trials, from which training may continue.
    """

    experiment_config: FieldExperimentConfig
    input_transform: InputTransform
    metric_names: list[str]
    trial_indices: list[int]
    X: Tensor
    Y: Tensor
    Yvar: Tensor
    results: list[RunResult]
    metric_means: Tensor
    metric_stds: Tensor
    warm_start: OperatorModel | None = None

    def select_trials(self, mask: Tensor) -> TrialData:
        """Return the trials at which the `n` booleans of `mask` are true."""
        return replace(
            self,
            trial_indices=list(compress(self.trial_indices, mask.tolist())),
            X=self.X[mask],
            Y=self.Y[mask],
            Yvar=self.Yvar[mask],
            results=list(compress(self.results, mask.tolist())),
        )


class TrialDataset(SupervisedDataset):
    """One BoTorch dataset for all metrics, so that Ax builds a single model.

    Args:
        trial_data: The trials that train the model.
        is_baseline: `n` booleans, true for the trials that Ax may treat as observed points.
    """

    def __init__(self, trial_data: TrialData, is_baseline: Tensor) -> None:
        super().__init__(
            trial_data.input_transform.transform(trial_data.X[is_baseline]),
            (trial_data.Y[is_baseline] - trial_data.metric_means) / trial_data.metric_stds,
            feature_names=list(trial_data.input_transform.ax_names),
            outcome_names=trial_data.metric_names,
        )
        self.trial_data = trial_data

    def __eq__(self, other: object) -> bool:
        """Compare by identity, since datasets with equal `X` and `Y` may differ in their fields."""
        return self is other
