"""The DeepONet for large grids of Winovich et al. (arXiv 2503.03178, appendix D.2)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad, silu

from botorch_opuq.fields.layout import Layout
from botorch_opuq.networks.base import Architecture, build_mlp
from botorch_opuq.networks.grid import Grid
from botorch_opuq.networks.trunk_cache import TrunkCache
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.validation import check_count

# The fixed layer sizes. Stored weights depend on them.
_CONSTANT_INPUT_SIZE = 16
_TRUNK_DENSE_WIDTHS = (256, 256, 256, 512)
_TRUNK_INITIAL_SHAPE = (8, 8, 8)
_TRUNK_HIDDEN_CHANNELS = 16
_TRUNK_OUTPUT_CHANNELS = 32
_TRUNK_DOWNSAMPLING_FACTORS = (4, 2, 1)
_ENCODER_CHANNELS = 16
_ENCODER_BLOCK_COUNT = 4
_LOG_STD_PROFILE_WIDTHS = (128,) * 5
_LOG_STD_FACTOR_WIDTHS = (128,) * 2


@dataclass(frozen=True)
class ConvDeepONet(Architecture):
    """A convolutional branch, a trunk that generates whole basis fields, and a σ profile over time.

    It requires a 2-D grid. The trunk has no input: dense layers map a constant to 8 x 8 x 8
    values, which four convolutions upsample to the grid.

    Attributes:
        basis: The number of basis fields. The paper does not state its value.
        hidden: The width of the branch's two dense layers.
        kernel: The odd kernel size of the trunk's last two convolutions.
    """

    basis: int = 256
    hidden: int = 1028
    kernel: int = 5

    default_learning_rate: ClassVar[float] = 1e-3
    expects_function_inputs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count(self.basis, "basis")
        check_count(self.hidden, "hidden")
        check_count(self.kernel, "kernel")
        if self.kernel % 2 == 0:
            raise ValueError(
                f"Expected `kernel` to be odd, got {self.kernel}. Use {self.kernel + 1}."
            )

    def build(self, inputs: Layout, outputs: Layout, *, sigma: bool) -> nn.Module:
        """Build a `ConvDeepONetModule`. See `Architecture.build` for the arguments."""
        grid = Grid.from_layouts(inputs, outputs)
        if len(grid.shape) != 2:
            raise ValueError(
                f"Expected a grid of two axes for ConvDeepONet, got shape {grid.shape}. "
                "Use PODDeepONet or FNO."
            )
        return ConvDeepONetModule(self, grid, outputs, sigma)


class ConvolutionalTrunk(nn.Module):
    """The trunk without its last convolution, whose input patches it returns.

    Args:
        kernel_size: The kernel size of the last two convolutions.
        grid_shape: The two sizes of the grid.
        point_indices: The flat indices of the `k` grid points whose patches are returned.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "convolutional_trunk",
        1,
        children={"dense_layers": "dense_layers", "convolutions": "convolutions"},
    )

    patch_indices: Tensor

    def __init__(
        self, kernel_size: int, grid_shape: tuple[int, ...], point_indices: Tensor
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.grid_shape = grid_shape
        self.patch_size = _TRUNK_OUTPUT_CHANNELS * kernel_size**2
        dense_sizes = [_CONSTANT_INPUT_SIZE, *_TRUNK_DENSE_WIDTHS, math.prod(_TRUNK_INITIAL_SHAPE)]
        self.dense_layers = build_mlp(dense_sizes, "silu")
        convolution_sizes = [
            (_TRUNK_INITIAL_SHAPE[0], _TRUNK_HIDDEN_CHANNELS, 3),
            (_TRUNK_HIDDEN_CHANNELS, _TRUNK_HIDDEN_CHANNELS, 3),
            (_TRUNK_HIDDEN_CHANNELS, _TRUNK_OUTPUT_CHANNELS, kernel_size),
        ]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(*sizes, padding="same") for sizes in convolution_sizes
        )
        column_count = grid_shape[1]
        padded_width = column_count + kernel_size - 1
        corner_indices = point_indices // column_count * padded_width + point_indices % column_count
        kernel_range = torch.arange(kernel_size)
        patch_offsets = (kernel_range[:, None] * padded_width + kernel_range).view(-1, 1)
        patch_indices = (patch_offsets + corner_indices).flatten()
        self.register_buffer("patch_indices", patch_indices, persistent=False)

    def forward(self, constant_input: Tensor) -> Tensor:
        """Map the `1 x 16` constant to `patch_size x k` patches."""
        image = self.dense_layers(constant_input).view(1, *_TRUNK_INITIAL_SHAPE)
        for convolution, factor in zip(self.convolutions, _TRUNK_DOWNSAMPLING_FACTORS, strict=True):
            image_shape = [max(1, size // factor) for size in self.grid_shape]
            image = silu(convolution(interpolate(image, image_shape, mode="bilinear")))
        padded_image = pad(image[0], [self.kernel_size // 2] * 4).flatten(1)
        return padded_image.index_select(1, self.patch_indices).view(self.patch_size, -1)


class ConvDeepONetModule(nn.Module):
    """The network that `ConvDeepONet` builds.

    Attributes:
        encoder: Maps an input function to the features that the branch and log σ share.
        output_kernels: The `basis x (output channels * patch_size)` weights of the trunk's last
            convolution.
        log_std_profile: Gives one input-independent value per output channel; None without σ.
        log_std_factor: Gives each input's multiplier of that profile; None without σ.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "conv_deeponet",
        1,
        tensors={"output_kernels": TensorSchema("output_kernels", "_ _")},
        children={
            "trunk": "trunk",
            "log_std_profile": "log_std_profile",
            "log_std_factor": "log_std_factor",
            "encoder": "encoder",
            "branch": "branch",
        },
    )

    def __init__(self, config: ConvDeepONet, grid: Grid, outputs: Layout, sigma: bool) -> None:
        super().__init__()
        self.grid = grid
        self._trunk_cache = TrunkCache[Tensor]()
        self.trunk = ConvolutionalTrunk(
            config.kernel, grid.shape, _get_output_point_indices(grid, outputs)
        )
        patch_size = self.trunk.patch_size
        self.output_kernels = nn.Parameter(
            torch.randn(config.basis, grid.output_channel_count * patch_size) / patch_size**0.5
        )
        self.log_std_profile: nn.Module | None = None
        self.log_std_factor: nn.Module | None = None
        if sigma:
            sizes = [_CONSTANT_INPUT_SIZE, *_LOG_STD_PROFILE_WIDTHS, grid.output_channel_count]
            self.log_std_profile = build_mlp(sizes, "silu", linear_output=True)
            sizes = [config.hidden, *_LOG_STD_FACTOR_WIDTHS, 1]
            self.log_std_factor = build_mlp(sizes, "silu", linear_output=True)
        self.encoder = _build_encoder(grid, config.hidden)
        self.branch = build_mlp(
            [config.hidden, config.hidden, config.basis], "silu", linear_output=True
        )
        # With the default initialisation, the activations vanish in these deep stacks.
        for layer in [*self.trunk.modules(), *self.encoder.modules()]:
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Map `n x *input shape` to the `n x m` mean and any `n x output channels` log σ."""
        images = x.reshape(x.shape[0], self.grid.input_channel_count, *self.grid.shape)
        features = self.encoder(images.contiguous(memory_format=torch.channels_last))
        patches = self._trunk_cache.get_or_compute([self.trunk], self._compute_patches)
        if patches is None:
            patches = self._compute_patches()
        # The last convolution is linear, so the branch can combine its kernels instead of the much
        # larger basis fields.
        kernels = (self.branch(features) @ self.output_kernels).view(-1, len(patches))
        mean = (kernels @ patches).view(x.shape[0], -1)
        if self.log_std_profile is None or self.log_std_factor is None:
            return mean
        constant_input = x.new_ones(1, _CONSTANT_INPUT_SIZE)
        return mean, self.log_std_factor(features) * self.log_std_profile(constant_input)

    def _compute_patches(self) -> Tensor:
        return self.trunk(self.output_kernels.new_ones(1, _CONSTANT_INPUT_SIZE))


def _get_output_point_indices(grid: Grid, outputs: Layout) -> Tensor:
    """Return the flat indices of the unmasked points, or of all if the mask varies by channel."""
    point_count = math.prod(grid.shape)
    if outputs.unmasked_indices is not None:
        unmasked_points = (outputs.unmasked_indices % point_count).unique()
        if len(unmasked_points) * grid.output_channel_count == outputs.size:
            return unmasked_points
    return torch.arange(point_count)


def _build_encoder(grid: Grid, feature_count: int) -> nn.Sequential:
    """Build convolution and pooling blocks, each halving the grid, and one dense layer."""
    layers: list[nn.Module] = []
    for block in range(_ENCODER_BLOCK_COUNT):
        input_channel_count = _ENCODER_CHANNELS if block else grid.input_channel_count
        layers += [
            nn.Conv2d(input_channel_count, _ENCODER_CHANNELS, 3, padding=1),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.SiLU(),
        ]
    pooled_shape = [math.ceil(size / 2**_ENCODER_BLOCK_COUNT) for size in grid.shape]
    pooled_size = _ENCODER_CHANNELS * math.prod(pooled_shape)
    return nn.Sequential(*layers, nn.Flatten(), build_mlp([pooled_size, feature_count], "silu"))
