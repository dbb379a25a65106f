"""A diagnostic report of a model's accuracy and calibration on held-out runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from botorch.models.model import Model
from tabulate import tabulate
from torch import Tensor

from botorch_opuq.analysis.holdout_predictions import (
    HoldoutRuns,
    get_model_likelihood,
)
from botorch_opuq.analysis.metrics import (
    COVERAGE_STD_MULTIPLES,
    Metrics,
    PredictionChunk,
    compute_run_metrics,
    concatenate_outputs,
    concatenate_run_metrics,
)
from botorch_opuq.analysis.plots import create_subplots
from botorch_opuq.training.likelihoods import Likelihood

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Bounds the size of a report on large fields. The sample affects only the figure.
_MAX_SAMPLED_ERRORS_PER_RUN = 256
# σ and error get log axes if their maximum exceeds this multiple of their minimum.
_LOG_SCALE_RATIO = 100


@dataclass(frozen=True, repr=False)
class Report(Metrics):
    """The `Metrics` of a model. Print it, or call `figure`.

    Attributes:
        per_run: `n` values of each metric, including `sigma` and the errors' `bias`, `skew` and
            excess `kurtosis`.
        standardized_errors: A sample of the errors in units of σ.
        likelihood: The distribution that the model predicts for `standardized_errors`.
        outputs: The report of each named output. The other attributes pool all outputs.
    """

    per_run: dict[str, Tensor]
    standardized_errors: Tensor
    likelihood: Likelihood
    outputs: dict[str, Report] = field(default_factory=dict)

    def __repr__(self) -> str:
        if self.outputs:
            return "\n\n".join(f"{name}\n{report}" for name, report in self.outputs.items())
        distribution = self.likelihood.scipy_distribution
        nominal_coverage = [2 * distribution.cdf(k) - 1 for k in COVERAGE_STD_MULTIPLES]
        rows = {
            "runs": str(len(self.per_run["mse"])),
            "MSE, MAE": f"{self.mse:.3g}, {self.mae:.3g}",
            "relative L1, L2": f"{self.relative_l1:.3g}, {self.relative_l2:.3g}",
            "NLL, CRPS": f"{self.nll:.3g}, {self.crps:.3g}",
            "% within 1 / 2 / 3σ": (
                f"{_format_percentages(self.coverage)} "
                f"(ideal {_format_percentages(nominal_coverage)})"
            ),
            "R² of σ against error": f"{self.r2:.3f}",
        }
        for name in ("bias", "skew", "kurtosis"):
            values = self.per_run[name]
            minimum, median, maximum = values.nanquantile(values.new_tensor([0, 0.5, 1]))
            rows[f"{name} per run"] = f"median {median:.3g}, from {minimum:.3g} to {maximum:.3g}"
        return tabulate(rows.items(), tablefmt="plain", disable_numparse=True)

    def figure(self) -> Figure:
        """Plot the reliability curve, the histogram of the errors, and σ against the error."""
        figure, axes = create_subplots(1, 3)
        self._plot_reliability_curve(axes[0, 0])
        self._plot_error_histogram(axes[0, 1])
        self._plot_error_against_std(axes[0, 2])
        return figure

    def _plot_reliability_curve(self, ax: Axes) -> None:
        absolute_errors = np.sort(abs(self.standardized_errors.numpy()))
        levels = np.linspace(0, 0.999, 101)
        half_widths = self.likelihood.scipy_distribution.ppf((1 + levels) / 2)
        coverage = np.searchsorted(absolute_errors, half_widths) / max(len(absolute_errors), 1)
        ax.plot(levels, coverage)
        ax.axline((0, 0), slope=1, color="gray", linestyle="--")
        ax.set(xlabel="nominal coverage", ylabel="observed coverage", title="reliability")

    def _plot_error_histogram(self, ax: Axes) -> None:
        errors = self.standardized_errors.numpy()
        bin_edges = np.linspace(-5, 5, 81)
        counts, _ = np.histogram(errors, bin_edges)
        density = counts / max(len(errors), 1) / np.diff(bin_edges)
        ax.stairs(density, bin_edges, fill=True, label="observed")
        ax.plot(bin_edges, self.likelihood.scipy_distribution.pdf(bin_edges), label="predicted")
        ax.set(xlabel="error / σ", ylabel="density", title="errors")
        ax.legend(fontsize="small")

    def _plot_error_against_std(self, ax: Axes) -> None:
        rms_std = self.per_run["sigma"]
        rms_error = self.per_run["mse"].sqrt()
        is_observed = ~rms_error.isnan()
        rms_std = rms_std[is_observed]
        rms_error = rms_error[is_observed]
        ax.scatter(rms_std, rms_error, s=8, alpha=0.5)
        minimum, maximum = map(float, torch.cat([rms_std, rms_error]).aminmax())
        ax.plot([minimum, maximum], [minimum, maximum], color="gray", linestyle="--")
        ax.set(xlabel="RMS σ of a run", ylabel="RMS error of a run", title=f"R² = {self.r2:.2f}")
        if maximum > _LOG_SCALE_RATIO * minimum > 0:
            ax.set(xscale="log", yscale="log")
        else:
            ax.ticklabel_format(scilimits=(-2, 3))


def diagnose(model: Model, X: Any, Y: Any, *, observation_noise: bool = True) -> Report:
    """Evaluate the accuracy and calibration of a model on held-out runs.

    Args:
        model: Any BoTorch model.
        X: `n` held-out inputs, in any form of the training inputs.
        Y: Their `n` results, in any form of the training results. NaN means unobserved, and a
            `Field` is compared at its own points.
        observation_noise: Whether `Y` is as noisy as the training data, rather than noise-free.

    Returns:
        The report.
    """
    runs = HoldoutRuns(model, X, Y)
    likelihood = get_model_likelihood(model)
    pooled_builder = _ReportBuilder(likelihood)
    builders = {name: _ReportBuilder(likelihood) for name in runs.layout.names if name}
    for chunks in runs.iterate_predictions(observation_noise=observation_noise):
        pooled_builder.add_chunk(concatenate_outputs(chunks))
        for name, builder in builders.items():
            builder.add_chunk(chunks[name])
    report = pooled_builder.build_report()
    if report.per_run["mse"].isnan().all():
        raise ValueError("Expected an observed value in Y, got only NaN. Pass the runs' results.")
    return replace(report, outputs={name: item.build_report() for name, item in builders.items()})


class _ReportBuilder:
    """Accumulates the metrics and a sample of the errors of chunks of runs."""

    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood = likelihood
        self._generator = torch.Generator().manual_seed(0)
        self._metric_chunks: list[dict[str, Tensor]] = []
        self._error_samples: list[Tensor] = []

    def add_chunk(self, chunk: PredictionChunk) -> None:
        run_metrics = compute_run_metrics(chunk, self._likelihood)
        self._metric_chunks.append({name: values.cpu() for name, values in run_metrics.items()})
        truth, mean, std = chunk
        permutation = torch.randperm(mean.shape[1], generator=self._generator, device="cpu")
        columns = permutation[:_MAX_SAMPLED_ERRORS_PER_RUN]
        standardized_errors = ((mean - truth)[:, columns] / std[:, columns]).cpu()
        self._error_samples.append(standardized_errors[~standardized_errors.isnan()])

    def build_report(self) -> Report:
        run_metrics = concatenate_run_metrics(self._metric_chunks)
        return Report(
            **vars(Metrics.from_run_metrics(run_metrics)),
            per_run=run_metrics,
            standardized_errors=torch.cat(self._error_samples),
            likelihood=self._likelihood,
        )


def _format_percentages(fractions: Iterable[float]) -> str:
    return " / ".join(f"{100 * fraction:.1f}" for fraction in fractions)
