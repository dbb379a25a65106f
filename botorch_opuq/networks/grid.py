"""The grid that an input function and its output field share."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.utils.autograd import cached_constant


@dataclass(frozen=True, eq=False)
class Grid:
    """A view of inputs and outputs as `channels x *shape`, for convolutional and spectral layers.

    Attributes:
        shape: The number of points along each of 1 to 3 axes.
        input_channel_count: The number of input channels.
        output_channel_count: The number of output channels times the number of time steps.
        domain: The geometry of the grid, or None if no domain was given.
    """

    shape: tuple[int, ...]
    input_channel_count: int
    output_channel_count: int
    domain: Domain | None

    @classmethod
    def from_layouts(cls, inputs: Layout, outputs: Layout) -> Grid:
        """Infer the grid: the input's domain, or else the trailing axes that both layouts share.

        Args:
            inputs: The layout of one input function.
            outputs: The layout of one output field.

        Raises:
            ValueError: If a domain is scattered, or the layouts do not share 1 to 3 axes.
        """
        domains = [layout.domain for layout in (inputs, outputs) if layout.domain is not None]
        if any(domain.scattered is not None for domain in domains):
            raise ValueError(
                "Expected a grid domain for this network, got scattered points. Interpolate onto "
                "a Domain.grid with a mask, or use NLLDeepONet."
            )
        input_sizes = _get_candidate_grid_shape(inputs)
        output_sizes = _get_candidate_grid_shape(outputs)
        max_dim = min(len(input_sizes), len(output_sizes))
        dim = sum(input_sizes[-count:] == output_sizes[-count:] for count in range(1, max_dim + 1))
        if not domains and input_sizes[0] == 1:
            # A leading axis of size 1 is a channel axis.
            dim = min(dim, len(input_sizes) - 1)
        if not 1 <= dim <= 3 or (inputs.domain is not None and dim != len(input_sizes)):
            raise ValueError(
                "Expected inputs and outputs that end in the same 1 to 3 grid axes for this "
                f"network, got shapes {inputs.shape} and {outputs.shape}. Put channel and time "
                "axes first, and specify the grid with input_domain=. For parameter vectors, pass "
                "input_map=, or use NLLDeepONet."
            )
        shape = input_sizes[-dim:]
        return cls(
            shape=shape,
            input_channel_count=math.prod(inputs.shape) // math.prod(shape),
            output_channel_count=math.prod(outputs.shape) // math.prod(shape),
            domain=_build_trailing_domain(domains, dim),
        )

    @property
    def periodic(self) -> tuple[bool, ...]:
        """Whether each axis is periodic."""
        return (False,) * len(self.shape) if self.domain is None else self.domain.periodic

    @cached_constant
    def axis_quadratures(self) -> list[tuple[Tensor, Tensor]]:
        """For each axis, its coordinates in [0, 1] and their quadrature weights, which sum to 1.

        An axis that is periodic or has no domain omits its end point, as in an FFT.
        """
        quadratures = []
        for axis, size in enumerate(self.shape):
            coordinates = torch.arange(size, dtype=torch.float64, device="cpu") / size
            weights = torch.full_like(coordinates, 1 / size)
            if self.domain is not None and not self.periodic[axis] and size > 1:
                nodes = self.domain.axes[axis]
                coordinates = (nodes - nodes[0]) / (nodes[-1] - nodes[0])
                weights = Domain.grid(coordinates, quadrature="trapezoid").weights
            quadratures.append((coordinates, weights))
        return quadratures

    @cached_constant
    def positional_features(self) -> Tensor:
        """`*shape x f` features in [-1, 1]: the coordinates, followed by the mask if there is one.

        A periodic axis contributes the cosine and sine of its coordinate.
        """
        axis_coordinates = [coordinates for coordinates, _ in self.axis_quadratures]
        mesh = torch.meshgrid(*axis_coordinates, indexing="ij")
        features = []
        for coordinates, is_periodic in zip(mesh, self.periodic, strict=True):
            angle = 2 * math.pi * coordinates
            features += [angle.cos(), angle.sin()] if is_periodic else [2 * coordinates - 1]
        if self.domain is not None and self.domain.mask is not None:
            features.append(2 * self.domain.mask.double() - 1)
        return torch.stack(features, -1)


def _get_candidate_grid_shape(layout: Layout) -> tuple[int, ...]:
    """Return the domain's shape, or else the layout's without a trailing channel axis of size 1."""
    if layout.domain is not None:
        return layout.domain.shape
    has_trailing_channel = len(layout.shape) > 1 and layout.shape[-1] == 1
    return layout.shape[:-1] if has_trailing_channel else layout.shape


def _build_trailing_domain(domains: list[Domain], dim: int) -> Domain | None:
    """Build the domain of the last `dim` axes of `domains[0]`.

    A point is masked if `domains[-1]` masks it at every index of its leading axes.
    """
    if not domains:
        return None
    mask = domains[-1].mask
    if mask is not None:
        mask = mask.reshape(-1, *mask.shape[-dim:]).any(0)
    return Domain.grid(*domains[0].axes[-dim:], mask=mask, periodic=domains[0].periodic[-dim:])
