"""The default model at inputs that cross-validation of its training runs does not test."""

import pytest
import torch
from scipy.interpolate import RegularGridInterpolator
from torch.testing import assert_close

import botorch_opuq as opuq

TIMES = torch.linspace(0, 2, 21, dtype=torch.float64)


def simulate_curves(X):
    return (-X[:, :1] * TIMES).exp() * (2 * X[:, 1:] * TIMES).cos()


def sample_inputs(run_count):
    return 1 + torch.rand(run_count, 2, dtype=torch.float64)


def assert_std_matches_errors(model, X, Y):
    """Check that 2σ covers 85% of the errors, and that σ is less than 10 times their size."""
    mean, std = model.predict(X)
    assert ((mean - Y).abs() <= 2 * std + 1e-12).double().mean() > 0.85
    assert std.norm() < 10 * (mean - Y).norm()


@pytest.mark.parametrize(("offset", "scale"), [(1.5, 1), (300, 10), (0, 1e-9)])
def test_std_grows_along_a_constant_parameter_in_any_units(offset, scale):
    def convert_units(X):
        return torch.stack([X[:, 0], offset + scale * (X[:, 1] - 1.5)], 1)

    X = sample_inputs(20)
    X[:, 1] = 1.5
    model = opuq.NLLDeepONet(convert_units(X), simulate_curves(X)).fit()
    test_X = sample_inputs(100)
    assert_std_matches_errors(model, convert_units(test_X), simulate_curves(test_X))
    assert model.predict(convert_units(X).float()).std.max() < 1e-3


def test_std_grows_beyond_linear_data_and_conditioning_reduces_it():
    def simulate_saturation(X):
        return X[:, :1].clamp_max(2) * (3 * TIMES).sin() + X[:, 1:] * TIMES

    X = sample_inputs(30)
    model = opuq.NLLDeepONet(X, simulate_saturation(X)).fit()
    test_X = sample_inputs(100) + X.new_tensor([1.2, 0])
    assert_std_matches_errors(model, test_X, simulate_saturation(test_X))
    assert model.predict(sample_inputs(100)).std.median() < 1e-5

    process = model.surrogate.gp.evaluate_at(test_X)
    assert_close(process.covariance.diagonal(), process.variance)
    assert torch.linalg.eigvalsh(process.covariance)[0] > -1e-9 * process.variance.max()
    conditioned_model = model.condition_on_observations(test_X[:1], simulate_saturation(test_X[:1]))
    assert_close(conditioned_model.predict(test_X[:1]).mean, simulate_saturation(test_X[:1]))


def test_std_grows_outside_the_span_of_the_input_functions():
    grid = torch.linspace(0, 1, 40, dtype=torch.float64)
    basis = (torch.pi * torch.arange(1, 11)[:, None] * grid).sin()
    X = torch.randn(130, 5, dtype=torch.float64) @ basis[:5]
    model = opuq.NLLDeepONet(X[:30], X[:30] * (1 + grid), input_domain=opuq.Domain.grid(grid)).fit()
    assert model.predict(X[30:]).std.max() < 1e-3
    test_X = X[30:] + 0.4 * torch.randn(100, 5, dtype=torch.float64) @ basis[5:]
    assert_std_matches_errors(model, test_X, test_X * (1 + grid))


@pytest.mark.parametrize("level_counts", [(9, 3), (3, 9), (3, 3), (9, 2), (2, 2)])
def test_factorial_design_matches_multilinear_interpolation(level_counts):
    levels = [torch.linspace(1, 2, count, dtype=torch.float64) for count in level_counts]
    X = torch.cartesian_prod(*levels)
    Y = simulate_curves(X)
    test_X = sample_inputs(200)
    expected = simulate_curves(test_X)
    interpolator = RegularGridInterpolator(levels, Y.unflatten(0, level_counts).numpy())
    baseline_error = (torch.as_tensor(interpolator(test_X.numpy())) - expected).norm()
    model = opuq.NLLDeepONet(X, Y).fit()
    # Two levels show no curvature, so no model can improve on the baseline.
    tolerance = 1.03 if 2 in level_counts else 1
    assert (model.predict(test_X).mean - expected).norm() < tolerance * baseline_error
    assert_std_matches_errors(model, test_X, expected)
    assert model.predict(X).std.max() < 0.25 * model.predict(test_X).std.max()
