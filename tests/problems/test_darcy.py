import numpy as np
import pytest
import torch

from botorch_opuq.problems.darcy import Darcy


def compute_exact_solution(x, y, slope):
    """Compute the solution for log a = slope * x, as a sine series in y."""
    k = np.pi * np.arange(1, 2000, 2)[:, None]
    root = np.sqrt(slope**2 / 4 + k**2)
    growth_rate = root - slope / 2
    decay_rate = -root - slope / 2
    determinant = 1 - np.exp(-growth_rate) * np.exp(decay_rate)
    right_weight = (np.exp(-slope) - np.exp(decay_rate)) / determinant
    left_weight = 1 - right_weight * np.exp(-growth_rate)
    profile = (
        np.exp(-slope * x)
        - right_weight * np.exp(growth_rate * (x - 1))
        - left_weight * np.exp(decay_rate * x)
    )
    return (4 / k**3 * profile).T @ np.sin(k * y)


def compute_relative_error(cell_count):
    problem = Darcy((3 * cell_count // 2 + 1, cell_count + 1))
    x, y = (axis.numpy() for axis in problem.domain.axes)
    exact = compute_exact_solution(x, y, slope=3)
    u = problem.solve(3 * problem.domain.coords[..., 0]).numpy()
    return np.linalg.norm(u - exact) / np.linalg.norm(exact)


def test_convergence_is_second_order_with_a_varying_coefficient():
    cell_counts = [16, 32, 64]
    errors = [compute_relative_error(cell_count) for cell_count in cell_counts]
    assert -np.polyfit(np.log(cell_counts), np.log(errors), 1)[0] == pytest.approx(2, abs=0.1)
    assert errors[-1] < 1e-3


def test_samples_vary_in_amplitude_and_do_not_depend_on_the_grid():
    coarse = Darcy((17, 17))
    fine = Darcy((33, 33))
    log_a = fine.inputs(fine.sample(1000, seed=0))
    torch.testing.assert_close(coarse.inputs(coarse.sample(1000, seed=0)), log_a[:, ::2, ::2])
    variance = (log_a**2 * fine.domain.weights).sum((1, 2))
    assert float(variance.mean()) == pytest.approx((1.5**2 - 0.1**2) / (2 * np.log(15)), rel=0.15)
    assert variance.quantile(0.9) > 25 * variance.quantile(0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batched_solve_matches_individual_solves_and_is_zero_on_the_boundary(dtype):
    problem = Darcy()
    parameters = problem.sample(3, seed=0).to(dtype)
    log_a = problem.inputs(parameters)
    u = problem.solve(log_a)
    assert u.shape == log_a.shape == (3, 32, 32)
    assert u.dtype == dtype
    torch.testing.assert_close(u, torch.cat([problem.solve(row[None]) for row in log_a]))
    assert (u[:, 1:-1, 1:-1] > 0).all()
    assert not u[:, [0, -1]].any()
    assert not u[:, :, [0, -1]].any()
    assert problem.inputs(parameters[None].to("meta")).shape == (1, 3, 32, 32)


def test_a_wrong_shape_raises_a_descriptive_error():
    with pytest.raises(ValueError, match=r"n x 8 x 8, got shape \(2, 64\)"):
        Darcy((8, 8)).solve(torch.zeros(2, 64))
