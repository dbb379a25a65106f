"""The run loop on thread pools, process pools and Dask."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import dask
import pytest
import torch
from distributed import Client, Event, LocalCluster, get_worker
from toy import BOUNDS, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.campaign.executors import adapt_executor

TIMEOUT_SECONDS = 60


def open_campaign(directory=None):
    return opuq.Campaign(opuq.Maximize(opuq.Mean(), BOUNDS), directory=directory)


def test_slow_run_does_not_block_other_workers():
    last_run_started = threading.Event()
    mutex = threading.Lock()
    started_inputs = []

    def simulate_with_slow_first_run(x):
        with mutex:
            started_inputs.append(x)
            started_count = len(started_inputs)
        if started_count == 10:
            last_run_started.set()
        assert started_count > 1 or last_run_started.wait(TIMEOUT_SECONDS)
        return simulate_fields(x)

    campaign = open_campaign()
    with ThreadPoolExecutor(3) as executor:
        campaign.run(simulate_with_slow_first_run, 10, executor=executor, progress=False)
    assert len(campaign.X.unique(dim=0)) == len(started_inputs) == 10
    assert torch.equal(campaign.Y, simulate_fields(campaign.X))


def test_results_that_complete_after_interrupt_are_saved(tmp_path):
    interrupt_handled = threading.Event()
    started_runs = threading.Semaphore(0)

    def simulate_after_interrupt(x):
        started_runs.release()
        interrupt_handled.wait(TIMEOUT_SECONDS)
        return simulate_fields(x)

    def send_interrupt():
        for _ in range(2):
            started_runs.acquire()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    campaign = open_campaign(tmp_path)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(2) as executor:
        threading.Thread(target=send_interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            campaign.run(simulate_after_interrupt, 6, executor=executor, progress=False)
        interrupt_handled.set()
    signal.signal(signal.SIGINT, previous_handler)
    assert len(open_campaign(tmp_path).X) == 2


def exit_process(x):
    os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_broken_executor_leaves_runs_pending(tmp_path):
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with executor, pytest.raises(BrokenExecutor):
        open_campaign(tmp_path).run(exit_process, 4, executor=executor, progress=False)
    campaign = open_campaign(tmp_path)
    assert len(campaign.pending) == 1
    assert len(campaign.run(simulate_fields, 4, progress=False).X) == 4


@contextmanager
def start_dask_client(*, processes=False, **options):
    with (
        LocalCluster(
            host="127.0.0.1",
            protocol="tcp://",
            processes=processes,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_killed_dask_worker_loses_no_result(tmp_path):
    log_path = tmp_path / "log"
    kill_marker = tmp_path / "killed"

    def simulate_and_kill_one_worker(x):
        with log_path.open("a") as log_file:
            log_file.write(f"{x.tolist()}\n")
        if len(log_path.read_text().splitlines()) >= 4:
            try:
                kill_marker.mkdir()
                deadline = time.monotonic() + TIMEOUT_SECONDS
                while len(get_worker().data) and time.monotonic() < deadline:
                    time.sleep(0.05)  # The client has yet to fetch and release these results.
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return x[0] * x[1] * x.new_ones(3)

    goal = opuq.Maximize(opuq.Mean(), BOUNDS)
    campaign = opuq.Campaign(goal, n_initial=9, directory=tmp_path / "run")
    with start_dask_client(n_workers=2, threads_per_worker=1, processes=True) as client:
        executor = client.get_executor()
        campaign.run(simulate_and_kill_one_worker, 9, executor=executor, progress=False)
    assert kill_marker.exists()
    assert len(campaign.X) == 9
    assert campaign.failures == []
    assert len(log_path.read_text().splitlines()) == 10


def test_q_caps_runs_in_flight():
    campaign = open_campaign()
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    pending_counts = []

    def simulate_in_pairs(x):
        barrier.wait()
        pending_counts.append(len(campaign.pending))
        return simulate_fields(x)

    with ThreadPoolExecutor(6) as executor:
        campaign.run(simulate_in_pairs, 6, q=2, executor=executor, progress=False)
    assert max(pending_counts) == 2


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_dask_worker_count_and_replicates():
    with start_dask_client(n_workers=6, threads_per_worker=3, resources={"GPU": 2}) as client:
        for options, expected_count in [
            ({}, 18),
            ({"resources": {"GPU": 1}}, 12),
            ({"resources": {"GPU": 0.5}}, 18),
            ({"resources": {"licence": 1}}, 0),
            ({"workers": [0, 1]}, 6),
        ]:
            adapter = adapt_executor(client.get_executor(**options))
            assert adapter.get_worker_count() == expected_count
        futures = [adapt_executor(client).submit_task(os.urandom, 16) for _ in range(3)]
        assert len({future.result() for future in futures}) == 3


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_error_on_dask_keeps_running_simulations(tmp_path):
    def simulate_until_error(x):
        if x[0] < BOUNDS[:, 0].mean():
            assert Event("error").wait(TIMEOUT_SECONDS)
        return simulate_fields(x)

    def raise_error(model, round):
        Event("error").set()
        raise ZeroDivisionError

    goal = opuq.Maximize(opuq.Mean(), BOUNDS)
    campaign = opuq.Campaign(goal, acquisition=raise_error, n_initial=4, directory=tmp_path)
    with (
        start_dask_client(n_workers=1, threads_per_worker=6) as client,
        pytest.raises(ZeroDivisionError),
    ):
        campaign.run(simulate_until_error, 10, q=4, executor=client, progress=False)
    assert len(open_campaign(tmp_path).X) >= 4
    assert len(open_campaign(tmp_path).pending) == 0


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_dask_killed_worker_error_repeats_run():
    def simulate_after_worker_loss(x):
        if not Event("lost").is_set():
            Event("lost").set()
            worker = get_worker()
            worker.loop.add_callback(worker.batched_stream.abort)
            assert Event("rerun").wait(TIMEOUT_SECONDS)
        else:
            Event("rerun").set()
        return simulate_fields(x)

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        start_dask_client(n_workers=2, threads_per_worker=1) as client,
    ):
        campaign = open_campaign()
        campaign.run(simulate_after_worker_loss, 1, executor=client, progress=False)
    (run,) = campaign._run_log.take_snapshot().successful_runs
    assert run.worker_loss_count == 1


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_recorded_results_are_released_so_that_dask_cannot_recompute_them():
    gc.disable()
    try:
        with start_dask_client(n_workers=1, threads_per_worker=1) as client:
            open_campaign().run(simulate_fields, 3, executor=client, progress=False)
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while client.who_has() and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not client.who_has()
    finally:
        gc.enable()
