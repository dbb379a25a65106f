"""Accuracy and calibration metrics of a predictive mean and standard deviation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from botorch_opuq.training.likelihoods import GAUSSIAN, Likelihood

PredictionChunk: TypeAlias = tuple[Tensor, Tensor, Tensor]
"""The true values, predictive means and predictive standard deviations of `n` runs: `n x m`.
A true value of NaN is unobserved."""

COVERAGE_STD_MULTIPLES = (1, 2, 3)


@dataclass(frozen=True)
class Metrics:
    """Means over the held-out runs of their means over the observed values, in the data's units.

    Attributes:
        mse, mae: The mean squared and the mean absolute error.
        relative_l1, relative_l2: `|error| / |truth|` of each run whose truth is not 0.
        nll, crps: The negative log density and the continuous ranked probability score, per value.
        coverage: The fractions of values within 1, 2 and 3σ of the mean.
        r2: R² of a run's root mean square σ against its root mean square error.
        r2_centered: R² of a run's root mean square σ against the standard deviation of its error.
    """

    mse: float
    mae: float
    relative_l1: float
    relative_l2: float
    nll: float
    crps: float
    coverage: tuple[float, ...]
    r2: float
    r2_centered: float

    @staticmethod
    def from_predictions(chunks: Iterable[PredictionChunk]) -> Metrics:
        """Compute the metrics of the runs in `chunks`, under a Gaussian likelihood."""
        run_metrics = (compute_run_metrics(chunk, GAUSSIAN) for chunk in chunks)
        return Metrics.from_run_metrics(concatenate_run_metrics(run_metrics))

    @staticmethod
    def from_run_metrics(run_metrics: dict[str, Tensor]) -> Metrics:
        """Aggregate the `run_metrics` that `compute_run_metrics` returns."""
        means = {name: float(values.nanmean()) for name, values in run_metrics.items()}
        series = torch.stack(
            [run_metrics["sigma"], run_metrics["mse"].sqrt(), run_metrics["error_std"]]
        )
        series = series[:, ~series.isnan().any(0)]
        # Correlations are inner products of centred unit vectors; a constant series gives 0.
        series = torch.nn.functional.normalize(series - series.mean(1, keepdim=True), eps=1e-300)
        r2, r2_centered = (series[1:] @ series[0]).square().tolist()
        return Metrics(
            mse=means["mse"],
            mae=means["mae"],
            relative_l1=means["relative_l1"],
            relative_l2=means["relative_l2"],
            nll=means["nll"],
            crps=means["crps"],
            coverage=tuple(means[f"within_{multiple}"] for multiple in COVERAGE_STD_MULTIPLES),
            r2=r2,
            r2_centered=r2_centered,
        )


def check_coverage_level(level: float) -> None:
    """Raise a `ValueError` unless `level` is a probability strictly between 0 and 1."""
    if not 0 < level < 1:
        raise ValueError(f"Expected `level` between 0 and 1, got {level}. For 95%, pass 0.95.")


def compute_run_metrics(chunk: PredictionChunk, likelihood: Likelihood) -> dict[str, Tensor]:
    """Compute each metric for each run.

    A value with zero error and zero σ has no density, so `nll` and the coverages exclude it.

    Args:
        chunk: The true values and predictions of `n` runs.
        likelihood: The distribution of the errors in units of σ.

    Returns:
        A tensor of `n` values for each metric name; NaN for a run without an observed value.
    """
    truth, mean, std = (values.double() for values in chunk)
    is_observed = ~truth.isnan()
    compute_mean = partial(_compute_masked_mean, mask=is_observed)
    error = (mean - truth).where(is_observed, 0)
    truth = truth.where(is_observed, 0)
    absolute_error = error.abs()
    is_scored = is_observed & ((std > 0) | (error != 0))
    bias = compute_mean(error)
    centered_error = error - bias[:, None]
    error_std = compute_mean(centered_error.square()).sqrt()
    standardized_error = centered_error / error_std[:, None]
    nll = likelihood.compute_nll(error, std.square()).where(std > 0, torch.inf)
    crps = (std * likelihood.compute_crps(error / std)).where(std > 0, absolute_error)
    coverages = {
        f"within_{multiple}": _compute_masked_mean(absolute_error <= multiple * std, is_scored)
        for multiple in COVERAGE_STD_MULTIPLES
    }
    return {
        "mse": compute_mean(error.square()),
        "mae": compute_mean(absolute_error),
        "relative_l1": _compute_relative_error(error, truth, norm_order=1),
        "relative_l2": _compute_relative_error(error, truth, norm_order=2),
        "nll": _compute_masked_mean(nll, is_scored),
        "crps": compute_mean(crps),
        **coverages,
        "sigma": compute_mean(std.square()).sqrt(),
        "error_std": error_std,
        "bias": bias,
        "skew": compute_mean(standardized_error**3),
        "kurtosis": compute_mean(standardized_error.square().square()) - 3,
    }


def concatenate_outputs(chunks: Mapping[str, PredictionChunk]) -> PredictionChunk:
    """Place the `chunks` of the same runs' outputs side by side."""
    parts = zip(*chunks.values(), strict=True)
    truth, mean, std = (torch.cat(part, 1) if len(part) > 1 else part[0] for part in parts)
    return truth, mean, std


def concatenate_run_metrics(run_metrics: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenate the `run_metrics` of several sets of runs along the run axis."""
    chunks = list(run_metrics)
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average each row of `n x m` values over the entries where `mask` is True."""
    return values.where(mask, 0).sum(1) / mask.sum(1)


def _compute_relative_error(error: Tensor, truth: Tensor, norm_order: int) -> Tensor:
    """Divide the row norms of `n x m` errors by those of `truth`; NaN where `truth` is all 0."""
    relative_error = error.norm(norm_order, 1) / truth.norm(norm_order, 1)
    return relative_error.where(truth.any(1), torch.nan)
