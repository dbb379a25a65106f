"""The predictive error that a surrogate inherits from the imputed values of its training runs."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.modules import Float64Module

_DISTANCE_EXPONENT = 4
"""Empirical: the weights of the runs decay with this power of the distance."""
_MIN_SQUARED_DISTANCE = 1e-12
"""Exceeds the rounding error of a squared distance, and keeps the weights finite."""


class ImputationError(Float64Module):
    """Interpolates the standard deviations of the training values by inverse distance weighting.

    Near runs that lack a value, the model cannot be more accurate than its imputation of that
    value. All tensors are empty if nothing was imputed.

    Attributes:
        center: The `p` mean inputs.
        projection: `p x k`, from centred inputs to the coordinates in which distance is measured.
        points: The `n x k` coordinates of the runs.
        stds: The `n x m` standard deviations of their values; 0 where observed.
        correlation_modes: `j x m` modes with unit column norms.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "imputation_error",
        1,
        tensors={
            "center": TensorSchema("center", "p", is_optional=True),
            "projection": TensorSchema("projection", "p k", is_optional=True),
            "points": TensorSchema("points", "n k", is_optional=True),
            "stds": TensorSchema("stds", "n m", is_optional=True),
            "correlation_modes": TensorSchema("correlation_modes", "j m", is_optional=True),
        },
    )

    center: Tensor
    projection: Tensor
    points: Tensor
    stds: Tensor
    correlation_modes: Tensor

    def __init__(self) -> None:
        super().__init__(*self.schema.tensors)

    @property
    def is_empty(self) -> bool:
        """Whether the error is zero everywhere."""
        return self.stds.numel() == 0

    @property
    def elements_per_input(self) -> int:
        """The approximate number of temporary tensor elements needed to evaluate one input."""
        return 4 * len(self.points) + 2 * self.correlation_modes.numel()

    def compute_run_weights(self, inputs: Tensor) -> Tensor:
        """Return the `... x q x n` weights of the runs at `... x q x p` inputs. They sum to 1."""
        points = (inputs - self.center) @ self.projection
        squared_norms = points.square().sum(-1, keepdim=True) + self.points.square().sum(1)
        squared_distances = (squared_norms - 2 * points @ self.points.T).relu()
        log_distances = (squared_distances + _MIN_SQUARED_DISTANCE).log() / 2
        return (-_DISTANCE_EXPONENT * log_distances).softmax(-1)

    def project_factors(self, weights: Tensor) -> Tensor:
        """Return the `n x j x k` factors of `field @ weights` at the runs, for `m x k` weights."""
        return torch.stack([(self.stds * mode) @ weights for mode in self.correlation_modes], 1)

    def add_to_distribution(
        self, distribution: FactoredGaussian, inputs: Tensor, run_factors: Tensor | None = None
    ) -> FactoredGaussian:
        """Append the error to the shared factors of a distribution.

        Args:
            distribution: The prediction at `inputs`.
            inputs: `... x q x p`.
            run_factors: The result of `project_factors`, if the distribution is projected.

        Returns:
            The distribution with `j` more factors, or unchanged if `is_empty`.
        """
        if self.is_empty:
            return distribution
        run_weights = self.compute_run_weights(inputs)
        if run_factors is None:
            factors = (run_weights @ self.stds)[..., None, :] * self.correlation_modes
        else:
            factors = torch.tensordot(run_weights, run_factors, 1)
        previous_factors = distribution.shared_factors
        previous_factors = previous_factors.expand(*factors.shape[:-2], -1, -1)
        factors = torch.cat([previous_factors, factors.to(previous_factors)], -2)
        return replace(distribution, shared_factors=factors, squared_norms=None)
