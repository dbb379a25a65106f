"""Fitting with missing values, per-value variances and ragged observation points."""

from dataclasses import replace

import pytest
import torch
from torch import nan
from torch.testing import assert_close
from toy import DOMAIN, MODEL_CONFIGS, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.surrogates import run_completion

TIMES = torch.linspace(0, 1, 41, dtype=torch.float64)
TEST_X = torch.rand(200, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def simulate_curves(X):
    return (-2 * X[:, :1] * TIMES).exp() * ((4 + 8 * X[:, 1:]) * TIMES).sin()


def sample_runs(run_count):
    X = torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(run_count).double()
    return X, simulate_curves(X)


def compute_errors(model):
    """Return the absolute errors at `TEST_X`, and whether 2σ covers them."""
    mean, std = model.predict(TEST_X)
    errors = (mean - simulate_curves(TEST_X)).abs()
    return errors, (errors <= 2 * std + 1e-12).double()


@pytest.fixture(scope="module")
def complete_error():
    return compute_errors(opuq.NLLDeepONet(*sample_runs(24)).fit())[0].mean()


@pytest.mark.parametrize("batch_size", [64, 12])
def test_randomly_missing_values_cost_little(complete_error, batch_size, monkeypatch):
    constants = replace(run_completion._CONSTANTS, min_batch_size=batch_size, max_batch_values=1)
    monkeypatch.setattr(run_completion, "_CONSTANTS", constants)
    X, Y = sample_runs(24)
    model = opuq.NLLDeepONet(X, Y.where(torch.rand_like(Y) > 0.1, nan)).fit()
    errors, is_covered = compute_errors(model)
    assert errors.mean() < 1.5 * complete_error
    assert is_covered.mean() > 0.88


@pytest.mark.parametrize("is_same_column", [False, True])
def test_value_with_huge_variance_is_ignored(complete_error, is_same_column):
    X, Y = sample_runs(24)
    Yvar = torch.zeros_like(Y)
    Yvar[torch.arange(24), 20 if is_same_column else torch.randint(41, (24,))] = 1e6
    model = opuq.NLLDeepONet(X, Y + 10 * (Yvar > 0), Yvar).fit()
    assert compute_errors(model)[0].mean() < 1.5 * complete_error


def test_std_covers_tails_in_a_region_whose_runs_end_early(tmp_path):
    X, Y = sample_runs(32)
    Y[X[:, 1] > 0.6, 20:] = nan
    with torch.inference_mode():
        model = opuq.NLLDeepONet(X, Y).fit()
    in_region = TEST_X[:, 1] > 0.7
    assert compute_errors(model)[1][in_region, 20:].mean() > 0.88
    std = model.predict(TEST_X).std
    assert std[in_region, 30:].mean() > 5 * std[TEST_X[:, 1] < 0.4, 30:].mean()
    assert std[in_region, 30:].mean() > 5 * std[in_region, :10].mean()

    x = TEST_X[:, None].clone().requires_grad_()
    variance = model.subset_output([35]).posterior(x).variance
    assert_close(variance.flatten().sqrt(), std[:, 35])
    assert torch.autograd.grad(variance.sum(), x)[0].isfinite().all()
    assert_close(model.export().module()(TEST_X)[1], std)
    model.save(tmp_path / "model")
    assert_close(opuq.load(tmp_path / "model").predict(TEST_X).std, std, rtol=0, atol=0)


@pytest.mark.parametrize("run_count", [1, 2, 5])
def test_std_covers_columns_that_no_run_reaches(run_count):
    X, Y = sample_runs(run_count)
    for row in range(run_count):
        Y[row, 30 - 3 * row :] = nan
    model = opuq.NLLDeepONet(X, Y)
    with torch.device("meta"):
        model.fit()
    assert compute_errors(model)[1][:, 33:].mean() > 0.88
    assert_close(model.predict(X).mean[Y.isfinite()], Y[Y.isfinite()], rtol=0, atol=0.05)


def test_partial_runs_train_the_output_that_they_observed():
    X, Y = sample_runs(24)
    scalar = 1e3 * (5 * X[:, 0]).sin()
    outputs = {"curve": Y.clone(), "scalar": scalar, "absent": torch.full_like(scalar, nan)}
    outputs["curve"][:8] = nan
    mean, std = opuq.NLLDeepONet(X, outputs).fit().predict(X)
    assert_close(mean["scalar"], scalar, rtol=0, atol=10)
    assert ((mean["curve"] - Y).abs() <= 2 * std["curve"])[:8, 1:].double().mean() > 0.88
    assert std["absent"].min() > 1e3


@pytest.mark.parametrize("model_name", ["fno", "published", "deeponet-ensemble", "fno-dropout"])
def test_networks_train_on_partial_runs(model_name):
    X = sample_inputs(32)
    Y = simulate_fields(X)
    Y[:, 9:] = nan
    Y[torch.rand_like(Y) < 0.1] = nan
    config = replace(MODEL_CONFIGS[model_name], training=opuq.Adam(40, rate=1e-2))
    test_X = sample_inputs(100, seed=1)
    expected = simulate_fields(test_X)
    mean, std = opuq.OperatorModel.from_config(config, X, Y).fit().predict(test_X)
    assert (mean - expected)[:, :9].norm() < 0.2 * expected[:, :9].norm()
    assert ((mean - expected).abs() < 2 * std)[:, 9:].double().mean() > 0.88


@pytest.mark.parametrize(("run_count", "max_error"), [(5, 0.6), (80, 0.1)])
def test_train_at_accepts_gaps_variances_and_repeated_inputs(run_count, max_error):
    X = sample_inputs(run_count).repeat(4, 1)
    points = torch.rand(len(X), 2, dtype=torch.float64)
    Y = X[:, :1] * torch.sin(3 * points + X[:, 1:])
    Yvar = torch.full_like(Y, 1e-6)
    Y[::2, 0] = nan
    Y[::3, 1] = 50
    Yvar[::3, 1] = 1e6
    training = opuq.Adam(150, None, 2e-2, 0, precondition=True)
    model = opuq.NLLDeepONet(X, Y, Yvar, domain=DOMAIN, train_at=points, training=training).fit()
    test_X = sample_inputs(100, seed=1)
    report = opuq.diagnose(model, test_X, simulate_fields(test_X))
    assert report.relative_l2 < max_error
    assert report.coverage[1] > 0.85


def test_total_variance_without_uncertainty_is_zero():
    X = sample_inputs(4)
    config = MODEL_CONFIGS["plain"]
    model = opuq.OperatorModel.from_config(config, X, simulate_fields(X)).fit()
    assert model.compute_total_variance_process(X).variance.tolist() == [0] * 4
