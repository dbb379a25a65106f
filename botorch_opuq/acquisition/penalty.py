"""Restriction of an acquisition function to a region, by a smooth penalty."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

ViolationFunction: TypeAlias = Callable[[Tensor], Tensor]
"""Maps `n x d` inputs to `n` values of order 1, which are positive outside a region."""

# Empirical: large against the acquisition value, which `asinh` compresses to a logarithmic scale.
_PENALTY_WEIGHT = 1e2


class PenalizedAcquisition(AcquisitionFunction):
    """A monotonic function of an acquisition function, minus the squared violations.

    Args:
        acq_function: The acquisition function to penalise, of any scale.
        violation_functions: The regions in which the penalty is zero.
    """

    def __init__(
        self, acq_function: AcquisitionFunction, violation_functions: Sequence[ViolationFunction]
    ) -> None:
        super().__init__(acq_function.model)
        self.acq_function = acq_function
        self.violation_functions = violation_functions

    def forward(self, X: Tensor) -> Tensor:
        """Map `batch x 1 x d` inputs to `batch` values."""
        value = self.acq_function(X).asinh()
        violations = torch.stack(
            [compute(X.flatten(0, -2)) for compute in self.violation_functions]
        )
        return value - _PENALTY_WEIGHT * violations.relu().square().sum(0).to(value).view_as(value)
