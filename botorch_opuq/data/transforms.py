"""Affine scaling of inputs and outputs."""

import torch
from torch import Tensor

from botorch_opuq.data.blocks import Blocks, expand_blocks, get_block_sizes, reduce_blocks
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.modules import Float64Module


def compute_mean_and_scale(values: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Compute the mean of each column, and one scale per block of columns.

    The scale of a block is the square root of its mean column variance. If the block is constant
    up to rounding, the scale is its root mean square, or 1 if that is zero.

    Args:
        values: `n x m` values.
        blocks: The number of equal, contiguous blocks of columns, or their sizes.

    Returns:
        `m` means and `m` positive scales, in float64.
    """
    moments = [
        torch.var_mean(values[:, chunk].double(), 0, correction=0)
        for chunk in iterate_chunks(values.shape[1], len(values))
    ]
    variance, mean = (torch.cat(chunks) for chunks in zip(*moments, strict=True))
    block_sizes = get_block_sizes(blocks, len(mean))
    block_std = reduce_blocks(variance, block_sizes).sqrt()
    block_magnitude = reduce_blocks(mean.square(), block_sizes).sqrt()
    rounding_error = 2 * torch.finfo(values.dtype).eps * block_magnitude
    scale = block_std.where(block_std > rounding_error, block_magnitude)
    scale = scale.where(scale > 0, 1)
    return mean, expand_blocks(scale, block_sizes)


def compute_unit_variance_scaling(values: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Compute the scaling under which the variances of all columns sum to 1.

    Args:
        values: `n x m` values.
        blocks: The number of equal, contiguous blocks of columns, or their sizes. Each
            non-constant block contributes equally to the sum, whatever its size.

    Returns:
        `m` means and `m` positive scales, in float64.
    """
    mean, scale = compute_mean_and_scale(values, blocks)
    block_sizes = get_block_sizes(blocks, len(mean))
    factors = scale.new_tensor([(size * len(block_sizes)) ** 0.5 for size in block_sizes])
    return mean, scale * expand_blocks(factors, block_sizes)


class AffineTransform(Float64Module):
    """The base class of modules that compute `(values - center) / scale` in float64.

    Args:
        buffer_names: Additional buffers of the subclass.

    Attributes:
        center: `m` offsets; empty until fitted.
        scale: `m` positive scales; empty until fitted.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, *buffer_names: str) -> None:
        super().__init__("center", "scale", *buffer_names)

    def forward(self, values: Tensor) -> Tensor:
        """Scale values.

        Args:
            values: `... x m` values in the original units.

        Returns:
            `... x m` scaled float64 values.
        """
        return (values - self.center) / self.scale


class AffineScaler(AffineTransform):
    """Standardises each block of columns with one center and one scale.

    Unlike per-column scaling, this preserves the spatial structure within a channel.
    """

    schema = ComponentSchema(
        tag="affine_scaler",
        version=1,
        tensors={"center": TensorSchema("center", "m"), "scale": TensorSchema("scale", "m")},
    )

    def fit(self, values: Tensor, blocks: Blocks) -> None:
        """Set `center` and `scale` to the mean and standard deviation of each block.

        Args:
            values: `n x m` values.
            blocks: The number of equal, contiguous blocks of columns, or their sizes.
        """
        column_mean, column_scale = compute_mean_and_scale(values, blocks)
        block_sizes = get_block_sizes(blocks, len(column_mean))
        self.center = expand_blocks(reduce_blocks(column_mean, block_sizes), block_sizes)
        second_moments = column_scale.square() + (column_mean - self.center).square()
        self.scale = expand_blocks(reduce_blocks(second_moments, block_sizes).sqrt(), block_sizes)
