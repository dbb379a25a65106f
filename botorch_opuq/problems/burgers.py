"""The viscous Burgers equation, from nearly linear decay to steep fronts."""

import numpy as np
import torch
from scipy.stats import loguniform
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.problems.base import PoolProblem
from botorch_opuq.utils.validation import check_count

AMPLITUDE_RANGE = (0.01, 1.5)
VISCOSITY_RANGE = (0.03, 0.3)

# The variation of the viscosity channel that is attributed to rounding error.
_LOG_VISCOSITY_TOLERANCE = 1e-5
# The number of points on the upper half of the contour of Kassam and Trefethen.
_CONTOUR_POINT_COUNT = 8


class Burgers(PoolProblem):
    """`u_t + u u_x = ν u_xx` on the periodic interval `[0, 2π)`, up to `t = 1`.

    The input is `n x 2 x 128`: the initial state, and `log10 ν` at every point. The output is the
    final state, `n x 128`. The parameters are `log10 ν`, then the initial state's coefficients of
    any cosines, then those of `sin x, sin 2x, ...`. Samples have a log-uniform viscosity in
    [0.03, 0.3] and a log-uniform root-mean-square amplitude in [0.01, 1.5], so most are nearly
    linear and a few form steep fronts.

    The method is Fourier-Galerkin without aliasing, with fourth-order exponential time steps
    (ETDRK4). It does not depend on the grid. A front of height `2U` needs `modes` above about
    `2U / ν`, or the solution oscillates. Amplitudes well above the sampled ones need more `steps`.

    Args:
        points: The number of grid points.
        waves: The number of wavenumbers in the initial state.
        cosines: Whether the initial state also has cosine terms, so that a front may form anywhere.
        modes: The number of wavenumbers that the solver keeps, counting 0.
        steps: The number of time steps.
    """

    input_channels = 2

    def __init__(
        self,
        points: int = 128,
        *,
        waves: int = 2,
        cosines: bool = False,
        modes: int = 128,
        steps: int = 128,
    ) -> None:
        check_count(waves, "waves")
        check_count(points, "points", minimum=2 * waves + 1)
        check_count(modes, "modes", minimum=waves + 1)
        check_count(steps, "steps")
        x = np.linspace(0, 2 * np.pi, points, endpoint=False)
        self.domain = Domain.grid(x, periodic=True)
        self.input_domain = self.domain
        input_wavenumbers = np.arange(1, waves + 1)
        phases = np.outer(input_wavenumbers, x)
        basis_functions = [np.cos, np.sin] if cosines else [np.sin]
        self._input_basis = np.vstack([function(phases) for function in basis_functions])
        self._coefficient_scales = np.tile(1 / input_wavenumbers, len(basis_functions))
        self.n_parameters = 1 + len(self._input_basis)
        self._step_count = steps
        self._wavenumbers = np.arange(modes)
        self._spectrum_to_grid = 2 * np.exp(1j * np.outer(self._wavenumbers, x))
        self._spectrum_to_grid[0] = 1

    def _sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        log_viscosity = np.log10(loguniform(*VISCOSITY_RANGE).rvs((n, 1), rng))
        amplitude = loguniform(*AMPLITUDE_RANGE).rvs((n, 1), rng)
        coefficients = self._coefficient_scales * rng.standard_normal((n, len(self._input_basis)))
        coefficients /= np.sqrt((coefficients**2).sum(1, keepdims=True) / 2)
        return np.hstack([log_viscosity, amplitude * coefficients])

    def _inputs(self, parameters: Tensor) -> Tensor:
        initial_state = parameters[..., 1:] @ parameters.new_tensor(self._input_basis)
        return torch.stack([initial_state, parameters[..., :1].expand_as(initial_state)], -2)

    def _solve(self, inputs: np.ndarray) -> np.ndarray:
        initial_state = inputs[:, 0]
        log_viscosity = inputs[:, 1]
        max_variation = np.ptp(log_viscosity, axis=1).max()
        if max_variation > _LOG_VISCOSITY_TOLERANCE:
            raise ValueError(
                "Expected channel 1 of `inputs` to be the constant log10 viscosity, got values "
                f"that vary by {max_variation:.3g} along the grid. Put the initial state in "
                "channel 0."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            initial_spectrum = self._compute_spectrum(initial_state)
            spectrum = self._integrate_spectrum(initial_spectrum, 10 ** log_viscosity[:, :1])
        if not np.isfinite(spectrum).all():
            raise ValueError(
                f"The solution diverged with steps={self._step_count}, for initial states of "
                f"magnitude up to {np.abs(initial_state).max():.3g}. Construct Burgers with more "
                "steps."
            )
        return (spectrum @ self._spectrum_to_grid).real

    def _compute_spectrum(self, values: np.ndarray) -> np.ndarray:
        """Compute the `n x modes` coefficients that interpolate `n x points` values."""
        coefficients = np.fft.rfft(values, norm="forward")
        if values.shape[1] % 2 == 0:
            coefficients[:, -1] /= 2
        mode_count = len(self._wavenumbers)
        return np.pad(coefficients, ((0, 0), (0, mode_count)))[:, :mode_count]

    def _integrate_spectrum(self, u: np.ndarray, viscosity: np.ndarray) -> np.ndarray:
        """Integrate the `n x modes` spectrum `u` to `t = 1`, with `n x 1` viscosities."""
        mode_count = len(self._wavenumbers)
        derivative_factor = -0.5j * self._wavenumbers / self._step_count

        def compute_nonlinear_term(spectrum: np.ndarray) -> np.ndarray:
            """Compute `-u u_x` times the time step, on a grid fine enough to avoid aliasing."""
            values = np.fft.irfft(spectrum, 3 * mode_count, norm="forward")
            return derivative_factor * np.fft.rfft(values * values, norm="forward")[:, :mode_count]

        linear_term = -viscosity * self._wavenumbers**2 / self._step_count
        decay = np.exp(linear_term)
        half_decay = np.exp(linear_term / 2)
        half_weight, first_weight, middle_weight, last_weight = _compute_etdrk4_weights(linear_term)
        for _ in range(self._step_count):
            k1 = compute_nonlinear_term(u)
            midpoint = half_decay * u + half_weight * k1
            k2 = compute_nonlinear_term(midpoint)
            k3 = compute_nonlinear_term(half_decay * u + half_weight * k2)
            k4 = compute_nonlinear_term(half_decay * midpoint + half_weight * (2 * k3 - k1))
            u = decay * u + first_weight * k1 + middle_weight * (k2 + k3) + last_weight * k4
        return u


def _compute_etdrk4_weights(linear_term: np.ndarray) -> list[np.ndarray]:
    """Compute the four weights as means over a circle, which avoids cancellation near 0."""
    angles = np.pi * (np.arange(_CONTOUR_POINT_COUNT) + 0.5) / _CONTOUR_POINT_COUNT
    z = linear_term[..., None] + np.exp(1j * angles)
    exp_z = np.exp(z)
    z_cubed = z**3
    weights = [
        (np.exp(z / 2) - 1) / z,
        (exp_z * (4 - 3 * z + z**2) - 4 - z) / z_cubed,
        2 * (exp_z * (z - 2) + 2 + z) / z_cubed,
        (exp_z * (4 - z) - 4 - 3 * z - z**2) / z_cubed,
    ]
    return [weight.real.mean(-1) for weight in weights]
