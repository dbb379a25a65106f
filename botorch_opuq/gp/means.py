"""The GP's prior mean for many runs: the average of two wide networks trained on minibatches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from botorch_opuq.gp.kernels import DeepKernel, build_regressors
from botorch_opuq.gp.polynomial_basis import ChebyshevBasis
from botorch_opuq.training.adam import Adam
from botorch_opuq.training.losses import downweight_noisy_errors
from botorch_opuq.utils.chunking import iterate_chunks

MEAN_NETWORK_COUNT = 2
"""The fewest networks whose difference estimates their error."""


@dataclass(frozen=True)
class _NeuralMeanConstants:
    """Empirical sizes and budgets of the mean networks."""

    # Also the number of leading modes that the networks fit, since it bounds their output rank.
    hidden_width: int = 256
    # The held-out runs train the covariance parameters and calibrate the variance. They are
    # limited to a quarter of the runs, and to two blocks of the marginal likelihood.
    held_out_divisor: int = 4
    max_held_out_runs: int = 768
    # Preconditioned steps benefit from large batches, but an epoch should have several steps.
    min_batch_size: int = 64
    max_batch_size: int = 512
    min_batches_per_epoch: int = 8
    # The step count is raised for small data sets, where the epochs alone are too few steps.
    min_epochs: int = 60
    min_steps: int = 1000
    learning_rate: float = 2e-2
    # Below this root mean square residual of the linear fit, the networks are not trained.
    linear_tolerance: float = 1e-3
    # Keeps the normal equations invertible when the encoded inputs are collinear.
    min_ridge: float = 1e-10
    # The ridge penalty per unit of the mean squared residual; see `_solve_adaptive_ridge`.
    ridge_per_residual: float = 0.01
    # Keeps the gradient of a residual norm finite at zero.
    loss_smoothing: float = 1e-12


_CONSTANTS = _NeuralMeanConstants()


class NeuralMean(NamedTuple):
    """Linear readouts on the feature networks of a two-member `DeepKernel`.

    Attributes:
        readout_weights: `2 x (1 + w + k) x r`, from each member's regressors to the targets.
        held_out_rows: The indices of the runs that neither member was trained on.
    """

    readout_weights: Tensor
    held_out_rows: Tensor

    def evaluate_at(self, kernel: DeepKernel, encoded_inputs: Tensor) -> Tensor:
        """Average the members' predictions.

        Args:
            kernel: The kernel that holds the feature networks.
            encoded_inputs: `n x k`.

        Returns:
            `n x r`.
        """
        means = []
        for chunk in iterate_chunks(len(encoded_inputs), 8 * _CONSTANTS.hidden_width):
            inputs = encoded_inputs[chunk]
            regressors = build_regressors(inputs, kernel.compute_hidden_units(inputs))
            means.append((regressors @ self.readout_weights).mean(0))
        return torch.cat(means)


class NeuralMeanTrainer:
    """Resets a kernel to two wide members, splits off held-out runs, and trains on the others.

    Args:
        kernel: Reset here, and trained in place by the `fit_` methods.
        encoded_inputs: `n x k`.
        is_pca_reduced: Whether the encoded inputs are principal components.
        training_config: The optimiser settings, or None to derive them from `n`.
    """

    def __init__(
        self,
        kernel: DeepKernel,
        encoded_inputs: Tensor,
        is_pca_reduced: bool,
        training_config: Adam | None,
    ) -> None:
        kernel.reset_parameters(
            encoded_inputs,
            member_count=MEAN_NETWORK_COUNT,
            hidden_width=_CONSTANTS.hidden_width,
            is_pca_reduced=is_pca_reduced,
        )
        run_count = len(encoded_inputs)
        permutation = torch.randperm(run_count, device=encoded_inputs.device)
        held_out_count = min(_CONSTANTS.max_held_out_runs, run_count // _CONSTANTS.held_out_divisor)
        self.kernel = kernel
        self.encoded_inputs = encoded_inputs
        self.held_out_rows = permutation[:held_out_count]
        self.training_rows = permutation[held_out_count:]
        self.training_config = training_config or _build_training_config(len(self.training_rows))

    def fit_coefficients(self, targets: Tensor) -> NeuralMean:
        """Fit `n x r` targets: the linear term by ridge regression, its residuals by networks."""
        inputs = self.encoded_inputs
        linear_offset = 1 + self.kernel.hidden_width
        readout_weights = targets.new_zeros(
            MEAN_NETWORK_COUNT, linear_offset + inputs.shape[1], targets.shape[1]
        )
        if self.kernel.config.use_linear:
            readout_weights[:, linear_offset:] = _solve_adaptive_ridge(
                inputs[self.training_rows], targets[self.training_rows]
            )
            targets = targets - inputs @ readout_weights[0, linear_offset:]
        residual_scale = targets.square().sum(1).mean().sqrt()
        if self.kernel.config.use_features and residual_scale > _CONSTANTS.linear_tolerance:
            leading_targets = (targets[:, : _CONSTANTS.hidden_width] / residual_scale).float()
            mode_count = leading_targets.shape[1]
            network_weights = self._train_networks(
                mode_count, lambda predictions, rows: predictions - leading_targets[rows]
            )
            readout_weights[..., :mode_count] += residual_scale * network_weights
        return NeuralMean(readout_weights, self.held_out_rows)

    def fit_scattered_values(
        self, basis: ChebyshevBasis, points: Tensor, values: Tensor, variances: Tensor | None
    ) -> NeuralMean:
        """Fit runs that were each observed at their own `j` points.

        Args:
            basis: Expands the networks' outputs into fields.
            points: `n x j x dim` coordinates.
            values: `n x (channels j)` standardised values at those points, NaN where unobserved.
            variances: Their standardised noise variances, or None.

        Returns:
            A mean whose outputs are the `channels * basis.term_count` coefficients of `basis`.
        """
        value_count = values.shape[1]
        channel_count = value_count // points.shape[1]
        is_observed = ~values.isnan()
        normalized_values = values.nan_to_num().float() / value_count**0.5
        normalized_variances = None if variances is None else variances.float() / value_count

        def compute_errors(coefficients: Tensor, rows: Tensor) -> Tensor:
            predictions = basis.evaluate_at(coefficients, points[rows])
            errors = (value_count**-0.5 * predictions - normalized_values[rows]) * is_observed[rows]
            if normalized_variances is None:
                return errors
            return downweight_noisy_errors(errors, normalized_variances[rows])

        readout_weights = self._train_networks(channel_count * basis.term_count, compute_errors)
        return NeuralMean(readout_weights, self.held_out_rows)

    def _train_networks(
        self, output_count: int, compute_errors: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Minimise the mean error norm in float32.

        Args:
            output_count: The number of outputs of each readout.
            compute_errors: Maps `2 x b x output_count` predictions and their `b` row indices to
                `2 x b x _` errors.

        Returns:
            The `2 x (1 + w + k) x output_count` float64 readout weights.
        """
        kernel = self.kernel
        inputs = self.encoded_inputs.float()
        regressor_count = 1 + kernel.hidden_width + inputs.shape[1]
        trained_count = regressor_count if kernel.config.use_linear else 1 + kernel.hidden_width
        readout_weights = inputs.new_zeros(MEAN_NETWORK_COUNT, trained_count, output_count)

        def compute_loss(rows: Tensor) -> Tensor:
            batch = inputs[rows]
            regressors = build_regressors(batch, kernel.compute_hidden_units(batch))
            errors = compute_errors(regressors[..., :trained_count] @ readout_weights, rows)
            return (errors.square().sum(2) + _CONSTANTS.loss_smoothing).sqrt().mean()

        kernel.set_network_dtype(torch.float32)
        self.training_config.minimize_loss(
            [*kernel.network_parameters, readout_weights], compute_loss, self.training_rows
        )
        kernel.set_network_dtype(torch.float64)
        return pad(readout_weights.double(), (0, 0, 0, regressor_count - trained_count))


def _build_training_config(run_count: int) -> Adam:
    """Return the default optimiser settings for `run_count` training runs."""
    batch_size = max(run_count // _CONSTANTS.min_batches_per_epoch, _CONSTANTS.min_batch_size)
    batch_size = min(batch_size, _CONSTANTS.max_batch_size, run_count)
    epochs = max(_CONSTANTS.min_epochs, _CONSTANTS.min_steps * batch_size // run_count)
    return Adam(epochs, batch_size, rate=_CONSTANTS.learning_rate, decay=0, precondition=True)


def _solve_adaptive_ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the `k x r` ridge weights, with a penalty proportional to the least-squares error.

    Without the penalty, low-variance inputs would fit the nonlinear part of the targets with large
    weights, which diverge on inputs that are rougher than the training inputs.
    """
    gram_matrix = inputs.T @ inputs / len(inputs)
    moments = inputs.T @ targets / len(inputs)
    identity = torch.eye(len(gram_matrix), dtype=inputs.dtype, device=inputs.device)
    least_squares_weights = torch.linalg.solve(
        gram_matrix + _CONSTANTS.min_ridge * identity, moments
    )
    mean_squared_error = (targets - inputs @ least_squares_weights).square().sum(1).mean()
    ridge = _CONSTANTS.min_ridge + _CONSTANTS.ridge_per_residual * mean_squared_error
    return torch.linalg.solve(gram_matrix + ridge * identity, moments)
