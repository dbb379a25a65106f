"""Evaluation of a user's parameter constraints, which are arbitrary Python functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

ParameterConstraint: TypeAlias = Callable[[Any], Any]


def evaluate_constraints(
    constraints: Sequence[ParameterConstraint], arguments: Iterable[object]
) -> np.ndarray:
    """Call every constraint on every argument.

    Args:
        constraints: Functions that return a number or an array of numbers.
        arguments: `n` simulator arguments.

    Returns:
        The `n x c` values. A row is NaN where a constraint is mathematically undefined.
    """
    with np.errstate(all="ignore"):
        rows = [_evaluate_row(constraints, argument) for argument in arguments]
    values = np.full((len(rows), max([1, *map(len, rows)])), np.nan)
    for index, row in enumerate(rows):
        values[index, : len(row)] = row
    return values


def _evaluate_row(constraints: Sequence[ParameterConstraint], argument: object) -> list[float]:
    row: list[float] = []
    for index, constraint in enumerate(constraints):
        try:
            value = constraint(argument)
        except (ArithmeticError, ValueError):
            # `math` raises these where NumPy returns NaN. The sampler reports a persistent error.
            return []
        values = np.ravel(value.tolist() if isinstance(value, Tensor) else value)
        if values.dtype.kind == "c":
            return []
        if values.dtype.kind not in "fiu":
            raise TypeError(
                f"Expected parameter_constraints[{index}] to return a number that is at most 0 at "
                f"a valid input, got {value!r}. Write a <= b as a - b."
            )
        row.extend(values.tolist())
    return row
