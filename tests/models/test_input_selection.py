"""The transforms and the relevance of the default model's parameters."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import botorch_opuq as opuq
from botorch_opuq.benchmarks.missing_values import PROBLEMS
from botorch_opuq.data.input_encoder import is_sampled_function
from botorch_opuq.data.parameter_transforms import apply_power_transform

TIMES = torch.linspace(0, 2, 21, dtype=torch.float64)


def simulate_curves(X):
    return (X[:, :1] * TIMES).sin() * (X[:, 1:2] * TIMES).cos()


def compute_relative_error(model, X, Y):
    return float((model.predict(X).mean - Y).norm() / Y.norm())


@pytest.fixture
def log_uniform_runs():
    """130 runs whose first parameter spans six decades, and acts through its logarithm."""
    features = 3 * torch.rand(130, 2, dtype=torch.float64) - 1
    X = torch.stack([100 ** features[:, 0], features[:, 1]], 1)
    return X, features, simulate_curves(features)


def test_power_transform_matches_its_closed_forms():
    values = torch.tensor([[1.0], [10.0], [1e4]], dtype=torch.float64)
    width = values.new_tensor(1e-8)
    logs, roots, identity = apply_power_transform(values, values.new_tensor([0, 0.5, 1]), width).T
    assert_close(logs - logs[0], values[:, 0].log())
    assert_close(roots / roots[0], values[:, 0].sqrt())
    assert_close(identity * width, values[:, 0])


def test_selected_logarithm_is_accurate_printed_and_stored(log_uniform_runs, tmp_path):
    X, features, Y = log_uniform_runs
    model = opuq.NLLDeepONet(X[:30], Y[:30]).fit()
    log_model = opuq.NLLDeepONet(features[:30], Y[:30]).fit()
    linear_model = opuq.NLLDeepONet(X[:30], Y[:30], input_transform=None).fit()
    error = compute_relative_error(model, X[30:], Y[30:])
    assert error < 1.5 * compute_relative_error(log_model, features[30:], Y[30:])
    assert error < 0.2 * compute_relative_error(linear_model, X[30:], Y[30:])
    assert "input_transform=None" in str(log_model)
    assert "input_transform=None" in str(linear_model)

    model.save(tmp_path / "model.opuq")
    loaded_model = opuq.load(tmp_path / "model.opuq")
    assert "input_transform={'x0': 'log'}" in str(loaded_model)
    outside_X = X.new_tensor([[0, 1], [-5, 1], [1e9, 1]])
    assert_close(loaded_model.predict(outside_X), model.predict(outside_X), rtol=0, atol=0)
    posterior = model.posterior(outside_X.requires_grad_())
    (gradient,) = torch.autograd.grad((posterior.mean + posterior.variance).sum(), outside_X)
    assert gradient.isfinite().all()
    assert (posterior.variance.mean(1) > 0.1 * Y.var(0).mean()).all()


def test_log_uniform_parameter_with_a_linear_effect_is_not_transformed(log_uniform_runs):
    X, _, _ = log_uniform_runs
    Y = simulate_curves(X / X.amax(0))
    assert "input_transform=None" in str(opuq.NLLDeepONet(X[:30], Y[:30]).fit())


def test_transform_is_fixed_by_name_after_a_categorical_parameter(log_uniform_runs, tmp_path):
    X, _, Y = log_uniform_runs
    columns = {"gas": ["H2", "N2", "O2"] * 4, "rate": X[:12, 0].tolist(), "b": X[:12, 1].tolist()}
    input_transform = {"rate": "sqrt", "b": None}
    opuq.NLLDeepONet(columns, Y[:12], input_transform=input_transform).save(tmp_path / "model.opuq")
    assert "input_transform={'rate': 'sqrt'}" in str(opuq.load(tmp_path / "model.opuq").fit())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_transform": "log10"}, "one of .* got 'log10'"),
        ({"input_transform": ["log"]}, "2 entries, one per parameter, got 1"),
        ({"input_transform": {"rate": "log"}}, r"\['x0', 'x1'\], got \['rate'\]"),
        ({"input_transform": "log", "network": opuq.DeepONet()}, "no effect"),
        ({"input_transform": "log", "input_map": torch.sin}, "function inputs"),
    ],
)
def test_invalid_input_transform_is_rejected(log_uniform_runs, options, message):
    X, _, Y = log_uniform_runs
    with pytest.raises(ValueError, match=message):
        opuq.NLLDeepONet(X, Y, **options)


@pytest.mark.parametrize("parameter_count", [12, 65])
def test_irrelevant_parameters_do_not_increase_the_error(parameter_count):
    X = 2 * torch.rand(180, parameter_count, dtype=torch.float64) - 1
    Y = simulate_curves(X)
    model = opuq.NLLDeepONet(X[:80], Y[:80]).fit()
    assert compute_relative_error(model, X[80:], Y[80:]) < 1e-3
    irrelevant_names = [f"x{index}" for index in range(2, parameter_count)]
    assert f"irrelevant_parameters={irrelevant_names}" in str(model)


@pytest.mark.parametrize("run_count", [30, 600])
def test_sampled_functions_are_distinguished_from_independent_parameters(run_count):
    increments = torch.randn(run_count, 100)
    assert not is_sampled_function(increments)
    assert is_sampled_function(increments.cumsum(1)[:, torch.randperm(100)])


def test_automatic_transform_is_rejected_where_it_harms_the_model():
    # The response is analytic on the unit square, where a square root is singular.
    simulate_epidemic = PROBLEMS["sir"].simulate_runs
    X = torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(50, dtype=torch.float64)
    test_X = np.random.default_rng(0).random((100, 2))
    Y = simulate_epidemic(X.numpy())
    errors = {}
    for transform in ("auto", "sqrt", None):
        mean = opuq.NLLDeepONet(X, Y, input_transform=transform).fit().predict_mean(test_X)
        errors[transform] = np.linalg.norm(mean.numpy() - simulate_epidemic(test_X))
    assert errors["auto"] < 3 * errors[None] < errors["sqrt"]
