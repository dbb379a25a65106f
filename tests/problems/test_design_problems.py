import numpy as np
import pytest
import torch
from scipy.integrate import quad, solve_ivp

from botorch_opuq import Domain
from botorch_opuq.problems import brusselator, environmental, two_peak


def test_two_peak_integral_and_maximum():
    theta = torch.tensor([-3.0, 1.0], dtype=torch.float64)
    exact = quad(lambda t: -2 * np.cos(3 * t) - np.cos(1) * np.exp(t * np.cos(1)), 0, 1)[0]
    assert two_peak.compute_position(theta).item() == pytest.approx(exact)
    quadrature_weights = Domain.grid(two_peak.get_times(theta)).weights
    assert (two_peak.velocity(theta) @ quadrature_weights).item() == pytest.approx(exact)
    maximum = two_peak.compute_position(theta.new_tensor(two_peak.MAXIMIZER))
    assert maximum.item() == pytest.approx(two_peak.MAXIMUM, abs=1e-11)


def test_spills_conserve_their_mass():
    domain = Domain.grid(np.linspace(-25, 25, 501), [15.0, 45.0])
    field = environmental.compute_concentration(
        torch.tensor([10, 0.07, 1.5, 30.1]).double(), domain
    )
    assert (0.1 * field.sum(0)).tolist() == pytest.approx([10, 20])


def test_brusselator_relaxes_to_its_steady_state():
    u, v = brusselator.compute_final_state(torch.tensor([2.0, 1.0, 1.0, 1.0]).double(), size=8)
    assert (u - 2).abs().max() < 1e-5
    assert (v - 0.5).abs().max() < 1e-5


def test_brusselator_matches_its_ode_in_the_limit_of_fast_diffusion():
    theta = torch.tensor([1.0, 3.0, 500.0, 500.0]).double()
    initial_state = brusselator.compute_final_state(theta, 2, duration=0).mean((1, 2))

    def compute_time_derivative(t, y):
        return [1 - 4 * y[0] + y[0] ** 2 * y[1], 3 * y[0] - y[0] ** 2 * y[1]]

    exact = solve_ivp(compute_time_derivative, (0, 2), initial_state, rtol=1e-10, atol=1e-12).y[
        :, -1
    ]
    state = brusselator.compute_final_state(theta, 2, duration=2)
    assert state[:, 0, 0].tolist() == pytest.approx(exact, rel=1e-4)
