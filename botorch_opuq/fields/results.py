"""The results of runs: parsing of what users hold, and conversion to and from stored arrays."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cached_property
from numbers import Number
from typing import Any, overload

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_opuq.fields.labelled_arrays import (
    convert_data_array,
    convert_series,
    find_run_dim,
    get_row_order,
    is_xarray,
)
from botorch_opuq.fields.observation import Field, Observation
from botorch_opuq.utils.validation import as_tensor

_PLAIN_KEY = "y"
_INDEX_KEY = "y/index"


class RunResult(Mapping[str, Observation]):
    """The outputs of one run, sorted by name. A single unnamed output has the name `""`.

    Args:
        observations: The observation of each output.
    """

    def __init__(self, observations: Mapping[str, Observation]) -> None:
        self._observations = {name: observations[name] for name in sorted(observations)}

    def __getitem__(self, name: str) -> Observation:
        return self._observations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._observations)

    def __len__(self) -> int:
        return len(self._observations)

    def __repr__(self) -> str:
        shapes = {name: tuple(observation.values.shape) for name, observation in self.items()}
        return f"RunResult({shapes})"

    @property
    def is_plain(self) -> bool:
        """Whether the result is one array without a name, coordinates or labels."""
        observation = self.get("")
        if observation is None or len(self) > 1:
            return False
        return observation.coordinates is None and not observation.labels and not observation.dims

    @cached_property
    def has_values(self) -> bool:
        """Whether any value is finite."""
        return any(bool(observation.values.isfinite().any()) for observation in self.values())

    def to(
        self, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> RunResult:
        """Move all tensors to `device`, and cast the values to the precision of a real `dtype`."""
        return RunResult({name: output.to(device, dtype) for name, output in self.items()})

    def to_value(self) -> Tensor | Field | dict[str, Tensor | Field]:
        """Convert to the type that a simulator returns."""
        values = {name: observation.to_value() for name, observation in self.items()}
        return values[""] if list(values) == [""] else values

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Convert to real arrays for npz or safetensors, with keys `y` and `y/...`."""
        tensors = {}
        entries = []
        for position, (name, observation) in enumerate(self.items()):
            values = observation.values
            key = f"y/{position}" if name else _PLAIN_KEY
            tensors[key] = torch.view_as_real(values) if values.is_complex() else values
            if observation.coordinates is not None:
                tensors[f"{key}/coordinates"] = observation.coordinates
            entries.append(
                {
                    "name": name,
                    "key": key,
                    "is_complex": values.is_complex(),
                    "labels": observation.labels,
                    "dims": observation.dims,
                    "grid_shape": observation.grid_shape,
                }
            )
        arrays = {key: tensor.cpu().contiguous().numpy() for key, tensor in tensors.items()}
        if not self.is_plain or self[""].values.is_complex():
            arrays[_INDEX_KEY] = np.frombuffer(bytearray(json.dumps(entries).encode()), np.uint8)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> RunResult:
        """Invert `to_arrays`. `arrays` holds arrays or CPU tensors, and may have other keys."""
        if _INDEX_KEY not in arrays:
            return cls({"": Observation(as_tensor(arrays[_PLAIN_KEY], _PLAIN_KEY))})
        observations = {}
        for entry in json.loads(np.asarray(arrays[_INDEX_KEY]).tobytes()):
            values = as_tensor(arrays[entry["key"]], entry["key"])
            key = f"{entry['key']}/coordinates"
            observations[entry["name"]] = Observation(
                torch.complex(*values.unbind(-1)) if entry["is_complex"] else values,
                as_tensor(arrays[key], key) if key in arrays else None,
                tuple(entry["labels"]),
                tuple(entry["dims"]),
                tuple(entry["grid_shape"]),
            )
        return cls(observations)


class _LazyResults(Sequence[RunResult]):
    """Results that are parsed when they are accessed."""

    def __init__(self, run_count: int, read_run: Callable[[int], object]) -> None:
        self._indices = range(run_count)
        self._read_run = read_run

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> RunResult: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[RunResult]: ...

    def __getitem__(self, index: int | slice) -> RunResult | Sequence[RunResult]:
        if isinstance(index, slice):
            return [self[position] for position in self._indices[index]]
        return parse_result(self._read_run(self._indices[index]))


class ArrayResults(_LazyResults):
    """The rows of one array, as results.

    Attributes:
        array: The `n x ...` array, tensor, memmap or h5py dataset, which has not been read.
    """

    def __init__(self, array: Any) -> None:
        super().__init__(len(array), self._read_row)
        self.array = array

    def _read_row(self, index: int) -> object:
        return self.array[index : index + 1][0]


def parse_result(value: object) -> RunResult:
    """Parse what a simulator returned for one run. The values are copied.

    Args:
        value: A number, an array, a `Field`, a pandas or xarray object, or a dict or tuple of
            those. The parts of a tuple are channels if their shapes agree, and otherwise outputs
            named `"0"`, `"1"`, .... Entries without numbers, such as text, are not outputs. The
            keys of nested dicts are joined with dots.

    Raises:
        ValueError: If `value` holds no numbers.
    """
    if isinstance(value, RunResult):
        return value
    if _is_non_numeric(value):
        raise ValueError(_describe_non_numeric(value))
    parts = _split_outputs(value)
    if parts is None:
        return RunResult({"": _parse_observation(value)})
    observations = {}
    for key, part in parts.items():
        if _is_metadata(part):
            continue
        for suffix, observation in parse_result(part).items():
            name = ".".join(filter(None, (str(key), suffix)))
            if name in observations:
                raise ValueError(f"Expected distinct output names, got {name!r} twice.")
            observations[name] = observation
    if not observations:
        raise ValueError(_describe_non_numeric(value))
    return RunResult(observations)


def parse_results(values: Any, inputs: Any = None) -> Sequence[RunResult]:
    """Parse the results of several runs. Arrays are not read until a result is accessed.

    Args:
        values: An array or DataFrame with one row per run, a list of results, a dict of such
            batches, an xarray object, or a `Field` whose values have one row per run. None in a
            list is a result without values, like NaN.
        inputs: The runs' inputs as the user passed them, or None. Their labels or their length
            identify the run dimension of an xarray object and the order of labelled rows.

    Returns:
        One result per run; an `ArrayResults` if all are plain arrays of one shape.
    """
    if isinstance(values, _LazyResults):
        return values
    if is_xarray(values, "DataArray", "Dataset"):
        dim = find_run_dim(values, inputs)
        order = get_row_order(values.indexes.get(dim), inputs, values.sizes[dim])
        return [parse_result(values.isel({dim: row}, drop=True)) for row in order]
    if isinstance(values, pd.DataFrame | pd.Series):
        return _parse_table(values.iloc[get_row_order(values.index, inputs, len(values))])
    if isinstance(values, Mapping) and not isinstance(values, RunResult):
        return _parse_named_batches(values, inputs)
    if isinstance(values, np.ndarray) and values.dtype.names:
        return _parse_named_batches({name: values[name] for name in values.dtype.names}, inputs)
    if isinstance(values, Field) and values.values.ndim >= max(values.coordinates.ndim, 2):
        return [parse_result(Field(row, values.coordinates, 0)) for row in values.values]
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        rows = [math.nan if value is None else value for value in values]
        return _stack_plain_results(list(map(parse_result, rows)))
    if not getattr(values, "shape", None):
        if hasattr(values, "__array__") and np.ndim(values):
            return ArrayResults(np.asarray(values))
        raise ValueError(
            f"Expected one result per run, got a single {type(values).__name__}. For one run, "
            "wrap the result in a list."
        )
    return ArrayResults(values)


def _is_non_numeric(value: object) -> bool:
    if isinstance(value, pd.Series):
        return pd.api.types.is_string_dtype(value) and len(value) > 0
    is_text_array = getattr(getattr(value, "dtype", None), "kind", None) in ("U", "S")
    return value is None or isinstance(value, str | bytes) or is_text_array


def _is_metadata(part: Any) -> bool:
    """Return whether a part of a result holds no numbers, like a path, a date or a list of text."""
    if isinstance(part, Mapping):
        return all(map(_is_metadata, part.values()))
    if isinstance(part, list | tuple):
        return all(map(_is_metadata, part))
    is_convertible = any(hasattr(part, name) for name in ("__array__", "__float__", "__len__"))
    is_known = isinstance(part, Number) or is_dataclass(part) or part is pd.NA
    return _is_non_numeric(part) or not (is_convertible or is_known)


def _describe_non_numeric(value: object) -> str:
    return (
        f"Expected a numeric result, got {repr(value)[:80]}. Return an array, a Field, or a dict "
        "of arrays, Fields and numbers."
    )


def _split_outputs(value: Any) -> Mapping[Any, Any] | None:
    """Get the named parts of a result, or None if it is a single output."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Field | Observation):
        return None
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if isinstance(value, pd.DataFrame):
        has_names = not value.columns.equals(pd.RangeIndex(value.shape[1]))
        return dict(value.items()) if has_names else None
    if isinstance(value, pd.Series) and value.dtype == object:
        return None if all(map(_is_number, value)) else dict(value.items())
    if not isinstance(value, tuple | list):
        return None
    if hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    shapes = {_get_plain_shape(part) for part in value}
    return dict(enumerate(value)) if len(shapes) > 1 or None in shapes else None


def _is_number(value: object) -> bool:
    return value is None or value is pd.NA or isinstance(value, Number | np.bool_)


def _get_plain_shape(value: Any) -> tuple[int, ...] | None:
    """Get the shape of a number or an unlabelled rectangular array, and otherwise None."""
    if _is_number(value):
        return ()
    if isinstance(value, Tensor | np.ndarray):
        return tuple(value.shape)
    if not isinstance(value, tuple | list):
        return None
    shapes = {_get_plain_shape(item) for item in value} or {()}
    shape = shapes.pop()
    return None if shapes or shape is None else (len(value), *shape)


def _parse_observation(value: Any) -> Observation:
    if isinstance(value, Observation):
        return value
    if isinstance(value, Field):
        return Observation.from_field(value)
    if isinstance(value, pd.Series):
        return convert_series(value)
    if is_xarray(value, "DataArray"):
        return convert_data_array(value)
    values = as_tensor(value, "the result", allow_complex=True)
    return Observation(values.detach().resolve_conj().clone())


def _stack_plain_results(results: list[RunResult]) -> Sequence[RunResult]:
    if all(result.is_plain for result in results):
        rows = [result[""].values for result in results]
        if len({(row.shape, row.device) for row in rows}) == 1:
            return ArrayResults(torch.stack(rows))
    return results


def _parse_table(table: pd.DataFrame | pd.Series) -> Sequence[RunResult]:
    if isinstance(table, pd.Series):
        return parse_results(table.tolist())
    if table.columns.equals(pd.RangeIndex(table.shape[1])):
        return parse_results(table.to_numpy())
    return [parse_result(row) for _, row in table.iterrows()]


def _parse_named_batches(batches: Mapping[Any, Any], inputs: Any) -> Sequence[RunResult]:
    results = {name: parse_results(batch, inputs) for name, batch in batches.items()}
    run_counts = {name: len(batch) for name, batch in results.items()}
    if len(set(run_counts.values())) != 1:
        raise ValueError(
            f"Expected the same number of runs for every output, got {run_counts}. Pass one row "
            "per run in each entry or, for one run, wrap the dict in a list."
        )
    return [
        parse_result(dict(zip(results, row, strict=True)))
        for row in zip(*results.values(), strict=True)
    ]
