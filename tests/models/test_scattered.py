"""Training on runs that are each observed at their own points (`train_at`)."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from toy import DOMAIN, MODEL_CONFIGS, compute_forcing, sample_inputs, simulate_fields

import botorch_opuq as opuq

TEST_X = sample_inputs(200, seed=1)


def sample_scattered_runs(run_count, lower=0.0, upper=1.0):
    """Return the inputs, and each run's values at six random points in `[lower, upper]`."""
    X = sample_inputs(run_count)
    points = lower + (upper - lower) * torch.rand(run_count, 6, dtype=torch.float64)
    return X, X[:, :1] * torch.sin(3 * points + X[:, 1:]), points


def test_train_at_fit_meets_error_and_coverage_thresholds(tmp_path):
    def compute_offset(X):
        return 5 * X[:, 0]

    def build_two_channels(X, values):
        return torch.stack([values, 1e4 * values], 1) + compute_offset(X)[:, None, None]

    X, Y, points = sample_scattered_runs(120)
    model = opuq.NLLDeepONet(
        X, build_two_channels(X, Y), domain=DOMAIN, train_at=points, offset=compute_offset
    ).fit()
    report = opuq.diagnose(model, TEST_X, build_two_channels(TEST_X, simulate_fields(TEST_X)))
    assert report.relative_l2 < 0.02
    assert 0.88 < report.coverage[1] < 0.99
    model.save(tmp_path / "model")
    loaded_model = opuq.load(tmp_path / "model", offset=compute_offset)
    assert_close(loaded_model.predict(TEST_X), model.predict(TEST_X), rtol=0, atol=0)
    assert loaded_model.quantity(opuq.Maximum(channel=0)).posterior(TEST_X[:2]).mean.shape == (2, 1)


def test_std_covers_unobserved_boundary_regions():
    X, Y, points = sample_scattered_runs(2100, lower=0.1, upper=0.9)
    model = opuq.NLLDeepONet(X, Y, domain=DOMAIN, train_at=points).fit()
    report = opuq.diagnose(model, TEST_X, simulate_fields(TEST_X))
    assert report.coverage[1] > 0.9
    # Without observations σ is conservative, so its size is bounded instead of its coverage.
    assert model.predict(TEST_X).std.square().mean().sqrt() < 10 * report.mse**0.5


@pytest.mark.parametrize("model_name", ["fno", "published", "module", "deeponet-ensemble"])
def test_every_network_trains_on_scattered_points(model_name):
    X, Y, points = sample_scattered_runs(64)
    config = replace(MODEL_CONFIGS[model_name], training=opuq.Adam(60, rate=1e-2))
    model = opuq.OperatorModel.from_config(config, X, Y, train_at=points).fit()
    assert opuq.diagnose(model, TEST_X, simulate_fields(TEST_X)).relative_l2 < 0.2


def test_train_at_with_unequal_point_counts_equals_fields():
    X, Y, points = sample_scattered_runs(6)
    values = [row[: 3 + index % 4] for index, row in enumerate(Y)]
    points = [row[: 3 + index % 4] for index, row in enumerate(points)]
    fields = list(map(opuq.Field, values, points))
    options = {"domain": DOMAIN, "training": opuq.Adam(5)}
    expected = opuq.NLLDeepONet(X, fields, 1e-4, **options).fit().predict(TEST_X)
    actual = opuq.NLLDeepONet(X, values, 1e-4, train_at=points, **options).fit().predict(TEST_X)
    assert_close(actual, expected, rtol=0, atol=0)


def test_invalid_train_at_raises():
    X, Y, points = sample_scattered_runs(10)
    for train_at, message in [
        (points[:, :3], "one value per point"),
        (points[:3], "each of the 10 runs"),
        (points + 0.5, "inside the domain"),
        (points + 2, "points of Domain"),
        (points * np.nan, "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            opuq.NLLDeepONet(X, Y, domain=DOMAIN, train_at=train_at)


@pytest.mark.parametrize("network_type", [opuq.PODDeepONet, opuq.DeepONet, opuq.FNO])
def test_results_stay_on_the_device_of_the_data(network_type):
    X, Y, points = sample_scattered_runs(16)
    model = opuq.OperatorModel(
        network_type(),
        X,
        Y,
        domain=DOMAIN,
        train_at=points,
        input_map=compute_forcing,
        training=opuq.Adam(2, precondition=True),
    )
    with torch.device("meta"):
        results = [*model.fit().predict(X, at=points[0]), model.solution(X[0]).laplacian(points[0])]
        results += [*opuq.ConformalBand(model, X, simulate_fields(X), 0.5)(X)]
        results += opuq.diagnose(model, X, simulate_fields(X)).per_run.values()
    assert {result.device.type for result in results} == {"cpu"}
