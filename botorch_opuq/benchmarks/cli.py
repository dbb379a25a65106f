"""The `opuq-bench` command."""

import argparse
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch

from botorch_opuq.benchmarks import (
    ablation,
    elliptic,
    failures,
    gpu_check,
    missing_values,
    real_time,
    size_scaling,
)
from botorch_opuq.benchmarks.arguments import build_integer_parser
from botorch_opuq.benchmarks.design import command as design
from botorch_opuq.benchmarks.interruptions import command as interruptions
from botorch_opuq.benchmarks.pools import command as pools
from botorch_opuq.benchmarks.pools.protocols import PROTOCOLS
from botorch_opuq.benchmarks.speed import command as speed
from botorch_opuq.benchmarks.study import Study
from botorch_opuq.benchmarks.two_peak import calibration
from botorch_opuq.benchmarks.two_peak import command as two_peak


class Command(NamedTuple):
    """A benchmark's summary, argument registration and entry point."""

    summary: str | None
    add_arguments: Callable[[argparse.ArgumentParser, str], None]
    run_benchmark: Callable[[Study, argparse.Namespace], None]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark that the command line names."""
    modules = {
        "two-peak": two_peak,
        "calibration": calibration,
        "ablation": ablation,
        "elliptic": elliptic,
        "missing-values": missing_values,
        "real-time": real_time,
        "size-scaling": size_scaling,
        "failures": failures,
        "speed": speed,
        "interruptions": interruptions,
        "gpu-check": gpu_check,
        **dict.fromkeys(PROTOCOLS, pools),
        **dict.fromkeys(design.TASKS, design),
    }
    commands = {
        name: Command(module.__doc__, module.add_arguments, module.run_benchmark)
        for name, module in modules.items()
    }
    run_commands(commands, "results", arguments)


def run_commands(
    commands: Mapping[str, Command], default_directory: str, arguments: Sequence[str] | None = None
) -> None:
    """Parse the command line, and run one of `commands`.

    Args:
        commands: The benchmarks, by subcommand name.
        default_directory: The parent of the output directory, unless `--out` is given.
        arguments: The command line; `sys.argv` by default.
    """
    parser = argparse.ArgumentParser(description="Run a benchmark of botorch_opuq.")
    parsers = parser.add_subparsers(dest="name", required=True)
    for name, command in commands.items():
        subparser = parsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        subparser.add_argument(
            "--trials", type=build_integer_parser(1), default=1, help="number of seeds"
        )
        subparser.add_argument(
            "--seed", type=build_integer_parser(0), default=0, help="the first seed"
        )
        subparser.add_argument("--device", type=_parse_device, default="cpu", help="cpu or cuda")
        subparser.add_argument(
            "--workers", type=build_integer_parser(1), default=1, help="concurrent trials"
        )
        subparser.add_argument(
            "--out", type=Path, default=Path(default_directory, name), help="output directory"
        )
        command.add_arguments(subparser, name)
    options = parser.parse_args(arguments)
    seeds = range(options.seed, options.seed + options.trials)
    options.out.mkdir(parents=True, exist_ok=True)
    with (
        _create_process_pool(options.workers) if options.workers > 1 else nullcontext() as executor
    ):
        commands[options.name].run_benchmark(
            Study(seeds, options.out, options.device, executor), options
        )
    print(f"Results are in {options.out}")


def _create_process_pool(worker_count: int) -> ProcessPoolExecutor:
    thread_count = max(1, torch.get_num_threads() // worker_count)
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(worker_count, context, torch.set_num_threads, (thread_count,))


def _parse_device(name: str) -> str:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"torch cannot use {name!r}: {error}") from error
    return name


if __name__ == "__main__":
    main()
