"""The posterior of the deep-kernel GP at a batch of inputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from botorch_opuq.gp.covariance import KernelEmbedding
from botorch_opuq.gp.kernels import build_regressors, concatenate_members
from botorch_opuq.gp.state import GPState
from botorch_opuq.posteriors.latent_process import LatentProcess, RBFProcess


@dataclass(frozen=True)
class _PosteriorConstants:
    """Settings of the posterior. The predictions of stored models depend on them."""

    # Empirical: the nugget is correlated over this distance between scaled inputs, so that the
    # covariance is continuous and a repeated input adds no information.
    nugget_lengthscale: float = 0.01
    # Empirical: the variance scale moves to its extrapolation value once the GP's variance is
    # about this multiple of the largest LOO variance.
    extrapolation_variance_ratio: int = 10
    # Empirical: gives logarithmic features about the range of the hidden units.
    log_feature_divisor: int = 4
    # Empirical: bounds the logarithm of the squared norm of inputs near the training mean.
    squared_norm_offset: float = 0.01
    # A few float64 epsilons: the cancellation error of a posterior covariance, relative to the
    # prior variance.
    relative_jitter: float = 1e-15


_CONSTANTS = _PosteriorConstants()


class GPPosteriorProcess(LatentProcess):
    """The calibrated posterior at `... x q` inputs. Every quantity is computed on first use.

    Args:
        gp: The fitted GP.
        inputs: `... x q x p`, in the user's units.

    Attributes:
        scaled_inputs: `... x q x p`.
        embedding: Their embedding under the pooled kernel.
        hyperparameters: Those of the pooled kernel.
    """

    def __init__(self, gp: GPState, inputs: Tensor) -> None:
        self._gp = gp
        self._inputs = inputs
        self.hyperparameters = gp.kernel.compute_pooled_hyperparameters()
        self.scaled_inputs = gp.input_encoder(inputs)
        flat_inputs = self.scaled_inputs.flatten(0, -2)
        self._encoded_inputs = gp.input_encoder.encode(flat_inputs)
        self._hidden_units = gp.kernel.compute_hidden_units(self._encoded_inputs)
        member_embeddings = gp.kernel.embed_inputs(
            self._encoded_inputs, flat_inputs.square().sum(1), self._hidden_units
        )
        self._flat_embedding = gp.kernel.pool_embeddings(member_embeddings)
        self.embedding = KernelEmbedding(*map(self._unflatten_batch, self._flat_embedding))

    @property
    def mean(self) -> Tensor:
        """The `... x q x r` posterior mean."""
        design_matrix = self.inducing_covariance
        if self._gp.has_neural_mean:
            design_matrix = torch.cat([design_matrix, self._unflatten_batch(self._regressors)], -1)
        return design_matrix @ self._gp.mean_cache

    @cached_property
    def variance(self) -> Tensor:
        support_variance = self._support_features.square().sum(-1)
        return (
            self._variance_scale * (self._kernel_variance + self._gp.nugget)
            + self._gp.extrapolation_variance_scale * support_variance
        )

    @property
    def noise_variance(self) -> Tensor:
        return self._variance_scale * self._gp.noise_variance

    @property
    def jitter(self) -> Tensor:
        scaled_prior = self._variance_scale * self.hyperparameters.compute_variance(self.embedding)
        return scaled_prior.detach() * _CONSTANTS.relative_jitter

    @cached_property
    def inducing_covariance(self) -> Tensor:
        """The `... x q x M` prior covariances with the inducing points."""
        gram_matrix = self.scaled_inputs.flatten(0, -2) @ self._gp.inducing_points.T
        covariance = self.hyperparameters.compute_covariance(
            self._flat_embedding, self._gp.inducing_embedding, gram_matrix
        )
        return self._unflatten_batch(covariance)

    def compute_cross_covariance(self, other: GPPosteriorProcess) -> Tensor:
        gram_matrix = self.scaled_inputs @ other.scaled_inputs.mT
        prior_covariance = self.hyperparameters.compute_covariance(
            self.embedding, other.embedding, gram_matrix
        )
        nugget_process = RBFProcess(self.scaled_inputs / _CONSTANTS.nugget_lengthscale)
        other_nugget_process = RBFProcess(other.scaled_inputs / _CONSTANTS.nugget_lengthscale)
        covariance = prior_covariance - self._whitened_covariance @ other._whitened_covariance.mT
        nugget_correlation = nugget_process.compute_cross_covariance(other_nugget_process)
        covariance = covariance + self._gp.nugget * nugget_correlation
        scale_products = self._variance_scale[..., None] * other._variance_scale[..., None, :]
        support_covariance = (
            self._support_features @ other._support_features.mT
        ) * self._support_process.compute_cross_covariance(other._support_process)
        return (
            covariance * scale_products.sqrt()
            + self._gp.extrapolation_variance_scale * support_covariance
        )

    def compute_variance_components(self, gp_variance: Tensor) -> Tensor:
        """Compute the non-negative components of the predictive variance. Needs a neural mean.

        Args:
            gp_variance: `... x q` GP predictive variances, including noise.

        Returns:
            `... x q x s`: `gp_variance`, the squared difference between the two mean networks, a
            constant and, for PCA-reduced inputs, the squared norms of each band of components and
            of the PCA residual.
        """
        difference = self._regressors @ self._gp.disagreement_weights
        disagreement = difference.square().sum(1, keepdim=True)
        model_terms = torch.cat([gp_variance[..., None], self._unflatten_batch(disagreement)], -1)
        input_terms = self._gp.input_encoder.compute_band_energies(self.scaled_inputs)
        return torch.cat([model_terms, input_terms], -1)

    def compute_log_variance_features(self, variance_components: Tensor | None) -> Tensor:
        """Compute the regressors of the `LogVarianceRegression`.

        Args:
            variance_components: The result of `compute_variance_components`, if the GP uses it.

        Returns:
            `... x q x j`: the hidden units, the leading encoded inputs, the log norm of the input
            and, with the maximum number of inducing points, the logarithms of the first two
            variance components.
        """
        kernel = self._gp.kernel
        leading_inputs = self._encoded_inputs[:, : kernel.ard_dimension_count]
        hidden_units = concatenate_members(self._hidden_units) / kernel.member_count**0.5
        squared_norms = self._flat_embedding.squared_norms[:, None] + _CONSTANTS.squared_norm_offset
        log_norms = squared_norms.log() / _CONSTANTS.log_feature_divisor
        features = torch.cat([hidden_units, leading_inputs.tanh(), log_norms.tanh()], 1)
        features = self._unflatten_batch(features)
        # With fewer runs, the networks disagree less on their training inputs than on new ones.
        has_few_runs = len(self._gp.inducing_points) < self._gp.max_inducing_points
        if variance_components is None or has_few_runs:
            return features
        log_components = (variance_components[..., :2] + 1e-28).log()
        return torch.cat([features, log_components / _CONSTANTS.log_feature_divisor], -1)

    @cached_property
    def _support_features(self) -> Tensor:
        """`... x q x f`; see `TrainingSupport`."""
        return self._gp.support.compute_features(
            self._gp.input_encoder, self._inputs, self.scaled_inputs
        )

    @cached_property
    def _support_process(self) -> RBFProcess:
        """The correlation of the errors outside the support of the training runs."""
        return RBFProcess(self._gp.support.compute_coordinates(self.scaled_inputs))

    @cached_property
    def _regressors(self) -> Tensor:
        """The regressors of both mean networks, one row for each input."""
        return concatenate_members(build_regressors(self._encoded_inputs, self._hidden_units))

    @cached_property
    def _whitened_covariance(self) -> Tensor:
        """`... x q x M` vectors whose inner products are the covariance that the runs explain."""
        return self.inducing_covariance @ self._gp.covariance_cache

    @cached_property
    def _kernel_variance(self) -> Tensor:
        """The `... x q` uncalibrated posterior variances, without the nugget."""
        prior_variance = self.hyperparameters.compute_variance(self.embedding)
        return (prior_variance - self._whitened_covariance.square().sum(-1)).relu()

    @cached_property
    def _variance_scale(self) -> Tensor:
        """The `... x q` calibration factors on the variance."""
        gp = self._gp
        components = None
        if gp.component_weights.numel():
            gp_variance = self._kernel_variance + gp.nugget + gp.noise_variance
            components = self.compute_variance_components(gp_variance)
        features = self.compute_log_variance_features(components)
        log_scale = features @ gp.log_variance_weights + gp.log_variance_bias
        scale = log_scale.clamp(*gp.log_variance_limits).exp()
        if components is not None:
            scale = scale * (components @ gp.component_weights) / components[..., 0]
        transition_variance = _CONSTANTS.extrapolation_variance_ratio * gp.max_loo_variance
        extrapolation_weight = self._kernel_variance / (self._kernel_variance + transition_variance)
        scale_deficit = (gp.extrapolation_variance_scale - scale).relu()
        return scale + scale_deficit * extrapolation_weight.square()

    def _unflatten_batch(self, values: Tensor) -> Tensor:
        """Reshape the first axis of `values` to `... x q`."""
        return values.unflatten(0, self.scaled_inputs.shape[:-1])
