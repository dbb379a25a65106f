"""The base of ensembles and dropout: a Gaussian with the moments of several predictions."""

from abc import abstractmethod

import torch
from torch import Tensor

from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian
from botorch_opuq.posteriors.latent_process import LatentProcess, LinearProcess
from botorch_opuq.surrogates.network_base import NetworkSurrogate
from botorch_opuq.utils.chunking import iterate_chunks

_MAX_TOTAL_VARIANCE_OUTPUTS = 1024
"""Empirical: the total variance is estimated from this many outputs, to bound its memory."""


class SampleMomentSurrogate(NetworkSurrogate):
    """Predicts the sample mean and sample covariance of its members' predictions."""

    @abstractmethod
    def _predict_members(self, inputs: Tensor) -> list[Tensor]:
        """Return each member's `... x q x m` prediction at `... x q x p` inputs."""

    def predict_distribution(self, inputs: Tensor) -> FactoredGaussian:
        distribution = self._compute_member_moments(inputs)
        if not distribution.shared_factors.shape[-2]:
            return distribution
        return self.imputation_error.add_to_distribution(distribution, inputs)

    def _compute_member_moments(self, inputs: Tensor) -> FactoredGaussian:
        """Return the members' moments. A single member has no factors."""
        predictions = torch.stack(self._predict_members(inputs), -2)
        member_count, output_count = predictions.shape[-2:]
        mean = predictions.mean(-2)
        no_modes = predictions.new_empty(0, output_count)
        if member_count == 1:
            return FactoredGaussian(mean, None, no_modes, no_modes)
        deviations = (predictions - mean[..., None, :]) / (member_count - 1) ** 0.5
        return FactoredGaussian(mean, None, no_modes, deviations)

    def compute_total_variance_process(self, inputs: Tensor) -> tuple[LatentProcess, Tensor]:
        """Use the members' deviations at a fixed sample of the outputs as linear features."""
        generator = torch.Generator().manual_seed(0)
        permutation = torch.randperm(self.layouts.outputs.size, generator=generator, device="cpu")
        output_indices = permutation[:_MAX_TOTAL_VARIANCE_OUTPUTS].to(inputs.device)
        deviations = []
        for chunk in iterate_chunks(len(inputs), self.elements_per_input):
            factors = self._compute_member_moments(inputs[chunk]).shared_factors
            deviations.append(factors[..., output_indices].expand(len(inputs[chunk]), -1, -1))
        features = (torch.cat(deviations) / self.output_scaler.scale[output_indices]).flatten(1)
        return LinearProcess(features), features.new_full((len(inputs),), 1 / len(output_indices))
