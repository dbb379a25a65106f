"""Steady flow through a medium of random permeability."""

import numpy as np
from scipy.sparse.linalg import spsolve
from scipy.stats import loguniform
from skfem import Basis, BilinearForm, ElementQuad1, MeshQuad
from skfem.helpers import dot, grad
from skfem.models.poisson import unit_load
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.problems.base import PoolProblem, check_grid_shape

AMPLITUDE_RANGE = (0.1, 1.5)
MODES_PER_AXIS = 12


class Darcy(PoolProblem):
    """`-div(a ∇u) = 1` on the unit square, with `u = 0` on the boundary.

    The input is `log a` and the output is `u`, both `n x 32 x 32` with the boundary included. The
    144 parameters are the coefficients of `cos(iπx) cos(jπy)` in `log a`, for `i, j < 12` in C
    order. A sample is a Gaussian field with covariance `(9 - Δ)⁻²`, without its constant mode,
    scaled so that its root-mean-square standard deviation is log-uniform in [0.1, 1.5].

    The method is bilinear elements on the grid itself, with `log a` interpolated bilinearly. Jumps
    in `a` are therefore smeared over a cell, where the method is only first order.

    Args:
        grid: The number of points along x and y.
    """

    n_parameters = MODES_PER_AXIS**2

    def __init__(self, grid: tuple[int, int] = (32, 32)) -> None:
        check_grid_shape(grid, minimum=3)
        x, y = (np.linspace(0, 1, size) for size in grid)
        self.domain = Domain.grid(x, y)
        self.input_domain = self.domain
        # Nodes are numbered in the grid's C order.
        self._basis = Basis(MeshQuad.init_tensor(x, y), ElementQuad1(), intorder=3)
        self._interior_nodes = self._basis.mesh.interior_nodes()
        self._load_vector = unit_load.assemble(self._basis)[self._interior_nodes]

    def _sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        wavenumbers = np.indices((MODES_PER_AXIS, MODES_PER_AXIS)).reshape(2, -1)
        basis_scales = np.where(wavenumbers > 0, 2**0.5, 1).prod(0)
        spectrum = 1 / (9 + np.pi**2 * (wavenumbers**2).sum(0))
        spectrum[0] = 0
        amplitude = loguniform(*AMPLITUDE_RANGE).rvs((n, 1), rng)
        noise = rng.standard_normal((n, self.n_parameters))
        return amplitude * noise * basis_scales * spectrum / np.linalg.norm(spectrum)

    def _inputs(self, parameters: Tensor) -> Tensor:
        wavenumbers = np.arange(MODES_PER_AXIS)
        x_basis, y_basis = (
            parameters.new_tensor(np.cos(np.pi * np.outer(axis.numpy(), wavenumbers)))
            for axis in self.domain.axes
        )
        coefficients = parameters.unflatten(-1, (MODES_PER_AXIS, MODES_PER_AXIS))
        return x_basis @ coefficients @ y_basis.T

    def _solve(self, inputs: np.ndarray) -> np.ndarray:
        stiffness_form = BilinearForm(lambda u, v, w: w.a * dot(grad(u), grad(v)))
        fields = np.zeros((len(inputs), self._basis.N))
        for field, log_permeability in zip(fields, inputs, strict=True):
            permeability = np.exp(self._basis.interpolate(log_permeability.ravel()))
            stiffness = stiffness_form.assemble(self._basis, a=permeability)
            stiffness = stiffness[self._interior_nodes][:, self._interior_nodes]
            field[self._interior_nodes] = spsolve(
                stiffness, self._load_vector, permc_spec="MMD_AT_PLUS_A"
            )
        return fields.reshape(inputs.shape)
