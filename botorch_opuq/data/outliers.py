"""Detection of diverged runs and penalty values from the magnitudes of the outputs."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from botorch_opuq.data.blocks import expand_blocks, reduce_blocks
from botorch_opuq.utils.chunking import concatenate_chunks, iterate_chunks


@dataclass(frozen=True)
class _OutlierConstants:
    """Settings of the test. All but `significance` are empirical."""

    # An outlier exceeds every other run by at least this factor.
    min_ratio: float = 100.0
    # The probability that a power-law tail, as of an undamped resonance, produces such a gap.
    significance: float = 1e-3
    # The tail is estimated from few runs, because those of a converging search are not a sample.
    max_tail_size: int = 8
    min_inlier_count: int = 4
    # Beyond the range of the other inputs, an output may grow with this power of the distance.
    extrapolation_exponent: float = 3.0
    # This many runs of similar magnitude at adjacent inputs are a second regime of the simulator.
    min_regime_size: int = 3
    # In an outlier run, values above this multiple of every other run's magnitude are invalid.
    invalid_value_ratio: float = 2.0


_CONSTANTS = _OutlierConstants()

OutlierPolicy: TypeAlias = Literal["warn", "drop", "keep"]


class OutlierWarning(UserWarning):
    """A run has diverged or holds a penalty value, and the model ignores it."""


class OutlierReporter:
    """Warns once about each run, over any number of fits."""

    def __init__(self) -> None:
        self._reported_indices: set[int] = set()

    def report_new_runs(self, description: str, indices: Iterable[int]) -> None:
        """Issue an `OutlierWarning` if any of `indices` is new.

        Args:
            description: What the indices identify, such as `"trials"`.
            indices: The runs that have outliers.
        """
        new_indices = sorted(set(indices) - self._reported_indices)
        self._reported_indices.update(new_indices)
        if new_indices:
            warnings.warn(
                "Expected outputs of comparable magnitude, got values over "
                f"{_CONSTANTS.min_ratio:g} times those of all other runs in the {description} "
                f"{new_indices}. The model ignores them as a divergence or a penalty value. If "
                'they are valid, fit a model with fit(outliers="keep"), or return their logarithm.',
                OutlierWarning,
                stacklevel=3,
            )


def mask_outliers(
    values: Tensor, block_sizes: Sequence[int], inputs: Tensor
) -> tuple[Tensor, list[int]]:
    """Replace by NaN the runs that have diverged, and penalty values.

    If all extreme values of a run are one number, only those are replaced. Otherwise the whole run
    is, because a divergence corrupts values before they become extreme.

    Args:
        values: `n x m` values, NaN where unobserved.
        block_sizes: The sizes of the blocks of columns that share their units.
        inputs: The `n x p` inputs of the runs.

    Returns:
        The values, which are copied only if any is replaced, and the indices of the changed runs.
    """
    magnitudes = torch.cat(
        [
            reduce_blocks(values[chunk].abs().nan_to_num_(), block_sizes, torch.amax)
            for chunk in iterate_chunks(*values.shape)
        ]
    )
    limits = compute_inlier_limits(magnitudes, inputs)
    rows = (magnitudes > limits).any(1).nonzero()[:, 0].tolist()
    if not rows:
        return values, rows
    value_limits = _CONSTANTS.invalid_value_ratio * expand_blocks(limits, block_sizes)
    masked = concatenate_chunks(len(values), values.shape[1], lambda chunk: values[chunk])
    for row in rows:
        is_extreme = values[row].abs() > value_limits
        is_penalty = len(values[row, is_extreme].unique()) == 1
        masked[row, is_extreme if is_penalty else slice(None)] = torch.nan
    return masked, rows


def compute_inlier_limits(magnitudes: Tensor, inputs: Tensor) -> Tensor:
    """Find the gap that separates a minority of runs from the tail of all others.

    The logarithms of a power-law tail are exponential, and Hill's estimator gives their scale. A
    gap is tested against that scale, so that outputs which span many decades have no outliers.

    Args:
        magnitudes: `n x c` magnitudes of `c` outputs; 0 or NaN if there is no evidence.
        inputs: The `n x p` inputs of the runs.

    Returns:
        For each output, the float64 magnitude of the largest inlier; infinite without outliers.
    """
    sorted_magnitudes, order = magnitudes.double().nan_to_num().sort(0, descending=True)
    log_magnitudes = sorted_magnitudes.log()
    gaps = -log_magnitudes.diff(dim=0)
    is_candidate = gaps.isfinite() & (gaps > math.log(_CONSTANTS.min_ratio))
    limits = torch.full_like(sorted_magnitudes[0], torch.inf)
    # The indices ascend, so the lowest significant gap of an output determines its limit.
    for index, column in is_candidate.nonzero().tolist():
        is_positive = sorted_magnitudes[:, column] > 0
        rows = order[is_positive, column]
        if _is_gap_significant(log_magnitudes[is_positive, column], inputs, rows, index + 1):
            limits[column] = sorted_magnitudes[index + 1, column]
    return limits


def _is_gap_significant(log_magnitudes: Tensor, inputs: Tensor, rows: Tensor, count: int) -> bool:
    """Test whether the first `count` of the descending `log_magnitudes` of `rows` are outliers."""
    inliers = log_magnitudes[count:]
    if len(inliers) < max(count + 1, _CONSTANTS.min_inlier_count):
        return False
    tail_size = min(math.ceil(len(inliers) / 2), _CONSTANTS.max_tail_size)
    tail_scale = float((inliers[:tail_size] - inliers[tail_size]).mean())
    # With an estimated scale, the gap has a Lomax distribution.
    critical_gap = tail_scale * tail_size * (_CONSTANTS.significance ** (-1 / tail_size) - 1)
    gap = float(log_magnitudes[count - 1] - inliers[0])
    if gap <= critical_gap:
        return False
    points = inputs[rows].double()
    points = points - points[count:].median(0).values
    reach = (points[:count].abs() / points[count:].abs().amax(0)).nan_to_num().amax(1).min()
    gap -= _CONSTANTS.extrapolation_exponent * float(reach.clamp_min(1).log())
    is_large = gap > math.log(_CONSTANTS.min_ratio)
    return is_large and not _is_second_regime(log_magnitudes[:count], points)


def _is_second_regime(log_magnitudes: Tensor, points: Tensor) -> bool:
    """Test whether the first `k` of `n x p` points, with `k` `log_magnitudes`, form a regime.

    Diverged runs differ by orders of magnitude, and penalty values are equal.
    """
    count = len(log_magnitudes)
    is_similar = log_magnitudes[0] - log_magnitudes[-1] < math.log(_CONSTANTS.min_ratio)
    if not is_similar or len(log_magnitudes.unique()) < _CONSTANTS.min_regime_size:
        return False
    points = (points / points.std(0)).nan_to_num()
    neighbors = torch.cdist(points[:count], points).fill_diagonal_(torch.inf).argmin(1)
    return bool((neighbors < count).sum() >= count / 2)
