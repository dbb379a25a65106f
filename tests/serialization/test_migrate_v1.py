"""Files that commit f80e576 wrote, against the results that it computed from them."""

import re
import shutil

import pytest
import torch
from fixtures.v1 import user_code
from fixtures.v1.files import FIXTURE_DIRECTORY, MODEL_NAMES, extract_fixture, read_expected_arrays
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import botorch_opuq as opuq

FITTED_MODEL_NAMES = [name for name in MODEL_NAMES if not name.startswith("unfitted")]
TOLERANCES = {"rtol": 1e-6, "atol": 1e-6}


def load_model(path, name):
    return opuq.load(path, **user_code.get_load_arguments(name))


def compute_predictions(model, X):
    mean, std = model.predict(X)
    arrays = {"X": X, "mean": mean, "std": std}
    arrays["noisy_std"] = model.predict(X, observation_noise=True).std
    if not isinstance(model.config.uncertainty, opuq.NoUncertainty):
        posterior = model.subset_output([0, 3, 5]).posterior(X.flatten(1))
        arrays["covariance"] = posterior.distribution.covariance_matrix
    return arrays


@pytest.mark.parametrize("name", FITTED_MODEL_NAMES)
def test_model_reproduces_predictions_and_converts_exactly(name, tmp_path, monkeypatch):
    if name == "inducing-points":
        monkeypatch.setattr("botorch_opuq.gp.deep_kernel_gp.MAX_INDUCING_POINTS", 16)
    expected = read_expected_arrays(name)
    model = load_model(extract_fixture(f"{name}.safetensors", tmp_path), name)
    predictions = compute_predictions(model, expected["X"])
    assert_close(predictions, expected, **TOLERANCES)
    # The absolute tolerance alone would accept any covariance of an accurate model.
    if "covariance" in expected:
        covariance_error = (predictions["covariance"] - expected["covariance"]).norm()
        assert covariance_error <= 1e-2 * expected["covariance"].norm()

    model.save(tmp_path / "converted")
    converted = load_model(tmp_path / "converted", name)
    assert type(converted) is type(model)
    assert_close(converted.state_dict(), model.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert_close(compute_predictions(converted, expected["X"]), predictions, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "expected_class"),
    [
        ("deeponet-nll", opuq.OperatorModel),
        ("given-noise", opuq.NLLDeepONet),
        ("fno-point-sigma", opuq.NLLFNO),
    ],
)
def test_model_keeps_its_class(name, expected_class, tmp_path):
    assert type(opuq.load(extract_fixture(f"{name}.safetensors", tmp_path))) is expected_class


def test_unfitted_model_fits_like_a_new_model(tmp_path):
    X = user_code.sample_inputs(12)
    expected = opuq.NLLDeepONet(X, user_code.simulate_fields(X), 1e-4, domain=user_code.DOMAIN)
    model = opuq.load(extract_fixture("unfitted.safetensors", tmp_path))
    assert not model.is_fitted
    assert_close(model.fit().predict(X / 2), expected.fit().predict(X / 2), **TOLERANCES)


def test_unfitted_network_keeps_its_configuration(tmp_path):
    model = opuq.load(extract_fixture("unfitted-deeponet.safetensors", tmp_path))
    assert not model.is_fitted
    assert model.config.network == user_code.build_small_deeponet()


def test_loaded_model_is_a_valid_warm_start(tmp_path):
    """The fixture `warm-started` holds both networks, which predictions alone do not check."""
    path = extract_fixture("warm-started.safetensors", tmp_path)
    stored_weight = load_file(path)["state/surrogate.resume.branch.shared.0.weight"]
    previous = opuq.load(path)
    weight = previous.surrogate.warm_start_network.branch.shared_layers[0].weight
    assert torch.equal(weight, stored_weight)
    X = user_code.sample_inputs(13)
    model = opuq.OperatorModel(
        user_code.build_small_deeponet(),
        X,
        user_code.simulate_fields(X),
        domain=user_code.DOMAIN,
        training=opuq.Adam(epochs=1, rate=1e-12),
    ).fit(warm_start=previous)
    assert_close(model.surrogate.networks[0].branch.shared_layers[0].weight, stored_weight)


def test_campaign_resumes_from_its_warm_start(tmp_path):
    expected = read_expected_arrays("campaign")
    directory = shutil.copytree(FIXTURE_DIRECTORY / "campaign", tmp_path / "warm")
    campaign = user_code.open_campaign(directory)
    assert torch.equal(campaign.X, expected["runs"])
    # The networks train again, in float32, so rounding depends on the processor.
    prediction = campaign.model.predict(expected["X"])
    assert_close(tuple(prediction), (expected["mean"], expected["std"]), rtol=1e-5, atol=1e-5)
    candidates = campaign.ask(2)
    assert torch.equal(candidates, expected["candidates"])

    campaign.tell(candidates, user_code.simulate_fields(candidates))
    reopened = user_code.open_campaign(directory)
    assert_close(reopened.model.predict(candidates), campaign.model.predict(candidates))

    ignore = shutil.ignore_patterns("warm-*")
    directory = shutil.copytree(FIXTURE_DIRECTORY / "campaign", tmp_path / "cold", ignore=ignore)
    cold_mean = user_code.open_campaign(directory).model.predict(expected["X"]).mean
    assert (cold_mean - expected["mean"]).abs().max() > 1e-2


def test_warm_start_file_is_not_loaded_as_a_model():
    with pytest.raises(ValueError, match="warm-7"):
        opuq.load(FIXTURE_DIRECTORY / "campaign" / "warm-7.safetensors")


@pytest.mark.parametrize("name", FITTED_MODEL_NAMES)
def test_model_with_zeroed_second_half_is_rejected(name, tmp_path):
    path = extract_fixture(f"{name}.safetensors", tmp_path)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(ValueError, match=re.escape(str(path))):
        load_model(path, name)


@pytest.mark.parametrize(
    ("key", "corrupt", "message"),
    [
        ("surrogate.stage.weights", None, "Missing key.*mean_cache"),
        ("data.X", None, "KeyError"),
        ("data.Yvar", None, "Missing key.*Yvar"),
        ("data.Y", lambda tensor: tensor[:, 1:], "shape"),
        ("data.Y", lambda tensor: tensor / 0, "finite"),
        ("surrogate.stage.square", lambda tensor: tensor[1:], "shape"),
        ("surrogate.center", lambda tensor: tensor[1:], "shape"),
        ("surrogate.modes", lambda tensor: tensor * torch.nan, "finite values in 'modes'"),
        ("surrogate.stage.encoder.scale", torch.zeros_like, "positive values"),
        ("surrogate.stage.whitener", torch.zeros_like, "zero row"),
    ],
)
def test_model_with_invalid_tensor_is_rejected(key, corrupt, message, tmp_path):
    path = extract_fixture("pod-deeponet-nll.safetensors", tmp_path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    tensor = tensors.pop(f"state/{key}")
    if corrupt is not None:
        tensors[f"state/{key}"] = corrupt(tensor).contiguous()
    save_file(tensors, tmp_path / "invalid", metadata)
    with pytest.raises(ValueError, match=f"(?s)invalid, which is damaged.*{message}"):
        opuq.load(tmp_path / "invalid")
