"""Expectation propagation for a batch of GP classifiers with one-sided label noise.

A run fails where a latent Gaussian process is negative, and elsewhere with a constant probability.
See Rasmussen and Williams (2006), section 3.6, for the algorithm and its notation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

# The latent process has a prior variance of order 1, so this resolves an edge to about 0.1% of a
# lengthscale. It also bounds the site precisions, and thereby the condition number.
LATENT_NOISE_VARIANCE = 1e-6
# Empirical. Undamped parallel updates oscillate when many runs are nearly identical.
_STEP_SIZE = 0.4


@dataclass(frozen=True)
class ClassifierBatch:
    """`h` classifiers of the same `n` runs.

    Attributes:
        covariance: The `h x n x n` prior covariances of the latent process.
        prior_mean: Its `h x 1` prior means.
        random_failure_rate: The `h x 1` probabilities of failure where it is positive.
        site_precision: The `h x n` precisions of the Gaussian approximations of the likelihoods.
        site_shift: Their `h x n` products of precision and mean.
    """

    covariance: Tensor
    prior_mean: Tensor
    random_failure_rate: Tensor
    site_precision: Tensor
    site_shift: Tensor

    def select_classifiers(self, indices: Tensor) -> ClassifierBatch:
        """Return the batch of the classifiers with the given indices."""
        return ClassifierBatch(*(getattr(self, field.name)[indices] for field in fields(self)))


@dataclass(frozen=True)
class LatentPosterior:
    """The approximate posteriors of `h` classifiers.

    For prior covariances `k` with the `n` runs, the posterior mean exceeds the prior mean by
    `weights @ k`, and the variance is reduced by the squared norm of `variance_factor @ k`.

    Attributes:
        weights: `h x n`.
        variance_factor: `h x n x n`.
        log_evidence: The `h` log marginal likelihoods.
        negative_probability: The `h x n` probabilities that the process is negative at a run.
    """

    weights: Tensor
    variance_factor: Tensor
    log_evidence: Tensor
    negative_probability: Tensor


def update_sites(
    batch: ClassifierBatch, is_success: Tensor
) -> tuple[ClassifierBatch, LatentPosterior]:
    """Take one damped step on all sites in parallel.

    Args:
        batch: The classifiers.
        is_success: The `n` Boolean labels.

    Returns:
        The updated batch, and the posterior under the sites of `batch`.
    """
    covariance = batch.covariance
    root_precision = batch.site_precision.sqrt()
    scaled_covariance = root_precision[..., None] * covariance * root_precision[:, None]
    scaled_covariance.diagonal(dim1=1, dim2=2).add_(1)
    cholesky = torch.linalg.cholesky(scaled_covariance)
    factor = torch.linalg.solve_triangular(cholesky, root_precision.diag_embed(), upper=False)
    projection = factor @ covariance
    shift = batch.site_shift[..., None]
    weights = shift - factor.mT @ (projection @ shift)
    mean = (covariance @ weights)[..., 0]
    variance = covariance.diagonal(dim1=1, dim2=2) - projection.square().sum(1)

    cavity_variance = 1 / (1 / variance - batch.site_precision)
    cavity_mean = cavity_variance * (mean / variance - batch.site_shift)
    sign = 2 * is_success.to(mean) - 1
    std = (cavity_variance + LATENT_NOISE_VARIANCE).sqrt()
    z = sign * (cavity_mean + batch.prior_mean) / std
    log_probability = torch.special.log_ndtr(z)
    log_pass_rate = (-batch.random_failure_rate).log1p()
    log_random_rate = batch.random_failure_rate.log().where(~is_success, -torch.inf)
    log_normalizer = torch.logaddexp(log_random_rate, log_pass_rate + log_probability)
    ratio = (log_pass_rate - z.square() / 2 - log_normalizer).exp() / math.sqrt(2 * math.pi)
    # The likelihood of a failure is not log-concave. Its site is kept from adding variance.
    curvature = (ratio * (ratio + z)).clamp(0, 1) / std.square()
    site_precision = curvature / (1 - cavity_variance * curvature)
    slope = sign * ratio / std
    site_shift = slope * (1 + cavity_variance * site_precision) + cavity_mean * site_precision

    site_terms = (
        log_normalizer
        - cholesky.diagonal(dim1=1, dim2=2).log()
        + (cavity_variance * batch.site_precision).log1p() / 2
        + (batch.site_shift * mean - mean.square() / variance) / 2
        + cavity_mean.square() / cavity_variance / 2
    )
    negative_probability = (log_probability - log_normalizer).exp().where(~is_success, 0)
    updated_batch = replace(
        batch,
        site_precision=batch.site_precision.lerp(site_precision, _STEP_SIZE),
        site_shift=batch.site_shift.lerp(site_shift, _STEP_SIZE),
    )
    posterior = LatentPosterior(weights[..., 0], factor, site_terms.sum(1), negative_probability)
    return updated_batch, posterior
