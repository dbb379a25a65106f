"""Optimisation over a search space as a campaign's goal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from torch import Tensor

from botorch_opuq.acquisition.objectives import ObservedOutcomes
from botorch_opuq.campaign.goals import Goal
from botorch_opuq.campaign.round import Round
from botorch_opuq.data.outliers import compute_inlier_limits
from botorch_opuq.fields.quantities import Constraint, Quantity, QuantityLike, as_quantity
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.optim.candidate_generator import AcquisitionCandidateGenerator, CandidateGenerator
from botorch_opuq.optim.default_generator import (
    ImprovementCandidateGenerator,
    build_default_generator,
)
from botorch_opuq.optim.search_region import SearchRegion
from botorch_opuq.search_space.constraints import ParameterConstraint
from botorch_opuq.search_space.parameters import ParameterValue
from botorch_opuq.search_space.space import SearchSpace, SearchSpaceLike, as_search_space
from botorch_opuq.utils.autograd import disable_inference_mode

# Empirical cap on the customary `2 d + 2` points, so that a large `d` leaves budget for the model.
_MAX_INITIAL_DESIGN_SIZE = 20


@dataclass(frozen=True)
class Optimum:
    """An optimal input.

    Attributes:
        x: The input, of shape `d`.
        value: The goal's quantity there.
        parameters: The input by name. The parameters of plain bounds are "x0", "x1", ...
    """

    x: Tensor
    value: float
    parameters: dict[str, ParameterValue]


class History(NamedTuple):
    """The progress of an optimisation over its `n` results, in completion order.

    Attributes:
        values: The goal's quantity; NaN for a run that did not observe it.
        feasible: Whether the run lies in the search space, observed all quantities, and satisfies
            the constraints.
        best: The best feasible value so far; NaN before the first feasible result.
    """

    values: Tensor
    feasible: Tensor
    best: Tensor


class Optimize(Goal):
    """The base class of `Maximize` and `Minimize`. It maximises `sign * quantity`."""

    sign: ClassVar[int]
    search_space: SearchSpace

    def __init__(
        self,
        quantity: QuantityLike,
        bounds: SearchSpaceLike,
        parameter_constraints: Iterable[ParameterConstraint] = (),
    ) -> None:
        self.quantity = as_quantity(quantity)
        self.search_space = as_search_space(bounds, parameter_constraints)
        self.bounds = self.search_space.bounds
        self.input_template = self.bounds[:0]
        self.initial_design_size = min(2 * self.search_space.dim + 2, _MAX_INITIAL_DESIGN_SIZE)

    def describe_search_space(self) -> dict[str, object]:
        return self.search_space.to_description()

    def sample_initial_design(
        self, count: int, seed: int, skip_count: int, excluded_X: Tensor
    ) -> Tensor:
        return self.search_space.sample(count, seed, skip_count, excluded_X)

    @disable_inference_mode()
    def select_candidates(
        self,
        model: Model,
        round: Round,
        constraints: Sequence[Constraint],
        acq_function: AcquisitionFunction | None,
    ) -> Tensor:
        generator: CandidateGenerator
        if acq_function is None:
            generator = self._build_default_generator(model, round, constraints)
        else:
            generator = AcquisitionCandidateGenerator(acq_function, self._build_region(round))
        return generator.generate_candidates(round.q or 1, round.pending)

    def find_best_run(
        self, round: Round, constraints: Sequence[Constraint], get_model: Callable[[], Model]
    ) -> Optimum:
        """Return the best run that is valid, observed its quantities, and is feasible.

        Args:
            round: The runs so far.
            constraints: The campaign's outcome constraints.
            get_model: Returns the model of the runs. It is called only if a value is extremely
                favourable, to exclude that run if the model ignores it as an outlier.
        """
        outcomes = self._evaluate_inliers(round, constraints, get_model)
        if not bool(outcomes.is_feasible.any()):
            raise RuntimeError(self._explain_infeasibility(round.X, outcomes))
        index = outcomes.best_index
        return self._build_optimum(round.X[index], float(outcomes.values[index, 0]))

    def compute_history(
        self, round: Round, constraints: Sequence[Constraint], get_model: Callable[[], Model]
    ) -> History:
        """Compute the running result of `find_best_run`, which has the same arguments."""
        outcomes = self._evaluate_inliers(round, constraints, get_model)
        objective = outcomes.values[:, 0]
        is_feasible = outcomes.is_feasible
        running_best = objective.where(is_feasible, -torch.inf).cummax(0).values
        running_best = running_best.where(running_best.isfinite(), torch.nan)
        return History(self.sign * objective, is_feasible, self.sign * running_best)

    @disable_inference_mode()
    def predict_optimum(
        self, model: Model, round: Round, constraints: Sequence[Constraint]
    ) -> Optimum:
        """Optimise the posterior mean of the goal's quantity.

        Args:
            model: The model, fitted to the results of `round`.
            round: The runs so far.
            constraints: The campaign's outcome constraints.
        """
        generator = self._build_default_generator(model, round, constraints)
        x, values = generator.maximize_posterior_mean()
        for index, constraint in enumerate(constraints):
            if not values[1 + index] <= constraint.limit:
                raise RuntimeError(
                    f"The model predicts no input that satisfies the constraints. At the closest, "
                    f"{self.search_space.to_parameters(x)}, constraints[{index}] exceeds its limit "
                    f"by {values[1 + index] - constraint.limit:.3g}. Increase the budget, or relax "
                    "the constraints."
                )
        return self._build_optimum(x, values[0])

    def _build_optimum(self, x: Tensor, objective_value: float) -> Optimum:
        return Optimum(x, self.sign * objective_value, self.search_space.to_parameters(x))

    def _explain_infeasibility(self, X: Tensor, outcomes: ObservedOutcomes) -> str:
        is_inside = self.search_space.contains(X)
        if not is_inside.any():
            return (
                f"None of the {len(X)} results lies in the search space: in the last, "
                f"{self.search_space.explain_violation(X[-1])}. Increase the budget."
            )
        if not (is_inside & outcomes.is_observed).any():
            return (
                f"None of the {int(is_inside.sum())} results in the search space gives finite "
                "values of the objective and the constraints. Either the runs are partial and "
                "lack values that a quantity needs, or a quantity is undefined for them. Increase "
                "the budget, or restrict the quantity to what the runs observe."
            )
        return (
            f"None of the {int(is_inside.sum())} results satisfies the constraints. Increase the "
            "budget, or relax the constraints."
        )

    def _evaluate_results(
        self, round: Round, constraints: Sequence[Constraint]
    ) -> ObservedOutcomes:
        """Evaluate the signed objective and the constraints on each run's own points."""
        values = round.evaluate_quantities([self.quantity, *_list_quantities(constraints)])
        values = torch.cat([self.sign * values[:, :1], values[:, 1:]], 1)
        limits = values.new_tensor([constraint.limit for constraint in constraints])
        return ObservedOutcomes(values, limits, self.search_space.contains(round.X))

    def _evaluate_inliers(
        self, round: Round, constraints: Sequence[Constraint], get_model: Callable[[], Model]
    ) -> ObservedOutcomes:
        """Call `_evaluate_results`, and mark the extreme values of outlier runs as unobserved."""
        outcomes = self._evaluate_results(round, constraints)
        magnitudes = outcomes.values.abs()
        is_favorable = torch.cat([outcomes.values[:, :1] > 0, outcomes.values[:, 1:] < 0], 1)
        is_extreme = (is_favorable & (magnitudes > compute_inlier_limits(magnitudes, round.X))).any(
            1
        )
        model = get_model() if is_extreme.any() else None
        if not (isinstance(model, OperatorModel) and model.has_training_inputs(round.X)):
            return outcomes
        is_outlier = torch.zeros_like(is_extreme)
        is_outlier[model.outlier_rows] = True
        return replace(outcomes, is_imputed=is_extreme & is_outlier)

    def _build_region(self, round: Round) -> SearchRegion:
        return SearchRegion(
            self.search_space, round.X, round.failed, round.excluded_X, round.failure_history
        )

    def _build_default_generator(
        self, model: Model, round: Round, constraints: Sequence[Constraint]
    ) -> ImprovementCandidateGenerator:
        if not isinstance(model, OperatorModel):
            raise TypeError(
                f"Expected an OperatorModel for the default acquisition, got "
                f"{type(model).__name__}. Pass `acquisition` together with that model."
            )
        objective = self.quantity if self.sign > 0 else -self.quantity
        quantity_model = model.get_search_model().quantity(
            objective, *_list_quantities(constraints)
        )
        outcomes = self._evaluate_results(round, constraints)
        if model.has_training_inputs(round.X):
            fields = model.get_completed_values()
            outcomes = outcomes.denoise_values(
                quantity_model.evaluate_quantities(fields, model.data.X), model.outlier_rows
            )
        else:  # A factory may train on other rows than the campaign's results.
            fields = model.predict_values(round.X).mean
        region = self._build_region(round)
        return build_default_generator(quantity_model, outcomes, region, fields, quantity_model)


class Maximize(Optimize):
    """Maximise a quantity of the field.

    Args:
        quantity: A `Quantity`, or a torch function from one field to a scalar.
        bounds: A dict of `Real`, `Integer` and `Categorical` by name, or `2 x d` lower and upper
            bounds.
        parameter_constraints: Functions of the simulator's argument that are at most 0 at every
            input that may be simulated.
    """

    sign = 1


class Minimize(Optimize):
    """Minimise a quantity of the field.

    Args:
        quantity: A `Quantity`, or a torch function from one field to a scalar.
        bounds: A dict of `Real`, `Integer` and `Categorical` by name, or `2 x d` lower and upper
            bounds.
        parameter_constraints: Functions of the simulator's argument that are at most 0 at every
            input that may be simulated.
    """

    sign = -1


def _list_quantities(constraints: Sequence[Constraint]) -> list[Quantity]:
    return [as_quantity(constraint.quantity) for constraint in constraints]
