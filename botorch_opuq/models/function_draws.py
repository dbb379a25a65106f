"""Draws from a model's posterior that are fixed, differentiable functions of the input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from botorch.sampling.pathwise.paths import SamplePath
from torch import Tensor

from botorch_opuq.data.input_region import InputRegion
from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.posteriors.output_distribution import OutputDistribution
from botorch_opuq.posteriors.process_features import ProcessFeatures
from botorch_opuq.utils.autograd import disable_inference_mode, enable_grad_if_required
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.memory import check_memory_limit

_ANCHOR_COUNT = 512
"""Empirical: bounds the cost per input, which is linear in it."""
_ELEMENTS_PER_INPUT = 16 * _ANCHOR_COUNT
"""An estimate of the temporary elements of one input's features, which sets the chunk size."""


class FunctionDraws:
    """Posterior draws of a model's `k` outputs. `draw_functions` creates them.

    At every input, the draws have the posterior's distribution over the outputs. Their correlation
    between inputs approximates the posterior's. The cost is linear in the number of inputs, and
    later fits of the model do not change them. Random numbers come from the global CPU generator.

    Args:
        predict_outputs: Maps `... x q x d` inputs to the noiseless distribution of their outputs.
        data: The model's training data.
        sample_shape: The shape of the batch of draws.
    """

    @disable_inference_mode()
    @torch.no_grad()
    def __init__(
        self,
        predict_outputs: Callable[[Tensor], OutputDistribution],
        data: TrainingData,
        sample_shape: torch.Size,
    ) -> None:
        self.sample_shape = sample_shape
        self._predict_outputs = predict_outputs
        self._data = data
        self._region = InputRegion(data)
        gaussian, _, self.output_count = predict_outputs(data.X[:1])
        self._value_count = gaussian.mean.shape[-1]

        def sample_weights(*shape: int) -> Tensor:
            shape = (*sample_shape, *shape)
            check_memory_limit(torch.Size(shape).numel(), data.X.device, "The draws' weights")
            return torch.randn(shape, dtype=torch.float64, device="cpu").to(data.X.device)

        self._shared_weights = sample_weights(1, gaussian.shared_factors.shape[-2])
        self._features = None
        if gaussian.latent_process is not None:
            anchors = self._region.sample(_ANCHOR_COUNT)
            anchor_process = predict_outputs(anchors).gaussian.latent_process
            assert anchor_process is not None
            self._features = ProcessFeatures(anchor_process, self._region.to_unit(anchors))
            self._mode_weights = sample_weights(self._features.count, gaussian.modes.shape[-2])

    def __call__(self, X: Any) -> Tensor:
        """Evaluate every draw at every input, differentiably if `X` requires gradients.

        Args:
            X: `...` inputs in any form of `train_X`.

        Returns:
            `*sample_shape x ... x k` outputs.
        """
        X = self._data.parse_inputs(X)
        rows = X.reshape(-1, X.shape[-1])
        draw_count = self.sample_shape.numel()
        shape = torch.Size([*self.sample_shape, *X.shape[:-1], self.output_count])
        check_memory_limit(shape.numel(), self._data.X.device, f"Draws of shape {tuple(shape)}")
        elements_per_input = _ELEMENTS_PER_INPUT + draw_count * self._value_count
        chunks = list(iterate_chunks(len(rows), elements_per_input))
        if not chunks:
            return self._data.Y.new_empty(shape)
        with enable_grad_if_required(X):
            return torch.cat([self.evaluate_batch(rows[chunk]) for chunk in chunks], -2).view(shape)

    def evaluate_batch(self, X: Tensor) -> Tensor:
        """Evaluate each draw at its own inputs.

        Args:
            X: `... x q x d` inputs, whose batch shape broadcasts with `sample_shape`.

        Returns:
            `... x q x k` outputs.
        """
        gaussian, transform, _ = self._predict_outputs(X)
        coefficients = None
        if self._features is not None and gaussian.latent_process is not None:
            features = self._features.evaluate(gaussian.latent_process, self._region.to_unit(X))
            coefficients = torch.einsum("...qf,...fr->...qr", features, self._mode_weights)
            coefficients = coefficients.to(gaussian.mean)
        values = gaussian.combine_terms(coefficients, self._shared_weights.to(gaussian.mean))
        batch_shape = torch.broadcast_shapes(X.shape[:-2], self.sample_shape)
        values = values.expand(*batch_shape, -1, -1)
        return values if transform is None else transform(values)


class FunctionDrawPaths(SamplePath):
    """`FunctionDraws` with the shapes of BoTorch's Matheron paths.

    Args:
        draws: The draws to evaluate.
    """

    def __init__(self, draws: FunctionDraws) -> None:
        super().__init__()
        self.draws = draws

    def forward(self, X: Tensor) -> Tensor:
        """Map `... x q x d` inputs to `... x q`, or `... x 1 x q x d` inputs to `... x k x q`."""
        if self.draws.output_count == 1:
            return self.draws.evaluate_batch(X)[..., 0]
        if X.ndim > 2 and X.shape[-3] != 1:
            raise ValueError(
                "Expected X of shape ... x 1 x q x d for paths with several outputs, got shape "
                f"{tuple(X.shape)}. Pass X.unsqueeze(-3), or use model.draw_functions."
            )
        return self.draws.evaluate_batch(X.squeeze(-3) if X.ndim > 2 else X).mT

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """Do nothing, because the models have no ensemble dimension."""
