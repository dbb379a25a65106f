import math
from unittest.mock import Mock

import pytest
import torch
from botorch.acquisition import PosteriorMean
from botorch.generation import gen
from botorch.models.deterministic import GenericDeterministicModel
from torch.testing import assert_close

import botorch_opuq as opuq
from botorch_opuq.optim.acquisition_optimizer import maximize_acquisition
from botorch_opuq.optim.gauss_newton import minimize_sum_of_squares
from botorch_opuq.search_space.space import as_search_space

BOUNDS = torch.tensor([[-2.0, -2.0, 7.0], [2.0, 2.0, 7.0]], dtype=torch.float64)
SPACE = as_search_space(BOUNDS)


def test_narrow_peak_near_a_local_search_center_is_found():
    peak = BOUNDS.new_tensor([0.5, -1.0, 7.0])

    def compute_value(X):
        return torch.exp(-((X - peak) / 1e-4).square().sum(-1, keepdim=True))

    acq_function = PosteriorMean(GenericDeterministicModel(compute_value))
    center = peak + BOUNDS.new_tensor([3e-4, 0, 0])
    candidates = maximize_acquisition(acq_function, SPACE, center[None])
    assert_close(candidates[0], peak, rtol=0, atol=1e-8)
    assert (compute_value(candidates)[:, 0].diff() <= 0).all()


def compute_rosenbrock_residuals(X):
    return torch.stack([10 * (X[:, 1] - X[:, 0] ** 2), 1 - X[:, 0]], 1)


def test_gauss_newton_minimizes_the_rosenbrock_function_with_a_fixed_parameter():
    initial_x = BOUNDS.new_tensor([0.0, 0.5, 7.0])
    minimizer = minimize_sum_of_squares(compute_rosenbrock_residuals, initial_x, SPACE)
    assert_close(minimizer, BOUNDS.new_tensor([1.0, 1.0, 7.0]), rtol=0, atol=1e-8)


def test_gauss_newton_stops_at_an_active_bound():
    bounds = BOUNDS.new_tensor([[-2.0, -2.0], [0.5, 2.0]])
    minimizer = minimize_sum_of_squares(
        compute_rosenbrock_residuals, bounds.new_zeros(2), as_search_space(bounds)
    )
    assert_close(minimizer, bounds.new_tensor([0.5, 0.25]), rtol=0, atol=1e-4)


def find_maximizer(function, space):
    model = GenericDeterministicModel(lambda X: function(X)[..., None])
    candidates = maximize_acquisition(PosteriorMean(model), space, space.sample(1))
    assert space.contains(candidates).all()
    return candidates[0].tolist()


def test_restarts_use_the_batched_solver(monkeypatch):
    monkeypatch.setattr(gen, "minimize_with_timeout", Mock(side_effect=AssertionError))
    assert find_maximizer(lambda X: -(X - 1).square().sum(-1), SPACE) == pytest.approx([1, 1, 7])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_maximum_on_a_nonlinear_constraint_is_reached(dtype):
    space = as_search_space(BOUNDS.to(dtype), [lambda x: 1e9 * (math.hypot(x[0], x[1]) - 1)])
    x = find_maximizer(lambda X: 3 * X[..., 0] + 4 * X[..., 1], space)
    assert 3 * x[0] + 4 * x[1] == pytest.approx(5, abs=1e-8 if dtype == torch.float64 else 1e-5)


@pytest.mark.parametrize("upper", [3, 9, 100_000])
@pytest.mark.parametrize("limit", [lambda p: p["x"] - 0.25, lambda p: p["x"] ** 2 - 0.0625])
def test_mixed_maximum_is_found(upper, limit):
    parameters = {
        "rate": opuq.Real(1e-9, 1, log=True),
        "x": opuq.Real(0, 1),
        "n": opuq.Integer(1, upper),
        "kind": opuq.Categorical(["a", "b", "c"]),
    }
    optimal_n = round(0.7 * upper)

    def compute_value(X):
        rate, x, n, kind = X.unbind(-1)
        return x + (kind == 1) - (rate.log10() + 7).square() - ((n - optimal_n) / upper).abs()

    maximizer = find_maximizer(compute_value, as_search_space(parameters, [limit]))
    assert maximizer == pytest.approx([1e-7, 0.25, optimal_n, 1], rel=1e-3)


def test_function_without_a_gradient_is_maximized():
    x = find_maximizer(lambda X: -(X.detach() - 0.3)[..., :2].abs().sum(-1), SPACE)
    assert x == pytest.approx([0.3, 0.3, 7], abs=1e-4)


def test_gauss_newton_stops_at_a_parameter_constraint():
    space = as_search_space(BOUNDS, [lambda x: x[0] ** 2 + x[1] ** 2 - 1])
    minimizer = minimize_sum_of_squares(compute_rosenbrock_residuals, BOUNDS.mean(0), space)
    angles = torch.linspace(0, 1, 1_000_001, dtype=torch.float64)
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    expected = circle[compute_rosenbrock_residuals(circle).norm(dim=1).argmin()]
    assert space.contains(minimizer[None])
    assert_close(minimizer[:2], expected, rtol=0, atol=1e-5)
