"""Replicates, per-value variances and gaps in flat training tensors."""

import torch
from torch import nan
from torch.testing import assert_close

from botorch_opuq.data.gap_interpolation import interpolate_gaps
from botorch_opuq.data.pod import compute_pod
from botorch_opuq.data.training_tensors import TrainingTensors

REPLICATE_INPUTS = torch.tensor([[0.0], [1.0], [0.0]])


def test_replicates_are_averaged_where_observed():
    outputs = torch.tensor([[nan, 1, nan, 4], [5, 5, 5, 5], [2, 3, nan, nan]])
    runs, pooled_variance = TrainingTensors(REPLICATE_INPUTS, outputs).merge_duplicate_inputs()
    assert_close(runs.outputs, torch.tensor([[2, 2, nan, 4], [5, 5, 5, 5]]), equal_nan=True)
    assert pooled_variance.tolist() == [2, 2, 2, 2]
    assert runs.noise_variances[0, :2].tolist() == [2, 1]


def test_replicates_are_weighted_by_inverse_variance():
    outputs = torch.tensor([[0.0, 9.0], [5.0, 5.0], [4.0, 1.0]])
    variances = torch.tensor([[1.0, 1.0], [1.0, 1.0], [3.0, 0.0]])
    runs, _ = TrainingTensors(REPLICATE_INPUTS, outputs, variances).merge_duplicate_inputs()
    assert_close(runs.outputs[0], torch.tensor([1.0, 1.0]))
    assert_close(runs.noise_variances[0], torch.tensor([0.75, 0.0]))


def test_relative_noise_at_a_peak_keeps_the_peak():
    outputs = torch.zeros(4, 20)
    outputs[:, 10] = 1
    variances = (0.1 * outputs).square()
    variances[0, 3] = 1e4
    runs = TrainingTensors(torch.rand(4, 1), outputs, variances).isolate_variance_outliers([20])
    assert runs.outputs.isnan().nonzero().tolist() == [[0, 3]]
    assert_close(runs.error_variances[:, 10], variances[:, 10])


def test_gap_interpolation_is_exact_for_parabolas_and_stays_within_channels():
    expected = (torch.arange(16.0, dtype=torch.float64) % 8).square()[None]
    values = expected.index_fill(1, torch.tensor([3, 4, 7]), nan)
    means, variances = interpolate_gaps(values, [8, 8])
    assert_close(means[:, :7], expected[:, :7])
    assert variances.isinf().nonzero().tolist() == [[0, 7]]


def test_scalar_beside_a_large_field_has_half_of_the_variance():
    values = torch.randn(10, 501, dtype=torch.float64)
    pod = compute_pod(values, [1, 500])
    scaled_variances = (pod.coefficients @ pod.basis).square().mean(0)
    assert_close(scaled_variances[0].item(), 0.5)
    assert_close(scaled_variances[1:].sum().item(), 0.5)
