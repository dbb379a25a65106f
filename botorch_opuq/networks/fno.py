"""The Fourier neural operator of Li et al. (arXiv 2010.08895), in 1, 2 and 3 dimensions."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from botorch_opuq.fields.layout import Layout
from botorch_opuq.networks.base import CONVOLUTIONS, Architecture, build_activation, build_mlp
from botorch_opuq.networks.grid import Grid
from botorch_opuq.networks.log_std_networks import (
    MeanLogStdNetwork,
    build_convolutional_log_std_network,
)
from botorch_opuq.networks.spectral import SpectralLayer, TruncatedDFT
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.validation import check_count

# The default mode count follows the two-thirds dealiasing rule, up to an empirical limit per
# dimension that bounds the number of weights.
_POINTS_PER_DEFAULT_MODE = 3
_MAX_DEFAULT_MODE_COUNTS = {1: 32, 2: 16, 3: 6}

# The FNO for pointwise log σ is small, so that it adds little to the cost (empirical).
_LOG_STD_WIDTH = 8
_LOG_STD_LAYER_COUNT = 2


@dataclass(frozen=True)
class FNO(Architecture):
    """Spectral layers on the grid that input and output share, followed by a decoder.

    The output's leading axes, such as time, are the decoder's output channels.

    Attributes:
        width: The number of channels in the spectral layers.
        modes: The number of wavenumbers, counting 0, for all axes or for each. By default a third
            of the grid's points, up to 32, 16 or 6 in 1, 2 or 3 dimensions.
        layers: The number of spectral layers.
        decoder: The number of channels in each hidden layer of the decoder.
        kernel: The decoder's kernel size. Only 1 is independent of the resolution.
        activation: The activation function after each spectral layer.
        padding: The zero padding of each non-periodic axis, as a fraction of its length.
        sigma: Whether the separate σ network gives one value per channel and time step
            (`"slice"`), or one per point (`"point"`).
    """

    width: int = 32
    modes: int | tuple[int, ...] | None = None
    layers: int = 4
    decoder: tuple[int, ...] = (64,)
    kernel: int = 1
    activation: str = "silu"
    padding: float = 0.25
    sigma: Literal["slice", "point"] = "slice"

    default_learning_rate: ClassVar[float] = 1e-2
    expects_function_inputs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count(self.width, "width")
        check_count(self.layers, "layers")
        check_count(self.kernel, "kernel")
        if not self.padding >= 0:
            raise ValueError(
                f"Expected `padding` to be at least 0, got {self.padding}. Pass 0 for no padding."
            )
        if self.sigma not in ("slice", "point"):
            raise ValueError(f"Expected `sigma` to be 'slice' or 'point', got {self.sigma!r}.")

    @classmethod
    def published(cls) -> FNO:
        """Return the configuration of Winovich et al., appendix D.1."""
        return cls(width=150, modes=15, decoder=(32, 32), kernel=3, activation="gelu")

    def build(self, inputs: Layout, outputs: Layout, *, sigma: bool) -> nn.Module:
        """Build an `FNOModule`, with a log σ network if `sigma`. See `Architecture.build`."""
        grid = Grid.from_layouts(inputs, outputs)
        network = FNOModule(self, grid)
        if not sigma:
            return network
        if self.sigma == "slice":
            return MeanLogStdNetwork(network, build_convolutional_log_std_network(grid, outputs))
        log_std_config = replace(
            self,
            width=_LOG_STD_WIDTH,
            layers=_LOG_STD_LAYER_COUNT,
            decoder=(_LOG_STD_WIDTH,),
            kernel=1,
        )
        return MeanLogStdNetwork(network, FNOModule(log_std_config, grid))

    def get_mode_counts(self, grid: Grid) -> tuple[int, ...]:
        """Return the number of wavenumbers along each axis of `grid`, up to its Nyquist limit."""
        dim = len(grid.shape)
        if self.modes is None:
            return tuple(
                min(_MAX_DEFAULT_MODE_COUNTS[dim], math.ceil(size / _POINTS_PER_DEFAULT_MODE))
                for size in grid.shape
            )
        mode_counts = (self.modes,) * dim if isinstance(self.modes, int) else tuple(self.modes)
        if len(mode_counts) != dim or min(mode_counts) < 1:
            raise ValueError(
                f"Expected `modes` to be 1 or {dim} positive integers for the grid {grid.shape}, "
                f"got {self.modes}. Pass None for the default."
            )
        return tuple(
            min(mode_count, size // 2 + 1)
            for mode_count, size in zip(mode_counts, grid.shape, strict=True)
        )


class _GridConstants(NamedTuple):
    """The transform and the `*grid x 1 x f` positional features for one grid, dtype and device."""

    key: tuple[Grid, torch.dtype, torch.device]
    dft: TruncatedDFT
    positional_features: Tensor


class FNOModule(nn.Module):
    """The network that `FNO` builds."""

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "fno",
        1,
        children={"lifting": "lifting", "spectral_layers": "spectral_layers", "decoder": "decoder"},
    )

    def __init__(self, config: FNO, grid: Grid) -> None:
        super().__init__()
        self.config = config
        self.grid = grid
        self.mode_counts = config.get_mode_counts(grid)
        self._grid_constants: _GridConstants | None = None
        features = grid.positional_features
        mode_count = self._get_grid_constants(grid, features).dft.mode_count
        self.lifting = nn.Linear(grid.input_channel_count + features.shape[-1], config.width)
        self.spectral_layers = nn.ModuleList(
            SpectralLayer(mode_count, config.width) for _ in range(config.layers)
        )
        self.activation = build_activation(config.activation)
        self.decoder = _build_decoder(config, grid)

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        """Map `n x *input shape` to `n x output channels x *grid`, with `encode`'s arguments."""
        return self.decode(self.encode(x, grid))

    def encode(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        """Apply the lifting and the spectral layers.

        Args:
            x: `n x *input shape` input functions.
            grid: The grid of `x`, if it is not the training grid.

        Returns:
            `n x *grid x width` features.
        """
        grid = grid or self.grid
        constants = self._get_grid_constants(grid, x)
        x = x.reshape(x.shape[0], grid.input_channel_count, *grid.shape).movedim((0, 1), (-2, -1))
        positional_features = constants.positional_features.expand(*x.shape[:-1], -1)
        # A channel of ones makes the affine lifting linear, so the first layer can absorb it.
        hidden = torch.cat([x, positional_features, torch.ones_like(x[..., :1])], -1)
        lifting_matrix = torch.cat([self.lifting.weight, self.lifting.bias[:, None]], 1)
        for index, layer in enumerate(self.spectral_layers):
            hidden = layer(hidden, constants.dft, lifting_matrix if index == 0 else None)
            hidden = self.activation(hidden)
        return hidden.movedim(-2, 0).contiguous()

    def decode(self, hidden: Tensor) -> Tensor:
        """Map `n x *grid x width` features to the `n x output channels x *grid` output."""
        return self.decoder(hidden.movedim(-1, 1) if self.config.kernel > 1 else hidden)

    def _get_grid_constants(self, grid: Grid, reference: Tensor) -> _GridConstants:
        """Return the constants for `grid` in the dtype and device of `reference`, cached."""
        key = (grid, reference.dtype, reference.device)
        if self._grid_constants is None or self._grid_constants.key != key:
            with torch.inference_mode(False):
                dft = TruncatedDFT(grid, self.mode_counts, self.config.padding, reference)
                features = grid.positional_features.to(reference)[..., None, :]
                self._grid_constants = _GridConstants(key, dft, features)
        return self._grid_constants


class ChannelsFirstLinear(nn.Linear):
    """A dense layer from `n x *grid x in_features` to `n x out_features x *grid`.

    The matrix product writes each output channel contiguously. Transposing afterwards instead can
    take as long as the rest of the network.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "channels_first_linear",
        1,
        tensors={
            "weight": TensorSchema("weight", "outputs inputs"),
            "bias": TensorSchema("bias", "outputs"),
        },
    )

    def forward(self, x: Tensor) -> Tensor:
        channels = torch.addmm(self.bias[:, None], self.weight, x.flatten(0, -2).T)
        return channels.unflatten(1, x.shape[:-1]).movedim(0, 1)


def _build_decoder(config: FNO, grid: Grid) -> nn.Sequential:
    """Build dense layers if the kernel size is 1, and convolutions otherwise."""
    sizes = [config.width, *config.decoder, grid.output_channel_count]
    if config.kernel == 1:
        return build_mlp(sizes[:-1], "silu").append(ChannelsFirstLinear(sizes[-2], sizes[-1]))
    convolution_class = CONVOLUTIONS[len(grid.shape) - 1]
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(sizes):
        layers.append(convolution_class(input_size, output_size, config.kernel, padding="same"))
        layers.append(nn.SiLU())
    return nn.Sequential(*layers[:-1])
