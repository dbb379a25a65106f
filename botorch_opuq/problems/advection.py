"""Advection and diffusion from a source and a sink in a steady, spatially oscillating flow."""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse.linalg import SuperLU, splu
from skfem import Basis, BilinearForm, ElementQuad1, MeshQuad
from skfem.helpers import dot, grad
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.problems.base import (
    PoolProblem,
    check_duration,
    check_grid_shape,
    compute_squared_distances,
)
from botorch_opuq.utils.validation import check_count

DIFFUSIVITY = 0.01
SOURCE_STRENGTH = 8.5

# Keeps the gradient of the distance finite when a centre lies on a grid point.
_MIN_SQUARED_DISTANCE = 1e-30
# Keeps rounding error from adding a step when `max_step` divides the snapshot interval.
_STEP_COUNT_TOLERANCE = 1e-9


def compute_velocity(points: np.ndarray) -> np.ndarray:
    """Compute the `2 x ...` velocity at `2 x ...` points. It is not divergence-free."""
    x = points[0]
    oscillation = np.cos(1.1 - x) * np.sin(4 * np.pi * x)
    return np.stack([(1 + x) * np.sqrt(0.9**2 - (0.75 * oscillation) ** 2), -0.9 * oscillation])


class Advection(PoolProblem):
    """`u_t - 0.01 Δu + v·∇u = f` on `[0, 1.5] x [0, 1]`, from `u = 0`.

    `u = 0` on the inflow side `x = 0`, and no diffusive flux crosses the other sides. The input is
    the steady forcing `f`, `n x 60 x 40`, and the output is `n x 36 x 60 x 40`; every axis includes
    both end points. The parameters are (source x, source y, sink x, sink y, width), and `f` is the
    source minus the sink, each `8.5 / width * exp(-distance / width)`.

    The method is bilinear elements on the grid itself, with streamline upwinding (SUPG), and
    Crank-Nicolson steps. It is stable on any grid, but does not preserve sign, and it does not
    resolve the strength of a source that is narrower than about two cells.

    Args:
        grid: The number of points along x and y.
        times: The number of snapshots, the first at `t = 0`.
        duration: The time of the last snapshot.
        max_step: The maximum time step. A longer snapshot interval is divided evenly.

    Attributes:
        bounds: The `2 x 5` box from which parameters are drawn uniformly.
    """

    n_parameters = 5
    chunk_size = 16

    def __init__(
        self,
        grid: tuple[int, int] = (60, 40),
        times: int = 36,
        *,
        duration: float = 0.7,
        max_step: float = 0.02,
    ) -> None:
        check_grid_shape(grid, minimum=2)
        check_count(times, "times", minimum=2)
        check_duration(duration)
        if not max_step > 0:
            raise ValueError(f"Expected `max_step` to be positive, got {max_step!r}.")
        x = np.linspace(0, 1.5, grid[0])
        y = np.linspace(0, 1, grid[1])
        self.input_domain = Domain.grid(x, y)
        self.domain = Domain.grid(np.linspace(0, duration, times), x, y)
        self.bounds = torch.from_numpy(np.array([[0.1] * 4 + [0.075], [0.9] * 4 + [0.125]]))

        snapshot_interval = duration / (times - 1)
        step_count = int(np.ceil(snapshot_interval / max_step - _STEP_COUNT_TOLERANCE))
        self._steps_per_snapshot = max(1, step_count)
        self._time_step = snapshot_interval / self._steps_per_snapshot
        basis = Basis(MeshQuad.init_tensor(x, y), ElementQuad1(), intorder=3)
        velocity = compute_velocity(basis.global_coordinates()[:])
        upwind_vector = _compute_supg_time_scale(velocity, x[1], y[1]) * velocity
        mass_form = BilinearForm(lambda u, v, _: u * (v + dot(upwind_vector, grad(v))))
        transport_form = BilinearForm(
            lambda u, v, _: (
                DIFFUSIVITY * dot(grad(u), grad(v))
                + dot(velocity, grad(u)) * (v + dot(upwind_vector, grad(v)))
            )
        )
        mass_matrix = mass_form.assemble(basis)
        implicit_matrix = mass_matrix + self._time_step / 2 * transport_form.assemble(basis)
        # Nodes are numbered in the grid's C order, so the inflow side comes first.
        free_nodes = slice(len(y), None)
        self._load_matrix = mass_matrix[free_nodes]
        self._mass_matrix = mass_matrix[free_nodes, free_nodes]
        self._implicit_matrix = implicit_matrix[free_nodes, free_nodes].tocsc()

    @cached_property
    def _lu_factorization(self) -> SuperLU:
        return splu(self._implicit_matrix, permc_spec="MMD_AT_PLUS_A")

    def __getstate__(self) -> dict[str, object]:
        # Process pools pickle the problem, and a SuperLU object cannot be pickled.
        return {name: value for name, value in vars(self).items() if name != "_lu_factorization"}

    def _sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        lower, upper = self.bounds.numpy()
        return rng.uniform(lower, upper, (n, self.n_parameters))

    def _inputs(self, parameters: Tensor) -> Tensor:
        width = parameters[..., 4, None, None]

        def compute_source(centers: Tensor) -> Tensor:
            squared_distances = compute_squared_distances(self.input_domain, centers)
            distances = squared_distances.clamp_min(_MIN_SQUARED_DISTANCE).sqrt()
            return SOURCE_STRENGTH / width * torch.exp(-distances / width)

        return compute_source(parameters[..., 0:2]) - compute_source(parameters[..., 2:4])

    def _solve(self, inputs: np.ndarray) -> np.ndarray:
        n, nx, ny = inputs.shape
        load = self._time_step / 2 * (self._load_matrix @ inputs.reshape(n, -1).T)
        fields = np.zeros((n, *self.domain.shape))
        u = np.zeros_like(load)
        for snapshot in range(1, fields.shape[1]):
            for _ in range(self._steps_per_snapshot):
                midpoint = self._lu_factorization.solve(self._mass_matrix @ u + load)
                u = 2 * midpoint - u
            fields[:, snapshot, 1:] = u.T.reshape(n, nx - 1, ny)
        return fields


def _compute_supg_time_scale(velocity: np.ndarray, dx: float, dy: float) -> np.ndarray:
    """Compute SUPG's τ for `2 x ...` velocities. It is `O(h²)` once diffusion is resolved."""
    cell_crossing_rate = np.hypot(velocity[0] / dx, velocity[1] / dy)
    peclet_number = (velocity**2).sum(0) / cell_crossing_rate / (2 * DIFFUSIVITY)
    return (1 / np.tanh(peclet_number) - 1 / peclet_number) / (2 * cell_crossing_rate)
