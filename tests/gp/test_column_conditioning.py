"""Conditioning of matrix columns, against dense Gaussian formulas."""

import torch
from torch.testing import assert_close

from botorch_opuq.data.gap_interpolation import UncertainValues
from botorch_opuq.gp.column_conditioning import ColumnPrior


def test_posterior_matches_dense_conditioning():
    root = torch.randn(7, 7, dtype=torch.float64)
    covariance = root @ root.T
    values = torch.randn(7, 5, dtype=torch.float64)
    variances = torch.zeros_like(values)
    variances[:3, 1:3] = torch.inf
    variances[[0, 4], 3] = 0.5
    variances[5, 3:] = torch.inf
    scales = 1 + torch.rand(5, dtype=torch.float64)
    posterior = ColumnPrior(covariance).condition_columns(
        values, UncertainValues(values, variances), scales
    )
    for column in range(5):
        prior = scales[column] * (covariance + covariance.diagonal().mean())
        rows = variances[:, column].isfinite()
        gain = prior[:, rows] @ (prior + variances[:, column].diag())[rows][:, rows].inverse()
        center = values[:, column].mean()
        assert_close(posterior.means[:, column], center + gain @ (values[rows, column] - center))
        assert_close(posterior.variances[:, column], (prior - gain @ prior[rows]).diagonal())
