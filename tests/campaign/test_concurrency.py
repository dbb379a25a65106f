"""Several processes on one directory, and processes that die."""

import errno
import multiprocessing
import os
import signal
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from toy import BOUNDS, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.campaign import directory_locks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORK_CONTEXT = multiprocessing.get_context("fork")
TIMEOUT_SECONDS = 120


def open_campaign(directory):
    return opuq.Campaign(opuq.Maximize(opuq.Mean(), BOUNDS), n_initial=100, directory=directory)


@contextmanager
def run_in_processes(*functions, exit_code=0):
    processes = [FORK_CONTEXT.Process(target=function, daemon=True) for function in functions]
    for process in processes:
        process.start()
    yield
    for process in processes:
        process.join(TIMEOUT_SECONDS)
    assert [process.exitcode for process in processes] == [exit_code] * len(processes)


def run_until_killed(function):
    with run_in_processes(function, exit_code=-signal.SIGKILL):
        pass


def kill_process(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def disable_flock(monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "Not implemented")))


def check_simultaneous_tasks(directory, task_count):
    def ask_and_tell():
        barrier.wait(TIMEOUT_SECONDS)
        campaign = open_campaign(directory)
        X = campaign.ask()
        barrier.wait(TIMEOUT_SECONDS)
        campaign.tell(X, simulate_fields(X))

    barrier = FORK_CONTEXT.Barrier(task_count)
    open_campaign(None).run(simulate_fields, 1, progress=False)  # Loads lazy imports only once.
    with run_in_processes(*[ask_and_tell] * task_count):
        pass
    campaign = open_campaign(directory)
    assert campaign.to_dataframe()["status"].tolist() == ["complete"] * task_count
    assert len(campaign.X.unique(dim=0)) == task_count
    assert torch.equal(campaign.Y, simulate_fields(campaign.X))


def test_32_processes_create_ask_and_tell_at_once(tmp_path):
    check_simultaneous_tasks(tmp_path, 32)


def test_processes_ask_and_tell_at_once_without_flock(tmp_path, disable_flock):
    check_simultaneous_tasks(tmp_path, 4)


def test_two_run_calls_share_budget_and_simulate_each_run_once(tmp_path):
    def simulate_in_lockstep(x):
        (tmp_path / f"started-{x.tolist()}").touch(exist_ok=False)
        barrier.wait(TIMEOUT_SECONDS)
        return simulate_fields(x)

    def run_campaign():
        assert len(open_campaign(tmp_path).run(simulate_in_lockstep, 8, progress=False).X) == 8

    barrier = FORK_CONTEXT.Barrier(2)
    with run_in_processes(run_campaign, run_campaign):
        pass
    assert len(list(tmp_path.glob("started-*"))) == 8


@pytest.mark.parametrize("has_flock", [True, False])
def test_run_leaves_runs_of_live_task_alone(has_flock, tmp_path, monkeypatch, request):
    if not has_flock:
        request.getfixturevalue("disable_flock")
        monkeypatch.setattr(directory_locks, "_LEASE_SECONDS", 2.0)

    def simulate_as_task():
        X = open_campaign(tmp_path).ask()
        barrier.wait(TIMEOUT_SECONDS)
        barrier.wait(TIMEOUT_SECONDS)
        open_campaign(tmp_path).tell(X, simulate_fields(X))

    barrier = FORK_CONTEXT.Barrier(2)
    with run_in_processes(simulate_as_task):
        barrier.wait(TIMEOUT_SECONDS)
        campaign = open_campaign(tmp_path).run(simulate_fields, 3, progress=False)
        assert campaign.pending_ids == [0]
        barrier.wait(TIMEOUT_SECONDS)
    assert len(campaign.X) == 3


def test_other_processes_ask_and_tell_during_run(tmp_path):
    def tell_first_and_ask():
        campaign = open_campaign(tmp_path)
        campaign.tell(X[1], simulate_fields(X[1]))
        campaign.ask()

    def simulate_beside_task(x):
        if simulate.call_count == 1:
            with run_in_processes(tell_first_and_ask):
                pass
        return simulate_fields(x)

    X = open_campaign(tmp_path).ask(2)
    simulate = Mock(side_effect=simulate_beside_task)
    campaign = open_campaign(tmp_path).run(simulate, 4, progress=False)
    assert simulate.call_count == 2
    assert campaign.pending_ids == [2]
    assert len(campaign.run(simulate, 4, progress=False).X) == 4


def test_tell_does_not_wait_for_selection_of_inputs(tmp_path):
    def tell_during_selection(model, round):
        with run_in_processes(lambda: open_campaign(tmp_path).tell(X[2], simulate_fields(X[2]))):
            return BOUNDS[:1]

    X = open_campaign(tmp_path).ask(3)
    goal = opuq.Maximize(opuq.Mean(), BOUNDS)
    campaign = opuq.Campaign(
        goal,
        model=lambda X, Y: None,
        acquisition=tell_during_selection,
        n_initial=2,
        directory=tmp_path,
    )
    campaign.tell(X[:2], simulate_fields(X[:2]))
    campaign.ask()
    assert torch.equal(campaign.X, X)


@pytest.mark.parametrize("stage", ["simulation", "write", "task"])
def test_leases_of_dead_process_on_other_host_expire(stage, tmp_path, monkeypatch, disable_flock):
    def die_on_first_host():
        monkeypatch.setattr("socket.gethostname", lambda: "node-1")
        campaign = open_campaign(tmp_path)
        X = campaign.ask()
        if stage == "simulation":
            campaign.run(kill_process, 1, progress=False)
        if stage == "write":
            monkeypatch.setattr(np, "savez", kill_process)
            campaign.tell(X, simulate_fields(X))
        kill_process()

    monkeypatch.setattr(directory_locks, "_LEASE_SECONDS", 0.3)
    run_until_killed(die_on_first_host)
    monkeypatch.setattr("socket.gethostname", lambda: "node-2")
    assert len(open_campaign(tmp_path).run(simulate_fields, 2, progress=False).X) == 2


@pytest.mark.parametrize("fatal_run_id", [0, 5])
def test_input_that_kills_process_fails_after_bounded_attempts(fatal_run_id, tmp_path):
    def simulate_or_die(x):
        return kill_process() if torch.equal(x, fatal_x) else simulate_fields(x)

    def run_campaign():
        return open_campaign(tmp_path).run(simulate_or_die, 10, progress=False)

    fatal_x = open_campaign(None).ask(10)[fatal_run_id]
    for _ in range(4):
        run_until_killed(run_campaign)
    with run_in_processes(run_campaign):
        pass
    campaign = open_campaign(tmp_path)
    (failure,) = campaign.failures
    assert torch.equal(failure.x, fatal_x)
    assert "process died during each of 4 attempts" in failure.reason
    assert len(campaign.X) == 9


@pytest.mark.parametrize(("finished_count", "budget"), [(0, 1), (8, 12)])
def test_kills_that_strike_every_input_cause_no_failure(finished_count, budget, tmp_path):
    if finished_count:
        open_campaign(tmp_path).run(simulate_fields, finished_count, progress=False)
    for _ in range(12):
        run_until_killed(partial(open_campaign(tmp_path).run, kill_process, budget, progress=False))
    assert len(open_campaign(tmp_path).run(simulate_fields, budget, progress=False).X) == budget
