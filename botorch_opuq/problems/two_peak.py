"""The two-peak problem of Winovich et al. (arXiv 2503.03178, section 4).

    u(t) = (1 + α) cos(αt) - cos β exp(t cos β),    t in [0, 1], α in [-7, 4], β in [0, 6]

The integral of u has a local maximum at α = -4.768 and its global one at α = 1.215, both at β = π.
`theta` is `... x 2` parameters (α, β), and curves are evaluated at 33 evenly spaced times.
"""

import math

import numpy as np
import torch
from torch import Tensor

TIME_COUNT = 33
BOUNDS = ((-7.0, 0.0), (4.0, 6.0))
MAXIMIZER = (1.2150499, math.pi)
MAXIMUM = 2.340987401563


def get_times(reference: Tensor) -> Tensor:
    """Return the 33 times, with the dtype and device of `reference`."""
    return torch.linspace(0, 1, TIME_COUNT, dtype=reference.dtype, device=reference.device)


def velocity(theta: Tensor | np.ndarray) -> Tensor:
    """Compute the `... x 33` values of u for `... x 2` parameters `theta`."""
    theta = torch.as_tensor(theta)  # A campaign on `BOUNDS` passes NumPy arrays.
    alpha = theta[..., :1]
    cos_beta = theta[..., 1:].cos()
    times = get_times(theta)
    return (1 + alpha) * (alpha * times).cos() - cos_beta * (cos_beta * times).exp()


def compute_initial_velocity(theta: Tensor) -> Tensor:
    """Compute the `... x 1` values of u(0), which the acceleration does not determine."""
    return 1 + theta[..., :1] - theta[..., 1:].cos()


def compute_sigmoid_acceleration(theta: Tensor) -> Tensor:
    """Compute the `... x 33` values of `sigmoid(u' / 2) - 1/2`, the paper's input function."""
    alpha = theta[..., :1]
    cos_beta = theta[..., 1:].cos()
    times = get_times(theta)
    oscillating_term = -(1 + alpha) * alpha * (alpha * times).sin()
    exponential_term = cos_beta.square() * (cos_beta * times).exp()
    return torch.sigmoid((oscillating_term - exponential_term) / 2) - 0.5


def compute_position(theta: Tensor) -> Tensor:
    """Compute the `...` exact integrals of u. The paper's closed form omits the final `+ 1`."""
    alpha = theta[..., 0]
    return (1 + alpha) * torch.sinc(alpha / math.pi) - theta[..., 1].cos().exp() + 1
