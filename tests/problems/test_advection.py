import pickle

import numpy as np
import pytest
import torch

from botorch_opuq.problems.advection import Advection


@pytest.fixture(scope="module")
def problem():
    return Advection((13, 9), 6)


def estimate_convergence_order(sizes, errors):
    return -np.polyfit(np.log(sizes), np.log(errors), 1)[0]


def compute_steady_state_error(cell_count):
    """Compute the relative error for u = sin(πx) cos(πy), which meets every boundary condition."""
    problem = Advection((3 * cell_count // 2 + 1, cell_count + 1), 2, duration=6.0, max_step=0.04)
    x, y = problem.input_domain.coords.numpy().transpose(2, 0, 1)
    oscillation = np.cos(1.1 - x) * np.sin(4 * np.pi * x)
    u = np.sin(np.pi * x) * np.cos(np.pi * y)
    u_x = np.pi * np.cos(np.pi * x) * np.cos(np.pi * y)
    u_y = -np.pi * np.sin(np.pi * x) * np.sin(np.pi * y)
    velocity_x = (1 + x) * np.sqrt(0.81 - 0.5625 * oscillation**2)
    velocity_y = -0.9 * oscillation
    f = 0.02 * np.pi**2 * u + velocity_x * u_x + velocity_y * u_y
    return np.linalg.norm(problem.solve(f)[-1].numpy() - u) / np.linalg.norm(u)


def test_convergence_is_second_order_in_space():
    cell_counts = [64, 96, 128]
    errors = [compute_steady_state_error(cell_count) for cell_count in cell_counts]
    assert estimate_convergence_order(cell_counts, errors) == pytest.approx(2, abs=0.25)
    assert errors[-1] < 2e-3


def test_convergence_is_second_order_in_time():
    def compute_final_state(step_count):
        problem = Advection((30, 20), 2, max_step=0.7 / step_count)
        return problem.solve(problem.inputs(problem.sample(1, seed=0)))[0, -1]

    step_counts = [35, 70, 140]
    reference = compute_final_state(2240)
    errors = [(compute_final_state(step_count) - reference).norm() for step_count in step_counts]
    assert estimate_convergence_order(step_counts, errors) == pytest.approx(2, abs=0.1)


def test_uniform_forcing_gives_the_elapsed_time_far_from_the_inflow():
    problem = Advection((30, 20), 4, duration=0.15)
    downstream = problem.solve(torch.ones(30, 20, dtype=torch.float64))[:, 22:]
    expected = problem.domain.axes[0][:, None, None].expand_as(downstream)
    torch.testing.assert_close(downstream, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("grid", [(30, 20), (60, 40)])
def test_a_narrow_source_does_not_undershoot(grid):
    problem = Advection(grid)
    parameters = problem.sample(8, seed=0)
    parameters[:, 2:] = torch.tensor([50, 50, 0.075])
    u = problem.solve(problem.inputs(parameters)).flatten(1)
    assert (u.amin(1) > -0.01 * u.amax(1)).all()


def test_default_shapes_and_known_values():
    problem = Advection()
    x, y = problem.input_domain.axes
    f = problem.inputs(x.new_tensor([x[10], y[20], x[30], y[20], 0.1]))
    assert f[10, 20] == pytest.approx(85 * (1 - np.exp(-float(x[20]) / 0.1)))
    assert f[30, 20] == pytest.approx(-f[10, 20])
    u = problem.solve(f[None])
    assert u.shape == (1, *problem.domain.shape) == (1, 36, 60, 40)
    assert not u[:, 0].any()
    assert not u[:, :, 0].any()


def test_samples_are_seeded_and_inside_the_bounds(problem):
    parameters = problem.sample(50, seed=1)
    assert torch.equal(parameters, problem.sample(50, seed=1))
    assert not torch.equal(parameters, problem.sample(50, seed=2))
    assert ((problem.bounds[0] <= parameters) & (parameters <= problem.bounds[1])).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batched_solve_matches_individual_solves(problem, dtype):
    f = problem.inputs(problem.sample(40, seed=0).to(dtype).reshape(2, 20, 5))
    u = problem.solve(f)
    assert u.dtype == dtype
    assert u.shape == (2, 20, 6, 13, 9)
    individual_solutions = torch.cat([problem.solve(row[None]) for row in f.flatten(0, 1)])
    torch.testing.assert_close(u.flatten(0, 1), individual_solutions)
    assert problem.solve(f[0, :0]).shape == (0, 6, 13, 9)


def test_inputs_are_differentiable_even_with_a_centre_on_a_grid_point(problem):
    assert torch.autograd.gradcheck(problem.inputs, problem.sample(1, seed=0).requires_grad_())
    parameters = torch.tensor([0.5, 0.5, 0.25, 0.25, 0.1], requires_grad=True)
    problem.inputs(parameters).square().sum().backward()
    assert parameters.grad.isfinite().all()


def test_inputs_preserve_the_device(problem):
    assert problem.inputs(problem.sample(2, seed=0).to("meta")).is_meta


def test_problem_can_be_pickled_after_solving(problem):
    f = problem.inputs(problem.sample(2, seed=0))
    u = problem.solve(f)
    assert torch.equal(pickle.loads(pickle.dumps(problem)).solve(f), u)


def test_invalid_arguments_raise_descriptive_errors(problem):
    with pytest.raises(ValueError, match=r"n x 13 x 9, got shape \(2, 5\)"):
        problem.solve(problem.sample(2, seed=0))
    with pytest.raises(ValueError, match="n x 5"):
        problem.inputs(torch.zeros(2, 4))
    with pytest.raises(ValueError, match="finite"):
        problem.solve(torch.full((1, 13, 9), torch.nan))
    with pytest.raises(ValueError, match="pair of sizes"):
        Advection((30, 20, 36))
    with pytest.raises(ValueError, match="duration"):
        Advection(duration=0)
    with pytest.raises(ValueError, match="max_step"):
        Advection(max_step=0)
