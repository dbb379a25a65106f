"""Imputation of the missing and unreliable values of training runs, for every surrogate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.pod import compute_pod
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.data.transforms import compute_unit_variance_scaling
from botorch_opuq.gp.deep_kernel_gp import MAX_INDUCING_POINTS, DeepKernelGP
from botorch_opuq.gp.kernels import KernelConfig
from botorch_opuq.surrogates.imputation_error import ImputationError
from botorch_opuq.surrogates.matrix_completion import MatrixCompletion


@dataclass(frozen=True)
class _RunCompletionConstants:
    """Empirical limits on time and memory, and the initial kernel."""

    # The runs are completed in independent random batches. A batch is limited in its number of
    # values, and in the floating-point operations per run of one conditioning step.
    max_batch_values: int = 2**23
    max_operations_per_run: float = 2e6
    min_batch_size: int = 64
    # The kernel is trained on this many runs at most.
    max_kernel_runs: int = 512
    # With more missing values, the first completion is too poor to train the final kernel on.
    max_single_pass_fraction: float = 0.15
    # Keeps the generic kernel of the first completion from interpolating exactly.
    initial_nugget: float = 1e-4


_CONSTANTS = _RunCompletionConstants()


class RunCompletion(NamedTuple):
    """Complete runs, and the uncertainty of what was imputed.

    Attributes:
        runs: The runs with finite outputs. Their `error_variances` are those of the imputation.
        error: Interpolates those variances between the inputs.
        error_rows: The indices of the runs that `error` holds.
    """

    runs: TrainingTensors
    error: ImputationError
    error_rows: Tensor


def complete_runs(
    runs: TrainingTensors, layouts: OperatorLayouts, kernel_config: KernelConfig | None = None
) -> RunCompletion:
    """Replace the values that are missing, or far noisier than their run, by posterior means.

    Args:
        runs: Runs with distinct inputs.
        layouts: The layouts of the inputs and outputs.
        kernel_config: The kernel to use if values are missing; by default a stationary one.

    Returns:
        The completion. If there is nothing to replace, no random numbers are drawn, and the
        outputs are unchanged.
    """
    channel_sizes = layouts.scale_block_sizes
    runs = runs.isolate_variance_outliers(channel_sizes)
    is_inexact = runs.outputs.isnan()
    if runs.error_variances is not None:
        is_inexact |= runs.error_variances > 0
    if runs.locations is not None or not is_inexact.any():
        no_rows = is_inexact.new_empty(0, dtype=torch.long)
        runs = replace(runs, error_variances=None)
        return RunCompletion(runs, ImputationError().to(no_rows.device), no_rows)

    permutation = torch.randperm(len(runs), device=is_inexact.device)
    batches = permutation.tensor_split(_compute_batch_count(is_inexact))
    kernel_batch = _RunBatch(runs, batches[0][: _CONSTANTS.max_kernel_runs], channel_sizes)
    missing_fraction = runs.outputs.isnan().sum() / runs.outputs.numel()
    stationary_config = KernelConfig(use_features=False)
    configs = [kernel_config if kernel_config and missing_fraction else stationary_config]
    if missing_fraction > _CONSTANTS.max_single_pass_fraction:
        configs.insert(0, stationary_config)
    gp = None
    for config in configs:
        kernel_batch.update_completion(gp, layouts.input_channel_count)
        gp = kernel_batch.train_kernel(config, layouts.input_channel_count)
    assert gp is not None

    outputs = torch.empty_like(runs.outputs)
    variances = torch.empty_like(outputs)
    for rows in batches:
        batch = _RunBatch(runs, rows, channel_sizes)
        kernel_matrix = batch.update_completion(gp, layouts.input_channel_count)
        outputs[rows] = batch.completion.means.to(outputs)
        variances[rows] = batch.completion.variances.to(variances)
    error_rows = permutation[:MAX_INDUCING_POINTS]
    error = ImputationError()
    error.center = gp.input_encoder.center
    error.projection = gp.compute_input_projection()
    error.points = (runs.inputs[error_rows] - error.center) @ error.projection
    stds = variances[error_rows].double().sqrt()
    # One or two observations do not show how a value varies, so it is uncertain near them too.
    observation_counts = (~runs.outputs.isnan()).sum(0).clamp_min(1)
    error.stds = stds.maximum(stds.amax(0) / observation_counts**3)
    error.correlation_modes = batch.completion.compute_correlation_modes(kernel_matrix)
    completed_runs = replace(runs, outputs=outputs, error_variances=variances)
    return RunCompletion(completed_runs, error, error_rows)


class _RunBatch:
    """The runs at `rows`, which are completed together."""

    def __init__(self, runs: TrainingTensors, rows: Tensor, channel_sizes: Sequence[int]) -> None:
        values = runs.outputs[rows].double()
        error_variances = torch.zeros_like(values)
        if runs.error_variances is not None:
            error_variances = runs.error_variances[rows].double()
        self.inputs = runs.inputs[rows]
        self.channel_sizes = channel_sizes
        self.noise_variances = None if runs.noise_variances is None else runs.noise_variances[rows]
        self.completion = MatrixCompletion(values, error_variances, channel_sizes)

    def train_kernel(self, config: KernelConfig, input_channel_count: int | None) -> DeepKernelGP:
        """Fit a GP to the current completion, with the variance of that completion as noise."""
        pod = compute_pod(self.completion.means, self.channel_sizes)
        noise_variances = self._compute_run_noise() + self.completion.variances @ pod.scale**-2
        gp = DeepKernelGP(config)
        gp.fit(
            self.inputs,
            pod.coefficients,
            noise_variances,
            channel_count=input_channel_count,
            cross_fit=False,
        )
        gp.split_noise_from_nugget(len(pod.scale) * pod.noise_estimate.max_variance)
        return gp

    def update_completion(self, gp: DeepKernelGP | None, input_channel_count: int | None) -> Tensor:
        """Complete the runs with the kernel of `gp`, or a generic one. Return its matrix."""
        if gp is None:
            blocks = input_channel_count or self.inputs.shape[1]
            center, scale = compute_unit_variance_scaling(self.inputs, blocks)
            points = (self.inputs - center) / scale
            kernel_matrix = points @ points.T + (-torch.cdist(points, points).square() / 2).exp()
        else:
            kernel_matrix = gp.compute_prior_covariance(self.inputs)
        noise_variances = self._compute_run_noise() + (0 if gp is None else gp.noise_variance)
        nugget = _CONSTANTS.initial_nugget if gp is None else gp.nugget
        kernel_matrix.diagonal().add_(noise_variances + nugget)
        self.completion.update_estimates(kernel_matrix, noise_variances)
        return kernel_matrix

    def _compute_run_noise(self) -> Tensor:
        """Return each run's known noise variance, summed over its scaled values."""
        if self.noise_variances is None:
            return torch.zeros_like(self.completion.means[:, 0])
        _, scale = compute_unit_variance_scaling(self.completion.means, self.channel_sizes)
        return self.noise_variances.double() @ scale**-2


def _compute_batch_count(is_inexact: Tensor) -> int:
    """Return the fewest batches that meet the limits, for the `n x m` flags of values to impute."""
    run_count, column_count = is_inexact.shape
    is_new_pattern = (is_inexact != is_inexact.roll(1, 1)).any(0)
    fractions = is_inexact.sum(0)[is_new_pattern] / run_count
    # A column with a fraction `f` of `b` runs costs `(f b)³`.
    affordable_size = (_CONSTANTS.max_operations_per_run / (fractions**3).sum()).sqrt()
    batch_size = min(
        float(affordable_size), _CONSTANTS.max_batch_values / column_count, MAX_INDUCING_POINTS
    )
    return math.ceil(run_count / max(batch_size, _CONSTANTS.min_batch_size))
