from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.interpolate import RectBivariateSpline

from botorch_opuq.problems.elliptic import SETUPS, solve_poisson
from botorch_opuq.problems.random_field import GaussianField
from botorch_opuq.problems.reaction import Reaction


@pytest.mark.parametrize(("length", "dim"), [(1e-3, 1), (0.13, 2), (0.37, 2)])
def test_field_has_the_squared_exponential_covariance(length, dim):
    points = np.random.default_rng(0).random((200, dim))
    basis = GaussianField(length, dim).evaluate_basis(points)
    squared_distances = ((points[:, None] - points) ** 2).sum(2)
    np.testing.assert_allclose(
        basis.T @ basis, np.exp(-squared_distances / 2 / length**2), atol=1e-7
    )


@pytest.mark.parametrize("name", SETUPS)
def test_data_satisfies_its_equation(name):
    """Differentiate splines of the solution, using `div((1 + u²) ∇u) = Δ(u + u³ / 3)`."""
    problem = replace(SETUPS[name], disk=False, size=81)
    X, Y = problem.draw(1, 0.2, seed=0)
    inputs = X[0].numpy()
    u = Y[0].numpy()
    x = np.linspace(0, 1, 81)
    solution_spline = RectBivariateSpline(x, x, u, kx=5, ky=5)
    potential = u + u**3 / 3 if name == "nonlinear-poisson" else u
    potential_spline = RectBivariateSpline(x, x, potential, kx=5, ky=5)
    is_far_from_boundary = abs(problem.interior_points - 0.5).max(1) < 0.45
    points = problem.interior_points[is_far_from_boundary].T
    expected_source = potential_spline.ev(*points, dx=2) + potential_spline.ev(*points, dy=2)
    if name == "diffusion-reaction":
        expected_source += solution_spline.ev(*points) ** 2
    tolerance = 3e-4 * abs(expected_source).max()
    np.testing.assert_allclose(inputs[:512][is_far_from_boundary], expected_source, atol=tolerance)
    boundary_values = solution_spline.ev(*problem.boundary_points.T)
    expected_boundary_values = 0 if name == "poisson-zero" else inputs[512:]
    np.testing.assert_allclose(boundary_values, expected_boundary_values, atol=1e-6)


def test_disk_sensors_lie_in_and_on_the_circle():
    disk = SETUPS["poisson-disk"]
    assert np.hypot(*(disk.interior_points - 0.5).T).max() < 0.5
    np.testing.assert_allclose(np.hypot(*(disk.boundary_points - 0.5).T), 0.5)


def test_poisson_solver_is_second_order():
    def compute_max_error(size):
        x, y = np.meshgrid(*[np.linspace(0, 1, size)] * 2, indexing="ij")
        u = x * (1 - x) * np.sin(2 * np.pi * y)
        return abs(solve_poisson(-2 * np.sin(2 * np.pi * y) - 4 * np.pi**2 * u) - u).max()

    assert np.log2(compute_max_error(17) / compute_max_error(33)) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_reaction_solver_is_second_order(rate):
    """The reference is the closed form if `rate` is 0, and a fine grid otherwise."""

    def compute_final_midpoint_value(cell_count):
        problem = Reaction(0.2, cell_count + 1, cell_count + 1, diffusion=0.1, rate=rate)
        source = torch.sin(torch.pi * problem.input_domain.axes[0])
        return problem.solve(source)[-1, cell_count // 2]

    expected = (
        compute_final_midpoint_value(512)
        if rate
        else (1 - np.exp(-0.1 * np.pi**2)) / (0.1 * np.pi**2)
    )
    error_ratio = (compute_final_midpoint_value(16) - expected) / (
        compute_final_midpoint_value(32) - expected
    )
    assert error_ratio.log2() == pytest.approx(2, abs=0.15)
