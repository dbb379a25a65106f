"""The total posterior variance of a field, as an acquisition function."""

from __future__ import annotations

from botorch.acquisition import AcquisitionFunction
from botorch.exceptions import UnsupportedError
from torch import Tensor

from botorch_opuq.models.operator_model import OperatorModel


class FieldVariance(AcquisitionFunction):
    """The posterior variance summed over the field, with each channel standardised.

    Args:
        model: A fitted model with uncertainty.
    """

    def __init__(self, model: OperatorModel) -> None:
        super().__init__(model)
        self._compute_total_variance_process = model.compute_total_variance_process

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Refuse pending inputs, as BoTorch's analytic acquisition functions do."""
        raise UnsupportedError(
            "FieldVariance does not account for X_pending. To select a batch, use select_pool."
        )

    def forward(self, X: Tensor) -> Tensor:
        """Map `batch x 1 x d` inputs to `batch` values."""
        if X.shape[-2] != 1:
            raise ValueError(
                f"Expected X of shape batch x 1 x d, got {tuple(X.shape)}. "
                "To select a batch, use select_pool."
            )
        process = self._compute_total_variance_process(X.flatten(0, -2))
        return process.variance.view(X.shape[:-2])
