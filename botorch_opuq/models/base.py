"""The implementation of BoTorch's `posterior` that field and quantity models share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor
from torch.nn.functional import pad

from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.models.function_draws import FunctionDrawPaths, FunctionDraws
from botorch_opuq.posteriors.botorch_posteriors import (
    FactoredPosterior,
    GaussianPosterior,
    SampledPosterior,
)
from botorch_opuq.posteriors.output_distribution import OutputDistribution
from botorch_opuq.utils.seeding import fork_seeded_rng, sample_seed
from botorch_opuq.utils.validation import check_count


class FactoredGaussianModel(Model, FantasizeMixin):  # type: ignore[misc]
    """A BoTorch model whose outputs are a function of a `FactoredGaussian`."""

    likelihood = None

    @abstractmethod
    def _predict_outputs(self, X: Tensor, observation_noise: bool) -> OutputDistribution:
        """Predict the outputs at `... x q x d` inputs, with or without the model's noise."""

    @abstractmethod
    def _build_output_predictor(self) -> Callable[[Tensor], OutputDistribution]:
        """Build `_predict_outputs` without noise, for the current fit and no later one."""

    @abstractmethod
    def _get_training_data(self) -> TrainingData:
        """Get the training data of the model of the field."""

    def draw_functions(self, count: int | torch.Size, seed: int | None = None) -> FunctionDraws:
        """Draw functions of the input from the posterior.

        Args:
            count: The number of draws, or the shape of their batch.
            seed: Determines the draws. By default, it comes from torch's global generator.

        Returns:
            A differentiable map from `...` inputs to `count x ... x num_outputs` values.
        """
        sample_shape = torch.Size(count if isinstance(count, tuple) else [count])
        check_count(sample_shape.numel(), "count")
        if self.batch_shape:
            raise NotImplementedError(
                "Expected a single model to draw functions from, got a batch of "
                f"{tuple(self.batch_shape)} fantasies. Condition on one of them."
            )
        with fork_seeded_rng(sample_seed() if seed is None else seed, torch.device("cpu")):
            return FunctionDraws(
                self._build_output_predictor(), self._get_training_data(), sample_shape
            )

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> GPyTorchPosterior:
        """Compute the joint posterior over `batch x q x num_outputs` values.

        Args:
            X: `batch x q x d` inputs in the user's units, each flattened in C order.
            output_indices: The outputs to keep.
            observation_noise: True adds the model's noise. A tensor that broadcasts to
                `batch x q x outputs` adds those variances instead.
            posterior_transform: Applied to the result.
        """
        if isinstance(observation_noise, Tensor):
            outputs = self._predict_outputs(X, observation_noise=False)
            covers_all_outputs = observation_noise.shape[-1:] == (outputs.output_count,)
            if output_indices is not None and not covers_all_outputs:
                outputs = _select_outputs(outputs, output_indices)
                output_indices = None
            outputs = _add_noise(outputs, observation_noise)
        else:
            outputs = self._predict_outputs(X, bool(observation_noise))
        if output_indices is not None:
            outputs = _select_outputs(outputs, output_indices)
        if isinstance(posterior_transform, ScalarizedPosteriorTransform):
            return _build_posterior(_scalarize_outputs(outputs, posterior_transform))
        return _build_posterior(outputs).apply_transform(posterior_transform, X)

    def forward(self, X: Tensor) -> torch.distributions.Distribution:
        """Return the Gaussian with the posterior's moments, as a GPyTorch model does.

        Args:
            X: `batch x q x d` inputs.
        """
        return self.posterior(X).distribution


@DrawMatheronPaths.register(FactoredGaussianModel)
def _draw_paths(
    model: FactoredGaussianModel, sample_shape: torch.Size, **_: object
) -> FunctionDrawPaths:
    """Serve `draw_matheron_paths`, whose other arguments are specific to GPyTorch models."""
    return FunctionDrawPaths(model.draw_functions(torch.Size(sample_shape)))


def _build_posterior(outputs: OutputDistribution) -> FactoredPosterior:
    if outputs.transform is None:
        return GaussianPosterior(outputs.gaussian)
    return SampledPosterior(outputs.gaussian, outputs.transform, outputs.output_count)


def _select_outputs(outputs: OutputDistribution, indices: list[int]) -> OutputDistribution:
    gaussian, transform, output_count = outputs
    if not len(indices) or not all(-output_count <= index < output_count for index in indices):
        raise IndexError(
            f"Expected one or more output_indices below {output_count}, the number of outputs, got "
            f"{indices}. Omit output_indices to keep all outputs."
        )
    if transform is None:
        return OutputDistribution(gaussian.select_outputs(list(indices)), None, len(indices))
    return OutputDistribution(
        gaussian, lambda values: transform(values)[..., indices], len(indices)
    )


def _scalarize_outputs(
    outputs: OutputDistribution, scalarization: ScalarizedPosteriorTransform
) -> OutputDistribution:
    gaussian, transform, output_count = outputs
    weights = scalarization.get_buffer("weights").to(gaussian.mean)[:, None]
    offset = scalarization.offset
    if len(weights) != output_count:
        raise ValueError(
            f"Expected {output_count} weights in posterior_transform, got {len(weights)}. Pass one "
            "weight per output."
        )
    if transform is None:
        return OutputDistribution(gaussian.project(weights).shift_mean(offset), None, 1)
    return OutputDistribution(gaussian, lambda values: transform(values) @ weights + offset, 1)


def _add_noise(outputs: OutputDistribution, noise_variance: Tensor) -> OutputDistribution:
    gaussian, transform, output_count = outputs
    shape = (*gaussian.mean.shape[:-1], output_count)
    size_pairs = zip(noise_variance.shape[::-1], shape[::-1], strict=False)
    sizes_broadcast = all(size in (1, expected_size) for size, expected_size in size_pairs)
    if noise_variance.ndim > len(shape) or not sizes_broadcast:
        raise ValueError(
            f"Expected observation_noise to broadcast to {shape}, got shape "
            f"{tuple(noise_variance.shape)}. Pass one variance per point and output."
        )
    noise_variance = noise_variance.expand(shape)
    if transform is None:
        return OutputDistribution(gaussian.replace_noise(noise_variance), None, output_count)
    # Append one pure-noise value per output to the Gaussian, and add it after the transform.
    value_count = gaussian.mean.shape[-1]
    noise_factors = pad(torch.eye(output_count, device=gaussian.mean.device), (value_count, 0))
    augmented = gaussian.pad_outputs(output_count).replace_noise(noise_variance, noise_factors)

    def transform_and_add_noise(values: Tensor) -> Tensor:
        return transform(values[..., :value_count]) + values[..., value_count:]

    return OutputDistribution(augmented, transform_and_add_noise, output_count)
