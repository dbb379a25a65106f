import numpy as np
import pytest
import torch
from scipy.stats import qmc
from torch.testing import assert_close

from botorch_opuq import Domain
from botorch_opuq.fields.interpolation import check_inside_domain, compute_stencil


def evaluate_wave(points):
    return torch.sin(2 * torch.pi * points[..., 0] + 1) * torch.cos(3 * points[..., 1])


def build_disk_domain(size):
    axis = np.linspace(0, 1, size)
    return Domain.grid(axis, axis, mask=np.hypot(axis[:, None] - 0.5, axis - 0.5) <= 0.5)


DOMAIN_FACTORIES = {
    "uniform": lambda size: Domain.grid(np.linspace(0, 1, size), np.linspace(1, 0, size)),
    "graded": lambda size: Domain.grid(np.linspace(0, 1, size) ** 2, np.linspace(0, 1, size)),
    "periodic": lambda size: Domain.grid(
        np.arange(size) / size + 0.6, np.linspace(0, 1, size), periodic=(True, False)
    ),
    "masked": build_disk_domain,
    "scattered": lambda size: Domain.points(qmc.Halton(2, rng=0).random(size * size)),
}


def sample_interior_points():
    return 0.17 + 0.66 * torch.rand(300, 2, dtype=torch.float64)


def compute_circle_points(angles):
    return 0.5 + 0.5 * torch.stack([angles.cos(), angles.sin()], 1)


def compute_interpolation_errors(domain, function, points):
    return compute_stencil(domain, points).interpolate(function(domain.nodes)) - function(points)


@pytest.mark.parametrize(
    ("domain_name", "minimum_order"),
    [("uniform", 4.5), ("graded", 4.5), ("periodic", 4.5), ("masked", 3.5), ("scattered", 3.5)],
)
def test_convergence_order(domain_name, minimum_order):
    build_domain = DOMAIN_FACTORIES[domain_name]
    points = sample_interior_points()
    coarse_error = compute_interpolation_errors(build_domain(20), evaluate_wave, points).norm()
    fine_error = compute_interpolation_errors(build_domain(40), evaluate_wave, points).norm()
    assert (coarse_error / fine_error).log2() > minimum_order


@pytest.mark.parametrize("domain_name", DOMAIN_FACTORIES)
def test_interpolant_of_random_values_is_continuous_and_exact_at_nodes(domain_name):
    domain = DOMAIN_FACTORIES[domain_name](12)
    values = torch.randn(len(domain.nodes), dtype=torch.float64)
    nodal_values = compute_stencil(domain, domain.nodes).interpolate(values)
    assert_close(nodal_values, values, rtol=0, atol=1e-6)
    x = torch.linspace(0.3, 0.7, 4000, dtype=torch.float64)
    curve_values = compute_stencil(domain, torch.stack([x, x**2 + 0.2], 1)).interpolate(values)
    assert curve_values.diff().abs().max() < 0.02


def test_interpolation_with_a_time_axis_and_a_spatial_mask():
    def evaluate_field(points):
        return points[:, 0] ** 2 * evaluate_wave(points[:, 1:])

    disk = build_disk_domain(24)
    times = torch.linspace(0, 2, 6, dtype=torch.float64)
    domain = Domain.grid(times, *disk.axes, mask=disk.mask)
    points = torch.cat([2 * torch.rand(300, 1).double(), sample_interior_points()], 1)
    assert compute_interpolation_errors(domain, evaluate_field, points).abs().max() <= 2e-3


def test_interpolation_on_a_mask_boundary_and_along_a_curve():
    angles = torch.linspace(0, 2 * torch.pi, 201, dtype=torch.float64)[:-1]
    points = compute_circle_points(angles + 0.01)
    for domain in (build_disk_domain(40), Domain.points(compute_circle_points(angles))):
        check_inside_domain(domain, points)
        assert compute_interpolation_errors(domain, evaluate_wave, points).abs().max() <= 3e-3


@pytest.mark.parametrize(
    ("domain_name", "point", "function"),
    [
        ("uniform", (0.5, 1.01), check_inside_domain),
        ("masked", (0.02, 0.02), check_inside_domain),
        ("scattered", (1.5, 0.5), compute_stencil),
    ],
)
def test_points_outside_the_domain_raise_value_error(domain_name, point, function):
    domain = DOMAIN_FACTORIES[domain_name](20)
    with pytest.raises(ValueError, match="inside the domain"):
        function(domain, torch.tensor([point], dtype=torch.float64))
