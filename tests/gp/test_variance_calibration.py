"""The variance calibration on residuals from known distributions."""

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from botorch_opuq.gp.cross_fitting import CrossValidationResiduals, estimate_ensemble_error_ratio
from botorch_opuq.gp.error_modes import estimate_error_modes
from botorch_opuq.gp.std_scaling import estimate_mean_absolute_scale, estimate_quantile_scale
from botorch_opuq.gp.variance_calibration import (
    calibrate_variance,
    fit_component_weights,
    fit_log_variance_regression,
)
from botorch_opuq.surrogates.network_calibration import (
    NetworkResiduals,
    calibrate_network_variance,
    estimate_field_error_modes,
)
from botorch_opuq.surrogates.uncertainty import NLL

RUN_COUNT = 4000


def sample_normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def build_loo_errors(residuals, variances):
    return CrossValidationResiduals(residuals, variances, torch.ones(len(variances), dtype=bool))


def test_log_variance_regression_recovers_the_weights():
    features = sample_normal(RUN_COUNT, 3)
    weights = features.new_tensor([0.8, -0.4, 0.0])
    variances = 7 * (features @ weights).exp()
    squared_errors = variances * sample_normal(RUN_COUNT, 8).square().mean(1)
    regression = fit_log_variance_regression(features, squared_errors)
    assert_close(regression.weights, weights, rtol=0, atol=0.04)
    expected_bias = (7 / squared_errors.mean()).log()
    assert_close(regression.bias, expected_bias, rtol=0, atol=0.04)


def test_log_variance_regression_does_not_overfit_uninformative_features():
    squared_errors = sample_normal(60, 8).square().mean(1)
    regression = fit_log_variance_regression(sample_normal(60, 50), squared_errors)
    assert regression.loo_predictions.std() < 0.4 * squared_errors.log().std()


def test_component_weights_recover_the_variance():
    components = sample_normal(RUN_COUNT, 3).exp() * torch.tensor([1, 100, 0])
    weights = components.new_tensor([2.0, 0.005, 0.0])
    squared_errors = (components @ weights) * sample_normal(RUN_COUNT, 4).square().mean(1)
    assert_close(fit_component_weights(components, squared_errors), weights, rtol=0.1, atol=0)


def test_calibrated_variance_is_proportional_to_the_true_variance():
    components = sample_normal(RUN_COUNT, 2).exp()
    features = sample_normal(RUN_COUNT, 1)
    true_variances = components.sum(1) * (0.5 * features[:, 0]).exp()
    residuals = true_variances.sqrt()[:, None] * sample_normal(RUN_COUNT, 8)
    loo_errors = build_loo_errors(residuals, components[:, 0])
    calibration = calibrate_variance(loo_errors, features, components, homoscedastic=False)
    log_ratios = (loo_errors.variances / true_variances).log() + calibration.loo_log_scales
    assert log_ratios.std() < 0.1
    constant = calibrate_variance(loo_errors, features, None, homoscedastic=True)
    assert not constant.loo_log_scales.any()


def test_error_modes_recover_the_covariance():
    root = torch.tensor([[2.0, 0.0, 0.0], [1.0, 0.5, 0.0], [0.0, -1.0, 0.3]]).double()
    variances = sample_normal(RUN_COUNT).exp()
    log_scales = sample_normal(RUN_COUNT)
    stds = (variances * log_scales.exp()).sqrt()[:, None]
    loo_errors = build_loo_errors(stds * sample_normal(RUN_COUNT, 3) @ root.T, variances)
    modes = estimate_error_modes(
        loo_errors, log_scales, root.new_ones(3), 0 * variances, root.new_zeros(())
    )
    whitened_root = torch.linalg.solve(root, modes.covariance_root)
    assert_close(whitened_root @ whitened_root.T, torch.eye(3).double(), rtol=0, atol=0.08)
    assert (modes.stds.diff() < 0).all()


@pytest.mark.parametrize("estimate_scale", [estimate_quantile_scale, estimate_mean_absolute_scale])
def test_scale_of_gaussian_errors_is_their_std(estimate_scale):
    assert estimate_scale(3 * sample_normal(RUN_COUNT, 20)).item() == pytest.approx(3, rel=0.02)
    assert estimate_scale(torch.zeros(5, 3)) == 1


def test_scales_of_heavy_tailed_errors_match_their_quantiles():
    errors = torch.distributions.StudentT(3.0).sample((RUN_COUNT, 20))
    expected = stats.t(3).interval(0.9545)[1] / 2
    assert estimate_quantile_scale(errors).item() == pytest.approx(expected, rel=0.03)
    expected = stats.t(3).interval(0.93)[1] / 2
    assert estimate_mean_absolute_scale(errors).item() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("true_ratio", "run_count", "expected"),
    [(0.7, RUN_COUNT, 0.7), (0.1, RUN_COUNT, 0.5), (2.0, RUN_COUNT, 1.0), (0.64, 50, 0.8)],
)
def test_ensemble_error_ratio_ignores_held_out_members(true_ratio, run_count, expected):
    residuals = sample_normal(run_count, 2)
    fold_indices = torch.arange(run_count) % 4
    member_residuals = residuals.repeat(4, 1, 1)
    member_residuals[fold_indices, torch.arange(run_count)] *= 10
    ratio = estimate_ensemble_error_ratio(true_ratio * residuals, member_residuals, fold_indices)
    assert ratio.item() == pytest.approx(expected, rel=1e-3)


def test_network_calibration_recovers_the_held_out_std():
    """The network's σ has the wrong exponent, and its training errors are optimistic."""
    std_levels = sample_normal(300).exp()
    gp_variances = sample_normal(300).exp()
    output_stds = torch.linspace(0.5, 2, 40, dtype=torch.float64)
    true_stds = (std_levels * (0.3 + 0.7 * gp_variances)).sqrt()[:, None] * output_stds
    errors = true_stds * sample_normal(300, 40)
    errors[250:] *= 0.1
    residuals = NetworkResiduals(
        errors / std_levels[:, None], errors.square().mean(1), std_levels, held_out_count=250
    )
    modes = estimate_field_error_modes(residuals)
    calibration = calibrate_network_variance(
        residuals, modes, gp_variances, errors.new_zeros(()), NLL(), torch.float64
    )
    stationary_weight, gp_weight = calibration.process_weights
    process_stds = (stationary_weight + gp_weight * gp_variances).sqrt()
    stds = (std_levels**calibration.std_exponent * process_stds)[:, None] * modes.norm(dim=0)
    assert calibration.std_exponent == 0.5
    assert (stds / true_stds).log().square().mean().sqrt() < 0.1
    assert torch.equal(residuals.standardized_residuals, errors / std_levels[:, None])
