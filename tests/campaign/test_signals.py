"""SIGINT and SIGTERM during `Campaign.run`."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import psutil
import pytest

import botorch_opuq as opuq
from botorch_opuq.campaign.run_session import RunSession

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
SIGNALS = [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
create_process_pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("fork"))


@pytest.fixture(autouse=True)
def install_default_handlers():
    previous_handlers = {key: signal.signal(key, value) for key, value in DEFAULT_HANDLERS.items()}
    yield
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)


def open_campaign(directory=None):
    goal = opuq.Maximize(opuq.Mean(), np.array([[0.0, 2.0], [1.0, 3.0]]))
    return opuq.Campaign(goal, directory=directory)


def get_handlers():
    return {signal_number: signal.getsignal(signal_number) for signal_number in DEFAULT_HANDLERS}


@pytest.mark.parametrize(("signal_number", "error_type"), SIGNALS)
@pytest.mark.parametrize(
    "create_executor", [nullcontext, partial(ThreadPoolExecutor, 1), create_process_pool]
)
def test_signal_to_campaign_alone_ends_program(
    tmp_path, signal_number, error_type, create_executor
):
    script = f"sleep 600 & echo $$ $! > pids; kill -{int(signal_number)} {os.getpid()}; wait"
    simulate = opuq.ExternalSimulator(["sh", "-c", script], np.loadtxt)
    with create_executor() as executor:
        with pytest.raises(error_type):
            open_campaign(tmp_path).run(simulate, 2, executor=executor, progress=False)
        (pid_path,) = tmp_path.rglob("pids")
        assert [psutil.pid_exists(int(pid)) for pid in pid_path.read_text().split()] == [False] * 2
    assert get_handlers() == DEFAULT_HANDLERS
    assert open_campaign(tmp_path).failures == []
    assert len(open_campaign(tmp_path).pending) == 1


@pytest.mark.parametrize("late_value", [np.full(2, np.nan), None])
def test_failure_after_interrupt_leaves_run_pending(late_value):
    has_raised = threading.Event()

    def simulate(x):
        os.kill(os.getpid(), signal.SIGINT)
        has_raised.wait(60)
        return late_value

    campaign = open_campaign()
    with ThreadPoolExecutor(1) as executor:
        with pytest.raises(KeyboardInterrupt):
            campaign.run(simulate, 2, executor=executor, progress=False)
        has_raised.set()
    assert (len(campaign.pending), campaign.failures) == (1, [])


def test_user_handler_is_called_and_interrupted_run_is_repeated():
    signal_numbers = []
    signal.signal(signal.SIGTERM, lambda number, frame: signal_numbers.append(number))

    def simulate(x):
        if not signal_numbers:
            signal.raise_signal(signal.SIGTERM)
            raise RuntimeError("The solver was terminated.")
        return x

    assert len(open_campaign().run(simulate, 2, progress=False).X) == 2
    assert signal_numbers == [signal.SIGTERM]


def test_interrupt_that_simulator_swallows_still_stops_campaign():
    def simulate(x):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return np.full(2, np.nan)

    campaign = open_campaign()
    with pytest.raises(KeyboardInterrupt):
        campaign.run(simulate, 2, progress=False)
    assert (len(campaign.pending), campaign.failures) == (1, [])


def test_signal_is_deferred_until_result_is_stored(tmp_path, monkeypatch):
    record_result = RunSession.record_result

    def interrupt_and_record(*arguments):
        signal.raise_signal(signal.SIGINT)
        return record_result(*arguments)

    monkeypatch.setattr(RunSession, "record_result", interrupt_and_record)
    with pytest.raises(KeyboardInterrupt):
        open_campaign(tmp_path).run(lambda x: x, 2, progress=False)
    assert len(open_campaign(tmp_path).X) == 1


def compare_handlers(x):
    return np.full(2, float(get_handlers() == DEFAULT_HANDLERS))


def test_forked_workers_and_other_threads_keep_default_handlers():
    with create_process_pool() as executor:
        campaign = open_campaign().run(compare_handlers, 1, executor=executor, progress=False)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(campaign.run, compare_handlers, 2, progress=False).result()
    assert campaign.Y.tolist() == [[1.0, 1.0]] * 2
