"""Own points on axes whose magnitude says little about their steps: timestamps and decades."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from toy import sample_inputs

import botorch_opuq as opuq


def build_timestamp_series(seconds):
    return pd.Series(1.0, pd.date_range("2024-01-01", periods=seconds + 1, freq="s"))


def test_early_end_is_detected_on_timestamps():
    results = [build_timestamp_series(seconds) for seconds in (100, 100, 60, 100)]
    assert_allclose(opuq.Integral().evaluate(results), [100, 100, np.nan, 100])
    point = pd.Timestamp("2024-01-01 00:01:30", tz="UTC").timestamp()
    assert_allclose(opuq.PointValue(point).evaluate(results), [1, 1, np.nan, 1])


def test_end_that_was_rounded_to_float32_is_reached():
    times = (0.7 * np.linspace(0, 1, 20) ** 0.5).astype(np.float32)
    assert opuq.PointValue(0.7).evaluate_result(opuq.Field(times, times)) == pytest.approx(0.7)


@pytest.mark.parametrize(("point", "expected"), [(1e-6, np.nan), (3e-3, np.log10(3e-3))])
def test_point_value_on_logarithmic_axis(point, expected):
    frequencies = np.logspace(-4, 3, 30)
    field = opuq.Field(np.log10(frequencies), frequencies)
    assert_allclose(opuq.PointValue(point).evaluate_result(field), expected)


def test_logarithmic_steps_cover_domain_that_starts_at_zero():
    times = np.logspace(-8, 0, 100)
    domain = opuq.Domain.grid(np.linspace(0, 1, 11))
    assert_allclose(opuq.Integral().evaluate([opuq.Field(times, times)], domain), 0.5, rtol=1e-3)


def test_model_of_sweeps_that_start_at_different_decades():
    def compute_response(x, frequencies):
        return x[0] * np.sin(np.log10(frequencies) / 2 + x[1])

    X = sample_inputs(20).numpy()
    sweeps = [np.logspace(-4 if row % 5 == 0 else -6, 3, 20 + row) for row in range(len(X))]
    fields = [opuq.Field(compute_response(x, f), f) for x, f in zip(X, sweeps, strict=True)]
    points = np.logspace(-6, 3, 31)
    mean = opuq.NLLDeepONet(X, fields).fit().predict(X, at=points).mean
    assert_allclose(mean, [compute_response(x, points) for x in X], atol=0.02)
