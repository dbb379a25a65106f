"""Lazy access to a pool of candidate inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.fields.layout import Layout
from botorch_opuq.utils.hashing import compute_row_hashes
from botorch_opuq.utils.validation import ArrayLike, as_row_array, as_tensor

# Callers usually need only the first few unused indices, so rows are read in small batches.
_READ_BATCH_SIZE = 32


class CandidatePool:
    """Candidate inputs that are read and validated on demand.

    Args:
        rows: `n x *shape` candidates in a sliceable array: a tensor, memmap or h5py dataset.
        layout: The layout of one candidate. Defaults to the shape of the first row.

    Attributes:
        empty_rows: A `0 x d` tensor with the dtype and device of the candidates.
    """

    def __init__(self, rows: ArrayLike, layout: Layout | None = None) -> None:
        self.rows = as_row_array(rows, "pool")
        first_row = as_tensor(self.rows[:1], "pool").detach()
        self.layout = layout or Layout(tuple(first_row.shape[1:]) or (1,))
        self.empty_rows = self.read_rows(slice(1))[:0]

    def __len__(self) -> int:
        return len(self.rows)

    def read_rows(self, chunk: slice) -> Tensor:
        """Read a range of candidates.

        Args:
            chunk: The row indices.

        Returns:
            `n x d` flattened candidates.
        """
        return self._validate_rows(self.rows[chunk])

    def take_rows(self, indices: list[int]) -> Tensor:
        """Read candidates by index.

        Args:
            indices: `n` row indices, in any order.

        Returns:
            `n x d` flattened candidates.
        """
        if not indices:
            return self.empty_rows
        if isinstance(self.rows, Tensor | np.ndarray):
            return self._validate_rows(self.rows[indices])
        rows = [as_tensor(self.rows[index : index + 1], "pool") for index in indices]
        return self._validate_rows(torch.cat(rows))

    def iterate_unused_indices(self, order: Tensor, used_rows: Iterable[Tensor]) -> Iterator[int]:
        """Iterate over the candidates that duplicate neither a used row nor an earlier candidate.

        Rows are compared in the lowest precision among the pool and `used_rows`.

        Args:
            order: The row indices to visit, in order.
            used_rows: Batches of inputs to exclude, each `n x *shape` or `n x d`.

        Yields:
            The remaining entries of `order`.
        """
        batches = [self.empty_rows, *(rows.flatten(1) for rows in used_rows)]
        dtype = min((rows.dtype for rows in batches), key=lambda dtype: dtype.itemsize)

        def compute_hashes(rows: Tensor) -> list[int]:
            return compute_row_hashes(self.layout.drop_masked_values(rows).to(dtype)).tolist()

        seen_hashes = {row_hash for rows in batches for row_hash in compute_hashes(rows)}
        for start in range(0, len(order), _READ_BATCH_SIZE):
            indices = order[start : start + _READ_BATCH_SIZE].tolist()
            hashes = compute_hashes(self.take_rows(indices))
            for index, row_hash in zip(indices, hashes, strict=True):
                if row_hash not in seen_hashes:
                    seen_hashes.add(row_hash)
                    yield index

    def _validate_rows(self, values: ArrayLike) -> Tensor:
        rows = as_tensor(values, "pool").detach()
        batched_rows = rows[:, None] if rows.ndim == 1 else rows
        flat_rows = self.layout.validate_and_flatten_rows(batched_rows, "pool")
        if flat_rows.shape[:-1] != rows.shape[:1]:
            raise ValueError(
                f"Expected each row of pool to have shape {self.layout.shape}, got shape "
                f"{tuple(rows.shape[1:])}. Pass one candidate per row."
            )
        return flat_rows
