"""Outputs of extreme magnitudes and in different units."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import botorch_opuq as opuq
from botorch_opuq.data.screening import screen_runs

T = np.linspace(0, 2, 21)
X, TEST_X = np.split(np.random.default_rng(0).uniform([0.1, 2], [2, 6], (136, 2)), [36])
TRAINING = opuq.Adam(epochs=3)


def simulate_curve(inputs):
    return np.exp(-inputs[:, :1] * T) * np.cos(inputs[:, 1:] * T)


def simulate_scalars(inputs):
    return np.c_[1e5 * inputs.prod(1), 1e-3 * np.sin(inputs.prod(1))]


def find_block_sizes(values):
    data = opuq.NLLDeepONet(X, values).data
    return screen_runs(data, drop_outliers=True, split_channels=True).layouts.scale_block_sizes


def compute_stds(model):
    inputs = torch.tensor(TEST_X[:5], dtype=torch.float32)
    quantities = [opuq.Integral(), opuq.Maximum(), opuq.PointValue(0.5)]
    return [
        model.predict(inputs, observation_noise=True).std[:, 1:],
        model.predict(inputs, at=[0.33]).std,
        *(model.quantity(item).posterior(inputs).variance.sqrt() for item in quantities),
    ]


@pytest.mark.parametrize("scale", [2.0**70, 2.0**-73])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"network": opuq.DeepONet(), "training": TRAINING},
        {"uncertainty": opuq.Ensemble(2), "training": TRAINING},
    ],
    ids=["default", "network", "ensemble"],
)
def test_float32_std_is_proportional_to_the_magnitude(scale, options, tmp_path):
    inputs = X[:12].astype("f4")
    values = simulate_curve(inputs).astype("f4")
    reference = opuq.NLLDeepONet(inputs, values.astype("f8"), **options).fit()
    model = opuq.NLLDeepONet(inputs, scale * values, **options).fit()
    model.save(tmp_path / "model")
    loaded = opuq.load(tmp_path / "model").float()
    assert loaded.predict(inputs).std.dtype == loaded.noise_std.dtype == torch.float32
    for std, expected in zip(compute_stds(loaded), compute_stds(reference), strict=True):
        assert_close(std.double() / scale, expected.double(), rtol=0.05, atol=1e-6)


def test_export_and_known_noise_at_a_large_float32_magnitude():
    values = (1e21 * simulate_curve(X[:12])).astype("f4")
    values[0, 15:] = np.nan
    model = opuq.NLLDeepONet(X[:12], values, 1e40).fit()
    assert_close(model.noise_std, torch.full((21,), 1e20))
    std = model.export().module()(torch.tensor(TEST_X))[1]
    assert_close(std, model.predict(TEST_X).std, rtol=1e-4, atol=0)
    assert 1e18 < std.median() < 1e21


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("curve_size", [0, 21])
def test_small_column_keeps_its_accuracy_and_coverage(dtype, curve_size):
    def simulate(inputs):
        return np.c_[1e5 * (inputs[:, :1] * T)[:, :curve_size], simulate_scalars(inputs)]

    expected = simulate(TEST_X)[:, -1]
    mean, std = opuq.NLLDeepONet(X, simulate(X).astype(dtype)).fit().predict(TEST_X)
    errors = mean[:, -1].numpy() - expected
    assert errors.std() < 0.2 * expected.std()
    assert np.mean(abs(errors) < 2 * std[:, -1].numpy()) > 0.85
    assert std[:, -1].median() < 0.2 * expected.std()


def test_concatenated_outputs_are_split_where_the_units_change():
    curve = simulate_curve(X)[:, 1:]
    assert find_block_sizes(np.c_[1e5 * curve, curve]) == (20, 20)
    assert find_block_sizes(np.c_[curve, 1e-3 * X[:, 0], 1e-6 * X[:, 1]]) == (20, 1, 1)
    assert find_block_sizes({"curve": curve, "scalars": simulate_scalars(X)}) == (20, 1, 1)


@pytest.mark.parametrize(
    "values",
    [
        simulate_curve(X),
        X[:, :1] * T**6,
        np.exp(-X[:, 1:] / (T + 0.02)),
        np.exp(-(((T - X[:, :1] / 10) / 0.2) ** 2)),
        np.c_[simulate_curve(X), 1e-9 * np.random.default_rng(0).normal(size=36)],
    ],
    ids=["oscillation", "power", "diffusion", "tail", "boundary residual"],
)
def test_curve_has_one_scale(values):
    assert find_block_sizes(values) == (values.shape[1],)
