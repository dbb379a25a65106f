"""Selection of outputs and channels from the flat vector, by name or index."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.moving_mesh import compute_moving_weights
from botorch_opuq.fields.output_layout import OutputBlock, OutputLayout

Channel: TypeAlias = int | str | tuple[str, int | str] | None
"""A channel index, the name of an output or a label, an (output, channel) pair, or None."""


@dataclass(frozen=True, eq=False)
class ChannelSelection:
    """One channel, or all channels, of one output.

    Attributes:
        block: The output.
        block_start: The index of its first value in the flat vector.
        start: The index of the first selected value in the block.
        size: The number of selected values, without their imaginary parts.
        shape: Their shape for the user.
        domain: Their domain, or None.
    """

    block: OutputBlock
    block_start: int
    start: int
    size: int
    shape: tuple[int, ...]
    domain: Domain | None

    @property
    def channel_count(self) -> int:
        """The number of selected channels; 1 without a domain."""
        return 1 if self.domain is None else self.size // len(self.domain.nodes)

    @property
    def flat_slice(self) -> slice:
        """The range of the selected real parts in the flat vector."""
        return slice(self.block_start + self.start, self.block_start + self.start + self.size)

    def read_values(self, values: Tensor) -> Tensor:
        """Read `... x size` real parts, followed by any imaginary parts, from `... x m` values."""
        real_parts = values[..., self.flat_slice]
        if not self.block.is_complex:
            return real_parts
        imaginary_parts = values[..., self.block.layout.size :][..., self.flat_slice]
        return torch.cat([real_parts, imaginary_parts], -1)

    def read_node_coordinates(self, values: Tensor) -> Tensor:
        """Read the `... x nodes x dim` coordinates of the nodes for `... x m` values."""
        if not self.block.is_moving:
            return self.require_domain("coordinates").nodes.to(values)
        block_values = values[..., self.block_start : self.block_start + self.block.size]
        return self.block.get_node_coordinates(block_values)

    def compute_weights(self, values: Tensor | None = None) -> Tensor:
        """Compute the `... x size` quadrature weights of one channel; ones without a domain.

        Args:
            values: `... x m` values; required if the geometry moves.
        """
        if self.domain is None:
            return torch.ones(self.size, dtype=torch.float64, device="cpu")
        if self.block.is_moving and values is not None:
            return compute_moving_weights(self.domain, self.read_node_coordinates(values))
        weights = self.domain.weights
        return weights.flatten() if self.domain.mask is None else weights[self.domain.mask]

    def require_domain(self, purpose: str) -> Domain:
        """Get the domain, or raise a `ValueError` that says that `purpose` needs one."""
        if self.domain is None:
            raise ValueError(
                f"Expected a domain for {purpose} of {self.describe()} of shape {self.shape}, got "
                "None. Pass domain=Domain.grid(...) or domain=Domain.points(...); for a scalar, "
                "use Output(name)."
            )
        return self.domain

    def require_real(self, purpose: str) -> ChannelSelection:
        """Return the selection, or raise a `ValueError` if it is complex."""
        if self.block.is_complex:
            raise ValueError(
                f"Expected real values for {purpose}, got complex values in {self.describe()}. "
                "Use a function of the outputs, such as lambda u: u.abs().max()."
            )
        return self

    def require_one_real_channel(self, purpose: str) -> ChannelSelection:
        """Return the selection, or raise a `ValueError` if it is complex or several channels."""
        if self.channel_count > 1:
            example = f"channel=({self.block.name!r}, 0)" if self.block.name else "channel=0"
            raise ValueError(
                f"Expected one channel for {purpose}, got {self.describe()} with "
                f"{self.channel_count} channels. Select one, as in {example}."
            )
        return self.require_real(purpose)

    def describe(self) -> str:
        """Name the output for an error message."""
        return f"output {self.block.name!r}" if self.block.name else "a field"


def select_channels(layout: OutputLayout, channel: Channel) -> ChannelSelection:
    """Resolve the `channel` argument of a quantity.

    Without an output's name, `channel` refers to the only output that is not a scalar.

    Args:
        layout: The layout of all outputs.
        channel: The argument.
    """
    if isinstance(channel, tuple | list):
        name, entry = channel
    elif channel is not None and str(channel) in layout.names:
        name, entry = str(channel), None
    else:
        name, entry = None, channel
    block = _find_block(layout, name, entry)
    block_start = layout.get_slice(block.name).start
    shape = block.layout.shape
    selection = ChannelSelection(
        block, block_start, 0, block.layout.size, shape, block.layout.domain
    )
    if entry is None:
        return selection
    is_single_channel = selection.domain is not None and not block.layout.channel_shape
    if isinstance(entry, str):
        if entry not in block.labels:
            raise ValueError(_describe_unknown_name(layout, entry))
        index = block.labels.index(entry)
    else:
        _check_channel_index(selection, entry, 1 if is_single_channel or not shape else shape[0])
        if is_single_channel or not shape:
            return selection
        index = entry % shape[0]
    size = selection.size // shape[0]
    domain = None if is_single_channel else selection.domain
    return replace(selection, start=index * size, size=size, shape=shape[1:], domain=domain)


def get_output_name(channel: Channel) -> str:
    """Get the output that `channel` names, or `""`."""
    name = channel[0] if isinstance(channel, tuple | list) else channel
    return name if isinstance(name, str) else ""


def _find_block(layout: OutputLayout, name: str | None, entry: int | str | None) -> OutputBlock:
    if name is not None:
        if name not in layout.names:
            raise ValueError(_describe_unknown_name(layout, name))
        return layout[name]
    if isinstance(entry, str):
        candidates = [block for block in layout.blocks if entry in block.labels]
        if not candidates:
            raise ValueError(_describe_unknown_name(layout, entry))
    else:
        candidates = [block for block in layout.blocks if block.layout.shape] or [*layout.blocks]
    if len(candidates) > 1:
        raise ValueError(
            f"Expected channel to name one of the outputs {list(layout.names)}, got {entry!r}. "
            f"Pass, for example, channel={candidates[0].name!r}."
        )
    return candidates[0]


def _describe_unknown_name(layout: OutputLayout, name: str) -> str:
    names = [other for block in layout.blocks for other in (block.name, *block.labels) if other]
    if not names:
        return (
            f"Expected a result with an output named {name!r}, got one without names. Return a "
            "dict from the simulator, or select a channel by its index."
        )
    return f"Expected the name of one of the outputs {names}, got {name!r}."


def _check_channel_index(selection: ChannelSelection, index: int, channel_count: int) -> None:
    shape = selection.shape
    if selection.domain is None and not selection.block.labels and shape[:1] > shape[-1:]:
        raise ValueError(
            f"Expected an unambiguous channel axis for channel={index}, got shape {shape} without "
            f"a domain. Read with channels first, it has {shape[0]} channels of shape {shape[1:]}: "
            f"pass domain= to confirm that. Read with channels last, it has {shape[-1]} channels "
            f"of shape {shape[:-1]}: return np.moveaxis(values, -1, 0), or a dict by name."
        )
    if not -channel_count <= index < channel_count:
        raise ValueError(
            f"Expected channel to be a valid index for {channel_count} channels, got {index}."
        )
