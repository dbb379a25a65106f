"""Functionals of flat fields, including those whose structure the posteriors exploit."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

Operator: TypeAlias = Literal["+", "-", "*", "/", "**"]

OPERATIONS: dict[Operator, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}


class Functional(ABC):
    """A quantity that is bound to a layout."""

    @abstractmethod
    def __call__(self, values: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Evaluate the functional. The result is NaN where a value that it reads is NaN.

        Args:
            values: `... x m` flat fields.
            inputs: `... x d` inputs in the user's units, whose batch shape broadcasts to that of
                `values`; required if `needs_inputs`.

        Returns:
            `...` values.
        """

    @property
    def needs_inputs(self) -> bool:
        """Whether the value depends on `inputs`."""
        return False

    def is_differentiable(self, values: Tensor, inputs: Tensor | None = None) -> bool:
        """Return whether autograd gives a gradient that a search can follow.

        Args:
            values: `n x m` complete fields, at which user code is probed.
            inputs: Their `n x d` inputs.
        """
        return True


@dataclass(frozen=True, eq=False)
class LinearFunctional(Functional):
    """The functional `values @ weights + offset`.

    Attributes:
        weights: `m` weights.
        offset: The constant term.
    """

    weights: Tensor
    offset: float = 0.0

    def __call__(self, values: Tensor, inputs: Tensor | None = None) -> Tensor:
        support = self.weights.nonzero()[:, 0]
        if len(support) < len(self.weights):
            values = values.index_select(-1, support.to(values.device))
        return values @ self.weights[support].to(values) + self.offset

    def restrict_to_basis(self, basis: Tensor) -> LinearFunctional:
        """Express the functional in the coordinates of a subspace.

        Args:
            basis: `m x j` basis vectors.

        Returns:
            The functional that maps `j` coordinates `c` to `self(basis @ c)`.
        """
        return LinearFunctional(self.weights.to(basis) @ basis, self.offset)


@dataclass(frozen=True, eq=False)
class SquaredResiduals(Functional):
    """The functional `sign * |project(values) - target|² + offset`.

    Attributes:
        project: A differentiable map from `... x m` to `... x k` values.
        target: `k` values.
        sign: 1 or -1.
        offset: The constant term.
    """

    project: Callable[[Tensor], Tensor]
    target: Tensor
    sign: int = 1
    offset: float = 0.0

    def __call__(self, values: Tensor, inputs: Tensor | None = None) -> Tensor:
        residuals = self.project(values) - self.target.to(values)
        return self.sign * residuals.square().sum(-1) + self.offset


class SumOfSquares(SquaredResiduals):
    """`SquaredResiduals` whose `project` is linear."""

    def restrict_to_basis(self, basis: Tensor) -> SumOfSquares:
        """Express the functional in the coordinates of a subspace, with at most `j + 1` terms.

        Args:
            basis: `m x j` basis vectors.

        Returns:
            The functional that maps `j` coordinates `c` to `self(basis @ c)`.
        """
        augmented_matrix = torch.cat([self.project(basis.T), self.target.to(basis)[None]]).T
        r_factor = torch.linalg.qr(augmented_matrix, mode="r").R
        project = partial(_multiply_by_matrix, r_factor[:, :-1].T)
        return replace(self, project=project, target=r_factor[:, -1])


@dataclass(frozen=True, eq=False)
class NonlinearFunctional(Functional):
    """A differentiable functional without further structure.

    Attributes:
        function: Maps `... x m` flat fields to `...` values.
    """

    function: Callable[[Tensor], Tensor]

    def __call__(self, values: Tensor, inputs: Tensor | None = None) -> Tensor:
        return self.function(values)


@dataclass(frozen=True, eq=False)
class _CombinedFunctional(Functional):
    operator: Operator
    operands: tuple[Functional | float, Functional | float]

    def __call__(self, values: Tensor, inputs: Tensor | None = None) -> Tensor:
        return OPERATIONS[self.operator](
            *(x(values, inputs) if isinstance(x, Functional) else x for x in self.operands)
        )

    @property
    def needs_inputs(self) -> bool:
        return any(x.needs_inputs for x in self.operands if isinstance(x, Functional))

    def is_differentiable(self, values: Tensor, inputs: Tensor | None = None) -> bool:
        functionals = (x for x in self.operands if isinstance(x, Functional))
        return all(functional.is_differentiable(values, inputs) for functional in functionals)


def combine_functionals(
    operator: Operator, left: Functional | float, right: Functional | float
) -> Functional:
    """Apply an arithmetic operator, and keep linear or sum-of-squares structure where it survives.

    Args:
        operator: The operator.
        left: The left operand.
        right: The right operand. At least one operand is a functional.
    """
    if operator == "-":
        negated = combine_functionals("*", right, -1.0) if isinstance(right, Functional) else -right
        return combine_functionals("+", left, negated)
    if operator == "/" and not isinstance(right, Functional):
        return combine_functionals("*", left, 1 / right)
    if operator in ("+", "*") and not isinstance(left, Functional):
        left, right = right, left
    structured = None
    if operator == "+":
        structured = _add_structured(left, right)
    elif operator == "*" and not isinstance(right, Functional):
        structured = _scale_structured(left, right)
    elif operator == "**" and right == 2 and isinstance(left, LinearFunctional):
        project = partial(_multiply_by_matrix, left.weights[:, None])
        structured = SumOfSquares(project, left.weights.new_tensor([-left.offset]))
    return structured or _CombinedFunctional(operator, (left, right))


def _add_structured(left: Functional | float, right: Functional | float) -> Functional | None:
    if isinstance(left, LinearFunctional | SquaredResiduals) and not isinstance(right, Functional):
        return replace(left, offset=left.offset + right)
    if isinstance(left, LinearFunctional) and isinstance(right, LinearFunctional):
        weights = left.weights + right.weights.to(left.weights.device)
        return LinearFunctional(weights, left.offset + right.offset)
    if not isinstance(left, SquaredResiduals) or not isinstance(right, SquaredResiduals):
        return None
    return add_squared_residuals([left, right]) if left.sign == right.sign else None


def add_squared_residuals(terms: Sequence[SquaredResiduals]) -> SquaredResiduals:
    """Add functionals of one sign by concatenating their residuals."""
    if len(terms) == 1:
        return terms[0]
    is_linear = all(isinstance(term, SumOfSquares) for term in terms)
    return (SumOfSquares if is_linear else SquaredResiduals)(
        partial(_concatenate_projections, [term.project for term in terms]),
        torch.cat([term.target.to(terms[0].target.device) for term in terms]),
        terms[0].sign,
        sum(term.offset for term in terms),
    )


def _scale_structured(functional: Functional | float, factor: float) -> Functional | None:
    if isinstance(functional, LinearFunctional):
        return LinearFunctional(factor * functional.weights, factor * functional.offset)
    if not isinstance(functional, SquaredResiduals):
        return None
    sign = -functional.sign if factor < 0 else functional.sign
    scaled = replace(functional, sign=sign, offset=factor * functional.offset)
    if abs(factor) == 1:
        return scaled
    root = math.sqrt(abs(factor))
    project = partial(_scale_projection, functional.project, root)
    return replace(scaled, project=project, target=root * functional.target)


def _multiply_by_matrix(matrix: Tensor, values: Tensor) -> Tensor:
    return values @ matrix.to(values)


def _scale_projection(project: Callable[[Tensor], Tensor], factor: float, values: Tensor) -> Tensor:
    return factor * project(values)


def _concatenate_projections(
    projections: Sequence[Callable[[Tensor], Tensor]], values: Tensor
) -> Tensor:
    return torch.cat([project(values) for project in projections], -1)
