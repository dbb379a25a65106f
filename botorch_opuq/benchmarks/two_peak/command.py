"""Find the global maximum of the two-peak problem."""

import argparse
from functools import partial

import numpy as np
import torch
from matplotlib.colors import LogNorm

import botorch_opuq as opuq
from botorch_opuq.analysis.plots import create_subplots
from botorch_opuq.benchmarks.arguments import add_choices, build_integer_parser, parse_fraction
from botorch_opuq.benchmarks.study import Study, compute_median, plot_quantile_band
from botorch_opuq.benchmarks.two_peak import trial as two_peak_trial
from botorch_opuq.problems import two_peak as problem

_EARLY_QUERIES = 60
_PLOT_GRID_SHAPE = (111, 61)


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "--preset",
        dest="preset_name",
        choices=["default", "paper"],
        default="default",
        help="method",
    )
    add_choices(parser, "--form", two_peak_trial.FORMS)
    add_choices(parser, "--strategy", two_peak_trial.STRATEGIES)
    parser.add_argument(
        "--rounds",
        type=build_integer_parser(1),
        default=two_peak_trial.ROUNDS,
        help="after the initial design",
    )
    parser.add_argument(
        "--steps", type=parse_fraction, default=1.0, help="fraction of the paper's steps"
    )


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = []
    raw_results = {}
    figure, axes = create_subplots(1, len(options.form))
    for form, ax in zip(options.form, axes[0], strict=True):
        for strategy in options.strategy:
            method = two_peak_trial.build_preset(options.preset_name, form, strategy, options.steps)
            name = f"{form}-{strategy}"
            function = partial(_run_trial, method, strategy, options.rounds, study.device)
            results = study.run_trials(function, name)
            raw_results[name] = trials = [trial for trial, _ in results]
            rows.append({"input": form, "strategy": strategy, **summarize_trials(trials)})
            plot_quantile_band(
                ax, range(options.rounds + 1), (trial.value_error for trial in trials), strategy
            )
            _plot_surfaces(study, name, *results[0][1])
        ax.set(title=f"{form} in", xlabel="round", yscale="log")
        ax.set_ylabel("error of the predicted maximum")
    study.save_figure(figure, "convergence")
    study.write_report(rows, raw_results)


def summarize_trials(trials: list[two_peak_trial.Trial]) -> dict[str, object]:
    """Medians over the trials, as columns of a table."""
    queries = trials[0].queries
    early_round = sum(count <= _EARLY_QUERIES for count in queries) - 1
    return {
        "queries": queries[-1],
        "error": compute_median(trial.value_error[-1] for trial in trials),
        "location error": compute_median(trial.location_error[-1] for trial in trials),
        "on the peak": f"{sum(trial.location_error[-1] < 1 for trial in trials)}/{len(trials)}",
        "seconds": compute_median(trial.seconds[-1] for trial in trials),
        f"error within {_EARLY_QUERIES}": compute_median(
            trial.value_error[early_round] for trial in trials
        ),
        f"seconds to {_EARLY_QUERIES}": compute_median(
            trial.seconds[early_round] for trial in trials
        ),
    }


def _run_trial(
    method: two_peak_trial.Method, strategy: str, rounds: int, device: str, seed: int
) -> tuple[two_peak_trial.Trial, tuple[np.ndarray, np.ndarray]]:
    """A trial, its `3 x *picture` surfaces and its `n x 2` queries."""
    trial, campaign = two_peak_trial.run_trial(method, strategy, seed, rounds, device)
    grid = two_peak_trial.build_candidate_grid(
        campaign.X.new_tensor(problem.BOUNDS), _PLOT_GRID_SHAPE
    )
    assert isinstance(campaign.model, opuq.OperatorModel)
    posterior = campaign.model.quantity(opuq.Integral()).posterior(grid[:, None])
    mean = posterior.mean.flatten()
    std = posterior.variance.flatten().sqrt()
    surfaces = torch.stack([mean, (mean - problem.compute_position(grid)).abs(), std])
    return trial, (surfaces.view(3, *_PLOT_GRID_SHAPE).cpu().numpy(), campaign.X.cpu().numpy())


def _plot_surfaces(study: Study, name: str, surfaces: np.ndarray, queries: np.ndarray) -> None:
    figure, axes = create_subplots(1, 3)
    extent = np.transpose(problem.BOUNDS).flatten()
    maximum = surfaces[1:].max()
    norms = [None, *[LogNorm(1e-7 * maximum, maximum, clip=True)] * 2]
    titles = ("predicted integral, and queries", "absolute error", "σ")
    for ax, surface, norm, title in zip(axes[0], surfaces, norms, titles, strict=True):
        image = ax.imshow(surface.T, origin="lower", extent=extent, aspect="auto", norm=norm)
        figure.colorbar(image)
        ax.set(title=title, xlabel="α", ylabel="β")
    axes[0, 0].plot(*queries.T, "k.", markersize=3)
    axes[0, 0].plot(*problem.MAXIMIZER, "r*")
    study.save_figure(figure, name)
