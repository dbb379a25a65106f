"""A finite feature map of a latent process, from which whole functions can be drawn."""

from __future__ import annotations

import torch
from torch import Tensor

from botorch_opuq.posteriors.latent_process import LatentProcess

# Empirical: the eigenfunctions that are dropped carry this fraction of the correlation's trace.
_DROPPED_TRACE_FRACTION = 1e-3
_FREQUENCY_COUNT = 32
_MIN_VARIANCE = 1e-300


class ProcessFeatures:
    """Features whose inner products approximate the covariance, and equal it on the diagonal.

    They are the process's Nyström eigenfunctions on a set of anchors. Where those miss variance,
    random Fourier features that decorrelate over the spacing of the anchors supply it. Only
    covariances are needed, so any process works. The frequencies come from the global generator.

    Args:
        anchor_process: The process at `M` inputs that cover the region of interest.
        unit_anchors: Those `M x d` inputs, with each column scaled to a range of about 1.

    Attributes:
        count: The number of features.
    """

    def __init__(self, anchor_process: LatentProcess, unit_anchors: Tensor) -> None:
        self._anchor_process = anchor_process
        inverse_std = anchor_process.variance.clamp_min(_MIN_VARIANCE).rsqrt()
        correlation = anchor_process.covariance * inverse_std * inverse_std[:, None]
        eigenvalues, eigenvectors = torch.linalg.eigh(correlation)
        # Negative eigenvalues measure the rounding error, below which an eigenvector is noise.
        is_resolved = eigenvalues > -2 * eigenvalues[0]
        cumulative_sums = eigenvalues.relu().cumsum(0)
        is_kept = is_resolved & (cumulative_sums > _DROPPED_TRACE_FRACTION * cumulative_sums[-1])
        self._projection = (
            inverse_std[:, None] * eigenvectors[:, is_kept] * eigenvalues[is_kept].rsqrt()
        )
        distances = torch.cdist(unit_anchors, unit_anchors)
        nearest_distances = distances.where(distances > 1e-6, torch.inf).amin(1)
        spacing = nearest_distances.median().nan_to_num(posinf=1.0)
        frequencies = torch.randn(unit_anchors.shape[1], _FREQUENCY_COUNT, device="cpu")
        self._frequencies = frequencies.to(unit_anchors) / spacing
        self.count = self._projection.shape[1] + 2 * _FREQUENCY_COUNT

    def evaluate(self, process: LatentProcess, unit_inputs: Tensor) -> Tensor:
        """Compute the `... x q x count` features, differentiably in the inputs.

        Args:
            process: The process at `... x q` inputs.
            unit_inputs: Those inputs, scaled like the anchors.
        """
        std = process.variance.clamp_min(_MIN_VARIANCE).sqrt()[..., None]
        covariances = process.compute_cross_covariance(self._anchor_process)
        eigenfunctions = covariances @ self._projection / std
        # The weight is the missing fraction and not its root, whose derivative is unbounded at 0.
        missing_fraction = (1 - eigenfunctions.square().sum(-1, keepdim=True)).relu()
        angles = unit_inputs @ self._frequencies
        weight = missing_fraction / _FREQUENCY_COUNT**0.5
        features = torch.cat([eigenfunctions, weight * angles.cos(), weight * angles.sin()], -1)
        return features * (std / features.norm(dim=-1, keepdim=True))
