"""Reductions over contiguous blocks of columns, such as the channels of a flat field."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Blocks: TypeAlias = int | Sequence[int]
"""The number of equal blocks, or the size of each block."""


def get_block_sizes(blocks: Blocks, column_count: int) -> tuple[int, ...]:
    """Return the size of each of the `blocks` into which `column_count` columns are split."""
    return (column_count // blocks,) * blocks if isinstance(blocks, int) else tuple(blocks)


def reduce_blocks(
    values: Tensor, block_sizes: Sequence[int], reduce: Callable[..., Tensor] = torch.mean
) -> Tensor:
    """Reduce each block of columns to one value.

    Args:
        values: `... x m`.
        block_sizes: The `c` sizes, which sum to `m`.
        reduce: A reduction that takes the keyword `dim`.

    Returns:
        `... x c`.
    """
    if len(set(block_sizes)) == 1:
        return reduce(values.unflatten(-1, (len(block_sizes), -1)), dim=-1)
    return torch.stack([reduce(block, dim=-1) for block in values.split(block_sizes, -1)], -1)


def expand_blocks(values: Tensor, block_sizes: Sequence[int]) -> Tensor:
    """Repeat one value per block over the columns of that block.

    Args:
        values: `... x c`.
        block_sizes: The `c` sizes, which sum to `m`.

    Returns:
        `... x m`.
    """
    repeats = torch.tensor(block_sizes, device=values.device)
    return values.repeat_interleave(repeats, -1, output_size=sum(block_sizes))
