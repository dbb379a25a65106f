import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import UpperConfidenceBound

import botorch_opuq as opuq

TIMES = np.linspace(0, 2, 21)
BOUNDS = np.array([[0.1, 2], [2, 6]])
SPACE = {"damping": opuq.Real(0.01, 10, log=True), "frequency": opuq.Real(2, 6)}


def simulate(x):
    return np.exp(-x[0] * TIMES) * np.cos(x[1] * TIMES)


def simulate_named(parameters):
    gain = {"steel": 1, "brass": 1.5}[parameters.get("alloy", "steel")]
    return gain * simulate([parameters["damping"], parameters["frequency"]])


MISFIT = opuq.Misfit(simulate([0.7, 4.2]))


def test_mixed_calibration_converges_within_the_constraint():
    arguments = []

    def simulate_and_record(parameters):
        arguments.append(parameters)
        return simulate_named(parameters)

    space = {**SPACE, "alloy": opuq.Categorical(["brass", "steel"])}
    goal = opuq.Minimize(MISFIT, space, [lambda p: p["damping"] * p["frequency"] - 4])
    best = opuq.Campaign(goal).run(simulate_and_record, 18, progress=False).best
    assert max(p["damping"] * p["frequency"] for p in arguments) <= 4
    assert best.parameters["alloy"] == "steel"
    assert best.x[:2].tolist() == pytest.approx([0.7, 4.2], rel=1e-4)


@pytest.mark.parametrize("build_goal", [lambda s: opuq.Minimize(MISFIT, s), opuq.Learn])
def test_finite_space_ends_when_exhausted(build_goal):
    space = {"damping": opuq.Categorical([0.1, 0.7]), "frequency": opuq.Integer(3, 5)}
    campaign = opuq.Campaign(build_goal(space), n_initial=4)
    campaign.run(simulate_named, 10, progress=False)
    assert len(campaign.X) == len(campaign.X.unique(dim=0)) == 6


def test_initial_design_repeats_no_told_or_failed_input():
    X = opuq.Campaign(opuq.Minimize(MISFIT, BOUNDS)).ask(4)
    campaign = opuq.Campaign(opuq.Minimize(MISFIT, BOUNDS))
    campaign.tell(X[0], simulate(X[0].numpy()))
    campaign.fail(X[1])
    assert torch.equal(campaign.ask(2), X[2:])


def test_best_and_recommendation_respect_the_current_space():
    campaign = opuq.Campaign(opuq.Minimize(MISFIT, BOUNDS, [lambda x: 1 - x[0]]), n_initial=7)
    campaign.tell([0.7, 4.2], simulate([0.7, 4.2]))
    with pytest.raises(RuntimeError, match=r"parameter_constraints\[0\] is 0.3"):
        _ = campaign.best
    campaign.run(simulate, 7, progress=False)
    assert campaign.best.x[0] >= 1
    assert campaign.history.best[-1] == campaign.best.value
    assert 1 <= campaign.recommend().x[0] < 1 + 1e-6


def test_infeasible_recommendation_raises():
    goal = opuq.Maximize(opuq.Mean(), BOUNDS)
    campaign = opuq.Campaign(goal, constraints=[opuq.Maximum() <= 0.5])
    with pytest.raises(RuntimeError, match=r"constraints\[0\] exceeds"):
        campaign.run(simulate, 6, progress=False).recommend()


def test_analytic_acquisition_gives_a_spread_batch_within_the_constraint():
    def build_acquisition(model, round):
        return UpperConfidenceBound(model.quantity(opuq.Mean()), beta=0.1)

    goal = opuq.Maximize(opuq.Mean(), BOUNDS, [lambda x: 4 - x.sum()])
    campaign = opuq.Campaign(goal, acquisition=build_acquisition).run(simulate, 6, progress=False)
    X = campaign.ask(3)
    assert (X.sum(1) >= 4).all()
    assert torch.pdist(goal.search_space.to_unit(X)).min() > 5e-3


def test_batch_of_a_rule_is_checked_against_the_space():
    batches = [[[2 + 1e-7, 3]], [[1, 5.5]]]
    goal = opuq.Maximize(opuq.Mean(), BOUNDS, [lambda x: x[1] - 5])
    campaign = opuq.Campaign(goal, acquisition=lambda model, round: batches.pop(0))
    campaign.run(simulate, 6, progress=False)
    assert campaign.ask().tolist() == [[2, 3]]
    with pytest.raises(ValueError, match=r"parameter_constraints\[0\] is 0.5"):
        campaign.ask()


def test_calibration_converges_after_transient_failures():
    campaign = opuq.Campaign(opuq.Minimize(MISFIT, BOUNDS)).run(simulate, 8, progress=False)
    campaign.fail(campaign.ask(4))
    assert campaign.run(simulate, 22, progress=False).best.value < 1e-12


def test_calibration_crosses_a_cluster_of_failures_from_an_outage():
    X = np.array([[1.2, 2.1], [1.9, 5.4], [0.3, 3], [0.5, 5.9], [1.7, 3.6], [1, 4.3], [0.95, 4.24]])
    campaign = opuq.Campaign(opuq.Minimize(opuq.Misfit(simulate([0.7, 4.2])), BOUNDS))
    campaign.tell(X, [simulate(x) for x in X])
    campaign.fail([[0.84, 4.21], [0.78, 4.21], [0.88, 4.18], [0.84, 4.11]])
    assert campaign.run(simulate, 22, progress=False).best.value < 1e-12


def test_best_is_a_complete_run_when_most_runs_are_partial():
    def simulate_with_early_end(x):
        return np.where((x[0] < 0.75) | (TIMES < 1.5), simulate(x), np.nan)

    campaign = opuq.Campaign(opuq.Minimize(MISFIT, BOUNDS))
    best = campaign.run(simulate_with_early_end, 20, progress=False).best
    assert best.value == pytest.approx(float(MISFIT.evaluate(simulate(best.x.numpy())[None])))
    assert best.value < 1e-6


def test_learn_explores_a_space_and_avoids_its_failing_region():
    def simulate_with_failing_region(parameters):
        if parameters["frequency"] > 5:
            raise FloatingPointError
        return simulate_named(parameters)

    goal = opuq.Learn(bounds=SPACE, parameter_constraints=[lambda p: p["damping"] - 3])
    campaign = opuq.Campaign(goal).run(simulate_with_failing_region, 16, progress=False)
    initial_failure_count = len(campaign.failures)
    campaign.run(simulate_with_failing_region, 36, q=5, progress=False)
    assert len(campaign.failures) - initial_failure_count < 0.15 * 20
    assert campaign.X[:, 0].max() <= 3
    parameters = {"damping": 0.3, "frequency": 3.3}
    prediction = campaign.model.predict(parameters).mean.numpy()
    assert np.abs(prediction - simulate_named(parameters)).max() < 0.02


def test_learn_refuses_two_rows_without_a_keyword():
    with pytest.raises(ValueError, match=r"Learn\(bounds=...\).*Learn\(pool=...\)"):
        opuq.Learn(BOUNDS)
    assert len(opuq.Campaign(opuq.Learn(pool=BOUNDS)).run(simulate, 5, progress=False).X) == 2


def test_dataframe_pool_is_aligned_by_name():
    rng = np.random.default_rng(0)
    pool = pd.DataFrame(rng.uniform(*BOUNDS, (40, 2)), columns=["damping", "frequency"])
    pool["alloy"] = rng.choice(["steel", "brass"], 40)
    campaign = opuq.Campaign(opuq.Learn(pool), n_initial=8)
    model = campaign.run(simulate_named, 10, q=2, progress=False).model
    expected = opuq.select_pool(model, pool, 3)
    assert torch.equal(opuq.select_pool(model, pool[pool.columns[::-1]], 3), expected)
