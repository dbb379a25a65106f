"""The inputs of an experiment's trials, grouped by what the search may conclude from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import torch
from ax.core.experiment import Experiment
from ax.core.observation import ObservationFeatures
from ax.core.trial_status import TrialStatus
from ax.exceptions.core import SearchSpaceExhausted
from torch import Tensor

from botorch_opuq.ax.search_space import ExperimentSpace

_FAILED_STATUSES = (TrialStatus.FAILED, TrialStatus.ABANDONED, TrialStatus.EARLY_STOPPED)


class TrialInputs:
    """The inputs of the trials, in the user's units.

    Args:
        experiment: The experiment.
        space: Its search space, with `d` columns.

    Attributes:
        by_index: The input of shape `d` of each trial, except those with an unknown category.
    """

    def __init__(self, experiment: Experiment, space: ExperimentSpace) -> None:
        self.experiment = experiment
        self.space = space
        self.by_index: dict[int, Tensor] = {}
        for index, trial in experiment.trials.items():
            (arm,) = trial.arms
            metadata = trial.generator_runs[0].candidate_metadata_by_arm_signature or {}
            point = ObservationFeatures.from_arm(arm, metadata=metadata.get(arm.signature))
            # Ax attaches a trial outside the search space with a warning.
            with suppress(ValueError):
                self.by_index[index] = space.parse_points([point])[0]

    def stack_inputs(self, trial_indices: Iterable[int]) -> Tensor:
        """Return the `n x d` inputs of the trials `trial_indices`."""
        rows = [self.by_index[index][None] for index in trial_indices]
        return torch.cat([self.space.bounds[:0], *rows])

    def find_failed_inputs(self) -> Tensor:
        """Return the `k x d` inputs of the trials that failed, were abandoned or stopped early."""
        trials = self.experiment.trials
        return self.stack_inputs(i for i in self.by_index if trials[i].status in _FAILED_STATUSES)

    def get_failure_history(self) -> list[bool]:
        """Return whether each finished trial failed, in the order of the trial indices."""
        statuses = (self.experiment.trials[index].status for index in sorted(self.by_index))
        return [status in _FAILED_STATUSES for status in statuses if status.is_terminal]

    def find_pending_inputs(
        self, pending_observations: Mapping[str, Sequence[ObservationFeatures]] | None
    ) -> Tensor:
        """Return the `k x d` inputs of the unfinished trials and of the batch so far.

        Args:
            pending_observations: Ax's pending points by metric. Those with a trial index are
                ignored, since Ax includes finished trials that lack a metric.
        """
        trials = self.experiment.trials
        indices = [index for index in self.by_index if not trials[index].status.is_terminal]
        points = [
            point
            for metric_points in (pending_observations or {}).values()
            for point in metric_points
            if point.trial_index not in trials
        ]
        X = torch.cat([self.stack_inputs(indices), self.space.parse_points(points)])
        return X.unique(dim=0) if len(X) else X

    def sample_new_inputs(
        self, space: ExperimentSpace, count: int, seed: int, excluded_X: Tensor
    ) -> Tensor:
        """Continue a space-filling design with inputs that no trial has.

        Args:
            space: The search space, or a subspace of it.
            count: The number of inputs.
            seed: Determines the design.
            excluded_X: `k x d` further inputs that must not be repeated.

        Returns:
            `count x d` inputs.
        """
        excluded_X = torch.cat([self.stack_inputs(self.by_index), excluded_X])
        X = space.sample(count, seed, len(self.by_index), excluded_X)
        if len(X) < count:
            raise SearchSpaceExhausted(
                f"Expected {count} more valid inputs that no trial has, got {len(X)}. Request "
                "fewer trials, or enlarge the search space."
            )
        return X
