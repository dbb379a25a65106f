"""The payloads that Ax experiments store, in both format versions."""

import base64
import json

import pytest
import torch
from ax.api.configs import StorageConfig
from ax.storage.sqa_store.db import get_engine, init_engine_and_session_factory
from fixtures.v1 import user_code
from fixtures.v1.files import extract_fixture, read_expected_arrays
from torch.testing import assert_close

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient
from botorch_opuq.fields.results import parse_result
from botorch_opuq.models import payloads
from botorch_opuq.models.config import ModelConfig

pytestmark = pytest.mark.filterwarnings(
    "ignore::Warning:(ax|pandas|sqlalchemy|plotly|botorch\\.).*"
)


@pytest.mark.parametrize("store", ["json", "db"])
@pytest.mark.parametrize("name", ["ax-pod-deeponet", "ax-fno"])
def test_version_1_experiment_predicts_and_continues(name, store, tmp_path):
    path = extract_fixture(f"{name}.{store}", tmp_path)
    arguments = {"quantities": {"last_value": user_code.compute_last_value}}
    if name == "ax-fno":
        arguments["input_map"] = user_code.compute_forcing
    if store == "json":
        client = FieldClient.load_from_json_file(str(path), **arguments)
    else:
        url = f"sqlite:///{path}"
        init_engine_and_session_factory(url=url, force_init=True)
        client = FieldClient.load_from_database("fixture", StorageConfig(url), **arguments)
    expected = read_expected_arrays(name)
    assert torch.equal(torch.stack([client.get_field(i) for i in range(6)]), expected["fields"])
    # The model is fitted again, so rounding depends on the processor.
    prediction = client.predict_field([{"a": a, "b": b} for a, b in expected["X"].tolist()])
    assert_close(prediction.mean, expected["mean"], rtol=0, atol=1e-4)
    # Version 1 calibrated the default model with kernels that lacked a factor on their features.
    std_tolerance = 0.02 if name == "ax-pod-deeponet" else 0
    assert_close(prediction.std, expected["std"], rtol=std_tolerance, atol=1e-4)

    # The same field gives the same metrics only if every quantity and the domain were restored.
    index = client.attach_trial({"a": 1.0, "b": 1.0})
    client.complete_trial(index, field=expected["fields"][0])
    names = ["misfit", "negated_peak", "integral", "mean", "variance", "point", "last_value"]
    metrics = client.summarize()[names]
    # Ax stores metrics with 10 decimals.
    assert list(metrics.iloc[index]) == pytest.approx(list(metrics.iloc[0]), rel=0, abs=1e-10)
    if store == "db":
        get_engine().dispose()


def test_experiment_config_omits_user_code():
    target = torch.arange(8.0)
    quantities = {
        "misfit": -opuq.Misfit(target.numpy(), channel=0),
        "user": -UserQuantity(),
        "integral": opuq.Integral(),
    }
    config = ModelConfig(network=opuq.FNO(modes=(3,)), input_map=user_code.compute_forcing)
    space = payloads.StoredSpaceConfig({"a": [0.1, 1 / 3]}, 2, True)
    payload = json.loads(json.dumps(payloads.pack_experiment_config(quantities, config, space)))
    stored = payloads.unpack_experiment_config(payload)
    assert list(stored.quantities) == list(quantities)
    assert torch.equal(stored.quantities["misfit"].quantity.target, target)
    assert stored.quantities["user"] is None
    assert stored.quantities["integral"] == opuq.Integral()
    assert stored.config_arguments["network"] == config.network
    assert stored.space == space
    assert stored.user_supplied == ("input_map",)
    assert "input_map" not in stored.config_arguments


class UserQuantity(opuq.Maximum):
    """A subclass of a built-in quantity is user code."""


@pytest.mark.parametrize(
    "array",
    [
        torch.rand(3, 4).T,
        torch.arange(4.0)[::4],
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor([1 + 2j]),
        torch.empty(0, 3),
        torch.tensor([True, False]),
    ],
)
def test_result_round_trip_is_exact(array):
    result = parse_result(array)
    loaded = payloads.unpack_result(payloads.pack_result(result), "result")
    assert_close(loaded.to_value(), result.to_value(), rtol=0, atol=0, check_dtype=False)


def test_damaged_payload_is_rejected_with_its_description():
    payload = payloads.pack_result(parse_result(torch.ones(4)))
    content = bytearray(base64.b64decode(payload["arrays"]))
    content[-1] ^= 1
    for changes, message in [
        ({"arrays": base64.b64encode(content).decode()}, "checksum"),
        ({"arrays": payload["arrays"][:-8]}, "damaged"),
        ({"version": 3}, "format version from 1 to 2, got 3"),
    ]:
        with pytest.raises(ValueError, match=f"the field of trial 3.*{message}"):
            payloads.unpack_result(payload | changes, "the field of trial 3")
