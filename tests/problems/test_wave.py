import numpy as np
import pytest
import torch
from scipy.integrate import quad_vec
from scipy.special import j0

from botorch_opuq.problems.wave import Wave


@pytest.fixture(scope="module")
def problem():
    return Wave((17, 21), 5, cells=4)


def compute_free_space_solution(r, t, sharpness):
    """Compute the exact solution in the plane, as a Hankel transform."""

    def evaluate_integrand(k):
        return k / (2 * sharpness) * np.exp(-(k**2) / (4 * sharpness)) * np.cos(k * t) * j0(k * r)

    return quad_vec(evaluate_integrand, 0, 60, epsabs=1e-9)[0]


def test_convergence_is_third_order_before_the_first_reflection():
    cell_counts = [12, 18, 27, 40]
    problems = [Wave(times=2, duration=0.3, cells=count) for count in cell_counts]
    domain = problems[0].input_domain
    center = torch.tensor([-0.1, 0.05], dtype=torch.float64)
    radii = (domain.coords[domain.mask] - center).norm(dim=1).numpy()
    exact = compute_free_space_solution(radii, 0.3, 30)
    initial_state = problems[0].inputs([-0.1, 0.05, 30])
    solutions = [problem.solve(initial_state)[-1, domain.mask].numpy() for problem in problems]
    errors = [np.linalg.norm(solution - exact) for solution in solutions]
    assert -np.polyfit(np.log(cell_counts), np.log(errors), 1)[0] == pytest.approx(3, abs=0.25)
    assert errors[-1] < 2e-4 * np.linalg.norm(exact)


def test_the_default_mesh_agrees_with_a_finer_one_after_reflections():
    problem = Wave()
    initial_state = problem.inputs([[0.5, 0.5, 33]])
    u = problem.solve(initial_state)
    fine_solution = Wave(cells=40).solve(initial_state)
    assert u.shape == (1, *problem.domain.shape) == (1, 76, 128, 128)
    assert (u - fine_solution).norm() < 3e-3 * fine_solution.norm()
    assert (u[:, 0] - initial_state).norm() < 2e-3 * initial_state.norm()


def test_discrete_energy_is_conserved():
    problem = Wave((64, 64), 601, cells=6)
    initial_state = problem.inputs([0.3, -0.2, 30]).numpy()
    u = problem._integrate_state(problem._interpolate_to_mesh(initial_state))
    stencil = np.array([-1, 9, -45, 0, 45, -9, 1]) / 60 / 0.005
    u_t = np.lib.stride_tricks.sliding_window_view(u, 7, axis=1) @ stencil
    energy = problem._lumped_mass @ u_t**2 + (u * (problem._stiffness @ u)).sum(0)[3:-3]
    assert np.ptp(energy) < 1e-7 * energy[0]
    # The squared gradient of any Gaussian of unit height integrates to π.
    assert energy[0] == pytest.approx(np.pi, rel=0.05)


def test_a_constant_state_is_preserved_and_masked_values_are_ignored(problem):
    mask = problem.input_domain.mask
    u = problem.solve(torch.where(mask, 1.0, torch.nan))
    torch.testing.assert_close(u, problem.domain.mask.float())


def test_mask_has_the_area_and_extent_of_the_star():
    domain = Wave((201, 201), 2, cells=2).input_domain
    area = 5 * np.sin(2 * np.pi / 5)
    assert float(domain.weights.sum()) == pytest.approx(area, rel=0.01)
    assert float(domain.axes[0][domain.mask[:, 100]].min()) == pytest.approx(-1.618, abs=0.02)
    assert float(domain.axes[0][domain.mask[:, 100]].max()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batched_solve_matches_individual_solves_and_is_zero_where_masked(problem, dtype):
    initial_state = problem.inputs(problem.sample(3, seed=0).to(dtype))
    u = problem.solve(initial_state)
    assert u.dtype == dtype
    assert u.shape == (3, 5, 17, 21)
    torch.testing.assert_close(u, torch.cat([problem.solve(row[None]) for row in initial_state]))
    assert not initial_state[:, ~problem.input_domain.mask].any()
    assert not u[:, ~problem.domain.mask].any()


def test_inputs_are_differentiable_and_preserve_the_device(problem):
    parameters = problem.sample(2, seed=0)
    assert ((problem.bounds[0] <= parameters) & (parameters <= problem.bounds[1])).all()
    assert problem.inputs(parameters[None].to("meta")).shape == (1, 2, 17, 21)
    assert torch.autograd.gradcheck(problem.inputs, parameters[0].requires_grad_())


def test_invalid_arguments_raise_descriptive_errors(problem):
    with pytest.raises(ValueError, match=r"n x 17 x 21, got shape \(1, 21, 17\)"):
        problem.solve(torch.zeros(1, 21, 17))
    with pytest.raises(ValueError, match="cells"):
        Wave(cells=0)
