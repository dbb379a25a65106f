"""The Ax adapter that passes the trials' fields to the generator, together with their metrics."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import cast

import numpy as np
import numpy.typing as npt
import torch
from ax.adapter.data_utils import ExperimentData
from ax.adapter.transforms.standardize_y import StandardizeY
from ax.core.generator_run import GeneratorRun
from ax.core.observation import ObservationFeatures
from ax.core.optimization_config import OptimizationConfig
from ax.core.search_space import SearchSpace as AxSearchSpace
from ax.exceptions.core import DataRequiredError
from ax.generators.types import TConfig
from torch import Tensor

from botorch_opuq.ax.generator import FieldGenerator
from botorch_opuq.ax.internals import TorchAdapterBase
from botorch_opuq.ax.search_space import InputTransform
from botorch_opuq.ax.trial_data import TrialData, TrialDataset
from botorch_opuq.ax.trial_inputs import TrialInputs
from botorch_opuq.ax.trial_results import Assessment, TrialResults
from botorch_opuq.optim.search_region import SearchRegion


class FieldAdapter(TorchAdapterBase):
    """Trains on every trial whose field fits, including the partial ones that Ax omits."""

    generator: FieldGenerator
    _fitted_indices: Collection[int] = ()

    def requires_refit(self) -> bool:
        previous_indices = self._fitted_indices
        self._fitted_indices = list(self._assess_usable_trials())
        return self._fitted_indices != previous_indices

    def build_dataset(
        self, experiment_data: ExperimentData, outcomes: list[str], parameters: list[str]
    ) -> TrialDataset:
        config = TrialResults.from_experiment(self.experiment).config
        inputs = self._read_inputs()
        held_out_arm_names = _get_arm_names(self.get_training_data(filter_in_design=True))
        held_out_arm_names -= _get_arm_names(experiment_data)
        assessments = {
            index: assessment
            for index, assessment in self._assess_usable_trials().items()
            if index in inputs.by_index
            and self.experiment.trials[index].arms[0].name not in held_out_arm_names
        }
        if not assessments:
            raise DataRequiredError(
                "Expected at least one trial with a field, got none. Pass field= to complete_trial."
            )
        standardization = cast(StandardizeY, self.transforms["StandardizeY"])
        means = self._to_device_tensor([standardization.Ymean[name] for name in outcomes])
        stds = self._to_device_tensor([standardization.Ystd[name] for name in outcomes])
        table = experiment_data.observation_data.groupby(level="trial_index").last()
        table = table.reindex(list(assessments))
        Y = self._to_device_tensor(table["mean"][outcomes]) * stds + means
        # Ax's SQL and JSON storage round the metrics, so the quantities come from the fields.
        for column, name in enumerate(outcomes):
            if name in config.quantities:
                values = [item.metrics.get(name, math.nan) for item in assessments.values()]
                Y[:, column] = self._to_device_tensor(values)
        trial_data = TrialData(
            experiment_config=config,
            input_transform=InputTransform(inputs.space, parameters),
            metric_names=outcomes,
            trial_indices=list(assessments),
            X=inputs.stack_inputs(assessments),
            Y=Y,
            Yvar=(self._to_device_tensor(table["sem"][outcomes]) * stds).square(),
            results=[item.result for item in assessments.values() if item.result is not None],
            metric_means=means,
            metric_stds=stds,
        )
        optimization_config = self.experiment.optimization_config
        required_names = optimization_config.metric_names if optimization_config else ()
        is_complete = Y[:, [name in required_names for name in outcomes]].isfinite().all(1)
        return TrialDataset(trial_data, is_complete | ~is_complete.any())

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
        inputs = self._read_inputs(search_space)
        digest, config = self.transform_optimization(
            inputs.space.ax_space,
            optimization_config or self.experiment.optimization_config,
            model_gen_options,
        )
        trial_data = self.generator.metric_model.trial_data
        subspace = inputs.space.fix_features(fixed_features)
        excluded_X = inputs.stack_inputs(inputs.by_index)
        X_pending = inputs.find_pending_inputs(pending_observations)
        region = SearchRegion(
            subspace,
            trial_data.X,
            inputs.find_failed_inputs(),
            excluded_X,
            inputs.get_failure_history(),
        )
        generator = self.generator.build_candidate_generator(digest, config, region)
        X = generator.generate_candidates(n, X_pending)
        if len(X) < n:
            design = inputs.sample_new_inputs(subspace, n - len(X), 0, torch.cat([X_pending, X]))
            X = torch.cat([X, design])
        return self.build_generator_run(inputs.space.to_points(X))

    def find_best_trial(self, eligible_indices: Collection[int]) -> int | None:
        """Find the best feasible trial among `eligible_indices`, by its denoised metrics."""
        _, config = self.transform_optimization(
            self.experiment.search_space, self.experiment.optimization_config
        )
        return self.generator.find_best_trial(config, eligible_indices)

    def _assess_usable_trials(self) -> dict[int, Assessment]:
        assessments = TrialResults.from_experiment(self.experiment).assess_trials()
        return {index: item for index, item in assessments.items() if item.result is not None}

    def _read_inputs(self, ax_space: AxSearchSpace | None = None) -> TrialInputs:
        config = TrialResults.from_experiment(self.experiment).config
        space = config.build_space(ax_space or self.experiment.search_space)
        return TrialInputs(self.experiment, replace(space, device=self.device or space.device))

    def _to_device_tensor(self, values: npt.ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(values, float)).to(self.device)


def _get_arm_names(experiment_data: ExperimentData) -> set[str]:
    return set(experiment_data.arm_data.index.get_level_values("arm_name"))
