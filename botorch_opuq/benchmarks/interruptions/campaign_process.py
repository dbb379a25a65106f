"""The campaign that receives the signals, and the solver that it drives."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import botorch_opuq as opuq

EXECUTOR_NAMES = ("threads", "processes", "dask")
WORKER_COUNT = 2
SOLVER_SECONDS = 0.8
EVENT_LOG_NAME = "events.txt"

# The solver has a child process. It logs its start, its child's id, and its end.
_SOLVER = """
sleep "$2" &
echo "started $3 $$ $!" >> "$1"
wait $! || exit 1
echo "$3 $4" > output.txt
echo "finished $3" >> "$1"
"""


def open_campaign(directory: Path, budget: int) -> opuq.Campaign[Any]:
    """Open a campaign that consists of its initial design, so that it fits no model."""
    goal = opuq.Maximize(opuq.Mean(), np.array([[0.0, 2.0], [1.0, 3.0]]))
    return opuq.Campaign(goal, n_initial=budget, directory=directory / "campaign")


def run_campaign(directory: Path, executor_name: str, budget: int) -> None:
    """Become a session leader, and resume the campaign in `directory` until `budget` runs."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (directory / "stderr.txt").open("ab") as log_file:
        os.dup2(log_file.fileno(), 2)
    arguments = [str(directory / EVENT_LOG_NAME), str(SOLVER_SECONDS), "{{x0}}", "{{x1}}"]
    simulate = opuq.ExternalSimulator(["sh", "-c", _SOLVER, "solver", *arguments], _read_output)
    campaign = open_campaign(directory, budget)
    with _create_executor(executor_name, directory) as executor:
        campaign.run(simulate, budget, executor=executor, progress=False)


def _read_output(directory: Path) -> np.ndarray:
    return np.loadtxt(directory / "output.txt")


@contextmanager
def _create_executor(name: str, directory: Path) -> Iterator[Executor]:
    """Create an executor. Its workers are forked, which saves importing torch in each."""
    if name == "threads":
        with ThreadPoolExecutor(WORKER_COUNT) as executor:
            yield executor
    elif name == "processes":
        with ProcessPoolExecutor(WORKER_COUNT, multiprocessing.get_context("fork")) as pool:
            yield pool
    else:
        import dask
        from distributed import Client, LocalCluster

        with (
            dask.config.set({"distributed.worker.multiprocessing-method": "fork"}),
            LocalCluster(
                n_workers=WORKER_COUNT,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                local_directory=str(directory / "dask"),
                silence_logs=logging.CRITICAL,
            ) as cluster,
            Client(cluster) as client,
        ):
            yield client.get_executor()
