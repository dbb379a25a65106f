"""Closed-form conditioning of a factored Gaussian on further observations."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.posteriors.completion import complete_residuals
from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian
from botorch_opuq.posteriors.latent_process import ConditionedProcess, LatentProcess
from botorch_opuq.utils.linalg import compute_jittered_cholesky

_MIN_EXPLAINED_FRACTION = 1e-6
"""Keeps the equivalent noise of a run finite if it determines nothing about a missing value."""


class ConditioningData(NamedTuple):
    """`k` observed fields, whitened by their prior covariance.

    Attributes:
        latent_process: The prior latent process at the observed inputs.
        cholesky_factor: The `... x k x k` Cholesky factor of its covariance, noise included.
        whitened_residuals: The `... x k x m` residuals from the prior mean, multiplied by the
            inverse of `cholesky_factor`.
    """

    latent_process: LatentProcess
    cholesky_factor: Tensor
    whitened_residuals: Tensor

    @classmethod
    def from_observations(
        cls,
        prior: FactoredGaussian,
        values: Tensor,
        noise_variance: Tensor | None,
        error_variance: Tensor | None = None,
    ) -> ConditioningData:
        """Factorise the covariance of the observations, and whiten their residuals.

        Args:
            prior: The predictive distribution at the `... x k` observed inputs.
            values: The `... x k x m` observed values, NaN where unobserved.
            noise_variance: Broadcasts to `values`. None selects the latent process's own noise.
            error_variance: The `... x k x m` variances of any interpolation error.
        """
        process = prior.latent_process
        if process is None:
            raise NotImplementedError(
                "Expected a model with a latent process for conditioning or fantasizing, got an "
                "Ensemble, Dropout or NoUncertainty model. Use uncertainty=NLL(), or fit again on "
                "all runs."
            )
        residuals = values - prior.mean
        is_observed = residuals.isfinite()

        def compute_latent_variance(variance: Tensor) -> Tensor:
            total_variance = variance.where(is_observed, 0).sum(-1)
            mode_variance = prior.mode_variance.where(is_observed, 0).sum(-1)
            return (total_variance / mode_variance.where(mode_variance > 0, 1)).double()

        latent_noise = process.noise_variance
        if noise_variance is not None:
            latent_noise = compute_latent_variance(noise_variance)
        if error_variance is not None:
            latent_noise = latent_noise + compute_latent_variance(error_variance)
        unexplained_fractions = None
        if not bool(is_observed.all()):
            residuals, unexplained_fractions = complete_residuals(prior, residuals)
        if prior.scale is not None:
            residuals = residuals / prior.scale
        covariance = process.covariance + torch.diag_embed(latent_noise)
        jitter = process.jitter.expand(covariance.shape[:-1])
        cholesky_factor = compute_jittered_cholesky(covariance, jitter)[0]
        whitened_residuals = torch.linalg.solve_triangular(
            cholesky_factor, residuals.to(cholesky_factor), upper=False
        )
        if unexplained_fractions is None:
            return cls(process, cholesky_factor, whitened_residuals)
        # All modes share one latent process, so a partial run reduces their variance only as far as
        # it does for its least determined value. The mean keeps the weights of the completed run.
        weights = torch.linalg.solve_triangular(cholesky_factor.mT, whitened_residuals, upper=True)
        explained_fractions = (1 - unexplained_fractions).clamp_min(_MIN_EXPLAINED_FRACTION)
        inflation = process.variance * unexplained_fractions / explained_fractions
        covariance = covariance + torch.diag_embed(inflation)
        jitter = jitter.expand(covariance.shape[:-1])
        cholesky_factor = compute_jittered_cholesky(covariance, jitter)[0]
        return cls(process, cholesky_factor, cholesky_factor.mT @ weights)

    def project(self, weights: Tensor) -> ConditioningData:
        """Return the data for conditioning `field @ weights`. The prior must have had no `scale`.

        Args:
            weights: `m x j`.
        """
        return self._replace(whitened_residuals=self.whitened_residuals @ weights)

    def condition_distribution(self, prior: FactoredGaussian) -> FactoredGaussian:
        """Condition a predictive distribution on the observations.

        Args:
            prior: The distribution at `... x q` test inputs, from the model that predicted the
                observed inputs.
        """
        assert prior.latent_process is not None
        process = ConditionedProcess(
            prior.latent_process, self.latent_process, self.cholesky_factor
        )
        mean_update = torch.einsum(
            "...qk,...km->...qm", process.whitened_cross_covariance, self.whitened_residuals
        ).to(prior.mean)
        if prior.scale is not None:
            mean_update = mean_update * prior.scale
        return replace(prior, mean=prior.mean + mean_update, latent_process=process)
