"""Constrained nonlinear least squares on a model's predicted residuals.

Weakly identifiable parameters make a misfit ill-conditioned. L-BFGS-B on an acquisition function
then stalls, whereas a method that uses the Jacobian of the residuals converges.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from botorch_opuq.search_space.feasible_set import FeasibleSet
from botorch_opuq.search_space.local_solver import ContinuousSubproblem, compute_jacobian

# Empirical. The step, in the unit cube, is large enough to exceed the rounding noise of a
# posterior mean whose kernel matrix is nearly singular.
_FINITE_DIFFERENCE_STEP = 5e-4
# Empirical. The solver stops on the relative decrease of the misfit, or on a step near float64
# resolution. The gradient test is disabled, since an ill-conditioned problem satisfies it early.
_MAX_FUNCTION_EVALUATIONS = 25
_COST_TOLERANCE = 1e-6
_STEP_TOLERANCE = 1e-13
_MAX_CONSTRAINED_ITERATIONS = 100


@torch.no_grad()
def minimize_sum_of_squares(
    compute_residuals: Callable[[Tensor], Tensor], initial_x: Tensor, space: FeasibleSet
) -> Tensor:
    """Find a local minimiser of the squared norm of the residuals over the continuous parameters.

    Args:
        compute_residuals: Maps `n x d` float64 points to `n x k` residuals.
        initial_x: The initial point, of shape `d`, whose discrete parameters are kept.
        space: The search space.

    Returns:
        A valid minimiser of shape `d`. It is `initial_x` if the residuals vanish there, if no
        parameter is continuous, or if no point that satisfies the constraints is found.
    """
    initial_norm = float(compute_residuals(initial_x[None].double()).norm())
    if not space.continuous_indices or not 0 < initial_norm < np.inf:
        return initial_x
    problem = ContinuousSubproblem(space, space.to_unit(initial_x))

    def compute_scaled_residuals(points: np.ndarray) -> np.ndarray:
        X = space.from_unit(problem.embed_points(points))
        return compute_residuals(X).double().cpu().numpy() / initial_norm

    def compute_residual_jacobian(point: np.ndarray) -> np.ndarray:
        return compute_jacobian(compute_scaled_residuals, point, _FINITE_DIFFERENCE_STEP)

    def compute_cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        residuals = compute_scaled_residuals(point[None])[0]
        return residuals @ residuals / 2, residuals @ compute_residual_jacobian(point)

    result = least_squares(
        lambda point: compute_scaled_residuals(point[None])[0],
        problem.initial_point,
        compute_residual_jacobian,
        bounds=(0, 1),
        ftol=_COST_TOLERANCE,
        xtol=_STEP_TOLERANCE,
        gtol=None,
        max_nfev=_MAX_FUNCTION_EVALUATIONS,
    )
    minimizer = space.decode(problem.embed_points(result.x[None]))
    if space.contains(minimizer):
        return minimizer[0]
    unit_x = problem.minimize_cost(compute_cost, _MAX_CONSTRAINED_ITERATIONS)
    return initial_x if unit_x is None else space.decode(unit_x)
