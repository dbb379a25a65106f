"""Campaigns with named parameters, named outputs, own grids and partial runs."""

import numpy as np
import pandas as pd
import pytest
import torch
from toy import BOUNDS, sample_inputs, simulate_fields

import botorch_opuq as opuq

SPACE = {
    "rate": opuq.Real(1e-3, 1.0, log=True),
    "layers": opuq.Integer(1, 8),
    "status": opuq.Categorical(["steel", "brass"]),
}


def simulate_decay(parameters):
    t = np.linspace(0, 2, 30 + parameters["layers"])
    density = {"steel": 7.8, "brass": 8.5}[parameters["status"]]
    return {
        "decay": opuq.Field(np.exp(-parameters["rate"] * t), t),
        "mass": density * parameters["layers"],
        "phase": np.exp(1j * parameters["rate"] * np.arange(3)),
    }


def open_campaign(directory=None):
    return opuq.Campaign(opuq.Minimize(opuq.Integral(channel="decay"), SPACE), directory=directory)


def test_named_results_are_restored_in_form_of_simulator(tmp_path):
    open_campaign(tmp_path).run(simulate_decay, 9, progress=False)
    campaign = open_campaign(tmp_path)
    results = [simulate_decay(parameters) for parameters in campaign.to_parameters(campaign.X)]
    Y = campaign.Y
    assert Y["mass"].tolist() == [result["mass"] for result in results]
    assert np.array_equal(Y["phase"], [result["phase"] for result in results])
    for field, result in zip(Y["decay"], results, strict=True):
        assert np.array_equal(field.values, result["decay"].values)
        assert np.array_equal(field.coordinates, result["decay"].coordinates)
    table = campaign.to_dataframe()
    assert table["status"].tolist() == ["complete"] * 9
    assert set(table["parameter_status"]) == {"steel", "brass"}
    exact_integrals = -np.expm1(-2 * table["rate"]) / table["rate"]
    np.testing.assert_allclose(table["objective"], exact_integrals, rtol=1e-3)
    assert campaign.best.parameters["rate"] == table["rate"].max()


@pytest.mark.parametrize(
    "convert_inputs",
    [
        lambda rows: rows,
        lambda rows: pd.DataFrame(rows).iloc[:, ::-1],
        lambda rows: pd.DataFrame(rows).to_dict("list"),
        lambda rows: [list(row.values()) for row in rows],
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_labelled_batch_closes_pending_runs(convert_inputs, count):
    campaign = open_campaign()
    rows = campaign.to_parameters(campaign.ask(count))
    rows = [row | {"rate": float(f"{row['rate']:.3g}")} for row in rows]
    campaign.tell(convert_inputs(rows), [simulate_decay(row) for row in rows])
    assert not campaign.pending_ids
    assert campaign.to_parameters(campaign.X) == rows


@pytest.mark.parametrize(
    "convert_input", [dict, lambda row: pd.Series(row).iloc[::-1], lambda row: list(row.values())]
)
def test_labelled_input_without_batch_axis_closes_pending_run(convert_input):
    campaign = open_campaign()
    first, second = campaign.to_parameters(campaign.ask(2))
    campaign.tell(convert_input(second), simulate_decay(second))
    campaign.fail(convert_input(first))
    assert campaign.to_dataframe()["status"].tolist() == ["failed", "complete"]


def test_other_category_does_not_close_pending_run():
    campaign = open_campaign()
    (row,) = campaign.to_parameters(campaign.ask())
    row["status"] = "steel" if row["status"] == "brass" else "brass"
    campaign.tell(row, simulate_decay(row))
    assert campaign.pending_ids == [0]


@pytest.mark.parametrize(("quantity", "best_row"), [(opuq.PointValue(0.0), 0), (opuq.Maximum(), 1)])
def test_partial_run_trains_model_and_is_best_only_if_observed(quantity, best_row):
    X = sample_inputs(6)
    X[:2] = torch.tensor([[2.0, 1.57], [1.99, 1.57]])
    Y = simulate_fields(X)
    Y[0, 8:] = torch.nan
    campaign = opuq.Campaign(opuq.Maximize(quantity, BOUNDS), domain=opuq.Domain.grid(range(12)))
    campaign.tell(X, Y)
    assert campaign.to_dataframe()["status"].tolist() == ["partial"] + ["complete"] * 5
    assert not campaign.failures
    assert torch.equal(campaign.best.x, X[best_row])
    assert torch.equal(campaign.model.train_inputs[0], X)
    assert campaign.ask().isfinite().all()


@pytest.mark.parametrize("model", [None, lambda X, Y: opuq.NLLDeepONet(X, Y)])
def test_labelled_results_keep_their_labels_in_model(model):
    def simulate_series(x):
        return pd.Series({"lift": float(x[0]), "drag": float(x[1])})

    goal = opuq.Maximize(opuq.Output("lift"), BOUNDS)
    campaign = opuq.Campaign(goal, model=model).run(simulate_series, 8, progress=False)
    assert campaign.best.value == pytest.approx(2)


def test_none_in_told_batch_fails_only_its_run():
    campaign = open_campaign()
    rows = campaign.to_parameters(campaign.ask(3))
    campaign.tell(rows, [simulate_decay(rows[0]), None, simulate_decay(rows[2])])
    assert campaign.to_dataframe()["status"].tolist() == ["complete", "failed", "complete"]


def test_batch_of_one_input_takes_result_without_batch_axis():
    campaign = open_campaign()
    X = campaign.ask()
    campaign.tell(X, simulate_decay(campaign.to_parameters(X)[0]))
    assert campaign.to_dataframe()["status"].tolist() == ["complete"]


def test_single_nan_marks_whole_output_as_unobserved():
    campaign = open_campaign()
    rows = campaign.to_parameters(campaign.ask(5))
    results = [simulate_decay(row) for row in rows]
    for result in results[:3]:
        result.update(decay=np.nan, phase=np.nan)
    campaign.tell(rows, results)
    assert campaign.to_dataframe()["status"].tolist() == ["partial"] * 3 + ["complete"] * 2
    assert opuq.NLLDeepONet(rows, results, 1e-8).data.Y.isnan().any(1).sum() == 3
    model = opuq.NLLDeepONet(rows, results).fit()
    masses = [result["mass"] for result in results]
    np.testing.assert_allclose(model.predict(rows).mean["mass"], masses, rtol=0.01)


def test_table_shows_quantity_of_lower_limit_with_its_own_sign():
    mass = opuq.Output("mass")
    campaign = opuq.Campaign(opuq.Minimize(mass, SPACE), constraints=[mass >= 10, -mass <= 0])
    table = campaign.run(simulate_decay, 3, progress=False).to_dataframe()
    assert table["constraint_0"].equals(table["objective"])
    assert table["constraint_1"].equals(-table["objective"])


def test_named_campaign_uses_data_device_not_default_device(tmp_path):
    def simulate_or_fail(parameters):
        return None if parameters["layers"] == 3 else simulate_decay(parameters)

    with torch.device("meta"):
        misfit = opuq.Misfit([0.9, np.nan, 0.7], at=[0.5, 1.0, 1.5], channel="decay", noise_std=0.1)
        goal = opuq.Minimize(misfit, SPACE, [lambda p: p["rate"] * p["layers"] - 4])
        constraints = [opuq.CrossingTime(0.5, channel="decay") / opuq.Output("mass") >= 0]
        # BoTorch's acquisition functions use the default device, so the design must not end.
        campaign = opuq.Campaign(goal, constraints=constraints, n_initial=9, directory=tmp_path)
        campaign.run(simulate_or_fail, 8, progress=False)
        results = [
            campaign.ask(),
            campaign.best.x,
            campaign.history.best,
            campaign.model.predict(campaign.pending, at={"decay": [0.5]}).std["decay"],
        ]
    assert len(campaign.failures) == 1
    assert {result.device.type for result in results} == {"cpu"}


def test_objects_in_result_are_skipped(tmp_path):
    def simulate_with_metadata(parameters):
        metadata = {"log": tmp_path, "time": pd.Timestamp(0), "warnings": ["slow"], "errors": []}
        return simulate_decay(parameters) | metadata | {"solver": {"instance": object()}}

    campaign = open_campaign().run(simulate_with_metadata, 2, progress=False)
    assert set(campaign.Y) == {"decay", "mass", "phase"}


def test_categories_and_coordinates_survive_csv_files(tmp_path):
    space = {"alloy": opuq.Categorical(["6061", "7075"]), "mode": opuq.Categorical([True, "auto"])}
    campaign = opuq.Campaign(opuq.Minimize(opuq.Integral(), space))
    pd.DataFrame(campaign.to_parameters(campaign.ask(4))).to_csv(tmp_path / "X", index=False)
    pd.DataFrame(np.ones((4, 3)), columns=[0, 0.5, 3]).to_csv(tmp_path / "Y", index=False)
    campaign.tell(pd.read_csv(tmp_path / "X"), pd.read_csv(tmp_path / "Y"))
    np.testing.assert_allclose(campaign.to_dataframe()["objective"], [3] * 4)
