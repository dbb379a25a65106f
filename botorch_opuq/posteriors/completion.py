"""Completion of partly observed fields from the error modes, for conditioning on them."""

import torch
from torch import Tensor

from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian

# The base-10 exponents among which the variance outside the modes' span is chosen, relative to
# the variance of each value. The lowest keeps the completion well-conditioned.
_NUGGET_EXPONENTS = range(-8, 3)
_MIN_VARIANCE = 1e-300


def complete_residuals(prior: FactoredGaussian, residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Replace missing residuals by their conditional means, given the others of the same run.

    Args:
        prior: The distribution at the `... x k` observed inputs, with a latent process.
        residuals: `... x k x m` differences from its mean, NaN where unobserved.

    Returns:
        The completed residuals, and for each of the `... x k` runs the largest fraction of a
        missing value's prior variance that the observed values leave unexplained.
    """
    assert prior.latent_process is not None
    is_observed = residuals.isfinite()
    modes = prior.modes.double()
    correlation_root = modes / modes.square().sum(-2, keepdim=True).clamp_min(_MIN_VARIANCE).sqrt()
    variance = prior.latent_process.variance[..., None] * prior.mode_variance
    std = variance.clamp_min(_MIN_VARIANCE).sqrt()
    is_informative = is_observed & (variance > 0)
    standardized = (residuals.nan_to_num() / std).where(is_informative, 0)

    # The eigenvectors of the observed columns' Gram matrix decouple the mode coefficients.
    gram_matrix = (correlation_root * is_informative[..., None, :]) @ correlation_root.mT
    eigenvalues, eigenvectors = torch.linalg.eigh(gram_matrix.detach())
    eigenvalues = eigenvalues.relu()
    directions = eigenvectors.mT @ correlation_root
    projections = (directions @ standardized[..., None])[..., 0]
    nugget = _select_nugget(
        eigenvalues, projections.detach(), standardized.detach(), is_informative
    )
    coefficients = projections / (eigenvalues + nugget)
    completed = std * (coefficients[..., None, :] @ directions)[..., 0, :]

    remaining_variances = (nugget / (eigenvalues + nugget))[..., None, :] @ directions.square()
    fractions = (remaining_variances[..., 0, :] + nugget).where(~is_observed, 0).amax(-1)
    return residuals.where(is_observed, completed.to(residuals)), fractions.clamp_max(1)


def _select_nugget(
    eigenvalues: Tensor, projections: Tensor, standardized: Tensor, is_observed: Tensor
) -> Tensor:
    """Select the `... x k x 1` white variance that maximises the likelihood of each run."""
    nuggets = 10 ** eigenvalues.new_tensor(_NUGGET_EXPONENTS)
    totals = eigenvalues[..., None] + nuggets
    explained = (projections[..., None].square() / totals).sum(-2)
    quadratic_forms = (standardized.square().sum(-1, keepdim=True) - explained).relu() / nuggets
    observed_counts = is_observed.sum(-1, keepdim=True)
    log_determinants = (totals / nuggets).log().sum(-2) + observed_counts * nuggets.log()
    return nuggets[(quadratic_forms + log_determinants).argmin(-1, keepdim=True)]
