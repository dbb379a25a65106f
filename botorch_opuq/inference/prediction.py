"""Marginal predictions in the user's shapes, computed in chunks of inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.inference.predictor import FieldPredictor
from botorch_opuq.utils.autograd import enable_grad_if_required
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.memory import check_memory_limit

_MAX_BUDGETED_OUTPUTS = 1 << 20
"""Caps the field size that counts towards a chunk's budget. A chunk of very large fields then
still has several rows, which share one pass over the basis. The value is empirical."""

OutputValues: TypeAlias = Any
"""A tensor for one unnamed output, and otherwise a dict of tensors by name. With separate points
for each input, a list of tensors replaces each tensor."""


class Prediction(NamedTuple):
    """The posterior's mean and standard deviation, each `n x [channels] x *grid` per output."""

    mean: OutputValues
    std: OutputValues

    @classmethod
    def from_outputs(cls, names: Sequence[str], moments: Sequence[Any]) -> Prediction:
        """Group the means of the outputs `names`, followed by their standard deviations."""
        count = len(names)
        return cls(name_outputs(names, moments[:count]), name_outputs(names, moments[count:]))


def name_outputs(names: Iterable[str], values: Iterable[Any]) -> OutputValues:
    """Return the value of the one unnamed output, or else a dict of `values` by `names`."""
    outputs = dict(zip(names, values, strict=True))
    return outputs.get("", outputs)


def predict_fields(predictor: FieldPredictor, X: Tensor, observation_noise: bool) -> Prediction:
    """Predict the mean and standard deviation on the nodes of each output.

    Args:
        predictor: The fitted model.
        X: `... x d` inputs.
        observation_noise: Whether `std` includes the observation noise.
    """
    layout = predictor.output_layout

    def predict_chunk(inputs: Tensor) -> list[Tensor]:
        distribution = predictor.predict_distribution(inputs, observation_noise)
        means = layout.unflatten(distribution.mean)
        stds = layout.unflatten_std(distribution.std)
        return [*_list_outputs(means), *_list_outputs(stds)]

    return Prediction.from_outputs(layout.names, evaluate_in_chunks(predictor, X, predict_chunk))


def predict_values(predictor: FieldPredictor, X: Tensor, observation_noise: bool) -> Prediction:
    """Predict the `... x m` flat mean and standard deviation; see `predict_fields`."""

    def predict_chunk(inputs: Tensor) -> list[Tensor]:
        distribution = predictor.predict_distribution(inputs, observation_noise)
        return [distribution.mean, distribution.std]

    return Prediction(*evaluate_in_chunks(predictor, X, predict_chunk))


def predict_mean_fields(predictor: FieldPredictor, X: Tensor) -> OutputValues:
    """Predict the mean on the nodes of each output.

    Args:
        predictor: The fitted model.
        X: `... x d` inputs.
    """
    layout = predictor.output_layout
    means = _map_mean(predictor, X, lambda mean: _list_outputs(layout.unflatten(mean)))
    return name_outputs(layout.names, means)


def predict_mean_values(predictor: FieldPredictor, X: Tensor) -> Tensor:
    """Predict the `... x m` flat mean.

    Args:
        predictor: The fitted model.
        X: `... x d` inputs.
    """
    return _map_mean(predictor, X, lambda mean: [mean])[0]


def predict_coordinates(predictor: FieldPredictor, X: Tensor) -> OutputValues:
    """Predict the `... x *grid x dim` coordinates of each output that has a domain.

    Args:
        predictor: The fitted model.
        X: `... x d` inputs.
    """
    layout = predictor.output_layout
    names = list(compute_coordinates(layout, predictor.data.Y.new_zeros(layout.size)))
    if not names:
        raise ValueError(
            "Expected a model with a domain, got outputs without one. Pass domain= to the model, "
            "or train it on Field(values, coordinates)."
        )
    results = _map_mean(predictor, X, lambda mean: list(compute_coordinates(layout, mean).values()))
    return name_outputs(names, results)


def compute_coordinates(layout: OutputLayout, values: Tensor) -> dict[str, Tensor]:
    """Get the `... x *grid x dim` coordinates of the outputs that have a domain, by name.

    Args:
        layout: The layout of `values`.
        values: `... x m` values, which hold the coordinates of any moving geometry.
    """
    coordinates = {}
    for block in layout.blocks:
        domain = block.layout.domain
        if domain is not None and block.is_moving:
            nodes = block.get_node_coordinates(values[..., layout.get_slice(block.name)])
            coordinates[block.name] = nodes.unflatten(-2, domain.shape)
        elif domain is not None:
            fixed_coordinates = domain.coords.to(values)
            shape = (*values.shape[:-1], *fixed_coordinates.shape)
            coordinates[block.name] = fixed_coordinates.expand(shape)
    return coordinates


def evaluate_in_chunks(
    predictor: FieldPredictor,
    X: Tensor,
    evaluate_chunk: Callable[[Tensor], Sequence[Tensor]],
    points: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Evaluate a function of the inputs with bounded temporary memory.

    Args:
        predictor: Determines the chunk size and the precision.
        X: `... x d` inputs.
        evaluate_chunk: Maps `n x d` inputs to `*batch_shape x n x *row_shape` results.
        points: The `k x dim` coordinates that `evaluate_chunk` reads. A graph is recorded only if
            they or `X` require gradients.

    Returns:
        The `*batch_shape x ... x *row_shape` results.
    """
    batch_shape = predictor.batch_shape
    batch_slices = (slice(None),) * len(batch_shape)
    dtype = predictor.data.Y.dtype
    inputs = X.reshape(-1, X.shape[-1])
    budgeted_outputs = min(predictor.output_layout.size, _MAX_BUDGETED_OUTPUTS)
    elements_per_input = predictor.surrogate.elements_per_input + budgeted_outputs
    chunks = list(iterate_chunks(len(inputs), elements_per_input))

    def evaluate_rows(rows: Tensor) -> list[Tensor]:
        with enable_grad_if_required(rows, *points):
            results = evaluate_chunk(rows)
        return [item.to(dtype.to_complex() if item.is_complex() else dtype) for item in results]

    # Without inputs, a training input determines the shapes of the empty results.
    outputs = evaluate_rows(inputs[chunks[0]] if chunks else predictor.data.X[:1])
    row_shapes = [output.shape[len(batch_shape) + 1 :] for output in outputs]
    if len(chunks) != 1:
        shapes = [(*batch_shape, len(inputs), *row_shape) for row_shape in row_shapes]
        description = f"A prediction of shape {shapes[0]}"
        check_memory_limit(sum(map(math.prod, shapes)), outputs[0].device, description)
        results = outputs
        outputs = [result.new_empty(shape) for result, shape in zip(results, shapes, strict=True)]
        for index, chunk in enumerate(chunks):
            results = evaluate_rows(inputs[chunk]) if index else results
            for output, result in zip(outputs, results, strict=True):
                output[(*batch_slices, chunk)] = result
    return [
        output.reshape((*batch_shape, *X.shape[:-1], *row_shape)).contiguous()
        for output, row_shape in zip(outputs, row_shapes, strict=True)
    ]


def _map_mean(
    predictor: FieldPredictor, X: Tensor, transform: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """Apply `transform` to the `n x m` means of each chunk of the inputs."""
    predict_distribution = predictor.build_distribution_predictor()
    return evaluate_in_chunks(predictor, X, lambda rows: transform(predict_distribution(rows).mean))


def _list_outputs(outputs: Tensor | dict[str, Tensor]) -> list[Tensor]:
    return list(outputs.values()) if isinstance(outputs, dict) else [outputs]
