"""Maximisation of an acquisition function over a search space, with multiscale initialisation."""

from __future__ import annotations

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from botorch_opuq.acquisition.evaluation import evaluate_acquisition
from botorch_opuq.optim.local_sampling import sample_local_points
from botorch_opuq.optim.mixed_search import search_mixed_space
from botorch_opuq.optim.refinement import (
    DEFAULT_MAX_ITERATIONS,
    refine_candidates,
    refine_without_gradients,
)
from botorch_opuq.search_space.sampling import enumerate_inputs, iterate_feasible_blocks
from botorch_opuq.search_space.space import SearchSpace
from botorch_opuq.utils.seeding import sample_seed

# The search budget. All of these values are empirical trade-offs between time and precision.
_LOCAL_SAMPLE_COUNT = 256
_RESTARTS_PER_SAMPLE_SET = 3
_MAX_EXHAUSTIVE_SIZE = 2048
# The iterations of the random search as the only method, and as one between gradient methods.
_GRADIENT_FREE_ITERATION_COUNT = 12
_DISCRETE_ITERATION_COUNT = 4


def maximize_acquisition(
    acq_function: AcquisitionFunction,
    space: SearchSpace,
    local_search_centers: Tensor,
    max_iterations: int = DEFAULT_MAX_ITERATIONS,
) -> Tensor:
    """Maximise `acq_function` from the best of a global and of a local sample.

    The local sample covers many length scales, because the peak of an acquisition function late
    in a search is far narrower than the spacing of any global sample. Both samples are drawn from
    torch's global generator. A small finite space is searched exhaustively.

    Args:
        acq_function: The acquisition function, evaluated at `q = 1`.
        space: The search space.
        local_search_centers: `k x d` points around which the local sample is drawn.
        max_iterations: The maximum number of L-BFGS-B iterations per restart.

    Returns:
        `n x d` valid inputs, the local maxima and both samples, by decreasing acquisition value.
    """
    all_X = enumerate_inputs(space)
    if all_X is not None and 0 < len(all_X) <= _MAX_EXHAUSTIVE_SIZE:
        return _sort_candidates(acq_function, all_X)[0]
    global_X = next(iterate_feasible_blocks(space, sample_seed()))
    local_X = sample_local_points(space, local_search_centers, _LOCAL_SAMPLE_COUNT)
    # `sample` persists where one block is empty, and raises if the feasible set is.
    samples = [X for X in (global_X, local_X) if len(X)] or [space.sample(1)]
    rankings = [_sort_candidates(acq_function, X) for X in samples]
    initial_X = torch.cat([X[:_RESTARTS_PER_SAMPLE_SET] for X, _ in rankings])
    refined_X = _refine_initial_points(acq_function, initial_X, space, max_iterations)
    rankings.insert(0, _sort_candidates(acq_function, refined_X))
    candidates, values = map(torch.cat, zip(*rankings, strict=True))
    return candidates[values.argsort(descending=True, stable=True)]


def _refine_initial_points(
    acq_function: AcquisitionFunction, initial_X: Tensor, space: SearchSpace, max_iterations: int
) -> Tensor:
    """Map `n x d` valid inputs to better ones, with the methods that suit the problem."""
    if not space.continuous_indices or not _is_differentiable(acq_function, initial_X[:1]):
        return refine_without_gradients(
            acq_function, initial_X, space, _GRADIENT_FREE_ITERATION_COUNT
        )
    if not space.discrete_levels:
        return refine_candidates(acq_function, initial_X, space, max_iterations)
    mixed_X = search_mixed_space(acq_function, space, initial_X[::_RESTARTS_PER_SAMPLE_SET])
    X = refine_candidates(acq_function, torch.cat([initial_X, mixed_X]), space, max_iterations)
    # The random search reaches the integers between those that `search_mixed_space` tries.
    X = refine_without_gradients(
        acq_function, X[space.contains(X)], space, _DISCRETE_ITERATION_COUNT
    )
    return torch.cat([refine_candidates(acq_function, X[:1], space, max_iterations), X])


def _is_differentiable(acq_function: AcquisitionFunction, X: Tensor) -> bool:
    """Ask the model, if it is a `QuantityModel`, and then evaluate at the `1 x d` input `X`."""
    if not getattr(acq_function.model, "is_differentiable", True):
        return False
    with torch.enable_grad():
        return acq_function(X[:, None].double().detach().requires_grad_()).requires_grad


def _sort_candidates(acq_function: AcquisitionFunction, X: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `n x d` inputs `X` and their `n` acquisition values, by decreasing value."""
    values = evaluate_acquisition(acq_function, X.double()).to(X.device)
    values, order = values.sort(descending=True, stable=True)
    return X[order], values
