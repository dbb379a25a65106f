"""Extraction of named columns from labelled inputs, without importing pandas or xarray."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor


def read_columns(X: Any, names: Collection[str] = ()) -> dict[str, list] | None:
    """Split labelled inputs into columns of equal length.

    Args:
        X: A dict of scalars or of columns, a list of labelled rows, a DataFrame, a Series, a named
            tuple, a structured array, or an xarray `Dataset` or `DataArray`.
        names: The expected labels, which identify the parameter axis of a `DataArray`.

    Returns:
        The columns by label, or None if `X` has no labels. The default labels `0, ..., d - 1` of
        pandas count as none.
    """
    if isinstance(X, list | tuple) and not hasattr(X, "_asdict"):
        return _concatenate_rows(X, names)
    items = _get_labelled_items(X, names)
    if items is None:
        return None
    labels = [label for label, _ in items]
    if labels == list(range(len(labels))) and not isinstance(X, Mapping):
        return None
    columns = {str(label): _to_list(values) for label, values in items}
    if len(columns) < len(labels):
        raise ValueError(f"Expected distinct input labels, got {labels}. Rename the duplicates.")
    lengths = {label: len(column) for label, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"Expected input columns of equal length, got the lengths {lengths}. Pass one value "
            "per run in every column."
        )
    return columns


def _get_labelled_items(X: Any, names: Collection[str]) -> list[tuple[object, object]] | None:
    if hasattr(X, "data_vars"):
        labels = [*X.data_vars, *(name for name in names if name in X.coords)]
        return [(label, X[label]) for label in labels]
    if hasattr(X, "indexes"):
        return _get_data_array_items(X, names)
    if hasattr(X, "_asdict"):
        return list(X._asdict().items())
    if isinstance(X, np.ndarray | np.void) and X.dtype.names:
        return [(label, X[label]) for label in X.dtype.names]
    if getattr(X, "ndim", None) == 1 and getattr(X, "name", None) in names:
        return [(X.name, X)]
    return list(X.items()) if hasattr(X, "items") else None


def _get_data_array_items(X: Any, names: Collection[str]) -> list[tuple[object, object]] | None:
    """Split an xarray `DataArray` along the last dimension that is labelled with strings."""
    for dim in reversed(X.dims):
        labels = list(X.indexes.get(dim, ()))
        has_string_labels = labels and all(isinstance(label, str) for label in labels)
        if has_string_labels and (not names or set(names) & set(labels)):
            return [(label, X.isel({dim: index})) for index, label in enumerate(labels)]
    return None


def _concatenate_rows(rows: Iterable[object], names: Collection[str]) -> dict[str, list] | None:
    columns: dict[str, list] = {}
    for index, row in enumerate(rows):
        row_columns = read_columns(row, names)
        if row_columns is None and not columns:
            return None
        if row_columns is None or (columns and row_columns.keys() != columns.keys()):
            raise ValueError(
                f"Expected the labels {list(columns)} in every input row, got "
                f"{list(row_columns or ())} in row {index}."
            )
        for label, values in row_columns.items():
            columns.setdefault(label, []).extend(values)
    return columns or None


def _to_list(values: object) -> list:
    """Convert a scalar or a column to a list of Python objects."""
    plain_values = values.tolist() if isinstance(values, Tensor) else values
    return np.atleast_1d(np.asarray(plain_values, dtype=object)).tolist()
