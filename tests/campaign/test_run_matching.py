"""Told outcomes close the right run, by run id or by input."""

import numpy as np
import pytest
import torch
from toy import BOUNDS, sample_inputs, simulate_fields

import botorch_opuq as opuq

TEXT_FORMATS = ["{:.3g}", "{:.4g}", "{:.2f}", "{:g}", "{:.8e}", "{:.12f}"]


def create_campaign(**kwargs):
    return opuq.Campaign(opuq.Maximize(opuq.Mean(), BOUNDS), **kwargs)


def create_campaign_with_pending_inputs(X):
    X = torch.tensor(X, dtype=torch.float64)
    campaign = create_campaign(model=lambda X, Y: None, acquisition=lambda model, round: X)
    campaign.tell(sample_inputs(2), simulate_fields(sample_inputs(2)))
    campaign.ask()
    return campaign


def round_through_text(X, text_format):
    return X.clone().apply_(lambda value: float(text_format.format(value)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("text_format", TEXT_FORMATS)
def test_rounded_inputs_close_their_runs_and_are_stored(text_format, dtype):
    campaign = create_campaign()
    X = round_through_text(campaign.ask(32), text_format).to(dtype)
    for _ in range(2):
        campaign.tell(X[1:].flip(0), simulate_fields(X[1:].flip(0)))
        campaign.fail(X[0])
    table = campaign.to_dataframe()
    assert table["status"].tolist() == ["failed"] + ["complete"] * 31
    assert np.array_equal(table[["x0", "x1"]], X)


def test_input_that_was_rounded_in_other_units_closes_its_run():
    campaign = create_campaign()
    X = round_through_text(campaign.ask(4).rad2deg(), "{:.4f}").deg2rad()
    campaign.tell(X, simulate_fields(X))
    assert not campaign.pending_ids


@pytest.mark.parametrize("x", [[1.0, 2.0], [1.0312, 2.0411], [1.031, 2.04], [1.0313456, 2.0412345]])
def test_input_that_is_no_rounding_of_pending_input_is_new_run(x):
    campaign = create_campaign_with_pending_inputs([[1.0322222, 2.0412345]])
    campaign.tell(x, torch.ones(12))
    assert campaign.pending_ids == [2]
    assert len(campaign.X) == 3


def test_repeated_tell_does_not_close_neighbouring_run():
    campaign = create_campaign_with_pending_inputs([[1.23456789, 2.0], [1.23456799, 2.0]])
    x = campaign.pending[1]
    campaign.tell(x, torch.ones(12))
    campaign.tell(x, torch.ones(12))
    campaign.fail(x)
    assert campaign.pending_ids == [2]
    assert len(campaign.to_dataframe()) == 4


def test_inputs_that_round_to_same_text_close_one_run_each():
    campaign = create_campaign_with_pending_inputs([[1.23451, 2.0], [1.23452, 2.0]])
    campaign.tell([[1.235, 2.0]] * 2, torch.ones(2, 12))
    assert not campaign.pending_ids
    assert len(campaign.X) == 4


def test_rounded_pool_inputs_are_not_proposed_again():
    campaign = opuq.Campaign(opuq.Learn(sample_inputs(8)), n_initial=4)
    asked_X = campaign.ask(4)
    X = round_through_text(asked_X, "{:.4g}")
    campaign.tell(X, simulate_fields(X))
    assert not campaign.pending_ids
    assert len(torch.cat([asked_X, campaign.ask(8)])) == 8


def test_run_ids_close_runs_whose_inputs_were_adjusted():
    campaign = create_campaign()
    X = campaign.ask(3) + 0.1
    run_ids = np.array(campaign.pending_ids)
    for _ in range(2):
        campaign.tell(X[:2], simulate_fields(X[:2]), run_ids=run_ids[:2])
        campaign.fail(X[2], run_ids=run_ids[2])
    assert campaign.to_dataframe()["status"].tolist() == ["complete", "complete", "failed"]
    assert torch.equal(campaign.X, X[:2])


def test_result_supersedes_failure_and_second_result_is_replicate():
    campaign = create_campaign()
    x = campaign.ask()[0]
    campaign.fail(x, "timeout")
    for value in [1.0, 2.0, 1.0, 2.0]:
        campaign.tell(x, [value] * 3, run_ids=0)
    campaign.fail(x, run_ids=0)
    assert campaign.Y[:, 0].tolist() == [1, 2]
    assert not campaign.failures


@pytest.mark.parametrize(
    ("run_ids", "message"),
    [
        ([1, 0], "input of run 1, got the input of run 0"),
        ([0], "each of the 2 inputs"),
        ([0, 0], "distinct"),
        ([0, 7], "2 runs, got 7"),
        ([0.0, 1.0], "integers"),
    ],
)
def test_invalid_run_ids_record_nothing(run_ids, message):
    campaign = create_campaign()
    X = campaign.ask(2)
    with pytest.raises((ValueError, TypeError), match=message):
        campaign.tell(X, simulate_fields(X), run_ids=run_ids)
    assert campaign.pending_ids == [0, 1]
