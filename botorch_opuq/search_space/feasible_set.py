"""The valid inputs of a simulator, and the conversions between their representations."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.search_space.constraints import ParameterConstraint, evaluate_constraints
from botorch_opuq.search_space.parameters import (
    FLOAT32_TOLERANCE,
    TEXT_TOLERANCE,
    Categorical,
    Parameter,
    ParameterValue,
    Real,
)

SimulatorArgument: TypeAlias = dict[str, ParameterValue] | Tensor | np.ndarray


@dataclass(frozen=True)
class FeasibleSet:
    """`d` parameters and their constraints.

    Input tensors `X` are in the user's units, with one column per parameter.

    Attributes:
        parameters: The parameters, in column order.
        names: Their names, or None for plain bounds.
        parameter_constraints: Functions of `to_argument(x)` that are at most 0 at a valid input.
        uses_tensors: Whether plain bounds were given as a tensor.
        dtype: The dtype of `bounds` and of generated inputs.
        device: Their device.
    """

    parameters: tuple[Parameter, ...]
    names: tuple[str, ...] | None = None
    parameter_constraints: tuple[ParameterConstraint, ...] = ()
    uses_tensors: bool = False
    dtype: torch.dtype = torch.float64
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    @property
    def dim(self) -> int:
        """The number of parameters, `d`."""
        return len(self.parameters)

    @property
    def labels(self) -> tuple[str, ...]:
        """`names`, or "x0", "x1", ... for plain bounds."""
        return self.names or tuple(f"x{index}" for index in range(self.dim))

    @property
    def bounds(self) -> Tensor:
        """The `2 x d` lower and upper bounds."""
        rows = list(zip(*(parameter.column_bounds for parameter in self.parameters), strict=True))
        return torch.tensor(rows, dtype=self.dtype, device=self.device)

    @property
    def continuous_indices(self) -> list[int]:
        """The columns of the `Real` parameters that are not fixed."""
        return [index for index, item in enumerate(self.parameters) if item.levels is None]

    @property
    def discrete_levels(self) -> dict[int, Sequence[float]]:
        """The valid entries of each column that has finitely many, and more than one."""
        levels = (parameter.levels or () for parameter in self.parameters)
        return {index: entries for index, entries in enumerate(levels) if len(entries) > 1}

    @property
    def combination_count(self) -> int:
        """The number of combinations of `discrete_levels`."""
        return math.prod(len(levels) for levels in self.discrete_levels.values())

    def to_parameters(self, x: Tensor) -> dict[str, ParameterValue]:
        """Convert one input of shape `d` to a dict of Python values, keyed by `labels`."""
        items = zip(self.labels, self.parameters, x.tolist(), strict=True)
        return {label: parameter.to_value(entry) for label, parameter, entry in items}

    def to_argument(self, x: Tensor) -> SimulatorArgument:
        """Convert one input of shape `d` to the argument of a simulator or a constraint."""
        if self.names is not None:
            return self.to_parameters(x)
        return x.detach().clone() if self.uses_tensors else x.numpy(force=True).copy()

    def encode(self, X: Tensor) -> Tensor:
        """Map `... x d` inputs to model features: logarithms, indicators, or the columns."""
        items = zip(self.parameters, X.unbind(-1), strict=True)
        return torch.cat([parameter.encode(column) for parameter, column in items], -1)

    def to_unit(self, X: Tensor) -> Tensor:
        """Map `... x d` inputs to float64 points of the unit cube."""
        items = zip(self.parameters, X.double().unbind(-1), strict=True)
        return torch.stack([parameter.to_unit(column) for parameter, column in items], -1)

    def from_unit(self, unit_X: Tensor) -> Tensor:
        """Map `... x d` points of the unit cube to float64 inputs, rounding discrete columns."""
        unit_X = unit_X.double()
        if self.names is None:
            lower, upper = self.bounds.to(unit_X)
            return lower.lerp(upper, unit_X)
        items = zip(self.parameters, unit_X.unbind(-1), strict=True)
        return torch.stack([parameter.from_unit(column) for parameter, column in items], -1)

    def decode(self, unit_X: Tensor) -> Tensor:
        """Apply `from_unit`, and convert to `dtype` so that the bounds hold despite rounding."""
        bounds = self.bounds
        return self.from_unit(unit_X).to(bounds).clamp(*bounds)

    def evaluate_constraints(self, X: Tensor) -> Tensor:
        """Return the `n x c` float64 constraint values of `n x d` inputs; NaN where undefined."""
        values = evaluate_constraints(self.parameter_constraints, map(self.to_argument, X))
        return torch.as_tensor(values, device=X.device)

    def contains(self, X: Tensor) -> Tensor:
        """Return the `n` Boolean mask of the valid rows of the `n x d` inputs `X`."""
        items = zip(self.parameters, X.unbind(-1), strict=True)
        is_valid = torch.stack([parameter.contains(column) for parameter, column in items]).all(0)
        if self.parameter_constraints:
            is_valid[is_valid.clone()] = (self.evaluate_constraints(X[is_valid]) <= 0).all(1)
        return is_valid

    def explain_violation(self, x: Tensor) -> str | None:
        """Describe why the input `x` of shape `d` is invalid, or return None if it is valid."""
        for label, parameter, entry in zip(self.labels, self.parameters, x, strict=True):
            if not parameter.contains(entry):
                return f"{label} = {float(entry)} is outside {parameter}"
        for index, constraint in enumerate(self.parameter_constraints):
            value = evaluate_constraints([constraint], [self.to_argument(x)]).max()
            if not value <= 0:
                return f"parameter_constraints[{index}] is {value:.3g} at {self.to_parameters(x)}"
        return None

    def match_inputs(self, x: Tensor, other_X: Tensor) -> Tensor:
        """Compare inputs up to a round trip through text or float32.

        Args:
            x: One input of shape `d`.
            other_X: `n x d` inputs.

        Returns:
            The `n` Boolean mask of the rows of `other_X` that match `x`.
        """
        scales = [
            _get_rounding_scale(parameter, entry)
            for parameter, entry in zip(self.parameters, x.tolist(), strict=True)
        ]
        tolerance = TEXT_TOLERANCE * x.new_tensor(scales) + FLOAT32_TOLERANCE * x.abs()
        return ((other_X - x).abs() <= tolerance).all(1)

    def fix_parameters(self, entries: Mapping[int, float]) -> Self:
        """Return the subspace in which the given columns have the given entries.

        It is meant for searching. Its `encode` differs if a categorical parameter is fixed.
        """
        parameters = list(self.parameters)
        for index, entry in entries.items():
            parameters[index] = _FixedParameter(entry, entry, parent=parameters[index])
        return replace(self, parameters=tuple(parameters))


@dataclass(frozen=True, kw_only=True)
class _FixedParameter(Real):
    """One column entry of the parameter `parent`."""

    parent: Parameter

    def to_value(self, entry: float) -> Any:
        return self.parent.to_value(entry)


def _get_rounding_scale(parameter: Parameter, entry: float) -> float:
    """Return the magnitude to which the rounding error of a column entry is proportional."""
    if not isinstance(parameter, Real):
        return abs(entry) if isinstance(parameter, Categorical) else 0.0
    return abs(entry) if parameter.log else parameter.upper - parameter.lower
