"""Local polyharmonic spline interpolation of scattered nodes."""

import math
from functools import reduce
from itertools import product

import torch
from scipy.spatial import KDTree
from torch import Tensor

from botorch_opuq.fields.stencil import Stencil, compute_smoothstep, raise_if_outside_domain
from botorch_opuq.utils.autograd import disable_inference_mode
from botorch_opuq.utils.chunking import iterate_chunks

# The radial basis function is r³ for the coarse rule, and r⁵ otherwise.
_COARSE_RADIAL_POWER = 3
_RADIAL_POWER = 5

# All constants below are empirical. Squared distances are relative to the support radius.
# The stencil has several times as many nodes as monomials, so that it stays well conditioned.
_NEIGHBORS_PER_MONOMIAL = 3
_EXTRA_NEIGHBORS = 4
# The support radius at a point is a softmax average of the radii of its neighbours. It is shrunk
# so that the taper ends inside the stencil, or enlarged if the stencil contains every node.
_SOFTMAX_SHARPNESS = 16
_SUPPORT_SCALE = 0.8
_GLOBAL_SUPPORT_SCALE = 4
# Nodes within a squared distance of 1 - 1 / _TAPER_SLOPE have full weight.
_TAPER_SLOPE = 1.5
# Regularises duplicate nodes, and monomials that collinear or too few nodes leave undetermined.
_JITTER = 1e-13
_JITTER_GROWTH_PER_DEGREE = 30
# A point is outside the domain if its nearest node is too far or its weights are too large.
_MAX_NEAREST_SQUARED_DISTANCE = 0.75
_MAX_LEBESGUE_CONSTANT = 100
# An upper estimate of the temporary matrices per point, which sets the chunk size.
_MATRICES_PER_POINT = 16


class PolyharmonicInterpolator:
    """Polyharmonic splines with polynomial augmentation, fitted to each point's nearest nodes.

    The weights of distant neighbours taper to zero, so the interpolant remains continuous where
    the set of neighbours changes.

    Args:
        nodes: `p x dim` coordinates on the CPU.
        flat_indices: The `p` offsets of the nodes in a flattened field.
        cell_counts: The extent of the nodes along each axis after normalisation.
    """

    def __init__(self, nodes: Tensor, flat_indices: Tensor, cell_counts: Tensor | int = 1) -> None:
        extent = nodes.amax(0) - nodes.amin(0)
        self.lengthscale = extent.where(extent > 0, 1) / cell_counts
        self.nodes = nodes / self.lengthscale
        self.flat_indices = flat_indices
        self.tree = KDTree(self.nodes.numpy())
        self._squared_radius_cache: dict[int, Tensor] = {}

    def compute_stencil(self, points: Tensor, coarse: bool) -> Stencil:
        """Compute the interpolation stencil.

        Args:
            points: `k x dim` coordinates on the CPU.
            coarse: Whether to reproduce only linear polynomials, instead of cubic ones
                (quadratic ones in three or more dimensions).

        Returns:
            A `k x width` stencil whose weights are differentiable in `points`.

        Raises:
            ValueError: If a point is outside the region that the nodes cover.
        """
        dim = points.shape[1]
        if coarse:
            degree = 1
            radial_power = _COARSE_RADIAL_POWER
        else:
            degree = 3 if dim < 3 else 2
            radial_power = _RADIAL_POWER
        all_exponents = product(range(degree + 1), repeat=dim)
        monomials = [exponents for exponents in all_exponents if sum(exponents) <= degree]
        neighbor_count = min(
            _NEIGHBORS_PER_MONOMIAL * len(monomials) + _EXTRA_NEIGHBORS, len(self.nodes)
        )
        stencils = [
            self._solve_local_systems(
                points[chunk] / self.lengthscale, neighbor_count, monomials, radial_power
            )
            for chunk in iterate_chunks(len(points), _MATRICES_PER_POINT * neighbor_count**2)
        ]
        indices = torch.cat([stencil.indices for stencil in stencils])
        weights = torch.cat([stencil.weights for stencil in stencils])
        # The negated comparison also flags NaN weights.
        raise_if_outside_domain(points, ~(weights.abs().sum(1) < _MAX_LEBESGUE_CONSTANT))
        return Stencil(self.flat_indices[indices], weights)

    def _compute_squared_support_radius(self, indices: Tensor, squared_distances: Tensor) -> Tensor:
        """Compute the `k x 1` squared distances at which the taper reaches zero."""
        neighbor_count = indices.shape[1]
        if neighbor_count not in self._squared_radius_cache:
            radii = self.tree.query(self.tree.data, [neighbor_count])[0][:, 0]
            with disable_inference_mode():
                squared_radii = torch.from_numpy(radii).square() + 1e-300
            self._squared_radius_cache[neighbor_count] = squared_radii
        squared_radii = self._squared_radius_cache[neighbor_count][indices]
        softmax_weights = (-_SOFTMAX_SHARPNESS * squared_distances / squared_radii).softmax(1)
        average = (softmax_weights * squared_radii).sum(1, keepdim=True)
        if neighbor_count == len(self.nodes):
            return _GLOBAL_SUPPORT_SCALE * average
        return (_SUPPORT_SCALE * average).minimum(squared_distances[:, -1:])

    def _solve_local_systems(
        self,
        points: Tensor,
        neighbor_count: int,
        monomials: list[tuple[int, ...]],
        radial_power: int,
    ) -> Stencil:
        """Solve the saddle-point system of each of `k x dim` normalised points.

        The result indexes `self.nodes`, and has NaN weights for points outside the domain.
        """
        neighbors = self.tree.query(points.detach().numpy(), range(1, neighbor_count + 1))[1]
        indices = torch.from_numpy(neighbors)
        displacements = self.nodes[indices] - points[:, None]
        squared_distances = displacements.square().sum(2)
        squared_radius = self._compute_squared_support_radius(indices, squared_distances)
        displacements = displacements / squared_radius.sqrt()[..., None]
        squared_distances = squared_distances / squared_radius
        taper = compute_smoothstep(_TAPER_SLOPE * (1 - squared_distances))

        squared_differences = (
            (axis[:, :, None] - axis[:, None]).square() for axis in displacements.unbind(2)
        )
        pairwise_squared_distances = reduce(torch.add, squared_differences)
        kernel_matrix = _evaluate_radial_basis(pairwise_squared_distances, radial_power)
        kernel_matrix = kernel_matrix * taper[:, :, None] * taper[:, None]
        kernel_matrix = kernel_matrix + torch.diag_embed((1 - taper).square() + _JITTER)
        monomial_values = [
            reduce(torch.mul, map(torch.pow, displacements.unbind(2), exponents))
            for exponents in monomials
        ]
        vandermonde = torch.stack(monomial_values, 2) * taper[..., None]
        monomial_jitter = points.new_tensor(
            [-(_JITTER * _JITTER_GROWTH_PER_DEGREE ** sum(exponents)) for exponents in monomials]
        )
        jitter_block = torch.diag(monomial_jitter).expand(len(points), -1, -1)
        lower_blocks = torch.cat([vandermonde.mT, jitter_block], 2)
        upper_blocks = torch.cat([kernel_matrix, vandermonde], 2)
        system_matrix = torch.cat([upper_blocks, lower_blocks], 1)

        # Each point is the origin of its local coordinates, where only the constant is non-zero.
        monomials_at_origin = points.new_tensor([not any(exponents) for exponents in monomials])
        kernel_vector = _evaluate_radial_basis(squared_distances, radial_power) * taper
        right_hand_side = torch.cat([kernel_vector, monomials_at_origin.expand(len(points), -1)], 1)
        solution = torch.linalg.solve(system_matrix, right_hand_side)
        weights = solution[:, :neighbor_count] * taper
        is_inside = squared_distances[:, :1] < _MAX_NEAREST_SQUARED_DISTANCE
        return Stencil(indices, weights.where(is_inside, torch.nan))


def _evaluate_radial_basis(squared_distances: Tensor, power: int) -> Tensor:
    """Evaluate `±r^power` for an odd `power`, signed to be conditionally positive definite."""
    sign = (-1) ** math.ceil(power / 2)
    # The offset keeps the gradient of the square root finite at r = 0.
    even_factor = (squared_distances + 1e-30) ** (power // 2)
    return sign * (even_factor * (squared_distances + 1e-30).sqrt())
