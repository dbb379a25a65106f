"""The covariance function of the deep kernel, on embedded inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class KernelEmbedding(NamedTuple):
    """The arguments of the covariance function at `n` inputs. The batch axes broadcast.

    Attributes:
        squared_norms: `... x n` squared norms of the scaled inputs.
        warped_inputs: `... x n x e` coordinates in which the stationary terms measure distance.
        features: `... x n x w` hidden units, multiplied by their standard deviation.
    """

    squared_norms: Tensor
    warped_inputs: Tensor
    features: Tensor


class KernelHyperparameters(NamedTuple):
    """The coefficients of the covariance function: scalars, or `F x 1 x 1` for `F` members.

        k(x, x') = constant + linear x·x' + h·h' + rbf exp(-d²/2) + matern (1 + s) exp(-s)
        d² = |z - z'|² + isotropic_weight |x - x'|²
        s = matern_inverse_lengthscale d

    `x` is the scaled input, `z` its `warped_inputs` and `h` its `features`. `nugget` is the
    variance that the solvers add to the diagonal.
    """

    constant: Tensor
    linear: Tensor
    rbf: Tensor
    matern: Tensor
    nugget: Tensor
    matern_inverse_lengthscale: Tensor
    isotropic_weight: Tensor

    def compute_covariance(
        self, first: KernelEmbedding, second: KernelEmbedding, gram_matrix: Tensor
    ) -> Tensor:
        """Evaluate the covariance function on all pairs of inputs.

        Args:
            first: The embedding of `n` inputs.
            second: The embedding of `n'` inputs.
            gram_matrix: The `... x n x n'` inner products of their scaled inputs.

        Returns:
            The `... x n x n'` covariances, without the nugget.
        """
        first_norms = self._compute_squared_metric_norms(first)
        second_norms = self._compute_squared_metric_norms(second)
        inner_products = torch.addcmul(
            first.warped_inputs @ second.warped_inputs.mT, gram_matrix, self.isotropic_weight
        )
        half_squared_distances = (
            first_norms[..., None] / 2 + second_norms[..., None, :] / 2 - inner_products
        ).clamp_min(1e-30)
        matern_distances = half_squared_distances.sqrt() * (
            math.sqrt(2) * self.matern_inverse_lengthscale
        )
        covariance = first.features @ second.features.mT + self.constant
        covariance = torch.addcmul(covariance, gram_matrix, self.linear)
        covariance = torch.addcmul(covariance, (-half_squared_distances).exp(), self.rbf)
        matern_correlations = (1 + matern_distances) * (-matern_distances).exp()
        return torch.addcmul(covariance, matern_correlations, self.matern)

    def compute_variance(self, embedding: KernelEmbedding) -> Tensor:
        """Return the `... x n` diagonal of the covariance of `embedding` with itself."""
        stationary_variance = _drop_column_axis(self.constant + self.rbf + self.matern)
        return (
            stationary_variance
            + _drop_column_axis(self.linear) * embedding.squared_norms
            + embedding.features.square().sum(-1)
        )

    def _compute_squared_metric_norms(self, embedding: KernelEmbedding) -> Tensor:
        """Return the `... x n` squared norms in the metric that defines the distance `d`."""
        return (
            embedding.warped_inputs.square().sum(-1)
            + _drop_column_axis(self.isotropic_weight) * embedding.squared_norms
        )


def _drop_column_axis(hyperparameter: Tensor) -> Tensor:
    """Reshape `F x 1 x 1` values to broadcast against `F x n`. A scalar is returned unchanged."""
    return hyperparameter[..., 0] if hyperparameter.ndim else hyperparameter
