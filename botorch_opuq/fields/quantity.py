"""The `Quantity` base class, with its arithmetic, constraints and evaluation on observed runs."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_opuq.fields.functionals import OPERATIONS, Functional, Operator, combine_functionals
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.observed_run import ObservedRun
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.fields.output_schema import (
    DomainLike,
    OutputSchema,
    RequiredOutputs,
    merge_required_outputs,
)
from botorch_opuq.fields.results import ArrayResults, parse_result, parse_results
from botorch_opuq.fields.user_functionals import (
    CallableFunctional,
    ParameterDecoder,
    SubclassFunctional,
)
from botorch_opuq.utils.autograd import disable_inference_mode
from botorch_opuq.utils.validation import as_tensor


class Quantity(ABC):
    """A scalar function of one run's outputs.

    Quantities combine with each other and with numbers by `+`, `-`, `*`, `/` and `**`.
    `quantity <= limit` and `quantity >= limit` are `Constraint`s.
    """

    # Makes NumPy scalars defer to the reflected operators.
    __array_ufunc__ = None

    @abstractmethod
    def bind(self, layout: Any) -> Callable[[Tensor], Tensor]:
        """Specialise the quantity to a layout.

        Args:
            layout: The `Layout` of one real, unnamed field, and otherwise an `OutputLayout`. Both
                have `size` and `unflatten`.

        Returns:
            A function from `... x m` flat values to `...` values.
        """

    @property
    def needs_parameters(self) -> bool:
        """Whether the value depends on the run's parameters as well as on its outputs."""
        return False

    def get_required_outputs(self) -> RequiredOutputs:
        """Get the names of the outputs that the quantity reads, each with any target's shape."""
        return {}

    def evaluate(self, Y: Any, domain: DomainLike = None, parameters: Any = None) -> Tensor:
        """Evaluate the quantity on the results of runs.

        Args:
            Y: `n x [channels] x *grid` fields, or any other batch of results.
            domain: Their domain. For vectors, it defaults to a uniform grid on [0, 1].
            parameters: The runs' `n x d` inputs, or their parameters as a list of dicts or a
                DataFrame. Only a function of (outputs, parameters) needs them.

        Returns:
            `n` values; NaN for a run that lacks a value that the quantity needs.
        """
        results = parse_results(Y, parameters)
        schema = OutputSchema.infer(results, domain)
        if schema is None:
            raise ValueError("Expected Y to have one or more runs, got none.")
        if isinstance(results, ArrayResults) and not self.needs_parameters:
            fields = as_tensor(results.array, "Y", allow_complex=True)
            if fields.ndim < 2:
                raise ValueError(
                    f"Expected Y to have one field per row, got shape {tuple(fields.shape)}. "
                    "For a single field, pass Y[None]."
                )
            schema.align(results[0])
            layout = OutputLayout.from_schema(schema)
            values = layout.flatten(fields)
            if bool(values.isfinite().all()):
                return bind_quantity(self, layout)(values)
        if isinstance(parameters, Mapping | pd.DataFrame):
            parameters = pd.DataFrame(parameters).to_dict("records")
        rows = [None] * len(results) if parameters is None else parameters
        runs = (ObservedRun(run, schema, row) for run, row in zip(results, rows, strict=True))
        return torch.stack([evaluate_observed_run(self, run) for run in runs])

    def evaluate_result(
        self, result: object, parameters: Any = None, domain: DomainLike | OutputSchema = None
    ) -> float:
        """Evaluate the quantity on one run's own points.

        Args:
            result: What the simulator returned.
            parameters: The run's parameters by name, or its `d` inputs.
            domain: The domain, or the schema of all runs, which also knows where runs should end.

        Returns:
            The value; NaN if the run lacks a value that the quantity needs.
        """
        parsed = parse_result(result)
        schema = (
            domain if isinstance(domain, OutputSchema) else OutputSchema.infer([parsed], domain)
        )
        assert schema is not None
        with torch.no_grad():
            return float(evaluate_observed_run(self, ObservedRun(parsed, schema, parameters)))

    def __neg__(self) -> Quantity:
        return NegatedQuantity(self)

    def __add__(self, other: Operand) -> Quantity:
        return CombinedQuantity("+", self, _as_operand(other))

    def __radd__(self, other: Operand) -> Quantity:
        return CombinedQuantity("+", _as_operand(other), self)

    def __sub__(self, other: Operand) -> Quantity:
        return CombinedQuantity("-", self, _as_operand(other))

    def __rsub__(self, other: Operand) -> Quantity:
        return CombinedQuantity("-", _as_operand(other), self)

    def __mul__(self, other: Operand) -> Quantity:
        return CombinedQuantity("*", self, _as_operand(other))

    def __rmul__(self, other: Operand) -> Quantity:
        return CombinedQuantity("*", _as_operand(other), self)

    def __truediv__(self, other: Operand) -> Quantity:
        divisor = _as_operand(other)
        if divisor == 0:
            raise ZeroDivisionError("Expected a non-zero divisor for a quantity, got 0.")
        return CombinedQuantity("/", self, divisor)

    def __rtruediv__(self, other: Operand) -> Quantity:
        return CombinedQuantity("/", _as_operand(other), self)

    def __pow__(self, exponent: float) -> Quantity:
        return CombinedQuantity("**", self, _as_operand(exponent))

    def __le__(self, limit: Operand) -> Constraint:
        return (
            Constraint(self - limit) if _is_quantity(limit) else Constraint(self, _to_float(limit))
        )

    def __ge__(self, limit: Operand) -> Constraint:
        if _is_quantity(limit):
            return Constraint(self.__rsub__(limit))
        return Constraint(-self, -_to_float(limit), is_negated=True)


QuantityLike: TypeAlias = Quantity | Callable[..., Any]
"""A `Quantity`, or a function from one run's `(outputs)` or `(outputs, parameters)` to a number."""

Operand: TypeAlias = QuantityLike | float


@dataclass(frozen=True)
class Constraint:
    """An outcome constraint, usually written `quantity <= limit` or `quantity >= limit`.

    Attributes:
        quantity: The constrained quantity.
        limit: Its largest feasible value.
        is_negated: Whether both are the negatives of what the user wrote, as after `>=`.
    """

    quantity: QuantityLike
    limit: float = 0.0
    is_negated: bool = field(default=False, compare=False, repr=False, kw_only=True)

    def __bool__(self) -> bool:
        raise TypeError(
            "Expected a one-sided constraint, got a chained comparison or a truth test. For a "
            "range, pass two constraints."
        )


class BuiltinQuantity(Quantity):
    """A quantity that binds to named outputs, and knows which values of a run it needs."""

    @abstractmethod
    def build_functional(
        self, layout: OutputLayout, search_space: ParameterDecoder | None = None
    ) -> Functional:
        """Specialise the quantity to a layout and to the names of the inputs."""

    def bind(self, layout: Layout | OutputLayout) -> Functional:
        return self.build_functional(OutputLayout.from_layout(layout))

    def evaluate_run(self, run: ObservedRun) -> Tensor:
        """Compute the scalar value of one observed run."""
        layout, values = run.on_own_points
        return self.build_functional(layout)(values)


@dataclass(frozen=True)
class NegatedQuantity(BuiltinQuantity):
    """The result of `-quantity`."""

    quantity: Quantity

    @property
    def needs_parameters(self) -> bool:
        return self.quantity.needs_parameters

    def get_required_outputs(self) -> RequiredOutputs:
        return self.quantity.get_required_outputs()

    def build_functional(
        self, layout: OutputLayout, search_space: ParameterDecoder | None = None
    ) -> Functional:
        return combine_functionals("*", bind_quantity(self.quantity, layout, search_space), -1.0)

    def evaluate_run(self, run: ObservedRun) -> Tensor:
        return -evaluate_observed_run(self.quantity, run)


@dataclass(frozen=True)
class CombinedQuantity(BuiltinQuantity):
    """The result of arithmetic on two quantities, or on a quantity and a number."""

    operator: Operator
    left: Quantity | float
    right: Quantity | float

    @property
    def quantities(self) -> list[Quantity]:
        """The operands that are not numbers."""
        return [operand for operand in (self.left, self.right) if isinstance(operand, Quantity)]

    @property
    def needs_parameters(self) -> bool:
        return any(quantity.needs_parameters for quantity in self.quantities)

    def get_required_outputs(self) -> RequiredOutputs:
        return merge_required_outputs(self.quantities)

    def build_functional(
        self, layout: OutputLayout, search_space: ParameterDecoder | None = None
    ) -> Functional:
        left, right = (
            bind_quantity(x, layout, search_space) if isinstance(x, Quantity) else x
            for x in (self.left, self.right)
        )
        return combine_functionals(self.operator, left, right)

    def evaluate_run(self, run: ObservedRun) -> Tensor:
        left, right = (
            evaluate_observed_run(x, run) if isinstance(x, Quantity) else x
            for x in (self.left, self.right)
        )
        return OPERATIONS[self.operator](left, right)


@dataclass(frozen=True)
class CallableQuantity(BuiltinQuantity):
    """A quantity defined by a user's function.

    Attributes:
        function: Maps one run's `(outputs)` or `(outputs, parameters)` to a number. `outputs` is a
            tensor that is zero outside the mask, or a dict of such tensors by name.
    """

    function: Callable[..., Any]

    @property
    def needs_parameters(self) -> bool:
        try:
            signature = inspect.signature(getattr(self.function, "forward", self.function))
        except ValueError:  # Built-in functions, such as `torch.sum`, have no signature.
            return False
        positional = [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return any(p.default is p.empty or p.name == "parameters" for p in positional[1:2])

    def build_functional(
        self, layout: OutputLayout, search_space: ParameterDecoder | None = None
    ) -> CallableFunctional:
        return CallableFunctional(self.function, layout, self.needs_parameters, search_space)

    def evaluate_run(self, run: ObservedRun) -> Tensor:
        layout, values = run.on_domain
        functional = self.build_functional(layout)
        parameters = _to_batch_of_one(run.parameters, values) if self.needs_parameters else None
        return _evaluate_user_code(lambda rows: functional.evaluate_rows(rows, parameters), values)


def as_quantity(quantity: QuantityLike) -> Quantity:
    """Convert a function of one run to a `Quantity`.

    Args:
        quantity: A `Quantity`, which is returned unchanged, or a function.

    Returns:
        The quantity.
    """
    if isinstance(quantity, Quantity):
        return quantity
    if isinstance(quantity, type) or not callable(quantity):
        raise TypeError(
            f"Expected a quantity or a function of one field, got {quantity!r}. "
            "Pass an instance, such as Integral()."
        )
    return CallableQuantity(quantity)


@disable_inference_mode()
def bind_quantity(
    quantity: QuantityLike,
    layout: Layout | OutputLayout,
    search_space: ParameterDecoder | None = None,
) -> Functional:
    """Specialise any quantity to a layout.

    Args:
        quantity: A built-in quantity, an instance of a user's subclass, or a function.
        layout: The layout of the flat values.
        search_space: Names the inputs, for a function of (outputs, parameters).
    """
    quantity = as_quantity(quantity)
    outputs = OutputLayout.from_layout(layout)
    if isinstance(quantity, BuiltinQuantity) and not _overrides_bind(quantity):
        return quantity.build_functional(outputs, search_space)
    function = quantity.bind(outputs.layout if outputs.is_plain else outputs)
    return function if isinstance(function, Functional) else SubclassFunctional(function)


def evaluate_observed_run(quantity: Quantity, run: ObservedRun) -> Tensor:
    """Compute the scalar value of any quantity for one observed run."""
    if isinstance(quantity, BuiltinQuantity) and not _overrides_bind(quantity):
        return quantity.evaluate_run(run)
    layout, values = run.on_domain
    return _evaluate_user_code(bind_quantity(quantity, layout), values)


def _overrides_bind(quantity: Quantity) -> bool:
    return type(quantity).bind is not BuiltinQuantity.bind


def _evaluate_user_code(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Evaluate a function of `1 x m` values; NaN if the result depends on the missing values.

    NaN does not propagate through comparisons or `argmax`, so the gaps are filled with extremes.
    """
    is_missing = values.isnan()
    if not bool(is_missing.any()):
        return function(values[None])[0]
    extreme = 1e3 * (1 + float(values.nan_to_num().abs().max()))
    typical = float(values.nanmean().nan_to_num(1))
    results = []
    for fill_value in (typical, extreme, -extreme):
        try:
            with np.errstate(all="ignore"):
                results.append(function(values.masked_fill(is_missing, fill_value)[None])[0])
        except Exception as error:
            # With a typical fill value, only a failed search or division is due to the gaps.
            if not results and not isinstance(error, ArithmeticError | IndexError):
                raise
            return values.new_tensor(math.nan)
    return results[0].where((torch.stack(results) == results[0]).all(), math.nan)


def _to_batch_of_one(parameters: Any, like: Tensor) -> Mapping[str, Any] | Tensor | None:
    if isinstance(parameters, Mapping | pd.Series):
        return {
            str(name): like.new_tensor([value]) if isinstance(value, float) else value
            for name, value in parameters.items()
        }
    return None if parameters is None else as_tensor(parameters, "parameters").to(like)[None]


def _is_quantity(operand: object) -> bool:
    return isinstance(operand, Quantity) or callable(operand)


def _to_float(operand: Any) -> float:
    if not hasattr(operand, "__float__"):
        raise TypeError(f"Expected a number, a quantity or a function, got {operand!r}.")
    return float(operand)


def _as_operand(operand: Any) -> Quantity | float:
    return as_quantity(operand) if _is_quantity(operand) else _to_float(operand)
