"""Piecewise Lagrange interpolation along one axis."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.fields.stencil import Stencil, compute_smoothstep

# Nodes per polynomial: quartic, or quadratic for the coarse rule.
_WINDOW_WIDTH = 5
_COARSE_WINDOW_WIDTH = 3


def find_cell_indices(axis: Tensor, periodic: bool, coordinates: Tensor) -> Tensor:
    """Find the cell of an axis that contains each coordinate.

    Args:
        axis: `n` strictly monotonic node coordinates.
        periodic: Whether the axis is periodic.
        coordinates: `k` coordinates.

    Returns:
        The `k` indices of the cells' first nodes. On a periodic axis they are not reduced
        modulo `n`; otherwise they are clamped to the first and last cell.
    """
    if periodic:
        return ((coordinates - axis[0]) / _compute_spacing(axis)).floor().long()
    direction = 1 if axis[-1] >= axis[0] else -1
    indices = torch.searchsorted(direction * axis, (direction * coordinates).contiguous()) - 1
    return indices.clamp(0, max(len(axis) - 2, 0))


def _compute_spacing(axis: Tensor) -> Tensor:
    return (axis[-1] - axis[0]) / (len(axis) - 1)


@dataclass(frozen=True, eq=False)
class LagrangeInterpolator:
    """Blends the Lagrange polynomials centred on the two nodes of a cell with a smoothstep.

    The blend makes the interpolant twice continuously differentiable across cells.

    Attributes:
        axis: `n` strictly monotonic node coordinates.
        periodic: Whether the axis is periodic.
        flat_indices: The `n` offsets of the nodes in a flattened field.
    """

    axis: Tensor
    periodic: bool
    flat_indices: Tensor

    def compute_stencil(self, points: Tensor, coarse: bool) -> Stencil:
        """Compute the interpolation stencil.

        Args:
            points: `k x 1` coordinates.
            coarse: Whether to use quadratic instead of quartic polynomials.

        Returns:
            A `k x width` stencil whose weights are differentiable in `points`.
        """
        node_count = len(self.axis)
        cells = find_cell_indices(self.axis, self.periodic, points.detach()[:, 0])
        max_width = _COARSE_WINDOW_WIDTH if coarse else _WINDOW_WIDTH
        width = min(max_width, max(node_count - coarse, 1))
        window_starts = torch.stack([cells, cells + 1], 1) - width // 2
        if not self.periodic:
            window_starts = window_starts.clamp(0, node_count - width)
        indices = window_starts[..., None] + torch.arange(width, device=self.axis.device)
        weights = _evaluate_lagrange_basis(self._get_coordinates(indices), points)

        blend_weights = torch.ones_like(points[:, 0])
        if node_count > 1:
            cell_starts = self._get_coordinates(cells)
            cell_widths = self._get_coordinates(cells + 1) - cell_starts
            blend_weights = compute_smoothstep((points[:, 0] - cell_starts) / cell_widths)
        weights = weights * torch.stack([1 - blend_weights, blend_weights], 1)[..., None]

        # The two windows of a cell are offset by at most one node.
        merged_indices = indices[:, :1, 0] + torch.arange(width + 1, device=self.axis.device)
        merged_weights = torch.zeros_like(merged_indices, dtype=weights.dtype).scatter_add(
            1, indices.flatten(1) - merged_indices[:, :1], weights.flatten(1)
        )
        return Stencil(self.flat_indices[merged_indices % node_count], merged_weights)

    def _get_coordinates(self, indices: Tensor) -> Tensor:
        """Get the coordinates of nodes, extending a periodic axis beyond its period."""
        if self.periodic:
            return self.axis[0] + indices * _compute_spacing(self.axis)
        return self.axis[indices]


def _evaluate_lagrange_basis(nodes: Tensor, points: Tensor) -> Tensor:
    """Evaluate the basis polynomials of `k x 2 x width` nodes at `k x 1` points."""
    width = nodes.shape[-1]
    is_diagonal = torch.eye(width, dtype=torch.bool, device=nodes.device)
    differences = (nodes[..., None] - nodes[..., None, :]).masked_fill(is_diagonal, 1)
    basis = torch.ones_like(nodes)
    for index in range(width):
        factor = (points[..., None] - nodes[..., index, None]) / differences[..., index]
        basis = basis * factor.masked_fill(is_diagonal[index], 1)
    return basis
