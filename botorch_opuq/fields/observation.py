"""One output of one run: the user's `Field`, and its normalised form, `Observation`."""

from __future__ import annotations

from dataclasses import InitVar, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from botorch_opuq.utils.validation import as_tensor

_MAX_SPATIAL_DIM = 3


@dataclass(frozen=True, eq=False)
class Field:
    """Values together with the coordinates of their points, which may differ between runs.

    Attributes:
        values: `k` or `channels x k` real or complex values; NaN or a mask means unobserved.
            `k x channels` values are transposed. On a grid, the grid axes replace `k`.
        coordinates: `k` or `k x dim` coordinates, in any order. For a grid, pass a tuple of its
            axes or `*grid x dim` coordinates.
        channel_axis: 0 or -1. It is required only if both readings of `values` are possible.
    """

    values: Any
    coordinates: Any
    channel_axis: InitVar[int | None] = None

    def __post_init__(self, channel_axis: int | None) -> None:
        values = as_tensor(self.values, "the values of a Field", allow_complex=True).detach()
        values = torch.atleast_1d(values)
        coordinates = _as_coordinates(self.coordinates, tuple(values.shape))
        values = _move_channels_first(values, _get_point_shape(coordinates), channel_axis)
        for name, tensor in (("values", values), ("coordinates", coordinates)):
            # Copied, because solvers reuse their buffers.
            copy = tensor.resolve_conj().clone(memory_format=torch.contiguous_format)
            is_tensor = isinstance(getattr(self, name), Tensor)
            object.__setattr__(self, name, copy if is_tensor else copy.cpu().numpy())


@dataclass(frozen=True, eq=False)
class Observation:
    """The values of one output of one run.

    Attributes:
        values: Real or complex values, NaN where unobserved: `[channels] x k` with coordinates,
            and of any shape without.
        coordinates: `k x dim` finite float64 coordinates, or None.
        labels: The names of the entries along axis 0 of `values`, if they have names.
        dims: The names of the columns of `coordinates` or, without those, of the axes of `values`.
        grid_shape: The shape into which the `k` points fold, if they form a grid of 2 or more axes.
    """

    values: Tensor
    coordinates: Tensor | None = None
    labels: tuple[str, ...] = ()
    dims: tuple[str, ...] = ()
    grid_shape: tuple[int, ...] = ()

    @classmethod
    def from_field(cls, field: Field) -> Observation:
        """Flatten the points of `field`, and drop those whose coordinates are NaN padding."""
        values = as_tensor(field.values, "values", allow_complex=True)
        coordinates = as_tensor(field.coordinates, "coordinates").to(values.device)
        point_shape = _get_point_shape(coordinates)
        points = coordinates[:, None] if coordinates.ndim == 1 else coordinates.flatten(0, -2)
        values = values.flatten(-len(point_shape))
        if values.ndim > 2:
            values = values.flatten(0, -2)
        is_finite = points.isfinite().all(1)
        if not bool(is_finite.all()):
            return cls(values[..., is_finite], points[is_finite])
        return cls(values, points, grid_shape=point_shape if len(point_shape) > 1 else ())

    @property
    def channel_values(self) -> Tensor:
        """The real `channels x k` values: all real parts, followed by any imaginary parts."""
        values = torch.atleast_2d(self.values)
        return torch.cat([values.real, values.imag]) if values.is_complex() else values

    @property
    def is_placeholder(self) -> bool:
        """Whether this is a single NaN, which stands for an unobserved output of any form."""
        return not self.values.ndim and bool(self.values.isnan())

    def to_value(self) -> Tensor | Field:
        """Convert to the type that a simulator returns."""
        if self.coordinates is None:
            return self.values
        if self.grid_shape:
            values = self.values.unflatten(-1, self.grid_shape)
            return Field(values, self.coordinates.unflatten(0, self.grid_shape), 0)
        return Field(self.values, self.coordinates.squeeze(1), 0)

    def to(
        self, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> Observation:
        """Move the tensors to `device`, and cast the values to the precision of a real `dtype`."""
        if dtype is not None and self.values.is_complex():
            dtype = dtype.to_complex()
        coordinates = None if self.coordinates is None else self.coordinates.to(device=device)
        values = self.values.to(device=device, dtype=dtype)
        return replace(self, values=values, coordinates=coordinates)

    def transpose_to(self, dims: tuple[str, ...]) -> Observation:
        """Reorder the named dimensions as in `dims`, which is a permutation of `self.dims`."""
        order = [self.dims.index(name) for name in dims]
        if self.coordinates is None:
            return replace(self, values=self.values.permute(order), dims=dims)
        transposed = replace(self, coordinates=self.coordinates[:, order], dims=dims)
        if len(self.grid_shape) != len(dims):
            return transposed
        indices = torch.arange(len(self.coordinates), device=self.values.device)
        indices = indices.view(self.grid_shape).permute(order)
        return replace(
            transposed,
            values=self.values[..., indices.flatten()],
            coordinates=self.coordinates[indices.flatten()][:, order],
            grid_shape=tuple(indices.shape),
        )

    def reindex(self, labels: tuple[str, ...]) -> Observation:
        """Order the labelled entries as in `labels`, with NaN for those that are absent."""
        rows = dict(zip(self.labels, self.values, strict=True))
        missing_row = torch.full_like(self.values[0], torch.nan)
        values = torch.stack([rows.get(label, missing_row) for label in labels])
        return replace(self, values=values, labels=labels)

    def select_channel(self, index: int) -> Observation:
        """Take entry `index` along axis 0 of the values."""
        dims = self.dims[1:] if self.coordinates is None else self.dims
        return replace(self, values=self.values[index], labels=(), dims=dims)


def _get_point_shape(coordinates: Tensor) -> tuple[int, ...]:
    return tuple(coordinates.shape[:-1] or coordinates.shape)


def _as_coordinates(coordinates: Any, value_shape: tuple[int, ...]) -> Tensor:
    """Convert to `k`, `k x dim` or `*grid x dim` float64 coordinates."""
    name = "the coordinates of a Field"
    if isinstance(coordinates, tuple) and 1 < len(coordinates) <= _MAX_SPATIAL_DIM:
        axes = [as_tensor(axis, name).detach().double() for axis in coordinates]
        sizes = tuple(axis.numel() for axis in axes)
        is_grid = sizes in (value_shape[: len(axes)], value_shape[-len(axes) :])
        if all(axis.ndim == 1 for axis in axes) and (is_grid or len(set(sizes)) > 1):
            return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        if axes[0].ndim > 1 or sizes[0] > _MAX_SPATIAL_DIM:
            return as_tensor(axes, name).movedim(0, -1)
    tensor = torch.atleast_1d(as_tensor(coordinates, name).detach().double())
    has_one_row_per_axis = tensor.ndim > 1 and len(tensor) <= _MAX_SPATIAL_DIM < tensor.shape[-1]
    return tensor.movedim(0, -1) if has_one_row_per_axis else tensor


def _move_channels_first(
    values: Tensor, point_shape: tuple[int, ...], channel_axis: int | None
) -> Tensor:
    shape = tuple(values.shape)
    if channel_axis not in (None, 0, -1, len(shape) - 1):
        raise ValueError(f"Expected channel_axis to be 0, -1 or None, got {channel_axis!r}.")
    if shape == point_shape:
        return values
    is_first = shape[-len(point_shape) :] == point_shape and channel_axis in (None, 0)
    is_last = shape[:-1] == point_shape and channel_axis != 0
    if is_first and is_last and values.numel() > 1:
        raise ValueError(
            f"Expected values with one reading for {point_shape} points, got shape {shape}, which "
            "has two. With channels first, values[i] is channel i: pass channel_axis=0. With "
            "channels last, values[..., i] is channel i: pass channel_axis=-1."
        )
    if not is_first and not is_last:
        raise ValueError(
            f"Expected one value per point and channel in a Field, got values of shape {shape} "
            f"for points of shape {point_shape}. Pass `k` or `channels x k` values with `k` or "
            "`k x dim` coordinates."
        )
    return values if is_first else values.movedim(-1, 0)
