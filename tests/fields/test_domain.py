import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import botorch_opuq as opuq
from botorch_opuq import Domain


def integrate_function(domain, function):
    field = function(*domain.coords.unbind(-1))
    return opuq.Integral().evaluate(field[None], domain).item()


def estimate_convergence_order(errors, sizes):
    return -np.polyfit(np.log(sizes), np.log(errors), 1)[0]


def test_quadrature_on_uniform_grids_exceeds_seventh_order():
    sizes = [17, 25, 33]
    expected = (math.exp(3) - 1) / 3
    domains = [Domain.grid(np.linspace(0, 1, size)) for size in sizes]
    integrals = [integrate_function(domain, lambda t: (3 * t).exp()) for domain in domains]
    errors = [abs(integral - expected) for integral in integrals]
    assert estimate_convergence_order(errors, sizes) > 7
    assert errors[-1] < 1e-9


def test_quadrature_on_non_uniform_grids_has_fourth_order():
    sizes = [65, 129, 257]
    domains = [Domain.grid(np.linspace(0, 1, size) ** 1.5) for size in sizes]
    errors = [abs(integrate_function(domain, torch.exp) - math.e + 1) for domain in domains]
    assert estimate_convergence_order(errors, sizes) > 3.7


def test_trapezoid_rule_matches_numpy():
    axis = np.sort(np.random.default_rng(0).random(9))
    domain = Domain.grid(axis, quadrature="trapezoid")
    assert integrate_function(domain, torch.exp) == pytest.approx(np.trapezoid(np.exp(axis), axis))


@given(st.lists(st.integers(2, 12), min_size=1, max_size=3), st.booleans())
def test_quadrature_is_exact_for_linear_functions(sizes, descending):
    step = -1 if descending else 1
    domain = Domain.grid(*(np.linspace(1, 3, size)[::step] for size in sizes))
    expected = 2 * len(sizes) * 2 ** len(sizes)
    assert integrate_function(domain, lambda *coords: sum(coords)) == pytest.approx(expected)


def test_periodic_quadrature_has_spectral_accuracy():
    domain = Domain.grid(np.arange(16) * 2 * np.pi / 16, periodic=True)
    integral = integrate_function(domain, lambda x: x.cos().exp())
    assert integral == pytest.approx(2 * np.pi * np.i0(1), rel=1e-12)


def test_masked_quadrature_approximates_the_area_of_a_disk():
    axis = np.linspace(-1, 1, 201)
    domain = Domain.grid(axis, axis, mask=np.add.outer(axis**2, axis**2) <= 0.81)
    area = integrate_function(domain, lambda x, y: torch.ones_like(x))
    assert area == pytest.approx(0.81 * np.pi, rel=3e-3)


def test_point_value_reproduces_polynomials_on_a_grid():
    domain = Domain.grid(np.linspace(0, 1, 7), np.linspace(0, 2, 9) ** 2)
    x, y = domain.coords.unbind(-1)
    value = opuq.PointValue((0.37, 1.3)).evaluate((x**3 * y**2)[None], domain)
    assert value.item() == pytest.approx(0.37**3 * 1.3**2)


def test_point_value_reproduces_linear_functions_on_scattered_points():
    points = torch.rand(60, 2).double()
    field = points @ points.new_tensor([2, -3])
    value = opuq.PointValue((0.5, 0.4)).evaluate(field[None], Domain.points(points))
    assert value.item() == pytest.approx(-0.2)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Domain.grid([0, 1, 1]), "strictly monotonic"),
        (lambda: Domain.grid(np.zeros((3, 3))), "not a meshgrid"),
        (lambda: Domain.grid([0, np.nan]), "finite"),
        (lambda: Domain.grid([0, 1, 3], periodic=True), "evenly spaced"),
        (lambda: Domain.grid([0, 1], periodic=[True, False]), "one flag per axis"),
        (lambda: Domain.grid([0, 1], [0, 1, 2], mask=np.ones((3, 2))), "indexing='ij'"),
        (lambda: Domain.points(np.zeros((2, 40))), r"coords\.T"),
        (lambda: opuq.PointValue(2).evaluate([[0, 1]], Domain.grid([0, 1])), "inside the domain"),
    ],
)
def test_invalid_geometry_raises_value_error(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
