"""The best trials of an experiment, among those that are valid and have all required metrics."""

from __future__ import annotations

from typing import cast

from ax.adapter.adapter_utils import pareto_frontier
from ax.adapter.base import Adapter
from ax.core.experiment import Experiment
from ax.core.generator_run import extract_arm_predictions
from ax.core.observation import ObservationFeatures
from ax.core.optimization_config import MultiObjectiveOptimizationConfig
from ax.core.types import TModelPredictArm
from ax.core.utils import get_trial_indices_with_required_metrics
from ax.exceptions.core import UnsupportedError
from ax.service.utils.best_point import get_best_raw_objective_point_with_trial_index

from botorch_opuq.ax.adapter import FieldAdapter
from botorch_opuq.ax.strategy import FieldGenerators
from botorch_opuq.ax.trial_inputs import TrialInputs
from botorch_opuq.ax.trial_results import TrialResults


def find_best_trial(
    experiment: Experiment, adapter: Adapter | None
) -> tuple[int, TModelPredictArm]:
    """Find the best feasible trial of an experiment with one objective.

    Args:
        experiment: The experiment.
        adapter: A fitted `FieldAdapter` denoises and predicts the metrics. With anything else, the
            observed metrics are used.

    Returns:
        The index of the trial, and the means and covariances of its metrics.
    """
    indices = _find_eligible_trials(experiment, is_multi_objective=False)
    if isinstance(adapter, FieldAdapter):
        index = adapter.find_best_trial(indices)
        if index is not None:
            point = ObservationFeatures.from_arm(experiment.trials[index].arms[0])
            return index, extract_arm_predictions(adapter.predict([point]), 0)
    index, _, metrics = get_best_raw_objective_point_with_trial_index(experiment, None, indices)
    return index, metrics


def find_pareto_trials(
    experiment: Experiment, adapter: Adapter | None, use_model_predictions: bool
) -> dict[int, TModelPredictArm]:
    """Find the feasible, non-dominated trials of an experiment with several objectives.

    Args:
        experiment: The experiment.
        adapter: Its fitted adapter. Unless that is a `FieldAdapter`, one is fitted.
        use_model_predictions: Whether the predicted metrics are compared, or the observed ones.

    Returns:
        The means and covariances of the metrics of each trial, by its index.
    """
    indices = _find_eligible_trials(experiment, is_multi_objective=True)
    if not isinstance(adapter, FieldAdapter):
        adapter = cast(FieldAdapter, FieldGenerators.FIELD(experiment=experiment))
    config = cast(MultiObjectiveOptimizationConfig, experiment.optimization_config)
    training_data = adapter.get_training_data().filter_latest_observations()
    observations = training_data.filter_by_trial_index(indices).convert_to_list_of_observations()
    frontier = pareto_frontier(
        adapter,
        [observation.features for observation in observations],
        None if use_model_predictions else [observation.data for observation in observations],
        None if config.objective_thresholds else list(adapter.infer_objective_thresholds()),
        config,
        use_model_predictions=use_model_predictions,
    )
    return {
        int(cast(int, item.features.trial_index)): (
            item.data.means_dict,
            item.data.covariance_matrix,
        )
        for item in frontier
    }


def _find_eligible_trials(experiment: Experiment, *, is_multi_objective: bool) -> list[int]:
    config = experiment.optimization_config
    if config is None or config.is_moo_problem != is_multi_objective:
        raise UnsupportedError(
            f"Expected {'several objectives' if is_multi_objective else 'one objective'}, got "
            f"{config}. Call configure_optimization, and then get_best_parameterization for one "
            "objective or get_pareto_frontier for several."
        )
    space = TrialResults.from_experiment(experiment).config.build_space(experiment.search_space)
    measured_indices = get_trial_indices_with_required_metrics(
        experiment, experiment.lookup_data().df, require_data_for_all_metrics=False
    )
    indices = [
        index
        for index, x in TrialInputs(experiment, space).by_index.items()
        if index in measured_indices
        and experiment.trials[index].status.is_completed
        and space.contains(x[None])
    ]
    if not indices:
        raise UnsupportedError(
            "Expected a completed trial inside the search space with the metrics "
            f"{sorted(config.metric_names)}, got none among {len(experiment.trials)} trials. Run "
            "more trials; a quantity is not reported if the field lacks a value that it needs."
        )
    return indices
