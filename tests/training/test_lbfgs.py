import numpy as np
import pytest
import torch
from scipy import optimize
from torch.testing import assert_close

from botorch_opuq.training.lbfgs import minimize_lbfgs

ROSENBROCK_INITIAL_POINTS = torch.tensor(
    [[-1.2, 1.0, 0.5], [0.0, 0.0, 0.0], [2.0, -1.0, 2.0]], dtype=torch.float64
)


def run_lbfgs(compute_losses, initial_points, step_count):
    """Return the final `b x p` points. Only finite losses contribute to the gradient."""
    points = initial_points.clone()

    def evaluate_points():
        losses = compute_losses(points)
        return losses, losses[losses.isfinite()].sum()

    minimize_lbfgs(evaluate_points, [points], step_count)
    return points


def compute_rosenbrock(points):
    valley_distance = points[:, 1:] - points[:, :-1].square()
    return (100 * valley_distance.square() + (1 - points[:, :-1]).square()).sum(1)


@pytest.mark.parametrize("variable_count", [1, 6, 30])
def test_quadratics_reach_their_closed_form_minima(variable_count):
    rotations = torch.linalg.qr(torch.randn(4, variable_count, variable_count).double()).Q
    eigenvalues = torch.logspace(0, 2, variable_count, dtype=torch.float64)
    hessians = rotations * eigenvalues @ rotations.mT
    linear_terms = 3 * torch.randn(4, variable_count).double()

    def compute_losses(points):
        quadratic_terms = torch.einsum("bi,bij,bj->b", points, hessians, points) / 2
        return quadratic_terms - (linear_terms * points).sum(1)

    # Gradient descent contracts by at best 99/101 per step, so it would need about 600 steps.
    points = run_lbfgs(compute_losses, torch.zeros_like(linear_terms), step_count=100)
    assert_close(points, torch.linalg.solve(hessians, linear_terms), rtol=0, atol=1e-5)


def test_rosenbrock_minima_match_scipy():
    points = run_lbfgs(compute_rosenbrock, ROSENBROCK_INITIAL_POINTS, step_count=100)
    for point, initial_point in zip(points, ROSENBROCK_INITIAL_POINTS.numpy(), strict=True):
        expected = optimize.minimize(
            optimize.rosen, initial_point, jac=optimize.rosen_der, method="L-BFGS-B", tol=1e-14
        )
        np.testing.assert_allclose(point.numpy(), expected.x, rtol=0, atol=1e-5)


def test_each_problem_follows_the_same_iterates_as_without_the_batch():
    """Stop before convergence, with loss scales that need different step sizes."""
    scales = torch.tensor([1e-3, 1.0, 1e3], dtype=torch.float64)

    def optimize_problems(rows):
        def compute_losses(points):
            return scales[rows] * compute_rosenbrock(points)

        return run_lbfgs(compute_losses, ROSENBROCK_INITIAL_POINTS[rows], step_count=12)

    batched = optimize_problems([0, 1, 2])
    individual = torch.cat([optimize_problems([row]) for row in range(3)])
    assert_close(batched, individual, rtol=0, atol=1e-9)
    assert (compute_rosenbrock(batched) > 1e-3).all()
    assert (compute_rosenbrock(batched) < compute_rosenbrock(ROSENBROCK_INITIAL_POINTS)).all()


def test_losses_never_increase():
    iterates = [
        run_lbfgs(compute_rosenbrock, ROSENBROCK_INITIAL_POINTS, step_count)
        for step_count in range(15)
    ]
    assert torch.equal(iterates[0], ROSENBROCK_INITIAL_POINTS)
    losses = torch.stack([compute_rosenbrock(points) for points in iterates])
    assert (losses.diff(dim=0) <= 0).all()


def test_steps_into_an_infinite_loss_are_rejected():
    """`rate * x - log x` is undefined for `x <= 0`, and is minimal at `1 / rate`."""
    rates = torch.tensor([100.0, 0.5], dtype=torch.float64)
    is_infinite = []

    def compute_losses(points):
        x = points[:, 0]
        losses = (rates * x - x.log()).where(x > 0, torch.inf)
        is_infinite.append(bool(losses[0].isinf()))
        return losses

    points = run_lbfgs(compute_losses, torch.ones(2, 1, dtype=torch.float64), step_count=60)
    assert any(is_infinite)
    assert_close(points[:, 0], 1 / rates, rtol=1e-4, atol=0)


def test_a_problem_that_is_infinite_everywhere_does_not_move_or_affect_others():
    offsets = torch.tensor([0, torch.inf, 0], dtype=torch.float64)

    def compute_losses(points):
        return compute_rosenbrock(points) + offsets

    points = run_lbfgs(compute_losses, ROSENBROCK_INITIAL_POINTS, step_count=12)
    expected = run_lbfgs(compute_rosenbrock, ROSENBROCK_INITIAL_POINTS, step_count=12)
    expected[1] = ROSENBROCK_INITIAL_POINTS[1]
    assert torch.equal(points, expected)


def test_several_tensors_are_updated_in_place():
    matrices = torch.zeros(2, 3, 2)
    unused = torch.ones(2, 4)
    targets = torch.randn(2, 3, 2)

    def compute_losses():
        losses = (matrices - targets).square().sum((1, 2))
        return losses, losses.sum()

    with torch.no_grad():
        minimize_lbfgs(compute_losses, [torch.empty(2, 0), unused, matrices], step_count=10)
    assert_close(matrices, targets)
    assert torch.equal(unused, torch.ones(2, 4))
    assert not matrices.requires_grad
