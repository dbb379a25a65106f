"""Search over discrete and continuous parameters together, by BoTorch's mixed optimisers."""

from __future__ import annotations

import warnings
from itertools import product
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions.errors import BotorchError
from botorch.optim import optimize_acqf_mixed
from botorch.optim.optimize_mixed import (
    ALTERNATING_OPTIMIZER_THRESHOLD,
    MAX_DISCRETE_VALUES,
    optimize_acqf_mixed_alternating,
)
from torch import Tensor

from botorch_opuq.search_space.feasible_set import FeasibleSet
from botorch_opuq.search_space.linear_constraints import detect_linear_constraints
from botorch_opuq.search_space.parameters import Categorical

# The search budget is small, since the result is refined afterwards. These values are empirical.
_MAX_ITERATIONS = 8
_ALTERNATING_OPTIONS = {"initialization_strategy": "random", "maxiter_alternating": 3}
_ALTERNATING_RESTART_COUNT = 4
_ALTERNATING_SAMPLE_COUNT = 128
# Larger than the `asinh` of any float64.
_INFEASIBILITY_PENALTY = 1e4


class _UnitCubeAcquisition(AcquisitionFunction):
    """An acquisition function of unit coordinates, which may penalise the invalid inputs."""

    def __init__(
        self, acq_function: AcquisitionFunction, space: FeasibleSet, has_penalty: bool
    ) -> None:
        super().__init__(acq_function.model)
        self.acq_function = acq_function
        self.space = space
        self.has_penalty = has_penalty

    def forward(self, unit_X: Tensor) -> Tensor:
        values = self.acq_function(self.space.from_unit(unit_X)).to(unit_X)
        if not self.has_penalty:
            return values
        is_valid = self.space.contains(self.space.decode(unit_X.detach().flatten(0, -2)))
        return values.asinh() - _INFEASIBILITY_PENALTY * ~is_valid.view_as(values)


def search_mixed_space(
    acq_function: AcquisitionFunction, space: FeasibleSet, initial_X: Tensor
) -> Tensor:
    """Search the combinations of discrete values: all of them if they are few, else locally.

    Linear parameter constraints are passed to BoTorch. Others enter as a penalty.

    Args:
        acq_function: A differentiable acquisition function, evaluated at `q = 1`.
        space: A search space with discrete and continuous parameters.
        initial_X: `n x d` inputs, whose continuous parameters start each combination's search.

    Returns:
        An approximate maximiser as `1 x d`, which may violate a constraint; `0 x d` on failure.
    """
    levels = {index: _list_unit_levels(space, index) for index in space.discrete_levels}
    bounds = space.bounds.new_tensor([[0], [1]], dtype=torch.float64).repeat(1, space.dim)
    for index, entries in levels.items():
        bounds[:, index] = bounds.new_tensor([entries[0], entries[-1]])
    linear_constraints, has_nonlinear_constraint = detect_linear_constraints(space)
    arguments: dict[str, Any] = {
        "acq_function": _UnitCubeAcquisition(acq_function, space, has_nonlinear_constraint),
        "bounds": bounds,
        "q": 1,
        "inequality_constraints": linear_constraints or None,
    }
    # BoTorch overrides the warning filters, so its warnings can only be suppressed by recording.
    with warnings.catch_warnings(record=True), torch.enable_grad():
        warnings.simplefilter("always")
        try:
            if space.combination_count <= ALTERNATING_OPTIMIZER_THRESHOLD:
                unit_X = _search_all_combinations(arguments, levels, space.to_unit(initial_X))
            else:
                unit_X = _search_alternating(arguments, levels, space)
        except BotorchError:
            # A NaN gradient, or a feasible set too small for BoTorch's sampler.
            return initial_X[:0]
    return space.decode(unit_X.detach())


def _search_all_combinations(
    arguments: dict[str, Any], levels: dict[int, list[float]], initial_unit_X: Tensor
) -> Tensor:
    combinations = [dict(zip(levels, row, strict=True)) for row in product(*levels.values())]
    return optimize_acqf_mixed(
        num_restarts=len(initial_unit_X),
        fixed_features_list=combinations,
        batch_initial_conditions=initial_unit_X.clamp(*arguments["bounds"])[:, None],
        options={"maxiter": _MAX_ITERATIONS},
        retry_on_optimization_warning=False,
        **arguments,
    )[0]


def _search_alternating(
    arguments: dict[str, Any], levels: dict[int, list[float]], space: FeasibleSet
) -> Tensor:
    categories = {
        index: entries
        for index, entries in levels.items()
        if isinstance(space.parameters[index], Categorical)
    }
    return optimize_acqf_mixed_alternating(
        discrete_dims={index: levels[index] for index in levels if index not in categories},
        cat_dims=categories,
        options={"maxiter_continuous": _MAX_ITERATIONS, **_ALTERNATING_OPTIONS},
        raw_samples=_ALTERNATING_SAMPLE_COUNT,
        num_restarts=_ALTERNATING_RESTART_COUNT,
        **arguments,
    )[0]


def _list_unit_levels(space: FeasibleSet, index: int) -> list[float]:
    """List the sorted unit coordinates of a discrete column, thinned for a wide integer range."""
    parameter = space.parameters[index]
    levels = space.discrete_levels[index]
    if isinstance(parameter, Categorical) or len(levels) <= MAX_DISCRETE_VALUES:
        column = torch.tensor(levels, dtype=torch.float64)
    else:
        column = parameter.from_unit(torch.linspace(0, 1, MAX_DISCRETE_VALUES, dtype=torch.float64))
    return parameter.to_unit(column).unique().tolist()
