"""Public wrappers around every private name of Ax that the package uses."""

from __future__ import annotations

from copy import copy
from typing import Any, Self, cast

from ax.adapter.base import Adapter, gen_arms
from ax.adapter.data_utils import ExperimentData
from ax.adapter.torch import TorchAdapter
from ax.api.client import Client
from ax.api.types import TOutcome, TParameterization
from ax.core.experiment import Experiment
from ax.core.generator_run import GeneratorRun
from ax.core.observation import ObservationFeatures
from ax.core.optimization_config import OptimizationConfig
from ax.core.parameter import RangeParameter
from ax.core.search_space import SearchSpace, SearchSpaceDigest
from ax.core.types import TModelPredictArm
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.generators.torch_base import TorchOptConfig
from ax.generators.types import TConfig
from ax.orchestration.orchestrator import Orchestrator
from ax.service.utils.best_point_mixin import BestPointMixin
from botorch.utils.datasets import SupervisedDataset


def get_experiment_properties(experiment: Experiment) -> dict[str, Any]:
    """Return the mutable JSON properties of `experiment`, which JSON and SQL storage both save."""
    return experiment._properties


def replace_generator_spec(node: GenerationNode, spec: GeneratorSpec) -> None:
    """Make `spec` the only generator of `node`."""
    node.generator_specs = [spec]
    node._generator_spec_to_gen_from = None


class NarrowRangeParameter(RangeParameter):
    """A range that `RangeParameter` refuses as too narrow, such as a diffusivity in SI units.

    Ax stores the name of this class. Do not rename it.
    """

    def _validate_range_param(self, *args: Any, **kwargs: Any) -> None:
        pass

    def clone(self) -> Self:
        """Return a copy that is not yet stored in a database."""
        parameter = copy(self)
        parameter._db_id = None
        return parameter


class ClientBase(Client):
    """A `Client` that exposes its experiment, its generation strategy and their storage."""

    @property
    def experiment(self) -> Experiment:
        """The Ax experiment."""
        return self._experiment

    @property
    def has_experiment(self) -> bool:
        """Whether an experiment has been configured or loaded."""
        return self._maybe_experiment is not None

    @property
    def generation_strategy(self) -> GenerationStrategy:
        """The generation strategy; the default one if none was configured."""
        return self._generation_strategy_or_choose()

    def build_json_snapshot(self) -> dict[str, Any]:
        """Return the JSON data that `save_to_json_file` writes."""
        return self._to_json_snapshot()

    def decode_json_snapshot(
        self, snapshot: dict[str, Any]
    ) -> tuple[Experiment, GenerationStrategy | None]:
        """Invert `build_json_snapshot`, with this client's registries and without saving."""
        client = _UnsavedClient._from_json_snapshot(snapshot, self._storage_config)
        return client._experiment, client._maybe_generation_strategy

    def read_database(
        self, experiment_name: str
    ) -> tuple[Experiment | None, GenerationStrategy | None]:
        """Read the experiment `experiment_name` and its generation strategy from the database."""
        return self._load_experiment_and_generation_strategy(experiment_name)

    def save_experiment(self) -> None:
        """Save the experiment, with all trials and data, to the database, if there is one."""
        self._save_experiment_to_db_if_possible(self.experiment)

    def save_trial(self, trial_index: int) -> None:
        """Save the trial `trial_index` to the database, if there is one."""
        trial = self.experiment.trials[trial_index]
        self._save_or_update_trial_in_db_if_possible(self.experiment, trial)

    def describe_trial(
        self, trial_index: int, prediction: TModelPredictArm | None
    ) -> tuple[TParameterization, TOutcome, int, str]:
        """Describe a trial as `get_best_parameterization` does.

        Args:
            trial_index: The index of the trial.
            prediction: The means and covariances of its metrics, or None for the observed values.
        """
        (arm,) = self.experiment.trials[trial_index].arms
        description = BestPointMixin._to_best_point_tuple(
            self.experiment, trial_index, arm.parameters, prediction
        )
        return cast(tuple[TParameterization, TOutcome, int, str], description)

    def adapt_strategy(self, strategy: GenerationStrategy) -> GenerationStrategy:
        """Return the generation strategy to use instead of `strategy`, which Ax chose."""
        return strategy

    def _choose_generation_strategy(self, *args: Any, **kwargs: Any) -> GenerationStrategy:
        return self.adapt_strategy(super()._choose_generation_strategy(*args, **kwargs))


class _UnsavedClient(Client):
    """A `Client` that never writes to its database."""

    @property
    def db_settings_set(self) -> bool:
        return False


class AdapterBase(Adapter):
    """An `Adapter` whose subclass generates parameterizations without Ax's transforms."""

    @property
    def experiment(self) -> Experiment:
        """The Ax experiment."""
        return self._experiment

    def build_generator_run(self, points: list[ObservationFeatures]) -> GeneratorRun:
        """Build the generator run of the untransformed `points`.

        It holds no predictions: Ax would store their covariance matrix in a column of 4,096
        characters, which about ten metrics overflow.
        """
        arms, candidate_metadata = gen_arms(points, self.experiment.arms_by_signature)
        return GeneratorRun(
            arms=arms,
            generator_key=self._generator_key,
            generator_kwargs=self._generator_kwargs,
            adapter_kwargs=self._adapter_kwargs,
            generator_state_after_gen=self._get_serialized_model_state(),
            candidate_metadata_by_arm_signature=candidate_metadata,
        )


class TorchAdapterBase(AdapterBase, TorchAdapter):
    """A `TorchAdapter` whose subclass builds a single dataset for all metrics."""

    def build_dataset(
        self, experiment_data: ExperimentData, outcomes: list[str], parameters: list[str]
    ) -> SupervisedDataset:
        """Build the generator's training data.

        Args:
            experiment_data: The transformed trials; in cross-validation, the training trials only.
            outcomes: The metric names, in the order of the outputs.
            parameters: The transformed parameter names, in the order of the inputs.

        Returns:
            One dataset with all `outcomes`.
        """
        raise NotImplementedError

    def requires_refit(self) -> bool:
        """Return whether the training data have changed in a way that Ax's metrics do not show."""
        raise NotImplementedError

    def transform_optimization(
        self,
        search_space: SearchSpace,
        optimization_config: OptimizationConfig | None = None,
        model_gen_options: TConfig | None = None,
    ) -> tuple[SearchSpaceDigest, TorchOptConfig]:
        """Apply Ax's transforms to the arguments of `gen`, which have the same names."""
        arguments = self._get_transformed_gen_args(search_space.clone(), optimization_config)
        return self._get_transformed_model_gen_args(
            arguments.search_space,
            {},
            arguments.fixed_features,
            model_gen_options,
            arguments.optimization_config,
        )

    def _fit(self, *args: Any, **kwargs: Any) -> None:
        if self.requires_refit():
            self._last_experiment_data = None
        super()._fit(*args, **kwargs)

    def _convert_experiment_data(
        self,
        experiment_data: ExperimentData,
        outcomes: list[str],
        parameters: list[str],
        search_space_digest: SearchSpaceDigest | None,
    ) -> tuple[list[SupervisedDataset], list[str], None]:
        return [self.build_dataset(experiment_data, outcomes, parameters)], outcomes, None


class FieldOrchestrator(Orchestrator):
    """Accepts metrics that cannot fetch their data, since a `FieldRunner` attaches it."""

    def _validate_runner_and_implemented_metrics(self, experiment: Experiment) -> None:
        pass
