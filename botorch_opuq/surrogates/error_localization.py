"""An input-dependent distribution of the variance over the field, for moving fronts and peaks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from botorch_opuq.data.blocks import expand_blocks, reduce_blocks
from botorch_opuq.data.pod import POD
from botorch_opuq.gp.cross_fitting import CrossValidationResiduals
from botorch_opuq.gp.error_modes import ErrorModes
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.chunking import concatenate_chunks
from botorch_opuq.utils.modules import Float64Module


@dataclass(frozen=True)
class _LocalizationConstants:
    """The candidates for cross-validation, and empirical limits."""

    # Relative to the median squared distance from a LOO prediction to the nearest other run.
    squared_bandwidths: tuple[float, ...] = (0.1, 0.3, 1.0, 3.0, 10.0)
    local_fractions: tuple[float, ...] = (0.5, 0.8, 0.95)
    uniform_fractions: tuple[float, ...] = (0.003, 0.03, 0.1, 0.3, 0.6)
    # The score ignores variances below this fraction of the mean variance of their channel.
    score_resolution: float = 1e-2
    # The mean gain in log likelihood per value that justifies the slower posterior. Each run's gain
    # is capped, so that one large error does not decide.
    min_gain: float = 0.3
    max_run_gain: float = 3.0
    min_runs: int = 16
    min_columns: int = 32
    # These bound the stored profiles, and the cost of the selection.
    max_runs: int = 256
    max_scored_columns: int = 1024
    # The variance of the additional error mode, relative to the mean of its channel.
    uniform_mode_variance: float = 1e-6


_CONSTANTS = _LocalizationConstants()


class _Mixture(NamedTuple):
    """The parameters of `(1 - uniform) * ((1 - local) * global + local * nearby) + uniform`."""

    squared_bandwidth: float
    local_fraction: float
    uniform_fraction: float

    def combine_profiles(self, overall: Tensor, nearby: Tensor, uniform: Tensor) -> Tensor:
        """Mix three variance profiles, which broadcast to `n x m`."""
        return overall.lerp(nearby, self.local_fraction).lerp(uniform, self.uniform_fraction)


class ErrorLocalization(Float64Module):
    """Moves the variance to where the runs with similar fields had their LOO errors.

    The errors of a moving feature lie at that feature, whereas fixed error modes spread them over
    all its positions. A uniform part covers the positions that no run visited. The variance summed
    over the standardised field is unchanged. All tensors are empty if fixed modes suffice.

    Attributes:
        coefficient_scales: `r` factors from the GP's mean to the coordinates of `points`.
        points: The `n x r` POD coefficients of the runs, in units of the bandwidth.
        variance_ratios: The `n x m` factors on the variance of the error modes, at each run.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "error_localization",
        1,
        tensors={
            "coefficient_scales": TensorSchema("coefficient_scales", "r", is_optional=True),
            "points": TensorSchema("points", "n r", is_optional=True),
            "variance_ratios": TensorSchema("variance_ratios", "n m", is_optional=True),
        },
    )

    coefficient_scales: Tensor
    points: Tensor
    variance_ratios: Tensor

    def __init__(self) -> None:
        super().__init__(*self.schema.tensors)

    @property
    def is_empty(self) -> bool:
        """Whether the distribution of the variance is the same at all inputs."""
        return self.points.numel() == 0

    def compute_std_scale(self, mean_coefficients: Tensor) -> Tensor:
        """Compute the `... x m` factors on the error modes, from the GP's `... x r` mean."""
        queries = mean_coefficients * self.coefficient_scales
        weights = _compute_log_weights(queries, self.points).softmax(-1)
        return (weights.to(self.variance_ratios) @ self.variance_ratios).sqrt()

    def fit(
        self,
        pod: POD,
        loo_errors: CrossValidationResiduals,
        error_modes: ErrorModes,
        block_sizes: Sequence[int],
    ) -> Tensor | None:
        """Select the mixture by its LOO likelihood, and store it if it beats the fixed modes.

        Args:
            pod: The POD of the fields.
            loo_errors: The residuals of its coefficients, with calibrated variances.
            error_modes: Their covariance.
            block_sizes: The sizes of the separately scaled blocks of the field.

        Returns:
            A `1 x m` error mode in the user's units that the surrogate must add, so that every
            value has a variance to rescale. None if the result `is_empty`.
        """
        rows = loo_errors.is_held_out.nonzero()[:, 0]
        rows = rows[:: math.ceil(len(rows) / _CONSTANTS.max_runs)]
        column_count = pod.basis.shape[1]
        if len(rows) < _CONSTANTS.min_runs or max(block_sizes) < _CONSTANTS.min_columns:
            return None
        residuals = loo_errors.residuals[rows]
        points = pod.coefficients[rows]
        squared_distances = torch.cdist(points - residuals, points).square()
        squared_distances.fill_diagonal_(torch.inf)
        spacing = float(squared_distances.amin(1).median())
        if not spacing > 0 or not residuals.any(1).all():
            return None

        # A profile is a distribution of the variance over the `m` values, which sums to 1.
        directions = normalize(residuals, eps=1e-300)
        mode_variances = concatenate_chunks(
            column_count,
            len(pod.basis),
            lambda chunk: (
                (pod.basis[:, chunk].T.double() @ error_modes.covariance_root).square().sum(1)
            ),
        )
        total_variance = mode_variances.sum()
        overall = mode_variances / total_variance
        uniform = expand_blocks(reduce_blocks(overall, block_sizes), block_sizes) + 1e-30
        columns = slice(None, None, math.ceil(column_count / _CONSTANTS.max_scored_columns))
        mixture = _select_mixture(
            (directions @ pod.basis[:, columns].double()).square(),
            residuals.square().sum(1) / loo_errors.variances[rows] / total_variance,
            uniform[columns],
            squared_distances / spacing,
        )
        if mixture is None:
            return None

        floor = _CONSTANTS.uniform_mode_variance * uniform

        def compute_ratios(chunk: slice) -> Tensor:
            nearby = (directions[chunk].to(pod.basis) @ pod.basis).double().square()
            profiles = mixture.combine_profiles(overall, nearby, uniform)
            return (profiles / (overall + floor)).to(pod.basis)

        bandwidth = (mixture.squared_bandwidth * spacing) ** 0.5
        self.coefficient_scales = error_modes.stds / bandwidth
        self.points = points @ error_modes.directions / bandwidth
        self.variance_ratios = concatenate_chunks(len(rows), column_count, compute_ratios)
        return ((floor * total_variance).sqrt() * pod.scale).to(pod.basis)[None]


def _compute_log_weights(queries: Tensor, points: Tensor) -> Tensor:
    """Return the `... x n` negated squared distances, up to a constant per query."""
    return 2 * queries @ points.T - points.square().sum(1)


def _select_mixture(
    profiles: Tensor, totals: Tensor, uniform: Tensor, squared_distances: Tensor
) -> _Mixture | None:
    """Select the mixture that best predicts each run's squared errors from those of the others.

    Args:
        profiles: The `n x k` fractions of each run's squared error, at `k` of the values.
        totals: The `n` squared errors, relative to their predicted variance.
        uniform: The `k` mean fractions of each value's block.
        squared_distances: `n x n`, from LOO predictions to runs; infinite on the diagonal.

    Returns:
        The mixture, or None if it gains too little over the fixed modes.
    """
    resolution = _CONSTANTS.score_resolution * uniform
    squared_errors = profiles * totals[:, None] / totals.mean()
    overall = (squared_errors.sum(0) - squared_errors).relu() / (len(profiles) - 1)

    def compute_nll(variances: Tensor) -> Tensor:
        variances = variances + resolution
        return (variances.log() + (squared_errors + resolution) / variances).mean(1) / 2

    scores = {}
    for squared_bandwidth in _CONSTANTS.squared_bandwidths:
        nearby = (-squared_distances / squared_bandwidth).softmax(1) @ profiles
        for fractions in product(_CONSTANTS.local_fractions, _CONSTANTS.uniform_fractions):
            mixture = _Mixture(squared_bandwidth, *fractions)
            scores[mixture] = compute_nll(mixture.combine_profiles(overall, nearby, uniform))
    best = list(scores)[int(torch.stack(list(scores.values())).mean(1).argmin())]
    gain = (compute_nll(overall) - scores[best]).clamp_max(_CONSTANTS.max_run_gain).mean()
    # Values without errors would dilute the gain of a front that stays in a part of the domain.
    active_fraction = (squared_errors.mean(0) > resolution).double().mean()
    return best if gain > _CONSTANTS.min_gain * active_fraction else None
