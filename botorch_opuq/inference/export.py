"""Export of a fitted model as a `torch.export` program that runs without this package."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from botorch_opuq.inference.prediction import OutputValues, compute_coordinates, name_outputs
from botorch_opuq.inference.predictor import FieldPredictor

_EXAMPLE_BATCH_SIZE = 3
"""Greater than 1, because `torch.export` specialises axes of size 0 or 1."""


class _ExportableModule(nn.Module):
    """`predict` without validation and chunking, whose control flow depends on the data."""

    def __init__(self, predictor: FieldPredictor) -> None:
        super().__init__()
        # The predictor is not a module, so the training data does not enter the program.
        self.predictor = predictor
        self.surrogate = predictor.surrogate
        self.input_map = predictor.data.input_map
        self.offset = predictor.data.offset

    def forward(self, X: Tensor) -> tuple[OutputValues, ...]:
        data = self.predictor.data
        layout = data.output_layout
        X = X.flatten(1)
        distribution = self.surrogate.predict_distribution(data.compute_network_inputs(X))
        offset = data.compute_offset(X)
        if offset is not None:
            distribution = distribution.shift_mean(offset)
        mean = distribution.mean.to(data.Y.dtype)
        std = distribution.std.to(data.Y.dtype)
        moments = (layout.unflatten(mean), layout.unflatten_std(std))
        if not any(block.is_moving for block in layout.blocks):
            return moments
        coordinates = compute_coordinates(layout, mean)
        return (*moments, name_outputs(coordinates, coordinates.values()))


@torch.no_grad()
def export_program(predictor: FieldPredictor) -> torch.export.ExportedProgram:
    """Export the map from a batch of inputs to `(mean, std)`, with a dynamic batch size.

    If a geometry moves, the predicted coordinates are a third result.

    Args:
        predictor: The fitted model, without conditioning data.
    """
    if predictor.conditioning_data:
        raise RuntimeError(
            "Expected an unconditioned model to export, got a conditioned one. Fit a model on all "
            "runs, and export that."
        )
    module = _ExportableModule(predictor)
    example_inputs = predictor.data.X[[0] * _EXAMPLE_BATCH_SIZE]
    example_inputs = example_inputs.view(_EXAMPLE_BATCH_SIZE, *predictor.data.input_layout.shape)
    module(example_inputs)  # Fills the caches, which become constants of the program.
    program = torch.export.export(
        module, (example_inputs,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False
    )
    # Copy every tensor: torch cannot save views, and the model may change after the export.
    for tensors in (program.state_dict, program.constants):
        for name, tensor in tensors.items():
            tensor_copy = tensor.clone(memory_format=torch.contiguous_format)
            if isinstance(tensor, nn.Parameter):
                tensor_copy = nn.Parameter(tensor_copy, requires_grad=False)
            tensors[name] = tensor_copy
    return program
