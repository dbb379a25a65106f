"""L-BFGS on a batch of independent problems.

`torch.optim.LBFGS` would couple the problems through one line search, and it synchronises with the
device at every step. Here each problem has its own curvature history and step size.

Shapes: `b` problems, `p` variables per problem, `h` curvature pairs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from botorch_opuq.training.cuda_graphs import CUDAGraphRunner

BatchedLoss: TypeAlias = Callable[[], tuple[Tensor, Tensor]]

# Conventional values. A pair without positive curvature would make the approximation indefinite.
_HISTORY_SIZE = 20
_ARMIJO_CONSTANT = 1e-4
_MIN_CURVATURE = 1e-10

# Empirical step control, for variables of order 1 such as log-hyperparameters.
_MAX_FIRST_STEP_NORM = 0.5
_MAX_COORDINATE_STEP = 2.0
_BACKTRACKING_FACTOR = 0.3
_SCALE_GROWTH_FACTOR = 2


class _LBFGSState(NamedTuple):
    """The state of all problems.

    Attributes:
        iterate: The `b x p` last accepted variables.
        loss: The `b x 1` losses at `iterate`.
        gradient: The `b x p` gradients at `iterate`.
        step_history: `b x h x p` steps, oldest first. A row without a curvature pair is zero.
        gradient_change_history: The `b x h x p` changes of the gradient over those steps.
        inverse_hessian_scale: The `b x 1` multiples of the identity that the pairs update.
        step_size: The `b x 1` multipliers of the next search direction.
    """

    iterate: Tensor
    loss: Tensor
    gradient: Tensor
    step_history: Tensor
    gradient_change_history: Tensor
    inverse_hessian_scale: Tensor
    step_size: Tensor


class _FlatObjective:
    """The losses as a function of the `b x p` concatenation of the parameters."""

    def __init__(self, compute_losses: BatchedLoss, parameters: list[Tensor]) -> None:
        self.compute_losses = compute_losses
        self.parameters = parameters
        self.sizes = [parameter[0].numel() for parameter in parameters]

    def set_parameters(self, iterate: Tensor) -> None:
        for parameter, values in zip(self.parameters, iterate.split(self.sizes, 1), strict=True):
            parameter.data = values.reshape(parameter.shape).contiguous()

    def compute_loss_and_gradient(self, iterate: Tensor) -> tuple[Tensor, Tensor]:
        """Return `b x 1` losses and `b x p` gradients, with non-finite gradients set to 0."""
        self.set_parameters(iterate)
        with torch.enable_grad():
            losses, total_loss = self.compute_losses()
            gradients = torch.autograd.grad(total_loss, self.parameters, materialize_grads=True)
        flat_gradient = torch.cat([gradient.flatten(1) for gradient in gradients], 1)
        return losses.detach()[:, None], flat_gradient.nan_to_num(0, 0, 0)


def minimize_lbfgs(
    compute_losses: BatchedLoss, parameters: Sequence[Tensor], step_count: int
) -> None:
    """Minimise `b` losses in place, with one evaluation per step.

    A step that fails the Armijo condition is rejected, and the next one backtracks.

    Args:
        compute_losses: Returns the `b` losses at the current parameters, infinite where undefined,
            and a scalar whose gradient is that of their sum.
        parameters: Leaf tensors with the `b` problems on their first axis. They do not require
            gradients afterwards.
        step_count: The number of evaluations after the first.
    """
    parameters = [parameter for parameter in parameters if parameter.numel()]
    objective = _FlatObjective(compute_losses, parameters)
    for parameter in parameters:
        parameter.requires_grad_(True)
    iterate = torch.cat([parameter.detach().flatten(1) for parameter in parameters], 1)
    loss, gradient = objective.compute_loss_and_gradient(iterate)
    history_shape = (len(iterate), _HISTORY_SIZE, iterate.shape[1])
    gradient_norm = gradient.norm(dim=1, keepdim=True)
    state = _LBFGSState(
        iterate=iterate,
        loss=loss,
        gradient=gradient,
        step_history=iterate.new_zeros(history_shape),
        gradient_change_history=iterate.new_zeros(history_shape),
        inverse_hessian_scale=_MAX_FIRST_STEP_NORM / gradient_norm.clamp_min(1),
        step_size=torch.ones_like(gradient_norm),
    )

    def update_state(*tensors: Tensor) -> _LBFGSState:
        return _compute_next_state(objective, _LBFGSState(*tensors))

    graph_runner = CUDAGraphRunner(update_state)
    for _ in range(step_count):
        state = graph_runner(*state)
    objective.set_parameters(state.iterate.clone())
    for parameter in parameters:
        parameter.requires_grad_(False)


def _compute_next_state(objective: _FlatObjective, state: _LBFGSState) -> _LBFGSState:
    """Evaluate one trial step for each problem, and accept or reject it without branching."""
    step = state.step_size * _compute_search_direction(state)
    step /= (step.abs().amax(1, keepdim=True) / _MAX_COORDINATE_STEP).clamp_min(1)
    trial_iterate = state.iterate + step
    trial_loss, trial_gradient = objective.compute_loss_and_gradient(trial_iterate)
    directional_derivative = (state.gradient * step).sum(1, keepdim=True)
    is_accepted = trial_loss <= state.loss + _ARMIJO_CONSTANT * directional_derivative

    gradient_change = trial_gradient - state.gradient
    curvature = (step * gradient_change).sum(1, keepdim=True)
    is_valid_pair = is_accepted & (curvature > _MIN_CURVATURE)
    secant_scale = curvature / gradient_change.square().sum(1, keepdim=True)
    # An accepted step without positive curvature suggests that a longer one would succeed.
    scale = state.inverse_hessian_scale
    fallback_scale = (_SCALE_GROWTH_FACTOR * scale).where(is_accepted, scale)
    return _LBFGSState(
        iterate=trial_iterate.where(is_accepted, state.iterate),
        loss=trial_loss.where(is_accepted, state.loss),
        gradient=trial_gradient.where(is_accepted, state.gradient),
        step_history=_shift_history(state.step_history, step * is_valid_pair),
        gradient_change_history=_shift_history(
            state.gradient_change_history, gradient_change * is_valid_pair
        ),
        inverse_hessian_scale=secant_scale.where(is_valid_pair, fallback_scale),
        step_size=torch.where(is_accepted, 1.0, _BACKTRACKING_FACTOR * state.step_size),
    )


def _shift_history(history: Tensor, newest_row: Tensor) -> Tensor:
    """Drop the oldest row of a `b x h x p` history, and append the `b x p` `newest_row`."""
    return torch.cat([history[:, 1:], newest_row[:, None]], 1)


def _compute_search_direction(state: _LBFGSState) -> Tensor:
    """Compute the `b x p` quasi-Newton directions.

    Each loop of the two-loop recursion is one triangular solve. A zero row of the history gets a
    unit diagonal entry, and so has no effect.
    """
    steps = state.step_history
    gradient_changes = state.gradient_change_history
    gradient = state.gradient[..., None]
    inner_products = steps @ gradient_changes.mT
    curvatures = inner_products.diagonal(dim1=1, dim2=2)
    upper_triangle = inner_products.triu() + torch.diag_embed((curvatures == 0).to(inner_products))
    backward_weights = torch.linalg.solve_triangular(upper_triangle, steps @ gradient, upper=True)
    scale = state.inverse_hessian_scale[..., None]
    scaled_gradient = scale * (gradient - gradient_changes.mT @ backward_weights)
    residual = curvatures[..., None] * backward_weights - gradient_changes @ scaled_gradient
    forward_weights = torch.linalg.solve_triangular(upper_triangle.mT, residual, upper=False)
    return -(scaled_gradient + steps.mT @ forward_weights)[..., 0]
