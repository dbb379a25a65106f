"""Time every interface on small and large inputs, and single features, with peak memory."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from botorch_opuq.benchmarks.arguments import add_choices
from botorch_opuq.benchmarks.speed import cases, interfaces
from botorch_opuq.benchmarks.speed.profiling import Measurements
from botorch_opuq.benchmarks.study import Study, compute_median
from botorch_opuq.utils.seeding import fork_seeded_rng

CASES: dict[str, Callable[[str], Measurements]] = {
    **{
        name: partial(interfaces.measure_interfaces, size)
        for name, size in interfaces.SIZES.items()
    },
    **{
        case.__name__.removeprefix("measure_").replace("_", "-"): case
        for case in (
            interfaces.measure_imports,
            cases.measure_large_batch,
            cases.measure_many_runs,
            cases.measure_large_fno,
            cases.measure_streaming,
            cases.measure_large_pool,
            cases.measure_sigma_network,
            cases.measure_solvers,
            cases.measure_busy_workers,
        )
    },
}


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_choices(parser, "--case", CASES)


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = []
    for name in options.case:
        trials = study.run_trials(partial(_run_trial, name, study.device), name)
        rows += [
            {
                "case": name,
                "measurement": key,
                "value": compute_median(trial[key] for trial in trials),
            }
            for key in trials[0]
        ]
    study.write_report(rows)


def _run_trial(name: str, device: str, seed: int) -> Measurements:
    with fork_seeded_rng(seed, torch.device(device)):
        return CASES[name](device)
