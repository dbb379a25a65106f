"""Grouping and averaging of runs that share an input."""

from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.utils.hashing import compute_row_hashes


class ReplicateGroups(NamedTuple):
    """A partition of `n` rows into `g` groups, in order of first occurrence.

    Attributes:
        first_rows: The `g` indices of the groups' first rows.
        group_indices: The `n` group indices.
    """

    first_rows: Tensor
    group_indices: Tensor

    @classmethod
    def from_equal_rows(cls, values: Tensor) -> "ReplicateGroups":
        """Group the equal rows of `n x p` values."""
        hashes, group_indices = compute_row_hashes(values).unique(return_inverse=True)
        rows = torch.arange(len(values), device=values.device)
        first_rows = rows.scatter_reduce(0, group_indices, rows, "amin", include_self=False)
        first_rows, order = first_rows[: len(hashes)].sort()
        return cls(first_rows, order.argsort()[group_indices])

    def reduce_rows(self, values: Tensor, reduction: str = "sum") -> Tensor:
        """Reduce `n x m` values to `g x m`, with a reduction of `torch.scatter_reduce`."""
        indices = self.group_indices[:, None].expand_as(values)
        return values[self.first_rows].scatter_reduce_(
            0, indices, values, reduction, include_self=False
        )

    def compute_weights(self, values: Tensor, variances: Tensor | None) -> Tensor:
        """Compute the inverse-variance weights of `n x m` values.

        Args:
            values: NaN where unobserved.
            variances: `n x m`, or None if they are equal.

        Returns:
            `n x m` weights: 1 for the most precise replicates, and 0 where unobserved.
        """
        is_observed = ~values.isnan()
        if variances is None:
            return is_observed.to(values)
        variances = variances.where(is_observed, torch.inf)
        min_variances = self.reduce_rows(variances, "amin")[self.group_indices]
        return (min_variances / variances).nan_to_num(1).to(values) * is_observed

    def average_values(self, values: Tensor, weights: Tensor) -> Tensor:
        """Return the `g x m` weighted means of `n x m` values; NaN if all weights are 0."""
        rows = torch.arange(len(values), device=values.device)[:, None]
        reference_rows = self.reduce_rows(rows.where(weights == 1, len(values)), "amin")
        # Averaging the differences from one replicate is exact for identical replicates.
        references = values.gather(0, reference_rows.clamp_max(len(values) - 1))
        weight_sums = self.reduce_rows(weights)
        differences = weights * (values - references[self.group_indices])
        differences = (differences / weight_sums[self.group_indices]).where(weights > 0, 0)
        means = references.index_add_(0, self.group_indices, differences)
        return means.where(weight_sums > 0, torch.nan)

    def propagate_variances(self, variances: Tensor, weights: Tensor) -> Tensor:
        """Return the `g x m` variances of `average_values`, for independent errors."""
        weighted_variances = (weights.square() * variances).where(weights > 0, 0)
        weight_sums = self.reduce_rows(weights).clamp_min(1)
        return self.reduce_rows(weighted_variances) / weight_sums.square()

    def concatenate_rows(self, values: Tensor) -> Tensor:
        """Join the `n x ... x k` rows of each group along the last axis, padded with NaN."""
        sorted_indices, order = self.group_indices.sort(stable=True)
        rows = torch.arange(len(values), device=values.device)
        positions = rows - torch.searchsorted(sorted_indices, sorted_indices)
        shape = (len(self.first_rows), int(positions.max()) + 1, *values.shape[1:])
        joined = values.new_full(shape, torch.nan)
        joined[sorted_indices, positions] = values[order]
        return joined.movedim(1, -2).flatten(-2)
