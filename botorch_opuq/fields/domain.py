"""The domain of a field: a grid or a point cloud, with quadrature weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.fields.quadrature import (
    compute_high_order_weights,
    compute_periodic_weights,
    compute_trapezoid_weights,
    is_uniform,
)
from botorch_opuq.utils.autograd import cached_constant, disable_inference_mode
from botorch_opuq.utils.devices import get_device_copy
from botorch_opuq.utils.validation import ArrayLike, as_tensor


@dataclass(frozen=True, eq=False, repr=False)
class Domain:
    """The trailing axes of a field. Construct one with `Domain.grid` or `Domain.points`.

    Coordinates and weights are float64 on the CPU; models copy them to their own device.

    Attributes:
        axes: The coordinates along each grid axis; empty for scattered points.
        periodic: Whether each grid axis is periodic.
        scattered: The `p x dim` scattered points, or None for a grid.
        mask: `*shape` flags that are True inside the geometry, or None.
        weights: `*shape` quadrature weights, zero outside the mask.
    """

    axes: tuple[Tensor, ...]
    periodic: tuple[bool, ...]
    scattered: Tensor | None
    mask: Tensor | None
    weights: Tensor

    @classmethod
    @disable_inference_mode()
    def grid(
        cls,
        *axes: ArrayLike,
        mask: ArrayLike | None = None,
        periodic: bool | Sequence[bool] = False,
        quadrature: Literal["high-order", "trapezoid"] = "high-order",
    ) -> Domain:
        """Construct a tensor-product grid.

        Args:
            axes: One strictly monotonic 1-D array per axis, in the order of the field's axes.
            mask: True inside the geometry. It broadcasts to the grid from the trailing axes.
            periodic: One flag, or one per axis. A periodic axis is evenly spaced and omits its
                end point.
            quadrature: The rule along non-periodic axes. Axes along which the mask varies use
                the trapezoid rule, because the staircase boundary limits the order.

        Returns:
            The domain.
        """
        if not axes:
            raise ValueError("Expected at least one axis, got none. Pass one array per axis.")
        if quadrature not in ("high-order", "trapezoid"):
            raise ValueError(
                f"Expected quadrature to be 'high-order' or 'trapezoid', got {quadrature!r}."
            )
        grid_axes = tuple(_as_axis(axis, index) for index, axis in enumerate(axes))
        periodic_flags = _as_periodic_flags(periodic, len(grid_axes))
        grid_mask = None if mask is None else _as_mask(mask, tuple(map(len, grid_axes)))
        axis_weights = []
        for index, (axis, is_periodic) in enumerate(zip(grid_axes, periodic_flags, strict=True)):
            if is_periodic and (len(axis) < 2 or not is_uniform(axis)):
                raise ValueError(
                    f"Expected periodic axis {index} to have 2 or more evenly spaced points, got "
                    f"{'a single point' if len(axis) < 2 else 'uneven spacing'}. Set periodic to "
                    "False for this axis, and include both of its end points."
                )
            mask_varies = grid_mask is not None and bool(grid_mask.diff(dim=index).any())
            if is_periodic:
                axis_weights.append(compute_periodic_weights(axis))
            elif quadrature == "trapezoid" or mask_varies:
                axis_weights.append(compute_trapezoid_weights(axis))
            else:
                axis_weights.append(compute_high_order_weights(axis))
        weights = _compute_outer_product(axis_weights)
        if grid_mask is not None:
            weights = weights * grid_mask
        return cls(grid_axes, periodic_flags, None, grid_mask, weights)

    @classmethod
    @disable_inference_mode()
    def points(cls, coords: ArrayLike, weights: ArrayLike | None = None) -> Domain:
        """Construct a domain of scattered points, such as the nodes of a mesh.

        Args:
            coords: `p x dim` coordinates, or `p` coordinates in one dimension.
            weights: `p` quadrature weights (cell sizes). They default to `1 / p`, which makes
                an integral the arithmetic mean.

        Returns:
            The domain.
        """
        points = _as_finite_cpu_tensor(coords, "coords")
        if points.ndim == 1:
            points = points[:, None]
        # More than three coordinates and fewer points than coordinates indicate a transpose.
        if points.ndim != 2 or not points.numel() or points.shape[1] > max(len(points), 3):
            raise ValueError(
                f"Expected coords of shape points x dim, got shape {tuple(points.shape)}. "
                "If it has one row per axis, pass coords.T."
            )
        if weights is None:
            return cls((), (), points, None, torch.ones_like(points[:, 0]) / len(points))
        point_weights = _as_finite_cpu_tensor(weights, "weights")
        if point_weights.shape != (len(points),) or point_weights.sum() <= 0:
            raise ValueError(
                f"Expected {len(points)} weights with a positive sum, got shape "
                f"{tuple(point_weights.shape)} and sum {float(point_weights.sum()):g}. "
                "Pass one cell size per point."
            )
        return cls((), (), points, None, point_weights)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one channel of a field."""
        return tuple(self.weights.shape)

    @cached_constant
    def coords(self) -> Tensor:
        """`*shape x dim` coordinates of all points, including the masked ones."""
        if self.scattered is not None:
            return self.scattered
        return torch.stack(torch.meshgrid(*self.axes, indexing="ij"), -1)

    @property
    def dim(self) -> int:
        """The number of coordinates of a point."""
        return len(self.axes) if self.scattered is None else self.scattered.shape[1]

    @cached_constant
    def nodes(self) -> Tensor:
        """`node_count x dim` coordinates of the unmasked points, in C order."""
        return self.coords.flatten(0, -2) if self.mask is None else self.coords[self.mask]

    def is_equal_to(self, other: Domain | None) -> bool:
        """Return whether `other` has the same nodes, weights and periodicity."""
        if other is None or (self.shape, self.periodic) != (other.shape, other.periodic):
            return False
        return self is other or (
            torch.equal(self.nodes, other.nodes) and torch.equal(self.weights, other.weights)
        )

    def to_unit(self, points: Tensor) -> Tensor:
        """Map the bounding box of the domain affinely to [-1, 1] along each axis.

        Args:
            points: `... x dim` coordinates.

        Returns:
            `... x dim` normalised coordinates.
        """
        lower, upper = (get_device_copy(corner, points.device) for corner in self._bounding_box)
        return (2 * points - lower - upper) / (upper - lower).clamp_min(1e-300)

    @cached_constant
    def _bounding_box(self) -> tuple[Tensor, Tensor]:
        return self.coords.flatten(0, -2).aminmax(dim=0)

    def __repr__(self) -> str:
        constructor = "grid" if self.scattered is None else "points"
        suffix = "" if self.mask is None else ", masked"
        return f"Domain.{constructor}(shape={self.shape}{suffix})"


def _as_finite_cpu_tensor(values: ArrayLike, name: str) -> Tensor:
    tensor = as_tensor(values, name).detach().to("cpu", torch.float64, copy=True)
    if not bool(tensor.isfinite().all()):
        raise ValueError(
            f"Expected {name} to be finite, got NaN or infinity. Remove those entries."
        )
    return tensor


def _as_axis(values: ArrayLike, index: int) -> Tensor:
    axis = _as_finite_cpu_tensor(values, f"axis {index}")
    if axis.ndim != 1 or not len(axis):
        raise ValueError(
            f"Expected axis {index} to be a 1-D array of coordinates, got shape "
            f"{tuple(axis.shape)}. Pass one array per axis, not a meshgrid; for a mesh, use "
            "Domain.points."
        )
    if not bool((axis.diff() > 0).all() or (axis.diff() < 0).all()):
        raise ValueError(
            f"Expected axis {index} to be strictly monotonic, got repeated or unsorted "
            "coordinates. Sort the axis together with the field, or use Domain.points."
        )
    return axis


def _as_periodic_flags(periodic: bool | Sequence[bool], axis_count: int) -> tuple[bool, ...]:
    flags = np.asarray(periodic, dtype=bool)
    if flags.ndim == 0:
        return (bool(flags),) * axis_count
    if len(flags) != axis_count:
        raise ValueError(
            f"Expected periodic to be one flag or {axis_count} flags, got {len(flags)}. "
            "Pass one flag per axis."
        )
    return tuple(map(bool, flags))


def _as_mask(values: ArrayLike, grid_shape: tuple[int, ...]) -> Tensor:
    mask = _as_finite_cpu_tensor(values, "mask") != 0
    trailing_sizes = zip(mask.shape[::-1], grid_shape[::-1], strict=False)
    sizes_broadcast = all(size in (1, expected) for size, expected in trailing_sizes)
    if mask.ndim > len(grid_shape) or not sizes_broadcast:
        raise ValueError(
            f"Expected a mask that broadcasts to the grid shape {grid_shape}, got shape "
            f"{tuple(mask.shape)}. Use the axis order of the grid (np.meshgrid needs "
            "indexing='ij')."
        )
    if not bool(mask.any()):
        raise ValueError(
            "Expected a mask with at least one True entry, got False everywhere. Set it to True "
            "inside the geometry."
        )
    return mask.expand(grid_shape)


def _compute_outer_product(vectors: Sequence[Tensor]) -> Tensor:
    return reduce(lambda product, vector: product[..., None] * vector, vectors)
