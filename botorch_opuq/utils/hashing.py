"""Row hashes, for detecting duplicate inputs without leaving the device."""

import torch
from torch import Tensor

from botorch_opuq.utils.chunking import iterate_chunks

# The (shift, multiplier) pairs of the SplitMix64 finaliser, as signed 64-bit integers.
_SPLITMIX64_ROUNDS = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1))
# An upper estimate of the temporary elements per hashed value, which sets the chunk size.
_ELEMENTS_PER_VALUE = 8


def compute_row_hashes(values: Tensor) -> Tensor:
    """Hash each row by value, independently of the dtype and of the sign of zero.

    Args:
        values: `n x p` floating-point values.

    Returns:
        `n` int64 hashes on the device of `values`.
    """
    row_count, column_count = values.shape
    column_keys = _mix_bits_(torch.arange(1, column_count + 1, device=values.device))
    hashes = [column_keys[:0]]
    for chunk in iterate_chunks(row_count, _ELEMENTS_PER_VALUE * column_count):
        normalized = values[chunk].double() + 0.0  # Adding 0.0 converts -0.0 to 0.0.
        hashes.append(_mix_bits_(normalized.view(torch.int64) + column_keys).sum(1))
    return torch.cat(hashes)


def _mix_bits_(words: Tensor) -> Tensor:
    """Apply the SplitMix64 finaliser, a bijection, to int64 `words` in place."""
    for shift, multiplier in _SPLITMIX64_ROUNDS:
        logical_shift_mask = (1 << (64 - shift)) - 1
        words.bitwise_xor_((words >> shift).bitwise_and_(logical_shift_mask)).mul_(multiplier)
    return words
