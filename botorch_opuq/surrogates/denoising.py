"""Separation of white noise and outliers from the training fields of the POD-GP surrogate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.data.pod import POD
from botorch_opuq.gp.cross_fitting import CrossValidationResiduals
from botorch_opuq.gp.deep_kernel_gp import DeepKernelGP
from botorch_opuq.gp.kernels import KernelConfig
from botorch_opuq.surrogates.truncation import MAX_RESIDUAL_MODES
from botorch_opuq.training.likelihoods import Likelihood


@dataclass(frozen=True)
class _NoiseTestConstants:
    """Empirical settings of the test for noise."""

    # Bounds the cost of the additional GP fit.
    max_runs: int = 512
    # Pure noise leaves a fraction of 1 unexplained. The margin allows for sampling error.
    min_unexplained_fraction: float = 0.8


_CONSTANTS = _NoiseTestConstants()


def is_spectral_tail_noise(inputs: Tensor, pod: POD, input_channel_count: int | None) -> bool:
    """Test whether a GP fails to predict the POD coefficients beyond the signal rank.

    Args:
        inputs: The `n x p` training inputs.
        pod: The POD of the outputs, whose spectrum has a noise plateau.
        input_channel_count: The number of channels if the inputs are functions, else None.

    Returns:
        Whether the plateau is noise instead of a rough signal.
    """
    permutation = torch.randperm(len(pod.row_indices), device=inputs.device)
    rows = pod.row_indices[permutation[: _CONSTANTS.max_runs]]
    tail = pod.coefficients[rows, pod.noise_estimate.signal_rank :]
    tail = tail / tail.square().sum(1).mean().sqrt()
    gp = DeepKernelGP(KernelConfig(use_features=False))
    loo_errors = gp.fit(inputs[rows], tail, None, channel_count=input_channel_count)
    unexplained_fraction = loo_errors.residuals.square().sum(1).mean()
    return bool(unexplained_fraction > _CONSTANTS.min_unexplained_fraction)


def compute_basis_noise_factors(fields: Tensor, pod: POD) -> Tensor:
    """Represent the noise that the center and the modes of a POD retain from their runs.

    Args:
        fields: The `n x m` noisy fields.
        pod: Their POD, truncated to the signal rank, so that its residuals are noise.

    Returns:
        `j x m` factors of the covariance of that error, which is the same at all inputs.
    """
    mode_count = len(pod.basis)
    rows = pod.row_indices[:MAX_RESIDUAL_MODES]
    residual_degrees_of_freedom = len(pod.row_indices) - mode_count - 1
    variance_per_factor = (mode_count + 2) / residual_degrees_of_freedom / len(rows)
    return pod.compute_residuals(fields, rows).mul_(pod.scale * variance_per_factor**0.5)


def shrink_outliers(
    fields: Tensor, pod: POD, loo_errors: CrossValidationResiduals, likelihood: Likelihood
) -> Tensor:
    """Move outlying values towards their LOO predictions: one step of reweighted least squares.

    Args:
        fields: The `n x m` observed fields.
        pod: The POD to which the GP was fitted.
        loo_errors: The GP's residuals.
        likelihood: The heavy-tailed distribution that determines the weights.

    Returns:
        `n x m` fields.
    """
    loo_coefficients = (pod.coefficients - loo_errors.residuals).to(fields)
    loo_mean = pod.center + pod.scale * (loo_coefficients @ pod.basis)
    z_scores = (fields - loo_mean) / pod.scale / loo_errors.variances.sqrt()[:, None]
    irls_weights = likelihood.compute_irls_weights(z_scores)
    return loo_mean.lerp(fields.to(loo_mean), irls_weights).to(fields)
