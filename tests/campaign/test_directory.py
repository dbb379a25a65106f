"""Persistence of a campaign across crashes, full disks and changed settings."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from toy import BOUNDS, DOMAIN, SHORT_TRAINING, compute_forcing, sample_inputs, simulate_fields

import botorch_opuq as opuq

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def open_campaign(directory, **kwargs):
    return opuq.Campaign(opuq.Maximize(opuq.Mean(), BOUNDS), directory=directory, **kwargs)


def open_learning_campaign(directory):
    model = partial(opuq.NLLFNO, input_map=compute_forcing, training=SHORT_TRAINING)
    goal = opuq.Learn(sample_inputs(40))
    return opuq.Campaign(goal, model=model, n_initial=4, directory=directory)


@pytest.mark.parametrize("open_directory", [open_campaign, open_learning_campaign])
def test_resumed_campaign_selects_same_inputs(open_directory, tmp_path):
    call_count = 0

    def simulate_with_interrupts(x):
        nonlocal call_count
        call_count += 1
        if call_count % 3 == 0:
            raise KeyboardInterrupt
        return simulate_fields(x)

    while len(open_directory(tmp_path).X) < 10:
        try:
            open_directory(tmp_path).run(simulate_with_interrupts, 10, q=2, progress=False)
        except KeyboardInterrupt:
            assert len(open_directory(tmp_path).pending)
    expected_X = open_directory(None).run(simulate_fields, 10, q=2, progress=False).X
    assert torch.equal(open_directory(tmp_path).X, expected_X)


def test_ask_and_tell_work_across_campaign_objects(tmp_path):
    campaign = open_campaign(tmp_path)
    X = campaign.ask(3)
    open_campaign(tmp_path).tell(X[2], simulate_fields(X[2]))
    campaign.tell(X[0], simulate_fields(X[0]))
    assert torch.equal(open_campaign(tmp_path).X, X[[2, 0]])
    assert torch.equal(open_campaign(tmp_path).pending, X[1:2])
    with np.load(tmp_path / "runs" / "000002.npz") as arrays:
        assert arrays["version"] == 2
        assert np.array_equal(arrays["y"], simulate_fields(X[2]))


def test_run_files_encode_status_and_origin_as_documented(tmp_path):
    campaign = open_campaign(tmp_path, n_initial=2)
    X = campaign.ask(2)
    campaign.tell(X[1], simulate_fields(X[1]))
    campaign.fail(X[0], "timeout")
    external_X = sample_inputs(1, seed=1)
    campaign.tell(external_X, simulate_fields(external_X))
    campaign.ask()
    open_campaign(tmp_path, n_initial=2).ask()
    records = []
    for path in sorted((tmp_path / "runs").iterdir()):
        with np.load(path) as arrays:
            outcome_keys = set(arrays) - {"revision", "version", "round", "order", "state", "x"}
            records.append((int(arrays["round"]), int(arrays["order"]), outcome_keys))
    assert records == [
        (-1, 1, {"failure"}),
        (-1, 0, {"y"}),
        (-2, 2, {"y"}),
        (0, -1, set()),
        (1, -1, set()),
    ]
    assert [failure.reason for failure in open_campaign(tmp_path).failures] == ["timeout"]


def read_stored_results(directory):
    campaign = open_campaign(directory)
    return {tuple(x.tolist()): y.tolist() for x, y in zip(campaign.X, campaign.Y, strict=True)}


def run_until_killed(directory):
    def simulate_and_log(x):
        with (directory / "log").open("a") as log_file:
            log_file.write(json.dumps(x.tolist()) + "\n")
        generator = torch.Generator().manual_seed(os.getpid())
        return simulate_fields(x) + torch.rand(1, generator=generator)

    def select_batch(model, round):
        return sample_inputs(1, seed=round)

    campaign = open_campaign(directory, model=lambda X, Y: None, acquisition=select_batch)
    campaign.run(simulate_and_log, 10**6, progress=False)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_sigkill_never_loses_changes_or_repeats_results(tmp_path):
    log_path = tmp_path / "log"
    delay_generator = random.Random(0)
    previous_results = {}
    for kill_index in range(50):
        log_path.write_text("")
        process = multiprocessing.get_context("fork").Process(
            target=run_until_killed, args=[tmp_path]
        )
        process.start()
        # Every other process completes a run first, however slow the disk is.
        while process.is_alive() and log_path.read_text().count("\n") <= kill_index % 2:
            time.sleep(0.001)
        time.sleep(delay_generator.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        simulated_inputs = [tuple(json.loads(line)) for line in log_path.read_text().splitlines()]
        results = read_stored_results(tmp_path)
        assert not previous_results.keys() & simulated_inputs
        assert all(results[x] == y for x, y in previous_results.items())
        assert all(x in results for x in simulated_inputs[:-1])
        assert not open_campaign(tmp_path).failures
        previous_results = results
    assert len(previous_results) >= 25


def test_result_is_saved_after_full_disk_recovers(tmp_path, monkeypatch):
    def raise_no_space(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    simulated_inputs = []

    def simulate_and_fill_disk(x):
        simulated_inputs.append(x)
        if len(simulated_inputs) == 3:
            monkeypatch.setattr(np, "savez", raise_no_space)
        return simulate_fields(x)

    campaign = open_campaign(tmp_path)
    with pytest.raises(OSError, match="No space"):
        campaign.run(simulate_and_fill_disk, 5, progress=False)
    assert len(campaign.X) == 3
    assert len(open_campaign(tmp_path).X) == 2
    monkeypatch.undo()
    campaign.run(simulate_and_fill_disk, 5, progress=False)
    assert torch.equal(open_campaign(tmp_path).X, torch.stack(simulated_inputs))


@pytest.mark.parametrize("was_asked", [True, False])
def test_unsaved_result_survives_writes_of_other_campaign(was_asked, tmp_path, monkeypatch):
    campaign = open_campaign(tmp_path)
    x = campaign.ask()[0] if was_asked else sample_inputs(1)[0]
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        with pytest.raises(OSError, match="No space"):
            campaign.tell(x, torch.ones(3))
        with pytest.raises(OSError, match="No space"):
            campaign.ask()
        assert not campaign.pending_ids
    open_campaign(tmp_path).tell(x, torch.zeros(3))
    campaign.ask()
    assert open_campaign(tmp_path).Y.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert len(open_campaign(tmp_path).pending) == 1


def test_mismatched_bounds_and_domain_are_rejected(tmp_path):
    open_campaign(tmp_path).run(simulate_fields, 2, progress=False)
    with pytest.raises(ValueError, match="Expected the search space"):
        opuq.Campaign(opuq.Maximize(opuq.Mean(), 2 * BOUNDS), directory=tmp_path)
    with pytest.raises(ValueError, match="domain's shape"):
        open_campaign(tmp_path, domain=opuq.Domain.grid(range(5)))


def test_mismatched_simulator_shape_stops_before_budget_is_spent(tmp_path):
    open_campaign(tmp_path, n_initial=100).run(simulate_fields, 5, progress=False)
    with pytest.raises(ValueError, match=r"shape \(5,\)"):
        open_campaign(tmp_path, n_initial=100).run(lambda x: torch.ones(5), 100, progress=False)
    assert len(open_campaign(tmp_path).failures) == 4


def test_directory_remembers_domain(tmp_path):
    def open_with_domain(*ends):
        domain = opuq.Domain.grid(np.linspace(*ends, 12)) if ends else None
        goal = opuq.Maximize(opuq.Integral(), BOUNDS)
        return opuq.Campaign(goal, domain=domain, directory=tmp_path)

    open_with_domain(0, 4).tell(sample_inputs(2), torch.ones(2, 12))
    assert open_with_domain().best.value == pytest.approx(4)
    assert open_with_domain(0, 4).best.value == pytest.approx(4)
    with pytest.raises(ValueError, match="Omit `domain`"):
        open_with_domain(0, 2)


def test_wrong_domain_stops_after_one_run_and_can_be_corrected(tmp_path):
    with pytest.raises(ValueError, match=r"No result fits the domain.*shape \(12,\)"):
        open_campaign(tmp_path, domain=opuq.Domain.grid(range(5))).run(simulate_fields, 9)
    assert open_campaign(tmp_path).to_dataframe()["status"].tolist() == ["set_aside"]
    simulate = Mock(side_effect=simulate_fields)
    open_campaign(tmp_path, domain=DOMAIN).run(simulate, 3, progress=False)
    assert simulate.call_count == 2
    assert open_campaign(tmp_path).to_dataframe()["status"].tolist() == ["complete"] * 3


def test_directory_remembers_shape_of_target(tmp_path):
    X = sample_inputs(3)
    Y = simulate_fields(X)
    campaign = opuq.Campaign(opuq.Minimize(opuq.Misfit(Y[0]), BOUNDS), directory=tmp_path)
    campaign.tell(X, [Y[0, :7], Y[1, :7], Y[2]])
    assert torch.equal(open_campaign(tmp_path).Y, Y[2:])


def test_reading_changes_no_file(tmp_path):
    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}

    directory = shutil.copytree(FIXTURES_DIRECTORY / "campaign-1", tmp_path / "copy")
    files = read_files()
    assert len(open_campaign(directory, domain=DOMAIN).to_dataframe()) == 4
    assert read_files() == files


@pytest.mark.parametrize("file_name", ["campaign.json", "runs/000001.npz"])
@pytest.mark.parametrize(
    "corrupt_data",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"[1]"],
    ids=["truncated", "empty", "foreign"],
)
def test_error_names_damaged_file(file_name, corrupt_data, tmp_path):
    open_campaign(tmp_path).run(simulate_fields, 2, progress=False)
    path = tmp_path / file_name
    path.write_bytes(corrupt_data(path.read_bytes()))
    with pytest.raises(ValueError, match=path.name):
        open_campaign(tmp_path)


def test_version_1_directory_resumes(tmp_path):
    campaign = open_campaign(shutil.copytree(FIXTURES_DIRECTORY / "campaign-1", tmp_path / "copy"))
    assert (len(campaign.X), len(campaign.failures), len(campaign.pending)) == (2, 1, 1)
    campaign.run(simulate_fields, 7, progress=False)
    assert torch.allclose(campaign.Y, simulate_fields(campaign.X))
    assert json.loads((tmp_path / "copy" / "campaign.json").read_text())["version"] == 2
    assert open_campaign(tmp_path / "copy").to_dataframe().equals(campaign.to_dataframe())


def run_and_leave_orphan(directory):
    def fork_and_kill_parent(x):
        if (child_pid := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        (directory / "orphan_pid").write_text(str(child_pid))
        os.kill(os.getpid(), signal.SIGKILL)

    open_campaign(directory).run(fork_and_kill_parent, 1, progress=False)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_orphaned_worker_does_not_hold_write_lock(tmp_path):
    process = multiprocessing.get_context("fork").Process(
        target=run_and_leave_orphan, args=[tmp_path]
    )
    process.start()
    while process.exitcode is None:
        time.sleep(0.05)
    time.sleep(0.2)
    try:
        assert len(open_campaign(tmp_path).run(simulate_fields, 2, progress=False).X) == 2
    finally:
        os.kill(int((tmp_path / "orphan_pid").read_text()), signal.SIGKILL)
