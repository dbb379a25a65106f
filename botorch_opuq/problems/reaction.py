"""The diffusion-reaction problem of Mukherjee and Roy (arXiv 2308.06338, section 8)."""

from itertools import pairwise

import numpy as np
from scipy.linalg import solveh_banded
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.problems.base import PoolProblem
from botorch_opuq.problems.random_field import GaussianField
from botorch_opuq.utils.validation import check_count


class Reaction(PoolProblem):
    """`u_t = D u_xx + k u² + f(x)` on [0, 1] up to t = 1, with zero initial and boundary data.

    The input is the source `f`, a Gaussian random field, and the output is `u`, `n x times x size`.
    The method is of second order: central differences on the input's own grid, Crank-Nicolson for
    the diffusion, and a predictor and a corrector for the reaction.

    Args:
        length: The source's length scale.
        size: The number of grid points in space.
        times: The number of snapshots, the first at `t = 0`.
        diffusion: The diffusivity `D`.
        rate: The reaction rate `k`.
    """

    chunk_size = 1024

    def __init__(
        self,
        length: float = 1e-3,
        size: int = 40,
        times: int = 100,
        diffusion: float = 0.01,
        rate: float = 0.01,
    ) -> None:
        check_count(size, "size", minimum=4)
        check_count(times, "times", minimum=2)
        x = np.linspace(0, 1, size)
        self.input_domain = Domain.grid(x)
        self.domain = Domain.grid(np.linspace(0, 1, times), x)
        self.diffusion = diffusion
        self.rate = rate
        # The QR factor gives the same covariance as the basis, with at most `size` rows.
        basis = GaussianField(length, 1).evaluate_basis(x[:, None])
        self._covariance_root = np.linalg.qr(basis, mode="r")
        self.n_parameters = len(self._covariance_root)

    def _sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((n, self.n_parameters))

    def _inputs(self, parameters: Tensor) -> Tensor:
        return parameters @ parameters.new_tensor(self._covariance_root)

    def _solve(self, inputs: np.ndarray) -> np.ndarray:
        time_count, point_count = self.domain.shape
        time_step = 1 / (time_count - 1)
        half_fourier_number = self.diffusion * time_step * (point_count - 1) ** 2 / 2
        banded_matrix = np.outer(
            [-half_fourier_number, 1 + 2 * half_fourier_number], np.ones(point_count - 2)
        )
        source_term = time_step * inputs.T[1:-1]
        fields = np.zeros((time_count, point_count, len(inputs)))
        for current_state, next_state in pairwise(fields):
            u = current_state[1:-1]
            explicit_terms = u + half_fourier_number * np.diff(current_state, 2, 0) + source_term
            estimate = u
            for _ in ("predictor", "corrector"):
                reaction_term = time_step * self.rate * (u**2 + estimate**2) / 2
                estimate = solveh_banded(banded_matrix, explicit_terms + reaction_term)
            next_state[1:-1] = estimate
        return np.moveaxis(fields, -1, 0)
