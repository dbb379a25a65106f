"""A pulse that spreads and reflects inside a five-pointed star."""

import numpy as np
import torch
from scipy import ndimage, sparse
from scipy.sparse.linalg import eigsh
from scipy.special import jv
from skfem import Basis, ElementQuad2, MeshQuad
from skfem.models.poisson import laplace, unit_load
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.problems.base import (
    PoolProblem,
    check_duration,
    check_grid_shape,
    compute_squared_distances,
)
from botorch_opuq.utils.validation import check_count

TIP_RADIUS = (1 + 5**0.5) / 2

# Grid points on the boundary count as inside despite rounding error.
_BOUNDARY_TOLERANCE = 1e-12
# The Chebyshev series diverges above the frequency bound, so its margin exceeds the tolerance.
_EIGENVALUE_TOLERANCE = 1e-4
_FREQUENCY_MARGIN = 1.005


class Wave(PoolProblem):
    """`u_tt = Δu` on a star, from rest, with `∂u/∂n = 0` on the boundary.

    The star has inner corners on the unit circle at 0°, 72°, ... and tips at radius 1.618. The
    input is the initial state, `n x 128 x 128`, and the output is `n x 76 x 128 x 128`. The grid
    spans `[-1.618, 1.618]²`, end points included, and is masked outside the star. The parameters
    are (centre x, centre y, L), and the initial state is `exp(-L |x - centre|²)`.

    The method is biquadratic elements with a lumped mass, on a mesh that fits the star and does not
    depend on the grid. Time is integrated exactly, so the discrete energy is conserved. Waves
    shorter than about four cells travel at the wrong speed, so narrower pulses need more `cells`.
    A grid much coarser than `64 x 64` does not resolve the initial pulse.

    Args:
        grid: The number of points along x and y.
        times: The number of snapshots, the first at `t = 0`.
        duration: The time of the last snapshot.
        cells: The number of elements along each edge of the star. Cost grows as its cube.

    Attributes:
        bounds: The `2 x 3` box from which parameters are drawn uniformly.
    """

    n_parameters = 3
    chunk_size = 1

    def __init__(
        self,
        grid: tuple[int, int] = (128, 128),
        times: int = 76,
        *,
        duration: float = 3.0,
        cells: int = 20,
    ) -> None:
        check_grid_shape(grid, minimum=4)
        check_count(times, "times", minimum=2)
        check_duration(duration)
        check_count(cells, "cells")
        x, y = (np.linspace(-TIP_RADIUS, TIP_RADIUS, size) for size in grid)
        t = np.linspace(0, duration, times)
        rhombus_indices, local_points = _locate_points(np.stack(np.meshgrid(x, y, indexing="ij")))
        self._mask = local_points.max(0) <= 1 + _BOUNDARY_TOLERANCE
        self.input_domain = Domain.grid(x, y, mask=self._mask)
        self.domain = Domain.grid(t, x, y, mask=self._mask)
        self.bounds = torch.from_numpy(np.array([[-0.5, -0.5, 27.0], [0.5, 0.5, 33.0]]))

        basis = Basis(_build_star_mesh(cells), ElementQuad2(), quadrature=_build_simpson_rule())
        self._lumped_mass = unit_load.assemble(basis)
        self._stiffness = laplace.assemble(basis)
        max_frequency = _compute_frequency_bound(self._lumped_mass, self._stiffness)
        scaled_operator = sparse.diags(4 / max_frequency**2 / self._lumped_mass) @ self._stiffness
        self._recurrence_matrix = (2 * sparse.identity(basis.N) - scaled_operator).tocsr()
        self._chebyshev_weights = _compute_cosine_chebyshev_weights(max_frequency * t)

        spacing = np.array([[x[1] - x[0]], [y[1] - y[0]]])
        self._node_grid_coordinates = (basis.doflocs + TIP_RADIUS) / spacing
        self._nearest_unmasked_indices = tuple(
            ndimage.distance_transform_edt(
                ~self._mask, spacing[:, 0], return_distances=False, return_indices=True
            )
        )
        self._mesh_to_grid = _build_evaluation_matrix(
            basis, cells, rhombus_indices[self._mask], local_points[:, self._mask]
        )

    def _sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        lower, upper = self.bounds.numpy()
        return rng.uniform(lower, upper, (n, self.n_parameters))

    def _inputs(self, parameters: Tensor) -> Tensor:
        squared_distances = compute_squared_distances(self.input_domain, parameters[..., :2])
        return torch.exp(-parameters[..., 2, None, None] * squared_distances)

    def _solve(self, inputs: np.ndarray) -> np.ndarray:
        fields = np.zeros((len(inputs), self.domain.shape[0], self._mask.size))
        unmasked_indices = np.flatnonzero(self._mask)
        for field, initial_state in zip(fields, inputs, strict=True):
            nodal_values = self._integrate_state(self._interpolate_to_mesh(initial_state))
            field[:, unmasked_indices] = (self._mesh_to_grid @ nodal_values).T
        return fields.reshape(-1, *self.domain.shape)

    def _interpolate_to_mesh(self, values: np.ndarray) -> np.ndarray:
        """Interpolate `nx x ny` grid values to the mesh nodes, with cubic splines."""
        # Nearest-neighbour extrapolation keeps the zeros at masked points out of the spline.
        extended_values = values[self._nearest_unmasked_indices]
        return ndimage.map_coordinates(
            extended_values, self._node_grid_coordinates, order=3, mode="mirror"
        )

    def _integrate_state(self, initial_state: np.ndarray) -> np.ndarray:
        """Compute `nodes x times` values of `cos(t √A) initial_state`, for `A = mass⁻¹ stiffness`.

        Term `k` is `T_k(1 - 2A/ω²) initial_state`, which is also step `k` of the leapfrog scheme at
        its stability limit. Reweighting those steps removes the time discretisation error.
        """
        terms = np.empty((len(self._chebyshev_weights), len(initial_state)))
        terms[0] = initial_state
        terms[1] = self._recurrence_matrix @ initial_state / 2
        for k in range(2, len(terms)):
            np.subtract(self._recurrence_matrix @ terms[k - 1], terms[k - 2], out=terms[k])
        return terms.T @ self._chebyshev_weights


def _build_rhombus_maps() -> np.ndarray:
    """Build the `5 x 2 x 2` matrices that map the unit square onto the star's five rhombi."""
    angles = 2 * np.pi / 5 * (np.arange(5)[:, None] + np.arange(2))
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def _locate_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the rhombus in the direction of `2 x ...` points, and their local coordinates in it."""
    angles = np.arctan2(points[1], points[0])
    rhombus_indices = np.floor(angles / (2 * np.pi / 5)).astype(int) % 5
    inverse_maps = np.linalg.inv(_build_rhombus_maps())[rhombus_indices]
    return rhombus_indices, np.einsum("...ij,j...->i...", inverse_maps, points)


def _build_star_mesh(cells: int) -> MeshQuad:
    """Build `5 x cells x cells` elements in C order, each oriented like its rhombus."""
    cell_indices = np.indices((cells, cells)).reshape(2, -1, 1)
    corner_offsets = np.array([[0, 1, 1, 0], [0, 0, 1, 1]])[:, None]
    local_corners = (cell_indices + corner_offsets) / cells
    corners = np.einsum("rij,jec->reci", _build_rhombus_maps(), local_corners).reshape(-1, 2)
    _, unique_indices, vertex_indices = np.unique(
        corners.round(8), axis=0, return_index=True, return_inverse=True
    )
    return MeshQuad(corners[unique_indices].T.copy(), vertex_indices.reshape(-1, 4).T.copy())


def _build_simpson_rule() -> tuple[np.ndarray, np.ndarray]:
    """Build the quadrature at a biquadratic element's nodes, which lumps the mass matrix."""
    weights = np.array([1, 4, 1]) / 6
    return np.indices((3, 3)).reshape(2, -1) / 2, np.outer(weights, weights).ravel()


def _build_evaluation_matrix(
    basis: Basis, cells: int, rhombus_indices: np.ndarray, local_points: np.ndarray
) -> sparse.csr_matrix:
    """Build the `points x nodes` matrix that evaluates a solution at the located points."""
    cell_indices = np.clip(np.floor(local_points * cells), 0, cells - 1).astype(int)
    element_indices = (rhombus_indices * cells + cell_indices[0]) * cells + cell_indices[1]
    node_indices = basis.element_dofs[:, element_indices]
    reference_points = local_points * cells - cell_indices
    values = [basis.elem.lbasis(reference_points, node)[0] for node in range(len(node_indices))]
    point_count = len(rhombus_indices)
    row_indices = np.tile(np.arange(point_count), len(node_indices))
    return sparse.csr_matrix(
        (np.ravel(values), (row_indices, node_indices.ravel())), (point_count, basis.N)
    )


def _compute_frequency_bound(lumped_mass: np.ndarray, stiffness: sparse.csr_matrix) -> float:
    """Compute an upper bound `ω` on the eigenfrequencies of the mesh."""
    inverse_mass_root = sparse.diags(lumped_mass**-0.5)
    eigenvalues = eigsh(
        inverse_mass_root @ stiffness @ inverse_mass_root,
        1,
        v0=np.random.default_rng(0).standard_normal(len(lumped_mass)),
        tol=_EIGENVALUE_TOLERANCE,
        return_eigenvectors=False,
    )
    return _FREQUENCY_MARGIN * float(eigenvalues[0]) ** 0.5


def _compute_cosine_chebyshev_weights(phases: np.ndarray) -> np.ndarray:
    """Compute `terms x times` weights `c` with `cos(phase s) = Σ c_k T_k(1 - 2s²)`, `|s| <= 1`."""
    # Beyond this order, the Bessel functions are below rounding error.
    max_order = phases.max() + 11 * phases.max() ** (1 / 3) + 6
    weights = 2 * jv(np.arange(0, max_order, 2)[:, None], phases)
    weights[0] /= 2
    return weights
