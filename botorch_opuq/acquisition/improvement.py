"""Acquisition functions that measure the improvement on the best run, independently of units."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch
from botorch.acquisition import AcquisitionFunction, GenericMCObjective, qLogExpectedImprovement
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import SobolQMCNormalSampler
from torch import Tensor

from botorch_opuq.acquisition.objectives import ObservedOutcomes
from botorch_opuq.utils.seeding import sample_seed

# Empirical, and below BoTorch's default, since a nonlinear quantity costs one field per sample.
_MC_SAMPLE_COUNT = 64
# Without a feasible run, the incumbent lies this many outcome scales below the worst objective
# value, so that feasibility dominates the improvement. Empirical.
_INFEASIBLE_INCUMBENT_OFFSET = 3
# A constraint must hold at the mean plus this many standard deviations: 97.7% for a Gaussian.
_CONSTRAINT_STD_MULTIPLE = 2
# A quadratic penalty has its optimum slightly inside the penalised region. The margin, in outcome
# scales, moves that optimum back to the feasible side. Both values are empirical.
_CONSTRAINT_PENALTY_WEIGHT = 1e6
_CONSTRAINT_MARGIN = 1e-5
# Keeps the gradient of the square root finite at zero variance.
_VARIANCE_EPSILON = 1e-300


def build_expected_improvement(
    model: Model, outcomes: ObservedOutcomes, X_pending: Tensor
) -> AcquisitionFunction:
    """Build qLogEI on rescaled outcomes, so that its fixed smoothing constants are negligible.

    Until a run is feasible, every feasible point is an improvement. The sampler's seed is drawn
    from torch's global generator.

    Args:
        model: A model with one output per column of `outcomes.values`.
        outcomes: The observed objective and constraint values.
        X_pending: `k x d` inputs that are being simulated; `k` may be 0.

    Returns:
        A `qLogExpectedImprovement`.
    """
    outcome_scales = outcomes.outcome_scales
    if bool(outcomes.is_feasible.any()):
        incumbent = outcomes.values[outcomes.best_index, 0]
        improvement_scale = outcomes.improvement_scale
    else:
        improvement_scale = outcome_scales[0]
        incumbent = outcomes.values[:, 0].min() - _INFEASIBLE_INCUMBENT_OFFSET * improvement_scale

    def compute_improvement(samples: Tensor, X: Tensor | None = None) -> Tensor:
        return (samples[..., 0] - incumbent) / improvement_scale

    def build_constraint(column: int) -> Callable[[Tensor], Tensor]:
        limit = outcomes.limits[column - 1]
        scale = outcome_scales[column]
        return lambda samples: (samples[..., column] - limit) / scale

    constraints = [build_constraint(column) for column in range(1, outcomes.values.shape[1])]
    return qLogExpectedImprovement(
        model,
        best_f=incumbent.new_zeros(()),
        sampler=SobolQMCNormalSampler(torch.Size([_MC_SAMPLE_COUNT]), sample_seed()),
        objective=GenericMCObjective(compute_improvement),
        constraints=constraints or None,
        X_pending=X_pending if len(X_pending) else None,
    )


class PenalizedPosteriorMean(AcquisitionFunction):
    """The scaled improvement of the posterior mean, minus a quadratic constraint penalty.

    The penalty applies to an upper confidence bound of each constrained outcome.

    Args:
        model: A model with one output per column of `outcomes.values`.
        outcomes: The observed objective and constraint values.
    """

    def __init__(self, model: Model, outcomes: ObservedOutcomes) -> None:
        super().__init__(model)
        self.limits = outcomes.limits
        self.outcome_scales = outcomes.outcome_scales
        self.improvement_scale = outcomes.improvement_scale
        self.incumbent = outcomes.values[outcomes.best_index, 0]

    def forward(self, X: Tensor) -> Tensor:
        """Map `batch x 1 x d` inputs to `batch` values."""
        posterior = cast(GPyTorchPosterior, self.model.posterior(X))
        mean = posterior.mean[..., 0, :]
        improvement = (mean[..., 0] - self.incumbent) / self.improvement_scale
        if not len(self.limits):
            return improvement
        std = (posterior.variance[..., 0, 1:] + _VARIANCE_EPSILON).sqrt()
        upper_bound = mean[..., 1:] + _CONSTRAINT_STD_MULTIPLE * std
        excess = (upper_bound - self.limits) / self.outcome_scales[1:]
        violation = (excess + _CONSTRAINT_MARGIN).relu()
        weight = _CONSTRAINT_PENALTY_WEIGHT * self.outcome_scales[0] / self.improvement_scale
        return improvement - weight * violation.square().sum(-1)
