"""The predictive distribution of a fitted surrogate, as a function of the user's inputs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.posteriors.conditioning import ConditioningData
from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian
from botorch_opuq.posteriors.latent_process import ConditionedProcess, LatentProcess, ScaledProcess
from botorch_opuq.surrogates.base import DistributionPredictor, Surrogate
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.memory import check_memory_limit


@dataclass(frozen=True, eq=False)
class FieldPredictor:
    """Composes the input transform, a fitted surrogate, conditioning and the offset.

    Attributes:
        data: The training data, with the layouts, `input_map` and `offset`.
        surrogate: The fitted surrogate.
        conditioning_data: Observations added after the fit, in order.
    """

    data: TrainingData
    surrogate: Surrogate
    conditioning_data: tuple[ConditioningData, ...] = ()

    @property
    def output_layout(self) -> OutputLayout:
        """The layout of the outputs of one run."""
        return self.data.output_layout

    @property
    def batch_shape(self) -> torch.Size:
        """The batch shape of the fantasy observations; empty if there are none."""
        return get_batch_shape(self.conditioning_data)

    def build_distribution_predictor(self, weights: Tensor | None = None) -> DistributionPredictor:
        """Build the differentiable map from `... x q x d` inputs to their noiseless distribution.

        Args:
            weights: `m x k` weights, to predict `field @ weights` in place of the field. Where
                projection commutes with conditioning, the field is never materialised.
        """
        predict_unconditioned: DistributionPredictor = self.surrogate.predict_distribution
        conditioning_data = self.conditioning_data
        deferred_weights = weights
        if weights is not None and (not conditioning_data or self.surrogate.has_fixed_modes):
            predict_unconditioned = self.surrogate.build_predictor(weights)
            conditioning_data = tuple(data.project(weights) for data in conditioning_data)
            deferred_weights = None

        def predict_distribution(X: Tensor) -> FactoredGaussian:
            network_inputs, offset = self.data.transform_inputs(X)
            distribution = predict_unconditioned(network_inputs)
            for observations in conditioning_data:
                distribution = observations.condition_distribution(distribution)
            if deferred_weights is not None:
                distribution = distribution.project(deferred_weights)
            if offset is None:
                return distribution
            if weights is not None:
                offset = offset.to(weights) @ weights
            return distribution.shift_mean(offset.to(distribution.mean))

        return predict_distribution

    def predict_distribution(self, X: Tensor, observation_noise: bool = False) -> FactoredGaussian:
        """Predict the joint distribution of the `... x q x m` unmasked values.

        Args:
            X: `... x q x d` inputs.
            observation_noise: Whether to add the surrogate's noise variance.
        """
        field_count = X.shape[:-1].numel() if isinstance(X, Tensor) else 0
        check_memory_limit(
            2 * field_count * self.output_layout.size,
            self.data.Y.device,
            f"A posterior over {field_count:,} fields",
        )
        distribution = self.build_distribution_predictor()(X)
        if observation_noise and bool(self.surrogate.noise_variance.any()):
            return distribution.replace_noise(self.surrogate.noise_variance)
        return distribution

    def compute_total_variance_process(self, X: Tensor) -> LatentProcess:
        """Compute the process whose covariance is the field's, summed over its `m` values.

        Args:
            X: `n x d` inputs.
        """
        network_inputs, _ = self.data.transform_inputs(X)
        process, variance_scale = self.surrogate.compute_total_variance_process(network_inputs)
        for observations in self.conditioning_data:
            process = ConditionedProcess(
                process, observations.latent_process, observations.cholesky_factor
            )
        return ScaledProcess(process, variance_scale)

    def compute_mean_norms(self, X: Tensor) -> Tensor:
        """Compute the Euclidean norm of each channel of the posterior mean.

        Args:
            X: `n x d` inputs.

        Returns:
            `n x channels` norms.
        """
        if self._equals_surrogate:
            norms = self.surrogate.compute_mean_norms(self.data.transform_inputs(X)[0])
            if norms is not None:
                return norms
        predict_distribution = self.build_distribution_predictor()
        layout = self.output_layout
        chunk_norms = []
        for chunk in iterate_chunks(len(X), self.surrogate.elements_per_input + layout.size):
            mean = predict_distribution(X[chunk]).mean
            channels = mean.split(list(layout.channel_sizes), 1)
            chunk_norms.append(torch.stack([channel.norm(dim=1) for channel in channels], 1))
        return torch.cat(chunk_norms)

    def get_output_basis(self) -> Tensor | None:
        """Return `j x m` fields that span every mean and sample, or None if there are none."""
        return self.surrogate.get_output_basis() if self._equals_surrogate else None

    @property
    def _equals_surrogate(self) -> bool:
        """Whether neither conditioning nor an offset changes the surrogate's distribution."""
        return not self.conditioning_data and self.data.offset is None


def get_batch_shape(conditioning_data: tuple[ConditioningData, ...]) -> torch.Size:
    """Return the broadcast batch shape of the observations.

    Args:
        conditioning_data: Observations with `*batch_shape x k x m` residuals.
    """
    shapes = (observations.whitened_residuals.shape[:-2] for observations in conditioning_data)
    return torch.Size(np.broadcast_shapes(*shapes))
