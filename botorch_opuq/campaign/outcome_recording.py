"""Recording of the outcomes that a user passes to `tell` and `fail`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from torch import Tensor

from botorch_opuq.campaign.run import Run, RunOutcome
from botorch_opuq.campaign.run_log import RunLog
from botorch_opuq.campaign.run_matching import check_run_ids_match, match_outcomes_to_runs
from botorch_opuq.fields.observation import Field
from botorch_opuq.fields.results import parse_results
from botorch_opuq.search_space.space import SearchSpace

RunIds: TypeAlias = int | Iterable[int]
"""One run id, or several."""


def parse_run_ids(run_ids: RunIds) -> list[int]:
    """Convert one integer, or a collection or array of distinct ones, to a list."""
    values: Any = run_ids.tolist() if hasattr(run_ids, "tolist") else run_ids
    values = list(values) if isinstance(values, Iterable) else [values]
    if not all(hasattr(value, "__index__") and not isinstance(value, bool) for value in values):
        raise TypeError(
            f"Expected integers as `run_ids`, got {str(values)[:80]}. Take them from `pending_ids` "
            "or `to_dataframe()`."
        )
    parsed_ids = [operator.index(value) for value in values]
    if len(set(parsed_ids)) < len(parsed_ids):
        raise ValueError(f"Expected distinct `run_ids`, got {parsed_ids}. Name each run once.")
    return parsed_ids


def parse_outcomes(Y: Any, X: Any, inputs: Tensor) -> list[RunOutcome]:
    """Parse one result per input.

    Args:
        Y: A batch of results, or one result if `X` has no batch axis or `Y` cannot be a batch.
        X: The inputs as the user passed them.
        inputs: The `n x *input_shape` parsed inputs.
    """
    is_unbatched = len(inputs) == 1 and (_is_unbatched(X, inputs.ndim - 1) or _is_one_result(Y))
    results = parse_results([Y]) if is_unbatched else parse_results(Y, X)
    if len(results) != len(inputs):
        raise ValueError(
            f"Expected one field for each of the {len(inputs)} inputs in Y, got {len(results)}. "
            "Put the runs on the first axis, or pass a list with one result per run."
        )
    return [RunOutcome.from_result(result) for result in results]


def record_outcomes(
    run_log: RunLog,
    X: Tensor,
    outcomes: Sequence[RunOutcome],
    run_ids: RunIds | None,
    space: SearchSpace | None,
) -> list[Run]:
    """Store each outcome with the run to which it belongs, in one transaction.

    Args:
        run_log: The campaign's runs.
        X: The `n x *input_shape` inputs that were simulated.
        outcomes: Their `n` outcomes.
        run_ids: Their `n` runs, or None to find them by their inputs.
        space: The search space, or None for a pool.

    Returns:
        The `n` runs.
    """
    named_ids = None if run_ids is None else parse_run_ids(run_ids)
    if named_ids is not None and len(named_ids) != len(X):
        raise ValueError(
            f"Expected one of `run_ids` for each of the {len(X)} inputs, got {len(named_ids)}. "
            "Pass the ids of the rows of X only."
        )
    with run_log.open_transaction() as runs_by_id:
        runs = run_log.get_runs(sorted(runs_by_id))
        matched_ids: Sequence[int | None]
        if named_ids is None:
            matched_ids = match_outcomes_to_runs(runs, X, outcomes, space)
        else:
            check_run_ids_match(runs, X, run_log.get_runs(named_ids), space)
            matched_ids = named_ids
        return [
            run_log.put_outcome(run_id, x, outcome)
            for run_id, x, outcome in zip(matched_ids, X, outcomes, strict=True)
        ]


def _is_unbatched(X: Any, input_ndim: int) -> bool:
    """Return whether `X`, which holds one input, lacks a batch axis."""
    if isinstance(X, Mapping):
        return not any(np.ndim(value) for value in X.values())
    if isinstance(X, list | tuple):
        is_labelled_row = isinstance(X[0], Mapping | pd.Series)
        return not is_labelled_row and input_ndim > 0 and _is_unbatched(X[0], input_ndim - 1)
    has_named_fields = getattr(getattr(X, "dtype", None), "names", None) is not None
    return getattr(X, "ndim", 0) + has_named_fields <= input_ndim


def _is_one_result(Y: Any) -> bool:
    """Return whether `Y` has a part without a batch axis: a number, or a `Field` of one channel."""
    if isinstance(Y, Mapping):
        return any(map(_is_one_result, Y.values()))
    if isinstance(Y, Field):
        return Y.values.ndim == 1
    return Y is None or isinstance(Y, Number) or getattr(Y, "ndim", None) == 0
