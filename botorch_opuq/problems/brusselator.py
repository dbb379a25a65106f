"""The Brusselator, a reaction-diffusion system that oscillates and forms patterns."""

import numpy as np
import torch
from scipy import ndimage
from scipy.integrate import RK45
from torch import Tensor

BOUNDS = ((0.1, 0.1, 0.01, 0.01), (5.0, 5.0, 5.0, 5.0))

_BORDER_WIDTH = 2
_INTERIOR_WEIGHT = 0.1


def compute_final_state(
    theta: Tensor | np.ndarray, size: int = 64, duration: float = 20.0, noise: float = 0.1
) -> Tensor:
    """Integrate the Brusselator on cells of unit size, with zero-flux boundaries.

        u_t = d₀ Δu + a - (b + 1) u + u² v,    v_t = d₁ Δv + b u - u² v

    The method is the five-point Laplacian with adaptive Runge-Kutta steps.

    Args:
        theta: The 4 parameters (a, b, d₀, d₁).
        size: The number of cells along each axis.
        duration: The final time.
        noise: The standard deviation of the fixed white noise that is added to `v` in the initial
            state `u = a`, `v = b / a`.

    Returns:
        The `2 x size x size` final state (u, v), with the dtype and device of `theta`.
    """
    theta = torch.as_tensor(theta)
    a, b, *diffusivities = theta.tolist()
    initial_state = np.full((2, size, size), a)
    initial_state[1] = b / a + noise * np.random.default_rng(0).standard_normal((size, size))

    def compute_time_derivative(_: float, flat_state: np.ndarray) -> np.ndarray:
        state = flat_state.reshape(initial_state.shape)
        derivative = ndimage.laplace(state, mode="nearest", axes=(1, 2))
        derivative *= np.reshape(diffusivities, (2, 1, 1))
        u, v = state
        conversion_rate = u * (u * v - b)
        derivative[0] += a - u + conversion_rate
        derivative[1] -= conversion_rate
        return derivative.ravel()

    solver = RK45(compute_time_derivative, 0, initial_state.ravel(), duration, rtol=1e-6, atol=1e-8)
    while solver.status == "running":
        if (message := solver.step()) is not None:
            raise RuntimeError(
                f"The Brusselator integration failed at theta={theta.tolist()}: {message}"
            )
    return torch.from_numpy(solver.y.reshape(initial_state.shape)).to(theta)


def compute_weighted_state(theta: Tensor | np.ndarray, size: int = 64) -> Tensor:
    """Compute the final state, weighted by 1 on the two outer rows and columns and 0.1 inside.

    Args:
        theta: The 4 parameters (a, b, d₀, d₁).
        size: The number of cells along each axis.

    Returns:
        The `2 x size x size` weighted state.
    """
    state = compute_final_state(theta, size)
    interior = slice(_BORDER_WIDTH, -_BORDER_WIDTH)
    state[:, interior, interior] *= _INTERIOR_WEIGHT
    return state
