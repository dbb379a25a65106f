"""Prediction of all outputs at the points of `predict(X, at=...)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from botorch_opuq.fields.output_layout import OutputBlock, OutputLayout
from botorch_opuq.inference.point_evaluation import (
    FieldPredictionCache,
    PointEvaluator,
    create_point_evaluator,
)
from botorch_opuq.inference.prediction import Prediction, evaluate_in_chunks
from botorch_opuq.inference.predictor import FieldPredictor


def predict_at_points(
    predictor: FieldPredictor, X: Tensor, at: Any, observation_noise: bool
) -> Prediction:
    """Predict the mean and standard deviation at points.

    Args:
        predictor: The fitted model.
        X: `... x d` inputs.
        at: `... x dim` points, a list with one array of them per input, or a dict of either by
            output name.
        observation_noise: Whether `std` includes the observation noise.
    """
    layout = predictor.output_layout
    points = assign_points(layout, at)
    per_input_points = {
        name: point_sets
        for name, point_sets in points.items()
        if _is_per_input(point_sets, layout[name])
    }
    shared_evaluators = create_evaluators(
        layout, {name: points[name] for name in points.keys() - per_input_points.keys()}
    )

    def predict_inputs(inputs: Tensor, evaluators: Mapping[str, PointEvaluator]) -> list[Tensor]:
        def predict_chunk(rows: Tensor) -> list[Tensor]:
            cache = FieldPredictionCache(predictor, rows, observation_noise)
            return evaluate_outputs(cache, evaluators)

        point_sets = [evaluator.points for evaluator in evaluators.values()]
        return evaluate_in_chunks(predictor, inputs, predict_chunk, point_sets)

    if not per_input_points:
        return Prediction.from_outputs(layout.names, predict_inputs(X, shared_evaluators))
    rows = X.reshape(-1, X.shape[-1])
    for point_sets in per_input_points.values():
        if len(point_sets) != len(rows):
            raise ValueError(
                f"Expected at= to hold one array of points for each of the {len(rows)} inputs, got "
                f"a list of {len(point_sets)}. Pass points that all inputs share as one array."
            )
    row_moments = []
    for index, row in enumerate(rows):
        row_points = {name: point_sets[index] for name, point_sets in per_input_points.items()}
        evaluators = shared_evaluators | create_evaluators(layout, row_points)
        row_moments.append(predict_inputs(row, evaluators))
    moments = [
        list(values) if name in per_input_points else torch.stack(values)
        for name, values in zip(layout.names * 2, zip(*row_moments, strict=True), strict=True)
    ]
    return Prediction.from_outputs(layout.names, moments)


def assign_points(layout: OutputLayout, at: Any) -> dict[str, Any]:
    """Get the points of each output that `at` applies to.

    Args:
        layout: The outputs.
        at: A dict by output name, or points for all outputs that have coordinates.
    """
    if isinstance(at, Mapping):
        if not at or not set(at) <= set(layout.names):
            raise ValueError(
                f"Expected the keys of the points to be among the outputs {list(layout.names)}, "
                f"got {list(at)}. For an unnamed output, pass the points themselves."
            )
        return dict(at)
    domains = {b.name: b.layout.domain for b in layout.blocks if b.layout.domain is not None}
    names = [name for name in domains if layout[name].domain_source != "default"] or list(domains)
    dims = {name: domains[name].dim for name in names}
    if len(set(dims.values())) > 1:
        raise ValueError(
            f"Expected a dict of points by output name, because the outputs have the dimensions "
            f"{dims}, got one set of points. Pass {{{names[0]!r}: points}}."
        )
    return dict.fromkeys(names or layout.names, at)


def create_evaluators(layout: OutputLayout, points: Mapping[str, Any]) -> dict[str, PointEvaluator]:
    """Create an evaluator for each output of `layout` that has an entry in `points`."""
    return {
        block.name: create_point_evaluator(block, points[block.name])
        for block in layout.blocks
        if block.name in points
    }


def evaluate_outputs(
    cache: FieldPredictionCache, evaluators: Mapping[str, PointEvaluator]
) -> list[Tensor]:
    """Compute the means of all outputs, followed by their standard deviations.

    Args:
        cache: The prediction at the nodes.
        evaluators: By output name. An output without one is predicted at its nodes.
    """
    moments = []
    for block in cache.layout.blocks:
        if block.name in evaluators:
            moments.append(evaluators[block.name].predict(cache))
            continue
        columns = cache.layout.get_slice(block.name)
        mean = block.unflatten(cache.distribution.mean[:, columns].to(cache.std))
        moments.append((mean, block.unflatten_std(cache.std[:, columns])))
    return [values for moment in zip(*moments, strict=True) for values in moment]


def _is_per_input(points: Any, block: OutputBlock) -> bool:
    """Whether `points` is a list of arrays that each hold several points, and not one."""
    if not isinstance(points, Sequence) or not points or block.layout.domain is None:
        return False
    min_ndim = min(block.layout.domain.dim, 2)
    return all(getattr(item, "ndim", 0) >= min_ndim for item in points)
