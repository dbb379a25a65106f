"""Reports, bands and plots for labelled inputs, named outputs, gaps and per-run grids."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from toy import BOUNDS, get_fitted_model, sample_inputs, simulate_fields

import botorch_opuq as opuq


def simulate_runs(run_count, seed, noise_std=0.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(sample_inputs(run_count, seed=seed).numpy(), columns=["a", "b"])
    results = []
    for a, b in X.to_numpy():
        steps = np.sort(np.r_[0, rng.random(rng.integers(20, 40)), 1])
        curve = a * np.sin(3 * steps + b) + noise_std * rng.standard_t(3, len(steps))
        spectrum = a * np.exp(1j * b * np.arange(3)) + noise_std * rng.normal(size=3)
        results.append({"curve": opuq.Field(curve, steps), "spectrum": spectrum, "mass": a * b})
    return X, results


@cache
def get_named_model():
    return opuq.NLLDeepONet(*simulate_runs(12, seed=0)).fit()


def test_report_compares_each_output_at_its_own_points():
    model = get_named_model()
    X, results = simulate_runs(6, seed=1)
    report = opuq.diagnose(model, X[["b", "a"]], results)
    curves = [result["curve"] for result in results]
    means = model.predict(X, at={"curve": [curve.coordinates for curve in curves]}).mean["curve"]
    errors = [mean.numpy() - curve.values for mean, curve in zip(means, curves, strict=True)]
    assert report.outputs["curve"].mae == pytest.approx(np.mean([abs(e).mean() for e in errors]))
    errors = model.predict(X).mean["spectrum"].numpy() - [result["spectrum"] for result in results]
    assert report.outputs["spectrum"].mse == pytest.approx(np.mean(abs(errors) ** 2) / 2)
    assert "mass" in str(report)
    report.figure().savefig(io.BytesIO())


def test_report_omits_unobserved_values_and_runs():
    model = get_fitted_model("deeponet")
    X = sample_inputs(10, seed=1)
    Y = simulate_fields(X)
    Y[::2, 5:] = torch.nan
    Y[3] = torch.nan
    report = opuq.diagnose(model, X, Y)
    expected_mse = (model.predict(X).mean - Y).square().nanmean(1).nanmean()
    assert report.mse == pytest.approx(float(expected_mse))
    assert np.isfinite([report.nll, report.crps, report.r2, *report.coverage]).all()
    report.figure().savefig(io.BytesIO())


def test_band_is_calibrated_on_the_runs_that_observe_each_value():
    model = get_fitted_model("deeponet")
    X = sample_inputs(30, seed=1)
    Y = simulate_fields(X) + 0.1 * torch.randn(30, 12, generator=torch.Generator().manual_seed(0))
    expected_radius = opuq.ConformalBand(model, X[:15], Y[:15], 0.8).radius
    Y[15:, 0] = torch.nan
    Y[2:, 1] = torch.nan
    radius = opuq.ConformalBand(model, X, Y, 0.8).radius
    assert radius[0] == pytest.approx(float(expected_radius[0]))
    assert radius[1] == torch.inf


@pytest.mark.parametrize("whole_field", [False, True])
def test_band_covers_new_runs_at_their_own_points(whole_field):
    model = get_named_model()
    band = opuq.ConformalBand(model, *simulate_runs(150, 1, 0.05), 0.8, whole_field=whole_field)
    X, results = simulate_runs(150, 2, 0.05)
    curves = [result["curve"] for result in results]
    lower, upper = band(X, at={"curve": [curve.coordinates for curve in curves]})
    is_covered = [
        (low.numpy() <= curve.values) & (curve.values <= high.numpy())
        for low, high, curve in zip(lower["curve"], upper["curve"], curves, strict=True)
    ]
    if whole_field:
        assert np.mean([flags.all() for flags in is_covered]) > 0.72
    else:
        assert np.mean([flags.mean() for flags in is_covered]) == pytest.approx(0.8, abs=0.08)
    lower, upper = band(X)
    assert lower["mass"].shape == (150,)
    assert (lower["spectrum"].imag < upper["spectrum"].imag)[:, 1:].all()


def test_plot_curve_draws_a_named_output_at_the_runs_own_points():
    X, (result,) = simulate_runs(1, seed=1)
    ax = opuq.plot_curve(get_named_model(), X.iloc[0], result, output="curve")
    assert_allclose(ax.lines[0].get_xdata(), result["curve"].coordinates)
    assert_allclose(ax.lines[0].get_ydata(), result["curve"].values, atol=0.1)
    with pytest.raises(ValueError, match=r"one of \['curve', 'spectrum'\]"):
        opuq.plot_curve(get_named_model(), X.iloc[0])


def test_plot_field_follows_a_moving_mesh():
    def simulate_plate(width):
        axes = (np.linspace(0, width, int(6 * width)), np.linspace(0, 1, 6))
        nodes = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
        return opuq.Field(nodes.sum(1), nodes)

    widths = np.linspace(1, 2, 6)
    model = opuq.NLLDeepONet(widths[:, None], list(map(simulate_plate, widths))).fit()
    assert opuq.plot_field(model, [1.9]).axes[0].dataLim.xmax == pytest.approx(1.9, abs=0.15)
    figure = opuq.plot_field(model, [1.5], simulate_plate(1.5))
    assert figure.axes[2].collections[0].get_array().max() < 0.05


def test_plot_campaign_marks_partial_runs():
    campaign = opuq.Campaign(opuq.Minimize(opuq.PointValue(1.0), BOUNDS))
    campaign.tell(sample_inputs(3), [[1.0, 3.0], [1.0, np.nan], [4.0, 2.0]])
    _, partial_runs, running_best = opuq.plot_campaign(campaign).lines
    assert list(partial_runs.get_xdata()) == [2]
    assert_allclose(running_best.get_ydata(), [3, 3, 2])
