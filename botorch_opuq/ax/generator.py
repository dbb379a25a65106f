"""Ax's Modular BoTorch generator, with the field model as its surrogate."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

import torch
from ax.core.search_space import SearchSpaceDigest
from ax.core.types import TCandidateMetadata
from ax.generators.torch.botorch_modular.generator import BoTorchGenerator
from ax.generators.torch.botorch_modular.surrogate import ModelConfig as AxModelConfig
from ax.generators.torch.botorch_modular.surrogate import SurrogateSpec
from ax.generators.torch_base import TorchOptConfig
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.utils.datasets import SupervisedDataset
from torch import Tensor

from botorch_opuq.acquisition.objectives import ObservedOutcomes
from botorch_opuq.ax.model import MetricModel
from botorch_opuq.ax.multi_objective import MultiObjectiveCandidateGenerator
from botorch_opuq.ax.trial_data import TrialData, TrialDataset
from botorch_opuq.data.outliers import OutlierReporter
from botorch_opuq.models.quantity_model import QuantityModel
from botorch_opuq.optim.candidate_generator import CandidateGenerator
from botorch_opuq.optim.default_generator import build_default_generator
from botorch_opuq.optim.search_region import SearchRegion

# The conventional number of folds. Each fold costs one fit.
_FOLD_COUNT = 5


class FieldGenerator(BoTorchGenerator):
    """Generates candidates for one objective as a `Campaign` does, and for several by qLogNEHVI."""

    def __init__(self) -> None:
        config = AxModelConfig(MetricModel, input_transform_classes=None, name="botorch_opuq")
        spec = SurrogateSpec(model_configs=[config])
        super().__init__(spec, refit_on_cv=True, warm_start_refit=False)
        self._metric_model: MetricModel | None = None
        self._fold_models: dict[int, MetricModel] = {}
        self._outlier_reporter = OutlierReporter()

    @property
    def metric_model(self) -> MetricModel:
        """The model that `fit` fitted to all trials."""
        if self._metric_model is None:
            raise RuntimeError("Expected a fitted generator, got an unfitted one. Call fit first.")
        return self._metric_model

    def fit(
        self,
        datasets: Sequence[SupervisedDataset],
        search_space_digest: SearchSpaceDigest,
        candidate_metadata: list[list[TCandidateMetadata]] | None = None,
        state_dict: OrderedDict[str, Tensor] | None = None,
        refit: bool = True,
        **additional_model_inputs: object,
    ) -> None:
        """As `BoTorchGenerator.fit`, with a warm start if trials were only appended."""
        (dataset,) = cast(Sequence[TrialDataset], datasets)
        trial_data = dataset.trial_data
        if self._metric_model is not None:
            previous_X = self._metric_model.trial_data.X
            if torch.equal(previous_X, trial_data.X[: len(previous_X)]):
                dataset.trial_data = replace(trial_data, warm_start=self._metric_model.field_model)
        super().fit(
            datasets,
            search_space_digest,
            candidate_metadata,
            state_dict,
            refit,
            **additional_model_inputs,
        )
        self._metric_model = cast(MetricModel, self.surrogate.model)
        self._fold_models = {}
        # Dropping the warm start frees the previous model, and keeps it out of cross-validation.
        dataset.trial_data = trial_data
        self._metric_model.trial_data = trial_data
        rows = self._metric_model.field_model.outlier_rows
        self._outlier_reporter.report_new_runs(
            "trials", (trial_data.trial_indices[i] for i in rows)
        )

    def cross_validate(
        self,
        datasets: Sequence[SupervisedDataset],
        X_test: Tensor,
        search_space_digest: SearchSpaceDigest,
        use_posterior_predictive: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Predict the test points with a model that was fitted without them.

        Args:
            datasets: The single `TrialDataset` of the training trials.
            X_test: `n x d` test inputs.
            search_space_digest: Required by Ax's signature, and not used.
            use_posterior_predictive: Whether the covariances include the observation noise.

        Returns:
            The `n x k` means and `n x k x k` diagonal covariances of the standardised metrics.
        """
        model = self._fit_cross_validation_model(cast(TrialDataset, datasets[0]).trial_data)
        posterior = cast(
            GPyTorchPosterior, model.posterior(X_test, observation_noise=use_posterior_predictive)
        )
        return posterior.mean.cpu(), torch.diag_embed(posterior.variance).cpu()

    def find_best_trial(
        self, config: TorchOptConfig, eligible_indices: Collection[int]
    ) -> int | None:
        """Find the best feasible trial according to its denoised metrics.

        Args:
            config: The objective and the constraints.
            eligible_indices: The indices of the trials to consider.

        Returns:
            The index of the trial, or None if no trial is feasible.
        """
        trial_data = self.metric_model.trial_data
        is_eligible = [index in eligible_indices for index in trial_data.trial_indices]
        outcomes = self._compute_outcomes(config, trial_data.X.new_tensor(is_eligible).bool())
        if not outcomes.is_feasible.any():
            return None
        return trial_data.trial_indices[int(outcomes.best_index)]

    def build_candidate_generator(
        self, digest: SearchSpaceDigest, config: TorchOptConfig, region: SearchRegion
    ) -> CandidateGenerator:
        """Build the generator of candidates in the user's units.

        Args:
            digest: The transformed search space.
            config: The objectives and the constraints on the outcomes.
            region: The search space, and the inputs that have been simulated.
        """
        trial_data = self.metric_model.trial_data
        if config.is_moo:
            return MultiObjectiveCandidateGenerator(
                region, self.surrogate, digest, config, trial_data.input_transform
            )
        is_eligible = region.space.contains(trial_data.X)
        # If no trial lies in the current search space, any trial may be the incumbent.
        outcomes = self._compute_outcomes(config, is_eligible | ~is_eligible.any())
        weights, limits = self._compute_outcome_weights(config)
        objective_model = self._build_objective_model(weights[:, 0])
        model: Model
        if objective_model is not None and not len(limits):
            model = objective_model
        else:
            model = self.metric_model.build_outcome_model(weights)
        values = self.metric_model.field_model.get_completed_values()
        return build_default_generator(model, outcomes, region, values, objective_model)

    def _fit_cross_validation_model(self, training_data: TrialData) -> MetricModel:
        """Return a model fitted to no trial outside `training_data`.

        Where Ax leaves out a single arm, the whole fold of that arm is left out, so that
        leave-one-out cross-validation takes `_FOLD_COUNT` fits.
        """
        all_data = self.metric_model.trial_data
        _, arm_indices = all_data.X.unique(dim=0, return_inverse=True)
        is_held_out = (all_data.X[:, None] != training_data.X).any(2).all(1)
        held_out_arms = arm_indices[is_held_out].unique()
        if len(held_out_arms) != 1:
            return MetricModel(training_data).fit()
        fold_index = int(held_out_arms) % _FOLD_COUNT
        if fold_index not in self._fold_models:
            fold_data = all_data.select_trials(arm_indices % _FOLD_COUNT != fold_index)
            self._fold_models[fold_index] = MetricModel(fold_data).fit()
        return self._fold_models[fold_index]

    def _compute_outcome_weights(self, config: TorchOptConfig) -> tuple[Tensor, Tensor]:
        """Express the objective and the `c` constraints in terms of the unstandardised metrics.

        Returns:
            `k x (1 + c)` weights, with the objective in column 0, and the `c` upper bounds.
        """
        trial_data = self.metric_model.trial_data
        objective = config.objective_weights / trial_data.metric_stds
        coefficients, limits = config.outcome_constraints or (objective[:0], objective[:0, :1])
        rows = [objective / objective.abs().max(), coefficients / trial_data.metric_stds]
        weights = torch.cat(rows).T
        return weights, limits[:, 0] + trial_data.metric_means @ weights[:, 1:]

    def _compute_outcomes(self, config: TorchOptConfig, is_eligible: Tensor) -> ObservedOutcomes:
        """Compute the denoised objective and constraints, and flag the trials that lack one."""
        weights, limits = self._compute_outcome_weights(config)
        is_used = weights.any(1)
        observed_values = self.metric_model.trial_data.Y[:, is_used] @ weights[is_used]
        outcomes = ObservedOutcomes(observed_values, limits, is_eligible)
        denoised_values = self.metric_model.compute_denoised_outcomes(weights)
        return outcomes.denoise_values(denoised_values, self.metric_model.field_model.outlier_rows)

    def _build_objective_model(self, objective_weights: Tensor) -> QuantityModel | None:
        """Return the model of the objective, if its `k` weights select a single quantity."""
        metric_indices = objective_weights.nonzero()
        if len(metric_indices) != 1:
            return None
        index = int(metric_indices)
        trial_data = self.metric_model.trial_data
        quantity = trial_data.experiment_config.quantities.get(trial_data.metric_names[index])
        if quantity is None:
            return None
        objective = quantity if objective_weights[index] > 0 else -quantity
        return self.metric_model.field_model.get_search_model().quantity(objective)
