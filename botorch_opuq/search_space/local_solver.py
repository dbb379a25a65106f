"""Local minimisation over the continuous parameters, subject to the parameter constraints."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from botorch_opuq.search_space.feasible_set import FeasibleSet

# Distances in the unit cube by which a point is moved inside a constraint that it violates through
# rounding or through the solver's tolerance. The smallest that succeeds is used.
_FEASIBILITY_MARGINS = np.r_[0, np.logspace(-16, -3, 27)]


class ContinuousSubproblem:
    """The `k` continuous unit coordinates of a point, whose other coordinates are held fixed.

    Args:
        space: The search space.
        unit_x: The point of the unit cube, of shape `d`.

    Attributes:
        initial_point: The `k` continuous coordinates of `unit_x`.
    """

    def __init__(self, space: FeasibleSet, unit_x: Tensor) -> None:
        self.space = space
        self.unit_x = unit_x
        self.indices = space.continuous_indices
        self.initial_point = unit_x[self.indices].clamp(0, 1).numpy(force=True)

    def embed_points(self, points: np.ndarray) -> Tensor:
        """Complete `n x k` coordinates to `n x d` points of the unit cube."""
        unit_X = self.unit_x.repeat(len(points), 1)
        unit_X[:, self.indices] = unit_X.new_tensor(points.clip(0, 1))
        return unit_X

    def minimize_cost(
        self,
        compute_cost: Callable[[np.ndarray], tuple[float, np.ndarray]],
        max_iterations: int,
        tolerance: float = 1e-14,
    ) -> Tensor | None:
        """Run SLSQP. The constraints are differentiated numerically.

        Args:
            compute_cost: Maps `k` coordinates to a cost and its gradient. The solver starts at
                `initial_point`, which need not be feasible.
            max_iterations: The maximum number of iterations.
            tolerance: The decrease of the cost at which the solver stops.

        Returns:
            A local minimiser of shape `d`, in the unit cube, that satisfies the constraints
            exactly; or None if the solver ends elsewhere.
        """
        initial_point = self.initial_point
        # Each constraint is scaled to a distance in the unit cube, whatever its physical unit.
        scales = np.linalg.norm(self._compute_constraint_jacobian(initial_point), axis=1)
        scales[scales == 0] = 1

        def compute_slacks(point: np.ndarray) -> np.ndarray:
            slacks = -self._evaluate_constraints(point[None])[0] / scales
            return np.nan_to_num(slacks, nan=-1, posinf=1, neginf=-1)

        constraint = {
            "type": "ineq",
            "fun": compute_slacks,
            "jac": lambda point: -self._compute_constraint_jacobian(point) / scales[:, None],
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Values in x were outside bounds")
            result = minimize(
                compute_cost,
                initial_point,
                jac=True,
                method="SLSQP",
                bounds=[(0, 1)] * len(initial_point),
                constraints=constraint,
                options={"maxiter": max_iterations, "ftol": tolerance},
            )
        point = self._restore_feasibility(result.x) if np.isfinite(result.x).all() else None
        return None if point is None else self.embed_points(point[None])[0]

    def _evaluate_constraints(self, points: np.ndarray) -> np.ndarray:
        X = self.space.decode(self.embed_points(points))
        return self.space.evaluate_constraints(X).numpy(force=True)

    def _compute_constraint_jacobian(self, point: np.ndarray) -> np.ndarray:
        step = torch.finfo(self.space.dtype).eps ** (1 / 3)
        with np.errstate(invalid="ignore"):
            jacobian = compute_jacobian(self._evaluate_constraints, point, step)
        return np.nan_to_num(jacobian, posinf=0, neginf=0)

    def _restore_feasibility(self, point: np.ndarray) -> np.ndarray | None:
        """Take the shortest Newton step after which all constraints hold in floating point."""
        values = self._evaluate_constraints(point[None])[0]
        if (values <= 0).all():
            return point
        if not np.isfinite(values).all():
            return None
        jacobian = self._compute_constraint_jacobian(point)
        scales = np.linalg.norm(jacobian, axis=1)
        scales[scales == 0] = 1
        points = []
        for margin in _FEASIBILITY_MARGINS:
            distances = values / scales + margin
            is_active = distances > 0
            normals = (jacobian / scales[:, None])[is_active]
            points.append(point - np.linalg.lstsq(normals, distances[is_active], rcond=None)[0])
        is_feasible = (self._evaluate_constraints(np.stack(points)) <= 0).all(1)
        return points[is_feasible.argmax()].clip(0, 1) if is_feasible.any() else None


def compute_jacobian(
    function: Callable[[np.ndarray], np.ndarray], point: np.ndarray, step: float
) -> np.ndarray:
    """Take central differences, truncated at the faces of the unit cube, in one batched call.

    Args:
        function: Maps `n x k` points to `n x m` values.
        point: `k` coordinates.
        step: The finite difference step.

    Returns:
        The `m x k` Jacobian.
    """
    steps = step * np.eye(len(point))
    backward_points = (point - steps).clip(0, 1)
    forward_points = (point + steps).clip(0, 1)
    values = function(np.concatenate([backward_points, forward_points]))
    backward_values, forward_values = np.split(values, 2)
    return (forward_values - backward_values).T / np.diag(forward_points - backward_points)
