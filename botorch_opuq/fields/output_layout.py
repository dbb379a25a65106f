"""Conversion between named outputs and the flat vector that a model predicts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.output_schema import OutputSchema
from botorch_opuq.fields.output_spec import OutputSpec
from botorch_opuq.fields.results import RunResult

DomainSource = Literal["given", "default", "shared", "derived"]


@dataclass(frozen=True, eq=False)
class OutputBlock:
    """One output's range of the flat vector: real parts, imaginary parts, node coordinates.

    Attributes:
        name: The name of the output; `""` if it is the only one and has none.
        layout: The layout of the real parts, in the user's shape; `()` for a scalar.
        is_complex: Whether the imaginary parts follow.
        is_moving: Whether the geometry depends on the input, so that `dim` channels with the
            coordinates of the nodes follow.
        labels: The names of the entries along axis 0, if they have names.
        domain_source: Whether the domain is the user's (`"given"`), the uniform grid on [0, 1] or
            None (`"default"`), the grid of every run (`"shared"`), or a reference that was built
            from the runs' own points (`"derived"`).
        dims: The names of the dimensions, if they have names.
    """

    name: str
    layout: Layout
    is_complex: bool = False
    is_moving: bool = False
    labels: tuple[str, ...] = ()
    domain_source: DomainSource = "given"
    dims: tuple[str, ...] = ()

    @classmethod
    def from_spec(
        cls, spec: OutputSpec, domain: Domain | None = None, is_moving: bool = False
    ) -> OutputBlock:
        """Construct the block of an output.

        Args:
            spec: The form of the output.
            domain: The reference domain. It defaults to that of `spec`.
            is_moving: Whether the geometry depends on the input.
        """
        source: DomainSource = "given" if spec.is_domain_given else "shared"
        if spec.domain is None:
            source = "derived" if spec.shape is None else "default"
        domain = domain or spec.domain
        if spec.shape is not None:
            layout = Layout.from_field_shape(spec.shape, domain, spec.name or "Y")
        elif domain is not None:
            layout = Layout((*spec.channel_shape, *domain.shape), domain)
        else:
            raise ValueError(f"Expected a reference domain for output {spec.name!r}, got None.")
        return cls(spec.name, layout, spec.is_complex, is_moving, spec.labels, source, spec.dims)

    @property
    def value_size(self) -> int:
        """The number of real and imaginary parts."""
        return self.layout.size * (1 + self.is_complex)

    @property
    def channel_sizes(self) -> tuple[int, ...]:
        """The sizes of the parts of the block that are scaled separately."""
        sizes = self.layout.channel_sizes * (1 + self.is_complex)
        domain = self.layout.domain
        return sizes + sizes[:1] * domain.dim if self.is_moving and domain else sizes

    @property
    def size(self) -> int:
        """The length of the block."""
        return sum(self.channel_sizes)

    def flatten(self, values: Tensor, node_coordinates: Tensor | None = None) -> Tensor:
        """Flatten the output.

        Args:
            values: `... x *shape` values.
            node_coordinates: `... x nodes x dim` coordinates; required if `is_moving`.

        Returns:
            `... x size` real values.
        """
        flat_values = self.layout.flatten(values)
        parts = [flat_values.real]
        if self.is_complex:
            parts.append(flat_values.imag if values.is_complex() else 0 * flat_values)
        if self.is_moving:
            if node_coordinates is None:
                raise ValueError(f"Expected node_coordinates for output {self.name!r}, got None.")
            parts.append(node_coordinates.mT.flatten(-2).to(parts[0]))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def unflatten(self, values: Tensor) -> Tensor:
        """Convert a `... x size` block to `... x *shape` values, which are complex if it is."""
        parts = self._unflatten_parts(values)
        return torch.complex(*parts) if self.is_complex else parts[0]

    def unflatten_std(self, std: Tensor) -> Tensor:
        """Convert `... x size` standard deviations; a complex value has `sqrt(E|error|²)`."""
        parts = self._unflatten_parts(std)
        return torch.complex(*parts).abs() if self.is_complex else parts[0]

    def get_node_coordinates(self, values: Tensor) -> Tensor:
        """Get the `... x nodes x dim` coordinates from a `... x size` block with `is_moving`."""
        return values[..., self.value_size :].unflatten(-1, (-1, self.channel_sizes[0])).mT

    def _unflatten_parts(self, values: Tensor) -> list[Tensor]:
        size = self.layout.size
        starts = range(0, self.value_size, size)
        return [self.layout.unflatten(values[..., start : start + size]) for start in starts]


@dataclass(frozen=True, eq=False)
class OutputLayout:
    """The flat vector of `m` real values that holds all outputs of a run.

    Attributes:
        blocks: The blocks, in the order of the vector.
    """

    blocks: tuple[OutputBlock, ...]

    @classmethod
    def from_layout(cls, layout: Layout | OutputLayout) -> OutputLayout:
        """Wrap the layout of one unnamed field; return an `OutputLayout` unchanged."""
        return layout if isinstance(layout, OutputLayout) else cls((OutputBlock("", layout),))

    @classmethod
    def from_schema(
        cls,
        schema: OutputSchema,
        domains: Mapping[str, Domain] | None = None,
        moving_names: Collection[str] = (),
    ) -> OutputLayout:
        """Construct the layout of a schema.

        Args:
            schema: The outputs.
            domains: The reference domains of the outputs that have their own points.
            moving_names: The outputs whose geometry depends on the input.
        """
        return cls(
            tuple(
                OutputBlock.from_spec(spec, (domains or {}).get(name), name in moving_names)
                for name, spec in zip(schema.names, schema.specs, strict=True)
            )
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return tuple(block.name for block in self.blocks)

    def __getitem__(self, name: str) -> OutputBlock:
        return {block.name: block for block in self.blocks}[name]

    @property
    def channel_sizes(self) -> tuple[int, ...]:
        """The sizes of the parts of the vector that are scaled separately."""
        return tuple(size for block in self.blocks for size in block.channel_sizes)

    @property
    def size(self) -> int:
        """`m`."""
        return sum(self.channel_sizes)

    @property
    def is_plain(self) -> bool:
        """Whether there is one unnamed, real output on a fixed geometry."""
        return self.names == ("",) and self.size == self.blocks[0].layout.size

    @cached_property
    def layout(self) -> Layout:
        """The vector as one field: stacked channels on a common domain, or else unequal ones."""
        if self.is_plain:
            return self.blocks[0].layout
        domain = self.blocks[0].layout.domain
        if domain and all(domain.is_equal_to(block.layout.domain) for block in self.blocks):
            return Layout((len(self.channel_sizes), *domain.shape), domain)
        return Layout((self.size,), block_sizes=self.channel_sizes)

    def get_slice(self, name: str) -> slice:
        """Get the range of the named output's block."""
        start = sum(block.size for block in self.blocks[: self.names.index(name)])
        return slice(start, start + self[name].size)

    def flatten(
        self,
        values: Tensor | Mapping[str, Tensor],
        node_coordinates: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Flatten outputs.

        Args:
            values: The `... x *shape` values of each output, or of the only one.
            node_coordinates: The `... x nodes x dim` coordinates of each moving output.

        Returns:
            `... x m` real values.
        """
        outputs = values if isinstance(values, Mapping) else {self.names[0]: values}
        parts = [
            block.flatten(outputs[block.name], (node_coordinates or {}).get(block.name))
            for block in self.blocks
        ]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def flatten_results(self, results: Sequence[RunResult]) -> Tensor:
        """Flatten `n` aligned results without coordinates to `n x m` values."""
        return torch.stack(
            [self.flatten({name: result[name].values for name in self.names}) for result in results]
        )

    def unflatten(self, values: Tensor) -> Tensor | dict[str, Tensor]:
        """Convert `... x m` values to one tensor for an unnamed output, and else to a dict."""
        outputs = {b.name: b.unflatten(values[..., self.get_slice(b.name)]) for b in self.blocks}
        return outputs.get("", outputs)

    def unflatten_std(self, std: Tensor) -> Tensor | dict[str, Tensor]:
        """Convert `... x m` standard deviations, with the structure that `unflatten` returns."""
        outputs = {b.name: b.unflatten_std(std[..., self.get_slice(b.name)]) for b in self.blocks}
        return outputs.get("", outputs)
