"""Gaussian conditioning of matrix columns that share one covariance between their rows."""

from functools import cached_property

import torch
from torch import Tensor

from botorch_opuq.data.gap_interpolation import UncertainValues
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.linalg import compute_jittered_cholesky

_RELATIVE_JITTER = 1e-13
"""Relative to the diagonal. More would limit the accuracy on noise-free runs."""


class ColumnPrior:
    """The prior `column_j ~ N(mean_j, scale_j * covariance)`, with an unknown mean per column.

    Args:
        covariance: `n x n`.
    """

    def __init__(self, covariance: Tensor) -> None:
        self._factor = _factorize(covariance + covariance.diagonal().mean())

    @cached_property
    def _precision(self) -> Tensor:
        return torch.cholesky_inverse(self._factor)

    @property
    def loo_variances(self) -> Tensor:
        """The `n` variances of each row given all others, per unit of scale."""
        return 1 / self._precision.diagonal()

    def whiten_columns(self, values: Tensor) -> Tensor:
        """Map `n x m` values to `n x m` uncorrelated rows, with the variance `scale_j`."""
        return torch.linalg.solve_triangular(self._factor, values - values.mean(0), upper=False)

    def condition_columns(
        self, estimates: Tensor, observations: UncertainValues, scales: Tensor
    ) -> UncertainValues:
        """Compute the posterior of each column.

        Only a submatrix of the precision is factorised per column, so the cost is cubic in the
        number of its inexact values. The result is a correction to `estimates`, so repeated calls
        remove the rounding error of an ill-conditioned covariance.

        Args:
            estimates: `n x m`, equal to the observations where those are exact.
            observations: The `n x m` observations. Each column needs one finite variance.
            scales: The `m` positive factors on the covariance.

        Returns:
            The posterior means and marginal variances.
        """
        is_inexact = observations.variances > 0
        inexact_counts = is_inexact.sum(0)
        columns = inexact_counts.nonzero()[:, 0]
        weights = (scales / observations.variances).where(is_inexact, 0)
        gradients = torch.cholesky_solve(estimates - estimates.mean(0), self._factor)
        gradients += weights * (estimates - observations.means)
        means = estimates.clone()
        variances = torch.zeros_like(estimates)
        for chunk in iterate_chunks(len(columns), 4 * int(inexact_counts.max()) ** 2):
            chunk_columns = columns[chunk]
            # Each column lists its inexact rows first, and is padded with exact ones.
            is_free, rows = is_inexact.T[chunk_columns].sort(descending=True, stable=True)
            free_count = int(inexact_counts[chunk_columns].max())
            is_free = is_free[:, :free_count]
            indices = (rows[:, :free_count], chunk_columns[:, None])
            covariances = self._invert_precisions(indices[0], is_free, weights[indices])
            free_gradients = gradients[indices] * is_free
            means[indices] -= (covariances @ free_gradients[..., None])[..., 0] * is_free
            variances[indices] = covariances.diagonal(dim1=1, dim2=2) * is_free
        return UncertainValues(means, variances * scales)

    def _invert_precisions(self, rows: Tensor, is_free: Tensor, weights: Tensor) -> Tensor:
        """Return the `c x f x f` posterior covariances of `c x f` rows, per unit of scale.

        Consecutive columns with equal arguments, as after the early end of a run, share the work.
        """
        keys = torch.cat([rows.where(is_free, -1).to(weights), weights], 1)
        is_new = torch.cat([is_free.new_ones(1), (keys[1:] != keys[:-1]).any(1)])
        rows = rows[is_new]
        is_free = is_free[is_new]
        precisions = self._precision[rows[:, :, None], rows[:, None]]
        precisions *= is_free[:, :, None] & is_free[:, None]
        precisions.diagonal(dim1=1, dim2=2).add_(weights[is_new] + ~is_free)
        return torch.cholesky_inverse(_factorize(precisions))[is_new.cumsum(0) - 1]


def _factorize(matrices: Tensor) -> Tensor:
    jitter = _RELATIVE_JITTER * matrices.diagonal(dim1=-2, dim2=-1)
    return compute_jittered_cholesky(matrices, jitter)[0]
