"""Search spaces, as users declare them and as files store them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.search_space.constraints import ParameterConstraint
from botorch_opuq.search_space.feasible_set import FeasibleSet
from botorch_opuq.search_space.labels import read_columns
from botorch_opuq.search_space.parameters import (
    Categorical,
    Integer,
    Parameter,
    Real,
)
from botorch_opuq.search_space.sampling import sample_design
from botorch_opuq.utils.validation import ArrayLike, as_bounds, as_tensor

_PARAMETER_TYPES: dict[str, Callable[..., Parameter]] = {
    "Real": Real,
    "Integer": Integer,
    "Categorical": Categorical,
}


class SearchSpace(FeasibleSet):
    """A feasible set that parses, samples and describes its inputs; see `as_search_space`."""

    def parse_inputs(self, X: Any, name: str = "X") -> Tensor:
        """Convert a user's inputs to a tensor. They may lie outside the bounds.

        Args:
            X: Labelled inputs (see `read_columns`), which are aligned by name, or an array whose
                last dimension follows the order of `parameters`.
            name: The argument name for error messages.

        Returns:
            `... x d` inputs with at least two dimensions.
        """
        columns = read_columns(X, self.labels)
        if columns is not None and self.names is None and set(columns) != set(self.labels):
            if isinstance(X, Mapping) or len(columns) != self.dim:
                raise ValueError(
                    f"Expected an array with {self.dim} columns as {name}, got the labels "
                    f"{list(columns)}. To name the parameters, pass a dict of Real as the bounds."
                )
            columns = dict(zip(self.labels, columns.values(), strict=True))
        if columns is None and self.names is not None and _has_object_entries(X):
            rows = np.atleast_2d(np.asarray(X, dtype=object))
            self._check_width(rows.shape, name)
            columns = dict(zip(self.names, rows.T.tolist(), strict=True))
        inputs = as_tensor(X, name) if columns is None else self._stack_columns(columns, name)
        if inputs.ndim < 2:
            is_column = self.dim == 1 or not inputs.numel()
            inputs = inputs.reshape(-1, self.dim) if is_column else inputs.reshape(1, -1)
        self._check_width(inputs.shape, name)
        for index, parameter in enumerate(self.parameters):
            self._convert_column(index, name, parameter.check_column, inputs[..., index])
        return inputs

    def sample(
        self, count: int, seed: int = 0, skip_count: int = 0, excluded_X: Tensor | None = None
    ) -> Tensor:
        """Sample a space-filling design of distinct, valid inputs.

        Args:
            count: The number of inputs.
            seed: Determines the design.
            skip_count: The number of inputs already drawn from it.
            excluded_X: `k x d` inputs that must not be repeated.

        Returns:
            `count x d` inputs, or fewer if the space is exhausted.
        """
        return sample_design(self, count, seed, skip_count, excluded_X)

    def to_description(self) -> dict[str, object]:
        """Return the parameters as JSON data. Constraints are code, and are omitted."""
        if self.names is None:
            return {"bounds": self.bounds.tolist()}
        descriptions = []
        for name, parameter in zip(self.names, self.parameters, strict=True):
            fields = asdict(parameter)  # type: ignore[call-overload]
            if isinstance(parameter, Categorical):
                fields = {"values": list(parameter.values)}
            descriptions.append({"name": name, "type": type(parameter).__name__, **fields})
        return {"parameters": descriptions}

    @staticmethod
    def from_description(description: Mapping[str, Any]) -> SearchSpace:
        """Invert `to_description`."""
        if "bounds" in description:
            return SearchSpace(tuple(map(Real, *description["bounds"])))
        parameters = {}
        for fields in map(dict, description["parameters"]):
            name = fields.pop("name")
            parameters[name] = _PARAMETER_TYPES[fields.pop("type")](**fields)
        return as_search_space(parameters)

    def _stack_columns(self, columns: dict[str, list], name: str) -> Tensor:
        if set(columns) != set(self.labels):
            missing_labels = [label for label in self.labels if label not in columns]
            unknown_labels = [label for label in columns if label not in self.labels]
            raise ValueError(
                f"Expected the parameters {list(self.labels)} in {name}, got {list(columns)} "
                f"(missing: {missing_labels}, unknown: {unknown_labels}). Pass exactly those."
            )
        entries = [
            self._convert_column(index, name, parameter.parse_values, columns[self.labels[index]])
            for index, parameter in enumerate(self.parameters)
        ]
        return torch.tensor(entries, dtype=torch.float64, device=self.device).T.contiguous()

    def _convert_column(self, index: int, name: str, convert: Callable, column: object) -> Any:
        """Call `convert(column)`, and name the parameter `index` in its errors."""
        try:
            return convert(column)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Expected values of {self.parameters[index]} for {self.labels[index]!r} in "
                f"{name}: {error}."
            ) from error

    def _check_width(self, shape: Sequence[int], name: str) -> None:
        if shape[-1] != self.dim:
            raise ValueError(
                f"Expected {name} of shape n x {self.dim}, with the columns {list(self.labels)}, "
                f"got shape {tuple(shape)}."
            )


SearchSpaceLike: TypeAlias = SearchSpace | Mapping[str, Parameter] | ArrayLike


def as_search_space(
    bounds: SearchSpaceLike,
    parameter_constraints: Iterable[ParameterConstraint] | ParameterConstraint = (),
) -> SearchSpace:
    """Convert and validate a search space.

    Args:
        bounds: A dict of `Real`, `Integer` and `Categorical` by name, or `2 x d` lower and upper
            bounds. A DataFrame of bounds names the parameters by its columns.
        parameter_constraints: Functions of the simulator's argument that return a number, or an
            array of numbers, of at most 0 at a valid input.
    """
    space = bounds if isinstance(bounds, SearchSpace) else _parse_bounds(bounds)
    if not isinstance(parameter_constraints, Iterable) or isinstance(parameter_constraints, str):
        parameter_constraints = [parameter_constraints]
    constraints = (*space.parameter_constraints, *parameter_constraints)
    if not all(map(callable, constraints)):
        raise TypeError(
            f"Expected functions as parameter_constraints, got {list(constraints)}. Write "
            "a + b <= 1 as `lambda p: p['a'] + p['b'] - 1`."
        )
    return replace(space, parameter_constraints=constraints)


def infer_search_space(X: Any) -> SearchSpace | None:
    """Build the smallest named space that contains labelled inputs.

    Args:
        X: Inputs; see `read_columns`.

    Returns:
        A space with a `Categorical` per column of strings or Booleans, an `Integer` per column of
        integers and a `Real` per other column; or None if `X` has no labels.
    """
    columns = read_columns(X)
    if columns is None:
        return None
    parameters: dict[str, Parameter] = {}
    for name, values in columns.items():
        if any(isinstance(value, str) for value in values):
            parameters[name] = Categorical({value if value == value else None for value in values})
            continue
        if values and all(isinstance(value, bool) for value in values):
            parameters[name] = Categorical([False, True])
            continue
        column = as_tensor(values, f"the input column {name!r}")
        if column.ndim != 1 or not len(column) or not bool(column.isfinite().all()):
            raise ValueError(
                f"Expected one finite number per run in the input column {name!r}, got shape "
                f"{tuple(column.shape)} with {int((~column.isfinite()).sum())} NaN or infinite "
                "values. Drop the incomplete rows, and pass function inputs as an array."
            )
        parameter_type = Integer if all(isinstance(value, int) for value in values) else Real
        parameters[name] = parameter_type(float(column.min()), float(column.max()))
    return as_search_space(parameters)


def _parse_bounds(bounds: Any) -> SearchSpace:
    if isinstance(bounds, Mapping):
        has_string_keys = all(isinstance(name, str) for name in bounds)
        has_parameter_values = all(isinstance(value, Parameter) for value in bounds.values())
        if not (bounds and has_string_keys and has_parameter_values):
            raise TypeError(
                f"Expected a non-empty dict from names to parameters as bounds, got {bounds}. "
                "Declare each as Real(lower, upper), Integer(lower, upper) or Categorical(values)."
            )
        return SearchSpace(tuple(bounds.values()), tuple(bounds))
    tensor = as_bounds(bounds).detach()
    columns = read_columns(bounds)
    return SearchSpace(
        tuple(map(Real, *tensor.tolist())),
        names=None if columns is None else tuple(columns),
        uses_tensors=isinstance(bounds, Tensor),
        dtype=tensor.dtype,
        device=tensor.device,
    )


def _has_object_entries(X: Any) -> bool:
    """Whether unlabelled inputs hold strings or None, and so list values instead of entries."""
    if isinstance(X, list | tuple):
        return any(item is None or _has_object_entries(item) for item in X)
    return not isinstance(X, Tensor) and np.asarray(X).dtype.kind in "OU"
