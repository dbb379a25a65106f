"""`save` and `load` through the public API. tests/serialization covers the format itself."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from toy import (
    MODEL_CONFIGS,
    build_model,
    build_user_module,
    compute_forcing,
    get_fitted_model,
    sample_inputs,
    simulate_fields,
)

import botorch_opuq as opuq
from botorch_opuq.models.model_file import load_warm_start, save_warm_start

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
TEST_X = sample_inputs(5, seed=1)


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_round_trip_is_exact(model_name, tmp_path):
    model = get_fitted_model(model_name)
    model.save(tmp_path / "model")
    loaded = opuq.load(
        tmp_path / "model",
        network=build_user_module() if model_name == "module" else None,
        input_map=MODEL_CONFIGS[model_name].input_map,
    )
    assert_close(loaded.predict(TEST_X), model.predict(TEST_X), rtol=0, atol=0)


def test_new_process_reproduces_predictions_and_fits(tmp_path):
    axis = np.linspace(0, 1, 6)
    domain = opuq.Domain.grid(axis, axis[:5], mask=np.add.outer(axis, axis[:5]) < 1.5)
    X = torch.rand(9, 6, 5)
    Y = torch.stack([X.cumsum(1), 1e6 * X**2], 1)
    models = {
        "deeponet": opuq.NLLDeepONet(X, Y, 1e-3, domain=domain, input_domain=domain),
        "fno": opuq.NLLFNO(X, Y, domain=domain, input_domain=domain, training=opuq.Adam(3)),
    }
    for name, model in models.items():
        model.fit().save(tmp_path / name)
    np.save(tmp_path / "X", X / 2)
    script = f"""
import numpy as np, torch, botorch_opuq as opuq
torch.set_num_threads(1)
X = np.load("X.npy")
for name in {list(models)}:
    model = opuq.load(name)
    np.save(type(model).__name__, torch.stack([*model.predict(X), *model.fit(5).predict(X)]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for model in models.values():
        expected = torch.stack([*model.predict(X / 2), *model.fit(5).predict(X / 2)])
        assert np.array_equal(np.load(tmp_path / f"{type(model).__name__}.npy"), expected)


@pytest.mark.parametrize(("name", "input_map"), [("deeponet", None), ("fno", compute_forcing)])
def test_version_1_file_reproduces_predictions(name, input_map):
    path = FIXTURE_DIRECTORY / f"model-1-{name}.safetensors"
    model = opuq.load(path, input_map=input_map)
    expected = torch.from_numpy(np.load(path.with_suffix(".npy")))
    assert_close(torch.stack(model.predict(TEST_X)), expected, rtol=1e-6, atol=1e-6)


def test_unfitted_model_keeps_its_data(tmp_path):
    X = sample_inputs(8)
    opuq.NLLDeepONet(X, simulate_fields(X)).save(tmp_path / "model")
    model = opuq.load(tmp_path / "model").fit()
    assert_close(model.predict(TEST_X), get_fitted_model("deeponet").predict(TEST_X))


def test_missing_unexpected_and_mismatched_user_code_is_named(tmp_path):
    get_fitted_model("fno").save(tmp_path / "fno")
    with pytest.raises(ValueError, match=r"arguments \['input_map'\].*got \[\]"):
        opuq.load(tmp_path / "fno")
    with pytest.raises(ValueError, match=r"got \['input_map', 'offset'\]"):
        opuq.load(tmp_path / "fno", input_map=compute_forcing, offset=compute_forcing)
    get_fitted_model("module").save(tmp_path / "module")
    with pytest.raises(ValueError, match=r"does not match the arguments \['network'\]"):
        opuq.load(tmp_path / "module", network=torch.nn.Linear(2, 12))


def test_warm_start_file_restores_only_a_matching_surrogate(tmp_path):
    path = tmp_path / "warm"
    expected = get_fitted_model("published")
    save_warm_start(path, expected.surrogate)
    X = sample_inputs(8)
    model = build_model("published", X, simulate_fields(X))
    load_warm_start(path, model.surrogate)
    assert_close(model.predict(TEST_X), expected.predict(TEST_X), rtol=0, atol=0)
    with pytest.raises(ValueError, match="warm is damaged or belongs to a different model"):
        load_warm_start(path, build_model("plain", X, simulate_fields(X)).surrogate)
    with pytest.raises(ValueError, match="Expected the content 'model', got 'warm_start'"):
        opuq.load(path)
