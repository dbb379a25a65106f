"""Adam in the eigenbases of each weight matrix's gradient covariance (SOAP; Vyas et al., 2024)."""

from enum import Enum, auto

import torch
from torch import Tensor

# Empirical settings. The bases are updated more often early, when the gradients change fastest.
SOAP_BETAS = (0.95, 0.99)
_COVARIANCE_DECAY = 0.98
_BASIS_UPDATE_INTERVAL = 50
_EARLY_BASIS_UPDATE_STEPS = (0, 3, 10, 25)

# A matrix axis of size 1 has no rotation, and an eigendecomposition costs the cube of the size.
_MIN_AXIS_SIZE = 2
_MAX_AXIS_SIZE = 1024


class SOAPPhase(Enum):
    """The work of one step. Each phase includes that of the phases before it."""

    PROJECT = auto()
    UPDATE_COVARIANCES = auto()
    UPDATE_BASES = auto()


def get_soap_phase(step: int) -> SOAPPhase:
    """Return the phase of the zero-based `step`."""
    if step % _BASIS_UPDATE_INTERVAL == 0 or step in _EARLY_BASIS_UPDATE_STEPS:
        return SOAPPhase.UPDATE_BASES
    if step % 2 == 0 or step < _BASIS_UPDATE_INTERVAL:
        return SOAPPhase.UPDATE_COVARIANCES
    return SOAPPhase.PROJECT


class SOAPPreconditioner:
    """The row and column eigenbases of one parameter, viewed as a batch of matrices.

    A matrix axis of more than 1,024 entries is not rotated.

    Attributes:
        projected_update: The tensor that Adam optimises in place of the parameter. It is zero
            before a step, and afterwards holds that step in the eigenbases.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self._matrices = _view_as_matrices(parameter.data)
        self.projected_update = torch.zeros_like(self._matrices)
        self._covariances = {
            axis: self._matrices.new_zeros(len(self._matrices), size, size)
            for axis, size in enumerate(self._matrices.shape[1:])
            if size <= _MAX_AXIS_SIZE
        }
        self._bases = {
            axis: torch.zeros_like(covariance) for axis, covariance in self._covariances.items()
        }

    @staticmethod
    def supports_parameter(parameter: Tensor) -> bool:
        """Return whether `parameter` consists of real matrices with an axis to rotate."""
        if parameter.ndim < 2 or parameter.is_complex() or not parameter.is_contiguous():
            return False
        return _MIN_AXIS_SIZE <= min(_view_as_matrices(parameter).shape[1:]) <= _MAX_AXIS_SIZE

    def project_gradient(self, phase: SOAPPhase, adam_state: dict[str, Tensor]) -> None:
        """Move the parameter's gradient to `projected_update`, in the eigenbases.

        Args:
            phase: Determines whether the covariances and the bases are updated first.
            adam_state: Adam's state for `projected_update`, empty before the first step. Its first
                moment is rotated along with the bases.
        """
        if self.parameter.grad is None:
            return
        gradient = self.parameter.grad.reshape(self._matrices.shape)
        self.parameter.grad = None
        if phase is not SOAPPhase.PROJECT:
            for axis, covariance in self._covariances.items():
                factor = gradient.mT if axis else gradient
                covariance.baddbmm_(factor, factor.mT, beta=_COVARIANCE_DECAY)
        if phase is SOAPPhase.UPDATE_BASES:
            self._update_bases(adam_state.get("exp_avg"))
        self.projected_update.grad = self._rotate_matrices(gradient)

    def apply_update(self, decay_factor: Tensor) -> None:
        """Scale the parameter by the scalar `decay_factor`, and add Adam's step to it."""
        update = self._rotate_matrices(self.projected_update, inverse=True)
        self._matrices.mul_(decay_factor).add_(update)
        self.projected_update.zero_()

    def _update_bases(self, momentum: Tensor | None) -> None:
        """Recompute the bases in place, and express `momentum` in the new ones."""
        if momentum is not None:
            momentum.copy_(self._rotate_matrices(momentum, inverse=True))
        for axis, covariance in self._covariances.items():
            # `eigh` raises on non-finite values. The training loop detects divergence by the loss.
            finite_covariance = covariance.nan_to_num(0, 0, 0).double()
            self._bases[axis].copy_(torch.linalg.eigh(finite_covariance).eigenvectors)
        if momentum is not None:
            momentum.copy_(self._rotate_matrices(momentum))

    def _rotate_matrices(self, matrices: Tensor, *, inverse: bool = False) -> Tensor:
        """Rotate `batch x rows x columns` matrices into the eigenbases, or back if `inverse`."""
        for axis, basis in self._bases.items():
            rotation = basis.mT if inverse else basis
            matrices = matrices @ rotation if axis else rotation.mT @ matrices
        return matrices


def _view_as_matrices(parameter: Tensor) -> Tensor:
    """View `parameter` as `batch x rows x columns`; unless it has three axes, `batch` is 1."""
    return parameter if parameter.ndim == 3 else parameter.flatten(1)[None]
