"""An Ax client whose trials return fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
from ax.adapter.base import Adapter
from ax.analysis.analysis import Analysis
from ax.api.configs import (
    StorageConfig,
)
from ax.api.protocols.runner import IRunner, TrialStatus
from ax.api.types import TOutcome, TParameterization
from ax.api.utils.instantiation.from_string import optimization_config_from_string
from ax.core.analysis_card import AnalysisCardBase
from ax.core.experiment import Experiment
from ax.core.metric import Metric
from ax.core.observation import ObservationFeatures
from ax.exceptions.core import DataRequiredError, UnsupportedError
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.orchestration.orchestrator_options import OrchestratorOptions
from torch import Tensor, nn

from botorch_opuq.ax.adapter import FieldAdapter
from botorch_opuq.ax.best_trials import find_best_trial, find_pareto_trials
from botorch_opuq.ax.experiment_config import FieldExperimentConfig, parse_quantities
from botorch_opuq.ax.internals import FieldOrchestrator
from botorch_opuq.ax.model import build_field_model
from botorch_opuq.ax.parameters import ParameterConfig, build_ax_space
from botorch_opuq.ax.persistent_client import PersistentClient
from botorch_opuq.ax.runner import FieldRunner
from botorch_opuq.ax.search_space import ExperimentSpace
from botorch_opuq.ax.strategy import build_field_strategy, install_initial_design
from botorch_opuq.ax.trial_inputs import TrialInputs
from botorch_opuq.ax.trial_results import has_finite_value
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.observation import Field
from botorch_opuq.fields.output_schema import DomainLike
from botorch_opuq.fields.quantities import QuantityLike
from botorch_opuq.fields.results import parse_result
from botorch_opuq.inference.prediction import Prediction
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.networks.base import Architecture
from botorch_opuq.networks.pod_deeponet import PODDeepONet
from botorch_opuq.search_space.constraints import ParameterConstraint
from botorch_opuq.search_space.labels import read_columns
from botorch_opuq.search_space.parameters import Parameter
from botorch_opuq.surrogates.uncertainty import Uncertainty
from botorch_opuq.training.adam import Adam


class FieldClient(PersistentClient):
    """An `ax.api.client.Client` that models the field from which the `quantities` are computed.

    Args:
        quantities: Maps names to quantities of the field. Objectives and constraints refer to them
            like metrics. A scalar metric must first be declared with `configure_tracking_metrics`
            or `configure_metrics`.
        network: `PODDeepONet()` by default; or `FNO()`, with an `input_map`.
        input_map, offset: As for `OperatorModel`. They receive `n x d` inputs in the user's units,
            with a column per entry of a dict of parameters, or per range and choice among Ax's
            configs. A non-numeric choice is passed as its index among the parameter's values.
        domain, input_domain, uncertainty, training: As for `OperatorModel`.
        storage_config, random_seed: As for `Client`.
    """

    def __init__(
        self,
        quantities: Mapping[str, QuantityLike] | None = None,
        *,
        domain: DomainLike = None,
        network: Architecture | nn.Module | None = None,
        input_domain: Domain | None = None,
        input_map: Callable[[Tensor], Tensor] | None = None,
        offset: Callable[[Tensor], Tensor] | None = None,
        uncertainty: Uncertainty | None = None,
        training: Adam | None = None,
        storage_config: StorageConfig | None = None,
        random_seed: int | None = None,
    ) -> None:
        super().__init__(storage_config=storage_config, random_seed=random_seed)
        model_config = ModelConfig(
            network=PODDeepONet() if network is None else network,
            domain=domain,
            input_domain=input_domain,
            input_map=input_map,
            offset=offset,
            uncertainty=uncertainty,
            training=training,
        )
        # Ax's loaders construct the client without quantities.
        self._new_experiment_config = (
            None
            if quantities is None
            else FieldExperimentConfig(parse_quantities(quantities), model_config)
        )

    def configure_experiment(
        self,
        parameters: Mapping[str, Parameter] | Sequence[ParameterConfig],
        parameter_constraints: Sequence[str | ParameterConstraint] | None = None,
        name: str | None = None,
        description: str | None = None,
        experiment_type: str | None = None,
        owner: str | None = None,
    ) -> None:
        """Define the search space. The quantities become tracking metrics.

        Args:
            parameters: A dict of `Real`, `Integer` and `Categorical` by name, or Ax's configs.
            parameter_constraints: Ax's linear inequalities as strings, and functions of the dict of
                parameters that are at most 0 at a valid input.
            name, description, experiment_type, owner: As for `Client.configure_experiment`.
        """
        if self.has_experiment:
            raise UnsupportedError(
                "Expected a client without an experiment, got a configured one. Create a new "
                "FieldClient for another experiment."
            )
        config = self._new_experiment_config
        if config is None:
            raise ValueError(
                "Expected quantities for a new experiment, got None. Pass them to FieldClient."
            )
        ax_space, callables = build_ax_space(parameters, parameter_constraints)
        config = replace(
            config,
            parameter_constraints=callables,
            has_fixed_columns=isinstance(parameters, Mapping),
        )
        experiment = Experiment(
            ax_space,
            name=name,
            description=description,
            experiment_type=experiment_type,
            properties={"owners": [owner]},
        )
        self.open_experiment(experiment, config, None)
        self.configure_tracking_metrics(list(config.quantities))

    def configure_optimization(
        self,
        objective: str,
        outcome_constraints: Sequence[str] | None = None,
        pruning_target_parameterization: TParameterization | None = None,
    ) -> None:
        """As `Client.configure_optimization`, but every metric must already be declared."""
        metric_names = optimization_config_from_string(objective, outcome_constraints).metric_names
        unknown_names = sorted(set(metric_names) - self.experiment.metrics.keys())
        if unknown_names:
            raise ValueError(
                f"Expected objective and outcome_constraints to name metrics among "
                f"{sorted(self.experiment.metrics)}, got {unknown_names}. Correct the names or, "
                f"for scalar metrics, first call configure_tracking_metrics({unknown_names})."
            )
        super().configure_optimization(
            objective, outcome_constraints, pruning_target_parameterization
        )

    def configure_generation_strategy(
        self,
        method: Literal["quality", "fast", "random_search"] = "fast",
        initialization_budget: int | None = None,
        initialization_random_seed: int | None = None,
        initialize_with_center: bool = True,
        use_existing_trials_for_initialization: bool = True,
        min_observed_initialization_trials: int | None = None,
        allow_exceeding_initialization_budget: bool = False,
        torch_device: str | None = None,
        simplify_parameter_changes: bool = False,
    ) -> None:
        """As `Client.configure_generation_strategy`, without the options of Ax's GPs."""
        if method == "quality" or simplify_parameter_changes:
            raise ValueError(
                "Expected method='fast' or 'random_search' and simplify_parameter_changes=False, "
                f"got {method=} and {simplify_parameter_changes=}. Omit these options, which "
                "apply only to Ax's GPs."
            )
        super().configure_generation_strategy(
            method=method,
            initialization_budget=initialization_budget,
            initialization_random_seed=initialization_random_seed,
            initialize_with_center=initialize_with_center,
            use_existing_trials_for_initialization=use_existing_trials_for_initialization,
            min_observed_initialization_trials=min_observed_initialization_trials,
            allow_exceeding_initialization_budget=allow_exceeding_initialization_budget,
            torch_device=torch_device,
        )

    def adapt_strategy(self, strategy: GenerationStrategy) -> GenerationStrategy:
        return build_field_strategy(strategy, self._build_space())

    def set_generation_strategy(self, generation_strategy: GenerationStrategy) -> None:
        """As `Client.set_generation_strategy`. Sobol nodes then respect all constraints."""
        install_initial_design(generation_strategy, self._build_space())
        super().set_generation_strategy(generation_strategy)

    def configure_runner(self, runner: IRunner) -> None:
        """As `Client.configure_runner`, but `runner` must be a `FieldRunner`."""
        if not isinstance(runner, FieldRunner):
            raise TypeError(
                f"Expected a FieldRunner as runner, got a {type(runner).__name__}. Subclass "
                "FieldRunner instead of IRunner, and implement fetch_field."
            )
        super().configure_runner(runner)

    def run_trials(
        self,
        max_trials: int,
        parallelism: int = 1,
        tolerated_trial_failure_rate: float = 0.5,
        initial_seconds_between_polls: int = 1,
    ) -> None:
        """As `Client.run_trials`. The runner fetches fields; a scalar metric needs an `IMetric`."""
        experiment = self.experiment
        quantities = self.trial_results.config.quantities
        unfetchable_names = sorted(
            name
            for name, metric in experiment.metrics.items()
            if type(metric) is Metric and name not in quantities
        )
        if unfetchable_names:
            raise ValueError(
                f"Expected an IMetric for every scalar metric, got none for {unfetchable_names}. "
                "Pass one for each to configure_metrics."
            )
        options = OrchestratorOptions(
            max_pending_trials=parallelism,
            tolerated_trial_failure_rate=tolerated_trial_failure_rate,
            init_seconds_between_polls=initial_seconds_between_polls,
        )
        db_settings = self.db_settings if self.db_settings_set else None
        orchestrator = FieldOrchestrator(experiment, self.generation_strategy, options, db_settings)
        try:
            orchestrator.run_n_trials(max_trials)
        finally:
            # Ax saves neither the fields of an interrupted poll nor other trials' new metrics.
            self.save_experiment()

    def complete_trial(
        self,
        trial_index: int,
        raw_data: TOutcome | None = None,
        progression: int | None = None,
        *,
        field: object = None,
    ) -> TrialStatus:
        """Store the field of a running trial, and report its quantities as metrics.

        A quantity that needs a missing value is not reported. A field that disagrees with the other
        trials' fields is stored and set aside. An error leaves the trial running, with any numeric
        field stored.

        Args:
            trial_index: The index of the trial.
            raw_data: The values of the scalar metrics.
            progression: As for `Client.complete_trial`.
            field: The simulator's result: an array, a `Field`, or a dict of those and scalars. NaN
                means unobserved. It is required.

        Returns:
            The new status of the trial: failed if `field` has no finite value, else completed.
        """
        config = self.trial_results.config
        trial = self.experiment.trials[trial_index]
        scalar_metrics = raw_data or {}
        if field is None:
            raise ValueError(
                f"Expected field=, from which {list(config.quantities)} are computed, got None. "
                "If the simulation returned no field, call mark_trial_failed."
            )
        if quantity_names := sorted(config.quantities.keys() & scalar_metrics):
            raise ValueError(
                f"Expected only scalar metrics in raw_data, got the quantities {quantity_names}. "
                "Omit them, since they are computed from field."
            )
        if not trial.status.is_running:
            raise ValueError(
                f"Expected trial {trial_index} to be running, got status {trial.status.name}. To "
                "record another run of its parameters, call attach_trial."
            )
        result = parse_result(field)
        self.trial_results.store_result(trial, result)
        self.save_trial(trial_index)
        if not has_finite_value(result):
            self.mark_trial_failed(trial_index, "Expected a finite value in field, got none.")
            return TrialStatus.FAILED
        previous_assessments = self.trial_results.assess_trials()
        metrics = self.trial_results.assess_new_trials([trial_index])[trial_index]
        all_metrics = {**metrics, **scalar_metrics}
        status = super().complete_trial(trial_index, all_metrics or None, progression)
        if self.trial_results.update_metrics(previous_assessments, [trial_index]):
            self.save_experiment()
        return status

    def get_field(self, trial_index: int) -> Tensor | Field | dict[str, Tensor | Field]:
        """Return a copy of the field that was stored for the trial `trial_index`."""
        result = self.trial_results.get_result(trial_index)
        if result is None:
            raise ValueError(
                f"Expected trial {trial_index} to have a field, got none. Pass field= to "
                "complete_trial first."
            )
        return deepcopy(result).to_value()

    def predict_field(self, points: Any, at: Any = None) -> Prediction:
        """Predict the field with a model fitted to all completed trials.

        Args:
            points: One parameterization in the search space, or `n` of them as a list or a table.
            at: Coordinates at which to predict, as for `OperatorModel.predict`.

        Returns:
            The mean and standard deviation, each `n x *shape`, or `*shape` for a single point. For
            named outputs, each is a dict of such tensors.
        """
        space = self._build_space()
        columns = None if isinstance(points, Sequence) else read_columns(points)
        rows = points if columns is None else pd.DataFrame(columns).to_dict("records")
        for row in rows:
            space.ax_space.check_membership(dict(row), raise_error=True)
        X = space.parse_points(ObservationFeatures(dict(row)) for row in rows)
        is_single = isinstance(points, Mapping | pd.Series) and len(X) == 1
        return self._fit_field_model().predict(X[0] if is_single else X, at=at)

    def predict(self, points: Sequence[TParameterization]) -> list[dict[str, tuple[float, float]]]:
        """As `Client.predict`, with a model fitted to all completed trials."""
        self._refit_adapter()
        return super().predict(points)

    def get_best_parameterization(
        self, use_model_predictions: bool = True
    ) -> tuple[TParameterization, TOutcome, int, str]:
        """As `Client.get_best_parameterization`, among the valid trials with all metrics."""
        adapter = self._refit_adapter() if use_model_predictions else None
        return self.describe_trial(*find_best_trial(self.experiment, adapter))

    def get_pareto_frontier(
        self, use_model_predictions: bool = True
    ) -> list[tuple[TParameterization, TOutcome, int, str]]:
        """As `Client.get_pareto_frontier`, among the valid trials with all metrics."""
        frontier = find_pareto_trials(self.experiment, self._refit_adapter(), use_model_predictions)
        return [self.describe_trial(*item) for item in frontier.items()]

    def compute_analyses(
        self, analyses: Sequence[Analysis] | None = None, display: bool = True
    ) -> list[AnalysisCardBase]:
        """As `Client.compute_analyses`, with a model fitted to all completed trials."""
        self._refit_adapter()
        return super().compute_analyses(analyses, display)

    def _refit_adapter(self) -> Adapter | None:
        """Fit the adapter to all completed trials. Ax refits only when it generates a trial."""
        if not self.experiment.completed_trials:
            return None
        return self.generation_strategy.fit(self.experiment)

    def _fit_field_model(self) -> OperatorModel:
        adapter = self._refit_adapter()
        if isinstance(adapter, FieldAdapter):
            return adapter.generator.metric_model.field_model
        # The strategy is still in its initial design, whose adapter has no model.
        inputs = TrialInputs(self.experiment, self._build_space())
        results = {
            index: assessment.result
            for index, assessment in self.trial_results.assess_trials().items()
            if assessment.result is not None and index in inputs.by_index
        }
        if not results:
            raise DataRequiredError(
                "Expected at least one trial with a field, got none. Pass field= to complete_trial."
            )
        config = self.trial_results.config.model_config
        X = inputs.stack_inputs(results)
        return build_field_model(config, inputs.space, X, list(results.values())).fit()

    def _build_space(self) -> ExperimentSpace:
        return self.trial_results.config.build_space(self.experiment.search_space)
