"""Training losses."""

import math

from torch import Tensor

from botorch_opuq.training.likelihoods import GAUSSIAN, Likelihood

# The Gaussian NLL is exact up to this squared standardised error, 3σ, and linearised beyond it.
_MAX_EXACT_SQUARED_ERROR = 9

# These keep logarithms, quotients and the gradient of the square root finite at zero error.
_ERROR_EPSILON = 1e-12
_SQRT_EPSILON = 1e-16


def compute_log_std_loss(rms_error: Tensor, log_std: Tensor) -> Tensor:
    """Compute the mean Gaussian NLL, continued linearly in `log_std` for errors beyond 3σ.

    The gradient of the exact NLL is unbounded there, so one batch could destabilise training.

    Args:
        rms_error: Non-negative root-mean-square errors, of any shape.
        log_std: The predicted log σ, broadcastable with `rms_error`.

    Returns:
        The scalar loss, without the constant `log(2π) / 2`.
    """
    log_squared_error = 2 * ((rms_error + _ERROR_EPSILON).log() - log_std)
    threshold = math.log(_MAX_EXACT_SQUARED_ERROR)
    clamped_squared_error = log_squared_error.clamp_max(threshold).exp()
    linear_factor = 1 + (log_squared_error - threshold).relu()
    return (log_std + clamped_squared_error * linear_factor / 2).mean()


def downweight_noisy_errors(errors: Tensor, target_variances: Tensor) -> Tensor:
    """Scale the errors against uncertain targets to the size of those against exact targets.

    A target whose variance is far above the network's error is thereby masked.

    Args:
        errors: Predictions minus targets, of any shape.
        target_variances: The variances of the targets, broadcastable with `errors`.

    Returns:
        The scaled errors. The factors are detached.
    """
    squared_errors = errors.detach().square()
    # The network's error is estimated mainly from the precise targets.
    weights = 1 / (squared_errors.mean() + target_variances + _ERROR_EPSILON)
    weights = weights.square().expand_as(errors)
    error_variance = (weights * squared_errors).sum() / weights.sum() + _ERROR_EPSILON
    return errors * (error_variance / (error_variance + target_variances)).sqrt()


def compute_relative_l2_loss(
    error: Tensor,
    noise_variance: Tensor | None,
    relative_norms: Tensor,
    column_weights: Tensor | None = None,
    likelihood: Likelihood = GAUSSIAN,
) -> Tensor:
    """Compute the mean over runs of the relative root-mean-square error.

    Without the square root, the few runs with the largest errors would dominate the gradient.

    Args:
        error: `n x m` errors.
        noise_variance: `n x m` known noise variances, or None. Noisy values get less weight.
        relative_norms: The `n` norms by which the runs' errors are divided.
        column_weights: The `m` weights of the squared errors, with a mean of 1; or None.
        likelihood: A heavy-tailed likelihood gives outliers less weight.

    Returns:
        The scalar loss.
    """
    squared_error = error.square()
    if likelihood is not GAUSSIAN:
        squared_error = squared_error * likelihood.compute_irls_weights(error)
    if noise_variance is not None:
        error_variance = squared_error.detach().mean() + _ERROR_EPSILON
        squared_error = squared_error * (error_variance / (error_variance + noise_variance))
    if column_weights is not None:
        squared_error = squared_error * column_weights
    return ((squared_error.mean(1) + _SQRT_EPSILON).sqrt() / relative_norms).mean()
