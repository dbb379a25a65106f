import numpy as np
import pytest
import torch

from botorch_opuq.problems.burgers import Burgers


def compute_cole_hopf_solution(parameters, x):
    """Compute the exact state at t = 1, as a weighted mean of velocities over initial points."""
    viscosity = 10 ** parameters[0]
    cosines = parameters[1:5]
    sines = parameters[5:]
    k = np.arange(1, 5)
    displacements = np.linspace(-6, 6, 1201)
    phases = (x[:, None] - displacements)[..., None] * k
    potential = np.sin(phases) @ (cosines / k) - np.cos(phases) @ (sines / k)
    exponent = -(potential + displacements**2 / 2) / (2 * viscosity)
    weights = np.exp(exponent - exponent.max(1, keepdims=True))
    return weights @ displacements / weights.sum(1)


def compute_relative_error(problem, parameters):
    exact = compute_cole_hopf_solution(np.asarray(parameters), problem.domain.axes[0].numpy())
    u = problem.solve(problem.inputs(parameters)).numpy()
    return np.linalg.norm(u - exact) / np.linalg.norm(exact)


def test_convergence_is_fourth_order_in_time():
    step_counts = [32, 64, 128]
    parameters = [-1, 0.3, 0.2, 0, 0, 1, 0, 0, 0.1]
    problems = [Burgers(waves=4, cosines=True, steps=count) for count in step_counts]
    errors = [compute_relative_error(problem, parameters) for problem in problems]
    convergence_order = -np.polyfit(np.log(step_counts), np.log(errors), 1)[0]
    assert convergence_order == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("points", [9, 32, 128])
def test_the_steepest_fronts_match_cole_hopf_on_any_grid(points):
    problem = Burgers(points, waves=4, cosines=True)
    parameters = problem.sample(1000, seed=0)
    reynolds_numbers = parameters[:, 1:].norm(dim=1) / 10 ** parameters[:, 0]
    steepest_parameters = parameters[reynolds_numbers.topk(4).indices]
    assert max(compute_relative_error(problem, row) for row in steepest_parameters) < 2e-4


def test_most_samples_are_nearly_linear_and_some_are_not():
    problem = Burgers(waves=4, cosines=True)
    inputs = problem.inputs(problem.sample(200, seed=0))
    u = problem.solve(inputs)
    decay = torch.exp(-(10 ** inputs[:, 1, :1]) * torch.arange(65) ** 2)
    linear_solution = torch.fft.irfft(decay * torch.fft.rfft(inputs[:, 0]))
    relative_nonlinearity = (u - linear_solution).norm(dim=1) / u.norm(dim=1)
    assert relative_nonlinearity.median() < 0.15
    assert 0.05 < (relative_nonlinearity > 0.5).double().mean() < 0.25


def test_solution_is_galilean_invariant():
    problem = Burgers(waves=4, cosines=True)
    inputs = problem.inputs(problem.sample(2, seed=0))
    speed = 2 * np.pi / 16
    offset_inputs = inputs.clone()
    offset_inputs[:, 0] += speed
    expected = problem.solve(inputs).roll(8, -1) + speed
    torch.testing.assert_close(problem.solve(offset_inputs), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batched_solve_matches_individual_solves(dtype):
    problem = Burgers(waves=4, cosines=True)
    parameters = problem.sample(4, seed=0).to(dtype)
    inputs = problem.inputs(parameters)
    u = problem.solve(inputs)
    assert inputs.shape == (4, 2, 128)
    assert u.shape == (4, 128)
    assert u.dtype == dtype
    torch.testing.assert_close(u, torch.cat([problem.solve(row[None]) for row in inputs]))
    assert problem.inputs(parameters[None].to("meta")).shape == (1, 4, 2, 128)


def test_invalid_inputs_raise_descriptive_errors():
    problem = Burgers(waves=4, cosines=True)
    inputs = problem.inputs([[-1.5, 200, 0, 0, 0, 0, 0, 0, 0]])
    with pytest.raises(ValueError, match=r"n x 2 x 128, got shape \(1, 128\)"):
        problem.solve(inputs[:, 0])
    with pytest.raises(ValueError, match="constant log10 viscosity"):
        problem.solve(inputs.flip(1))
    with pytest.raises(ValueError, match="more steps"):
        problem.solve(inputs)
