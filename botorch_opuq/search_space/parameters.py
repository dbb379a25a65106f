"""The types of a simulator's parameters.

A parameter has three representations. Its *value* is what the simulator gets. Its *column* is the
number in an input tensor: the value itself or, for non-numeric categories, the category's index.
Its *unit coordinate* in [0, 1] is what the optimiser varies.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real as RealNumber
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

ParameterValue: TypeAlias = float | int | str | bool | None

# Empirical relative tolerances, for numbers that were rounded through text and through float32.
TEXT_TOLERANCE = 1e-5
FLOAT32_TOLERANCE = 1e-7


class Parameter(ABC):
    """The base class of `Real`, `Integer` and `Categorical`. Tensor methods are elementwise."""

    @property
    @abstractmethod
    def column_bounds(self) -> tuple[float, float]:
        """The smallest and the largest valid column entry."""

    @property
    @abstractmethod
    def levels(self) -> Sequence[float] | None:
        """All valid column entries, or None for a continuous parameter."""

    @abstractmethod
    def to_unit(self, column: Tensor) -> Tensor:
        """Map column entries to unit coordinates."""

    @abstractmethod
    def from_unit(self, unit_column: Tensor) -> Tensor:
        """Map unit coordinates to valid column entries."""

    @abstractmethod
    def contains(self, column: Tensor) -> Tensor:
        """Return a Boolean mask of the valid column entries."""

    @abstractmethod
    def encode(self, column: Tensor) -> Tensor:
        """Map `...` column entries to the `... x k` features that a model is trained on."""

    @abstractmethod
    def to_value(self, entry: float) -> ParameterValue:
        """Convert one column entry to the value that the simulator gets."""

    @abstractmethod
    def parse_values(self, values: Sequence[object]) -> list[float]:
        """Convert a user's values to column entries, or raise a `ValueError` or `TypeError`."""

    @abstractmethod
    def check_column(self, column: Tensor) -> None:
        """Raise a `ValueError` if `encode` is undefined for an entry of `column`."""


@dataclass(frozen=True)
class RangeParameter(Parameter):
    """A number between `lower` and `upper`, inclusive."""

    lower: float
    upper: float
    log: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "lower", self._parse_bound(self.lower))
        object.__setattr__(self, "upper", self._parse_bound(self.upper))
        object.__setattr__(self, "log", bool(self.log))
        if not -math.inf < self.lower <= self.upper < math.inf:
            raise ValueError(f"Expected finite bounds with lower <= upper, got {self}.")
        if self.log and self.lower <= 0:
            raise ValueError(
                f"Expected lower > 0 with log=True, got {self}. Pass the bounds themselves, not "
                "their logarithms."
            )

    @property
    def column_bounds(self) -> tuple[float, float]:
        return self.lower, self.upper

    def to_unit(self, column: Tensor) -> Tensor:
        start, end = self._get_scaled_interval()
        return (self.encode(column)[..., 0] - start) / (end - start or 1)

    def from_unit(self, unit_column: Tensor) -> Tensor:
        start, end = unit_column.new_tensor(self._get_scaled_interval())
        scaled_column = start.lerp(end, unit_column)
        return scaled_column.exp() if self.log else scaled_column

    def contains(self, column: Tensor) -> Tensor:
        return (column >= self.lower) & (column <= self.upper)

    def encode(self, column: Tensor) -> Tensor:
        return (column.log() if self.log else column)[..., None]

    def parse_values(self, values: Sequence[object]) -> list[float]:
        return [float(value) for value in values]  # type: ignore[arg-type]

    def check_column(self, column: Tensor) -> None:
        if self.log and bool((column <= 0).any()):
            raise ValueError(f"got {float(column.detach().min())}, which has no logarithm")

    def _parse_bound(self, bound: float) -> float:
        return float(bound)

    def _get_scaled_interval(self, padding: float = 0.0) -> tuple[float, float]:
        """Return the images of the unit coordinates 0 and 1, in log scale if `log`."""
        start = self.lower - padding
        end = self.upper + padding
        return (math.log(start), math.log(end)) if self.log else (start, end)


@dataclass(frozen=True)
class Real(RangeParameter):
    """A continuous parameter.

    Args:
        lower: The smallest value.
        upper: The largest value. If it equals `lower`, the parameter is fixed.
        log: Whether the parameter is searched and modelled in log scale.
    """

    @property
    def levels(self) -> Sequence[float] | None:
        return [self.lower] if self.lower == self.upper else None

    def from_unit(self, unit_column: Tensor) -> Tensor:
        column = super().from_unit(unit_column)
        if not self.log:
            return column
        # exp(log(bound)) differs from the bound by rounding. The correction keeps the gradient.
        exact_column = column.clamp(self.lower, self.upper)
        exact_column = exact_column.where(unit_column > 0, self.lower)
        exact_column = exact_column.where(unit_column < 1, self.upper)
        return exact_column.detach() + (column - column.detach())

    def to_value(self, entry: float) -> float:
        return entry


@dataclass(frozen=True)
class Integer(RangeParameter):
    """An integer parameter.

    Args:
        lower: The smallest value.
        upper: The largest value, inclusive.
        log: Whether the parameter is searched and modelled in log scale.
    """

    @property
    def levels(self) -> Sequence[float]:
        return range(int(self.lower), int(self.upper) + 1)

    def from_unit(self, unit_column: Tensor) -> Tensor:
        # Adding zero turns the -0.0 that rounding can produce into 0.0.
        return super().from_unit(unit_column).round().clamp(self.lower, self.upper) + 0.0

    def contains(self, column: Tensor) -> Tensor:
        return super().contains(column) & (column == column.round())

    def to_value(self, entry: float) -> float:
        return int(entry) if entry.is_integer() else entry

    def _parse_bound(self, bound: float) -> int:
        if not float(bound).is_integer():
            raise ValueError(f"Expected integer bounds, got {self}. Use Real for other numbers.")
        return int(bound)

    def _get_scaled_interval(self, padding: float = 0.5) -> tuple[float, float]:
        return super()._get_scaled_interval(padding)


@dataclass(frozen=True, init=False)
class Categorical(Parameter):
    """A choice among unordered values.

    Args:
        values: Distinct strings, numbers, Booleans or None. In an input tensor, a category is its
            own value if all are numbers, and otherwise its index.
    """

    values: tuple[ParameterValue, ...]

    def __init__(self, values: Iterable[ParameterValue]) -> None:
        # The iteration order of a set differs between processes.
        items = sorted(values, key=str) if isinstance(values, set | frozenset) else values
        categories = tuple(item.item() if isinstance(item, np.generic) else item for item in items)
        is_plain_data = all(isinstance(item, str | int | float | None) for item in categories)
        if isinstance(values, str) or not categories or not is_plain_data:
            raise ValueError(
                f"Expected a non-empty list of strings, numbers, Booleans or None as values, got "
                f"{values!r}. Name other objects by strings, and look them up in the simulator."
            )
        if len(set(categories)) < len(categories) or any(item != item for item in categories):
            raise ValueError(f"Expected distinct values other than NaN, got {list(categories)}.")
        object.__setattr__(self, "values", categories)

    @property
    def is_numeric(self) -> bool:
        """Whether a category's column entry is its value rather than its index."""
        return all(isinstance(value, RealNumber) for value in self.values)

    @property
    def column_bounds(self) -> tuple[float, float]:
        return min(self.levels), max(self.levels)

    @property
    def levels(self) -> Sequence[float]:
        if self.is_numeric:
            return [float(value) for value in self.values]  # type: ignore[arg-type]
        return range(len(self.values))

    def to_unit(self, column: Tensor) -> Tensor:
        return (self._find_nearest_indices(column).to(column) + 0.5) / len(self.values)

    def from_unit(self, unit_column: Tensor) -> Tensor:
        indices = (unit_column * len(self.values)).long().clamp(0, len(self.values) - 1)
        return unit_column.new_tensor(self.levels)[indices]

    def contains(self, column: Tensor) -> Tensor:
        levels = column.new_tensor(self.levels)
        return torch.isclose(column[..., None], levels, rtol=TEXT_TOLERANCE, atol=0).any(-1)

    def encode(self, column: Tensor) -> Tensor:
        # Of two categories, the second indicator determines the first.
        first_index = int(len(self.values) == 2)
        indices = torch.arange(first_index, len(self.values), device=column.device)
        return (self._find_nearest_indices(column)[..., None] == indices).to(column)

    def to_value(self, entry: float) -> ParameterValue:
        distances = [abs(level - entry) for level in self.levels]
        return self.values[distances.index(min(distances))]

    def parse_values(self, values: Sequence[object]) -> list[float]:
        if self.is_numeric:
            return [float(value) for value in values]  # type: ignore[arg-type]
        return [self._find_index(value) for value in values]

    def check_column(self, column: Tensor) -> None:
        invalid_entries = column[~self.contains(column)]
        if len(invalid_entries):
            raise ValueError(
                f"got {float(invalid_entries.detach()[0])}, which is none of {list(self.levels)}"
            )

    def _find_index(self, value: object) -> int:
        """Find a category, also if a text file has changed its type, as from "6061" to 6061."""
        category = None if value != value else value  # pandas stores None as NaN.
        if category in self.values:
            return self.values.index(category)
        parsed_values = [_parse_text(item) for item in self.values]
        if parsed_values.count(_parse_text(category)) != 1:
            raise ValueError(f"got the unknown category {category!r}")
        return parsed_values.index(_parse_text(category))

    def _find_nearest_indices(self, column: Tensor) -> Tensor:
        return (column[..., None] - column.new_tensor(self.levels)).abs().argmin(-1)


def _parse_text(value: object) -> float | str | None:
    """Convert a value to what remains of it in a CSV file: a number, text, or None if empty."""
    try:
        return float(str(value))
    except ValueError:
        return None if value is None or value in ("", "None") else str(value)
