"""Training of a `DeepKernel` by the marginal likelihood of the output modes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.gp.kernels import DeepKernel
from botorch_opuq.gp.sweeps import Sweep
from botorch_opuq.training.lbfgs import minimize_lbfgs


@dataclass(frozen=True)
class _LikelihoodConstants:
    """Empirical settings of the training objective."""

    # Relative to the prior variance. Larger than the solvers' jitter, because a failed
    # factorisation is not retried during training: it rejects the step.
    relative_jitter: float = 1e-11
    # A step is cubic in this size. Larger blocks would capture more of the correlations.
    max_block_size: int = 384


_CONSTANTS = _LikelihoodConstants()


class KernelTrainingData(NamedTuple):
    """The training runs, in float64.

    Attributes:
        get_scaled_inputs: Maps row indices to their `... x p` scaled inputs, which are too large
            to hold for all rows.
        encoded_inputs: `n x k`.
        targets: `n x r` mode coefficients, with a total variance of about 1.
        noise_variances: `n` known noise variances, summed over the modes, or None.
        sweep: The swept inputs, if any.
    """

    get_scaled_inputs: Callable[[Tensor], Tensor]
    encoded_inputs: Tensor
    targets: Tensor
    noise_variances: Tensor | None
    sweep: Sweep | None = None


class BlockSolution(NamedTuple):
    """For the `F` covariance matrices `K` of a block and its targets `Y`.

    Attributes:
        precision: `K⁻¹`.
        weights: `K⁻¹ Y`.
        quadratic_form: `trace(Yᵀ K⁻¹ Y)`.
        half_log_determinant: `log det(K) / 2`; infinite if the factorisation failed.
    """

    precision: Tensor
    weights: Tensor
    quadratic_form: Tensor
    half_log_determinant: Tensor

    def linearize_loss(self, covariance: Tensor, outputscale: Tensor) -> Tensor:
        """Return a scalar with the gradient of the summed negative log likelihoods.

        The gradient with respect to the covariance is `(K⁻¹ - W Wᵀ) / 2` for the weights `W`. The
        closed form avoids backpropagation through the factorisation.

        Args:
            covariance: The `F x b x b` matrices `K`, in the autograd graph.
            outputscale: The `F` factors on them.
        """
        weights = self.weights / outputscale.sqrt()[:, None, None]
        gradient = torch.baddbmm(self.precision, weights, weights.mT, alpha=-1)
        return torch.dot(covariance.flatten(), gradient.flatten()) / 2


def compress_targets(targets: Tensor) -> Tensor:
    """Reduce `... x b x r` targets `Y` to at most `b` columns with the same `Y Yᵀ`."""
    if targets.shape[-1] <= targets.shape[-2]:
        return targets
    return torch.linalg.qr(targets.mT, mode="r").R.mT


def solve_gp_system(covariance: Tensor, targets: Tensor, identity: Tensor) -> BlockSolution:
    """Factorise covariance matrices outside the autograd graph.

    Args:
        covariance: `F x b x b`.
        targets: `[F x] b x r`.
        identity: The `b x b` identity matrix.
    """
    factor, error_codes = torch.linalg.cholesky_ex(covariance.detach())
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
    whitened_targets = inverse_factor @ targets
    half_log_determinant = factor.diagonal(dim1=1, dim2=2).log().sum(1)
    return BlockSolution(
        precision=inverse_factor.mT @ inverse_factor,
        weights=inverse_factor.mT @ whitened_targets,
        quadratic_form=whitened_targets.square().sum((1, 2)),
        half_log_determinant=half_log_determinant.masked_fill(error_codes > 0, math.inf),
    )


class _LikelihoodBlock:
    """A block of `b` rows for each member, with the tensors that are constant during training."""

    def __init__(
        self, kernel: DeepKernel, data: KernelTrainingData, rows: Tensor, train_network: bool
    ) -> None:
        block_size = rows.shape[1]
        scaled_inputs = data.get_scaled_inputs(rows)
        self.kernel = kernel
        self.gram_matrix = scaled_inputs @ scaled_inputs.mT
        self.encoded_inputs = data.encoded_inputs[rows]
        self.network_inputs = self.encoded_inputs
        if data.sweep is not None:
            self.network_inputs = self.encoded_inputs * ~data.sweep.is_coarse
        self.targets = compress_targets(data.targets[rows])
        self.noise_variances = 0.0 if data.noise_variances is None else data.noise_variances[rows]
        self.identity = torch.eye(block_size, dtype=scaled_inputs.dtype, device=rows.device)
        self.frozen_hidden_units = (
            None if train_network else kernel.compute_hidden_units(self.encoded_inputs)
        )

    def compute_covariance(self) -> Tensor:
        """Return the `F x b x b` covariances of the targets, including nugget and noise."""
        hidden_units = self.frozen_hidden_units
        if hidden_units is None:
            hidden_units = self.kernel.compute_hidden_units(self.network_inputs)
        squared_norms = self.gram_matrix.diagonal(dim1=1, dim2=2)
        embedding = self.kernel.embed_inputs(self.encoded_inputs, squared_norms, hidden_units)
        hyperparameters = self.kernel.compute_member_hyperparameters()
        jitter = _CONSTANTS.relative_jitter * hyperparameters.compute_variance(embedding)
        diagonal = jitter + hyperparameters.nugget[..., 0] + self.noise_variances
        covariance = hyperparameters.compute_covariance(embedding, embedding, self.gram_matrix)
        return covariance + torch.diag_embed(diagonal)


class MarginalLikelihoodLoss:
    """Each member's negative log marginal likelihood plus negative log prior, per row.

    All modes share the kernel, so one factorisation serves them all, and the likelihood is their
    average. The rows are split into blocks that are treated as independent, which makes the cost
    linear in the row count. Unless the noise is known, the outputscale is profiled out.

    Args:
        kernel: The `F` members, with an `outputscale` of 1.
        data: The training runs.
        member_rows: `F x n'` indices of each member's rows.
        train_network: Whether the hidden units are recomputed, and differentiated, in each call.
    """

    def __init__(
        self,
        kernel: DeepKernel,
        data: KernelTrainingData,
        member_rows: Tensor,
        *,
        train_network: bool = True,
    ) -> None:
        self._kernel = kernel
        self._sweep = data.sweep
        self._is_noise_known = data.noise_variances is not None
        self._row_count = member_rows.shape[1]
        block_count = math.ceil(self._row_count / _CONSTANTS.max_block_size)
        self._blocks = [
            _LikelihoodBlock(kernel, data, rows, train_network)
            for rows in member_rows.tensor_split(block_count, 1)
        ]

    def __call__(self) -> tuple[Tensor, Tensor]:
        """Evaluate the loss at the kernel's current parameters.

        Returns:
            The `F` losses up to a constant, infinite where undefined, and a scalar whose gradient
            equals the gradient of their sum.
        """
        covariances, solutions = self._solve_blocks()
        mean_square = self._average_quadratic_forms(solutions)
        outputscale = torch.ones_like(mean_square) if self._is_noise_known else mean_square
        negative_log_prior = self._kernel.compute_negative_log_prior()
        if self._sweep is not None:
            penalty = self._sweep.compute_lengthscale_penalty(self._kernel.inverse_lengthscales)
            negative_log_prior = negative_log_prior + self._row_count * penalty
        losses = (
            negative_log_prior
            + self._row_count / 2 * (mean_square / outputscale + outputscale.log())
            + sum(solution.half_log_determinant for solution in solutions)
        )
        gradient_proxy = negative_log_prior.sum()
        for covariance, solution in zip(covariances, solutions, strict=True):
            gradient_proxy = gradient_proxy + solution.linearize_loss(covariance, outputscale)
        losses = losses.nan_to_num(nan=math.inf, posinf=math.inf, neginf=math.inf)
        return losses / self._row_count, gradient_proxy / self._row_count

    def estimate_outputscale(self) -> Tensor:
        """Return the `F` maximum-likelihood factors on the members' covariances."""
        _, solutions = self._solve_blocks()
        return self._average_quadratic_forms(solutions).nan_to_num(nan=1, posinf=1).clamp_min(1e-30)

    def _solve_blocks(self) -> tuple[list[Tensor], list[BlockSolution]]:
        covariances = [block.compute_covariance() for block in self._blocks]
        solutions = [
            solve_gp_system(covariance, block.targets, block.identity)
            for block, covariance in zip(self._blocks, covariances, strict=True)
        ]
        return covariances, solutions

    def _average_quadratic_forms(self, solutions: list[BlockSolution]) -> Tensor:
        total = torch.stack([solution.quadratic_form for solution in solutions]).sum(0)
        return (total / self._row_count).clamp_min(1e-300)


def maximize_marginal_likelihood(
    kernel: DeepKernel,
    data: KernelTrainingData,
    member_rows: Tensor,
    step_count: int,
    *,
    train_network: bool = True,
) -> None:
    """Minimise `MarginalLikelihoodLoss` by L-BFGS, updating `kernel` in place.

    Args:
        kernel: The `F` members. Unless the noise is known, their `outputscale` is also set.
        data: The training runs.
        member_rows: `F x n'` indices of each member's rows.
        step_count: The number of L-BFGS steps.
        train_network: If False, the hidden units remain the same function of the inputs.
    """
    loss = MarginalLikelihoodLoss(kernel, data, member_rows, train_network=train_network)
    parameters = kernel.covariance_parameters
    if train_network:
        parameters = [*parameters, *kernel.network_parameters]
    initial_log_ard_weights = kernel.log_ard_weights.detach().clone()
    minimize_lbfgs(loss, parameters, step_count)
    if not train_network:
        kernel.compensate_ard_change(initial_log_ard_weights)
    if data.noise_variances is None:
        kernel.set_outputscale(loss.estimate_outputscale())
