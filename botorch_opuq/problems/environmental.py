"""Two spills of a pollutant in a channel (Bliznyuk et al., 2008).

The parameters are the mass M of each spill, the diffusivity D, and the position L and time τ of
the second. The first is at position 0 and time 0.
"""

import math

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain

BOUNDS = ((7.0, 0.02, 0.01, 30.01), (13.0, 0.12, 3.0, 30.295))


def build_sensor_domain(size: int | None = None) -> Domain:
    """Build the grid of sensor positions and observation times.

    Args:
        size: The number of evenly spaced positions, and of times, over the standard ranges. None
            gives the standard 3 positions and 4 times.
    """
    with torch.device("cpu"):
        positions = torch.tensor([0, 1, 2.5]) if size is None else torch.linspace(0, 2.5, size)
        return Domain.grid(positions, torch.linspace(15, 60, size or 4))


def compute_concentration(theta: Tensor | np.ndarray, domain: Domain) -> Tensor:
    """Compute the concentration of the pollutant.

    Args:
        theta: `... x 4` parameters (M, D, L, τ).
        domain: The `positions x times` grid.

    Returns:
        `... x positions x times` concentrations.
    """
    theta = torch.as_tensor(theta)
    mass, diffusivity, spill_position, spill_time = theta[..., None, None].unbind(-3)
    positions, times = domain.coords.to(theta).unbind(-1)

    def compute_spill(distance: Tensor, elapsed_time: Tensor) -> Tensor:
        squared_width = 4 * diffusivity * elapsed_time
        return mass / (math.pi * squared_width).sqrt() * (-distance.square() / squared_width).exp()

    is_after_spill = times > spill_time
    elapsed_time = (times - spill_time).where(is_after_spill, 1)
    first_spill = compute_spill(positions, times)
    return first_spill + is_after_spill * compute_spill(positions - spill_position, elapsed_time)
