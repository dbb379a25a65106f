"""Learn a PDE's solution operator from a pool, and compare models and selection rules."""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np

import botorch_opuq as opuq
from botorch_opuq.analysis.plots import create_subplots
from botorch_opuq.benchmarks.arguments import add_choices, build_integer_parser
from botorch_opuq.benchmarks.pools.models import MODELS, create_model_factory
from botorch_opuq.benchmarks.pools.protocols import PROTOCOLS
from botorch_opuq.benchmarks.pools.trial import WHOLE_POOL, Trial, run_trial
from botorch_opuq.benchmarks.study import Study, compute_median, plot_quantile_band
from botorch_opuq.optim.pool_selection import DEFAULT_RULE, RULES


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--scale", choices=["smoke", "cpu", "paper"], default="cpu", help="size")
    parser.add_argument(
        "--preset", choices=["default", "paper"], default="default", help="training"
    )
    add_choices(parser, "--model", MODELS, ["deeponet"])
    add_choices(parser, "--rule", [*RULES, WHOLE_POOL], [DEFAULT_RULE, "top-k", "random"])
    parser.add_argument(
        "--rounds", type=build_integer_parser(0), help="batches; 0 draws all runs at random"
    )
    parser.add_argument(
        "--epochs", type=build_integer_parser(1), help="a network's epochs per round"
    )
    parser.add_argument("--batch", type=build_integer_parser(1), help="a network's batch size")


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    overrides = {name: getattr(options, name) for name in ("rounds", "epochs")}
    protocol = PROTOCOLS[options.name][options.scale]
    protocol = replace(
        protocol, **{name: value for name, value in overrides.items() if value is not None}
    )
    published = options.name if options.preset == "paper" else None
    rows = []
    raw_results = {}
    figure, axes = create_subplots(1, len(options.model))
    for name, ax in zip(options.model, axes[0], strict=True):
        model = create_model_factory(name, published, protocol.epochs, options.batch)
        rules = options.rule
        if isinstance(MODELS[name][1], opuq.NoUncertainty) or not protocol.rounds:
            rules = [rule for rule in rules if rule in ("random", WHOLE_POOL)] or ["random"]
        trials = {}
        for rule in rules:
            label = f"{name}-{rule}"
            results = study.run_trials(
                partial(run_trial, protocol, model, rule, study.device), label
            )
            raw_results[label] = trials[rule] = [trial for trial, _ in results]
            plot_quantile_band(ax, trials[rule][0].run_counts, _collect_errors(trials[rule]), rule)
            _plot_example(study, label, results[0][1])
        for rule, rule_trials in trials.items():
            rows.append(
                {
                    "model": name,
                    "rule": rule,
                    **_summarize_trials(rule_trials, trials.get("random")),
                }
            )
        ax.set(title=name, xlabel="runs", ylabel="relative L2 error, %", yscale="log")
    study.save_figure(figure, "convergence")
    study.write_report(rows, raw_results)


def _collect_errors(trials: list[Trial]) -> np.ndarray:
    """`trials x fits` errors in percent."""
    return 100 * np.array([[metrics.relative_l2 for metrics in trial.metrics] for trial in trials])


def _summarize_trials(trials: list[Trial], random_trials: list[Trial] | None) -> dict[str, object]:
    """Medians over the trials, at the last fit."""
    errors = _collect_errors(trials)
    final_metrics = [trial.metrics[-1] for trial in trials]
    run_counts = trials[0].run_counts
    row = {"runs": run_counts[-1], "error %": compute_median(errors[:, -1])}
    row |= {"minimum": errors[:, -1].min(), "maximum": errors[:, -1].max()}
    if random_trials is not None:
        target_error = compute_median(_collect_errors(random_trials)[:, -1])
        reached = (
            n
            for n, error in zip(run_counts, np.median(errors, 0), strict=True)
            if error <= target_error
        )
        row |= {
            "gain %": 100 * (1 - row["error %"] / target_error),
            "runs to match": next(reached, np.nan),
        }
    for k in range(3):
        row[f"{k + 1}σ %"] = 100 * compute_median(metrics.coverage[k] for metrics in final_metrics)
    return row | {
        "R²": compute_median(item.r2 for item in final_metrics),
        "seconds": compute_median(trial.seconds for trial in trials),
    }


def _plot_example(study: Study, name: str, example: np.ndarray) -> None:
    """Plot one held-out run; for a time-dependent field, its last time step."""
    truth, mean, std = example[:, -1] if example.ndim > 3 else example
    figure, axes = create_subplots(1, 4)
    fields = {"truth": truth, "prediction": mean, "absolute error": abs(mean - truth), "σ": std}
    for ax, (title, field) in zip(axes[0], fields.items(), strict=True):
        if field.ndim == 1:
            ax.plot(field)
        else:
            figure.colorbar(ax.imshow(field.T, origin="lower"))
        ax.set_title(title)
    study.save_figure(figure, name)
