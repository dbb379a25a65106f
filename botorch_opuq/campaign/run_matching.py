"""Assignment of told outcomes to the runs that were asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from botorch_opuq.campaign.run import Run, RunOutcome
from botorch_opuq.search_space.parameters import Real
from botorch_opuq.search_space.space import SearchSpace

# One unit in the last place of float32, relative to the value, and the digits that it resolves.
_FLOAT32_RESOLUTION = torch.finfo(torch.float32).eps
_FLOAT32_DIGIT_COUNT = 8

# A number such as 0.5 may be exact instead of rounded, so rounding is assumed to have kept either
# 2 decimal places of the parameter's range, or 3 significant digits and 1 decimal place of it.
_MAX_ROUNDING_FRACTION = 0.005
_MAX_RANGE_FRACTION = 0.05

# A conversion of units after rounding hides the decimal digits. It may move an input by this
# fraction of the parameter's range.
_CONVERSION_FRACTION = 1e-5


def match_outcomes_to_runs(
    runs: Sequence[Run], X: Tensor, outcomes: Sequence[RunOutcome], space: SearchSpace | None
) -> list[int | None]:
    """Find the run to which each outcome belongs. No run gets more than one.

    In order of precedence, that is a pending run with the same input; a run that already has the
    outcome, so that repeating a call adds nothing; the nearest pending run whose input rounds to
    the told one; and the nearest other run that the outcome supersedes or cannot change.

    Args:
        runs: All runs.
        X: `n x *input_shape` told inputs.
        outcomes: Their `n` outcomes.
        space: The search space, or None for a pool.

    Returns:
        `n` run ids, with None for an input that was not asked for.
    """
    run_ids: list[int | None] = [None] * len(X)
    if not runs:
        return run_ids
    neighbors = _find_matching_runs(runs, X, space)
    rules: list[Callable[[Run, bool, RunOutcome], bool]] = [
        lambda run, is_exact, outcome: run.is_pending and is_exact,
        lambda run, is_exact, outcome: (
            has_same_result(run, outcome)
            or (is_exact and outcome.failure_reason is not None and not run.is_pending)
        ),
        lambda run, is_exact, outcome: run.is_pending,
        lambda run, is_exact, outcome: not run.has_result or outcome.failure_reason is not None,
    ]
    assigned_ids: set[int] = set()
    for rule in rules:
        for row, outcome in enumerate(outcomes):
            for run, is_exact in neighbors[row] if run_ids[row] is None else ():
                if run.run_id not in assigned_ids and rule(run, is_exact, outcome):
                    run_ids[row] = run.run_id
                    assigned_ids.add(run.run_id)
                    break
    return run_ids


def check_run_ids_match(
    runs: Sequence[Run], X: Tensor, named_runs: Sequence[Run], space: SearchSpace | None
) -> None:
    """Raise a `ValueError` if an input is that of another pending run than the one named for it.

    Args:
        runs: All runs.
        X: `n x *input_shape` told inputs. They may differ from the inputs that were asked for.
        named_runs: The `n` runs that the user named.
        space: The search space, or None for a pool.
    """
    for row, neighbors in enumerate(_find_matching_runs(runs, X, space)):
        pending_ids = [run.run_id for run, _ in neighbors if run.is_pending]
        if pending_ids and all(run is not named_runs[row] for run, _ in neighbors):
            raise ValueError(
                f"Expected row {row} of X to be the input of run {named_runs[row].run_id}, got the "
                f"input of run {pending_ids[0]}. Pass `run_ids` in the order of X, or omit it."
            )


def has_same_result(run: Run, outcome: RunOutcome) -> bool:
    """Return whether `run` has the result of `outcome`, in the lower of their precisions."""
    if run.result is None or outcome.result is None or run.result.keys() != outcome.result.keys():
        return False
    return all(
        _are_equal(stored.values, told.values) and _are_equal(stored.coordinates, told.coordinates)
        for stored, told in zip(run.result.values(), outcome.result.values(), strict=True)
    )


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    first = first.squeeze()
    second = second.squeeze()
    if first.shape != second.shape or first.is_complex() != second.is_complex():
        return False
    dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    first = first.to(dtype)
    return torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)


def _find_matching_runs(
    runs: Sequence[Run], X: Tensor, space: SearchSpace | None
) -> list[list[tuple[Run, bool]]]:
    """List for each row of `X` the runs that may round to it, nearest first, and if exactly so."""
    known_X = torch.stack([run.x for run in runs]).flatten(1).double().nan_to_num()
    is_completed = torch.tensor([run.is_completed for run in runs], device=known_X.device)
    told_X = X.flatten(1).double().nan_to_num()
    ranges = _compute_local_ranges(told_X, known_X, space)
    neighbors = []
    for x, x_ranges in zip(told_X, ranges, strict=True):
        differences = (known_X - x).abs_()
        is_exact = (differences == 0).all(1)
        tolerance = _compute_rounding_tolerance(x, x_ranges)
        # An exact repeat of a completed input is not a converted copy of another input.
        if not bool((is_exact & is_completed).any()):
            tolerance = tolerance.maximum(_CONVERSION_FRACTION * x_ranges)
        indices = (differences <= tolerance).all(1).nonzero()[:, 0]
        distances = (differences[indices] / tolerance).nan_to_num().norm(dim=1)
        indices = indices[distances.argsort(stable=True)]
        matching_runs = [runs[index] for index in indices.tolist()]
        neighbors.append(list(zip(matching_runs, is_exact[indices].tolist(), strict=True)))
    return neighbors


def _compute_local_ranges(X: Tensor, known_X: Tensor, space: SearchSpace | None) -> Tensor:
    """Compute the `n x d` ranges of the parameters: linearised at `X` if log, and 0 if discrete."""
    if space is None:
        return (known_X.amax(0) - known_X.amin(0)).maximum(X.abs())
    lower, upper = space.bounds.to(X)
    ranges = torch.zeros_like(X)
    for column, parameter in enumerate(space.parameters):
        if isinstance(parameter, Real) and parameter.log:
            ranges[:, column] = X[:, column].abs() * (upper[column] / lower[column]).log()
        elif isinstance(parameter, Real):
            width = upper[column] - lower[column]
            ranges[:, column] = width.where(width > 0, X[:, column].abs())
    return ranges


def _compute_rounding_tolerance(x: Tensor, ranges: Tensor) -> Tensor:
    """Bound the `d` errors that `x` has if it went through decimal text or float32."""
    magnitude = x.abs()
    resolution = _FLOAT32_RESOLUTION * magnitude
    digit_indices = torch.arange(_FLOAT32_DIGIT_COUNT, device=x.device)[:, None]
    units = 10 ** (magnitude.where(magnitude > 0, 1).log10().floor() - digit_indices)
    is_multiple = (x - (x / units).round() * units).abs() <= resolution
    last_digit_unit = units.where(is_multiple, 0).amax(0)
    relative_limit = (_MAX_ROUNDING_FRACTION * magnitude).minimum(_MAX_RANGE_FRACTION * ranges)
    limit = relative_limit.maximum(_MAX_ROUNDING_FRACTION * ranges)
    return (last_digit_unit / 2).minimum(limit) + resolution.where(ranges > 0, 0)
