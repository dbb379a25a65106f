"""Scalar Gaussian processes that give the predictive covariance between inputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from botorch_opuq.utils.linalg import compute_jittered_cholesky

# Each constant is a fraction of the process variance.
_RELATIVE_JITTER = 1e-12
"""Exceeds the float64 rounding error of a covariance by about four orders of magnitude."""
_RBF_RELATIVE_NOISE = 1e-8
"""Empirical: conditioning interpolates, and duplicate inputs stay well-conditioned."""
_LINEAR_RELATIVE_NOISE = 1e-3
"""Empirical: a finite-rank covariance is singular without a noise term."""


class LatentProcess(ABC):
    """A zero-mean Gaussian process at `... x q` inputs, evaluated lazily in float64."""

    @property
    @abstractmethod
    def variance(self) -> Tensor:
        """The `... x q` marginal variances."""

    @property
    @abstractmethod
    def noise_variance(self) -> Tensor:
        """The `... x q` noise variances of observations of the process."""

    @abstractmethod
    def compute_cross_covariance(self, other: Self) -> Tensor:
        """Compute the covariance between two sets of inputs.

        Args:
            other: The same process at `... x q'` inputs.

        Returns:
            The `... x q x q'` covariances.
        """

    @property
    def jitter(self) -> Tensor:
        """The `... x q` diagonal terms that compensate for rounding error in `covariance`."""
        return _RELATIVE_JITTER * self.variance.detach()

    @cached_property
    def covariance(self) -> Tensor:
        """The `... x q x q` covariance matrix."""
        if self.variance.shape[-1] == 1:
            return self.variance[..., None]
        return self.compute_cross_covariance(self)

    @cached_property
    def cholesky_factor(self) -> Tensor:
        """The `... x q x q` lower Cholesky factor. Equal inputs have equal rows, up to jitter."""
        if self.variance.shape[-1] == 1:
            return self.covariance.sqrt()
        return compute_jittered_cholesky(self.covariance, self.jitter)[0]


class RBFProcess(LatentProcess):
    """A process with an RBF kernel of unit variance and unit lengthscale.

    Args:
        points: `... x q x p` inputs, already divided by the lengthscale.
    """

    def __init__(self, points: Tensor) -> None:
        self.points = points

    @cached_property
    def variance(self) -> Tensor:
        return torch.ones_like(self.points[..., 0])

    @property
    def noise_variance(self) -> Tensor:
        return _RBF_RELATIVE_NOISE * self.variance

    def compute_cross_covariance(self, other: RBFProcess) -> Tensor:
        squared_distances = (
            self.points.square().sum(-1)[..., None]
            + other.points.square().sum(-1)[..., None, :]
            - 2 * self.points @ other.points.mT
        )
        return (-squared_distances.clamp_min(0) / 2).exp()


class LinearProcess(LatentProcess):
    """The process `features @ w`, for standard normal weights `w`.

    Args:
        features: `... x q x f` feature vectors.
    """

    def __init__(self, features: Tensor) -> None:
        self.features = features.double()

    @cached_property
    def variance(self) -> Tensor:
        return self.features.square().sum(-1)

    @property
    def noise_variance(self) -> Tensor:
        return _LINEAR_RELATIVE_NOISE * self.variance

    def compute_cross_covariance(self, other: LinearProcess) -> Tensor:
        return self.features @ other.features.mT


class ScaledProcess(LatentProcess):
    """A process whose variance is rescaled at each input.

    Args:
        base_process: The unscaled process.
        variance_scale: `... x q` factors of its variance.
    """

    def __init__(self, base_process: LatentProcess, variance_scale: Tensor) -> None:
        self.base_process = base_process
        self.variance_scale = variance_scale.double()

    @cached_property
    def variance(self) -> Tensor:
        return self.variance_scale * self.base_process.variance

    @property
    def noise_variance(self) -> Tensor:
        return self.variance_scale * self.base_process.noise_variance

    def compute_cross_covariance(self, other: ScaledProcess) -> Tensor:
        covariance = self.base_process.compute_cross_covariance(other.base_process)
        scale_products = self.variance_scale[..., None] * other.variance_scale[..., None, :]
        return covariance * scale_products.sqrt()


class SumProcess(LatentProcess):
    """A sum of independent processes.

    Args:
        terms: Pairs of a scalar variance weight and a process.
    """

    def __init__(self, *terms: tuple[Tensor, LatentProcess]) -> None:
        self.terms = terms

    def _compute_weighted_sum(self, values: Iterable[Tensor]) -> Tensor:
        """Sum one tensor per term, multiplied by that term's weight."""
        pairs = zip(self.terms, values, strict=True)
        return torch.stack([weight * value for (weight, _), value in pairs]).sum(0)

    @cached_property
    def variance(self) -> Tensor:
        return self._compute_weighted_sum(process.variance for _, process in self.terms)

    @property
    def noise_variance(self) -> Tensor:
        return self._compute_weighted_sum(process.noise_variance for _, process in self.terms)

    @property
    def jitter(self) -> Tensor:
        return self._compute_weighted_sum(process.jitter for _, process in self.terms)

    def compute_cross_covariance(self, other: SumProcess) -> Tensor:
        covariances = (
            process.compute_cross_covariance(other_process)
            for (_, process), (_, other_process) in zip(self.terms, other.terms, strict=True)
        )
        return self._compute_weighted_sum(covariances)


class ConditionedProcess(LatentProcess):
    """A process conditioned on observations at `k` further inputs.

    Args:
        prior: The unconditioned process at the `... x q` test inputs.
        observed_process: The unconditioned process at the `... x k` observed inputs.
        cholesky_factor: The `... x k x k` lower Cholesky factor of the observations' covariance.

    Attributes:
        whitened_cross_covariance: The `... x q x k` covariances between test and observed inputs,
            multiplied by the inverse transpose of `cholesky_factor`.
    """

    def __init__(
        self, prior: LatentProcess, observed_process: LatentProcess, cholesky_factor: Tensor
    ) -> None:
        self.prior = prior
        cross_covariance = observed_process.compute_cross_covariance(prior)
        self.whitened_cross_covariance = torch.linalg.solve_triangular(
            cholesky_factor, cross_covariance, upper=False
        ).mT

    @cached_property
    def variance(self) -> Tensor:
        variance = self.prior.variance - self.whitened_cross_covariance.square().sum(-1)
        return variance.maximum(self.jitter)

    @property
    def noise_variance(self) -> Tensor:
        return self.prior.noise_variance.expand(self.whitened_cross_covariance.shape[:-1])

    @property
    def jitter(self) -> Tensor:
        return self.prior.jitter.expand(self.whitened_cross_covariance.shape[:-1])

    def compute_cross_covariance(self, other: ConditionedProcess) -> Tensor:
        covariance = self.prior.compute_cross_covariance(other.prior)
        return covariance - self.whitened_cross_covariance @ other.whitened_cross_covariance.mT
