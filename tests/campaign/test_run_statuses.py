"""Results are stored first, and their statuses derived from all runs."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from toy import BOUNDS, DOMAIN, sample_inputs, simulate_fields

import botorch_opuq as opuq

GOAL = opuq.Maximize(opuq.PointValue(0.0), BOUNDS)
MISFIT_GOAL = opuq.Minimize(opuq.Misfit(np.zeros(12)), BOUNDS)


def get_statuses(campaign):
    return campaign.to_dataframe()["status"].tolist()


@pytest.mark.parametrize(("goal", "domain"), [(GOAL, None), (GOAL, DOMAIN), (MISFIT_GOAL, None)])
def test_truncated_first_result_is_stored_and_set_aside(goal, domain, tmp_path):
    lengths = iter([5])
    campaign = opuq.Campaign(goal, domain=domain, directory=tmp_path)
    campaign.run(lambda x: simulate_fields(x)[: next(lengths, 12)], 7)
    assert get_statuses(campaign) == ["set_aside"] + ["complete"] * 6
    (failure,) = campaign.failures
    assert "Field(values, coordinates)" in failure.reason
    with np.load(tmp_path / "runs" / "000000.npz") as arrays:
        assert np.array_equal(arrays["y"], simulate_fields(failure.x)[:5])
    assert torch.equal(campaign.Y, simulate_fields(campaign.X))


def test_set_aside_run_returns_once_it_fits(caplog):
    campaign = opuq.Campaign(GOAL)
    X = sample_inputs(5)
    Y = simulate_fields(X)
    campaign.tell(X[:2], Y[:2, :5])
    assert campaign.model.predict(X).mean.shape == (5, 5)
    campaign.tell(X[2], Y[2])
    assert "run 2 is stored but unused" in caplog.text
    assert get_statuses(campaign) == ["complete", "complete", "set_aside"]
    campaign.tell(X[3], Y[3])
    assert get_statuses(campaign) == ["set_aside", "set_aside", "complete", "complete"]
    assert campaign.model.predict(X).mean.shape == (5, 12)
    assert campaign.best.value == pytest.approx(float(Y[2:4, 0].max()))
    assert campaign.retry_failed() == []


def test_domain_that_is_too_long_stops_when_second_result_agrees():
    campaign = opuq.Campaign(GOAL, domain=opuq.Domain.grid(range(13)))
    with pytest.raises(ValueError, match="No result fits the domain"):
        campaign.run(simulate_fields, 9, progress=False)
    assert get_statuses(campaign) == ["set_aside"] * 2
    with pytest.raises(RuntimeError, match=r"set aside.*shape \(13,\)"):
        _ = campaign.best


def test_arrays_of_varying_length_stop_with_all_results_stored(tmp_path):
    simulate = Mock(side_effect=lambda x: np.ones(100 + int(20 * x[0])))
    campaign = opuq.Campaign(GOAL, n_initial=40, directory=tmp_path)
    with pytest.raises(ValueError, match=r"do not agree.*Field\(values, coordinates\)"):
        campaign.run(simulate, 40, progress=False)
    assert simulate.call_count <= 8
    paths = list(tmp_path.glob("runs/*.npz"))
    assert len(paths) == simulate.call_count
    for path in paths:
        with np.load(path) as arrays:
            assert len(arrays["y"]) == 100 + int(20 * arrays["x"][0])


def test_result_without_finite_value_is_stored_as_failure(tmp_path):
    campaign = opuq.Campaign(GOAL, directory=tmp_path)
    campaign.tell(campaign.ask(), torch.full((1, 12), torch.nan))
    assert get_statuses(opuq.Campaign(GOAL, directory=tmp_path)) == ["failed"]
    with np.load(tmp_path / "runs" / "000000.npz") as arrays:
        assert np.isnan(arrays["y"]).sum() == 12


def test_retry_failed_repeats_only_failed_runs_within_budget():
    campaign = opuq.Campaign(GOAL)
    X = campaign.ask(4)
    campaign.tell(X[:2], simulate_fields(X[:2]))
    campaign.fail(X[2:], "licence server unavailable")
    assert campaign.retry_failed([0, 3]) == [3]
    assert campaign.retry_failed() == [2]
    simulate = Mock(side_effect=simulate_fields)
    campaign.run(simulate, 4, progress=False)
    assert simulate.call_count == 2
    assert torch.equal(campaign.X, X)
    assert not campaign.failures


def test_cancelled_run_frees_budget_and_keeps_late_result():
    campaign = opuq.Campaign(GOAL)
    X = campaign.ask(2)
    assert campaign.cancel(campaign.pending_ids) == [0, 1]
    assert campaign.cancel(0) == []
    campaign.run(simulate_fields, 2, progress=False)
    assert len(torch.cat([X, campaign.X]).unique(dim=0)) == 4
    campaign.tell(X[0], simulate_fields(X[0]))
    campaign.fail(X[1], "killed by scancel")
    assert get_statuses(campaign) == ["complete", "cancelled", "complete", "complete"]


def test_observed_values_are_computed_once_per_run():
    objective = Mock(side_effect=lambda u: u.mean())
    campaign = opuq.Campaign(opuq.Maximize(lambda u: objective(u), BOUNDS))
    X = sample_inputs(6)
    campaign.tell(X[:5], simulate_fields(X[:5]))
    assert len(campaign.history.values) == 5
    calls_per_run = objective.call_count / 5
    campaign.tell(X[5], simulate_fields(X[5]))
    assert campaign.best.value == campaign.to_dataframe()["objective"].max()
    assert objective.call_count == 6 * calls_per_run


def test_dataframe_has_one_row_per_run():
    campaign = opuq.Campaign(GOAL, constraints=[opuq.Maximum() <= 1])
    assert campaign.to_dataframe().empty
    campaign.run(simulate_fields, 1, progress=False)
    X = torch.cat([campaign.X, campaign.ask(3)])
    campaign.tell(X[3], simulate_fields(X[3]))
    campaign.fail(X[1], "timeout")
    table = campaign.to_dataframe()
    assert list(table) == [
        *("run_id", "status", "x0", "x1"),
        *("objective", "constraint_0", "seconds", "reason"),
    ]
    assert table["run_id"].tolist() == [0, 1, 2, 3]
    assert table["status"].tolist() == ["complete", "failed", "pending", "complete"]
    assert np.array_equal(table[["x0", "x1"]], X)
    Y = simulate_fields(X) * torch.tensor([[1], [torch.nan], [torch.nan], [1]])
    np.testing.assert_allclose(table["objective"], Y[:, 0])
    np.testing.assert_allclose(table["constraint_0"], Y.amax(1))
    assert table["seconds"].notna().tolist() == [True, False, False, False]
    assert table["reason"].tolist() == [None, "timeout", None, None]


def test_resume_respects_current_constraints(tmp_path):
    X = opuq.Campaign(GOAL, directory=tmp_path).ask(6)
    opuq.Campaign(GOAL, directory=tmp_path).tell([2.0, 1.57], simulate_fields(X[0]) + 100)
    goal = opuq.Maximize(opuq.PointValue(0.0), BOUNDS, parameter_constraints=[lambda x: x[0] - 1.3])
    campaign = opuq.Campaign(goal, directory=tmp_path).run(simulate_fields, 7, progress=False)
    assert get_statuses(campaign)[:6] == ["cancelled" if x[0] > 1.3 else "complete" for x in X]
    assert len(campaign.X) == 7
    assert campaign.X[1:, 0].max() <= 1.3
    assert campaign.best.value == campaign.history.best[-1] == campaign.Y[1:, 0].max()


def test_misspelled_output_stops_after_one_run_and_leaves_table_readable(caplog):
    campaign = opuq.Campaign(opuq.Minimize(opuq.Output("mas"), BOUNDS))
    with pytest.raises(ValueError, match="'mas'"):
        campaign.run(lambda x: {"mass": 2.0}, 5, progress=False)
    assert campaign.Y["mass"].tolist() == [2]
    assert campaign.to_dataframe()["objective"].isna().tolist() == [True]
    assert "'objective' is empty" in caplog.text


def test_domain_of_wrong_type_is_rejected_before_any_run():
    with pytest.raises(TypeError, match=r"Domain\.grid"):
        opuq.Campaign(GOAL, domain=np.arange(12.0))
