"""Exact and inducing-point GP regression, with closed-form LOO predictions.

One factorisation serves all `r` output modes, and the jitter is relative to the diagonal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.linalg import compute_jittered_cholesky


@dataclass(frozen=True)
class _SolverConstants:
    """Empirical numerical safeguards. The jitters are relative to the mean of the diagonal."""

    # About 450 times the float64 epsilon. More would limit the accuracy on noise-free runs.
    exact_jitter: float = 1e-13
    # The covariance of the inducing points has no nugget, so it needs more.
    sparse_jitter: float = 1e-10
    # Bounds the LOO residual of a row whose leverage rounds to 1.
    min_leverage_complement: float = 1e-9


_CONSTANTS = _SolverConstants()


class GPSolveResult(NamedTuple):
    """The posterior of a GP, in terms of an input's `M` covariances `c` with the inducing points.

    Attributes:
        mean_cache: `M x r`. The posterior mean is `c @ mean_cache`.
        covariance_cache: `M x M`. The posterior variance is the prior variance minus
            `|c @ covariance_cache|²`.
        jitter: The variance that was added to the diagonal for the factorisation.
        loo_residuals: `n x r` targets minus their predictions from all other rows.
        loo_variances: The `n` variances of those predictions, including noise.
    """

    mean_cache: Tensor
    covariance_cache: Tensor
    jitter: Tensor
    loo_residuals: Tensor
    loo_variances: Tensor


def solve_exact(covariance: Tensor, noise_variances: Tensor, targets: Tensor) -> GPSolveResult:
    """Solve exact GP regression, in which every row is an inducing point.

    Args:
        covariance: `[F x] n x n` prior covariances.
        noise_variances: `[F x] n`.
        targets: `n x r`.

    Returns:
        The posterior, with the batch shape of `covariance`.
    """
    factor, inverse_factor, jitter = _factorize_covariance(
        covariance + torch.diag_embed(noise_variances), _CONSTANTS.exact_jitter
    )
    # Multiplying by the inverse would lose digits that noise-free targets have.
    mean_cache = torch.cholesky_solve(targets, factor)
    loo_variances = 1 / inverse_factor.square().sum(-2)
    loo_residuals = mean_cache * loo_variances[..., None]
    return GPSolveResult(mean_cache, inverse_factor.mT, jitter, loo_residuals, loo_variances)


def solve_sparse(
    inducing_covariance: Tensor,
    compute_cross_covariance: Callable[[slice], Tensor],
    prior_variances: Tensor,
    noise_variances: Tensor,
    targets: Tensor,
) -> GPSolveResult:
    """Solve Bayesian linear regression on Nyström features, at a cost linear in `n`.

    The mean of the prior variance that the features do not explain is added to the noise.

    Args:
        inducing_covariance: `M x M` prior covariances of the inducing points.
        compute_cross_covariance: Maps a slice of the `n` rows to their covariances with the
            inducing points.
        prior_variances: `n`.
        noise_variances: `n`.
        targets: `n x r`.

    Returns:
        The posterior.
    """
    _, inverse_factor, jitter = _factorize_covariance(inducing_covariance, _CONSTANTS.sparse_jitter)
    features = targets.new_empty(len(targets), len(inducing_covariance))
    chunks = list(iterate_chunks(*features.shape))
    for chunk in chunks:
        features[chunk] = compute_cross_covariance(chunk) @ inverse_factor.T
    explained_variances = torch.linalg.vector_norm(features, dim=1).square()
    unexplained_variances = (prior_variances - explained_variances).clamp_min(0)
    effective_noise = noise_variances + unexplained_variances.mean() + jitter
    noise_stds = effective_noise.sqrt()[:, None]
    features /= noise_stds

    # The posterior of the feature weights, in the eigenbasis of the whitened Gram matrix.
    eigenvalues, eigenvectors = torch.linalg.eigh(features.T @ features)
    weight_variances = 1 / (1 + eigenvalues.clamp_min(0))
    weight_root = eigenvectors * weight_variances.sqrt()
    weight_means = weight_root @ (weight_root.T @ (features.T @ (targets / noise_stds)))

    leverages = torch.cat([(features[chunk] @ weight_root).square().sum(1) for chunk in chunks])
    leverage_complements = (1 - leverages).clamp_min(_CONSTANTS.min_leverage_complement)
    training_residuals = targets - features @ weight_means * noise_stds
    loo_feature_variances = effective_noise * leverages / leverage_complements
    return GPSolveResult(
        mean_cache=inverse_factor.T @ weight_means,
        covariance_cache=inverse_factor.T @ (eigenvectors * (1 - weight_variances).sqrt()),
        jitter=jitter,
        loo_residuals=training_residuals / leverage_complements[:, None],
        loo_variances=loo_feature_variances + unexplained_variances + noise_variances + jitter,
    )


def _factorize_covariance(
    covariance: Tensor, relative_jitter: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Cholesky factor, its inverse, and the jitter that the factorisation needed."""
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    initial_jitter = relative_jitter * diagonal.mean(-1, keepdim=True).expand_as(diagonal)
    factor, jitter = compute_jittered_cholesky(covariance, initial_jitter)
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False, left=False)
    return factor, inverse_factor, jitter[..., 0]
