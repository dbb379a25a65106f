"""Minimise a nonlinear quantity of a field. The table gives log10 of the best value."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from botorch_opuq.analysis.plots import create_subplots
from botorch_opuq.benchmarks.arguments import add_choices, build_integer_parser, parse_fraction
from botorch_opuq.benchmarks.design import tasks
from botorch_opuq.benchmarks.design.trial import Trial, run_trial, summarize_trials
from botorch_opuq.benchmarks.study import Study, plot_quantile_band

TASKS: dict[str, Callable[..., tasks.Task]] = {
    "environmental": tasks.build_environmental_task,
    "brusselator": tasks.build_brusselator_task,
    "source-design": tasks.build_source_task,
}


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "--steps", type=build_integer_parser(1), help="runs after the initial design"
    )
    parser.set_defaults(model=["deeponet"])
    if name == "environmental":
        parser.add_argument(
            "--size", type=build_integer_parser(2), help="sensors per axis, in place of 3 x 4"
        )
        parser.add_argument(
            "--noise", type=parse_fraction, help="as a fraction of the target's RMS"
        )
    if name == "source-design":
        add_choices(parser, "--model", ["deeponet", "fno"])


def build_task(options: argparse.Namespace, seed: int) -> tasks.Task:
    """Build the task that `options` describes, with the target drawn from `seed`."""
    overrides = {name: getattr(options, name, None) for name in ("size", "noise")}
    task = TASKS[options.name](
        seed, options.device, **{name: value for name, value in overrides.items() if value}
    )
    return replace(task, budget=task.initial_run_count + options.steps) if options.steps else task


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    task_factory = partial(build_task, options)
    report_trials(
        study,
        {
            model: study.run_trials(partial(run_trial, task_factory, model), model)
            for model in options.model
        },
    )


def report_trials(study: Study, results: dict[str, list[Trial]]) -> None:
    """Write the table and the convergence plot of each method's trials."""
    figure, axes = create_subplots(1, 1)
    for name, trials in results.items():
        plot_quantile_band(
            axes[0, 0],
            range(1, len(trials[0].values) + 1),
            (trial.values for trial in trials),
            name,
        )
    axes[0, 0].set(xlabel="runs", ylabel="log10 of the best value")
    study.save_figure(figure, "convergence")
    study.write_report(
        [{"method": name, **summarize_trials(trial)} for name, trial in results.items()], results
    )
