"""The default candidate generators: qLogEI, with Gauss-Newton steps for a sum of squares."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import cast

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from torch import Tensor

from botorch_opuq.acquisition.evaluation import evaluate_acquisition
from botorch_opuq.acquisition.failure_classifier import FailureClassifier
from botorch_opuq.acquisition.improvement import PenalizedPosteriorMean, build_expected_improvement
from botorch_opuq.acquisition.objectives import ObservedOutcomes
from botorch_opuq.acquisition.penalty import ViolationFunction
from botorch_opuq.models.field_model import FieldModel
from botorch_opuq.models.quantity_model import QuantityModel
from botorch_opuq.optim.candidate_generator import CandidateGenerator, contains_row
from botorch_opuq.optim.gauss_newton import minimize_sum_of_squares
from botorch_opuq.optim.local_sampling import list_discrete_neighbors
from botorch_opuq.optim.refinement import DEFAULT_MAX_ITERATIONS
from botorch_opuq.optim.search_region import SearchRegion

# The search policy. All of these values are empirical.
# The number of best runs around which the acquisition optimiser samples at every length scale.
_LOCAL_SEARCH_CENTER_COUNT = 3
# The posterior mean is maximised at every second run count. With few runs, expected improvement
# alone spends most of them on the boundary of the box.
_EXPLOITATION_PERIOD = 2
# The maximiser of the mean is used only if it improves by this fraction of the improvement scale.
_MIN_EXPLOITATION_IMPROVEMENT = 0.1
# A Gauss-Newton step bypasses qLogEI if it is predicted to divide the misfit by this factor...
_MIN_MISFIT_REDUCTION_FACTOR = 10
# ...or if the misfit is below this multiple of the field's total posterior variance. Improvement is
# then indistinguishable from posterior noise, while the Jacobian of the mean is still accurate.
_MAX_MISFIT_TO_VARIANCE_RATIO = 10
# qLogEI needs fewer iterations when the Gauss-Newton step is among its initial points.
_MAX_ITERATIONS_AFTER_GAUSS_NEWTON = 10
# The number of other discrete values from which a Gauss-Newton step is also tried.
_GAUSS_NEWTON_NEIGHBOR_COUNT = 6
# A Gauss-Newton step whose run has failed is repeated with these fractions of its length.
_STEP_FRACTIONS = (0.999, 0.99, 0.9, 0.5)


class ImprovementCandidateGenerator(CandidateGenerator):
    """Alternates between maximising qLogEI and maximising the posterior mean.

    Args:
        model: A model with one output per column of `outcomes.values`.
        outcomes: The objective and constraint values at `region.successful_X`.
        region: The search space, and the inputs that have been simulated.
    """

    def __init__(self, model: Model, outcomes: ObservedOutcomes, region: SearchRegion) -> None:
        super().__init__(region)
        self.model = model
        self.outcomes = outcomes

    @property
    def max_iterations(self) -> int:
        """The maximum number of iterations per restart in the maximisation of qLogEI."""
        return DEFAULT_MAX_ITERATIONS

    @cached_property
    def partial_run_violations(self) -> list[ViolationFunction]:
        """Restricts the search to where a run more likely than not observes all its values.

        Only such a run can become the incumbent. The bound is looser than that on failures, since
        a partial run still trains the model.
        """
        is_observed = self.outcomes.is_observed
        if is_observed.all():
            return []
        X = self.region.successful_X
        classifier = FailureClassifier(X[is_observed], X[~is_observed], self.region.space.encode)
        return [classifier.predict_log_odds]

    def rank_candidates(self, X_pending: Tensor) -> Tensor:
        if not len(X_pending):
            candidate = self._find_exploitation_candidate()
            if candidate is not None and not contains_row(self.region.simulated_X, candidate):
                return candidate[None]
        return self._maximize_acquisition(self.build_acquisition(X_pending), self.max_iterations)

    def build_acquisition(self, X_pending: Tensor) -> AcquisitionFunction:
        """Build qLogEI, without the failure penalty, given the `k x d` inputs `X_pending`."""
        return build_expected_improvement(self.model, self.outcomes, X_pending.double())

    def maximize_posterior_mean(self) -> tuple[Tensor, list[float]]:
        """Maximise the posterior mean of the objective, subject to the constraints.

        Returns:
            The maximiser, of shape `d`, and the `1 + c` posterior means of the outcomes there.
        """
        maximizer = self._find_mean_maximizer()
        posterior = cast(GPyTorchPosterior, self.model.posterior(maximizer[None].double()))
        return maximizer, posterior.mean[0].tolist()

    def _get_local_search_centers(self) -> Tensor:
        rankings = torch.stack([self.outcomes.ranking, self.outcomes.predicted_ranking])
        indices = dict.fromkeys(rankings[:, :_LOCAL_SEARCH_CENTER_COUNT].flatten().tolist())
        return self.region.successful_X[list(indices)]

    def _maximize_acquisition(
        self, acq_function: AcquisitionFunction, max_iterations: int = DEFAULT_MAX_ITERATIONS
    ) -> Tensor:
        centers = self._get_local_search_centers()
        return self.region.maximize_acquisition(
            acq_function, centers, max_iterations, self.partial_run_violations
        )

    def _find_mean_maximizer(self) -> Tensor:
        return self._maximize_acquisition(PenalizedPosteriorMean(self.model, self.outcomes))[0]

    def _find_exploitation_candidate(self) -> Tensor | None:
        """Return the point of shape `d` that replaces the maximiser of qLogEI, if there is one."""
        if len(self.region.successful_X) % _EXPLOITATION_PERIOD != 1:
            return None
        maximizer = self._find_mean_maximizer()
        posterior_mean = PenalizedPosteriorMean(self.model, self.outcomes)
        improvement = evaluate_acquisition(posterior_mean, maximizer[None].double())
        return maximizer if improvement > _MIN_EXPLOITATION_IMPROVEMENT else None


class GaussNewtonCandidateGenerator(ImprovementCandidateGenerator):
    """Minimises a sum of squares, the misfit, by Gauss-Newton steps on the posterior mean.

    The step is the candidate if `accepts_gauss_newton_step`. Otherwise it is an initial point for
    the maximisation of qLogEI.

    Args:
        model: A model with one output per column of `outcomes.values`.
        outcomes: The negated misfit and the constraint values at `region.successful_X`.
        region: The search space, and the inputs that have been simulated.
        compute_residuals: Maps `n x d` inputs to the `n x k` predicted residuals.
        field_model: The model of the field on which the misfit is defined.
    """

    def __init__(
        self,
        model: Model,
        outcomes: ObservedOutcomes,
        region: SearchRegion,
        compute_residuals: Callable[[Tensor], Tensor],
        field_model: FieldModel,
    ) -> None:
        super().__init__(model, outcomes, region)
        self.compute_residuals = compute_residuals
        self.field_model = field_model

    @property
    def max_iterations(self) -> int:
        if self._is_step_allowed:
            return _MAX_ITERATIONS_AFTER_GAUSS_NEWTON
        return super().max_iterations

    @cached_property
    def gauss_newton_candidate(self) -> Tensor | None:
        """The valid local minimiser of the predicted misfit, of shape `d`, if there is one.

        The solver starts from the best run, and from its most promising discrete neighbours.
        """
        space = self.region.space
        best_x = self.region.successful_X[self.outcomes.predicted_ranking[0]]
        initial_X = list_discrete_neighbors(space, best_x)
        if len(initial_X) > _GAUSS_NEWTON_NEIGHBOR_COUNT:
            order = self._predict_misfits(initial_X).argsort().to(initial_X.device)
            initial_X = initial_X[order[:_GAUSS_NEWTON_NEIGHBOR_COUNT]]
        minimizers = [
            minimize_sum_of_squares(self.compute_residuals, initial_x, space)
            for initial_x in [best_x, *initial_X]
        ]
        X = torch.stack(minimizers)
        X = X[space.contains(X)]
        if not len(X):
            return None
        minimizer = X[int(self._predict_misfits(X).argmin())]
        if not contains_row(self.region.failed_X, minimizer):
            return minimizer
        fractions = X.new_tensor(_STEP_FRACTIONS, dtype=torch.float64)[:, None]
        X = space.decode(space.to_unit(best_x).lerp(space.to_unit(minimizer), fractions))
        new_X = (x for x in X[space.contains(X)] if not contains_row(self.region.failed_X, x))
        return next(new_X, None)

    @cached_property
    def accepts_gauss_newton_step(self) -> bool:
        """Whether `gauss_newton_candidate` bypasses qLogEI.

        The step ignores outcome constraints, so it is never accepted if there are any.
        """
        candidate = self.gauss_newton_candidate
        if candidate is None or len(self.outcomes.limits):
            return False
        if not self.region.is_selectable(candidate):
            return False
        best_index = int(self.outcomes.predicted_ranking[0])
        best_X = self.region.successful_X[best_index][None]
        misfit = self._predict_misfits(best_X)
        is_last_run_best = best_index == len(self.region.successful_X) - 1
        target_misfit = misfit / _MIN_MISFIT_REDUCTION_FACTOR
        # A step of this gain is worth a partial run.
        if is_last_run_best and self._predict_misfits(candidate[None]) < target_misfit:
            return True
        total_variance = self.field_model.posterior(best_X).variance.sum()
        is_misfit_resolved = misfit >= _MAX_MISFIT_TO_VARIANCE_RATIO * total_variance
        return self._is_step_allowed and not is_misfit_resolved

    @cached_property
    def _is_step_allowed(self) -> bool:
        """Whether the step exists, and is expected to give a run that observes its misfit."""
        candidate = self.gauss_newton_candidate
        return candidate is not None and self.region.is_selectable(
            candidate, self.partial_run_violations
        )

    @torch.no_grad()
    def _predict_misfits(self, X: Tensor) -> Tensor:
        return self.compute_residuals(X.double()).square().sum(-1)

    def _get_local_search_centers(self) -> Tensor:
        centers = super()._get_local_search_centers()
        candidate = self.gauss_newton_candidate
        return centers if candidate is None else torch.cat([candidate[None], centers])

    def _find_mean_maximizer(self) -> Tensor:
        if self.accepts_gauss_newton_step and self._is_step_allowed:
            return cast(Tensor, self.gauss_newton_candidate)
        return super()._find_mean_maximizer()

    def _find_exploitation_candidate(self) -> Tensor | None:
        if self.accepts_gauss_newton_step:
            return self.gauss_newton_candidate
        return None if self._is_step_allowed else super()._find_exploitation_candidate()


def build_default_generator(
    model: Model,
    outcomes: ObservedOutcomes,
    region: SearchRegion,
    fields: Tensor,
    objective_model: QuantityModel | None,
) -> ImprovementCandidateGenerator:
    """Build the candidate generator that suits the objective.

    Args:
        model: A model with one output per column of `outcomes.values`.
        outcomes: The objective and constraint values at `region.successful_X`.
        region: The search space, and the inputs that have been simulated.
        fields: The `n x m` denoised and completed fields at `region.successful_X`.
        objective_model: A model whose first output is the objective, or None if the objective is
            not a single quantity of the field.

    Returns:
        A `GaussNewtonCandidateGenerator` if the objective is a negated sum of squares, and an
        `ImprovementCandidateGenerator` otherwise.
    """
    if not outcomes.values.isfinite().all():
        with torch.no_grad():
            posterior = model.posterior(region.successful_X[:, None].double())
            outcomes = outcomes.impute_values(cast(GPyTorchPosterior, posterior).mean[:, 0])
    if objective_model is not None:
        best_index = outcomes.predicted_ranking[0]
        compute_residuals = objective_model.build_residual_function(
            region.successful_X[best_index], fields[best_index]
        )
        if compute_residuals is not None:
            return GaussNewtonCandidateGenerator(
                model, outcomes, region, compute_residuals, objective_model.field_model
            )
    return ImprovementCandidateGenerator(model, outcomes, region)
