"""Cross-validation that holds out whole levels of the swept parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.gp.cross_fitting import CrossValidationResiduals
from botorch_opuq.gp.solvers import GPSolveResult

# Halving the spacing divides the error of linear interpolation by 4, and that of a constant by 2.
_INTERPOLATION_ERROR_RATIO = 4
_EXTRAPOLATION_ERROR_RATIO = 2


class LevelErrors(NamedTuple):
    """The errors of a GP on levels that it has not seen.

    Attributes:
        loo_errors: The residuals. Each run is held out with one of its interior levels, if any.
        level_stds: `p` root mean square errors midway between two levels; 0 if not swept.
    """

    loo_errors: CrossValidationResiduals
    level_stds: Tensor


def cross_validate_levels(
    levels: Tensor,
    scaled_inputs: Tensor,
    solution: GPSolveResult,
    loo_errors: CrossValidationResiduals,
) -> LevelErrors:
    """Hold out all runs of one level at a time. Of three or more, only the interior levels.

    Args:
        levels: See `Sweep`.
        scaled_inputs: The `n x p` scaled training inputs.
        solution: Their exact posterior.
        loo_errors: The residuals of the runs that are held out alone.
    """
    residuals = loo_errors.residuals.clone()
    variances = loo_errors.variances.clone()
    level_stds = torch.zeros_like(levels[:, 0])
    fold_counts = torch.zeros_like(variances)
    for index in levels.any(1).nonzero()[:, 0].tolist():
        values = levels[index].unique()
        squared_errors = []
        for value in values[1:-1] if len(values) > 2 else values:
            rows = (scaled_inputs[:, index] == value).nonzero()[:, 0]
            # The block of the precision matrix is `R.T @ R`. Forming it would lose precision.
            triangle = torch.linalg.qr(solution.covariance_cache[rows].T, mode="r").R
            fold_residuals = torch.cholesky_solve(solution.mean_cache[rows], triangle, upper=True)
            fold_variances = torch.cholesky_inverse(triangle, upper=True).diagonal()
            squared_errors.append(fold_residuals.square().sum(1))
            if len(values) == 2:
                continue  # The extrapolation to the other level does not resemble an interpolation.
            # Reservoir sampling gives each of a run's folds the same probability.
            fold_counts[rows] += 1
            is_selected = torch.rand_like(fold_variances) * fold_counts[rows] < 1
            residuals[rows[is_selected]] = fold_residuals[is_selected]
            variances[rows[is_selected]] = fold_variances[is_selected]
        error_ratio = _INTERPOLATION_ERROR_RATIO if len(values) > 2 else _EXTRAPOLATION_ERROR_RATIO
        level_stds[index] = torch.cat(squared_errors).mean().sqrt() / error_ratio
    return LevelErrors(loo_errors._replace(residuals=residuals, variances=variances), level_stds)
