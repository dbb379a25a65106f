"""Space-filling samples of the valid inputs, however small a part of the box they are."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice, product

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from botorch_opuq.search_space.feasible_set import FeasibleSet
from botorch_opuq.search_space.local_solver import ContinuousSubproblem

# The effort spent on a sample. All of these values are empirical.
_BLOCK_SIZE = 512
_MAX_ENUMERATED_SIZE = 20_000
# If rejection leaves fewer points of a block, this many are moved into the feasible set.
_REPAIRED_POINT_COUNT = 24
_MAX_PROJECTION_ITERATIONS = 30
_DISCRETE_DESCENT_SWEEP_COUNT = 30
_SLICE_SAMPLING_SWEEP_COUNT = 2
_MAX_SHRINKAGE_STEPS = 20


def sample_design(
    space: FeasibleSet, count: int, seed: int, skip_count: int, excluded_X: Tensor | None
) -> Tensor:
    """Implement `SearchSpace.sample`."""
    inputs = _iterate_distinct_inputs(space, seed)
    skipped_inputs = list(islice(inputs, skip_count))
    # A finite space returns to the skipped inputs, whose runs may have been cancelled.
    inputs = chain(inputs, skipped_inputs)
    if excluded_X is not None and len(excluded_X):
        inputs = (x for x in inputs if not space.match_inputs(x, excluded_X.to(x)).any())
    return torch.cat([space.bounds[:0], *(x[None] for x in islice(inputs, count))])


def enumerate_inputs(space: FeasibleSet) -> Tensor | None:
    """Return all `n x d` valid inputs, or None if the space is continuous or too large."""
    if space.continuous_indices or space.combination_count > _MAX_ENUMERATED_SIZE:
        return None
    X = space.bounds.new_tensor(list(product(*(item.levels or () for item in space.parameters))))
    return X[space.contains(X)]


def iterate_feasible_blocks(space: FeasibleSet, seed: int) -> Iterator[Tensor]:
    """Yield, without end, the valid inputs of successive blocks of a scrambled Sobol sequence.

    Args:
        space: The search space.
        seed: Determines the sequence.

    Yields:
        `n x d` inputs. `n` varies with the constraints, and may be 0.
    """
    with torch.device("cpu"):
        engine = SobolEngine(space.dim, scramble=True, seed=seed)
    rng = np.random.default_rng(seed % 2**64)
    while True:
        with torch.device("cpu"):
            unit_X = engine.draw(_BLOCK_SIZE, dtype=torch.float64).to(space.device)
        X = space.decode(unit_X)
        is_feasible = space.contains(X)
        X = X[is_feasible]
        if len(X) < _REPAIRED_POINT_COUNT:
            repaired_X = _repair_points(space, unit_X[~is_feasible][:_REPAIRED_POINT_COUNT], rng)
            X = torch.cat([X, space.decode(repaired_X)])
        yield X


def _iterate_distinct_inputs(space: FeasibleSet, seed: int) -> Iterator[Tensor]:
    """Yield valid inputs of shape `d` until a block has no new one, and then all remaining ones."""
    seen_rows: set[tuple[float, ...]] = set()

    def iterate_new_rows(X: Tensor) -> Iterator[Tensor]:
        for x, row in zip(X, map(tuple, X.tolist()), strict=True):
            if row not in seen_rows:
                seen_rows.add(row)
                yield x

    for X in iterate_feasible_blocks(space, seed):
        previous_count = len(seen_rows)
        yield from iterate_new_rows(X)
        if len(seen_rows) == previous_count:
            break
    all_X = enumerate_inputs(space)
    if all_X is not None:
        yield from iterate_new_rows(all_X)
    if not seen_rows:
        center = space.decode(torch.full_like(space.bounds[0], 0.5))
        # Raises the user's own exception if a constraint fails everywhere.
        for constraint in space.parameter_constraints:
            constraint(space.to_argument(center))
        raise ValueError(
            "Expected an input that satisfies all parameter_constraints, found none by sampling "
            f"and local search. At the center of the space, {space.explain_violation(center)}. "
            "Each constraint must be at most 0 at a valid input: check their signs and the bounds. "
            "To impose an equality, compute one parameter from the others in the simulator."
        )


def _repair_points(space: FeasibleSet, unit_X: Tensor, rng: np.random.Generator) -> Tensor:
    """Move `n x d` unit points into the feasible set, and drop those for which that fails."""
    unit_X = _project_points(space, unit_X)
    if space.discrete_levels:
        unit_X = _project_points(space, _descend_discrete_violation(space, unit_X, rng))
    return _slice_sample(space, unit_X[space.contains(space.decode(unit_X))], rng)


def _project_points(space: FeasibleSet, unit_X: Tensor) -> Tensor:
    """Replace each infeasible unit point by the nearest feasible one with its discrete values."""
    if not space.continuous_indices:
        return unit_X
    unit_X = unit_X.clone()
    for index in (~space.contains(space.decode(unit_X))).nonzero()[:, 0]:
        problem = ContinuousSubproblem(space, unit_X[index])

        def compute_distance(
            point: np.ndarray, origin: np.ndarray = problem.initial_point
        ) -> tuple[float, np.ndarray]:
            return np.square(point - origin).sum() / 2, point - origin

        projection = problem.minimize_cost(compute_distance, _MAX_PROJECTION_ITERATIONS)
        if projection is not None:
            unit_X[index] = projection
    return unit_X


def _descend_discrete_violation(
    space: FeasibleSet, unit_X: Tensor, rng: np.random.Generator
) -> Tensor:
    """Reduce the total violation of `n x d` unit points by resampling one discrete column."""

    def compute_violations(points: Tensor) -> Tensor:
        return space.evaluate_constraints(space.decode(points)).relu().sum(1).nan_to_num(torch.inf)

    violations = compute_violations(unit_X)
    for index in list(space.discrete_levels) * _DISCRETE_DESCENT_SWEEP_COUNT:
        if not violations.any():
            break
        proposals = unit_X.clone()
        # Steps of many sizes reach a single valid value of an integer with a wide range.
        steps = rng.normal(size=len(unit_X)) / len(space.discrete_levels[index]) ** rng.random()
        proposals[:, index] = (unit_X[:, index] + unit_X.new_tensor(steps)).clamp(0, 1)
        proposal_violations = compute_violations(proposals)
        is_accepted = (proposal_violations <= violations) & (violations > 0)
        unit_X = proposals.where(is_accepted[:, None], unit_X)
        violations = proposal_violations.where(is_accepted, violations)
    return unit_X


def _slice_sample(space: FeasibleSet, unit_X: Tensor, rng: np.random.Generator) -> Tensor:
    """Move `n x d` feasible unit points off the boundary, by Gibbs sampling with shrinkage."""
    for index in list(range(space.dim)) * _SLICE_SAMPLING_SWEEP_COUNT:
        lower = torch.zeros_like(unit_X[:, index])
        upper = torch.ones_like(lower)
        rows = torch.arange(len(unit_X), device=unit_X.device)
        for _ in range(_MAX_SHRINKAGE_STEPS):
            if not len(rows):
                break
            proposals = unit_X[rows]
            entries = lower[rows].lerp(upper[rows], unit_X.new_tensor(rng.random(len(rows))))
            is_below = entries < proposals[:, index]
            lower[rows[is_below]] = entries[is_below]
            upper[rows[~is_below]] = entries[~is_below]
            proposals[:, index] = entries
            is_feasible = space.contains(space.decode(proposals))
            unit_X[rows[is_feasible]] = proposals[is_feasible]
            rows = rows[~is_feasible]
    return unit_X
