import pytest
import torch
from torch.testing import assert_close

from botorch_opuq.data.input_encoder import PCAInputEncoder
from botorch_opuq.data.transforms import AffineScaler, compute_mean_and_scale


def test_affine_scaler_standardizes_each_block():
    blocks = torch.randn(20, 2, 5, dtype=torch.float64) + torch.arange(5)
    blocks[:, 1] = 1e3 + 50 * blocks[:, 1]
    scaler = AffineScaler()
    scaler.fit(blocks.flatten(1), 2)
    std, mean = torch.std_mean(blocks, (0, 2), correction=0, keepdim=True)
    assert_close(scaler(blocks.flatten(1)), ((blocks - mean) / std).flatten(1))


def test_constant_columns_are_scaled_by_their_magnitude_or_one():
    values = torch.tensor([[-4.0, 0.0, 1.0], [-4.0, 0.0, 5.0]])
    mean, scale = compute_mean_and_scale(values, 3)
    assert mean.tolist() == [-4, 0, 3]
    assert scale.tolist() == [4, 1, 2]


def test_parameters_are_scaled_individually_and_not_reduced():
    inputs = torch.rand(20, 4, dtype=torch.float64) * torch.tensor([1e-6, 1, 10, 1e6])
    encoder = PCAInputEncoder()
    encoder.fit(inputs, None)
    assert not encoder.is_reduced
    variances = encoder.encode(encoder(inputs)).var(0, correction=0)
    assert variances.tolist() == pytest.approx([0.25] * 4)


def test_function_inputs_are_reduced_without_changing_distances():
    inputs = torch.randn(10, 50, dtype=torch.float64)
    encoder = PCAInputEncoder()
    encoder.fit(inputs, 1)
    encoded_inputs = encoder.encode(encoder(inputs))
    assert encoded_inputs.shape == (10, 9)
    total_std = inputs.var(0, correction=0).sum().sqrt()
    assert_close(torch.pdist(encoded_inputs), torch.pdist(inputs) / total_std)

    scaled_test_inputs = encoder(torch.randn(3, 50, dtype=torch.float64))
    energies = encoder.compute_band_energies(scaled_test_inputs)
    assert_close(energies.sum(1), 1 + scaled_test_inputs.square().sum(1))
