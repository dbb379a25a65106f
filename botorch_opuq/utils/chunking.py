"""Chunked evaluation, which bounds the size of temporary tensors."""

from collections.abc import Callable, Iterator

from torch import Tensor

from botorch_opuq.utils.memory import allocate_tensor

# 32 MiB in float64. Empirical: large enough to amortise the Python overhead of a chunk.
_ELEMENTS_PER_CHUNK = 1 << 22


def iterate_chunks(count: int, elements_per_item: int) -> Iterator[slice]:
    """Partition `range(count)` into chunks of bounded memory.

    Args:
        count: The number of items.
        elements_per_item: The approximate number of tensor elements that one item requires.

    Returns:
        Consecutive slices of at least one item each.
    """
    chunk_size = max(1, _ELEMENTS_PER_CHUNK // max(elements_per_item, 1))
    return (slice(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size))


def concatenate_chunks(
    count: int, elements_per_item: int, compute_chunk: Callable[[slice], Tensor]
) -> Tensor:
    """Compute a tensor chunk by chunk, into new memory from `allocate_tensor`.

    Args:
        count: The number of rows; at least 1.
        elements_per_item: The approximate number of tensor elements that one row requires.
        compute_chunk: Maps a slice of row indices to those rows.

    Returns:
        The `count x ...` rows.
    """
    result = None
    for chunk in iterate_chunks(count, elements_per_item):
        rows = compute_chunk(chunk)
        if result is None:
            result = allocate_tensor((count, *rows.shape[1:]), rows)
        result[chunk] = rows
    assert result is not None
    return result
