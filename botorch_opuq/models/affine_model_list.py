"""Affine combinations of the outputs of independent models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import Posterior
from torch import Tensor, nn

from botorch_opuq.posteriors.botorch_posteriors import FactoredPosterior
from botorch_opuq.posteriors.factored_gaussian import BaseSampleCounts


class AffineModelList(Model):
    """The model of `outputs @ weights + bias`, for the `k` concatenated outputs of `models`.

    Unlike a `ModelList`, it supports `ScalarizedPosteriorTransform` for joint batches.

    Args:
        models: Independent models whose posteriors are `FactoredPosterior`s.
        weights: `k x j`.
        bias: `j`.
    """

    def __init__(self, models: Sequence[Model], weights: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)
        self.weights = weights
        self.bias = bias

    @property
    def num_outputs(self) -> int:
        return len(self.bias)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    @property
    def is_differentiable(self) -> bool:
        """Whether the posterior of every component is differentiable in its inputs."""
        return all(getattr(model, "is_differentiable", True) for model in self.models)

    def get_models(self) -> list[Model]:
        """Return the component models, in order."""
        return cast(list[Model], list(self.models))

    def apply_affine_map(self, weights: Tensor, bias: Tensor | float = 0.0) -> AffineModelList:
        """Return the model of `outputs @ weights + bias`, for this model's `j` outputs.

        Args:
            weights: `j x i`.
            bias: A scalar, or `i` values.
        """
        return AffineModelList(
            self.get_models(), self.weights @ weights, self.bias @ weights + bias
        )

    def subset_output(self, idcs: list[int]) -> AffineModelList:
        """Return the model of some outputs.

        Args:
            idcs: The indices of the outputs to keep.
        """
        identity = torch.diag(torch.ones_like(self.bias))
        return self.apply_affine_map(identity[:, idcs])

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """Compute the joint posterior over `batch x q x num_outputs` values.

        Args:
            X: `batch x q x d` inputs.
            output_indices: The outputs to keep.
            observation_noise: Whether each component adds its noise. A tensor is not supported.
            posterior_transform: Applied to the result.
        """
        if isinstance(observation_noise, Tensor):
            raise NotImplementedError(
                "Expected observation_noise to be a bool for an AffineModelList, got a tensor. "
                "Pass True to add each model's own noise."
            )
        model = self if output_indices is None else self.subset_output(output_indices)
        if isinstance(posterior_transform, ScalarizedPosteriorTransform):
            weights = posterior_transform.get_buffer("weights").to(self.bias)[:, None]
            model = model.apply_affine_map(weights, posterior_transform.offset)
            posterior_transform = None
        components = self.get_models()
        weight_blocks = model.weights.split([component.num_outputs for component in components])
        terms = []
        for component, weight_block in zip(components, weight_blocks, strict=True):
            # The first component is always evaluated, because it determines the batch shape.
            if weight_block.any() or component is components[0]:
                component_posterior = component.posterior(X, observation_noise=observation_noise)
                terms.append((cast(FactoredPosterior, component_posterior), weight_block))
        return _AffinePosterior(terms, model.bias).apply_transform(posterior_transform, X)


class _AffinePosterior(FactoredPosterior):
    """The posterior of `bias + sum(outputs @ weights)` over independent posteriors.

    The shared base samples of all terms come first, followed by those of each point in turn.

    Args:
        terms: Pairs of a posterior over `k` outputs and its `k x j` weights.
        bias: `j`.
    """

    def __init__(self, terms: Sequence[tuple[FactoredPosterior, Tensor]], bias: Tensor) -> None:
        self._terms = terms
        self._bias = bias
        self._shared_counts = [posterior.base_sample_counts.shared for posterior, _ in terms]
        self._per_point_counts = [posterior.base_sample_counts.per_point for posterior, _ in terms]
        first_posterior, _ = terms[0]
        template = bias.expand(*first_posterior._extended_shape()[:-1], -1)
        counts = BaseSampleCounts(sum(self._shared_counts), sum(self._per_point_counts))
        super().__init__(template, len(bias), counts)

    @property
    def mean(self) -> Tensor:
        means = (posterior.mean.to(weights) @ weights for posterior, weights in self._terms)
        return sum(means, self._bias)

    @property
    def variance(self) -> Tensor:
        return self.compute_covariance_root(joint=False).square().sum(0)

    def compute_covariance_root(self, *, joint: bool) -> Tensor:
        roots = [
            posterior.compute_covariance_root(joint=joint).to(weights) @ weights
            for posterior, weights in self._terms
        ]
        return torch.cat(roots)

    def _transform_base_samples(self, base_samples: Tensor) -> Tensor:
        shared_count = self.base_sample_counts.shared
        point_count = self._shape[-2]
        sample_shape = base_samples.shape[:1]
        shared_blocks = base_samples[..., :shared_count].split(self._shared_counts, -1)
        pointwise_samples = base_samples[..., shared_count:].unflatten(-1, (point_count, -1))
        pointwise_blocks = pointwise_samples.split(self._per_point_counts, -1)
        samples = self._bias
        for (posterior, weights), shared_block, pointwise_block in zip(
            self._terms, shared_blocks, pointwise_blocks, strict=True
        ):
            term_base_samples = torch.cat([shared_block, pointwise_block.flatten(-2)], -1)
            term_samples = posterior.rsample_from_base_samples(sample_shape, term_base_samples)
            samples = samples + term_samples.to(weights) @ weights
        return samples
