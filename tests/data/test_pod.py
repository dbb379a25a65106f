"""The POD against NumPy's SVD and explicit leave-one-out fits."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from botorch_opuq.data import pod as pod_module
from botorch_opuq.data.pod import compute_pod
from botorch_opuq.utils import chunking


@pytest.fixture(params=["svd", "gram"])
def decomposition_method(request, monkeypatch):
    """Force one of the two methods, with several chunks per matrix."""
    monkeypatch.setattr(pod_module, "_MAX_SVD_COST", np.inf if request.param == "svd" else 0)
    monkeypatch.setattr(chunking, "_ELEMENTS_PER_CHUNK", 200)


def sample_fields(row_count, column_count, rank, noise_std=0.0):
    """Sample a non-zero mean plus `rank` modes of geometrically decaying amplitude."""
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(row_count, rank)) * 0.5 ** np.arange(rank)
    modes = rng.normal(size=(rank, column_count))
    noise = noise_std * rng.normal(size=(row_count, column_count))
    return rng.normal(size=column_count) + coefficients @ modes + noise


def scale_to_unit_variance(fields):
    return (fields - fields.mean(0)) / np.sqrt(fields.var(0).sum())


@pytest.mark.usefixtures("decomposition_method")
@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_modes_and_coefficients_match_numpy_svd(shape):
    fields = sample_fields(*shape, rank=6)
    pod = compute_pod(torch.tensor(fields), 1)
    left_vectors, singular_values, modes = np.linalg.svd(scale_to_unit_variance(fields))
    signs = np.sign((pod.basis[:6].numpy() * modes[:6]).sum(1))
    expected_coefficients = left_vectors[:, :6] * singular_values[:6] * signs
    assert_allclose(pod.basis[:6], signs[:, None] * modes[:6], atol=1e-10)
    assert_allclose(pod.coefficients[:, :6], expected_coefficients, atol=1e-10)
    assert_allclose(pod.coefficients[:, 6:], 0, atol=1e-13)
    assert_allclose(pod.center + pod.scale * (pod.coefficients @ pod.basis), fields, atol=1e-10)


@pytest.mark.usefixtures("decomposition_method")
def test_float32_rounding_errors_add_no_modes():
    pod = compute_pod(torch.tensor(sample_fields(20, 50, rank=4)).float(), 1)
    assert pod.basis.shape == (4, 50)
    assert pod.basis.dtype == torch.float32
    assert pod.coefficients.dtype == torch.float64


@pytest.mark.usefixtures("decomposition_method")
def test_truncation_residuals_attain_the_eckart_young_bound():
    fields = torch.tensor(sample_fields(20, 50, rank=6))
    singular_values = np.linalg.svd(scale_to_unit_variance(fields.numpy()), compute_uv=False)
    for pod in (compute_pod(fields, 1, max_modes=3), compute_pod(fields, 1).truncate(3)):
        squared_error = pod.compute_residuals(fields, slice(None)).square().sum().item()
        assert squared_error == pytest.approx((singular_values[3:] ** 2).sum(), rel=1e-9)


def test_channel_units_do_not_change_the_coefficients():
    fields = torch.tensor(sample_fields(20, 50, rank=4))
    channel_units = fields.new_tensor([1e-9, 1e6]).repeat_interleave(25)
    expected = compute_pod(fields, 2, max_modes=4).coefficients
    actual = compute_pod(fields * channel_units, 2, max_modes=4).coefficients
    assert_allclose(actual.abs(), expected.abs(), atol=1e-10)


@pytest.mark.usefixtures("decomposition_method")
def test_row_subsampling_fits_the_subset_and_projects_all_rows():
    fields = sample_fields(60, 30, rank=6, noise_std=0.01)
    pod = compute_pod(torch.tensor(fields), 1, max_modes=4, max_rows=15)
    assert len(pod.row_indices.unique()) == 15
    scaled_fields = scale_to_unit_variance(fields)
    modes = np.linalg.svd(scaled_fields[pod.row_indices.numpy()])[2][:4]
    assert_allclose(pod.basis.T @ pod.basis, modes.T @ modes, atol=1e-10)
    assert_allclose(pod.coefficients @ pod.basis, scaled_fields @ modes.T @ modes, atol=1e-10)

    corrections = pod.compute_leverage_correction().numpy()
    is_in_subset = np.isin(np.arange(60), pod.row_indices)
    assert (corrections[is_in_subset] > 1).all()
    assert (corrections[~is_in_subset] == 1).all()


@pytest.mark.usefixtures("decomposition_method")
def test_constant_fields_have_one_mode_with_zero_coefficients():
    pod = compute_pod(torch.full((7, 9), 0.1, dtype=torch.float64), 1)
    assert torch.equal(pod.coefficients, torch.zeros(7, 1, dtype=torch.float64))
    assert pod.basis.isfinite().all()


def test_leverage_correction_equals_leave_one_out_regression():
    fields = torch.tensor(sample_fields(15, 40, rank=3, noise_std=0.01))
    pod = compute_pod(fields, 1, max_modes=3)
    corrections = pod.compute_leverage_correction()[:, None]
    corrected_residuals = corrections * pod.compute_residuals(fields, slice(None))
    design_matrix = np.c_[np.ones(15), pod.coefficients]
    targets = scale_to_unit_variance(fields.numpy())
    for row in range(15):
        is_training = np.arange(15) != row
        weights = np.linalg.lstsq(design_matrix[is_training], targets[is_training], rcond=None)[0]
        expected = targets[row] - design_matrix[row] @ weights
        assert_allclose(corrected_residuals[row], expected, atol=1e-12)


def test_leverage_correction_approximates_leave_one_out_pod():
    fields = torch.tensor(sample_fields(15, 200, rank=3, noise_std=0.01))
    pod = compute_pod(fields, 1, max_modes=3)
    in_sample_norms = pod.compute_residuals(fields, slice(None)).norm(dim=1)
    scaled_fields = scale_to_unit_variance(fields.numpy())
    leave_one_out_norms = []
    for row in range(15):
        training_fields = np.delete(scaled_fields, row, 0)
        mean = training_fields.mean(0)
        modes = np.linalg.svd(training_fields - mean, full_matrices=False)[2][:3]
        deviation = scaled_fields[row] - mean
        leave_one_out_norms.append(np.linalg.norm(deviation - deviation @ modes.T @ modes))
    corrected_norms = pod.compute_leverage_correction() * in_sample_norms
    assert_allclose(corrected_norms, leave_one_out_norms, rtol=0.01)
    assert in_sample_norms.mean() < 0.8 * np.mean(leave_one_out_norms)
