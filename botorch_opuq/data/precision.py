"""The test for outputs whose variances lie outside the range of float32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from botorch_opuq.data.blocks import reduce_blocks

# The square of a standard deviation of 1e-7 to 1e7 times such a magnitude is a normal float32.
_MIN_MAGNITUDE = 1e-12
_MAX_MAGNITUDE = 1e12
# A sample of the runs determines the order of magnitude.
_MAX_RUNS = 32


def exceeds_float32_range(values: Tensor, block_sizes: Sequence[int]) -> bool:
    """Return whether the variance of any block could overflow or underflow in float32.

    Args:
        values: `n x m` values, NaN where unobserved.
        block_sizes: The sizes of the separately scaled blocks, which sum to `m`.
    """
    rows = values[:: math.ceil(len(values) / _MAX_RUNS)]
    row_magnitudes = [
        reduce_blocks(row.abs().nan_to_num(), block_sizes, torch.amax) for row in rows
    ]
    magnitudes = torch.stack(row_magnitudes).amax(0)
    is_tiny = (magnitudes > 0) & (magnitudes < _MIN_MAGNITUDE)
    return bool((is_tiny | (magnitudes > _MAX_MAGNITUDE)).any())
