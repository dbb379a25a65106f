"""Random SIGKILL, SIGTERM and SIGINT to campaigns that drive an external program."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import torch

from botorch_opuq.benchmarks.arguments import add_choices, build_integer_parser
from botorch_opuq.benchmarks.interruptions import campaign_process
from botorch_opuq.benchmarks.study import Study

_SIGNAL_NAMES = ("SIGKILL", "SIGTERM", "SIGINT")
_TIMEOUT_SECONDS = 180.0
_POLL_INTERVAL_SECONDS = 0.05
# The helper processes of `multiprocessing` exit only after they have noticed their parent's exit.
_CHILD_EXIT_SECONDS = 5.0


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "--signals", type=build_integer_parser(1), default=50, help="signals per executor"
    )
    add_choices(parser, "--executors", campaign_process.EXECUTOR_NAMES)


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = []
    for seed in study.seeds:
        for executor_name in options.executors:
            with tempfile.TemporaryDirectory() as directory:
                counts = measure_interruptions(
                    Path(directory), executor_name, options.signals, seed
                )
            rows.append({"executor": executor_name, "seed": seed, **counts})
    study.write_report(rows)


def measure_interruptions(
    directory: Path, executor_name: str, signal_count: int, seed: int
) -> dict[str, int]:
    """Restart one campaign after each of several signals, let it finish, and count the faults.

    Args:
        directory: An empty directory for the campaign and the solver's event log.
        executor_name: One of `campaign_process.EXECUTOR_NAMES`.
        signal_count: The number of signals, shared equally among the three kinds.
        seed: Determines the order and the times of the signals.
    """
    generator = random.Random(seed)
    signal_names = list(islice(cycle(_SIGNAL_NAMES), signal_count))
    generator.shuffle(signal_names)
    unreachable_budget = 100 * signal_count
    surviving_count = 0
    for name in signal_names:
        delay_seconds = generator.uniform(0, 2 * campaign_process.SOLVER_SECONDS)
        survivors = _interrupt_campaign(
            directory, executor_name, unreachable_budget, signal.Signals[name], delay_seconds
        )
        surviving_count += len(survivors)
    campaign = campaign_process.open_campaign(directory, unreachable_budget)
    budget = len(campaign.X) + len(campaign.pending) + len(campaign.failures)
    _join_campaign(_start_campaign(directory, executor_name, budget))
    campaign = campaign_process.open_campaign(directory, budget)
    Y = campaign.Y
    assert isinstance(Y, torch.Tensor)
    finish_counts = Counter(float(event[0]) for event in _read_events(directory, "finished"))
    return {
        "signals": signal_count,
        "runs": budget,
        "solver starts": len(_read_events(directory, "started")),
        "false failures": len(campaign.failures),
        "repeated runs": finish_counts.total() - len(finish_counts),
        "missing or wrong results": budget - sum(map(torch.equal, campaign.X, Y)),
        "surviving processes": surviving_count,
    }


def _interrupt_campaign(
    directory: Path, executor_name: str, budget: int, signal_number: int, delay_seconds: float
) -> list[psutil.Process]:
    """Signal a new campaign's group after its first solver start, and list what survives."""
    start_count = len(_read_events(directory, "started"))
    process = _start_campaign(directory, executor_name, budget)
    assert process.pid is not None
    try:
        if (
            not _wait_until(
                lambda: (
                    len(_read_events(directory, "started")) > start_count or not process.is_alive()
                ),
                _TIMEOUT_SECONDS,
            )
            or not process.is_alive()
        ):
            raise RuntimeError(f"No solver started:\n{(directory / 'stderr.txt').read_text()}")
        time.sleep(delay_seconds)
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal_number)
    except BaseException:
        _kill_campaign(process)
        raise
    _join_campaign(process)
    if signal_number == signal.SIGKILL:  # The next start competes with the orphans.
        return []
    for event in _read_events(directory, "started")[start_count:]:
        for process_id in event[1:]:
            with suppress(psutil.NoSuchProcess):
                descendants.append(psutil.Process(int(process_id)))
    _wait_until(lambda: not _filter_running(descendants), _CHILD_EXIT_SECONDS)
    return _filter_running(descendants)


def _start_campaign(directory: Path, executor_name: str, budget: int) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([campaign_process.__name__, "distributed"])
    process = context.Process(
        target=campaign_process.run_campaign, args=(directory, executor_name, budget)
    )
    process.start()
    return process


def _join_campaign(process: BaseProcess) -> None:
    try:
        process.join(_TIMEOUT_SECONDS)
        if process.is_alive():
            raise TimeoutError(f"The campaign did not exit within {_TIMEOUT_SECONDS:g} s.")
    finally:
        _kill_campaign(process)


def _kill_campaign(process: BaseProcess) -> None:
    if process.pid is not None and process.is_alive():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()


def _read_events(directory: Path, kind: str) -> list[list[str]]:
    path = directory / campaign_process.EVENT_LOG_NAME
    lines = path.read_text().splitlines() if path.exists() else []
    return [line.split()[1:] for line in lines if line.startswith(kind)]


def _filter_running(processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    running_processes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running_processes.append(process)
    return running_processes


def _wait_until(predicate: Callable[[], bool], timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while not predicate() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    return predicate()
