"""Partition of a vector output into blocks of columns that have different units."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from botorch_opuq.data.transforms import compute_unit_variance_scaling
from botorch_opuq.fields.output_layout import OutputLayout


@dataclass(frozen=True)
class _ColumnBlockConstants:
    """Empirical settings of the partition."""

    # Adjacent columns have different units if their spreads differ by more than this factor...
    min_spread_ratio: float = 4.0
    # ...after discounting this multiple of the next step of the log spread, by which a curve that
    # vanishes like `t^p` or `exp(-1/t)` steepens.
    max_slope_growth: float = 4.0
    # A vector without a block of this size is a table of scalars.
    min_curve_size: int = 8
    # An unlabelled vector with more discontinuities is a field on unordered nodes.
    max_jump_count: int = 32
    # A block is signal if kernel regression leaves less than this fraction of its variance.
    max_unexplained_fraction: float = 0.5
    max_runs: int = 256


_CONSTANTS = _ColumnBlockConstants()


def find_scale_blocks(layout: OutputLayout, values: Tensor, inputs: Tensor) -> tuple[int, ...]:
    """Split the channels further where a vector without a domain changes its units.

    Args:
        layout: The layout of the outputs.
        values: `n x m` values, NaN where unobserved.
        inputs: The `n x p` inputs of the runs.

    Returns:
        The sizes of the contiguous blocks to scale separately, which sum to `m`.
    """
    rows = slice(None, None, math.ceil(len(values) / _CONSTANTS.max_runs))
    sizes: list[int] = []
    for block in layout.blocks:
        if block.domain_source == "default" and block.layout.shape == (block.size,):
            columns = values[rows, layout.get_slice(block.name)]
            sizes += _partition_vector(columns, inputs[rows], is_labelled=bool(block.labels))
        else:
            sizes += block.channel_sizes
    return tuple(sizes)


def _partition_vector(values: Tensor, inputs: Tensor, *, is_labelled: bool) -> list[int]:
    """Return the block sizes of one `n x k` output."""
    column_count = values.shape[1]
    deviations = values - values.nanmean(0)
    spreads = deviations.abs().nanmean(0).double()
    rounding_errors = 2 * torch.finfo(values.dtype).eps * values.nanmean(0).abs()
    is_varying = spreads > rounding_errors
    sizes = _split_at_jumps(spreads, is_varying)
    if len(sizes) == 1 or (len(sizes) > _CONSTANTS.max_jump_count and not is_labelled):
        return [column_count]
    if max(sizes) < _CONSTANTS.min_curve_size:
        return [1] * column_count
    # A negligible part of a curve, such as a solver's residual at a boundary, is not amplified.
    block_spreads = torch.stack([block.nan_to_num().max() for block in spreads.split(sizes)])
    is_signal = _find_predictable_blocks(deviations.double().nan_to_num(), sizes, inputs)
    is_signal |= block_spreads == block_spreads.max()
    is_varying &= is_signal.repeat_interleave(torch.tensor(sizes, device=values.device))
    return _split_at_jumps(spreads, is_varying)


def _split_at_jumps(spreads: Tensor, is_varying: Tensor) -> list[int]:
    """Return the sizes of the blocks within which the spreads of varying columns are continuous."""
    indices = is_varying.nonzero()[:, 0]
    steps = spreads[indices].log().diff()
    is_jump = torch.zeros_like(steps, dtype=torch.bool)
    for _ in range(_CONSTANTS.max_jump_count):
        slopes = pad(steps.where(~is_jump, 0), (1, 1))
        # The adjacent step on the side of the larger column, if it has the same direction.
        adjacent_slopes = slopes[2:].where(steps > 0, -slopes[:-2]).relu()
        excess = steps.abs() - _CONSTANTS.max_slope_growth * adjacent_slopes
        is_new_jump = (excess > math.log(_CONSTANTS.min_spread_ratio)) & ~is_jump
        if not is_new_jump.any():
            break
        is_jump |= is_new_jump
    boundaries = pad(pad(indices[1:][is_jump], (1, 0)), (0, 1), value=len(spreads))
    return boundaries.diff().tolist()


def _find_predictable_blocks(deviations: Tensor, sizes: list[int], inputs: Tensor) -> Tensor:
    """Flag the blocks of centred `n x k` values that the inputs predict in LOO cross-validation."""
    center, scale = compute_unit_variance_scaling(inputs, inputs.shape[1])
    points = (inputs - center) / scale
    squared_distances = torch.cdist(points, points).square()
    identity = torch.eye(len(points), dtype=points.dtype, device=points.device)
    errors = []
    for squared_length in (0.25, 2, 16):
        kernel_matrix = 1 + points @ points.T + (-squared_distances / squared_length).exp()
        for nugget in (1e-6, 1e-1):
            precision = torch.linalg.inv(kernel_matrix + nugget * identity)
            squared_errors = (precision @ deviations / precision.diagonal()[:, None]).square()
            errors.append(torch.stack([block.sum() for block in squared_errors.split(sizes, 1)]))
    totals = torch.stack([block.square().sum() for block in deviations.split(sizes, 1)])
    return torch.stack(errors).amin(0) < _CONSTANTS.max_unexplained_fraction * totals
