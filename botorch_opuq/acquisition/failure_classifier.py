"""The probability that an input lies in a region where the simulator fails."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from botorch_opuq.acquisition.expectation_propagation import (
    LATENT_NOISE_VARIANCE,
    ClassifierBatch,
    update_sites,
)

# The prior. A hypothesis pairs a rate of random failures with a kernel for the failing region.
_RANDOM_FAILURE_RATES = {1e-3: 0.5, 0.08: 0.25, 0.3: 0.25}
# In units of the diagonal of the runs' bounding box.
_LENGTHSCALES = (0.25, 0.7, 2.0)
_SINGLE_FEATURE_LENGTHSCALE = 1.0
# The prior mean of the latent process: a quarter of the space fails, or none of it.
_REGION_PRIOR_MEAN = 0.8
_NO_REGION_PRIOR_MEAN = 10.0
_NO_REGION_PRIOR_PROBABILITY = 0.3
_CONSTANT_VARIANCE = 0.5
# The computational budget, which is empirical. Each stage gives the number of EP iterations, and
# the number of hypotheses that it keeps.
_STAGES = ((12, 12), (30, 6))
_MAX_SINGLE_FEATURE_COUNT = 24
_MAX_RUN_COUNT = 256
_TEMPORARY_TENSOR_COUNT = 5
# The fraction of runs that a search may spend on finding the edge of a failing region.
_FAILURE_BUDGET = 0.1
# Well below the budget. A tighter bound would keep the search from an edge for as long as it takes
# to make up for the failures of the initial design.
_MIN_ODDS_BOUND = 0.03


class FailureClassifier:
    """Separates failures that the input causes from those that occur at random.

    A run fails where a latent Gaussian process is negative, and elsewhere at a constant rate. The
    prediction averages over rates and kernels, weighted by their marginal likelihoods. The kernels
    depend on all features at several lengthscales, on a single feature, or on none.

    Args:
        successful_X: `n x d` inputs of the successful runs, in the order of completion.
        failed_X: `k x d` inputs of the failed runs, with `k >= 1`.
        encode: Maps `... x d` inputs to features.

    Attributes:
        max_log_odds: The largest value of `predict_log_odds` at which an input may be selected.
    """

    def __init__(
        self, successful_X: Tensor, failed_X: Tensor, encode: Callable[[Tensor], Tensor]
    ) -> None:
        run_count = len(successful_X) + len(failed_X)
        fraction = min(1, _MAX_RUN_COUNT / run_count)
        groups = [X[-math.ceil(fraction * len(X)) :] for X in (successful_X, failed_X)]
        self._encode = encode
        self._features = encode(torch.cat(groups).double())
        is_success = torch.arange(len(self._features), device=failed_X.device) < len(groups[0])
        self._fit_hypotheses(is_success)
        # A failing region yields no data, so the acquisition value stays high there, and a product
        # with the probability of success would select it for ever. The odds are bounded instead:
        # by 1 while the region's failures are within the budget, and more tightly beyond it.
        failure_count = self._log_weights.exp() @ self._posterior.negative_probability.sum(1)
        excess_count = (failure_count - _FAILURE_BUDGET * len(is_success)).relu()
        self.max_log_odds = math.log(max(float(1 + excess_count) ** -2, _MIN_ODDS_BOUND))

    @property
    def elements_per_input(self) -> int:
        """An estimate of the temporary tensor elements of one prediction."""
        return _TEMPORARY_TENSOR_COUNT * len(self._log_weights) * sum(self._features.shape)

    def predict_log_odds(self, X: Tensor) -> Tensor:
        """Map `n x d` inputs to the `n` log odds that they lie in a failing region."""
        features = self._encode(X.to(self._features))
        covariance = self._compute_covariance(features, self._inverse_lengthscales)
        mean = self._prior_mean + (self._posterior.weights[:, None] @ covariance)[:, 0]
        explained_variance = (self._posterior.variance_factor @ covariance).square().sum(1)
        variance = (1 + _CONSTANT_VARIANCE - explained_variance).relu() + LATENT_NOISE_VARIANCE
        z = mean / variance.sqrt()
        log_probabilities = self._log_weights[:, None] + torch.special.log_ndtr(
            torch.stack([-z, z])
        )
        log_failure, log_success = log_probabilities.logsumexp(1)
        return (log_failure - log_success).to(X.device)

    def compute_violation(self, X: Tensor) -> Tensor:
        """Map `n x d` inputs to `n` values that are at most 0 where an input may be selected."""
        return self.predict_log_odds(X) - self.max_log_odds

    def _fit_hypotheses(self, is_success: Tensor) -> None:
        inverse_lengthscales, prior_mean, kernel_prior = self._build_kernels()
        rates, rate_prior = self._features.new_tensor(list(_RANDOM_FAILURE_RATES.items())).T
        log_prior = torch.outer(kernel_prior, rate_prior).flatten().log()
        kernel_indices = torch.arange(len(log_prior), device=rates.device) // len(rates)
        covariance = self._compute_covariance(self._features, inverse_lengthscales)[kernel_indices]
        zeros = torch.zeros_like(covariance[:, 0])
        batch = ClassifierBatch(
            covariance,
            prior_mean[kernel_indices, None],
            rates.repeat(len(kernel_prior))[:, None],
            zeros,
            zeros,
        )
        for iteration_count, kept_count in _STAGES:
            for _ in range(iteration_count):
                batch, posterior = update_sites(batch, is_success)
            kept_indices = (log_prior + posterior.log_evidence).topk(kept_count).indices
            batch = batch.select_classifiers(kept_indices)
            log_prior = log_prior[kept_indices]
            kernel_indices = kernel_indices[kept_indices]
        _, self._posterior = update_sites(batch, is_success)
        self._log_weights = (log_prior + self._posterior.log_evidence).log_softmax(0)
        self._inverse_lengthscales = inverse_lengthscales[kernel_indices]
        self._prior_mean = batch.prior_mean

    def _build_kernels(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return `j x f` inverse lengthscales, `j` prior means and `j` prior probabilities."""
        widths = self._features.amax(0) - self._features.amin(0)
        inverse_widths = (1 / widths).where(widths > 0, 0)
        diagonal = (widths > 0).sum().clamp_min(1).sqrt()
        families = [inverse_widths / diagonal / widths.new_tensor(_LENGTHSCALES)[:, None]]
        if len(widths) <= _MAX_SINGLE_FEATURE_COUNT:
            families.append(inverse_widths.diag() / _SINGLE_FEATURE_LENGTHSCALE)
        family_probability = (1 - _NO_REGION_PRIOR_PROBABILITY) / len(families)
        probabilities = [family_probability / len(family) for family in families for _ in family]
        return (
            torch.cat([*families, torch.zeros_like(widths)[None]]),
            widths.new_tensor([_REGION_PRIOR_MEAN] * len(probabilities) + [_NO_REGION_PRIOR_MEAN]),
            widths.new_tensor([*probabilities, _NO_REGION_PRIOR_PROBABILITY]),
        )

    def _compute_covariance(self, features: Tensor, inverse_lengthscales: Tensor) -> Tensor:
        """Return the `h x n x m` Matérn 5/2 covariances of the `n` runs with `m x f` features."""
        center = self._features.mean(0)
        scales = math.sqrt(5) * inverse_lengthscales[:, None]
        distances = torch.cdist((self._features - center) * scales, (features - center) * scales)
        return _CONSTANT_VARIANCE + (1 + distances + distances.square() / 3) * (-distances).exp()
