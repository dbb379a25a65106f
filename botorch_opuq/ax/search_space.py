"""The search space of an Ax experiment, as the package's `SearchSpace`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from ax.core.observation import ObservationFeatures
from ax.core.parameter import (
    ChoiceParameter,
    DerivedParameter,
    FixedParameter,
    ParameterType,
    RangeParameter,
)
from ax.core.parameter_constraint import ParameterConstraint as AxParameterConstraint
from ax.core.search_space import SearchSpace as AxSearchSpace
from torch import Tensor

from botorch_opuq.ax.parameters import convert_from_ax_parameter
from botorch_opuq.search_space.constraints import ParameterConstraint
from botorch_opuq.search_space.parameters import ParameterValue
from botorch_opuq.search_space.space import SearchSpace


@dataclass(frozen=True)
class ExperimentSpace(SearchSpace):
    """A `SearchSpace` whose dicts of parameters also hold Ax's fixed and derived parameters.

    Attributes:
        ax_space: The same search space in Ax's terms, without the constraints that are callables.
    """

    ax_space: AxSearchSpace = field(kw_only=True, compare=False)

    @classmethod
    def from_ax_space(
        cls,
        ax_space: AxSearchSpace,
        parameter_constraints: Sequence[ParameterConstraint],
        has_fixed_columns: bool,
    ) -> ExperimentSpace:
        """Convert a search space of Ax.

        Args:
            ax_space: The search space, with its linear constraints.
            parameter_constraints: Further constraints, as functions of the dict of parameters.
            has_fixed_columns: Whether input tensors have a column for each fixed parameter.
        """
        parameters = {
            name: convert_from_ax_parameter(parameter)
            for name, parameter in ax_space.parameters.items()
            if not isinstance(parameter, DerivedParameter)
            and (has_fixed_columns or not isinstance(parameter, FixedParameter))
        }
        linear_constraints = [
            partial(_evaluate_linear_constraint, constraint)
            for constraint in ax_space.parameter_constraints
        ]
        return cls(
            tuple(parameters.values()),
            tuple(parameters),
            (*parameter_constraints, *linear_constraints),
            ax_space=ax_space,
        )

    def to_parameters(self, x: Tensor) -> dict[str, ParameterValue]:
        """Convert one input of shape `d` to the values of all parameters of `ax_space`."""
        return self.complete_parameters(super().to_parameters(x))

    def complete_parameters(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add the fixed and derived parameters to `values`, which may hold batches as tensors."""
        values = dict(values)
        if len(values) == len(self.ax_space.parameters):
            return values
        for name, parameter in self.ax_space.nontunable_parameters.items():
            if isinstance(parameter, DerivedParameter):
                values[name] = _compute_derived_value(parameter, values)
            else:
                values[name] = parameter.value
        return {name: values[name] for name in self.ax_space.parameters}

    def to_points(self, X: Tensor) -> list[ObservationFeatures]:
        """Convert `n x d` inputs to Ax's points, which omit the inactive dependent parameters."""
        points = [ObservationFeatures(self.to_parameters(x)) for x in X]
        if not self.ax_space.is_hierarchical:
            return points
        return [self.ax_space.cast_observation_features(point) for point in points]

    def parse_points(self, points: Iterable[ObservationFeatures]) -> Tensor:
        """Invert `to_points`, giving `n x d` inputs on `device`."""
        if self.ax_space.is_hierarchical:
            points = [self.ax_space.flatten_observation_features(p.clone(), True) for p in points]
        rows = [{name: point.parameters[name] for name in self.labels} for point in points]
        return self.parse_inputs(rows, "points") if rows else self.bounds[:0]

    def fix_features(self, fixed_features: ObservationFeatures | None) -> ExperimentSpace:
        """Return the subspace with the values of `fixed_features` and of disabled parameters."""
        point = self.ax_space.get_disabled_parameter_fixed_features(fixed_features)
        values = {} if point is None else point.parameters
        if unknown_names := sorted(values.keys() - self.ax_space.parameters.keys()):
            raise ValueError(
                f"Expected fixed_parameters among {list(self.ax_space.parameters)}, got "
                f"{unknown_names}. Correct the names."
            )
        entries = {
            index: self.parameters[index].parse_values([values[name]])[0]
            for index, name in enumerate(self.labels)
            if name in values
        }
        return cast(ExperimentSpace, self.fix_parameters(entries))


@dataclass(frozen=True)
class InputTransform:
    """Converts between inputs in the user's units and Ax's transformed inputs, differentiably.

    Ax drops the fixed parameters, and takes the decimal logarithm of those in log scale.

    Attributes:
        space: The search space, with `d` columns.
        ax_names: The names of the `j` columns of the transformed inputs.
    """

    space: ExperimentSpace
    ax_names: Sequence[str]

    def transform(self, X: Tensor) -> Tensor:
        """Map `... x d` inputs to `... x j` transformed inputs."""
        columns = dict(zip(self.space.labels, X.unbind(-1), strict=True))
        return torch.stack(
            [columns[n].log10() if self._is_log_scale(n) else columns[n] for n in self.ax_names], -1
        )

    def untransform(self, ax_X: Tensor) -> Tensor:
        """Invert `transform`."""
        columns = {
            name: 10**column if self._is_log_scale(name) else column
            for name, column in zip(self.ax_names, ax_X.unbind(-1), strict=True)
        }
        for name, parameter in zip(self.space.labels, self.space.parameters, strict=True):
            if name not in columns:
                columns[name] = torch.full_like(ax_X[..., 0], parameter.column_bounds[0])
        return torch.stack([columns[name] for name in self.space.labels], -1)

    def _is_log_scale(self, name: str) -> bool:
        return cast(RangeParameter | ChoiceParameter, self.space.ax_space[name]).log_scale


def _compute_derived_value(parameter: DerivedParameter, values: dict[str, Any]) -> Any:
    weights = parameter.parameter_names_to_weights
    if not any(isinstance(values[name], Tensor) for name in weights):
        return parameter.compute(values)
    terms = (weight * values[name] for name, weight in weights.items())
    value = cast(Tensor, sum(terms, parameter.intercept))
    return value.trunc() if parameter.parameter_type == ParameterType.INT else value


def _evaluate_linear_constraint(
    constraint: AxParameterConstraint, values: Mapping[str, Any]
) -> float:
    terms = (weight * values[name] for name, weight in constraint.constraint_dict.items())
    residual = sum(terms) - constraint.bound
    return abs(residual) if constraint.is_equality else residual
