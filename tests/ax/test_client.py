"""End-to-end tests through Ax's client."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ax.adapter.cross_validation import cross_validate
from ax.api.client import Client
from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig, StorageConfig
from ax.api.protocols.runner import TrialStatus
from ax.storage.sqa_store.db import create_all_tables, get_engine, init_engine_and_session_factory
from torch.testing import assert_close
from toy import DOMAIN, SHORT_TRAINING, compute_forcing, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient, FieldRunner, scalar_strategy

pytestmark = pytest.mark.filterwarnings(
    "ignore::Warning:(ax|pandas|sqlalchemy|plotly|botorch\\.).*"
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
PARAMETERS = [
    RangeParameterConfig("a", (0.5, 2.0), "float"),
    RangeParameterConfig("b", (0.0, 3.0), "float"),
]
QUANTITIES = {
    "misfit": opuq.Misfit(simulate_fields(torch.tensor([1.7, 0.7], dtype=torch.float64))),
    "start": opuq.PointValue(0.0),
    "peak": opuq.Maximum(),
}


def simulate_point(point):
    return simulate_fields(torch.tensor([point["a"], point["b"]], dtype=torch.float64))


def compute_cost(point):
    return 1000 + point["a"] ** 2


def build_client(
    objective="-misfit",
    constraints=None,
    attached_trial_count=0,
    parameters=PARAMETERS,
    quantities=QUANTITIES,
    **options,
):
    client = FieldClient(quantities, domain=DOMAIN, random_seed=0, **options)
    client.configure_experiment(parameters, name="toy")
    client.configure_tracking_metrics(["cost"])
    client.configure_optimization(objective, constraints)
    for a, b in sample_inputs(attached_trial_count).tolist():
        point = {"a": a, "b": b}
        complete_trial(client, client.attach_trial(point), point)
    return client


def complete_trial(client, index, point):
    raw_data = {"cost": compute_cost(point)}
    client.complete_trial(index, field=simulate_point(point), raw_data=raw_data)


def run_trials(client, trial_count):
    for _ in range(trial_count):
        for index, point in client.get_next_trials(1).items():
            complete_trial(client, index, point)
    return client


def test_misfit_is_minimized_to_six_digits():
    client = run_trials(build_client(), 18)
    point, *_ = client.get_best_parameterization()
    assert point == pytest.approx({"a": 1.7, "b": 0.7}, abs=1e-6)
    assert len(client.summarize()) == 18
    mean, std = client.predict_field([point, {"a": 0.5, "b": 3.0}])
    assert_close(mean[0], simulate_point(point), rtol=0, atol=1e-5)
    assert std[0].max() < 1e-3 * std[1].max()
    assert_close(client.predict_field(point).mean, mean[0])


def test_constraints_and_predictions_are_in_user_units():
    constraints = ["peak <= 1.5", "cost <= 1001.44"]
    client = build_client("start - 0.001 * misfit", constraints, attached_trial_count=10)
    point, metrics, *_ = run_trials(client, 6).get_best_parameterization()
    assert 1.19 < simulate_point(point)[0] <= point["a"] <= 1.2 + 1e-6
    assert metrics["cost"][0] == pytest.approx(compute_cost(point), abs=1e-3)
    test_point = {"a": 1.0, "b": 1.0}
    (predicted,) = client.predict([test_point])
    expected = {"cost": 1001, "start": math.sin(1), "peak": simulate_point(test_point).max().item()}
    for name, value in expected.items():
        mean, std = predicted[name]
        assert abs(mean - value) < 4 * std < 0.1


def test_pareto_frontier_holds_only_non_dominated_trials():
    client = run_trials(build_client("start, -cost", attached_trial_count=8), 2)
    table = client.summarize().set_index("trial_index")
    starts = table["a"] * np.sin(table["b"])
    costs = compute_cost(table)
    frontier = client.get_pareto_frontier()
    assert 1 < len(frontier) < len(table)
    for _, metrics, index, _ in frontier:
        assert metrics["start"][0] == pytest.approx(starts[index], abs=1e-3)
        assert metrics["cost"][0] == pytest.approx(costs[index], abs=1e-3)
        assert not ((starts > starts[index]) & (costs <= costs[index])).any()


def test_input_map_receives_every_parameter_type_in_user_units():
    received_inputs = []

    def record_and_map_inputs(X):
        received_inputs.append(X.detach())
        return compute_forcing(X[:, :2])

    client = FieldClient(
        QUANTITIES,
        domain=DOMAIN,
        network=opuq.FNO(8),
        input_map=record_and_map_inputs,
        training=SHORT_TRAINING,
        random_seed=0,
    )
    parameters = [
        RangeParameterConfig("a", (0.5, 2.0), "float", scaling="log"),
        RangeParameterConfig("b", (0, 3), "int"),
        ChoiceParameterConfig("fixed", ["yes"], "str"),
        ChoiceParameterConfig("mesh", ["x", "y", "z"], "str", is_ordered=False),
        RangeParameterConfig("c", (0.0, 1.0), "float"),
    ]
    client.configure_experiment(parameters, parameter_constraints=["b + c <= 2.5"])
    client.configure_optimization("start")
    table = run_trials(client, 7).summarize()
    assert list(table["generation_node"])[-2:] == ["MBM", "MBM"]
    assert (table["b"] + table["c"] <= 2.5 + 1e-6).all()
    client.predict_field({"a": 1.5, "b": 2, "fixed": "yes", "mesh": "z", "c": 0.25})
    assert_close(received_inputs[-1], torch.tensor([[1.5, 2, 2, 0.25]]).double())


@pytest.mark.parametrize("is_discrete", [False, True])
def test_batch_repeats_no_trial(is_discrete):
    discrete_parameters = [
        ChoiceParameterConfig("a", [0.5, 1.0, 1.5, 2.0], "float", is_ordered=True),
        RangeParameterConfig("b", (0, 3), "int"),
    ]
    parameters = discrete_parameters if is_discrete else PARAMETERS
    client = run_trials(build_client("start", parameters=parameters), 6)
    failed_index, abandoned_index, _ = client.get_next_trials(3)
    client.mark_trial_failed(failed_index)
    client.mark_trial_abandoned(abandoned_index)
    assert len(client.get_next_trials(3)) == 3
    assert not client.summarize().duplicated(["a", "b"]).any()


def test_fixed_parameters_keep_their_values():
    client = build_client(attached_trial_count=8)
    (point,) = client.get_next_trials(1, fixed_parameters={"b": 2.0}).values()
    assert point["b"] == 2


@pytest.mark.parametrize("folds", [-1, 5])
def test_cross_validation_fits_five_times_without_the_held_out_fields(folds, monkeypatch):
    client = build_client("start")
    for a, b in sample_inputs(20).tolist():
        field = torch.randn(1).double() * DOMAIN.axes[0].cos()
        client.complete_trial(client.attach_trial({"a": a, "b": b}), field=field)
    adapter = client.generation_strategy.fit(client.experiment)
    training_run_counts = []
    original_fit = opuq.OperatorModel.fit

    def record_and_fit(model, **options):
        training_run_counts.append(len(model.data.X))
        return original_fit(model, **options)

    monkeypatch.setattr(opuq.OperatorModel, "fit", record_and_fit)
    results = cross_validate(adapter, folds)
    observed = np.array([result.observed.data.means_dict["start"] for result in results])
    predicted = np.array([result.predicted.means_dict["start"] for result in results])
    assert training_run_counts == [16] * 5
    # The fields are independent of the inputs, so only a leak could predict them.
    assert np.std(observed - predicted) > 0.7 * np.std(observed)


def test_default_analyses_return_no_error_cards():
    client = run_trials(build_client(attached_trial_count=8), 1)
    cards = [card for group in client.compute_analyses(display=False) for card in group.flatten()]
    assert len(cards) > 5
    assert [card.subtitle for card in cards if "Error" in type(card).__name__] == []


def test_runner_stores_valid_fields_and_fails_the_other_trials():
    class Runner(FieldRunner):
        def run_trial(self, trial_index, parameterization):
            return dict(parameterization)

        def poll_trial(self, trial_index, trial_metadata):
            return TrialStatus.COMPLETED

        def fetch_field(self, trial_index, trial_metadata):
            field = simulate_point(trial_metadata)
            return field * math.inf if trial_index == 6 else field

    client = FieldClient(QUANTITIES, domain=DOMAIN, random_seed=0)
    client.configure_experiment(PARAMETERS)
    client.configure_optimization("-misfit")
    client.configure_runner(Runner())
    client.run_trials(9, parallelism=2, initial_seconds_between_polls=0)
    table = client.summarize()
    assert list(table["trial_status"]) == ["COMPLETED"] * 6 + ["FAILED"] + ["COMPLETED"] * 2
    assert torch.equal(client.get_field(8), simulate_point(table.iloc[8]))


def test_invalid_arguments_leave_the_experiment_unchanged():
    client = build_client(attached_trial_count=2)
    ((index, point),) = client.get_next_trials(1).items()
    field = simulate_point(point)
    initial_snapshot = client.build_json_snapshot()
    for options, message in [
        ({"field": "diverged"}, "numeric result"),
        ({"raw_data": {"cost": 1.0}}, "field="),
        ({"field": field, "raw_data": {"peak": 1.0}}, r"only scalar metrics.*\['peak'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            client.complete_trial(index, **options)
    with pytest.raises(ValueError, match="to be running, got status COMPLETED"):
        client.complete_trial(0, field=field)
    with pytest.raises(ValueError, match="paek"):
        client.configure_optimization("start", ["paek <= 1"])
    with pytest.raises(ValueError, match="method='quality'"):
        client.configure_generation_strategy("quality")
    assert str(client.build_json_snapshot()) == str(initial_snapshot)
    assert client.complete_trial(index, field=field.numpy()) == TrialStatus.COMPLETED


def test_json_and_sql_storage_reload_in_a_new_process(tmp_path):
    url = f"sqlite:///{tmp_path}/ax.db"
    json_path = str(tmp_path / "ax.json")
    init_engine_and_session_factory(url=url, force_init=True)
    create_all_tables(get_engine())
    user_quantities = {"end": lambda field: field[-1]}
    client = build_client(
        attached_trial_count=6,
        quantities=QUANTITIES | user_quantities,
        storage_config=StorageConfig(url=url),
    )
    run_trials(client, 2).save_to_json_file(json_path)
    get_engine().dispose()
    with pytest.raises(ValueError, match=r"missing: quantities\['end'\]"):
        FieldClient.load_from_json_file(json_path)
    with pytest.raises(ValueError, match="unexpected: input_map"):
        FieldClient.load_from_json_file(
            json_path, quantities=user_quantities, input_map=compute_forcing
        )
    script = f"""
import numpy as np
from ax.api.configs import StorageConfig
from botorch_opuq.ax import FieldClient
user_code = {{"quantities": {{"end": lambda field: field[-1]}}}}
for storage_name, client in [
    ("json", FieldClient.load_from_json_file("ax.json", **user_code)),
    ("sql", FieldClient.load_from_database("toy", StorageConfig(url={url!r}), **user_code)),
]:
    mean = client.predict_field(dict(a=1.0, b=1.0)).mean
    np.save(storage_name, np.stack([*map(client.get_field, range(8)), mean]))
    client.complete_trial(*client.get_next_trials(1), field=mean)
    assert list(client.summarize()["generation_node"])[-1] == "MBM"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected_fields = torch.stack([client.get_field(index) for index in range(8)])
    for storage_name in ("json", "sql"):
        loaded = torch.from_numpy(np.load(tmp_path / f"{storage_name}.npy"))
        assert torch.equal(loaded[:8], expected_fields)
        assert_close(loaded[8], client.predict_field({"a": 1.0, "b": 1.0}).mean)


def test_version_1_experiment_loads_and_continues(tmp_path):
    path = shutil.copy(FIXTURE_DIRECTORY / "ax-1.json", tmp_path)
    client = FieldClient.load_from_json_file(path)
    assert_close(client.get_field(0), simulate_point(client.summarize().iloc[0]))
    assert list(run_trials(client, 1).summarize()["generation_node"])[-1] == "MBM"
    # The file now holds payloads of two format versions.
    client.save_to_json_file(path)
    reloaded_client = FieldClient.load_from_json_file(path)
    for index in (0, max(client.experiment.trials)):
        assert torch.equal(reloaded_client.get_field(index), client.get_field(index))


def test_scalar_strategy_optimizes_and_is_stored_by_a_plain_client(tmp_path):
    client = Client(random_seed=0)
    client.configure_experiment(PARAMETERS)
    client.configure_optimization("start", ["peak <= 1.5"])
    client.set_generation_strategy(scalar_strategy(initialization_budget=8))
    for _ in range(10):
        for index, point in client.get_next_trials(1).items():
            field = simulate_point(point)
            client.complete_trial(index, {"start": field[0].item(), "peak": field.max().item()})
    assert client.summarize().query("peak <= 1.5")["start"].max() > 1.3
    path = tmp_path / "ax.json"
    client.save_to_json_file(str(path))
    assert '"index": "NLLDeepONet"' in path.read_text()
    assert len(Client.load_from_json_file(str(path)).summarize()) == 10
