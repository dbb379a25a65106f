"""The initial design of an Ax experiment, which satisfies every parameter constraint."""

from __future__ import annotations

from ax.adapter.random import RandomAdapter
from ax.core.experiment import Experiment
from ax.core.generator_run import GeneratorRun
from ax.core.observation import ObservationFeatures
from ax.core.optimization_config import OptimizationConfig
from ax.core.search_space import SearchSpace as AxSearchSpace
from ax.core.utils import get_trial_indices_with_required_metrics
from ax.generation_strategy.transition_criterion import MaxTrialsAwaitingData
from ax.generators.types import TConfig

from botorch_opuq.ax.internals import AdapterBase
from botorch_opuq.ax.trial_inputs import TrialInputs
from botorch_opuq.ax.trial_results import TrialResults


class DesignAdapter(AdapterBase, RandomAdapter):
    """Samples the package's `SearchSpace`. Ax's generator only holds and stores the seed."""

    def gen(
        self,
        n: int,
        search_space: AxSearchSpace | None = None,
        optimization_config: OptimizationConfig | None = None,
        pending_observations: dict[str, list[ObservationFeatures]] | None = None,
        fixed_features: ObservationFeatures | None = None,
        model_gen_options: TConfig | None = None,
    ) -> GeneratorRun:
        """As `Adapter.gen`. No point violates a parameter constraint or repeats a trial."""
        config = TrialResults.from_experiment(self.experiment).config
        space = config.build_space(search_space or self.experiment.search_space)
        inputs = TrialInputs(self.experiment, space)
        X_pending = inputs.find_pending_inputs(pending_observations)
        subspace = space.fix_features(fixed_features)
        X = inputs.sample_new_inputs(subspace, n, int(self.generator.seed), X_pending)
        return self.build_generator_run(space.to_points(X))


class MaxInformativeTrials(MaxTrialsAwaitingData):
    """Limits the initial design, without counting the trials that ended without the objective.

    Ax's criterion counts them, and then waits forever for their data. Ax stores the name of this
    class. Do not rename it.
    """

    def num_contributing_to_threshold(
        self, experiment: Experiment, trials_from_node: set[int]
    ) -> int:
        """Count the trials that are unfinished or complete, among `trials_from_node` or all."""
        informative_indices = get_trial_indices_with_required_metrics(
            experiment, experiment.lookup_data().df, require_data_for_all_metrics=False
        )
        return sum(
            not trial.status.is_terminal
            or (trial.status.is_completed and index in informative_indices)
            for index, trial in experiment.trials.items()
            if self.use_all_trials_in_exp or index in trials_from_node
        )
