"""Numerically robust linear algebra."""

import torch
from torch import Tensor

# Fifteen tenfold increases span the precision of float64.
_MAX_CHOLESKY_ATTEMPTS = 16
_JITTER_GROWTH_FACTOR = 10


def compute_jittered_cholesky(matrix: Tensor, jitter: Tensor) -> tuple[Tensor, Tensor]:
    """Factorise `matrix + diag(jitter)`, increasing the jitter of the matrices that fail.

    Args:
        matrix: `... x n x n` symmetric positive semi-definite matrices.
        jitter: `... x n` initial diagonal jitter.

    Returns:
        The `... x n x n` lower Cholesky factors, and the `... x n` jitter that they include.

    Raises:
        FloatingPointError: If the factorisation fails at the largest jitter.
    """
    for _ in range(_MAX_CHOLESKY_ATTEMPTS):
        factor, error_codes = torch.linalg.cholesky_ex(matrix + torch.diag_embed(jitter))
        if not bool(error_codes.any()):
            return factor, jitter
        jitter = jitter * torch.where(error_codes > 0, _JITTER_GROWTH_FACTOR, 1)[..., None]
    raise FloatingPointError(
        "Expected a positive definite covariance, got one that is not positive definite after "
        f"{_MAX_CHOLESKY_ATTEMPTS} attempts with increasing jitter. Check that the inputs and the "
        "results of `input_map` and `offset` are finite and of moderate magnitude."
    )
