"""The observation points of runs that are each observed at different coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.interpolation import compute_stencil
from botorch_opuq.fields.stencil import Stencil
from botorch_opuq.utils.chunking import concatenate_chunks, iterate_chunks

# The approximate size of one point's stencil (6³ on a 3-D grid), which sets the chunk size.
_ELEMENTS_PER_STENCIL = 256
# Empirical: values are unrelated at this distance, in coordinates that span [-1, 1].
_CORRELATION_LENGTH = 0.7


@dataclass(frozen=True, eq=False)
class ObservationLocations:
    """Maps between whole fields and their values at `k` points per run.

    Attributes:
        points: `n x k x dim` coordinates, shared by all channels.
        domain: The domain of the whole fields.
    """

    points: Tensor
    domain: Domain

    def fill_nearest(self, values: Tensor, rows: Tensor | slice) -> Tensor:
        """Extend observed values to whole fields by nearest-neighbour interpolation.

        Applied to residuals, this preserves their magnitude and location. NaN values are skipped,
        so a channel is NaN only if the run has no value of it.

        Args:
            values: `row_count x (channel_count * k)` observed values.
            rows: The indices of the runs that `values` belongs to.

        Returns:
            `row_count x m` fields.
        """
        channel_values = values.unflatten(1, (-1, self.points.shape[1]))
        indices = self._nearest_point_indices[rows].long()[:, None]
        fields = channel_values.gather(2, indices.expand(-1, channel_values.shape[1], -1))
        needs_search = fields.isnan().any(2) & ~channel_values.isnan().all(2)
        points = self.points[rows]
        for row, channel in needs_search.nonzero().tolist():
            is_observed = ~channel_values[row, channel].isnan()
            nearest_indices = self._find_nearest_points(points[row, is_observed][None])[0].long()
            fields[row, channel] = channel_values[row, channel, is_observed][nearest_indices]
        return fields.flatten(1)

    def fill_runs(self, values: Tensor) -> Tensor:
        """Apply `fill_nearest` to the `n x (channel_count * k)` values of all runs, in chunks."""
        field_size = values.shape[1] // self.points.shape[1] * len(self.domain.nodes)
        return concatenate_chunks(
            len(values), field_size, lambda chunk: self.fill_nearest(values[chunk], chunk)
        )

    def estimate_fill_variances(self, values: Tensor) -> Tensor:
        """Estimate the squared error of `fill_runs(values)`, which is linear in the distance.

        Args:
            values: The `n x (channel_count * k)` values of all runs, NaN where unobserved.

        Returns:
            `n x m` variances, NaN for a channel of which a run has no value.
        """
        channel_values = values.unflatten(1, (-1, self.points.shape[1]))
        unit_points = self.domain.to_unit(self.points).to(values)
        unit_nodes = self.domain.to_unit(self.domain.nodes).to(values)
        squared_distances = []
        for axis in range(self.domain.dim):
            coordinates = unit_points[:, None, :, axis].where(~channel_values.isnan(), torch.nan)
            nearest = self.fill_runs(coordinates.flatten(1)).unflatten(1, (-1, len(unit_nodes)))
            squared_distances.append((nearest - unit_nodes[:, axis]).square())
        fractions = (torch.stack(squared_distances).sum(0) / _CORRELATION_LENGTH**2).clamp_max(1)
        deviations = channel_values - channel_values.nanmean((0, 2), keepdim=True)
        return (2 * deviations.square().nanmean((0, 2), keepdim=True) * fractions).flatten(1)

    def interpolate(self, fields: Tensor, rows: Tensor | slice) -> Tensor:
        """Interpolate whole fields at the observation points.

        Args:
            fields: `row_count x m` fields.
            rows: The indices of the runs that `fields` belongs to.

        Returns:
            `row_count x (channel_count * k)` values.
        """
        indices = self._stencil.indices[rows][:, None]
        weights = self._stencil.weights[rows][:, None]
        channel_fields = fields.unflatten(1, (-1, len(self.domain.nodes)))
        flat_indices = indices.flatten(2).expand(-1, channel_fields.shape[1], -1)
        nodal_values = channel_fields.gather(2, flat_indices).unflatten(2, indices.shape[2:])
        return (nodal_values * weights.to(fields)).sum(3).flatten(1)

    @cached_property
    def _nearest_point_indices(self) -> Tensor:
        """The `n x node_count` int32 indices of the observation point nearest to each node."""
        return concatenate_chunks(
            len(self.points),
            len(self.domain.nodes),
            lambda chunk: self._find_nearest_points(self.points[chunk]),
        )

    def _find_nearest_points(self, points: Tensor) -> Tensor:
        """Return the `n x node_count` int32 indices of the nearest of `n x k x dim` points."""
        nodes = self.domain.to_unit(self.domain.nodes).numpy()
        unit_points = self.domain.to_unit(points.cpu()).numpy()
        indices = [KDTree(run_points).query(nodes)[1] for run_points in unit_points]
        return torch.from_numpy(np.array(indices, np.int32)).to(points.device)

    @cached_property
    def _stencil(self) -> Stencil:
        """The `n x k x width` stencil of all observation points."""
        flat_points = self.points.flatten(0, 1).cpu()
        stencils = [
            compute_stencil(self.domain, flat_points[chunk])
            for chunk in iterate_chunks(len(flat_points), _ELEMENTS_PER_STENCIL)
        ]
        indices = torch.cat([stencil.indices for stencil in stencils]).to(self.points.device)
        weights = torch.cat([stencil.weights for stencil in stencils]).to(self.points.device)
        batch_shape = self.points.shape[:2]
        return Stencil(indices.unflatten(0, batch_shape), weights.unflatten(0, batch_shape))
