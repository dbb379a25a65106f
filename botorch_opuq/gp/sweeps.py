"""Parameters that the training runs vary over a few levels only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from botorch_opuq.data.parameter_transforms import ParameterSpec


@dataclass(frozen=True)
class _SweepConstants:
    """Empirical settings for swept parameters."""

    # With more levels, the likelihood alone constrains the kernel between the levels.
    max_level_count: int = 12
    # The lengthscale is penalised below this multiple of the largest gap between levels.
    min_lengthscale_to_gap_ratio: float = 3.5
    # Across a gap above this fraction of the range, a feature network varies arbitrarily.
    max_relative_network_gap: float = 0.22


_CONSTANTS = _SweepConstants()


class Sweep(NamedTuple):
    """The levels of the swept parameters, which restrict the kernel between the levels.

    Attributes:
        levels: `p x L` sorted values in scaled units, padded with the last one. The rows of the
            other parameters are 0.
        max_gaps: The `p` largest distances between adjacent levels.
        is_coarse: `p` flags of the parameters that the feature networks must ignore.
    """

    levels: Tensor
    max_gaps: Tensor
    is_coarse: Tensor

    def compute_lengthscale_penalty(self, inverse_lengthscales: Tensor) -> Tensor:
        """Map `F x 1 x p` inverse lengthscales to `F` penalties per run; 0 if none is too short."""
        ratios = inverse_lengthscales * (_CONSTANTS.min_lengthscale_to_gap_ratio * self.max_gaps)
        return ratios.clamp_min(1).log().square().sum((1, 2))


def find_sweep(
    inputs: Tensor, scaled_inputs: Tensor, parameters: Sequence[ParameterSpec]
) -> Sweep | None:
    """Find the parameters that take few values, most of which several runs share.

    Args:
        inputs: `n x p`, in the user's units.
        scaled_inputs: The same inputs, scaled.
        parameters: The `p` columns.

    Returns:
        Their levels, or None if no parameter is swept.
    """
    levels = scaled_inputs.new_zeros(len(parameters), _CONSTANTS.max_level_count)
    is_one_at_a_time = ((inputs != inputs.mode(0).values).sum(1) <= 1).all() and len(parameters) > 1
    for index, parameter in enumerate(parameters):
        values, counts = scaled_inputs[:, index].unique(return_counts=True)
        if not 2 <= len(values) <= _CONSTANTS.max_level_count:
            continue
        has_gaps = not parameter.is_discrete or inputs[:, index].unique().diff().max() > 1
        if has_gaps and (is_one_at_a_time or counts.median() > 1):
            levels[index] = values[-1]
            levels[index, : len(values)] = values
    if not levels.any():
        return None
    max_gaps = levels.diff(dim=1).amax(1)
    ranges = levels[:, -1] - levels[:, 0]
    return Sweep(levels, max_gaps, max_gaps > _CONSTANTS.max_relative_network_gap * ranges)
