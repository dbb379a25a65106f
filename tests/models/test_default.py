"""The default DeepONet against closed forms and held-out data."""

from dataclasses import replace

import pytest
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.optim import optimize_acqf_discrete
from torch.testing import assert_close
from toy import DOMAIN, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.analysis.metrics import Metrics
from botorch_opuq.gp import deep_kernel_gp
from botorch_opuq.problems import two_peak
from botorch_opuq.problems.elliptic import SETUPS


def compute_metrics(model, X, Y):
    return Metrics.from_predictions([(Y, *model.predict(X))])


def sample_two_peak_runs(run_count, seed):
    lower, upper = torch.tensor(two_peak.BOUNDS).double()
    unit_inputs = torch.rand(run_count, 2, generator=torch.Generator().manual_seed(seed))
    X = lower.lerp(upper, unit_inputs.double())
    return X, two_peak.velocity(X)


def test_model_without_stationary_terms_is_bayesian_linear_regression():
    """That kernel has explicit features, whose weights have a standard normal prior."""
    X = sample_inputs(30)
    new_X = sample_inputs(3, seed=1)
    test_X = sample_inputs(5, seed=2)
    network = opuq.PODDeepONet(rbf=False, matern=False)
    model = opuq.NLLDeepONet(
        X, simulate_fields(X), 1e-4, network=network, uncertainty=opuq.NLL(head=False)
    ).fit()
    surrogate = model.surrogate
    gp = surrogate.gp

    def compute_features(inputs):
        process = gp.evaluate_at(inputs)
        intercept = process.hyperparameters.constant.sqrt().expand(len(inputs), 1)
        linear_features = process.hyperparameters.linear.sqrt() * process.scaled_inputs
        return torch.cat([intercept, linear_features, process.embedding.features], 1)

    def predict_by_regression(train_X):
        noise_variance = gp.noise_variance + gp.nugget
        features = compute_features(train_X)
        test_features = compute_features(test_X)
        precision = torch.eye(features.shape[1]) + features.T @ features / noise_variance
        covariance = torch.linalg.inv(precision)
        targets = simulate_fields(train_X) - surrogate.center
        weights = covariance @ features.T @ targets / noise_variance
        latent_variance = ((test_features @ covariance) * test_features).sum(1) + gp.nugget
        variance = latent_variance[:, None] * surrogate.error_modes.square().sum(0)
        return surrogate.center + test_features @ weights, variance

    conditioned_model = model.condition_on_observations(new_X, simulate_fields(new_X))
    for fitted_model, train_X in [(model, X), (conditioned_model, torch.cat([X, new_X]))]:
        mean, variance = predict_by_regression(train_X)
        assert_close(fitted_model.posterior(test_X).mean, mean, rtol=0, atol=1e-6)
        assert_close(fitted_model.posterior(test_X).variance, variance, rtol=1e-4, atol=0)


def test_two_std_coverage_of_held_out_errors_is_near_nominal():
    test_runs = sample_two_peak_runs(300, seed=99)
    models = [opuq.NLLDeepONet(*sample_two_peak_runs(60, seed)).fit(seed) for seed in range(16)]
    coverages = [compute_metrics(model, *test_runs).coverage[1] for model in models]
    assert 0.88 < sum(coverages) / len(coverages) < 0.99


def test_many_noise_free_runs_give_median_error_below_1e_5():
    X, Y = sample_two_peak_runs(200, seed=99)
    errors = opuq.NLLDeepONet(*sample_two_peak_runs(300, seed=0)).fit().predict(X).mean - Y
    assert errors.norm(dim=1).median() < 1e-5


def test_std_grows_away_from_training_inputs():
    X = sample_inputs(60)
    X = X[X[:, 1] < 1.5]
    test_X = sample_inputs(200, seed=1)
    is_extrapolation = test_X[:, 1] > 1.5
    std = opuq.NLLDeepONet(X, simulate_fields(X)).fit().predict(test_X).std.mean(1)
    assert std[is_extrapolation].median() > 10 * std[~is_extrapolation].median()


def test_noise_is_inferred_and_excluded_from_std():
    X = sample_inputs(60)
    test_X = sample_inputs(200, seed=1)
    model = opuq.NLLDeepONet(X, simulate_fields(X) + 0.05 * torch.randn(60, 12)).fit()
    metrics = compute_metrics(model, test_X, simulate_fields(test_X))
    assert model.noise_std.mean().item() == pytest.approx(0.05, rel=0.15)
    assert metrics.mse**0.5 < 0.025
    assert 0.88 < metrics.coverage[1] < 0.99
    assert opuq.NLLDeepONet(X, simulate_fields(X)).fit().noise_std.max() < 1e-8


def test_linear_operator_is_learnt_exactly_and_extrapolates_to_rougher_inputs():
    matrix = torch.randn(80, 30).double()
    input_stds = 0.8 ** torch.arange(80)
    X = torch.randn(120, 80).double() * input_stds
    rough_X = torch.randn(50, 80).double() * input_stds**0.3
    test_X = torch.randn(50, 80).double() * input_stds
    model = opuq.NLLDeepONet(X, X @ matrix, input_domain=opuq.Domain.grid(range(80))).fit()
    assert compute_metrics(model, test_X, test_X @ matrix).relative_l2 < 1e-3
    rough_metrics = compute_metrics(model, rough_X, rough_X @ matrix)
    assert rough_metrics.relative_l2 < 0.1
    assert 0.85 < rough_metrics.coverage[1] < 0.995


def test_more_runs_than_inducing_points_use_the_sparse_solver(monkeypatch):
    monkeypatch.setattr(deep_kernel_gp, "MAX_INDUCING_POINTS", 100)
    X = sample_inputs(400)
    test_X = sample_inputs(300, seed=1)
    model = opuq.NLLDeepONet(X, simulate_fields(X), training=opuq.Adam(10, 64)).fit()
    assert len(model.surrogate.gp.inducing_points) == 100
    metrics = compute_metrics(model, test_X, simulate_fields(test_X))
    assert metrics.relative_l2 < 1e-3
    assert 0.88 < metrics.coverage[1] < 0.99


def test_offset_is_added_to_predictions():
    def compute_offset(X):
        return 50 * torch.sin(40 * X[:, :1])

    X = sample_inputs(10)
    Y = simulate_fields(X)
    test_X = sample_inputs(5, seed=1)
    expected_mean = opuq.NLLDeepONet(X, Y).fit().predict(test_X).mean + compute_offset(test_X)
    model = opuq.NLLDeepONet(X, Y + compute_offset(X), offset=compute_offset).fit()
    assert_close(model.predict(test_X).mean, expected_mean, rtol=0, atol=1e-3)
    integral = model.quantity(opuq.Integral()).posterior(test_X).mean[:, 0]
    assert_close(integral, model.predict(test_X).mean @ DOMAIN.weights)


def test_greedy_batch_has_distinct_candidates():
    X = sample_inputs(5)
    Y = simulate_fields(X)
    quantity_model = opuq.NLLDeepONet(X, Y).fit().quantity(opuq.Integral())
    best_value = quantity_model.evaluate_quantities(Y).max()
    acquisition = qLogExpectedImprovement(quantity_model, best_value)
    batch, _ = optimize_acqf_discrete(acquisition, 4, sample_inputs(300, seed=1), unique=False)
    assert len(batch.unique(dim=0)) == 4


def test_published_std_of_an_integral_is_the_integral_of_the_std():
    X = sample_inputs(8)
    model = opuq.NLLDeepONet(
        X,
        simulate_fields(X),
        domain=DOMAIN,
        network=opuq.DeepONet(),
        uncertainty=opuq.NLL.published(),
        training=opuq.Adam(20),
    ).fit()
    std = model.quantity(opuq.Integral()).posterior(X).variance.sqrt()[:, 0]
    assert_close(std, model.predict(X).std @ DOMAIN.weights)


def test_std_includes_the_truncation_residual():
    """Float32 Gaussian pulses have fewer modes above rounding than runs; the map is linear."""
    grid = torch.linspace(0, 1, 300)
    parameters = torch.rand(700, 2)
    X = (-((grid - parameters[:, :1]) / (0.05 + 0.05 * parameters[:, 1:])).square()).exp()
    Y = X.cumsum(1)
    model = opuq.NLLDeepONet(X[200:], Y[200:], network=opuq.PODDeepONet(features=False)).fit()
    mean_basis = model.surrogate.mean_basis
    error_modes = model.surrogate.error_modes
    assert len(mean_basis) < len(grid)
    assert len(error_modes) > len(mean_basis)
    assert error_modes.data_ptr() == mean_basis.data_ptr()
    assert 0.88 < compute_metrics(model, X[:200], Y[:200]).coverage[1] < 0.99


def test_minibatch_fit_of_nonlinear_poisson_covers_rougher_inputs():
    problem = replace(SETUPS["nonlinear-poisson"], size=16, sensors=96, boundary_sensors=32)
    training = opuq.Adam(30, 64, 2e-2, 0, precondition=True)
    runs = problem.draw(800, 0.4, seed=0)
    model = opuq.NLLDeepONet(*runs, domain=problem.domain, training=training).fit()
    smooth_report = opuq.diagnose(model, *problem.draw(200, 0.4, seed=1))
    rough_X, rough_Y = problem.draw(200, 0.25, seed=1)
    rough_report = opuq.diagnose(model, rough_X, rough_Y)
    assert smooth_report.relative_l2 < 0.03
    assert 0.88 < smooth_report.coverage[1] < 0.99
    assert rough_report.relative_l2 < 0.3
    assert rough_report.coverage[1] > 0.85
    # Out of distribution σ is conservative, so its size is bounded instead of its coverage.
    assert model.predict(rough_X).std.square().mean().sqrt() < 10 * rough_report.mse**0.5
