"""The BoTorch model whose outputs are the metrics of an Ax experiment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import cast

import torch
from ax.generators.torch.botorch_modular.utils import fit_botorch_model
from botorch.models.model import Model
from botorch.posteriors import Posterior
from botorch.utils.datasets import SupervisedDataset
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor

from botorch_opuq.ax.search_space import InputTransform
from botorch_opuq.ax.trial_data import TrialData, TrialDataset
from botorch_opuq.fields.results import RunResult
from botorch_opuq.models.affine_model_list import AffineModelList
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.models.quantity_model import QuantityModel
from botorch_opuq.networks.pod_deeponet import PODDeepONet
from botorch_opuq.search_space.space import SearchSpace


class MetricModel(AffineModelList):
    """One field model for all quantities, and one independent model per scalar metric.

    As Ax expects, the inputs are transformed, and the outputs are standardised and in the order of
    `trial_data.metric_names`.

    Args:
        trial_data: The training data.

    Attributes:
        field_model: The model of the field.
        scalar_models: The model of each scalar metric, by name.
    """

    def __init__(self, trial_data: TrialData) -> None:
        quantities = trial_data.experiment_config.quantities
        metric_names = trial_data.metric_names
        quantity_names = [name for name in metric_names if name in quantities]
        scalar_names = [name for name in metric_names if name not in quantities]
        field_model = build_field_model(
            trial_data.experiment_config.model_config,
            trial_data.input_transform.space,
            trial_data.X,
            trial_data.results,
        )
        quantity_model = field_model.quantity(*(quantities[name] for name in quantity_names))
        scalar_models = {name: _build_scalar_model(trial_data, name) for name in scalar_names}
        models = [quantity_model, *scalar_models.values()]
        means = trial_data.metric_means
        stds = trial_data.metric_stds
        output_indices = [metric_names.index(name) for name in quantity_names + scalar_names]
        permutation = torch.diag(torch.ones_like(stds))[output_indices]
        ax_models = [_TransformedInputModel(model, trial_data.input_transform) for model in models]
        super().__init__(ax_models, permutation / stds, -means / stds)
        self.trial_data = trial_data
        self.field_model = field_model
        self.scalar_models = scalar_models

    @classmethod
    def construct_inputs(  # type: ignore[override]
        cls, training_data: SupervisedDataset, categorical_features: object = None
    ) -> dict[str, TrialData]:
        """Return the constructor's arguments.

        Args:
            training_data: A `TrialDataset`.
            categorical_features: Ax passes these, which the dataset's search space also holds.
        """
        return {"trial_data": cast(TrialDataset, training_data).trial_data}

    def fit(self) -> MetricModel:
        """Fit the field model and the scalar models, and return this model."""
        warm_start = self.trial_data.warm_start if self.field_model.supports_warm_start else None
        self.field_model.fit(warm_start=warm_start, outliers="drop")
        for scalar_model in self.scalar_models.values():
            scalar_model.fit()
        return self

    def build_outcome_model(self, weights: Tensor) -> AffineModelList:
        """Build the model of `metrics @ weights`, with inputs and outputs in the user's units.

        Args:
            weights: `k x j`. The model omits the metrics whose rows are zero.
        """
        quantity_names, scalar_names, rows = self._select_metrics(weights)
        models: list[Model] = [self.scalar_models[name] for name in scalar_names]
        if quantity_names:
            models.insert(0, self._build_quantity_model(quantity_names))
        return AffineModelList(models, weights[rows], torch.zeros_like(weights[0]))

    def compute_denoised_outcomes(self, weights: Tensor) -> Tensor:
        """Compute the trials' `n x j` outcomes for `k x j` weights, without noise or gaps."""
        X = self.trial_data.X
        quantity_names, scalar_names, rows = self._select_metrics(weights)
        columns = [self.scalar_models[name].predict(X).mean for name in scalar_names]
        if quantity_names:
            values = self.field_model.get_completed_values().double()
            quantity_model = self._build_quantity_model(quantity_names)
            columns.insert(0, quantity_model.evaluate_quantities(values, X))
        return torch.cat(columns, 1) @ weights[rows]

    def _select_metrics(self, weights: Tensor) -> tuple[list[str], list[str], list[int]]:
        """List the quantities and scalar metrics with a weight, and their rows in that order."""
        metric_names = self.trial_data.metric_names
        names = list(compress(metric_names, weights.any(1).tolist()))
        quantity_names = [name for name in names if name not in self.scalar_models]
        scalar_names = [name for name in names if name in self.scalar_models]
        rows = [metric_names.index(name) for name in quantity_names + scalar_names]
        return quantity_names, scalar_names, rows

    def _build_quantity_model(self, names: Sequence[str]) -> QuantityModel:
        quantities = self.trial_data.experiment_config.quantities
        return self.field_model.get_search_model().quantity(*(quantities[name] for name in names))


class _TransformedInputModel(Model):
    """Evaluates a model of inputs in the user's units at Ax's transformed inputs."""

    def __init__(self, model: Model, transform: InputTransform) -> None:
        super().__init__()
        self.model = model
        self.transform = transform

    @property
    def num_outputs(self) -> int:
        return self.model.num_outputs

    @property
    def is_differentiable(self) -> bool:
        return getattr(self.model, "is_differentiable", True)

    def posterior(self, X: Tensor, observation_noise: bool = False) -> Posterior:  # type: ignore[override]
        user_X = self.transform.untransform(X)
        return self.model.posterior(user_X, observation_noise=observation_noise)


def build_field_model(
    config: ModelConfig, space: SearchSpace, X: Tensor, results: Sequence[RunResult]
) -> OperatorModel:
    """Build the unfitted model of the trials' fields.

    Args:
        config: The model configuration, without a search space.
        space: The search space.
        X: `n x d` inputs in the user's units.
        results: Their `n` fields.
    """
    results = [result.to(X.device) for result in results]
    return OperatorModel.from_config(replace(config, search_space=space), X, results)


def _build_scalar_model(trial_data: TrialData, metric_name: str) -> OperatorModel:
    """Build the model of one scalar metric, in the user's units, on the trials that report it."""
    config = ModelConfig(network=PODDeepONet(), search_space=trial_data.input_transform.space)
    column = trial_data.metric_names.index(metric_name)
    is_observed = trial_data.Y[:, column].isfinite()
    if not is_observed.any():
        # The training trials of a cross-validation fold may all lack this metric.
        mean = trial_data.metric_means[column]
        return OperatorModel.from_config(config, trial_data.X[:1], mean.view(1, 1))
    variances = trial_data.Yvar[is_observed, column, None]
    return OperatorModel.from_config(
        config,
        trial_data.X[is_observed],
        trial_data.Y[is_observed, column, None],
        None if variances.isnan().any() else variances,
    )


@fit_botorch_model.register((MetricModel, OperatorModel))
def _fit_model(
    model: MetricModel | OperatorModel,
    mll_class: type[MarginalLogLikelihood],
    mll_options: Mapping[str, object] | None = None,
) -> None:
    """Let Ax fit the package's models, which use no GPyTorch marginal log likelihood."""
    model.fit()
