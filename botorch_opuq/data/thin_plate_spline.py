"""A thin-plate spline basis for displacement fields, and its penalised least-squares fit."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, null_space
from scipy.spatial.distance import cdist
from scipy.special import xlogy

# Relative to the stiffness. It fixes the affine terms that the data leave undetermined.
_AFFINE_PENALTY = 1e-4


class ThinPlateBasis:
    """Affine terms, followed by terms whose squared coefficients sum to the bending energy.

    Args:
        control_points: `j x dim` centres of the radial functions.
        length: The unit of coordinates and displacements in the bending energy.
    """

    def __init__(self, control_points: NDArray, length: float) -> None:
        self._control_points = control_points
        self._length = length
        constraints = null_space(self._evaluate_affine_terms(control_points).T)
        energy = constraints.T @ self._evaluate_kernel(control_points) @ constraints
        eigenvalues, eigenvectors = np.linalg.eigh(energy)
        is_kept = eigenvalues > 1e-13 * eigenvalues.max(initial=0)
        self._whitening = constraints @ eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])

    def evaluate(self, points: NDArray) -> NDArray:
        """Compute the `q x feature_count` features of `q x dim` points."""
        radial_terms = self._evaluate_kernel(points) @ self._whitening
        return np.c_[self._evaluate_affine_terms(points), radial_terms]

    def fit(
        self, features: NDArray, metrics: NDArray, forces: NDArray, stiffness: float
    ) -> NDArray:
        """Minimise the sum of `u' metric u - 2 force' u` over points, plus the bending energy.

        Args:
            features: `q x feature_count` features of the points, whose displacements are `u`.
            metrics: `q x dim x dim` symmetric positive semidefinite matrices.
            forces: `q x dim` vectors.
            stiffness: The weight of the bending energy.

        Returns:
            `feature_count x dim` coefficients.
        """
        feature_count = features.shape[1]
        dim = forces.shape[1]
        blocks = np.zeros((dim, feature_count, dim, feature_count))
        # The Cholesky factorisation reads the upper triangle only.
        for row, column in zip(*np.triu_indices(dim), strict=True):
            blocks[row, :, column] = features.T @ (metrics[:, row, column, None] * features)
        penalties = np.full(feature_count, stiffness / self._length**2)
        penalties[: dim + 1] *= _AFFINE_PENALTY
        system = blocks.reshape(dim * feature_count, -1) + np.diag(np.tile(penalties, dim))
        solution = cho_solve(cho_factor(system), (forces.T @ features).ravel())
        return solution.reshape(dim, -1).T

    def _evaluate_affine_terms(self, points: NDArray) -> NDArray:
        return np.c_[np.ones(len(points)), (points - self._control_points.mean(0)) / self._length]

    def _evaluate_kernel(self, points: NDArray) -> NDArray:
        squared_distances = cdist(points, self._control_points, "sqeuclidean") / self._length**2
        return xlogy(squared_distances, squared_distances) / (16 * np.pi)
