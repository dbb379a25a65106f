"""One run as a flat vector on its own points, to which quantities bind as they do to a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.grid_mesh import compute_end_tolerances
from botorch_opuq.fields.mesh import compute_mesh_weights, interpolate_on_mesh, to_float64_array
from botorch_opuq.fields.observation import Observation
from botorch_opuq.fields.output_layout import OutputBlock, OutputLayout
from botorch_opuq.fields.output_schema import OutputSchema
from botorch_opuq.fields.output_spec import OutputSpec, has_nodes_of
from botorch_opuq.fields.quadrature import is_uniform
from botorch_opuq.fields.results import RunResult


@dataclass(frozen=True, eq=False)
class ObservedBlock(OutputBlock):
    """The block of an observed output, whose values may be NaN.

    Attributes:
        has_own_points: Whether the domain of `layout` consists of the run's own points.
        reference_domain: The given or shared domain, if there is one.
    """

    has_own_points: bool = False
    reference_domain: Domain | None = None


class FlatRun(NamedTuple):
    """A layout, and one run's `m` float64 values on it."""

    layout: OutputLayout
    values: Tensor


class ObservedRun:
    """One run in the flat forms that quantities evaluate.

    Args:
        result: The result.
        schema: A schema that it fits.
        parameters: Its parameters by name, its `d` inputs, or None.
    """

    def __init__(
        self,
        result: RunResult,
        schema: OutputSchema,
        parameters: Mapping[str, object] | Tensor | None,
    ) -> None:
        self.result = schema.align(result).to(dtype=torch.float64)
        self.schema = schema
        self.parameters = parameters

    @cached_property
    def on_own_points(self) -> FlatRun:
        """The run as it was observed, with a NaN value at each end that it did not reach."""
        return self._flatten(lambda spec: False)

    @cached_property
    def on_domain(self) -> FlatRun:
        """The run interpolated to the nodes of each output's domain, where there is one."""
        return self._flatten(lambda spec: True)

    @cached_property
    def for_quadrature(self) -> FlatRun:
        """The run on its own points, unless a given domain defines a measure of its own."""
        return self._flatten(lambda spec: spec.is_domain_given and not _is_interval(spec.domain))

    def _flatten(self, uses_domain: Callable[[OutputSpec], bool]) -> FlatRun:
        parts = [
            _flatten_output(spec, self.result[spec.name], uses_domain(spec))
            for spec in self.schema.specs
        ]
        layout = OutputLayout(tuple(block for block, _ in parts))
        device = parts[0][1].device
        return FlatRun(layout, torch.cat([values.to(device) for _, values in parts]))


def interpolate_observed_values(coordinates: Tensor, values: Tensor, points: Tensor) -> Tensor:
    """Interpolate `channels x k` values at `q x dim` points, without extrapolating into a gap.

    Returns:
        `channels x q` values; NaN outside the run's region, in a gap, and past the last value
        of a curve that is padded with NaN or has one point.
    """
    samples = interpolate_on_mesh(coordinates, values, points)
    if coordinates.shape[1] > 1:
        return samples
    positions = coordinates[:, 0].to(values)
    for sign, tolerance in zip((-1, 1), _compute_tolerances(positions), strict=True):
        ends = (sign * positions).where(~values.isnan(), -math.inf).amax(1, keepdim=True)
        is_cut = (ends < (sign * positions).max()) | (positions == positions[0]).all()
        is_beyond = sign * points[:, 0].to(values) > ends + tolerance
        samples = samples.masked_fill(is_cut & is_beyond, math.nan)
    return samples


def _compute_tolerances(positions: Tensor) -> list[float]:
    """Compute the rounding tolerances at the start and the end of `k` unordered positions."""
    return compute_end_tolerances(np.unique(to_float64_array(positions))).tolist()


def _is_interval(domain: Domain | None) -> bool:
    return domain is not None and domain.periodic == (False,) and domain.mask is None


def _flatten_output(
    spec: OutputSpec, observation: Observation, uses_domain: bool
) -> tuple[ObservedBlock, Tensor]:
    domain = spec.domain
    if observation.coordinates is None:
        block = ObservedBlock(**vars(OutputBlock.from_spec(spec)))
        return block, block.flatten(observation.values)
    if domain is not None and has_nodes_of(observation, domain):
        # Adaptive steps can resolve a front with too few points for the grid's high-order rules.
        is_adaptive = (
            domain.dim == 1 and not spec.is_domain_given and not is_uniform(domain.axes[0])
        )
        if uses_domain or not is_adaptive:
            block = ObservedBlock(**vars(OutputBlock.from_spec(spec)))
            return block, block.flatten(observation.values.reshape(block.layout.shape))
    if domain is not None and uses_domain:
        block = ObservedBlock(**vars(OutputBlock.from_spec(spec)))
        return block, _interpolate_to_nodes(observation, domain).flatten()
    coordinates, values = _fit_to_interval(spec, observation)
    weights = (
        coordinates.new_ones(1) if len(coordinates) == 1 else compute_mesh_weights(coordinates)
    )
    own_domain = Domain((), (), coordinates.cpu(), None, weights.cpu())
    block = ObservedBlock(**vars(OutputBlock.from_spec(spec, own_domain)))
    return replace(block, has_own_points=True, reference_domain=domain), values.flatten()


def _fit_to_interval(spec: OutputSpec, observation: Observation) -> tuple[Tensor, Tensor]:
    """Cut a curve to a given domain, and add each end of the interval: NaN if it is not reached.

    Returns:
        `k x dim` coordinates and `channels x k` real values, in increasing order in one dimension.
    """
    coordinates = observation.coordinates
    assert coordinates is not None
    values = observation.channel_values
    if not len(coordinates):
        missing_values = values.new_full((len(values), 1), math.nan)
        return coordinates.new_zeros(1, spec.coordinate_dim), missing_values
    if spec.coordinate_dim > 1:
        return coordinates, values
    positions = coordinates[:, 0]
    is_inside = torch.ones_like(positions, dtype=torch.bool)
    start, end = spec.interval
    if spec.is_domain_given and start is not None and end is not None:
        is_inside = (start <= positions) & (positions <= end)
    ends = positions.new_tensor([math.nan if end is None else end for end in spec.interval])
    distances = (ends[:, None] - positions.where(is_inside, math.inf)).abs().amin(1)
    ends = ends[distances > positions.new_tensor(_compute_tolerances(positions))]
    if len(ends):
        end_values = interpolate_observed_values(coordinates, values, ends[:, None])
        values = torch.cat([values[:, is_inside], end_values], 1)
    else:
        values = values[:, is_inside]
    positions, order = torch.cat([positions[is_inside], ends]).sort(stable=True)
    return positions[:, None], values[:, order]


def _interpolate_to_nodes(observation: Observation, domain: Domain) -> Tensor:
    """Interpolate to `channels x nodes` values, with NaN where the run says nothing.

    Two meshes of one region have different polygons as boundaries. A node just outside the run's
    polygon therefore takes the value of the nearest point.
    """
    coordinates = observation.coordinates
    assert coordinates is not None
    values = observation.channel_values
    if len(coordinates) < 2:
        return values.new_full((len(values), len(domain.nodes)), math.nan)
    nodal_values = interpolate_observed_values(coordinates, values, domain.nodes)
    if domain.dim == 1 or bool(values.isnan().any()) or not bool(nodal_values.isnan().any()):
        return nodal_values
    tree = KDTree(coordinates.cpu().numpy())
    distances, nearest_indices = tree.query(domain.nodes.numpy())
    spacings, _ = tree.query(tree.data[nearest_indices], [min(2 * domain.dim + 1, tree.n)])
    is_near = torch.from_numpy(distances <= spacings[:, 0]).to(values.device)
    return torch.where(nodal_values.isnan() & is_near, values[:, nearest_indices], nodal_values)
