"""The paper's elliptic studies: Tables 1 and 2, and figure 8's sweep over the training size."""

import argparse
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.analysis.metrics import Metrics, concatenate_run_metrics
from botorch_opuq.analysis.plots import create_subplots
from botorch_opuq.benchmarks.arguments import add_choices, build_integer_parser
from botorch_opuq.benchmarks.study import Study, compute_median, measure_minimum_time
from botorch_opuq.models.config import ModelOptions
from botorch_opuq.problems.elliptic import SETUPS, Elliptic
from botorch_opuq.utils.seeding import derive_seed

LENGTH_SCALES = np.linspace(0.4 / 3, 1.1 / 3, 8).tolist()
TRAINING_SCALES = slice(2, 6)
PUBLISHED_ERRORS = {
    "poisson-zero": (3.19e-2, 1.56e-2, 8.36e-3, 5.69e-3, 4.55e-3, 3.93e-3, 3.62e-3, 3.32e-3),
    "poisson-square": (2.83e-1, 1.32e-1, 5.88e-2, 2.76e-2, 1.59e-2, 1.15e-2, 1.07e-2, 9.66e-3),
    "poisson-disk": (1.28e-1, 4.79e-2, 1.83e-2, 8.30e-3, 4.97e-3, 3.75e-3, 3.35e-3, 2.86e-3),
    "nonlinear-poisson": (1.32e-1, 4.61e-2, 1.77e-2, 8.58e-3, 5.64e-3, 4.48e-3, 4.20e-3, 3.89e-3),
    "diffusion-reaction": (1.71e-1, 7.47e-2, 3.37e-2, 1.77e-2, 1.23e-2, 1.04e-2, 9.84e-3, 9.55e-3),
}
"""The relative L2 errors in Tables 1 and 2 of Winovich et al."""
_POINTS_PER_RUN = 50


@dataclass
class Trial:
    """One fit. `metrics` and `mean_stds` have one entry per length scale."""

    metrics: list[Metrics]
    mean_stds: list[float]
    training_scale_metrics: Metrics
    training_error: float
    seconds: float


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_choices(parser, "--problem", SETUPS)
    add_choices(parser, "--data", ["grid", "points"], ["grid"])
    parser.add_argument(
        "--functions",
        type=build_integer_parser(8),
        nargs="+",
        default=[18_000],
        help="several values run a sweep",
    )
    parser.add_argument(
        "--size", type=build_integer_parser(8), default=64, help="grid points per axis"
    )
    parser.add_argument(
        "--test", type=build_integer_parser(2), default=500, help="functions per length scale"
    )
    parser.add_argument("--preset", choices=["default", "paper"], default="default", help="model")
    parser.add_argument(
        "--sigma-trunk",
        choices=["shared", "split", "separate"],
        default="split",
        help="of the paper's model",
    )
    parser.add_argument(
        "--epochs", type=build_integer_parser(1), default=100, help="of the paper's model"
    )


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = []
    raw_results = {}
    for name in options.problem:
        for data in options.data:
            sweep = {}
            for count in options.functions:
                label = f"{name}-{data}-{count}"
                function = partial(
                    _run_trial, replace(study, executor=None), options, name, data, count
                )
                raw_results[label] = sweep[count] = study.run_trials(function, label)
                rows += [
                    {"study": label, **row}
                    for row in _build_rows(sweep[count], PUBLISHED_ERRORS[name])
                ]
            if len(sweep) > 1:
                _plot_sweep(study, f"{name}-{data}-sweep", sweep)
    study.write_report(rows, raw_results)


def _build_rows(
    trials: list[Trial], published_errors: tuple[float, ...]
) -> list[dict[str, object]]:
    """Medians over the trials: a row per length scale, and one for the training scales together."""

    def summarize_metrics(metrics: list[Metrics]) -> dict[str, float]:
        names = {"MSE": "mse", "MAE": "mae", "L1": "relative_l1", "L2": "relative_l2"}
        measurements = {
            k: compute_median(getattr(item, name) for item in metrics) for k, name in names.items()
        }
        return measurements | {
            f"{k + 1}σ %": 100 * compute_median(item.coverage[k] for item in metrics)
            for k in range(3)
        }

    rows: list[dict[str, object]] = []
    for i, length in enumerate(LENGTH_SCALES):
        measurements = summarize_metrics([trial.metrics[i] for trial in trials])
        comparison = {
            "paper's L2": published_errors[i],
            "ratio": measurements["L2"] / published_errors[i],
        }
        rows.append(
            {
                "length": f"l={length:.4f}",
                **measurements,
                **comparison,
                "σ": compute_median(trial.mean_stds[i] for trial in trials),
            }
        )
    pooled = {
        "R²": compute_median(trial.training_scale_metrics.r2_centered for trial in trials),
        "seconds": compute_median(trial.seconds for trial in trials),
    }
    return [
        *rows,
        {
            "length": "training",
            **summarize_metrics([trial.training_scale_metrics for trial in trials]),
            **pooled,
        },
    ]


def _run_trial(
    study: Study, options: argparse.Namespace, name: str, data: str, count: int, seed: int
) -> Trial:
    """Fit and evaluate one model. The first trial also plots diagnostics and an example."""
    problem = replace(SETUPS[name], size=options.size)
    X, Y = _sample_dataset(
        problem, LENGTH_SCALES[TRAINING_SCALES], count // 4, derive_seed(seed, 0), study.device
    )
    settings: ModelOptions = {"domain": problem.domain}
    network = None
    if options.preset == "paper":
        network = replace(opuq.DeepONet.published(), sigma_trunk=options.sigma_trunk)
        # The rate falls by 0.95 eighty times, as in the paper's two million steps.
        rates = tuple(7.5e-4 * 0.95**k for k in range(80))
        settings |= {
            "uncertainty": opuq.NLL.published(),
            "training": opuq.Adam(options.epochs, 512 // _POINTS_PER_RUN, rates, decay=0),
        }
    observed = Y
    if data == "points":
        settings["train_at"], observed = _sample_observations(problem, Y, derive_seed(seed, 1))
    model = opuq.NLLDeepONet(X, observed, network=network, **settings)
    seconds = measure_minimum_time(partial(model.fit, seed), 1)
    tests = [
        _sample_dataset(problem, [length], options.test, derive_seed(seed, 2, i), study.device)
        for i, length in enumerate(LENGTH_SCALES)
    ]
    reports = [opuq.diagnose(model, *test) for test in tests]
    if seed == study.seeds[0]:
        label = f"{name}-{data}-{count}"
        (x, y) = tests[TRAINING_SCALES.start]
        study.save_figure(opuq.plot_field(model, x[0], y[0]), label)
        study.save_figure(reports[TRAINING_SCALES.start].figure(), f"{label}-diagnostics")
    stride = -(-len(X) // options.test)
    return Trial(
        metrics=[Metrics.from_run_metrics(report.per_run) for report in reports],
        mean_stds=[float(report.per_run["sigma"].mean()) for report in reports],
        training_scale_metrics=Metrics.from_run_metrics(
            concatenate_run_metrics(report.per_run for report in reports[TRAINING_SCALES])
        ),
        training_error=opuq.diagnose(model, X[::stride], Y[::stride]).relative_l2,
        seconds=seconds,
    )


def _sample_dataset(
    problem: Elliptic, lengths: list[float], count_per_scale: int, seed: int, device: str
) -> tuple[Tensor, Tensor]:
    """Float32 inputs and solutions, with `count_per_scale` functions per length scale."""
    datasets = (
        [tensor.float() for tensor in problem.draw(count_per_scale, length, derive_seed(seed, i))]
        for i, length in enumerate(lengths)
    )
    X, Y = (torch.cat(tensors).to(device) for tensors in zip(*datasets, strict=True))
    return X, Y


def _sample_observations(problem: Elliptic, Y: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """`n x 50 x 2` random grid points inside the domain, and the `n x 50` solutions there."""
    nodes = problem.domain.nodes
    mask = problem.domain.mask
    index = torch.from_numpy(
        np.random.default_rng(seed).integers(len(nodes), size=(len(Y), _POINTS_PER_RUN))
    )
    values = Y.flatten(1) if mask is None else Y[:, mask]
    return nodes[index], values.gather(1, index.to(Y.device))


def _plot_sweep(study: Study, name: str, sweep: dict[int, list[Trial]]) -> None:
    figure, ((sizes, lengths),) = create_subplots(1, 2)
    sizes.loglog(
        list(sweep),
        [compute_median(trial.training_error for trial in trials) for trials in sweep.values()],
        "o-",
        label="training",
    )
    sizes.loglog(
        list(sweep),
        [
            compute_median(trial.training_scale_metrics.relative_l2 for trial in trials)
            for trials in sweep.values()
        ],
        "o-",
        label="held out",
    )
    sizes.set(xlabel="functions", ylabel="relative L2 error")
    last = sweep[max(sweep)][0]
    lengths.semilogy(
        LENGTH_SCALES, [metrics.mse**0.5 for metrics in last.metrics], "o-", label="RMS error"
    )
    lengths.semilogy(LENGTH_SCALES, last.mean_stds, "o-", label="σ")
    lengths.axvspan(
        LENGTH_SCALES[TRAINING_SCALES][0],
        LENGTH_SCALES[TRAINING_SCALES][-1],
        color="gray",
        alpha=0.2,
        label="trained",
    )
    lengths.set(xlabel="length scale")
    for ax in (sizes, lengths):
        ax.legend(fontsize="small")
    study.save_figure(figure, name)
