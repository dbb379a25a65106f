"""Numerical detection of the parameter constraints that are linear in the unit coordinates."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from botorch_opuq.search_space.feasible_set import FeasibleSet

# The number of probes beyond the number of coefficients. Empirical.
_EXTRA_PROBE_COUNT = 64
# Relative to the range of a constraint's values, and far above the rounding error of float64.
_TOLERANCE = 1e-9


def detect_linear_constraints(
    space: FeasibleSet,
) -> tuple[list[tuple[Tensor, Tensor, float]], bool]:
    """Fit an affine function to each constraint, and keep those that fit exactly.

    A finite set of probes proves nothing, so the result may only guide a search.

    Args:
        space: The search space.

    Returns:
        The linear constraints as BoTorch's `inequality_constraints`, and whether others remain.
    """
    if not space.parameter_constraints:
        return [], False
    with torch.device("cpu"):
        engine = SobolEngine(space.dim, scramble=True, seed=0)
        probes = engine.draw(space.dim + _EXTRA_PROBE_COUNT, dtype=torch.float64)
    X = space.decode(probes.to(space.device))
    design = torch.nn.functional.pad(space.to_unit(X), (0, 1), value=1)
    values = space.evaluate_constraints(X)
    values = values / values.abs().amax(0).clamp_min(torch.finfo(values.dtype).tiny)
    coefficients = design.pinverse() @ values
    is_linear = ((design @ coefficients - values).abs() <= _TOLERANCE).all(0)
    constraints = []
    for column in coefficients.T[is_linear]:
        indices = (column[:-1].abs() > _TOLERANCE).nonzero()[:, 0]
        if len(indices):
            constraints.append((indices, -column[indices], float(column[-1])))
    return constraints, not bool(is_linear.all())
