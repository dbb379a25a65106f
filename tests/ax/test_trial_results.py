"""Fields of every kind, partial and ill-fitting ones among them, through Ax's client."""

import numpy as np
import pandas as pd
import pytest
from ax.api.protocols.metric import IMetric
from ax.api.protocols.runner import TrialStatus
from numpy.testing import assert_allclose, assert_array_equal

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient, FieldRunner

pytestmark = pytest.mark.filterwarnings(
    "ignore::Warning:(ax|pandas|sqlalchemy|plotly|botorch\\.).*"
)

TIMES = np.linspace(0, 1, 21)
SPACE = {"a": opuq.Real(0.5, 2), "b": opuq.Real(0, 3)}
POINTS = [{"a": a, "b": b} for a, b in np.random.default_rng(0).uniform([0.5, 0], [2, 3], (9, 2))]


def simulate(point, times=TIMES):
    return point["a"] * np.sin(3 * times + point["b"])


def build_client(quantities=None, objective="mean", **options):
    client = FieldClient(quantities or {"mean": opuq.Mean()}, random_seed=0, **options)
    client.configure_experiment(SPACE, name="toy")
    client.configure_optimization(objective)
    return client


def attach_run(client, point, field):
    return client.complete_trial(client.attach_trial(point), field=field)


def get_reported_indices(client, metric_name):
    return sorted(
        client.experiment.lookup_data().df.query("metric_name == @metric_name").trial_index
    )


class FunctionRunner(FieldRunner):
    def __init__(self, simulate_trial):
        super().__init__()
        self.simulate_trial = simulate_trial

    def run_trial(self, trial_index, parameterization):
        return dict(parameterization)

    def poll_trial(self, trial_index, trial_metadata):
        return TrialStatus.COMPLETED

    def fetch_field(self, trial_index, trial_metadata):
        return self.simulate_trial(trial_index, trial_metadata)


def test_named_outputs_on_own_grids_are_stored_and_predicted(storage_config, tmp_path):
    def simulate_outputs(point):
        steps = np.linspace(0, 1, int(20 * point["a"]) + 10) ** 1.5
        spectrum = point["a"] * np.exp(1j * point["b"] * TIMES[:5])
        curve = opuq.Field(simulate(point, steps), steps)
        return {"curve": curve, "spectrum": spectrum, "mass": 1e3 * point["a"]}

    user_code = {"quantities": {"cost": lambda outputs, p: outputs["mass"] * p["b"]}}
    quantities = {"start": opuq.PointValue(0.0, channel="curve"), **user_code["quantities"]}
    client = build_client(quantities, "start", storage_config=storage_config)
    for point in POINTS:
        attach_run(client, point, simulate_outputs(point))
    table = client.summarize()
    assert_allclose(table["start"], table["a"] * np.sin(table["b"]))
    assert_allclose(table["cost"], 1e3 * table["a"] * table["b"])
    path = str(tmp_path / "ax.json")
    client.save_to_json_file(path)
    expected = simulate_outputs(POINTS[2])
    for loaded in (
        FieldClient.load_from_json_file(path, **user_code),
        FieldClient.load_from_database("toy", storage_config, **user_code),
    ):
        field = loaded.get_field(2)
        assert_array_equal(field["curve"].coordinates, expected["curve"].coordinates)
        assert_array_equal(field["spectrum"], expected["spectrum"])
        mean, _ = loaded.predict_field(POINTS[2], at={"curve": TIMES})
        assert_allclose(mean["curve"], simulate(POINTS[2]), atol=1e-2)
    mean, _ = client.predict_field(pd.DataFrame(POINTS)[["b", "a"]])
    assert_allclose(mean["mass"], 1e3 * table["a"], rtol=1e-3)
    assert len(client.get_next_trials(1)) == 1


@pytest.mark.parametrize("objective", ["mean", "mean, start"])
def test_partial_trial_trains_the_model_and_is_never_best(objective):
    client = build_client({"mean": opuq.Mean(), "start": opuq.PointValue(0.0)}, objective)
    for point in POINTS:
        attach_run(client, point, point["a"] + simulate(point) / 10)
    client.predict_field(POINTS[0])
    point = {"a": 2.0, "b": 0.5}
    field = np.where(TIMES < 0.5, 2.5 + simulate(point) / 10, np.nan)
    assert attach_run(client, point, field) == TrialStatus.COMPLETED
    assert get_reported_indices(client, "mean") == list(range(9))
    assert get_reported_indices(client, "start") == list(range(10))
    assert_allclose(client.predict_field(point).mean[:10], field[:10], atol=0.1)
    for use_model_predictions in (True, False):
        if objective == "mean":
            best_trials = [client.get_best_parameterization(use_model_predictions)]
        else:
            best_trials = client.get_pareto_frontier(use_model_predictions)
        assert best_trials
        assert 9 not in [index for _, _, index, _ in best_trials]


def test_initial_design_continues_while_trials_lack_the_objective():
    client = build_client()
    for trial_count in range(9):
        ((index, point),) = client.get_next_trials(1).items()
        end = 0.5 if trial_count < 6 else 2
        client.complete_trial(index, field=np.where(end > TIMES, simulate(point), np.nan))
    assert list(client.summarize()["generation_node"])[-2:] == ["Sobol", "MBM"]


def test_short_first_field_is_outvoted_and_returns_with_the_majority(storage_config):
    client = build_client(storage_config=storage_config)
    lengths = [5, 21, 21, 5, 5]
    expected_indices = [[0], [1], [1, 2], [1, 2], [0, 3, 4]]
    for point, length, expected in zip(POINTS, lengths, expected_indices, strict=False):
        assert attach_run(client, point, simulate(point)[:length]) == TrialStatus.COMPLETED
        assert get_reported_indices(client, "mean") == expected
    loaded = FieldClient.load_from_database("toy", storage_config)
    assert get_reported_indices(loaded, "mean") == [0, 3, 4]
    assert [len(loaded.get_field(index)) for index in range(5)] == lengths


def test_mistake_in_the_setup_raises_with_the_field_stored(storage_config):
    client = build_client(domain=opuq.Domain.grid(TIMES[:7]), storage_config=storage_config)
    with pytest.raises(ValueError, match=r"trial 0 is stored.*\(7,\).*\(21,\)"):
        attach_run(client, POINTS[0], simulate(POINTS[0]))
    loaded = FieldClient.load_from_database("toy", storage_config)
    assert_array_equal(loaded.get_field(0), simulate(POINTS[0]))
    assert loaded.complete_trial(0, field=np.full(7, np.nan)) == TrialStatus.FAILED


def test_runner_stops_after_one_run_with_a_mistake_in_the_setup():
    client = build_client({"mean": opuq.Misfit(np.ones(7))})
    client.configure_runner(FunctionRunner(lambda _, point: simulate(point)))
    with pytest.raises(ValueError, match="trial 0 is stored"):
        client.run_trials(5, initial_seconds_between_polls=0)
    assert len(client.experiment.trials) == 1
    assert len(client.get_field(0)) == 21


@pytest.mark.parametrize("domain", [None, opuq.Domain.grid(TIMES)])
def test_runner_keeps_every_field_after_a_short_first_one(domain):
    def simulate_trial(index, point):
        return {0: simulate(point)[:5], 3: None}.get(index, simulate(point))

    client = build_client(domain=domain)
    client.configure_runner(FunctionRunner(simulate_trial))
    client.run_trials(7, parallelism=1 if domain else 2, initial_seconds_between_polls=0)
    assert get_reported_indices(client, "mean") == [1, 2, 4, 5, 6]
    assert client.experiment.trials[3].status == TrialStatus.FAILED
    assert len(client.get_field(0)) == 5


def test_runner_fetches_scalar_metrics_of_partial_trials_too():
    class CostMetric(IMetric):
        def fetch(self, trial_index, trial_metadata):
            return 0, 10 * trial_metadata["a"]

    client = build_client()
    client.configure_metrics([CostMetric("cost")])
    client.configure_runner(FunctionRunner(lambda index, _: np.where(index > TIMES, 1.0, np.nan)))
    client.run_trials(3, initial_seconds_between_polls=0)
    assert get_reported_indices(client, "mean") == [2]
    assert get_reported_indices(client, "cost") == [1, 2]


def test_early_stopped_trials_are_not_proposed_again():
    client = build_client()
    for point in POINTS:
        attach_run(client, point, simulate(point) * (1 - (point["a"] - 1.2) ** 2))
    points = []
    for _ in range(4):
        ((index, point),) = client.get_next_trials(1).items()
        client.attach_data(index, {"residual": 9.0}, progression=1)
        client.mark_trial_early_stopped(index)
        points.append([point["a"], point["b"]])
    assert len(np.unique(points, axis=0)) == 4
    assert np.ptp(points, axis=0).max() > 0.1


def test_loader_corrects_quantity_unless_metrics_would_change(tmp_path):
    path = str(tmp_path / "experiment.json")
    client = build_client({"mean": opuq.Mean(channel="typo")})
    with pytest.raises(ValueError, match="'typo'"):
        attach_run(client, POINTS[0], {"curve": np.full(5, 3.0)})
    client.save_to_json_file(path)
    client = FieldClient.load_from_json_file(path, quantities={"mean": opuq.Mean(channel="curve")})
    client.complete_trial(0, field=client.get_field(0))
    assert_allclose(client.summarize()["mean"], [3])
    client.save_to_json_file(path)
    with pytest.raises(ValueError, match="reproduce the metrics"):
        FieldClient.load_from_json_file(path, quantities={"mean": 2 * opuq.Mean()})
