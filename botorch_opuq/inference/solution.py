"""The prediction for one input as a differentiable function of position."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.interpolation import check_inside_domain, compute_stencil
from botorch_opuq.inference.point_evaluation import FieldPredictionCache, PointEvaluator
from botorch_opuq.inference.point_prediction import (
    assign_points,
    create_evaluators,
    evaluate_outputs,
)
from botorch_opuq.inference.prediction import OutputValues, Prediction, name_outputs
from botorch_opuq.inference.predictor import FieldPredictor
from botorch_opuq.utils.autograd import disable_inference_mode, enable_grad_if_required
from botorch_opuq.utils.chunking import iterate_chunks

_ELEMENTS_PER_POINT = 4096
"""An empirical estimate of the autograd graph's size per point, which sets the chunk size."""


class Solution:
    """The prediction for one input, at any point. `OperatorModel.solution` creates one.

    Later fits of the model do not change a solution. All results are differentiable in `x` and in
    the points, if those require gradients. For named outputs, the results are dicts, and the points
    may be a dict too.

    Args:
        predictor: The fitted model.
        x: One input, in any form of a row of `train_X`.
        observation_noise: Whether `std` includes the observation noise.
    """

    def __init__(self, predictor: FieldPredictor, x: Any, observation_noise: bool) -> None:
        self._layout = predictor.output_layout
        rows = predictor.data.parse_inputs(x, "x")
        input_count = rows.shape[:-1].numel()
        if input_count != 1:
            raise ValueError(
                f"Expected x to be one input of shape {predictor.data.input_layout.shape}, got "
                f"{input_count} inputs. For several, use predict(X, at=points)."
            )
        with disable_inference_mode(), enable_grad_if_required(rows):
            self._input = rows.reshape(1, -1).clone()
            self._cache = FieldPredictionCache(predictor, self._input, observation_noise)

    def __call__(self, points: Any) -> Prediction:
        """Predict the mean and standard deviation, each `[channels] x ...`.

        Args:
            points: `... x dim`, in the domain's coordinates.
        """
        evaluators = self._create_evaluators(points)
        with enable_grad_if_required(self._input, *(item.points for item in evaluators.values())):
            moments = [values[0] for values in evaluate_outputs(self._cache, evaluators)]
        return Prediction.from_outputs(self._layout.names, moments)

    def gradient(self, points: Any) -> OutputValues:
        """Compute the `[channels] x ... x dim` spatial gradient of the mean.

        Args:
            points: `... x dim`, in the domain's coordinates.
        """
        gradients = self._compute_derivatives(points, second_order=False)
        return name_outputs(gradients, gradients.values())

    def laplacian(self, points: Any, axes: tuple[int, ...] | None = None) -> OutputValues:
        """Compute the `[channels] x ...` Laplacian of the mean.

        Args:
            points: `... x dim`, in the domain's coordinates.
            axes: The axes whose second derivatives are summed; all by default.
        """
        derivatives = self._compute_derivatives(points, second_order=True)
        sums = [values[..., axes or slice(None)].sum(-1) for values in derivatives.values()]
        return name_outputs(derivatives, sums)

    def _create_evaluators(self, points: Any) -> dict[str, PointEvaluator]:
        return create_evaluators(self._layout, assign_points(self._layout, points))

    @disable_inference_mode()
    def _compute_derivatives(self, points: Any, *, second_order: bool) -> dict[str, Tensor]:
        """Compute each output's `[channels] x ... x dim` gradient, or diagonal of the Hessian."""
        evaluators = self._create_evaluators(points)
        return {name: self._differentiate(item, second_order) for name, item in evaluators.items()}

    def _differentiate(self, evaluator: PointEvaluator, second_order: bool) -> Tensor:
        keeps_graph = torch.is_grad_enabled() and (
            self._input.requires_grad or evaluator.points.requires_grad
        )
        domain = evaluator.domain
        if evaluator.block.is_moving:
            domain = self._build_moved_domain(evaluator)
        check_inside_domain(domain, evaluator.points.detach())
        differentiate = _compute_hessian_diagonals if second_order else _compute_gradients
        chunk_derivatives = []
        for chunk in iterate_chunks(len(evaluator.points), _ELEMENTS_PER_POINT):
            with torch.enable_grad():
                chunk_points = evaluator.points[chunk].clone().requires_grad_()
                get_stencil = partial(compute_stencil, domain, chunk_points)
                mean = self._cache.compute_mean(evaluator.block, chunk_points, get_stencil)[0]
                derivatives = torch.stack([differentiate(values, chunk_points) for values in mean])
            chunk_derivatives.append(derivatives if keeps_graph else derivatives.detach())
        by_axis = torch.cat(chunk_derivatives, 1).to(self._cache.std).movedim(-1, 0)
        return evaluator.restore_shape(by_axis).movedim(0, -1)

    def _build_moved_domain(self, evaluator: PointEvaluator) -> Domain:
        """Build the domain of the predicted nodes, on which the mean has smooth derivatives."""
        if self._input.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                "Expected an input that does not require gradients for spatial derivatives on a "
                "moving geometry, got one that does. Pass x.detach()."
            )
        reference = evaluator.domain
        mean = self._cache.select_channels(self._cache.distribution.mean[0], evaluator.block)
        nodes = mean[-reference.dim :].T.detach().to(reference.nodes)
        if reference.scattered is not None:
            return Domain.points(nodes)
        axes = [
            start.lerp(end, (axis - axis[0]) / (axis[-1] - axis[0])) if len(axis) > 1 else axis
            for axis, start, end in zip(reference.axes, nodes[0], nodes[-1], strict=True)
        ]
        return Domain.grid(*axes)


def _compute_gradients(values: Tensor, points: Tensor) -> Tensor:
    """Compute the `k x dim` gradients of `k` values that each depend on one row of `points`."""
    # The zero term keeps `points` in the graph if the values are constant or linear in them.
    total = values.sum().cpu() + 0 * points.square().sum()
    return torch.autograd.grad(total, points, create_graph=True)[0]


def _compute_hessian_diagonals(values: Tensor, points: Tensor) -> Tensor:
    """Compute the `k x dim` unmixed second derivatives; see `_compute_gradients`."""
    gradients = _compute_gradients(values, points)
    columns = [
        _compute_gradients(gradients[:, axis], points)[:, axis] for axis in range(points.shape[1])
    ]
    return torch.stack(columns, 1)
