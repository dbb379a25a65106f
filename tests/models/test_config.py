"""`ModelConfig`, and its agreement with the constructors' keyword arguments."""

import inspect
from dataclasses import fields

import pytest
from torch.testing import assert_close
from toy import DOMAIN, SHORT_TRAINING, compute_forcing, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.models.config import ModelOptions


def test_config_and_options_cover_constructor_arguments():
    arguments = set(inspect.signature(opuq.OperatorModel).parameters)
    arguments -= {"train_X", "train_Y", "train_Yvar"}
    assert {field.name for field in fields(opuq.ModelConfig)} == arguments - {"train_at"}
    assert set(ModelOptions.__annotations__) == arguments - {"network"}


@pytest.mark.parametrize("model_class", [opuq.OperatorModel, opuq.NLLDeepONet, opuq.NLLFNO])
def test_from_config_matches_constructor(model_class):
    X = sample_inputs(8)
    Y = simulate_fields(X)
    options = {
        "network": opuq.FNO(),
        "domain": DOMAIN,
        "input_domain": DOMAIN,
        "input_map": compute_forcing,
        "offset": lambda X: X[:, 0],
        "uncertainty": opuq.Ensemble(2),
        "training": SHORT_TRAINING,
    }
    model = model_class.from_config(opuq.ModelConfig(**options), X, Y, 0.01).fit()
    expected_model = model_class(train_X=X, train_Y=Y, train_Yvar=0.01, **options).fit()
    assert type(model) is model_class
    assert all(getattr(model.config, name) is value for name, value in options.items())
    assert_close(model.noise_std, expected_model.noise_std, rtol=0, atol=0)
    assert_close(model.predict(X), expected_model.predict(X), rtol=0, atol=0)


def test_frozen_config_without_module_raises():
    with pytest.raises(ValueError, match=r"trained nn\.Module"):
        opuq.ModelConfig(frozen=True)
