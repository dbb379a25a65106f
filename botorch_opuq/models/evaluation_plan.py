"""The cheapest exact way to evaluate quantities for one fit of a model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.fields.functionals import Functional, LinearFunctional, SumOfSquares
from botorch_opuq.models.field_model import FieldModel
from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian
from botorch_opuq.surrogates.base import DistributionPredictor
from botorch_opuq.utils.autograd import disable_inference_mode


class EvaluationPlan(NamedTuple):
    """A predictor of few values, and the map from those to the quantities.

    Attributes:
        predict_distribution: Predicts `field @ projection`, or the field if that is None.
        functionals: Map the predicted values to the quantities; None if they are the quantities.
        projection: `m x j` weights, or None.
    """

    predict_distribution: DistributionPredictor
    functionals: tuple[Functional, ...] | None
    projection: Tensor | None


class AffineMap(NamedTuple):
    """The map `values @ weights + offsets` from `m` values to `k` linear quantities."""

    weights: Tensor
    offsets: Tensor


def stack_linear_functionals(
    functionals: Sequence[Functional], device: torch.device
) -> AffineMap | None:
    """Combine `functionals` to one map on `device`, or return None if any is nonlinear."""
    linear_functionals = [item for item in functionals if isinstance(item, LinearFunctional)]
    if len(linear_functionals) < len(functionals):
        return None
    weights = torch.stack([item.weights.to(device) for item in linear_functionals], 1)
    return AffineMap(weights, weights.new_tensor([item.offset for item in linear_functionals]))


@disable_inference_mode()
@torch.no_grad()
def build_evaluation_plan(model: FieldModel, functionals: tuple[Functional, ...]) -> EvaluationPlan:
    """Project the field as early as the structure of the quantities allows.

    Linear quantities are predicted directly. Linear and quadratic ones are expressed in a basis
    that spans all samples of the field, if it has at most `m / 2` vectors. The cost of a sample is
    then independent of `m`.

    Args:
        model: The fitted model of the field.
        functionals: The quantities.
    """
    affine_map = stack_linear_functionals(functionals, model.device)
    if affine_map is not None:
        predict = model.build_predictor(affine_map.weights)
        if bool(affine_map.offsets.any()):
            predict = partial(_add_offsets, predict, affine_map.offsets)
        return EvaluationPlan(predict, None, affine_map.weights)
    spanning_fields = model.get_output_basis()
    restrictable = [
        item for item in functionals if isinstance(item, LinearFunctional | SumOfSquares)
    ]
    if (
        spanning_fields is None
        or len(restrictable) < len(functionals)
        or 2 * len(spanning_fields) > spanning_fields.shape[1]
    ):
        return EvaluationPlan(model.build_predictor(), functionals, None)
    basis = torch.linalg.qr(spanning_fields.double().T).Q
    restricted = tuple(functional.restrict_to_basis(basis) for functional in restrictable)
    return EvaluationPlan(model.build_predictor(basis), restricted, basis)


def _add_offsets(predict: DistributionPredictor, offsets: Tensor, X: Tensor) -> FactoredGaussian:
    gaussian = predict(X)
    return gaussian.shift_mean(offsets.to(gaussian.mean))
