"""Conversion of pandas and xarray objects, whose labels become names and coordinates."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from botorch_opuq.fields.observation import Field, Observation
from botorch_opuq.utils.validation import as_tensor


def is_xarray(value: object, *class_names: str) -> bool:
    """Return whether `value` is an instance of the named xarray classes, without importing them."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and any(isinstance(value, getattr(xarray, n)) for n in class_names)


def convert_series(series: pd.Series) -> Observation:
    """Convert a Series of numbers.

    Text labels name the values, consecutive integers order them, and any other numbers or times
    are coordinates. The numeric levels of a MultiIndex are the columns of the coordinates.
    """
    series = series.set_axis(_parse_decimal_labels(series.index))
    index = series.index
    if pd.api.types.is_integer_dtype(index) and _is_consecutive(index):
        series = series.sort_index()
        labels = _get_labels(series.index) if len(index) and index.min() != 0 else ()
        return Observation(_get_values(series), labels=labels)
    columns = [_to_coordinates(index.get_level_values(level)) for level in range(index.nlevels)]
    numeric_columns = [column for column in columns if column is not None]
    if len(numeric_columns) < len(columns):
        return Observation(_get_values(series), labels=_get_labels(index))
    observation = Observation.from_field(Field(_get_values(series), np.stack(numeric_columns, -1)))
    has_named_levels = index.nlevels > 1 and None not in index.names
    return replace(observation, dims=tuple(map(str, index.names)) if has_named_levels else ())


def convert_data_array(array: Any) -> Observation:
    """Convert an xarray DataArray.

    Dimensions with numeric coordinates hold the points, and the others the channels. Along a
    dimension that is only enumerated, auxiliary coordinates such as `x` and `y` locate the points.
    """
    coordinates = [
        name for name in _find_coordinate_names(array) if _to_coordinates(array[name]) is not None
    ]
    point_dims = [dim for dim in array.dims if any(dim in array[n].dims for n in coordinates)]
    other_dims = [dim for dim in array.dims if dim not in point_dims]
    labelled_dims = [dim for dim in other_dims if dim in array.indexes]
    if not coordinates:
        array = array.transpose(*labelled_dims[:1], ...)
        labels = _get_labels(array.indexes[labelled_dims[0]]) if labelled_dims else ()
        return Observation(_get_values(array), labels=labels, dims=tuple(map(str, array.dims)))
    array = array.transpose(*sorted(other_dims, key=str), *point_dims)
    point_sizes = {dim: array.sizes[dim] for dim in point_dims}
    columns: list[Any] = [
        _to_coordinates(array[name].variable.set_dims(point_sizes)) for name in coordinates
    ]
    field = Field(_get_values(array), np.stack(columns, -1), channel_axis=0)
    has_labels = len(other_dims) == len(labelled_dims) == 1
    labels = _get_labels(array.indexes[labelled_dims[0]]) if has_labels else ()
    return replace(Observation.from_field(field), labels=labels, dims=tuple(map(str, coordinates)))


def find_run_dim(batch: Any, inputs: Any) -> Hashable:
    """Find the dimension of an xarray batch that enumerates the runs.

    Args:
        batch: A DataArray or Dataset.
        inputs: The runs' inputs, or None. A dimension that they share, or their length, selects
            the dimension; otherwise it is the first one.
    """
    variables = list(batch.data_vars.values()) if is_xarray(batch, "Dataset") else [batch]
    shared_dims = [dim for dim in variables[0].dims if all(dim in v.dims for v in variables)]
    if not shared_dims:
        raise ValueError(
            "Expected a dimension that enumerates the runs in every variable, got dimensions "
            f"{[variable.dims for variable in variables]}. Drop the variables that lack it."
        )
    if is_xarray(inputs, "DataArray", "Dataset"):
        matches = [dim for dim in shared_dims if dim in inputs.dims]
    elif isinstance(inputs, pd.DataFrame) and inputs.index.name in shared_dims:
        matches = [inputs.index.name]
    else:
        run_count = len(inputs) if hasattr(inputs, "shape") or isinstance(inputs, list) else None
        matches = [dim for dim in shared_dims if batch.sizes[dim] == run_count]
    return (matches or shared_dims)[0]


def get_row_order(index: pd.Index | None, inputs: Any, run_count: int) -> np.ndarray:
    """Get the row of a batch of results that belongs to each row of `inputs`.

    Args:
        index: The run labels of the results, or None.
        inputs: The runs' inputs. If they have the same labels in another order, labels count.
        run_count: The number of results.
    """
    input_index = inputs.index if isinstance(inputs, pd.DataFrame) else None
    if index is not None and is_xarray(inputs, "DataArray", "Dataset"):
        input_index = inputs.indexes.get(index.name)
    if index is None or input_index is None or not index.is_unique or index.equals(input_index):
        return np.arange(run_count)
    order = index.get_indexer(input_index)
    if sorted(order) != list(range(run_count)):
        return np.arange(run_count)
    if any(labels.equals(pd.RangeIndex(run_count)) for labels in (index, input_index)):
        raise ValueError(
            "Expected X and Y to list their runs in the same order, got a default index on one "
            "and a permutation of it on the other. To match the rows by label, pass "
            "Y.loc[X.index]. To match them by position, call reset_index(drop=True) on both."
        )
    return order


def drop_row_labels(value: Any, reference: Any) -> Any:
    """Replace the numeric index of a pandas object by positions, in the row order of `reference`.

    Args:
        value: Any object. The entries of a dict are converted one by one.
        reference: The object whose rows correspond to those of `value`, or a dict of them by name.
            None leaves `value` unchanged.
    """
    if isinstance(value, dict):
        references = reference if isinstance(reference, dict) else dict.fromkeys(value, reference)
        return {name: drop_row_labels(entry, references.get(name)) for name, entry in value.items()}
    if reference is None or not isinstance(value, pd.Series | pd.DataFrame):
        return value
    if _to_coordinates(value.index) is None:
        return value
    has_labels = isinstance(reference, pd.Series | pd.DataFrame) and value.index.is_unique
    if has_labels and set(reference.index) == set(value.index):
        value = value.loc[reference.index]
    return value.reset_index(drop=True)


def _find_coordinate_names(array: Any) -> list[Hashable]:
    """List the coordinates that locate the points: index coordinates, then auxiliary ones."""
    auxiliary_names = [
        name
        for name in sorted(array.coords, key=str)
        if name not in array.dims
        and array[name].ndim
        and array[name].dtype.kind == "f"
        and all(array[dim].dtype.kind in "iu" for dim in array[name].dims)
    ]
    covered_dims = {dim for name in auxiliary_names for dim in array[name].dims}
    index_names = [dim for dim in array.dims if dim in array.indexes and dim not in covered_dims]
    return index_names + auxiliary_names


def _to_coordinates(labels: Any) -> np.ndarray | None:
    """Convert numbers to float64 and times to seconds; return None for other labels."""
    if isinstance(labels, pd.DatetimeIndex) and labels.tz is not None:
        labels = labels.tz_convert(None)
    values = np.asarray(labels)
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    return values.astype(np.float64) if values.dtype.kind in "iuf" else None


def _parse_decimal_labels(index: pd.Index) -> pd.Index:
    """Convert labels that are decimal numbers as text, such as the header of a CSV file."""
    if index.inferred_type != "string" or not index.str.contains(".", regex=False).any():
        return index
    try:
        return index.astype(float)
    except (TypeError, ValueError):
        return index


def _is_consecutive(index: pd.Index) -> bool:
    return index.is_unique and (not len(index) or index.max() - index.min() == len(index) - 1)


def _get_labels(index: pd.Index) -> tuple[str, ...]:
    """Convert labels to text. Repeated labels do not identify a value, so they are dropped."""
    return tuple(map(str, index)) if index.is_unique else ()


def _get_values(array: Any) -> Tensor:
    values = array.to_numpy()
    if values.dtype.kind == "O":
        values = np.where(pd.isna(values), np.nan, values).tolist()
    return as_tensor(values, "the result", allow_complex=True).clone()
