"""A joint Gaussian over fields in factored form, which avoids the `m x m` covariance."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from botorch_opuq.posteriors.latent_process import LatentProcess

MAX_POINTWISE_MODES = 64
"""Modes beyond this count share their base samples between the points of a batch. Marginals stay
exact, and the base sample dimension stays within the Sobol engine's limit for any field."""


class BaseSampleCounts(NamedTuple):
    """The number of standard normal base samples that one sample of a distribution consumes.

    Attributes:
        shared: Base samples that all `q` points share.
        per_point: Base samples of each point.
    """

    shared: int
    per_point: int


class _FactorCounts(NamedTuple):
    """The number of factors of each type, in the order of their base samples."""

    shared_factors: int
    trailing_modes: int
    pointwise_modes: int
    noise_terms: int


@dataclass(frozen=True)
class FactoredGaussian:
    """The distribution of `m` outputs at `... x q` inputs, as a sum of independent terms.

        mean + scale * (z @ modes) + w @ shared_factors + (sqrt(noise_variance) * e) @ noise_factors

    Each entry of `z` is an independent copy of `latent_process`. The weights `w` are standard
    normal and equal at all inputs. `e` is standard normal and independent between inputs.

    Attributes:
        mean: `... x q x m`.
        latent_process: The process of the mode coefficients, or None if there are no modes.
        modes: `r x m` in order of decreasing norm, or `... x q x r x m`.
        shared_factors: `j x m` or `... x q x j x m`.
        scale: `... x q x m`, or None for 1.
        noise_variance: `e` or `... x q x e` variances, or None for 0.
        noise_factors: `e x m`, or None for the identity.
        squared_norms: Optional precomputed `2 x m` sums of squares of `modes` and `shared_factors`.
    """

    mean: Tensor
    latent_process: LatentProcess | None
    modes: Tensor
    shared_factors: Tensor
    scale: Tensor | None = None
    noise_variance: Tensor | None = None
    noise_factors: Tensor | None = None
    squared_norms: Tensor | None = None

    @property
    def mode_variance(self) -> Tensor:
        """The variance per unit variance of `latent_process`; broadcasts to `... x q x m`."""
        if self.squared_norms is None:
            variance = _compute_squared_norms(self.modes)
        else:
            variance = self.squared_norms[0]
        return variance if self.scale is None else variance * self.scale.square()

    @property
    def variance(self) -> Tensor:
        """The `... x q x m` marginal variances."""
        if self.squared_norms is None:
            variance = _compute_squared_norms(self.shared_factors)
        else:
            variance = self.squared_norms[1]
        if self.latent_process is not None:
            latent_variance = self.latent_process.variance.to(self.mean)[..., None]
            variance = variance.addcmul(latent_variance, self.mode_variance)
        if self.noise_variance is not None:
            noise_variance = self.noise_variance
            if self.noise_factors is not None:
                noise_variance = noise_variance @ self.noise_factors**2
            variance = variance + noise_variance
        return variance.to(self.mean).expand(self.mean.shape)

    @property
    def std(self) -> Tensor:
        """The `... x q x m` marginal standard deviations, with a zero gradient where they are 0."""
        variance = self.variance
        if not variance.requires_grad:
            return variance.sqrt()
        return variance.where(variance != 0, 1).sqrt().where(variance != 0, 0)

    @property
    def _factor_counts(self) -> _FactorCounts:
        pointwise_modes = min(self.modes.shape[-2], MAX_POINTWISE_MODES)
        return _FactorCounts(
            shared_factors=self.shared_factors.shape[-2],
            trailing_modes=self.modes.shape[-2] - pointwise_modes,
            pointwise_modes=pointwise_modes,
            noise_terms=0 if self.noise_variance is None else self.noise_variance.shape[-1],
        )

    @property
    def base_sample_counts(self) -> BaseSampleCounts:
        """The base samples per sample. There is at least one, as BoTorch's samplers require."""
        counts = self._factor_counts
        shared = counts.shared_factors + counts.trailing_modes
        per_point = counts.pointwise_modes + counts.noise_terms
        return BaseSampleCounts(shared if per_point else max(shared, 1), per_point)

    def transform_base_samples(self, base_samples: Tensor, *, joint: bool = True) -> Tensor:
        """Map standard normal base samples to samples of the distribution.

        The shared base samples come first, followed by those of each point in turn. Appending
        points to a batch therefore leaves the samples at the earlier points unchanged.

        Args:
            base_samples: `s x ... x (shared + q * per_point)`; see `base_sample_counts`.
            joint: If False, sample only the marginals: all points reuse the base samples of one,
                and the last axis of `base_samples` has size `shared + per_point`.

        Returns:
            `s x ... x q x m` samples.
        """
        counts = self._factor_counts
        point_count = self.mean.shape[-2] if joint else 1
        shared_count = counts.shared_factors + counts.trailing_modes
        per_point_count = counts.pointwise_modes + counts.noise_terms
        pointwise = base_samples[..., shared_count : shared_count + point_count * per_point_count]
        pointwise = pointwise.unflatten(-1, (point_count, per_point_count))
        coefficients = None
        if self.latent_process is not None:
            std = self.latent_process.variance.sqrt().to(base_samples)[..., None]
            mode_base_samples = pointwise[..., : counts.pointwise_modes]
            if joint:
                cholesky_factor = self.latent_process.cholesky_factor.to(base_samples)
                coefficients = cholesky_factor @ mode_base_samples
            else:
                coefficients = std * mode_base_samples
            if counts.trailing_modes:
                trailing = std * base_samples[..., None, counts.shared_factors : shared_count]
                coefficients = torch.cat([coefficients, trailing], -1)
        samples = self.combine_terms(coefficients, base_samples[..., None, : counts.shared_factors])
        if self.noise_variance is not None:
            noise = self.noise_variance.sqrt() * pointwise[..., counts.pointwise_modes :]
            if self.noise_factors is not None:
                noise = noise @ self.noise_factors
            samples = samples + noise
        return samples.expand(*base_samples.shape[:-1], *self.mean.shape[-2:])

    def combine_terms(self, coefficients: Tensor | None, shared_weights: Tensor) -> Tensor:
        """Compute the noiseless values for given `z` and `w`. All batch shapes broadcast.

        Args:
            coefficients: `... x q x r` values of the latent processes, or None if there are none.
            shared_weights: `... x 1 x j` weights of the shared factors.
        """
        values = self.mean
        if coefficients is not None:
            mode_term = _combine_factors(coefficients, self.modes)
            if self.scale is None:
                values = values + mode_term
            else:
                values = values.addcmul(mode_term, self.scale)
        if shared_weights.shape[-1]:
            values = values + _combine_factors(shared_weights, self.shared_factors)
        return values

    def compute_point_factors(self, index: int) -> Tensor:
        """Compute `j x m` factors of the noiseless covariance at one of `q` unbatched inputs.

        Args:
            index: The index of the input.
        """
        modes, shared_factors = (
            (factors if factors.ndim == 2 else factors[index]).to(self.mean)
            for factors in (self.modes, self.shared_factors)
        )
        if self.latent_process is not None:
            modes = modes * self.latent_process.variance[index].sqrt().to(modes)
        if self.scale is not None:
            modes = modes * self.scale[index]
        return torch.cat([modes, shared_factors])

    def project(self, weights: Tensor) -> FactoredGaussian:
        """Compute the exact distribution of `outputs @ weights`.

        Args:
            weights: `m x k`.
        """
        weights = weights.to(self.mean)
        if self.scale is None:
            modes = project_modes(self.modes, weights)
        else:
            modes = ((self.scale[..., None, :] * weights.T) @ self.modes.to(weights).T).mT
        shared_factors = project_modes(self.shared_factors, weights)
        mean = self.mean @ weights
        projected = FactoredGaussian(mean, self.latent_process, modes, shared_factors)
        if self.noise_variance is None:
            return projected
        noise_factors = weights if self.noise_factors is None else self.noise_factors @ weights
        return projected.replace_noise(self.noise_variance, noise_factors)

    def select_outputs(self, indices: list[int]) -> FactoredGaussian:
        """Compute the marginal distribution of some outputs.

        Args:
            indices: The outputs to keep, in order.
        """
        noise_name = "noise_variance" if self.noise_factors is None else "noise_factors"
        names = ("mean", "modes", "shared_factors", "scale", "squared_norms", noise_name)
        selected = {
            name: tensor[..., indices]
            for name in names
            if (tensor := getattr(self, name)) is not None
        }
        return replace(self, **selected)

    def replace_noise(
        self, noise_variance: Tensor, noise_factors: Tensor | None = None
    ) -> FactoredGaussian:
        """Return a copy with another noise term.

        Args:
            noise_variance: `e` or `... x q x e` variances.
            noise_factors: `e x m`, or None for the identity.
        """
        if noise_factors is not None:
            noise_factors = noise_factors.to(self.mean)
        noise_variance = noise_variance.to(self.mean)
        return replace(self, noise_variance=noise_variance, noise_factors=noise_factors)

    def pad_outputs(self, count: int) -> FactoredGaussian:
        """Append outputs that are identically zero, and drop the noise term.

        Args:
            count: The number of outputs to append.
        """
        padding = (0, count)
        return FactoredGaussian(
            mean=pad(self.mean, padding),
            latent_process=self.latent_process,
            modes=pad(self.modes, padding),
            shared_factors=pad(self.shared_factors, padding),
            scale=None if self.scale is None else pad(self.scale, padding),
        )

    def compute_conditional_mean(self, weights: Tensor, values: Tensor) -> Tensor:
        """Condition the mode term on `outputs @ weights == values`, separately at each point.

        Args:
            weights: `m x k`.
            values: `... x q x k`.

        Returns:
            The `... x q x m` conditional means.
        """
        scale = torch.ones_like(self.mean[..., :1]) if self.scale is None else self.scale
        modes = self.modes.to(weights)
        projected_modes = (scale[..., None, :] * weights.T) @ modes.T
        pseudoinverse = torch.linalg.pinv(projected_modes)
        coefficients = pseudoinverse @ (values - self.mean @ weights)[..., None]
        return self.mean + scale * (coefficients[..., 0] @ modes)

    def shift_mean(self, offset: Tensor | float) -> FactoredGaussian:
        """Compute the distribution of `outputs + offset`.

        Args:
            offset: Broadcasts to `... x q x m`.
        """
        return replace(self, mean=self.mean + offset)


def project_modes(modes: Tensor, weights: Tensor) -> Tensor:
    """Compute `modes @ weights`, up to a rotation that preserves the covariance.

    Args:
        modes: `r x m` or `... x q x r x m`.
        weights: `m x k`.

    Returns:
        `min(r, k) x k` for modes that do not depend on the input, or else `... x q x r x k`.
    """
    projected = modes.to(weights) @ weights
    if modes.ndim == 2 and len(modes) > weights.shape[1]:
        return torch.linalg.qr(projected, mode="r").R
    return projected


def _compute_squared_norms(factors: Tensor) -> Tensor:
    """Sum the squares of `... x r x m` factors over `r`."""
    if factors.requires_grad:
        return factors.square().sum(-2)
    # This avoids a temporary of the size of `factors`.
    return torch.linalg.vector_norm(factors, dim=-2).square()


def _combine_factors(coefficients: Tensor, factors: Tensor) -> Tensor:
    """Contract `... x q x r` coefficients with `r x m` or `... x q x r x m` factors."""
    factors = factors.to(coefficients)
    if factors.ndim == 2:
        return coefficients @ factors
    return torch.einsum("...r,...rm->...m", coefficients, factors)
