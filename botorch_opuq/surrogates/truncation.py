"""The part of the training fields that lies outside a truncated POD basis."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from botorch_opuq.data.pod import POD
from botorch_opuq.utils.chunking import iterate_chunks

MAX_RESIDUAL_MODES = 64
"""Empirical: the number of runs whose residuals represent the covariance outside the basis. Each
costs one stored field."""


class TruncationResidual(NamedTuple):
    """Statistics of the projection residuals of `n x m` fields, in the POD's scaled units.

    Attributes:
        norms: The `n` residual norms, corrected to those of runs that the POD has not seen.
        variance_fractions: Each of the `m` outputs' average fraction of the squared norm.
    """

    norms: Tensor
    variance_fractions: Tensor

    @classmethod
    def from_pod(cls, fields: Tensor, pod: POD, *, is_truncated: bool) -> TruncationResidual:
        """Measure the residuals.

        Args:
            fields: `n x m`, in the user's units.
            pod: Their POD.
            is_truncated: Whether the residuals count as model error. If False, the result is zero.

        Returns:
            The statistics.
        """
        norms = torch.zeros_like(pod.coefficients[:, 0])
        fraction_sums = torch.zeros_like(pod.scale)
        if not is_truncated:
            return cls(norms, fraction_sums)
        for chunk in iterate_chunks(len(fields), fields.shape[1] // 4):
            residuals = pod.compute_residuals(fields, chunk)
            norms[chunk] = residuals.norm(dim=1)
            fraction_sums += normalize(residuals, eps=1e-30).square_().sum(0)
        return cls(norms * pod.compute_leverage_correction(), fraction_sums / len(fields))

    def sample_modes(self, fields: Tensor, pod: POD, total_variance: Tensor) -> Tensor:
        """Build error modes from the residuals of a random subset of the runs.

        Args:
            fields: `n x m`, in the user's units.
            pod: Their POD.
            total_variance: The variance of the modes summed over the outputs, in scaled units.

        Returns:
            `j x m` modes in the user's units, whose variances follow `variance_fractions`.
        """
        rows = torch.randperm(len(fields), device=fields.device)[:MAX_RESIDUAL_MODES]
        modes = normalize(pod.compute_residuals(fields, rows), eps=1e-30)
        modes = normalize(modes, dim=0, eps=1e-30)
        return modes.mul_(pod.scale * (total_variance * self.variance_fractions).sqrt())
