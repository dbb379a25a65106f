"""Conversion between user-shaped fields and flat vectors of unmasked values."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.utils.autograd import cached_constant
from botorch_opuq.utils.devices import get_device_copy
from botorch_opuq.utils.validation import ArrayLike, as_tensor, check_finite

# Empirical: without a domain, a longer leading axis is more likely spatial than a channel axis.
_MAX_INFERRED_CHANNELS = 8


@dataclass(frozen=True, eq=False)
class Layout:
    """The shape of one run's input or output, whose `m` unmasked values are in C order.

    Attributes:
        shape: `[channels] x *grid`, as supplied by the user.
        domain: The domain of the grid axes, if it is known.
        block_sizes: The sizes of unequal channels, which requires `shape == (m,)` and no domain.
    """

    shape: tuple[int, ...]
    domain: Domain | None = None
    block_sizes: tuple[int, ...] | None = None

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], domain: Domain | None, name: str) -> Layout:
        """Construct a layout, validating `shape` against `domain`.

        Args:
            shape: The shape of one row.
            domain: The domain of the row, or None.
            name: The name of the array, for error messages.

        Returns:
            The layout.
        """
        if domain is None:
            return cls(tuple(shape))
        if not isinstance(domain, Domain):
            raise TypeError(
                f"Expected the domain of {name} to be a Domain, got a {type(domain).__name__}. "
                "Wrap the axes in Domain.grid(...) or the points in Domain.points(...)."
            )
        if domain.shape in (shape, shape[1:]) or shape == (*domain.shape, 1):
            return cls(tuple(shape), domain)
        remedy = "Pass the domain that the simulator uses, with its axes in the same order."
        if shape[:-1] == domain.shape:
            remedy = "Move the channel axis before the grid axes with np.moveaxis(values, -1, 1)."
        raise ValueError(
            f"Expected each row of {name} to have the domain's shape {domain.shape}, with an "
            f"optional leading channel axis, got shape {tuple(shape)}. {remedy}"
        )

    @classmethod
    def from_field_shape(cls, shape: tuple[int, ...], domain: Domain | None, name: str) -> Layout:
        """Construct the layout of an output field.

        Args:
            shape: The shape of one field.
            domain: The domain of the field. For a vector, it defaults to a uniform grid on [0, 1].
            name: The name of the array, for error messages.

        Returns:
            The layout.
        """
        if domain is None and shape and shape[1:] in ((), (1,)):
            domain = Domain.grid(torch.linspace(0, 1, shape[0], dtype=torch.float64, device="cpu"))
        return cls.from_shape(shape, domain, name)

    @property
    def channel_count(self) -> int:
        """The number of blocks of the flat vector that are scaled separately.

        Without a domain, a short leading axis is treated as the channel axis. This inference
        affects only the scaling.
        """
        if self.block_sizes is not None:
            return len(self.block_sizes)
        if self.domain is not None:
            return math.prod(self.shape) // math.prod(self.domain.shape)
        has_channel_axis = len(self.shape) > 1 and self.shape[0] <= _MAX_INFERRED_CHANNELS
        return self.shape[0] if has_channel_axis else 1

    @property
    def channel_sizes(self) -> tuple[int, ...]:
        """The number of values in each of the `channel_count` blocks of the flat vector."""
        return self.block_sizes or (self.size // self.channel_count,) * self.channel_count

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """`(channel_count,)` if an axis precedes those of the domain, and otherwise `()`."""
        has_channel_axis = self.domain is not None and self.shape[1:] == self.domain.shape
        return self.shape[:1] if has_channel_axis else ()

    @cached_constant
    def unmasked_indices(self) -> Tensor | None:
        """The `m` indices of the unmasked values in a flattened row; None without a mask."""
        if self.domain is None or self.domain.mask is None:
            return None
        return self.domain.mask.flatten().repeat(self.channel_count).nonzero()[:, 0]

    @property
    def size(self) -> int:
        """`m`, the number of unmasked values."""
        if self.unmasked_indices is None:
            return math.prod(self.shape)
        return len(self.unmasked_indices)

    def drop_masked_values(self, values: Tensor) -> Tensor:
        """Remove the masked values from flattened rows.

        Args:
            values: `... x prod(shape)` values.

        Returns:
            `... x m` values.
        """
        if self.unmasked_indices is None:
            return values
        return values.index_select(-1, get_device_copy(self.unmasked_indices, values.device))

    def flatten(self, fields: Tensor) -> Tensor:
        """Flatten fields and remove their masked values.

        Args:
            fields: `... x *shape` fields.

        Returns:
            `... x m` values.
        """
        rows = fields.flatten(-len(self.shape)) if self.shape else fields[..., None]
        return self.drop_masked_values(rows)

    def unflatten(self, values: Tensor) -> Tensor:
        """Invert `flatten`.

        Args:
            values: `... x m` values.

        Returns:
            `... x *shape` fields, with zeros outside the mask.
        """
        if self.unmasked_indices is not None:
            indices = get_device_copy(self.unmasked_indices, values.device)
            zeros = values.new_zeros(*values.shape[:-1], math.prod(self.shape))
            values = zeros.index_copy_(-1, indices, values)
        return values.unflatten(-1, self.shape) if self.shape else values[..., 0]

    def broadcast_rows(self, fields: Tensor) -> Tensor:
        """Expand rows that are scalars, or that broadcast to `shape`.

        Args:
            fields: `n x ...` values.

        Returns:
            An `n x *shape` view, or `fields` unchanged if its rows do not broadcast.
        """
        if math.prod(fields.shape[1:]) == 1:
            fields = fields.reshape(-1, *[1] * len(self.shape))
        sizes = zip(fields.shape[1:], self.shape, strict=False)
        sizes_broadcast = all(size in (1, expected) for size, expected in sizes)
        if fields.ndim == len(self.shape) + 1 and sizes_broadcast:
            return fields.expand(-1, *self.shape)
        return fields

    def validate_and_flatten_rows(self, values: ArrayLike, name: str) -> Tensor:
        """Check the shape of a user's rows and that their unmasked values are finite.

        Args:
            values: `... x *shape` rows. They may already be flattened, and a trailing axis of
                size 1 may be added or omitted.
            name: The argument name for error messages.

        Returns:
            `... x prod(shape)` rows, including the masked values.
        """
        tensor = as_tensor(values, name)
        flat_size = math.prod(self.shape)
        squeezed_shape = self.shape[:-1] if self.shape[-1] == 1 else self.shape
        for row_shape in (self.shape, (flat_size,), (*self.shape, 1), squeezed_shape):
            batch_ndim = tensor.ndim - len(row_shape)
            if batch_ndim >= 0 and tuple(tensor.shape[batch_ndim:]) == row_shape:
                rows = tensor.reshape(*tensor.shape[:batch_ndim], flat_size)
                check_finite(self.drop_masked_values(rows.detach().reshape(-1, flat_size)), name)
                return rows
        raise ValueError(
            f"Expected each row of {name} to have shape {self.shape}, got an array of shape "
            f"{tuple(tensor.shape)}. Pass one run per row, shaped like the training data."
        )
