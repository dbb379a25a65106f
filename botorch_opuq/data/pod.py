"""Proper orthogonal decomposition (POD) of output fields and of high-dimensional inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from botorch_opuq.data.blocks import Blocks
from botorch_opuq.data.noise_estimation import NoiseEstimate, estimate_noise
from botorch_opuq.data.transforms import compute_unit_variance_scaling
from botorch_opuq.utils.chunking import iterate_chunks

# Empirical limits on time and memory. The cost of a thin SVD is rows * columns * min(both).
_MAX_ROWS = 2048
_MAX_MODES = 1024
_MAX_SVD_COST = 4e9
# The Gram matrix squares the condition number, so it resolves about half the digits of float64.
_GRAM_TOLERANCE = 1e-6
# Empirical: caps the leverage correction at 20 for a row that determines a mode by itself.
_MIN_LEVERAGE_COMPLEMENT = 0.05


@dataclass(frozen=True)
class POD:
    """The decomposition `values ≈ center + scale * (coefficients @ basis)`.

    Attributes:
        center: `m` column means.
        scale: `m` scales, constant per channel, that give the values a total variance of 1.
        basis: `r x m` orthonormal modes, in the dtype of the values.
        coefficients: `n x r` float64 coordinates of the rows.
        noise_estimate: The white noise implied by the singular values, in scaled units.
        row_indices: The sorted indices of the rows from which the basis was computed.
    """

    center: Tensor
    scale: Tensor
    basis: Tensor
    coefficients: Tensor
    noise_estimate: NoiseEstimate
    row_indices: Tensor

    def truncate(self, rank: int) -> POD:
        """Discard trailing modes.

        Args:
            rank: The number of leading modes to keep.

        Returns:
            A decomposition that shares memory with this one.
        """
        return replace(self, basis=self.basis[:rank], coefficients=self.coefficients[:, :rank])

    def compute_residuals(self, values: Tensor, rows: Tensor | slice) -> Tensor:
        """Compute the truncation residuals of `values[rows]`.

        Args:
            values: The `n x m` values that were decomposed.
            rows: The row indices.

        Returns:
            `row_count x m` residuals in scaled units, in the dtype of `values`.
        """
        scaled_values = ((values[rows] - self.center) / self.scale).to(values)
        return scaled_values.addmm_(self.coefficients[rows].to(values), self.basis, alpha=-1)

    def compute_leverage_correction(self) -> Tensor:
        """Compute the ratio of each row's leave-one-out residual to its in-sample residual.

        The ratio `1 / (1 - leverage)` is exact for the regression of the values on fixed
        coefficients, and approximates a recomputation of the POD without the row.

        Returns:
            `n` factors, which are 1 for the rows outside `row_indices`.
        """
        coefficients = self.coefficients[self.row_indices]
        left_vectors = coefficients / coefficients.norm(dim=0).clamp_min(1e-300)
        leverage = left_vectors.square().sum(1) + 1 / len(coefficients)
        corrections = 1 / (1 - leverage).clamp_min(_MIN_LEVERAGE_COMPLEMENT)
        return torch.ones_like(self.coefficients[:, 0]).index_copy(0, self.row_indices, corrections)


def compute_pod(
    values: Tensor, blocks: Blocks, max_modes: int = _MAX_MODES, max_rows: int = _MAX_ROWS
) -> POD:
    """Compute all modes whose singular values exceed the rounding error.

    Small problems use an SVD. Large ones use the eigendecomposition of the Gram matrix (the method
    of snapshots), accumulated over column chunks, which resolves modes down to a relative
    amplitude of 1e-6.

    Args:
        values: `n x m` values.
        blocks: The number of equal blocks of columns that are scaled separately, or their sizes.
        max_modes: The maximum number of modes.
        max_rows: The maximum size of the random subset of rows that determines the basis.

    Returns:
        The decomposition, with at least one mode and with coefficients for all `n` rows.
    """
    row_count, column_count = values.shape
    center, scale = compute_unit_variance_scaling(values, blocks)
    row_indices = torch.randperm(row_count, device=values.device)[:max_rows].sort().values
    sample_size = len(row_indices)
    is_subsampled = sample_size < row_count
    sample_rows = row_indices if is_subsampled else slice(None)
    epsilon = torch.finfo(values.dtype).eps

    def scale_submatrix(rows: Tensor | slice, columns: slice = slice(None)) -> Tensor:
        return (values[rows, columns] - center[columns]) / scale[columns]

    if sample_size * column_count * min(sample_size, column_count) <= _MAX_SVD_COST:
        left_vectors, singular_values, modes = _compute_thin_svd(scale_submatrix(sample_rows))
        numerical_rank = _compute_rank(singular_values, epsilon, sample_size, column_count)
        rank = min(numerical_rank, max_modes)
        basis = modes[:rank].to(values)
    else:
        column_chunks = list(iterate_chunks(column_count, sample_size))
        gram_matrix = center.new_zeros(sample_size, sample_size)
        for columns in column_chunks:
            submatrix = scale_submatrix(sample_rows, columns)
            gram_matrix.addmm_(submatrix, submatrix.T)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram_matrix)
        left_vectors = eigenvectors.flip(-1)
        singular_values = eigenvalues.flip(-1).clamp_min(0).sqrt()
        numerical_rank = _compute_rank(singular_values, _GRAM_TOLERANCE, sample_size, column_count)
        rank = min(numerical_rank, max_modes)
        row_weights = (left_vectors[:, :rank] / singular_values[:rank].clamp_min(1e-300)).T
        basis = values.new_empty(rank, column_count)
        for columns in column_chunks:
            basis[:, columns] = row_weights @ scale_submatrix(sample_rows, columns)

    if is_subsampled:
        projection = basis.double().T
        row_chunks = iterate_chunks(row_count, column_count)
        coefficients = torch.cat([scale_submatrix(rows) @ projection for rows in row_chunks])
    else:
        coefficients = left_vectors[:, :rank] * singular_values[:rank]
    if singular_values[0] <= 2 * epsilon * sample_size**0.5:  # Constant up to rounding.
        coefficients = torch.zeros_like(coefficients)
    # Centring removes one degree of freedom from the rows.
    energies = singular_values[:numerical_rank].square()
    noise_estimate = estimate_noise(energies, coefficients[sample_rows], basis, sample_size - 1)
    return POD(center, scale, basis, coefficients, noise_estimate, row_indices)


def _compute_thin_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `U, S, Vh`. A wide matrix is transposed, because LAPACK is faster on tall ones."""
    if len(matrix) >= matrix.shape[1]:
        return torch.linalg.svd(matrix, full_matrices=False)
    transposed_svd = torch.linalg.svd(matrix.T, full_matrices=False)
    return transposed_svd.Vh.T, transposed_svd.S, transposed_svd.U.T


def _compute_rank(
    singular_values: Tensor, tolerance: float, row_count: int, column_count: int
) -> int:
    """Compute the numerical rank, at least 1, of a centred matrix with a total variance of 1."""
    significant_count = int((singular_values > tolerance * row_count**0.5).sum())
    return max(1, min(significant_count, row_count - 1, column_count))
