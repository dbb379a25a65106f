"""Interpolation of selected channels at a quantity's points, on any type of geometry."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.fields.channels import ChannelSelection
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.interpolation import check_inside_domain, compute_stencil
from botorch_opuq.fields.moving_mesh import interpolate_on_moving_mesh
from botorch_opuq.fields.observed_run import ObservedBlock, interpolate_observed_values
from botorch_opuq.fields.stencil import Stencil


@dataclass(frozen=True, eq=False)
class PointSampler:
    """Maps `... x m` flat values to the `... x (channels * q)` values at `q` points.

    The imaginary parts of a complex output follow the real parts, as further channels.

    Attributes:
        selection: The channels.
        points: `q x dim` float64 coordinates on the CPU.
        stencil: The interpolation weights; None on a moving mesh and on a run's own points.
        is_outside: `q` flags of the points that the stencil extrapolates to.
    """

    selection: ChannelSelection
    points: Tensor
    stencil: Stencil | None = None
    is_outside: Tensor | None = None

    @classmethod
    def from_points(cls, selection: ChannelSelection, points: Tensor) -> PointSampler:
        """Construct a sampler.

        Points outside a domain that the user chose are an error. Outside one that the runs
        determined, an observed value is NaN, and a predicted one is that of the boundary.
        """
        block = selection.block
        domain = selection.require_domain("interpolation")
        if block.is_moving:
            return cls(selection, points)
        is_strict = block.domain_source in ("given", "default")
        if isinstance(block, ObservedBlock) and block.has_own_points:
            if is_strict and block.reference_domain is not None:
                check_inside_domain(block.reference_domain, points)
            return cls(selection, points)
        if is_strict:
            return cls(selection, points, _compute_checked_stencil(domain, points))
        inside_points = _move_inside_domain(domain, points)
        stencil = compute_stencil(domain, inside_points)
        return cls(selection, points, stencil, (inside_points != points).any(1))

    @property
    def is_linear(self) -> bool:
        """Whether the samples are linear in the values."""
        return self.stencil is not None and not isinstance(self.selection.block, ObservedBlock)

    def __call__(self, values: Tensor) -> Tensor:
        selection = self.selection
        domain = selection.require_domain("interpolation")
        nodal_values = selection.read_values(values).unflatten(-1, (-1, len(domain.nodes)))
        if selection.block.is_moving:
            nodes = selection.read_node_coordinates(values)
            samples = interpolate_on_moving_mesh(domain, nodes, nodal_values, self.points.to(nodes))
        elif self.stencil is not None and self.is_linear:
            samples = self.stencil.interpolate(nodal_values)
        else:
            samples = self._sample_observed_values(domain, nodal_values)
        return samples.flatten(-2)

    def _sample_observed_values(self, domain: Domain, nodal_values: Tensor) -> Tensor:
        """Use the stencil where it reads no gap, and the enclosing cell everywhere else."""
        samples = nodal_values.new_full((*nodal_values.shape[:-1], len(self.points)), math.nan)
        if self.stencil is not None:
            samples = self.stencil.interpolate(nodal_values)
        if self.is_outside is not None:
            samples = samples.masked_fill(self.is_outside.to(samples.device), math.nan)
        if not bool(samples.isnan().any()) or bool(nodal_values.isnan().all()):
            return samples
        local_samples = interpolate_observed_values(domain.nodes, nodal_values, self.points)
        return samples.where(~samples.isnan(), local_samples)


def _compute_checked_stencil(domain: Domain, points: Tensor) -> Stencil:
    check_inside_domain(domain, points)
    return compute_stencil(domain, points)


def _move_inside_domain(domain: Domain, points: Tensor) -> Tensor:
    """Replace the points that `domain` refuses: by the nearest point of a grid, or else node."""
    try:
        _compute_checked_stencil(domain, points)
    except ValueError:
        if domain.scattered is None and domain.mask is None:
            return points.clamp(*domain.nodes.aminmax(dim=0))
        if len(points) > 1:
            return torch.cat([_move_inside_domain(domain, half) for half in points.chunk(2)])
        return domain.nodes[(domain.nodes - points).norm(dim=1).argmin()][None]
    return points.clamp(*domain.nodes.aminmax(dim=0)) if domain.scattered is not None else points
