"""Conversion between the package's parameters and Ax's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

from ax.api.configs import ChoiceParameterConfig, DerivedParameterConfig, RangeParameterConfig
from ax.api.utils.instantiation.from_config import parameter_from_config
from ax.core.parameter import (
    EPS,
    ChoiceParameter,
    FixedParameter,
    ParameterType,
    RangeParameter,
)
from ax.core.parameter import Parameter as AxParameter
from ax.core.parameter_constraint import ParameterConstraint as AxParameterConstraint
from ax.core.search_space import SearchSpace as AxSearchSpace
from torch import Tensor

from botorch_opuq.ax.internals import NarrowRangeParameter
from botorch_opuq.search_space.constraints import ParameterConstraint
from botorch_opuq.search_space.parameters import Categorical, Integer, Parameter, Real
from botorch_opuq.search_space.space import as_search_space

ParameterConfig: TypeAlias = RangeParameterConfig | ChoiceParameterConfig | DerivedParameterConfig

# `RangeParameter` refuses a narrower range.
MIN_RANGE_WIDTH = 100 * EPS

_PARAMETER_TYPES = {
    frozenset({bool}): ParameterType.BOOL,
    frozenset({int}): ParameterType.INT,
    frozenset({float}): ParameterType.FLOAT,
    frozenset({int, float}): ParameterType.FLOAT,
    frozenset({str}): ParameterType.STRING,
}


class OrderedChoice(Categorical):
    """An ordered `ChoiceParameter`, which the model receives as a single number."""

    def encode(self, column: Tensor) -> Tensor:
        return column[..., None]

    def check_column(self, column: Tensor) -> None:
        """Accept values between the choices, which attached trials may have."""


class LogOrderedChoice(OrderedChoice):
    """An ordered `ChoiceParameter` that the model receives in log scale."""

    def encode(self, column: Tensor) -> Tensor:
        return column.log()[..., None]


def build_ax_space(
    parameters: Mapping[str, Parameter] | Sequence[ParameterConfig],
    parameter_constraints: Sequence[str | ParameterConstraint] | None,
) -> tuple[AxSearchSpace, list[ParameterConstraint]]:
    """Convert the arguments of `FieldClient.configure_experiment`, which have the same names.

    Returns:
        Ax's search space, with the constraints that are strings, and those that are callables.
    """
    if isinstance(parameters, Mapping):
        space = as_search_space(parameters)
        ax_parameters = list(map(convert_to_ax_parameter, space.labels, space.parameters))
    else:
        ax_parameters = [parameter_from_config(config) for config in parameters]
    inequalities, callables = split_constraints(parameter_constraints)
    return AxSearchSpace(ax_parameters, list(map(AxParameterConstraint, inequalities))), callables


def split_constraints(
    parameter_constraints: Sequence[str | ParameterConstraint] | None,
) -> tuple[list[str], list[ParameterConstraint]]:
    """Separate the strings in `parameter_constraints`, or a single constraint, from callables."""
    is_single = isinstance(parameter_constraints, str) or callable(parameter_constraints)
    items: list[Any] = [parameter_constraints] if is_single else list(parameter_constraints or ())
    if not all(isinstance(item, str) or callable(item) for item in items):
        raise TypeError(
            f"Expected strings and functions as parameter_constraints, got {items}. Write "
            "'a + b <= 1', or `lambda p: p['a'] + p['b'] - 1`."
        )
    return [item for item in items if isinstance(item, str)], list(filter(callable, items))


def convert_to_ax_parameter(name: str, parameter: Parameter) -> AxParameter:
    """Convert a `Real`, an `Integer` or a `Categorical` to the equivalent parameter of Ax.

    Args:
        name: The name of the parameter.
        parameter: The parameter.
    """
    if isinstance(parameter, Real | Integer) and parameter.lower < parameter.upper:
        is_narrow = parameter.upper - parameter.lower < MIN_RANGE_WIDTH
        parameter_class = NarrowRangeParameter if is_narrow else RangeParameter
        number_type = ParameterType.FLOAT if isinstance(parameter, Real) else ParameterType.INT
        return parameter_class(name, number_type, parameter.lower, parameter.upper, parameter.log)
    values = [parameter.to_value(float(level)) for level in parameter.levels or ()]
    value_type = _PARAMETER_TYPES.get(frozenset(map(type, values)))
    if value_type is None:
        raise ValueError(
            f"Expected the values of {name!r} to be all numbers, all strings or all Booleans, as "
            f"Ax requires, got {values}. Name each value by a string."
        )
    if len(values) == 1:
        return FixedParameter(name, value_type, values[0])
    is_numeric = value_type != ParameterType.STRING
    return ChoiceParameter(
        name, value_type, values, is_ordered=False, sort_values=is_numeric, log_scale=False
    )


def convert_from_ax_parameter(parameter: AxParameter) -> Parameter:
    """Convert `parameter`, a range, choice or fixed parameter of Ax, to the package's type."""
    if isinstance(parameter, RangeParameter):
        parameter_class = Integer if parameter.parameter_type == ParameterType.INT else Real
        return parameter_class(parameter.lower, parameter.upper, parameter.log_scale)
    if isinstance(parameter, ChoiceParameter):
        ordered_class = LogOrderedChoice if parameter.log_scale else OrderedChoice
        return (ordered_class if parameter.is_ordered else Categorical)(parameter.values)
    value = cast(FixedParameter, parameter).value
    return Real(value, value) if isinstance(value, float) else Categorical([value])
