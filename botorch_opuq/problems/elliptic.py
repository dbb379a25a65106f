"""The five elliptic problems of Winovich, Daneker, Lu and Lin (arXiv 2503.03178, section 3)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from scipy.fft import dstn, idstn
from scipy.stats import qmc
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.problems.random_field import GaussianField
from botorch_opuq.utils.validation import check_count

SOLUTION_STD = 0.5

# Poisson's equation is solved on a grid this many times finer than the output grid.
_REFINEMENT_FACTOR = 4

EllipticOperator: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps `u`, `|∇u|²` and `Δu` to the source `f`, elementwise."""


def compute_poisson_source(
    u: np.ndarray, squared_gradient: np.ndarray, laplacian: np.ndarray
) -> np.ndarray:
    """Compute `Δu`, as an `EllipticOperator`."""
    return laplacian


def compute_nonlinear_poisson_source(
    u: np.ndarray, squared_gradient: np.ndarray, laplacian: np.ndarray
) -> np.ndarray:
    """Compute `div((1 + u²) ∇u)`, as an `EllipticOperator`."""
    return (1 + u**2) * laplacian + 2 * u * squared_gradient


def compute_diffusion_reaction_source(
    u: np.ndarray, squared_gradient: np.ndarray, laplacian: np.ndarray
) -> np.ndarray:
    """Compute `Δu + u²`, as an `EllipticOperator`."""
    return laplacian + u**2


@dataclass(frozen=True)
class Elliptic:
    """`operator(u) = f` in the unit square or its inscribed disk, with `u = g` on the boundary.

    The solutions are manufactured: `u` is sampled, and `f` and `g` are computed from it. An input
    is `f` at scattered sensors, followed by `g` at evenly spaced boundary sensors.

    Attributes:
        operator: None selects Poisson's equation with `g = 0` on the square. Then `f` is sampled,
            `u` is solved for, and an input consists of `f` alone.
        disk: Whether the domain is the disk.
        size: The number of grid points along each axis of `domain`.
        sensors: The number of interior sensors.
        boundary_sensors: The number of boundary sensors.
    """

    operator: EllipticOperator | None = compute_poisson_source
    disk: bool = False
    size: int = 64
    sensors: int = 512
    boundary_sensors: int = 256

    def __post_init__(self) -> None:
        check_count(self.size, "size", minimum=4)
        check_count(self.sensors, "sensors", minimum=4)
        check_count(self.boundary_sensors, "boundary_sensors", minimum=4)
        if self.operator is None and self.disk:
            raise ValueError(
                "Expected disk=False with operator=None, got disk=True. Zero boundary values are "
                "supported only on the square."
            )

    @cached_property
    def domain(self) -> Domain:
        """The grid of a solution."""
        x = np.linspace(0, 1, self.size)
        mask = np.hypot(x[:, None] - 0.5, x - 0.5) <= 0.5 if self.disk else None
        return Domain.grid(x, x, mask=mask)

    @cached_property
    def interior_points(self) -> np.ndarray:
        """The `sensors x 2` coordinates at which `f` is evaluated."""
        first, second = qmc.Halton(2, rng=0).random(self.sensors).T
        if self.disk:
            return _convert_polar_coordinates(np.sqrt(first), second)
        return np.stack([first, second], 1)

    @cached_property
    def boundary_points(self) -> np.ndarray:
        """The `boundary_sensors x 2` coordinates at which `g` is evaluated."""
        perimeter_fraction = np.arange(self.boundary_sensors) / self.boundary_sensors
        if self.disk:
            return _convert_polar_coordinates(np.ones_like(perimeter_fraction), perimeter_fraction)
        x = np.interp(4 * perimeter_fraction, range(5), [0, 1, 1, 0, 0])
        y = np.interp(4 * perimeter_fraction, range(5), [0, 0, 1, 1, 0])
        return np.stack([x, y], 1)

    def draw(self, n: int, length: float, seed: int) -> tuple[Tensor, Tensor]:
        """Sample pairs of inputs and solutions.

        Args:
            n: The number of pairs.
            length: The length scale of the Gaussian field.
            seed: The seed of the random number generator.

        Returns:
            `n x p` inputs and `n x size x size` solutions, 0 where masked, in float64 on the CPU.
        """
        field = GaussianField(length, 2)
        weights = np.random.default_rng(seed).standard_normal((n, field.basis_size))
        if self.operator is None:
            inputs = weights @ field.evaluate_basis(self.interior_points)
            solution_basis = self._solve_basis_sources(field)
        else:
            weights *= SOLUTION_STD
            u, u_x, u_y, u_xx, u_yy = (
                weights @ field.evaluate_basis(self.interior_points, derivative_orders)
                for derivative_orders in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2))
            )
            source = self.operator(u, u_x**2 + u_y**2, u_xx + u_yy)
            inputs = np.hstack([source, weights @ field.evaluate_basis(self.boundary_points)])
            solution_basis = field.evaluate_basis(self.domain.coords.numpy().reshape(-1, 2))
        solutions = torch.from_numpy(weights @ solution_basis).view(n, self.size, self.size)
        if self.domain.mask is not None:
            solutions.mul_(self.domain.mask)
        return torch.from_numpy(inputs), solutions

    def _solve_basis_sources(self, field: GaussianField) -> np.ndarray:
        """Compute `basis_size x size²` solutions, with each basis function as the source."""
        fine_axis = np.linspace(0, 1, _REFINEMENT_FACTOR * (self.size - 1) + 1)
        axis_basis = field.evaluate_axis_basis(fine_axis)
        solutions = []
        for x_factor in axis_basis:
            fine_solutions = solve_poisson(x_factor[:, None] * axis_basis[:, None, :])
            solutions.append(
                fine_solutions[:, ::_REFINEMENT_FACTOR, ::_REFINEMENT_FACTOR].flatten()
            )
        return np.stack(solutions).reshape(field.basis_size, -1)


def solve_poisson(source: np.ndarray) -> np.ndarray:
    """Solve `Δu = f` on the unit square with `u = 0` on the boundary, to second order.

    Args:
        source: `... x k x k` values of `f` on a uniform grid that includes the boundary.

    Returns:
        `... x k x k` values of `u`.
    """
    cell_count = source.shape[-1] - 1
    wavenumbers = np.arange(1, cell_count)
    eigenvalues = (2 * cell_count * np.sin(np.pi * wavenumbers / (2 * cell_count))) ** 2
    source_spectrum = dstn(source[..., 1:-1, 1:-1], 1, axes=(-2, -1))
    solution_spectrum = source_spectrum / -(eigenvalues[:, None] + eigenvalues)
    solution = np.zeros_like(source)
    solution[..., 1:-1, 1:-1] = idstn(solution_spectrum, 1, axes=(-2, -1))
    return solution


def _convert_polar_coordinates(radius: np.ndarray, angle_fraction: np.ndarray) -> np.ndarray:
    """Map `k` radii and angles, both in [0, 1], to `k x 2` points of the inscribed disk."""
    angle = 2 * np.pi * angle_fraction
    return 0.5 + 0.5 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)


SETUPS = {
    "poisson-zero": Elliptic(None),
    "poisson-square": Elliptic(compute_poisson_source),
    "poisson-disk": Elliptic(compute_poisson_source, disk=True),
    "nonlinear-poisson": Elliptic(compute_nonlinear_poisson_source, disk=True),
    "diffusion-reaction": Elliptic(compute_diffusion_reaction_source, disk=True),
}
