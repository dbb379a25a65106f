"""Separate log σ networks, for operators that have no σ head of their own."""

import math
from typing import ClassVar

from torch import Tensor, nn

from botorch_opuq.fields.layout import Layout
from botorch_opuq.networks.base import CONVOLUTIONS, build_mlp
from botorch_opuq.networks.grid import Grid
from botorch_opuq.serialization.schema import ComponentSchema

_MAX_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
_AVERAGE_POOLS = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)

# The fixed layer sizes (empirical). Stored weights depend on them.
_CONVOLUTION_CHANNELS = 16
_POOLED_POINT_COUNT = 16
_CONVOLUTIONAL_HEAD_WIDTHS = (256, 128, 128)
_DENSE_WIDTHS = (64, 64)


class MeanLogStdNetwork(nn.Module):
    """Two independent networks on one input, for the mean and for log σ."""

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "mean_log_std_network",
        1,
        children={"mean_network": "mean_network", "log_std_network": "log_std_network"},
    )

    def __init__(self, mean_network: nn.Module, log_std_network: nn.Module) -> None:
        super().__init__()
        self.mean_network = mean_network
        self.log_std_network = log_std_network

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map `n x *input shape` to the mean and log σ."""
        return self.mean_network(x), self.log_std_network(x)


class _GridReshape(nn.Module):
    """Reshapes inputs of any resolution to `n x channels x *grid`."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.channel_count = grid.input_channel_count
        self.dim = len(grid.shape)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim > self.dim + 1 and x.shape[-1] == 1:
            x = x[..., 0]
        return x.reshape(x.shape[0], self.channel_count, *x.shape[-self.dim :])


def build_convolutional_log_std_network(grid: Grid, outputs: Layout) -> nn.Module:
    """Build three convolutions, an adaptive pooling layer and a dense head.

    Args:
        grid: The grid of the input functions.
        outputs: The layout of one output field.

    Returns:
        A module that maps `n x *input shape` to `n x t` log σ, one per channel and time step.
    """
    dim = len(grid.shape)
    convolution_class = CONVOLUTIONS[dim - 1]
    pooled_axis_size = round(_POOLED_POINT_COUNT ** (1 / dim))
    head_sizes = [
        _CONVOLUTION_CHANNELS * pooled_axis_size**dim,
        *_CONVOLUTIONAL_HEAD_WIDTHS,
        _get_log_std_count(grid.output_channel_count, outputs),
    ]
    return nn.Sequential(
        _GridReshape(grid),
        convolution_class(grid.input_channel_count, _CONVOLUTION_CHANNELS, 3, stride=2, padding=1),
        _MAX_POOLS[dim - 1](2, ceil_mode=True),
        nn.SiLU(),
        convolution_class(_CONVOLUTION_CHANNELS, _CONVOLUTION_CHANNELS, 3, padding=1),
        nn.SiLU(),
        convolution_class(_CONVOLUTION_CHANNELS, _CONVOLUTION_CHANNELS, 3, padding=1),
        nn.SiLU(),
        _AVERAGE_POOLS[dim - 1](pooled_axis_size),
        nn.Flatten(),
        build_mlp(head_sizes, "silu", linear_output=True),
    )


def add_log_std_network(
    mean_network: nn.Module, inputs: Layout, outputs: Layout
) -> MeanLogStdNetwork:
    """Pair a network with a dense network for log σ.

    Args:
        mean_network: The network that predicts the mean.
        inputs: The layout of one input.
        outputs: The layout of one output field.

    Returns:
        The pair. It gives one log σ per index of the output's first axis, or a single one if the
        output has only one axis.
    """
    block_count = outputs.shape[0] if math.prod(outputs.shape[1:]) > 1 else 1
    sizes = [math.prod(inputs.shape), *_DENSE_WIDTHS, _get_log_std_count(block_count, outputs)]
    dense_layers = build_mlp(sizes, "silu", linear_output=True)
    return MeanLogStdNetwork(mean_network, nn.Sequential(nn.Flatten(), dense_layers))


def _get_log_std_count(block_count: int, outputs: Layout) -> int:
    """Return `block_count`, or 1 if the mask gives that many output blocks unequal sizes."""
    if outputs.unmasked_indices is None:
        return block_count
    block_indices = outputs.unmasked_indices * block_count // math.prod(outputs.shape)
    block_sizes = block_indices.bincount(minlength=block_count)
    return block_count if bool((block_sizes == block_sizes[0]).all()) else 1
