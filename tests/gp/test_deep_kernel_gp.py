"""The fitted `DeepKernelGP` against an `ExactGP` built from stock GPyTorch kernels."""

import math

import pytest
import torch
from gpytorch import kernels
from torch.testing import assert_close

from botorch_opuq.gp.deep_kernel_gp import DeepKernelGP
from botorch_opuq.gp.error_modes import ErrorModes
from botorch_opuq.gp.kernels import KernelConfig
from botorch_opuq.training.adam import Adam


def fit_gp(channel_count=None, **fit_arguments):
    """Return a GP, its inputs, noise variances and targets, and its residuals."""
    inputs = 5 * torch.rand(24, 3, dtype=torch.float64)
    targets = torch.stack([inputs.sum(1).sin(), (inputs[:, 0] - 2).abs() - 1], 1)
    noise_variances = 1e-3 * (1 + torch.rand(24, dtype=torch.float64))
    gp = DeepKernelGP(KernelConfig())
    loo_errors = gp.fit(
        inputs, targets, noise_variances, channel_count=channel_count, **fit_arguments
    )
    return gp, (inputs, noise_variances, targets), loo_errors


def build_reference_inputs(process):
    """Return the inputs of the stock kernels: the linear block, then the stationary block."""
    hyperparameters = process.hyperparameters
    linear_block = [
        hyperparameters.linear.sqrt() * process.scaled_inputs,
        process.embedding.features,
    ]
    stationary_block = [
        process.embedding.warped_inputs,
        hyperparameters.isotropic_weight.sqrt() * process.scaled_inputs,
    ]
    return torch.cat(linear_block + stationary_block, 1)


def build_reference_kernel(process):
    hyperparameters = process.hyperparameters
    linear_size = process.scaled_inputs.shape[1] + process.embedding.features.shape[1]
    stationary_dimensions = tuple(range(linear_size, build_reference_inputs(process).shape[1]))
    constant = kernels.ConstantKernel()
    linear = kernels.LinearKernel(active_dims=tuple(range(linear_size)))
    rbf = kernels.ScaleKernel(kernels.RBFKernel(active_dims=stationary_dimensions))
    matern = kernels.ScaleKernel(kernels.MaternKernel(1.5, active_dims=stationary_dimensions))
    kernel = kernels.AdditiveKernel(constant, linear, rbf, matern).double()
    one = torch.ones((), dtype=torch.float64)
    constant.constant = hyperparameters.constant
    linear.variance = one
    rbf.outputscale = hyperparameters.rbf
    rbf.base_kernel.lengthscale = one
    matern.outputscale = hyperparameters.matern
    matern.base_kernel.lengthscale = math.sqrt(3) / hyperparameters.matern_inverse_lengthscale
    return kernel


@pytest.mark.parametrize("channel_count", [None, 1])
def test_posterior_matches_exact_gp(predict_with_gpytorch, channel_count):
    gp, (inputs, noise_variances, targets), _ = fit_gp(channel_count)
    process = gp.evaluate_at(torch.linspace(-1, 6, 15, dtype=torch.float64).view(5, 3))
    mean, covariance = predict_with_gpytorch(
        build_reference_kernel(process),
        build_reference_inputs(gp.evaluate_at(inputs)),
        noise_variances + gp.nugget,
        targets,
        build_reference_inputs(process),
    )
    covariance = covariance + gp.nugget * torch.eye(5)
    assert_close(process.mean, mean)
    assert_close(process.covariance, covariance)
    assert_close(process.variance, covariance.diagonal())


def test_nugget_is_shared_by_equal_inputs():
    gp, (inputs, _, _), _ = fit_gp()
    process = gp.evaluate_at(inputs[[0, 0]])
    assert_close(process.covariance, process.variance.expand(2, 2), rtol=0, atol=1e-4 * gp.nugget)


def test_neural_mean_flags_only_its_held_out_runs():
    gp, _, loo_errors = fit_gp(training_config=Adam(2))
    assert gp.has_neural_mean
    assert loo_errors.is_held_out.sum() == 24 // 4


def test_calibration_takes_effect_only_when_set():
    gp, (inputs, _, _), loo_errors = fit_gp()
    variance = gp.evaluate_at(inputs).variance
    # The error variance grows by a factor of e⁵ along the first input.
    residuals = (loo_errors.variances * inputs[:, 0].exp()).sqrt()[:, None]
    calibration = gp.compute_variance_calibration(
        inputs, loo_errors._replace(residuals=residuals), homoscedastic=False
    )
    assert torch.equal(gp.evaluate_at(inputs).variance, variance)
    gp.set_variance_calibration(calibration)
    log_scales = (gp.evaluate_at(inputs).variance / variance).log()
    expected = inputs[:, 0] - inputs[:, 0].exp().mean().log()
    assert_close(log_scales, expected, rtol=0, atol=0.3)


def test_whitening_preserves_the_mean():
    gp, (inputs, _, _), _ = fit_gp()
    expected = gp.evaluate_at(inputs).mean
    rotation = inputs.new_tensor([[0.6, -0.8], [0.8, 0.6]])
    error_modes = ErrorModes(inputs.new_tensor([3.0, 0.1]), rotation)
    gp.whiten_outputs(error_modes, inputs.new_zeros(()))
    assert_close(gp.evaluate_at(inputs).mean @ error_modes.covariance_root.T, expected)


def test_noise_and_nugget_reclassification_preserves_their_sum():
    gp, _, _ = fit_gp()
    total = gp.nugget + gp.noise_variance
    gp.merge_noise_into_nugget()
    assert (gp.nugget, gp.noise_variance) == (total, 0)
    gp.split_noise_from_nugget(1e-4)
    assert (gp.nugget, gp.noise_variance) == (total - 1e-4, 1e-4)
