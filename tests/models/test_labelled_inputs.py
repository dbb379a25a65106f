"""Labelled inputs are remembered, and aligned by name wherever the model takes inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toy import GRID

import botorch_opuq as opuq

SPACE = {
    "rate": opuq.Real(1e-6, 1.0, log=True),
    "phase": opuq.Real(0, 2),
    "alloy": opuq.Categorical(["steel", "brass", "zinc"]),
}
AMPLITUDES = {"steel": 1.0, "brass": -2.0, "zinc": 0.5}


def sample_table(count, seed):
    rng = np.random.default_rng(seed)
    columns = {
        "rate": 10 ** rng.uniform(-6, 0, count),
        "phase": rng.uniform(0, 2, count),
        "alloy": np.resize(list(AMPLITUDES), count),
    }
    return pd.DataFrame(columns)


def simulate(table):
    rate, phase, amplitude = (
        torch.tensor(column.to_numpy())[:, None]
        for column in (table["rate"], table["phase"], table["alloy"].map(AMPLITUDES))
    )
    return amplitude * torch.sin(GRID + phase) + rate.log10() * GRID


TABLE = sample_table(30, seed=0)
TEST_TABLE = sample_table(6, seed=1)

CONVERTERS = {
    "DataFrame": lambda table: table,
    "dict": lambda table: table.to_dict("list"),
    "list of dicts": lambda table: table.to_dict("records"),
    "list of Series": lambda table: [row for _, row in table.iterrows()],
    "Dataset": xr.Dataset.from_dataframe,
}


@pytest.fixture(scope="module")
def model():
    return opuq.NLLDeepONet(TABLE, simulate(TABLE), search_space=SPACE).fit()


def test_search_space_encodes_logarithms_and_categories(model):
    expected = simulate(TEST_TABLE)
    assert (model.predict_mean(TEST_TABLE) - expected).norm() < 0.01 * expected.norm()
    assert model.train_inputs[0][:, 0].tolist() == TABLE["rate"].tolist()


@given(st.permutations(list(SPACE)), st.sampled_from(list(CONVERTERS)))
def test_column_order_and_container_do_not_matter(model, columns, container_name):
    inputs = CONVERTERS[container_name](TEST_TABLE[columns])
    assert_close(model.predict(inputs), model.predict(TEST_TABLE), rtol=0, atol=0)
    train_X = CONVERTERS[container_name](TABLE[columns])
    unfitted = opuq.NLLDeepONet(train_X, simulate(TABLE), search_space=SPACE)
    assert torch.equal(unfitted.train_inputs[0], model.train_inputs[0])


def test_single_labelled_input(model):
    expected = model.predict_mean(TEST_TABLE[:1])[0]
    row = TEST_TABLE.iloc[0][::-1]
    for x in (row, row.to_dict()):
        assert_close(model.predict_mean(x), expected)
        assert_close(model.solution(x)(GRID).mean, expected)


def test_conditioning_and_posterior_align_labels(model):
    reordered = TEST_TABLE.iloc[:, ::-1]
    conditioned = model.condition_on_observations(reordered, simulate(TEST_TABLE).numpy())
    errors = [
        item.posterior(reordered).mean - simulate(TEST_TABLE) for item in (model, conditioned)
    ]
    assert errors[1].norm() < 0.2 * errors[0].norm()


def test_inferred_labels_survive_saving_and_export(tmp_path):
    table = TABLE.assign(rate=np.log10(TABLE["rate"]))
    original = opuq.NLLDeepONet(table, simulate(TABLE)).fit()
    assert original.search_space.parameters[2] == opuq.Categorical(sorted(AMPLITUDES))
    original.save(tmp_path / "model")
    loaded = opuq.load(tmp_path / "model")
    expected = original.predict(table)
    assert_close(loaded.predict(table.iloc[:, ::-1]), expected, rtol=0, atol=0)
    assert_close(loaded.export().module()(loaded.parse_inputs(table)), tuple(expected))


def test_quantity_receives_named_parameters(model):
    quantity_model = model.quantity(lambda field, parameters: field[0] + parameters["phase"])
    X = model.parse_inputs(TEST_TABLE)
    expected = model.predict_mean(X)[:, 0] + X[:, 1]
    assert_close(quantity_model.posterior(X[:, None]).mean[:, 0, 0], expected)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TEST_TABLE.drop(columns="phase"), r"missing: \['phase'\]"),
        (TEST_TABLE.assign(mass=1.0), r"unknown: \['mass'\]"),
        (TEST_TABLE.assign(alloy="gold"), "unknown category 'gold'"),
        (TEST_TABLE.assign(rate=0.0), "no logarithm"),
    ],
)
def test_invalid_labelled_inputs_raise(model, table, message):
    with pytest.raises(ValueError, match=message):
        model.predict(table)
