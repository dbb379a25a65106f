"""Diverged runs and penalty values, as distinct from heavy-tailed outputs."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import botorch_opuq as opuq
from botorch_opuq.data.outliers import mask_outliers

T = np.linspace(0, 2, 21)
X = np.random.default_rng(0).random((20, 2))


def simulate(inputs):
    return np.exp(-inputs[..., :1] * T) * np.cos((2 + 3 * inputs[..., 1:]) * T)


def find_outlier_rows(inputs, values):
    return mask_outliers(torch.tensor(values), [values.shape[1]], torch.tensor(inputs))[1]


def test_diverged_run_is_reported_and_has_no_effect(tmp_path):
    values = simulate(X)
    values[3] += 1e-6 * np.exp(20 * T)
    with pytest.warns(opuq.OutlierWarning, match=r"rows \[3\]"):
        model = opuq.NLLDeepONet(X, values).fit()
    expected = opuq.NLLDeepONet(np.delete(X, 3, 0), np.delete(values, 3, 0)).fit().predict(X)
    assert_close(model.predict(X), expected, rtol=0, atol=0)
    assert_close(model.get_denoised_fields()[3], expected.mean[3])
    model.save(tmp_path / "model")
    loaded = opuq.load(tmp_path / "model")
    assert loaded.outlier_rows == [3]
    assert loaded.fit(outliers="keep").outlier_rows == []
    assert loaded.predict(X).mean[3, -1] > 1e10
    with pytest.raises(ValueError, match="Expected outliers"):
        loaded.fit(outliers=False)


def test_penalty_in_a_small_column_masks_only_that_value():
    values = np.c_[1e5 * (1 + X[:, 0]), 1e-3 * (1 + X[:, 1])]
    is_penalty = X[:, 0] > 0.8
    penalized = values.copy()
    penalized[is_penalty, 1] = 999
    model = opuq.NLLDeepONet(X, penalized).fit(outliers="drop")
    assert model.outlier_rows == is_penalty.nonzero()[0].tolist()
    assert_close(model.predict(X).mean.numpy(), values, rtol=0.02, atol=0)


def test_unstable_region_is_detected():
    rows = X[:, 0].argsort()[-4:]
    values = simulate(X)
    values[rows] *= np.array([1e4, 1e9, 1e30, 1e200])[:, None]
    assert find_outlier_rows(X, values) == sorted(rows)


@pytest.mark.parametrize("run_count", [8, 30, 200])
@pytest.mark.parametrize(
    "compute_values",
    [
        lambda x: np.exp(20 * x[:, :1] * T),
        lambda x: 1 / abs((1 + x[:, :1]) ** 2 - 2 + 1e-4j * T),
        lambda x: np.maximum(x[:, :1] - 0.8, 0) * T,
        lambda x: np.exp(-(((x[:, :1] - 0.5) / 0.05) ** 2)),
    ],
    ids=["exponential growth", "resonance", "threshold", "narrow peak"],
)
def test_heavy_tailed_outputs_are_kept(compute_values, run_count):
    for seed in range(20):
        inputs = np.random.default_rng(seed).random((run_count, 2))
        assert find_outlier_rows(inputs, compute_values(inputs)) == []


def test_second_regime_is_kept():
    values = np.where(X[:, :1] > 0.7, 1, 1e-9) * (1 + X[:, 1:] * T)
    assert find_outlier_rows(X, values) == []


def test_initial_design_is_kept_after_a_search_has_converged():
    inputs = np.r_[X[:6], 0.5 + 1e-4 * (X - 0.5)]
    assert find_outlier_rows(inputs, (inputs - 0.5) ** 2) == []
