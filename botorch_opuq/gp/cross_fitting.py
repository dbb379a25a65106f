"""Kernel training that holds runs out, so that the GP has out-of-sample residuals."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.gp.kernels import DeepKernel
from botorch_opuq.gp.marginal_likelihood import KernelTrainingData, maximize_marginal_likelihood

FOLD_COUNT = 4
"""Empirical: each member trains on three quarters of the runs, and the cost is linear in this."""


@dataclass(frozen=True)
class _CrossFittingConstants:
    """Empirical budgets of kernel training. The fit changes discontinuously at the run counts."""

    # The feature networks need the long schedule. Without them there are few parameters, and with
    # few runs the short schedule acts as early stopping.
    long_step_count: int = 60
    short_step_count: int = 30
    min_runs_for_long_schedule: int = 40
    # A subsample determines the few parameters of a kernel without feature networks.
    max_rows_without_features: int = 256
    # More runs support a wider network.
    narrow_width: int = 32
    wide_width: int = 64
    min_runs_for_wide_network: int = 256
    # Averaging `FOLD_COUNT` members with independent errors would halve the error, at best.
    min_error_ratio: float = 0.5
    # The ratio is noisy with few runs, so it is shrunk towards 1: its logarithm is halved at this
    # run count. Tuned for the coverage of the benchmarks.
    error_ratio_shrinkage_runs: int = 50


_CONSTANTS = _CrossFittingConstants()


class CrossValidationResiduals(NamedTuple):
    """The errors of the GP's LOO predictions.

    Attributes:
        residuals: `n x r` targets minus predictions.
        variances: The `n` predictive variances, including noise.
        is_held_out: `n` flags for the runs that were also excluded from training the network
            behind their prediction. The other residuals are optimistic.
    """

    residuals: Tensor
    variances: Tensor
    is_held_out: Tensor

    @property
    def mean_held_out_norm(self) -> Tensor:
        """The mean Euclidean norm of the held-out residuals."""
        return self.residuals[self.is_held_out].norm(dim=1).mean()


def train_cross_fitted_members(
    kernel: DeepKernel, data: KernelTrainingData, *, is_pca_reduced: bool
) -> Tensor:
    """Initialise and train `FOLD_COUNT` members, each without one fold of the runs.

    Args:
        kernel: Reset and trained in place.
        data: The `n` training runs.
        is_pca_reduced: Whether the encoded inputs are principal components.

    Returns:
        The `n` fold indices. Member `i` is not trained on fold `i`.
    """
    run_count = len(data.encoded_inputs)
    permutation = torch.randperm(run_count, device=data.encoded_inputs.device)
    fold_indices = permutation % FOLD_COUNT
    is_wide = run_count >= _CONSTANTS.min_runs_for_wide_network
    kernel.reset_parameters(
        data.encoded_inputs,
        member_count=FOLD_COUNT,
        hidden_width=_CONSTANTS.wide_width if is_wide else _CONSTANTS.narrow_width,
        is_pca_reduced=is_pca_reduced,
    )
    if data.sweep is not None:
        # The likelihood masks these inputs, so their weights stay 0.
        kernel.first_layer_weight.data[:, data.sweep.is_coarse] = 0
    largest_fold_size = (run_count + FOLD_COUNT - 1) // FOLD_COUNT
    rows_per_member = run_count - largest_fold_size
    if not kernel.config.use_features:
        rows_per_member = min(rows_per_member, _CONSTANTS.max_rows_without_features)
    if rows_per_member < 2 or not data.targets.any():
        return fold_indices

    shuffled_rows = permutation.argsort()
    shuffled_folds = fold_indices[shuffled_rows]
    member_rows = torch.stack(
        [shuffled_rows[shuffled_folds != fold][:rows_per_member] for fold in range(FOLD_COUNT)]
    )
    step_count = _CONSTANTS.short_step_count
    if kernel.config.use_features and run_count >= _CONSTANTS.min_runs_for_long_schedule:
        step_count = _CONSTANTS.long_step_count
    maximize_marginal_likelihood(kernel, data, member_rows, step_count)
    return fold_indices


def train_covariance_parameters(
    kernel: DeepKernel, data: KernelTrainingData, held_out_rows: Tensor
) -> None:
    """Train all parameters except the feature networks, which are already trained.

    Args:
        kernel: Trained in place.
        data: The training runs.
        held_out_rows: The indices of the runs that the networks were not trained on. Only these
            are used.
    """
    member_rows = held_out_rows.expand(kernel.member_count, -1)
    maximize_marginal_likelihood(
        kernel, data, member_rows, _CONSTANTS.short_step_count, train_network=False
    )


def estimate_ensemble_error_ratio(
    pooled_residuals: Tensor, member_residuals: Tensor, fold_indices: Tensor
) -> Tensor:
    """Estimate the factor by which pooling the members reduces the error.

    Each run is compared only with the members that were trained on it, so that both residuals are
    equally optimistic.

    Args:
        pooled_residuals: The `n x r` LOO residuals of the pooled kernel.
        member_residuals: The `F x n x r` LOO residuals of the members.
        fold_indices: For each of the `n` runs, the member that was not trained on it.

    Returns:
        The geometric mean of the ratios of the residual norms, clamped to [1/2, 1] and shrunk
        towards 1 for small `n`.
    """
    pooled_log_norms = (pooled_residuals.norm(dim=1) + 1e-300).log()
    member_log_norms = (member_residuals.norm(dim=2) + 1e-300).log()
    member_indices = torch.arange(len(member_residuals), device=member_residuals.device)
    is_training_run = member_indices[:, None] != fold_indices
    ratio = (pooled_log_norms - member_log_norms)[is_training_run].mean().exp()
    exponent = 1 / (1 + (_CONSTANTS.error_ratio_shrinkage_runs / len(pooled_residuals)) ** 2)
    return ratio.clamp(_CONSTANTS.min_error_ratio, 1) ** exponent
