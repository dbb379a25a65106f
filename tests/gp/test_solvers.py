"""The exact and sparse solvers against GPyTorch's `ExactGP`."""

import gpytorch
import pytest
import torch
from torch.testing import assert_close

from botorch_opuq.gp.solvers import solve_exact, solve_sparse

ROW_COUNT = 14


@pytest.fixture
def kernel():
    return gpytorch.kernels.MaternKernel(nu=1.5).double().requires_grad_(False)


@pytest.fixture
def training_data():
    inputs = torch.rand(ROW_COUNT, 2, dtype=torch.float64)
    noise_variances = 0.01 + 0.1 * torch.rand(ROW_COUNT, dtype=torch.float64)
    return inputs, noise_variances, torch.randn(ROW_COUNT, 3, dtype=torch.float64)


def predict_from_caches(solution, cross_covariance, prior_covariance):
    whitened = cross_covariance @ solution.covariance_cache
    return cross_covariance @ solution.mean_cache, prior_covariance - whitened @ whitened.T


def refit_without_each_row(predict_with_gpytorch, kernel, inputs, noise_variances, targets):
    """Return the residuals and the noise-free variances of `ROW_COUNT` explicit refits."""
    residuals = []
    variances = []
    for row in range(ROW_COUNT):
        is_kept = torch.arange(ROW_COUNT) != row
        mean, covariance = predict_with_gpytorch(
            kernel, inputs[is_kept], noise_variances[is_kept], targets[is_kept], inputs[row, None]
        )
        residuals.append(targets[row] - mean[0])
        variances.append(covariance[0, 0])
    return torch.stack(residuals), torch.stack(variances)


def solve_on_inducing_points(kernel, inducing_points, inputs, noise_variances, targets):
    return solve_sparse(
        kernel(inducing_points).to_dense(),
        lambda rows: kernel(inputs[rows], inducing_points).to_dense(),
        kernel(inputs, diag=True),
        noise_variances,
        targets,
    )


def test_exact_posterior_matches_exact_gp(predict_with_gpytorch, kernel, training_data):
    inputs, noise_variances, targets = training_data
    test_inputs = torch.rand(5, 2, dtype=torch.float64)
    solution = solve_exact(kernel(inputs).to_dense(), noise_variances, targets)
    actual = predict_from_caches(
        solution, kernel(test_inputs, inputs).to_dense(), kernel(test_inputs).to_dense()
    )
    assert_close(actual, predict_with_gpytorch(kernel, *training_data, test_inputs))


def test_exact_loo_matches_refits(predict_with_gpytorch, kernel, training_data):
    inputs, noise_variances, targets = training_data
    solution = solve_exact(kernel(inputs).to_dense(), noise_variances, targets)
    residuals, variances = refit_without_each_row(predict_with_gpytorch, kernel, *training_data)
    assert_close(solution.loo_residuals, residuals)
    assert_close(solution.loo_variances, variances + noise_variances)


def test_batched_exact_solve_matches_separate_solves(kernel, training_data):
    inputs, noise_variances, targets = training_data
    covariances = kernel(torch.stack([inputs, 3 * inputs])).to_dense()
    diagonals = torch.stack([noise_variances, noise_variances / 2])
    batched = solve_exact(covariances, diagonals, targets)
    for index in range(2):
        expected = solve_exact(covariances[index], diagonals[index], targets)
        assert_close([values[index] for values in batched], list(expected))


def test_exact_solve_interpolates_with_a_singular_covariance():
    features = torch.randn(ROW_COUNT, 3, dtype=torch.float64)
    covariance = 1e6 * features @ features.T
    solution = solve_exact(covariance, features.new_zeros(ROW_COUNT), features)
    assert_close(covariance @ solution.mean_cache, features, rtol=0, atol=1e-10)
    assert 0 < solution.jitter < 1e-11 * covariance.diagonal().mean()


def test_sparse_solve_on_all_rows_matches_exact_gp(predict_with_gpytorch, kernel, training_data):
    inputs = training_data[0]
    test_inputs = torch.rand(5, 2, dtype=torch.float64)
    solution = solve_on_inducing_points(kernel, inputs, *training_data)
    actual = predict_from_caches(
        solution, kernel(test_inputs, inputs).to_dense(), kernel(test_inputs).to_dense()
    )
    assert_close(actual, predict_with_gpytorch(kernel, *training_data, test_inputs))


def test_sparse_solve_matches_exact_gp_on_nystrom_features(
    predict_with_gpytorch, kernel, training_data
):
    inputs, noise_variances, targets = training_data
    inducing_points = inputs[:5]
    test_inputs = torch.rand(4, 2, dtype=torch.float64)
    inverse_factor = torch.linalg.cholesky(kernel(inducing_points).to_dense()).inverse()
    features = kernel(inputs, inducing_points).to_dense() @ inverse_factor.T
    cross_covariance = kernel(test_inputs, inducing_points).to_dense()
    test_features = cross_covariance @ inverse_factor.T
    unexplained_variances = 1 - features.square().sum(1)
    feature_data = (features, noise_variances + unexplained_variances.mean(), targets)
    linear_kernel = gpytorch.kernels.LinearKernel().double()
    linear_kernel.variance = torch.ones((), dtype=torch.float64)

    solution = solve_on_inducing_points(kernel, inducing_points, *training_data)
    actual = predict_from_caches(solution, cross_covariance, test_features @ test_features.T)
    assert_close(actual, predict_with_gpytorch(linear_kernel, *feature_data, test_features))
    residuals, variances = refit_without_each_row(
        predict_with_gpytorch, linear_kernel, *feature_data
    )
    assert_close(solution.loo_residuals, residuals)
    assert_close(solution.loo_variances, variances + unexplained_variances + noise_variances)
