"""Pure functions that fit an input-dependent scale of the GP's variance to its LOO residuals."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.gp.cross_fitting import CrossValidationResiduals


@dataclass(frozen=True)
class _CalibrationConstants:
    """Empirical settings of the variance models."""

    # Candidates for LOO selection, relative to the total variance of the features. The last one
    # makes the regression constant.
    relative_ridges: tuple[float, ...] = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0, 1e9)
    # Fewer squared errors are too noisy to reveal a dependence on the input.
    min_regression_runs: int = 8
    # Added to the squared errors, relative to their mean, so that near-zero errors do not dominate
    # their logarithms.
    relative_error_floor: float = 1e-3
    # Bounds the LOO prediction of a row whose leverage rounds to 1.
    min_leverage_complement: float = 1e-9
    # A fixed count, which needs no convergence test on the host.
    multiplicative_update_count: int = 300


_CONSTANTS = _CalibrationConstants()


class LogVarianceRegression(NamedTuple):
    """The logarithm of a variance scale, as `(features @ weights + bias).clamp(*limits)`.

    Attributes:
        weights: One for each feature.
        bias: A scalar.
        limits: The minimum and maximum over the training runs, which prevent extrapolation.
        loo_predictions: The `n` LOO values at the training runs.
    """

    weights: Tensor
    bias: Tensor
    limits: Tensor
    loo_predictions: Tensor

    @classmethod
    def create_constant(cls, features: Tensor) -> "LogVarianceRegression":
        """Return the regression that gives a scale of 1 for all `n x j` `features`."""
        run_count, feature_count = features.shape
        return cls(
            weights=features.new_zeros(feature_count),
            bias=features.new_zeros(()),
            limits=features.new_zeros(2),
            loo_predictions=features.new_zeros(run_count),
        )


class VarianceCalibration(NamedTuple):
    """The input-dependent correction of a GP's variance. Its average level is about 1.

    Attributes:
        component_weights: The weights of the variance components, whose sum replaces the GP's
            variance. Empty if there are no components.
        regression: The scale that multiplies that variance.
        loo_log_scales: For each of the `n` training runs, the LOO logarithm of the calibrated
            variance divided by the GP's variance.
    """

    component_weights: Tensor
    regression: LogVarianceRegression
    loo_log_scales: Tensor


def calibrate_variance(
    loo_errors: CrossValidationResiduals,
    features: Tensor,
    variance_components: Tensor | None,
    *,
    homoscedastic: bool,
) -> VarianceCalibration:
    """Fit the variance of the residual norms as a function of the input.

    Args:
        loo_errors: The residuals at `n` runs.
        features: `n x j` regressors of the log variance scale.
        variance_components: `n x s` non-negative terms of the variance, or None to use the GP's.
        homoscedastic: Whether the scale is constant instead of a function of `features`.

    Returns:
        The calibration.
    """
    squared_errors = loo_errors.residuals.square().sum(1)
    variances = loo_errors.variances
    component_weights = variances.new_empty(0)
    if variance_components is not None:
        # The average level is left to the error modes, so it is divided out here.
        average_scale = (squared_errors / variances).mean()
        component_weights = fit_component_weights(variance_components, squared_errors)
        component_weights = component_weights / average_scale
        variances = variance_components @ component_weights
    if homoscedastic:
        regression = LogVarianceRegression.create_constant(features)
    else:
        regression = fit_log_variance_regression(features, squared_errors / variances)
    loo_log_scales = regression.loo_predictions + (variances / loo_errors.variances).log()
    return VarianceCalibration(component_weights, regression, loo_log_scales)


def fit_log_variance_regression(features: Tensor, squared_errors: Tensor) -> LogVarianceRegression:
    """Fit the logarithms of squared errors by ridge regression.

    The penalty and the bias minimise the Gaussian negative log-likelihood of the LOO predictions.

    Args:
        features: `n x j`.
        squared_errors: `n` squared standardised errors.

    Returns:
        The log variance relative to the mean of `squared_errors`.
    """
    run_count = len(features)
    if run_count < _CONSTANTS.min_regression_runs or not squared_errors.any():
        return LogVarianceRegression.create_constant(features)
    log_errors = (squared_errors + _CONSTANTS.relative_error_floor * squared_errors.mean()).log()
    log_errors = log_errors - log_errors.mean()
    feature_means = features.mean(0)
    left_vectors, singular_values, right_vectors = torch.linalg.svd(
        features - feature_means, full_matrices=False
    )
    eigenvalues = singular_values.square()
    projected_errors = log_errors @ left_vectors

    # The first axis indexes the candidate penalties.
    ridges = features.new_tensor(_CONSTANTS.relative_ridges)[:, None]
    ridges = ridges * (eigenvalues.sum() / run_count + 1e-30)
    shrinkage = eigenvalues / (eigenvalues + ridges)
    predictions = (shrinkage * projected_errors) @ left_vectors.T
    leverages = shrinkage @ left_vectors.square().T
    leverage_complements = (1 - leverages).clamp_min(_CONSTANTS.min_leverage_complement)
    loo_predictions = log_errors - (log_errors - predictions) / leverage_complements
    loo_predictions = loo_predictions.clamp(*predictions.aminmax(dim=1, keepdim=True))
    optimal_offsets = (squared_errors * (-loo_predictions).exp()).mean(1).log()
    best_index = int((optimal_offsets + loo_predictions.mean(1)).argmin())

    ridge_filter = singular_values / (eigenvalues + ridges[best_index])
    weights = (ridge_filter * projected_errors) @ right_vectors
    offset = optimal_offsets[best_index] - squared_errors.mean().log()
    return LogVarianceRegression(
        weights=weights,
        bias=offset - feature_means @ weights,
        limits=torch.stack(predictions[best_index].aminmax()) + offset,
        loo_predictions=loo_predictions[best_index] + offset,
    )


def fit_component_weights(variance_components: Tensor, squared_errors: Tensor) -> Tensor:
    """Fit `variance = variance_components @ weights` by Gaussian maximum likelihood.

    Multiplicative updates keep the weights non-negative. Unlike a clamped regression, the sum
    extrapolates: it grows as fast as its fastest-growing component.

    Args:
        variance_components: `n x s` non-negative values.
        squared_errors: `n`.

    Returns:
        The `s` weights.
    """
    medians = variance_components.median(0).values
    weights = (squared_errors.mean() / len(medians) / medians).where(medians > 1e-28, 0)
    for _ in range(_CONSTANTS.multiplicative_update_count):
        variances = variance_components @ weights
        gradient_terms = torch.stack([squared_errors / variances**2, 1 / variances])
        numerators, denominators = (gradient_terms @ variance_components).unbind()
        weights = weights * (numerators / denominators).nan_to_num(0).sqrt()
    return weights
