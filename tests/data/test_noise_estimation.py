"""The noise estimate on low-rank fields with white noise of known variance."""

import math

import numpy as np
import pytest
import torch

from botorch_opuq.data.pod import compute_pod


def sample_sine_series(row_count, column_count, amplitudes):
    """Sample smooth fields with one sine mode per amplitude."""
    grid = np.linspace(0, 1, column_count)
    modes = np.sin(np.pi * np.arange(1, len(amplitudes) + 1)[:, None] * grid)
    coefficients = np.random.default_rng(0).normal(size=(row_count, len(amplitudes)))
    return (coefficients * amplitudes) @ modes


def estimate_in_original_units(fields):
    pod = compute_pod(torch.tensor(fields), 1)
    variance = pod.noise_estimate.max_variance * pod.scale[0].item() ** 2
    return pod.noise_estimate._replace(max_variance=variance)


@pytest.mark.parametrize("shape", [(30, 400), (100, 100), (400, 30)])
@pytest.mark.parametrize("noise_std", [1e-6, 1e-3, 1e-1])
def test_white_noise_variance_and_signal_rank_are_recovered(shape, noise_std):
    noise = noise_std * np.random.default_rng(1).normal(size=shape)
    estimate = estimate_in_original_units(sample_sine_series(*shape, [2, 1, 0.5]) + noise)
    degrees_of_freedom = (shape[0] - 4) * (shape[1] - 3)
    relative_standard_error = math.sqrt(2 / degrees_of_freedom)
    assert estimate.has_noise_plateau
    assert estimate.signal_rank == 3
    assert estimate.max_variance / noise_std**2 == pytest.approx(1, abs=4 * relative_standard_error)


def test_rank_deficient_fields_have_zero_noise():
    estimate = estimate_in_original_units(sample_sine_series(30, 100, [2, 1, 0.5]))
    assert estimate.max_variance == 0
    assert not estimate.has_noise_plateau


def test_flat_spectrum_of_smooth_modes_is_not_a_noise_plateau():
    fields = sample_sine_series(20, 1000, np.ones(60))
    estimate = estimate_in_original_units(fields)
    assert not estimate.has_noise_plateau
    assert estimate.max_variance < 0.02 * fields.var(0).mean()


def test_noise_of_a_scalar_output_is_unbounded():
    fields = np.random.default_rng(0).normal(size=(20, 1))
    assert estimate_in_original_units(fields).max_variance == math.inf


@pytest.mark.parametrize("noise_std", [0, 0.3])
def test_estimate_is_independent_of_the_order_of_the_nodes(noise_std):
    rng = np.random.default_rng(0)
    grid = np.linspace(0, 1, 400)
    fields = np.exp(-(((grid - rng.random((40, 1))) / 0.004) ** 2)) + rng.random((40, 1)) * grid
    fields += noise_std * rng.normal(size=fields.shape)
    estimate = estimate_in_original_units(fields)
    assert estimate.has_noise_plateau == (noise_std > 0)
    assert estimate_in_original_units(rng.permutation(fields, 1)) == pytest.approx(estimate)
