"""Failures of an input, mistakes in the set-up, and faults of the infrastructure."""

import errno
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import botorch_opuq as opuq

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def open_campaign(directory=None, n_initial=8):
    goal = opuq.Maximize(opuq.Mean(), np.array([[0.0, 2.0], [1.0, 3.0]]))
    return opuq.Campaign(goal, n_initial=n_initial, directory=directory)


def count_runs(campaign):
    return len(campaign.X), len(campaign.failures), len(campaign.pending)


def create_process_pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("fork"))


def return_input(x):
    return x


@pytest.mark.parametrize("failure", [RuntimeError("no licence"), np.full(2, np.nan), None])
@pytest.mark.parametrize(("max_retries", "expected_counts"), [(1, (6, 2, 0)), (2, (8, 0, 0))])
def test_transient_failures_are_retried_outside_budget(failure, max_retries, expected_counts):
    call_counts = Counter()

    def fail_twice(x):
        call_counts[x[0]] += 1
        if x[0] > 0.25 or call_counts[x[0]] > 2:
            return x
        if isinstance(failure, Exception):
            raise failure
        return failure

    campaign = open_campaign().run(fail_twice, 8, max_retries=max_retries, progress=False)
    assert count_runs(campaign) == expected_counts
    assert call_counts.total() == 8 + 2 * max_retries


@pytest.mark.parametrize(
    ("simulate", "message", "expected_call_count"),
    [
        (lambda x: undefined_name, "NameError", 1),  # noqa: F821
        (lambda x: "output.txt", "ValueError", 1),
        (lambda x, y: x, "TypeError", 4),
        (lambda x: x["length"], "IndexError", 4),
        (lambda x: None, "None", 4),
        (lambda x: subprocess.run(["/missing/solver"]), "FileNotFoundError", 4),
    ],
)
def test_mistake_in_simulator_stops_early_and_fails_no_input(
    tmp_path, simulate, message, expected_call_count
):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"(?s){message}.*stay pending"):
            open_campaign(tmp_path).run(simulate, 8, progress=False)
        assert count_runs(open_campaign(tmp_path)) == (0, 0, expected_call_count)
    assert count_runs(open_campaign(tmp_path).run(return_input, 8, progress=False)) == (8, 0, 0)


def test_type_error_in_a_region_fails_its_inputs():
    campaign = open_campaign().run(lambda x: x if x[0] < 0.5 else x + "", 8, progress=False)
    assert count_runs(campaign) == (4, 4, 0)


def test_fast_failures_do_not_stop_campaign_while_slow_run_can_succeed():
    barrier = threading.Barrier(8, timeout=60)

    def simulate(x):
        barrier.wait()
        if x[0] > 0.125:
            raise TypeError
        deadline = time.monotonic() + 60
        while len(campaign.failures) < 7 and time.monotonic() < deadline:
            time.sleep(0.01)
        return x

    campaign = open_campaign()
    with ThreadPoolExecutor(8) as executor:
        campaign.run(simulate, 8, executor=executor, progress=False)
    assert count_runs(campaign) == (1, 7, 0)


def test_full_disk_leaves_run_pending():
    def simulate(x):
        raise OSError(errno.ENOSPC, "No space left on device")

    campaign = open_campaign()
    with pytest.raises(OSError, match="No space"):
        campaign.run(simulate, 8, progress=False)
    assert count_runs(campaign) == (0, 0, 1)


def return_lock(x):
    return threading.Lock()


class CrashesWhenUnpickled:
    def __call__(self, x):
        return x

    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.parametrize(
    ("simulate", "message"),
    [(lambda x: x, "pickle"), (return_lock, "lock"), (CrashesWhenUnpickled(), "terminated")],
)
def test_pickling_error_never_fails_an_input(simulate, message):
    campaign = open_campaign()
    for _ in range(4):
        with create_process_pool() as executor, pytest.raises(Exception, match=message):
            campaign.run(simulate, 8, executor=executor, progress=False)
    assert campaign.failures == []
    assert count_runs(campaign.run(return_input, 8, progress=False)) == (8, 0, 0)


class DivergenceError(Exception):
    """Unpickling calls the constructor with one argument, which would break a process pool."""

    def __init__(self, step, residual):
        super().__init__(f"residual {residual} in step {step}")


def diverge_in_region(x):
    if x[0] < 0.25:
        raise DivergenceError(3, 1e9)
    return x


def test_exception_that_cannot_be_unpickled_keeps_its_reason():
    with create_process_pool() as executor:
        campaign = open_campaign().run(diverge_in_region, 8, executor=executor, progress=False)
    assert count_runs(campaign) == (6, 2, 0)
    assert all("in step 3" in failure.reason for failure in campaign.failures)


def crash_in_region(log_path, x):
    if x[0] < 0.125:
        with log_path.open("a") as log_file:
            log_file.write("crash\n")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.1)
    return x


def test_only_input_that_kills_its_worker_fails(tmp_path):
    simulate = partial(crash_in_region, tmp_path / "log")
    for _ in range(3):
        with create_process_pool() as executor, pytest.raises(BrokenExecutor):
            open_campaign(tmp_path / "run").run(simulate, 8, 8, executor=executor, progress=False)
    with create_process_pool() as executor:
        campaign = open_campaign(tmp_path / "run")
        campaign.run(simulate, 8, executor=executor, progress=False)
    assert count_runs(campaign) == (7, 1, 0)
    assert campaign.failures[0].x[0] < 0.125
    assert (tmp_path / "log").read_text() == "crash\n" * 3


@pytest.mark.parametrize(
    ("signal_name", "expected_counts"),
    [("INT", (4, 0, 0)), ("TERM", (4, 0, 0)), ("KILL", (4, 0, 0)), ("USR1", (3, 1, 0))],
)
def test_subprocess_killed_from_outside_is_rerun(signal_name, expected_counts):
    signal_names = [signal_name]

    def simulate(x):
        if signal_names:
            subprocess.run(["sh", "-c", f"kill -{signal_names.pop()} $$"], check=True)
        return x

    with ThreadPoolExecutor(1) as executor:
        campaign = open_campaign().run(simulate, 4, executor=executor, progress=False)
    assert count_runs(campaign) == expected_counts


def read_stdout(directory):
    return np.loadtxt(directory / "stdout.txt")


def test_missing_executable_is_a_setup_error():
    campaign = open_campaign()
    simulate = opuq.ExternalSimulator(["missing-solver", "{{x0}}", "{{x1}}"], read_stdout)
    with pytest.raises(ValueError, match="Cannot start 'missing-solver'"):
        campaign.run(simulate, 8, progress=False)
    assert count_runs(campaign) == (0, 0, 1)


def test_corrected_reader_recovers_finished_programs(tmp_path):
    command = ["echo", "{{x0}}", "{{x1}}"]
    simulate = opuq.ExternalSimulator(command, lambda directory: np.loadtxt(directory / "typo"))
    with pytest.raises(RuntimeError, match="read_output"):
        open_campaign(tmp_path).run(simulate, 8, progress=False)
    campaign = open_campaign(tmp_path)
    campaign.run(opuq.ExternalSimulator(command, read_stdout), 4, progress=False)
    assert campaign.Y.tolist() == campaign.X.tolist()
    assert [path.name for path in tmp_path.glob("simulations/*/attempt-*")] == ["attempt-1"] * 4


def test_retry_runs_program_again(tmp_path):
    script = "case $PWD in *attempt-1) echo nan nan;; *) echo {{x0}} {{x1}};; esac"
    simulate = opuq.ExternalSimulator(["sh", "-c", script], read_stdout)
    campaign = open_campaign(tmp_path).run(simulate, 2, max_retries=1, progress=False)
    assert count_runs(campaign) == (2, 0, 0)


def test_script_missing_from_templates_fails_no_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "solver.sh").write_text("echo $@")
    simulate = opuq.ExternalSimulator(["sh", "solver.sh", "{{x0}}", "{{x1}}"], read_stdout)
    campaign = open_campaign("run")
    with pytest.raises(RuntimeError, match=r"names \['solver.sh'\].*add them to `templates`"):
        campaign.run(simulate, 8, progress=False)
    assert count_runs(campaign) == (0, 0, 4)


def return_large_field(x):
    signal.alarm(60)  # A deadlock breaks the pool.
    return np.full(200_000, x[0])


def test_large_result_in_worker_forked_after_openmp_use():
    torch.set_num_threads(2)
    try:
        torch.ones(1_000_000).sum()
        with create_process_pool() as executor:
            campaign = open_campaign().run(return_large_field, 1, executor=executor, progress=False)
    finally:
        torch.set_num_threads(1)
    assert count_runs(campaign) == (1, 0, 0)
