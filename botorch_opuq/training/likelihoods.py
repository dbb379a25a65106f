"""Error distributions, each with mean 0 and variance 1.

Methods are elementwise, and `z` is an error in units of σ. Log densities run inside CUDA graphs,
so their parameters are created on the device and argument validation, which synchronises, is off.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor
from torch.distributions import Laplace, Normal

if TYPE_CHECKING:
    from scipy.stats.distributions import rv_frozen

# The scale at which the Laplace distribution and Student's t with 4 degrees have variance 1.
_UNIT_VARIANCE_SCALE = 0.5**0.5

# Larger tensors are subsampled for the median, which bounds its cost per training step.
_MAX_MEDIAN_SAMPLE_SIZE = 2**18
_MEDIAN_EPSILON = 1e-30


class Likelihood(ABC):
    """A symmetric, standardised error distribution."""

    _scipy_name: ClassVar[str]
    _scipy_parameters: ClassVar[Mapping[str, float]] = {}

    @cached_property
    def scipy_distribution(self) -> rv_frozen:
        """The same distribution as a frozen SciPy object."""
        from scipy import stats  # Deferred: the import is slow, and most programs do not need it.

        return getattr(stats, self._scipy_name)(**self._scipy_parameters)

    @abstractmethod
    def compute_negative_log_density(self, z: Tensor) -> Tensor:
        """Compute the negative log density of the standardised errors `z`."""

    @abstractmethod
    def compute_crps(self, z: Tensor) -> Tensor:
        """Compute the continuous ranked probability score of the standardised errors `z`."""

    def compute_standardized_irls_weights(self, z: Tensor) -> Tensor:
        """Compute the weights of iteratively reweighted least squares at `z`, capped at 1."""
        return torch.ones_like(z)

    def compute_nll(self, error: Tensor, variance: Tensor) -> Tensor:
        """Compute the negative log-likelihood of unstandardised errors.

        Args:
            error: The errors, of any shape.
            variance: Their predictive variances, broadcastable with `error`.

        Returns:
            The negative log density of each error, in the units of `error`.
        """
        return self.compute_negative_log_density(error * variance.rsqrt()) + variance.log() / 2

    def compute_interval_half_width(self, level: float) -> float:
        """Compute the half width, in units of σ, of the central interval of probability `level`."""
        return float(self.scipy_distribution.ppf((1 + level) / 2))

    def compute_irls_weights(self, error: Tensor) -> Tensor:
        """Compute detached IRLS weights, with σ estimated from the median of `|error|`."""
        error = error.detach()
        # An odd stride does not alias with grid sizes that are powers of 2.
        stride = 1 + 2 * (error.numel() // _MAX_MEDIAN_SAMPLE_SIZE)
        median_error = error.flatten()[::stride].abs().median()
        inverse_std = self.compute_interval_half_width(0.5) / (median_error + _MEDIAN_EPSILON)
        return self.compute_standardized_irls_weights(error * inverse_std)


class _GaussianLikelihood(Likelihood):
    _scipy_name = "norm"

    def compute_negative_log_density(self, z: Tensor) -> Tensor:
        return -Normal(z.new_zeros(()), z.new_ones(()), validate_args=False).log_prob(z)

    def compute_crps(self, z: Tensor) -> Tensor:
        density = (-self.compute_negative_log_density(z)).exp()
        return z * (z / math.sqrt(2)).erf() + 2 * density - math.pi**-0.5


class _LaplaceLikelihood(Likelihood):
    _scipy_name = "laplace"
    _scipy_parameters: ClassVar[Mapping[str, float]] = {"scale": _UNIT_VARIANCE_SCALE}

    def compute_negative_log_density(self, z: Tensor) -> Tensor:
        scale = z.new_full((), _UNIT_VARIANCE_SCALE)
        return -Laplace(z.new_zeros(()), scale, validate_args=False).log_prob(z)

    def compute_crps(self, z: Tensor) -> Tensor:
        return z.abs() + ((-math.sqrt(2) * z.abs()).exp() - 0.75) / math.sqrt(2)

    def compute_standardized_irls_weights(self, z: Tensor) -> Tensor:
        return 1 / z.abs().clamp_min(1)


class _StudentTLikelihood(Likelihood):
    """Student's t with 4 degrees of freedom, for which every method has a short closed form."""

    _scipy_name = "t"
    _scipy_parameters: ClassVar[Mapping[str, float]] = {"df": 4.0, "scale": _UNIT_VARIANCE_SCALE}

    def compute_negative_log_density(self, z: Tensor) -> Tensor:
        # `torch.distributions.StudentT` cannot be captured: the `Chi2` that it constructs copies a
        # scalar from the host and validates its arguments regardless of `validate_args`.
        return math.log(4 * math.sqrt(2) / 3) + 2.5 * (z.square() / 2).log1p()

    def compute_crps(self, z: Tensor) -> Tensor:
        return (z.square() + 1) / (z.square() + 2).sqrt() - 15 * math.pi / 64 / math.sqrt(2)

    def compute_standardized_irls_weights(self, z: Tensor) -> Tensor:
        return (3 / (2 + z.square())).clamp_max(1)


GAUSSIAN = _GaussianLikelihood()
LIKELIHOODS = {
    "gaussian": GAUSSIAN,
    "laplace": _LaplaceLikelihood(),
    "student-t": _StudentTLikelihood(),
}
