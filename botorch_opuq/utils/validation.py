"""Conversion and validation of user-supplied arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch
from torch import Tensor

_MAX_REPORTED_ROWS = 5


class SupportsArray(Protocol):
    """An object that NumPy converts to an array, such as a DataFrame or a NumPy scalar."""

    def __array__(self) -> np.ndarray: ...


@runtime_checkable
class RowArray(Protocol):
    """A sized collection of rows that can be read one slice at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> ArrayLike: ...


class SliceableArray(RowArray, Protocol):
    """A `RowArray` whose shape is known without reading it, such as an h5py dataset."""

    @property
    def shape(self) -> tuple[int, ...]: ...


ArrayLike: TypeAlias = (
    Tensor | np.ndarray | SupportsArray | SliceableArray | Sequence["ArrayLike"] | float
)
"""A tensor, a NumPy-compatible or disk-backed array, a number, or a nested sequence of these."""


def as_tensor(values: ArrayLike, name: str, *, allow_complex: bool = False) -> Tensor:
    """Convert `values` to a floating-point tensor, sharing memory where possible.

    Args:
        values: The array. Masked entries of NumPy masked arrays, also inside lists, become NaN.
        name: The argument name for error messages.
        allow_complex: Whether complex values are valid.

    Returns:
        A single-precision tensor for half and single precision, and otherwise a double one.
    """
    if isinstance(values, list | tuple) and _contains_tensor_or_mask(values):
        return _stack_rows(
            [as_tensor(row, name, allow_complex=allow_complex) for row in values], name
        )
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(_as_ndarray(values, name))
    if tensor.is_complex() and not allow_complex:
        raise ValueError(
            f"Expected real values in {name}, got complex values. Pass the real and imaginary "
            "parts as separate channels."
        )
    if not tensor.is_floating_point() and not tensor.is_complex():
        return tensor.double()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _contains_tensor_or_mask(values: Sequence[object]) -> bool:
    return any(
        _contains_tensor_or_mask(item)
        if isinstance(item, list | tuple)
        else isinstance(item, Tensor | np.ma.MaskedArray)
        for item in values
    )


def _stack_rows(rows: list[Tensor], name: str) -> Tensor:
    shapes = {tuple(row.shape) for row in rows}
    if len(shapes) > 1:
        raise ValueError(
            f"Expected rows of one shape in {name}, got shapes {sorted(shapes)}. Pass rows of "
            "equal shape."
        )
    return torch.stack(rows)


def _as_ndarray(values: ArrayLike, name: str) -> np.ndarray:
    """Convert `values` to a writable, C-contiguous array in native byte order."""
    try:
        array = np.asarray(values)
        dtype: type = np.float64
        if array.dtype.kind == "c":
            dtype = np.complex64 if array.dtype.itemsize <= 8 else np.complex128
        elif array.dtype.kind == "f" and array.dtype.itemsize <= 4:
            dtype = np.float32
        array = np.require(array, dtype, ["C", "W"])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Expected {name} to be a rectangular array of numbers, got a "
            f"{type(values).__name__} that NumPy cannot convert: {error}"
        ) from error
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.where(np.ma.getmaskarray(values), np.nan, array).astype(dtype)
    return array


def as_row_array(values: ArrayLike, name: str) -> RowArray:
    """Check that `values` is a non-empty, sliceable collection of rows, without reading it.

    Args:
        values: The array.
        name: The argument name for error messages.

    Returns:
        `values` itself.
    """
    if not isinstance(values, RowArray) or not len(values):
        raise ValueError(
            f"Expected {name} to be an array of one or more inputs, got an empty or unsized "
            f"{type(values).__name__}. Pass one input per row."
        )
    return values


def as_bounds(bounds: ArrayLike) -> Tensor:
    """Convert and validate box bounds.

    Args:
        bounds: `2 x d`: a row of lower bounds and a row of upper bounds. Equal bounds fix a
            parameter. A `2 x 2` value that reads better as (lower, upper) pairs is refused.

    Returns:
        The `2 x d` tensor.
    """
    tensor = as_tensor(bounds, "bounds")
    if tensor.ndim != 2 or len(tensor) != 2 or tensor.shape[1] == 0:
        raise ValueError(
            f"Expected bounds of shape 2 x d, got shape {tuple(tensor.shape)}. "
            "Pass [[lower_1, ..., lower_d], [upper_1, ..., upper_d]]; for (lower, upper) pairs, "
            "that is np.transpose(bounds)."
        )
    if not bool(tensor.isfinite().all()):
        raise ValueError(
            f"Expected finite bounds, got {tensor.tolist()}. Replace NaN and infinite entries."
        )
    if tensor.shape == (2, 2) and bool((tensor[:, 0] < tensor[:, 1]).all()):
        is_list_of_tuples = isinstance(bounds, list) and isinstance(bounds[0], tuple)
        if is_list_of_tuples or bool((tensor[0] >= tensor[1]).any()):
            raise ValueError(_describe_ambiguous_bounds(tensor))
    reversed_columns = (tensor[0] > tensor[1]).nonzero()[:, 0].tolist()
    if reversed_columns:
        raise ValueError(
            f"Expected bounds with lower <= upper, got {tensor.tolist()} with reversed columns "
            f"{reversed_columns}. Put the lower bounds in row 0 and the upper bounds in row 1."
        )
    return tensor


def _describe_ambiguous_bounds(bounds: Tensor) -> str:
    def format_ranges(pairs: Tensor) -> str:
        ranges = (f"x[{i}] in [{lower:g}, {upper:g}]" for i, (lower, upper) in enumerate(pairs))
        return " and ".join(ranges)

    return (
        f"Expected bounds as a lower row and an upper row, got {bounds.tolist()}, which has two "
        f"readings. As rows: {format_ranges(bounds.T)}. As (lower, upper) pairs: "
        f"{format_ranges(bounds)}; for that reading, the rows are {bounds.T.tolist()}. To state "
        "either reading explicitly, pass {'a': Real(lower, upper), 'b': Real(lower, upper)}."
    )


def check_finite(values: Tensor, name: str) -> None:
    """Raise a `ValueError` that lists the first rows containing NaN or infinity, if any do.

    Args:
        values: `n x ...` values.
        name: The argument name for error messages.
    """
    # The extrema propagate NaN, and need no temporary of the size of `values`.
    if values.numel() == 0 or bool(torch.stack(values.aminmax()).isfinite().all()):
        return
    is_invalid_row = (~values.isfinite()).reshape(len(values), -1).any(1)
    invalid_rows = is_invalid_row.nonzero()[:, 0].tolist()
    raise ValueError(
        f"Expected {name} to be finite, got NaN or infinity in {len(invalid_rows)} of "
        f"{len(values)} rows (first at {invalid_rows[:_MAX_REPORTED_ROWS]}). Drop those rows or, "
        "if the values lie outside the geometry, pass a Domain with a mask."
    )


def check_count(value: int, name: str, minimum: int = 1) -> None:
    """Raise a `ValueError` unless `value` is an integer of at least `minimum`.

    Args:
        value: A Python or NumPy integer.
        name: The argument name for error messages.
        minimum: The smallest valid value.
    """
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"Expected {name} to be an integer of at least {minimum}, got {value!r}.")
