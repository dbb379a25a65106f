"""Selection of each parameter's transform and relevance, by the marginal likelihood of a pilot GP.

The pilot GP has a constant, a linear and an RBF term, and one lengthscale per parameter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.data.input_encoder import InputSelection
from botorch_opuq.data.parameter_transforms import (
    EXPONENTS,
    ParameterSpec,
    apply_power_transform,
    compute_linear_widths,
    get_fixed_exponents,
)
from botorch_opuq.gp.marginal_likelihood import compress_targets, solve_gp_system
from botorch_opuq.training.lbfgs import minimize_lbfgs


@dataclass(frozen=True)
class _SelectionConstants:
    """Empirical settings of the pilot GP and of the selection."""

    # A step is cubic in the number of rows, which grows with the number of parameters.
    base_row_count: int = 96
    rows_per_parameter: int = 4
    max_row_count: int = 384
    # More lengthscales need more steps.
    base_step_count: int = 20
    max_step_count: int = 50
    # The logarithms of the linear variance, the RBF variance and the nugget.
    initial_log_variances: tuple[float, ...] = (-2.0, 0.0, -6.0)
    min_nugget: float = 1e-9
    log_parameter_penalty: float = 0.04
    # Akaike's penalty on each separate lengthscale of a relevant parameter.
    ard_penalty: float = 1.0
    # Over a smaller ratio of magnitudes, the kernel's warp represents any power law.
    min_magnitude_ratio: float = 4.0
    # The gain in log likelihood that each transform must achieve, in units of `log(row_count)`.
    transform_penalty: float = 1.0
    # Parameters keep their full weight down to this fraction of the largest inverse lengthscale.
    full_relevance_ratio: float = 0.1


_CONSTANTS = _SelectionConstants()


class _PilotGP:
    """`b` pilot GPs on the same runs, which differ in the exponents of their transforms.

    Args:
        inputs: `n x p`, in the user's units.
        targets: `n x r`.
        linear_widths: The `p` widths of the transforms.
        exponents: `b x 1 x p` initial exponents.
        is_trainable: `b x 1 x p` flags of the exponents that are optimised.
        has_ard: `b x 1 x 1` flags of the GPs with one lengthscale per parameter, not a shared one.
    """

    def __init__(
        self,
        inputs: Tensor,
        targets: Tensor,
        linear_widths: Tensor,
        exponents: Tensor,
        is_trainable: Tensor,
        has_ard: Tensor,
    ) -> None:
        self._inputs = inputs
        self._targets = compress_targets(targets)
        self._linear_widths = linear_widths
        self._initial_exponents = exponents
        self._is_trainable = is_trainable
        self._has_ard = has_ard
        self._identity = torch.eye(len(inputs), dtype=inputs.dtype, device=inputs.device)
        self._exponent_logits = torch.zeros_like(exponents)
        self._log_ard_weights = torch.zeros_like(exponents)
        self._log_inverse_lengthscale = torch.zeros_like(exponents[..., :1])
        self._log_variances = inputs.new_tensor(_CONSTANTS.initial_log_variances).repeat(
            len(exponents), 1
        )

    @property
    def exponents(self) -> Tensor:
        """The `b x 1 x p` current exponents."""
        return self._exponent_logits.sigmoid().where(self._is_trainable, self._initial_exponents)

    @property
    def inverse_lengthscales(self) -> Tensor:
        """`b x 1 x p`, for inputs with a total variance of 1."""
        return (self._log_ard_weights * self._has_ard + self._log_inverse_lengthscale).exp()

    def fit(self) -> Tensor:
        """Optimise the hyperparameters, and return the `b` negative log posterior densities."""
        parameters = [self._log_ard_weights, self._log_inverse_lengthscale, self._log_variances]
        step_count = _CONSTANTS.base_step_count + self._inputs.shape[1] // 2
        step_count = min(step_count, _CONSTANTS.max_step_count)
        minimize_lbfgs(self._compute_losses, [*parameters, self._exponent_logits], step_count)
        return self._compute_losses()[0] * len(self._inputs)

    def _compute_losses(self) -> tuple[Tensor, Tensor]:
        """Return the `b` losses per row, and a scalar with the gradient of their sum."""
        row_count, parameter_count = self._inputs.shape
        points = apply_power_transform(self._inputs, self.exponents, self._linear_widths)
        variances, means = torch.var_mean(points, 1, correction=0, keepdim=True)
        points = (points - means) * (
            self.inverse_lengthscales * (parameter_count * variances + 1e-100).rsqrt()
        )
        gram_matrix = points @ points.mT
        half_norms = points.square().sum(2, keepdim=True) / 2
        linear, rbf, nugget = self._log_variances.exp().T[..., None, None]
        covariance = (
            1
            + linear * gram_matrix
            + rbf * (gram_matrix - half_norms - half_norms.mT).exp()
            + (nugget + _CONSTANTS.min_nugget * rbf) * self._identity
        )
        solution = solve_gp_system(covariance, self._targets, self._identity)
        outputscale = (solution.quadratic_form / row_count).clamp_min(1e-300)
        log_parameters = [self._log_ard_weights, self._log_inverse_lengthscale]
        penalty = _CONSTANTS.log_parameter_penalty * torch.cat(log_parameters, 2).square().sum(
            (1, 2)
        )
        # Without evidence, an exponent returns to 1.
        penalty = penalty + (self._initial_exponents - self.exponents).sum((1, 2))
        losses = penalty + row_count / 2 * outputscale.log() + solution.half_log_determinant
        gradient_proxy = penalty.sum() + solution.linearize_loss(covariance, outputscale)
        losses = losses.nan_to_num(nan=math.inf, posinf=math.inf, neginf=math.inf)
        return losses / row_count, gradient_proxy / row_count


def select_inputs(
    inputs: Tensor, targets: Tensor, parameters: Sequence[ParameterSpec]
) -> list[InputSelection]:
    """Select the transforms that are "auto", and reduce the weights of irrelevant parameters.

    Args:
        inputs: `n x p` parameters, in the user's units.
        targets: `n x r` float64 coefficients with a total variance of about 1.
        parameters: The `p` columns.

    Returns:
        The best selection. Without evidence for a change, its free exponents and its weights are
        1. If it has automatic transforms, the best selection without any follows.
    """
    inputs = inputs.double()
    exponents = get_fixed_exponents(parameters, inputs)
    weights = torch.ones_like(exponents)
    is_varying = inputs.amax(0) > inputs.amin(0)
    is_candidate = _find_transform_candidates(inputs, parameters)
    row_count = _CONSTANTS.base_row_count + _CONSTANTS.rows_per_parameter * len(parameters)
    row_count = min(row_count, _CONSTANTS.max_row_count, len(inputs))
    if not targets.any() or not (is_candidate.any() or is_varying.sum() > 1):
        return [InputSelection(exponents, weights)]

    rows = torch.linspace(0, len(inputs) - 1, row_count, device=inputs.device).round().long()
    # The candidates: a shared lengthscale, separate lengthscales, and those with transforms.
    member_indices = torch.arange(2 + int(is_candidate.any()), device=inputs.device)[:, None, None]
    is_trainable = (member_indices == 2) & is_candidate[is_varying]
    has_ard = member_indices > 0
    pilot = _PilotGP(
        inputs[rows][:, is_varying],
        targets[rows],
        compute_linear_widths(inputs)[is_varying],
        exponents[is_varying].expand(is_trainable.shape),
        is_trainable,
        has_ard,
    )
    losses = pilot.fit()
    named_exponents = inputs.new_tensor(list(EXPONENTS.values()))
    nearest_indices = (pilot.exponents[:, 0, :, None] - named_exponents).abs().argmin(2)
    rounded_exponents = named_exponents[nearest_indices]
    inverse_lengthscales = pilot.inverse_lengthscales[:, 0]
    # The reference is capped at a lengthscale of one standard deviation, so that a rapidly varying
    # parameter does not make the others irrelevant.
    reference = inverse_lengthscales.amax(1, keepdim=True).clamp_max(is_varying.sum().sqrt())
    relevances = inverse_lengthscales / reference
    member_weights = (relevances / _CONSTANTS.full_relevance_ratio).clamp_max(1)
    rounded_exponents = rounded_exponents.where(member_weights == 1, exponents[is_varying])
    transform_counts = (rounded_exponents != exponents[is_varying]).sum(1)
    scores = losses + _CONSTANTS.transform_penalty * math.log(row_count) * transform_counts
    scores = scores + _CONSTANTS.ard_penalty * has_ard.flatten() * member_weights.sum(1)
    indices = [int(scores.argmin())]
    if transform_counts[indices[0]]:
        indices.append(int(scores.where(transform_counts == 0, torch.inf).argmin()))
    return [
        InputSelection(
            exponents.masked_scatter(is_varying, rounded_exponents[index]),
            weights.masked_scatter(is_varying, member_weights[index]),
            is_isotropic=index == 0,
        )
        for index in indices
    ]


def _find_transform_candidates(inputs: Tensor, parameters: Sequence[ParameterSpec]) -> Tensor:
    """Flag the "auto" columns of one sign whose magnitudes differ enough for a power law."""
    is_auto = torch.tensor([item.transform == "auto" for item in parameters], device=inputs.device)
    magnitudes = inputs.abs()
    smallest = magnitudes.where(magnitudes > 0, torch.inf).amin(0)
    has_one_sign = (inputs >= 0).all(0) | (inputs <= 0).all(0)
    has_interior_value = ((inputs > inputs.amin(0)) & (inputs < inputs.amax(0))).any(0)
    is_wide = magnitudes.amax(0) >= _CONSTANTS.min_magnitude_ratio * smallest
    return is_auto & has_one_sign & has_interior_value & is_wide
