"""Local maximisation of an acquisition function, with or without gradients."""

from __future__ import annotations

import warnings
from typing import cast

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions.errors import OptimizationGradientError
from botorch.generation import gen_candidates_scipy
from torch import Tensor

from botorch_opuq.acquisition.evaluation import evaluate_acquisition
from botorch_opuq.optim.local_sampling import sample_local_points
from botorch_opuq.search_space.feasible_set import FeasibleSet
from botorch_opuq.search_space.local_solver import ContinuousSubproblem

# The search budget. These values are empirical trade-offs between time and precision.
DEFAULT_MAX_ITERATIONS = 40
_RANDOM_SEARCH_SAMPLE_COUNT = 96
_RANDOM_SEARCH_CENTER_COUNT = 4
# Tolerances far below SciPy's defaults, since a noise-free simulator determines the optimum to
# many digits. The line search is shorter than SciPy's, since it often ends in rounding noise.
_LBFGSB_OPTIONS = {"maxls": 12, "pgtol": 1e-12, "ftol": 1e-11, "factr": None}
# SLSQP is not batched, so it gets fewer restarts. Its first step and its tolerance are distances
# in the unit cube. These values are empirical.
_CONSTRAINED_RESTART_COUNT = 2
_MAX_CONSTRAINED_ITERATIONS = 20
_CONSTRAINED_TOLERANCE = 1e-9
_INITIAL_STEP_LENGTH = 0.1


def refine_candidates(
    acq_function: AcquisitionFunction,
    initial_X: Tensor,
    space: FeasibleSet,
    max_iterations: int = DEFAULT_MAX_ITERATIONS,
) -> Tensor:
    """Maximise over the continuous parameters, independently from each initial point.

    All points are refined by BoTorch's batched L-BFGS-B. Of those that end outside the parameter
    constraints, the most promising are refined again by SLSQP.

    Args:
        acq_function: A differentiable acquisition function, evaluated at `q = 1`.
        initial_X: `n x d` initial points.
        space: The search space.
        max_iterations: The maximum number of L-BFGS-B iterations per point.

    Returns:
        `n x d` valid local maxima, except for the initial points that are returned unchanged.
    """

    def evaluate_in_unit_cube(unit_X: Tensor) -> Tensor:
        return acq_function(space.from_unit(unit_X)).to(unit_X)

    unit_acq_function = cast(AcquisitionFunction, evaluate_in_unit_cube)
    initial_unit_X = space.to_unit(initial_X).clamp(0, 1)
    # A line search that fails in rounding noise is the normal termination here. BoTorch overrides
    # the warning filters, so its warning can only be suppressed by recording it.
    with warnings.catch_warnings(record=True), torch.enable_grad():
        try:
            # An option that the batched solver lacks, such as `gtol`, silently makes BoTorch sum
            # the restarts into one problem.
            unit_X, _ = gen_candidates_scipy(
                initial_unit_X[:, None],
                unit_acq_function,
                lower_bounds=0.0,
                upper_bounds=1.0,
                options={"maxiter": max_iterations, **_LBFGSB_OPTIONS},
            )
        except OptimizationGradientError:
            return initial_X
        X = space.decode(unit_X.detach()[:, 0])
        indices = (~space.contains(X)).nonzero()[:, 0]
        if not len(indices):
            return X
        X[indices] = initial_X[indices].to(X)
        order = _sort_by_value(acq_function, X[indices])
        for index in indices[order[:_CONSTRAINED_RESTART_COUNT]]:
            unit_x = _maximize_with_constraints(unit_acq_function, initial_unit_X[index], space)
            if unit_x is not None:
                X[index] = space.decode(unit_x)
    return X


def refine_without_gradients(
    acq_function: AcquisitionFunction, initial_X: Tensor, space: FeasibleSet, iteration_count: int
) -> Tensor:
    """Resample repeatedly around the best points so far, varying all parameters.

    Args:
        acq_function: The acquisition function, evaluated at `q = 1`.
        initial_X: `n x d` valid inputs.
        space: The search space.
        iteration_count: The number of samples.

    Returns:
        The last sample, as `k x d` valid inputs, by decreasing acquisition value.
    """
    X = initial_X[_sort_by_value(acq_function, initial_X)]
    for _ in range(iteration_count):
        centers = X[:_RANDOM_SEARCH_CENTER_COUNT]
        X = sample_local_points(space, centers, _RANDOM_SEARCH_SAMPLE_COUNT).unique(dim=0)
        X = X[_sort_by_value(acq_function, X)]
    return X


def _sort_by_value(acq_function: AcquisitionFunction, X: Tensor) -> Tensor:
    return evaluate_acquisition(acq_function, X.double()).argsort(descending=True).to(X.device)


def _maximize_with_constraints(
    unit_acq_function: AcquisitionFunction, initial_unit_x: Tensor, space: FeasibleSet
) -> Tensor | None:
    problem = ContinuousSubproblem(space, initial_unit_x)

    def compute_cost(point: np.ndarray, scale: float = 1.0) -> tuple[float, np.ndarray]:
        unit_X = problem.embed_points(point[None]).requires_grad_()
        cost = -unit_acq_function(unit_X[:, None]).sum() / scale
        (gradient,) = torch.autograd.grad(cost, unit_X)
        return cost.item(), gradient[0, problem.indices].nan_to_num().numpy(force=True)

    gradient_norm = float(np.linalg.norm(compute_cost(problem.initial_point)[1]))
    scale = (gradient_norm or 1) / _INITIAL_STEP_LENGTH
    return problem.minimize_cost(
        lambda point: compute_cost(point, scale),
        _MAX_CONSTRAINED_ITERATIONS,
        _CONSTRAINED_TOLERANCE,
    )
