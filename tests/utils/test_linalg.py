import pytest
import torch
from torch.testing import assert_close

from botorch_opuq.utils.linalg import compute_jittered_cholesky


def test_jitter_increases_only_for_the_matrices_that_fail():
    eigenvalues = torch.tensor([[1.0, 2.0], [1.0, -5e-7]], dtype=torch.float64)
    matrices = torch.diag_embed(eigenvalues)
    factors, jitter = compute_jittered_cholesky(matrices, torch.full_like(eigenvalues, 1e-10))
    assert_close(jitter, jitter.new_tensor([[1e-10, 1e-10], [1e-6, 1e-6]]), rtol=1e-12, atol=0)
    assert_close(factors @ factors.mT, matrices + torch.diag_embed(jitter), rtol=1e-12, atol=0)


def test_matrix_with_nan_raises():
    with pytest.raises(FloatingPointError, match="positive definite"):
        compute_jittered_cholesky(torch.full((2, 2), torch.nan), torch.full((2,), 1e-6))
