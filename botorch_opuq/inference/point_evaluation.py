"""Evaluation of the prediction of one output at arbitrary points."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from botorch_opuq.fields.interpolation import as_points, check_inside_domain, compute_stencil
from botorch_opuq.fields.mesh_prediction import predict_on_mesh
from botorch_opuq.fields.output_layout import OutputBlock
from botorch_opuq.fields.stencil import Stencil
from botorch_opuq.inference.predictor import FieldPredictor
from botorch_opuq.utils.validation import ArrayLike


class FieldPredictionCache:
    """The terms of a prediction that do not depend on the evaluation points.

    Args:
        predictor: The fitted model, without a batch of fantasies.
        X: `n x d` inputs.
        observation_noise: Whether `std` includes the observation noise.

    Attributes:
        distribution: The distribution of the `n x m` values.
        std: Its `n x m` standard deviations.
        point_predictor: Maps `k x dim` points to the network's `n x channels x k` mean. None
            unless the network takes coordinates.
        interpolated_mean: The `n x m` term of the mean that must be interpolated. None if
            `point_predictor` gives the whole mean.
    """

    def __init__(self, predictor: FieldPredictor, X: Tensor, observation_noise: bool) -> None:
        if predictor.batch_shape:
            raise ValueError(
                "Expected a single model for prediction at points, got a batch of "
                f"{tuple(predictor.batch_shape)} fantasies. Use model.quantity(PointValue(...))."
            )
        self.layout = predictor.output_layout
        self.distribution = predictor.predict_distribution(X, observation_noise)
        self.std = self.distribution.std.to(predictor.data.Y)
        network_inputs, offset = predictor.data.transform_inputs(X)
        self.point_predictor: Callable[[Tensor], Tensor] | None = None
        has_network_domain = predictor.data.layouts.outputs.domain is not None
        if self.layout.is_plain and has_network_domain and not predictor.conditioning_data:
            self.point_predictor = predictor.surrogate.build_point_predictor(network_inputs)
        mean = self.distribution.mean if self.point_predictor is None else offset
        self.interpolated_mean = None if mean is None else mean.to(self.std)

    def select_channels(self, values: Tensor, block: OutputBlock) -> Tensor:
        """Convert `... x m` values to the `... x channels x nodes` values of one output."""
        block_values = values[..., self.layout.get_slice(block.name)]
        return block_values.unflatten(-1, (len(block.channel_sizes), block.channel_sizes[0]))

    def compute_mean(
        self, block: OutputBlock, points: Tensor, get_stencil: Callable[[], Stencil]
    ) -> Tensor:
        """Compute the `n x channels x k` real mean, differentiably in the points.

        Args:
            block: The output.
            points: `k x dim` coordinates.
            get_stencil: Returns their interpolation stencil. Called only if it is needed.
        """
        terms = []
        if self.point_predictor is not None:
            terms.append(self.point_predictor(points).to(self.std))
        if self.interpolated_mean is not None:
            nodal_mean = self.select_channels(self.interpolated_mean, block)
            channel_count = block.value_size // block.channel_sizes[0]
            terms.append(get_stencil().interpolate(nodal_mean[:, :channel_count]))
        return torch.stack(terms).sum(0)


class PointEvaluator(ABC):
    """Evaluates the predictions of one output at fixed points. See `create_point_evaluator`.

    Attributes:
        points: The coordinates, flattened to `k x dim`.
        row_shape: `[channels] x ...`, the shape of the prediction for one input.
    """

    def __init__(self, block: OutputBlock, points: ArrayLike) -> None:
        if block.layout.domain is None:
            raise ValueError(
                "Expected a model with a domain for prediction at points, got "
                f"{repr(block.name) if block.name else 'fields'} of shape {block.layout.shape} "
                "without one. Pass domain= to the model."
            )
        self.block = block
        self.domain = block.layout.domain
        coordinates = as_points(points, self.domain, "points")
        self.points = coordinates.reshape(-1, self.domain.dim)
        self.row_shape = (*block.layout.channel_shape, *coordinates.shape[:-1])

    @abstractmethod
    def _predict_channels(self, cache: FieldPredictionCache) -> tuple[Tensor, Tensor]:
        """Predict the `n x channels x k` moments of the real parts, then any imaginary parts."""

    def predict(self, cache: FieldPredictionCache) -> tuple[Tensor, Tensor]:
        """Predict the mean and standard deviation, each `n x *row_shape`.

        Args:
            cache: The prediction at the nodes.
        """
        mean, std = map(self.restore_shape, self._predict_channels(cache))
        return mean, std.abs() if self.block.is_complex else std

    def restore_shape(self, values: Tensor) -> Tensor:
        """Convert `n x channels x k` real values to `n x *row_shape` real or complex ones."""
        if self.block.is_complex:
            values = torch.complex(*values.chunk(2, 1))
        return values.reshape(len(values), *self.row_shape)


class _StencilEvaluator(PointEvaluator):
    """Interpolates on the user's domain, and caches the stencils.

    The standard deviation is a convex combination of its nodal values. The difference between two
    interpolation orders is added in quadrature, as an estimate of the interpolation error.
    """

    def __init__(self, block: OutputBlock, points: ArrayLike) -> None:
        super().__init__(block, points)
        check_inside_domain(self.domain, self.points.detach())
        self._stencils: dict[bool, Stencil] = {}

    def _get_stencil(self, *, coarse: bool = False) -> Stencil:
        if coarse not in self._stencils:
            self._stencils[coarse] = compute_stencil(self.domain, self.points, coarse=coarse)
        return self._stencils[coarse]

    def _predict_channels(self, cache: FieldPredictionCache) -> tuple[Tensor, Tensor]:
        coarse_stencil = self._get_stencil(coarse=True)
        squared_weights = coarse_stencil.weights.square()
        convex_weights = squared_weights / squared_weights.sum(1, keepdim=True)
        nodal_std = cache.select_channels(cache.std, self.block)
        std = Stencil(coarse_stencil.indices, convex_weights).interpolate(nodal_std)
        mean = cache.compute_mean(self.block, self.points, self._get_stencil)
        if cache.interpolated_mean is not None:
            nodal_mean = cache.select_channels(cache.interpolated_mean, self.block)
            high_order_mean = self._get_stencil().interpolate(nodal_mean)
            std = std.hypot(high_order_mean - coarse_stencil.interpolate(nodal_mean))
        return mean, std


class _MeshEvaluator(PointEvaluator):
    """Interpolates on a reference that was built from the runs, and that may move."""

    def _predict_channels(self, cache: FieldPredictionCache) -> tuple[Tensor, Tensor]:
        distribution = cache.distribution
        noise = distribution.noise_variance
        noise = torch.zeros_like(distribution.mean[0]) if noise is None else noise
        moments = [
            predict_on_mesh(
                self.domain,
                self.points,
                cache.select_channels(mean, self.block),
                cache.select_channels(distribution.compute_point_factors(index), self.block),
                cache.select_channels(noise, self.block),
                is_moving=self.block.is_moving,
            )
            for index, mean in enumerate(distribution.mean)
        ]
        means, stds = zip(*moments, strict=True)
        return torch.stack(means).to(cache.std), torch.stack(stds).to(cache.std)


def create_point_evaluator(block: OutputBlock, points: ArrayLike) -> PointEvaluator:
    """Validate points, and create the evaluator for an output's type of domain.

    Args:
        block: The output, which must have a domain.
        points: `... x dim` coordinates.
    """
    evaluator_type = _MeshEvaluator if block.domain_source == "derived" else _StencilEvaluator
    return evaluator_type(block, points)
