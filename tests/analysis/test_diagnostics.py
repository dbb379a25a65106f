"""Metrics, reports, conformal bands and plots."""

import io

import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from scipy import stats
from torch.testing import assert_close
from toy import BOUNDS, DOMAIN, get_fitted_model, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.analysis.metrics import Metrics, compute_run_metrics
from botorch_opuq.training.likelihoods import GAUSSIAN

TEST_X = sample_inputs(40, seed=1)
TEST_Y = simulate_fields(TEST_X)


def test_metrics_of_calibrated_prediction_match_closed_forms():
    std = torch.linspace(0.5, 1.5, 200, dtype=torch.float64)[:, None].expand(-1, 2000)
    truth = torch.full_like(std, 10)
    metrics = Metrics.from_predictions([(truth, truth + std * torch.randn_like(std), std)])
    assert metrics.coverage == pytest.approx((0.6827, 0.9545, 0.9973), abs=3e-3)
    assert metrics.mse == pytest.approx(13 / 12, rel=0.01)
    assert metrics.mae == pytest.approx((2 / np.pi) ** 0.5, rel=0.01)
    assert metrics.crps == pytest.approx(np.pi**-0.5, rel=0.01)
    assert metrics.relative_l1 == pytest.approx(metrics.mae / 10, rel=0.01)
    assert metrics.relative_l2 == pytest.approx(0.1, rel=0.01)
    assert metrics.nll == pytest.approx(stats.norm.entropy() + std.log().mean().item(), rel=0.01)
    assert min(metrics.r2, metrics.r2_centered) > 0.99


def test_error_moments_match_scipy():
    error = torch.randn(5, 50, dtype=torch.float64).exp()
    chunk = (torch.zeros_like(error), error, torch.ones_like(error))
    run_metrics = compute_run_metrics(chunk, GAUSSIAN)
    references = {"bias": np.mean, "skew": stats.skew, "kurtosis": stats.kurtosis}
    for name, compute_reference in references.items():
        assert_close(run_metrics[name].numpy(), compute_reference(error.numpy(), axis=1))


@pytest.mark.parametrize("model_name", ["deeponet", "fno-ensemble", "plain"])
def test_report_prints_and_plots(model_name):
    model = get_fitted_model(model_name)
    report = opuq.diagnose(model, TEST_X.numpy(), TEST_Y.numpy())
    expected_mse = (model.predict(TEST_X).mean - TEST_Y).square().mean().item()
    assert report.mse == pytest.approx(expected_mse)
    assert f"{expected_mse:.3g}" in str(report)
    report.figure().savefig(io.BytesIO())


def test_diagnose_uses_configured_likelihood():
    X = sample_inputs(8)
    uncertainty = opuq.NLL(likelihood="laplace")
    model = opuq.NLLDeepONet(X, simulate_fields(X), uncertainty=uncertainty).fit()
    mean, std = model.predict(TEST_X, observation_noise=True)
    expected_nll = -stats.laplace(mean, std / 2**0.5).logpdf(TEST_Y).mean()
    assert opuq.diagnose(model, TEST_X, TEST_Y).nll == pytest.approx(expected_nll)


def test_diagnose_accepts_botorch_gp():
    X = sample_inputs(20)
    gp = SingleTaskGP((X - BOUNDS[0]) / 3, simulate_fields(X)[:, :2])
    normalized_X = (TEST_X - BOUNDS[0]) / 3
    expected_mae = (gp.posterior(normalized_X).mean - TEST_Y[:, :2]).abs().mean().item()
    assert opuq.diagnose(gp, normalized_X, TEST_Y[:, :2]).mae == pytest.approx(expected_mae)


def test_diagnose_of_quantity_model_matches_quadrature_of_field():
    model = get_fitted_model("deeponet")
    integrals = TEST_Y @ DOMAIN.weights
    errors = model.predict(TEST_X).mean @ DOMAIN.weights - integrals
    report = opuq.diagnose(model.quantity(opuq.Integral()), TEST_X, integrals)
    assert_close(report.per_run["bias"], errors, rtol=1e-4, atol=1e-9)
    assert report.relative_l2 == pytest.approx((errors / integrals).abs().mean().item(), rel=1e-4)
    assert report.mse**0.5 < 0.1 * integrals.std()


def test_diagnose_rejects_mismatched_row_counts():
    with pytest.raises(ValueError, match="one row for each"):
        opuq.diagnose(get_fitted_model("deeponet"), TEST_X, TEST_Y[:5])


@pytest.mark.parametrize("whole_field", [False, True])
@pytest.mark.parametrize("model_name", ["deeponet", "plain"])
def test_conformal_coverage_matches_level_over_repeated_splits(model_name, whole_field):
    model = get_fitted_model(model_name)
    X = sample_inputs(2000, seed=2)
    Y = simulate_fields(X) + 0.05 * torch.from_numpy(stats.t(2).rvs((2000, 12), random_state=0))
    coverages = []
    for _ in range(200):
        calibration_rows, test_rows = torch.randperm(2000)[:129].split([29, 100])
        band = opuq.ConformalBand(
            model, X[calibration_rows], Y[calibration_rows], 0.9, whole_field=whole_field
        )
        lower, upper = band(X[test_rows])
        is_covered = (lower <= Y[test_rows]) & (Y[test_rows] <= upper)
        coverages.append((is_covered.all(1) if whole_field else is_covered).double().mean().item())
    assert np.mean(coverages) == pytest.approx(0.9, abs=3 * stats.sem(coverages))


def test_conformal_band_rejects_too_few_runs():
    with pytest.raises(ValueError, match="at least 99"):
        opuq.ConformalBand(get_fitted_model("deeponet"), TEST_X, TEST_Y, 0.99)


def test_plot_curve_draws_mean_and_band():
    model = get_fitted_model("deeponet")
    ax = opuq.plot_curve(model, TEST_X[0], TEST_Y[0])
    mean, std = model.predict(TEST_X[0])
    assert_close(ax.lines[0].get_ydata(), mean.numpy())
    band_maximum = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert band_maximum == pytest.approx((mean + 1.96 * std).max().item(), rel=1e-4)


def test_plot_field_applies_index_and_mask():
    axis = np.linspace(0, 1, 6)
    domain = opuq.Domain.grid([0, 1, 2], axis, axis[:5], mask=np.add.outer(axis, axis[:5]) < 1.5)
    X = sample_inputs(5)
    Y = torch.rand(5, 3, 6, 5)
    model = opuq.NLLDeepONet(X, Y, domain=domain).fit()
    plotted_truth = opuq.plot_field(model, X[0], Y[0], index=-1).axes[0].collections[0].get_array()
    assert_close(plotted_truth.filled(0), (Y[0, -1] * domain.mask[-1]).numpy())
    with pytest.raises(ValueError, match="leading axis"):
        opuq.plot_field(model, X[0])


def test_plot_campaign_excludes_infeasible_runs_from_running_best():
    constraint = opuq.Constraint(opuq.PointValue(1.0), 0.0)
    campaign = opuq.Campaign(opuq.Minimize(opuq.PointValue(0.0), BOUNDS), constraints=[constraint])
    campaign.tell(sample_inputs(4), [[1.0, 1.0], [3.0, -1.0], [4.0, -1.0], [2.0, -1.0]])
    running_best = opuq.plot_campaign(campaign).lines[-1].get_ydata()
    np.testing.assert_allclose(running_best, [np.nan, 3, 3, 2])
