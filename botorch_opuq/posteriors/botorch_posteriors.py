"""BoTorch posteriors that sample through the factors of a `FactoredGaussian`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch
from botorch.acquisition.objective import ExpectationPosteriorTransform, PosteriorTransform
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import RootLinearOperator
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from botorch_opuq.posteriors.factored_gaussian import BaseSampleCounts, FactoredGaussian
from botorch_opuq.posteriors.lazy_distribution import create_lazy_distribution
from botorch_opuq.utils.autograd import disable_inference_mode
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.memory import check_memory_limit

_MOMENT_SAMPLE_COUNT = 128
"""Samples for the moments of a nonlinear quantity. An empirical trade of cost against error."""


class FactoredPosterior(GPyTorchPosterior):
    """A posterior over `... x q x k` outputs, whose base samples have one flat event axis.

    Args:
        template: A `... x q x *` tensor with the posterior's batch shape, dtype and device.
        output_count: `k`.
        base_sample_counts: The base samples that one sample consumes.
    """

    def __init__(
        self, template: Tensor, output_count: int, base_sample_counts: BaseSampleCounts
    ) -> None:
        self.base_sample_counts = base_sample_counts
        self._shape = torch.Size([*template.shape[:-1], output_count])
        self._device = template.device
        self._dtype = template.dtype
        self._is_mt = output_count > 1  # The name is GPyTorchPosterior's.

    @abstractmethod
    def _transform_base_samples(self, base_samples: Tensor) -> Tensor:
        """Map `s x *base_sample_shape` base samples to `s x ... x q x k` samples."""

    @abstractmethod
    def compute_covariance_root(self, *, joint: bool) -> Tensor:
        """Compute factors whose outer products sum to the covariance.

        Args:
            joint: If False, reproduce only the `k x k` covariance at each point, which is cheaper.

        Returns:
            `j x ... x q x k` factors.
        """

    def apply_transform(self, transform: PosteriorTransform | None, X: Tensor) -> GPyTorchPosterior:
        """Apply a posterior transform.

        Args:
            transform: The transform, or None for the identity.
            X: The inputs of this posterior.
        """
        if isinstance(transform, ExpectationPosteriorTransform):
            return transform(GPyTorchPosterior(self.build_distribution(interleaved=False)), X=X)
        return self if transform is None else transform(self, X=X)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "distribution":
            raise AttributeError(name)
        return getattr(self.distribution, name)

    @property
    def distribution(self) -> MultivariateNormal:  # type: ignore[override]
        """The Gaussian with this posterior's mean and covariance, constructed lazily."""
        return create_lazy_distribution(lambda: self._multivariate_normal, is_multitask=self._is_mt)

    @cached_property
    def _multivariate_normal(self) -> MultivariateNormal:
        return self.build_distribution(interleaved=True)

    def build_distribution(self, *, interleaved: bool) -> MultivariateNormal:
        """Build the Gaussian with this posterior's mean and covariance.

        Args:
            interleaved: Whether the covariance is ordered by point first, or by output first.
        """
        root = self.compute_covariance_root(joint=True)
        root = root if interleaved else root.mT
        covariance = RootLinearOperator(root.flatten(-2).movedim(0, -1))
        if self._is_mt:
            return MultitaskMultivariateNormal(self.mean, covariance, interleaved=interleaved)
        return MultivariateNormal(self.mean[..., 0], covariance)

    @property
    def batch_shape(self) -> torch.Size:
        return self._shape[:-2]

    @property
    def base_sample_shape(self) -> torch.Size:
        return torch.Size([*self.batch_shape, self._count_base_samples(joint=True)])

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    def _extended_shape(self, sample_shape: torch.Size = torch.Size()) -> torch.Size:  # noqa: B008
        return torch.Size(sample_shape) + self._shape

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        """Sample differentiably from given base samples.

        Args:
            sample_shape: The leading shape of the result.
            base_samples: Standard normal `sample_shape x base_sample_shape` values. Batch axes
                may have size 1.

        Returns:
            `sample_shape x ... x q x k` samples.
        """
        base_sample_shape = self.base_sample_shape
        expected_shape = torch.Size(sample_shape) + base_sample_shape
        non_batch_shape = base_samples.shape[: len(sample_shape)] + base_samples.shape[-1:]
        if non_batch_shape != (*sample_shape, base_sample_shape[-1]):
            raise RuntimeError(
                f"Expected base_samples of shape {tuple(expected_shape)}, got "
                f"{tuple(base_samples.shape)}. Draw them with this posterior's base_sample_shape."
            )
        shape = self._extended_shape(sample_shape)
        check_memory_limit(shape.numel(), self.device, f"Samples of shape {tuple(shape)}")
        expanded = base_samples.to(self.dtype).expand(expected_shape)
        return self._transform_base_samples(expanded.reshape(-1, *base_sample_shape)).reshape(shape)

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        """Sample differentiably, with torch's global random number generator.

        Args:
            sample_shape: The leading shape of the result; `(1,)` by default.

        Returns:
            `sample_shape x ... x q x k` samples.
        """
        sample_shape = torch.Size([1] if sample_shape is None else sample_shape)
        base_samples = torch.randn(
            sample_shape + self.base_sample_shape, dtype=self.dtype, device=self.device
        )
        return self.rsample_from_base_samples(sample_shape, base_samples)

    def _count_base_samples(self, *, joint: bool) -> int:
        """Count the base samples of one joint sample, or of one sample of the marginals."""
        point_count = self._shape[-2] if joint else 1
        return self.base_sample_counts.shared + point_count * self.base_sample_counts.per_point

    def _expand_to_batch(self, base_samples: Tensor) -> Tensor:
        """Expand `s x j` base samples to `s x *batch_shape x j`."""
        unsqueezed = base_samples.view(len(base_samples), *[1] * len(self.batch_shape), -1)
        return unsqueezed.expand(-1, *self.batch_shape, -1)


class GaussianPosterior(FactoredPosterior):
    """The exact posterior of a field, or of linear quantities.

    Args:
        gaussian: The distribution of the `... x q x k` outputs.
    """

    def __init__(self, gaussian: FactoredGaussian) -> None:
        super().__init__(gaussian.mean, gaussian.mean.shape[-1], gaussian.base_sample_counts)
        self._gaussian = gaussian

    @property
    def mean(self) -> Tensor:
        return self._gaussian.mean

    @property
    def variance(self) -> Tensor:
        return self._gaussian.variance

    def _transform_base_samples(self, base_samples: Tensor) -> Tensor:
        return self._gaussian.transform_base_samples(base_samples)

    def compute_covariance_root(self, *, joint: bool) -> Tensor:
        rank = self._count_base_samples(joint=joint)
        check_memory_limit(rank * self._shape.numel(), self.device, "The covariance root")
        identity = torch.eye(rank, dtype=self.dtype, device=self.device)
        centered = self._gaussian.shift_mean(-self.mean)
        return centered.transform_base_samples(self._expand_to_batch(identity), joint=joint)


class SampledPosterior(FactoredPosterior):
    """The posterior of nonlinear quantities. Its moments are estimated with fixed base samples.

    Args:
        gaussian: The distribution of the `... x q x m` field.
        output_transform: Maps `... x m` fields to `... x k` quantities.
        output_count: `k`.
    """

    def __init__(
        self,
        gaussian: FactoredGaussian,
        output_transform: Callable[[Tensor], Tensor],
        output_count: int,
    ) -> None:
        super().__init__(gaussian.mean, output_count, gaussian.base_sample_counts)
        self._gaussian = gaussian
        self._output_transform = output_transform

    def _transform_base_samples(self, base_samples: Tensor, joint: bool = True) -> Tensor:
        def sample_outputs(base_sample_chunk: Tensor) -> Tensor:
            fields = self._gaussian.transform_base_samples(base_sample_chunk, joint=joint)
            return self._output_transform(fields)

        chunks = list(iterate_chunks(len(base_samples), self._gaussian.mean.numel()))
        if len(chunks) == 1:
            return sample_outputs(base_samples)
        if not torch.is_grad_enabled():
            # The first call of `checkpoint` imports torch's compiler, which takes seconds.
            return torch.cat([sample_outputs(base_samples[chunk]) for chunk in chunks])
        process = self._gaussian.latent_process
        if process is not None:
            # Fill the cached property first: a checkpoint must recompute the same operations.
            _ = process.cholesky_factor if joint else process.variance
        # Checkpointing frees the fields of each chunk, and recomputes them in the backward pass.
        samples = [
            checkpoint(sample_outputs, base_samples[chunk], use_reentrant=False) for chunk in chunks
        ]
        return torch.cat(samples)

    def _compute_moment_samples(self, *, joint: bool) -> Tensor:
        base_samples = _build_antithetic_base_samples(self._count_base_samples(joint=joint))
        base_samples = base_samples.to(self.device, self.dtype)
        return self._transform_base_samples(self._expand_to_batch(base_samples), joint)

    @cached_property
    def _marginal_samples(self) -> Tensor:
        return self._compute_moment_samples(joint=False)

    @property
    def mean(self) -> Tensor:
        return self._marginal_samples.mean(0)

    @property
    def variance(self) -> Tensor:
        return self._marginal_samples.var(0)

    def compute_covariance_root(self, *, joint: bool) -> Tensor:
        samples = self._compute_moment_samples(joint=True) if joint else self._marginal_samples
        return (samples - samples.mean(0)) / (_MOMENT_SAMPLE_COUNT - 1) ** 0.5


@lru_cache(maxsize=8)
@disable_inference_mode()
def _build_antithetic_base_samples(dimension: int) -> Tensor:
    """Build deterministic `_MOMENT_SAMPLE_COUNT x dimension` base samples.

    Each column has sample mean 0 and sample variance 1, and the leading columns are orthogonal.
    """
    pair_count = _MOMENT_SAMPLE_COUNT // 2
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        samples = torch.randn(pair_count, dimension, generator=generator, dtype=torch.float64)
        orthogonal_count = min(dimension, pair_count)
        samples[:, :orthogonal_count] = torch.linalg.qr(samples[:, :orthogonal_count]).Q
    samples *= ((_MOMENT_SAMPLE_COUNT - 1) / 2) ** 0.5 / samples.norm(dim=0)
    return torch.cat([samples, -samples])
