"""The conventions of torch and BoTorch: gradients, autograd modes, pickling, casts and options."""

import copy
import pickle
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from botorch.acquisition import PosteriorMean, ProximalAcquisitionFunction
from botorch.acquisition.objective import ExpectationPosteriorTransform
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from torch.autograd import gradcheck
from torch.testing import assert_close
from toy import (
    GRID,
    MODEL_CONFIGS,
    SHORT_TRAINING,
    build_model,
    build_user_module,
    compute_forcing,
    get_fitted_model,
    sample_inputs,
    simulate_fields,
)

import botorch_opuq as opuq
from botorch_opuq.models.record_schemas import decode_model_config, encode_model_config
from botorch_opuq.posteriors.botorch_posteriors import _build_antithetic_base_samples

TRAIN_X = sample_inputs(8)
TEST_X = sample_inputs(2, seed=1)
POINTS = torch.tensor([0.13, 0.58], dtype=torch.float64)
QUANTITIES = (opuq.Integral(), opuq.PointValue([0.3]))


@pytest.mark.parametrize("model_name", ["deeponet", "fno", "module"])
def test_predictions_are_differentiable_in_inputs_and_points(model_name):
    model = get_fitted_model(model_name)

    def predict(X, points):
        solution = model.solution(X[0])
        return (
            *model.predict(X),
            model.predict_mean(X),
            *model.predict(X, at=points),
            *solution(points),
            solution.gradient(points),
            solution.laplacian(points),
        )

    inputs = (TEST_X.clone().requires_grad_(), POINTS.clone().requires_grad_())
    assert all(result.requires_grad for result in predict(*inputs))
    assert gradcheck(predict, inputs, eps=1e-5, atol=1e-4, fast_mode=True)
    assert not any(result.requires_grad for result in predict(TEST_X, POINTS))
    with torch.no_grad():
        assert not any(result.requires_grad for result in predict(*inputs))


def test_prediction_at_another_resolution_is_differentiable():
    model = opuq.NLLFNO(
        compute_forcing(TRAIN_X), simulate_fields(TRAIN_X), training=opuq.Adam(2)
    ).fit()
    functions = torch.linspace(0, 1, 17).double()[None].requires_grad_()
    assert gradcheck(lambda X: model.predict(X).mean, functions, atol=1e-4, fast_mode=True)


def test_trainable_input_map_records_no_graph_for_constant_inputs():
    scale = torch.ones((), requires_grad=True)
    config = replace(MODEL_CONFIGS["deeponet"], input_map=lambda X: scale * compute_forcing(X))
    model = opuq.OperatorModel.from_config(config, TRAIN_X, simulate_fields(TRAIN_X)).fit()
    assert not model.predict(TEST_X).mean.requires_grad


@pytest.mark.parametrize("model_name", ["deeponet", "fno", "published"])
def test_inference_mode_does_not_break_later_gradients(model_name, tmp_path):
    def evaluate(model, quantity_models, X, points):
        posteriors = [quantity_model.posterior(X) for quantity_model in quantity_models]
        moments = [posterior.mean.sum() + posterior.variance.sum() for posterior in posteriors]
        return sum(moments) + model.predict(X).std.sum() + model.predict(X, at=points).std.sum()

    _build_antithetic_base_samples.cache_clear()
    with torch.inference_mode():
        domain = opuq.Domain.grid(GRID, mask=GRID < 0.95)
        config = replace(MODEL_CONFIGS[model_name], domain=domain, training=opuq.Adam(2))
        X = sample_inputs(8)
        opuq.OperatorModel.from_config(config, X, simulate_fields(X)).fit().save(tmp_path / "model")
        user_code = {"input_map": config.input_map} if config.input_map else {}
        model = opuq.load(tmp_path / "model", **user_code).float().double()
        quantity_models = [model.quantity(*QUANTITIES), model.quantity(opuq.Maximum())]
        evaluate(model, quantity_models, TEST_X, POINTS)
    inputs = (TEST_X.clone().requires_grad_(), POINTS.clone().requires_grad_())
    gradients = torch.autograd.grad(evaluate(model, quantity_models, *inputs), inputs)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_train_inputs_include_conditioning_inputs():
    model = get_fitted_model("deeponet")
    assert torch.equal(model.quantity(opuq.Integral()).train_inputs[0], TRAIN_X)
    conditioned = model.condition_on_observations(TEST_X, simulate_fields(TEST_X))
    assert torch.equal(conditioned.train_inputs[0], torch.cat([TRAIN_X, TEST_X]))


def test_proximal_acquisition_function_is_centred_on_last_run():
    posterior_mean = PosteriorMean(get_fitted_model("deeponet").quantity(opuq.Maximum()))
    proximal = ProximalAcquisitionFunction(posterior_mean, torch.ones(2).double())
    weights = (-(TEST_X - TRAIN_X[-1]).square().sum(1) / 2).exp()
    assert_close(proximal(TEST_X[:, None]), weights * posterior_mean(TEST_X[:, None]))


def test_predictive_entropy_search_has_finite_gradients():
    model = get_fitted_model("deeponet").quantity(opuq.Integral())
    acq_function = qPredictiveEntropySearch(model, torch.tensor([[2.0, 0.1]]).double())
    X = TEST_X[:, None].clone().requires_grad_()
    values = acq_function(X)
    assert values.isfinite().all()
    assert torch.autograd.grad(values.sum(), X)[0].isfinite().all()


def test_expectation_transform_averages_over_perturbations():
    model = get_fitted_model("deeponet").quantity(*QUANTITIES)
    X = sample_inputs(4, seed=1)
    joint = model.posterior(X)
    expectation = model.posterior(X, posterior_transform=ExpectationPosteriorTransform(2))
    assert_close(expectation.mean, joint.mean.view(2, 2, 2).mean(1))
    covariance = joint.distribution.covariance_matrix.view(2, 2, 2, 2, 2, 2).mean((1, 4))
    assert_close(expectation.variance.flatten(), covariance.reshape(4, 4).diagonal())


@pytest.mark.parametrize("model_name", ["deeponet", "fno", "fno-dropout", "module"])
def test_pickled_models_predict_identically(model_name):
    model = get_fitted_model(model_name)
    for original in (model, model.quantity(*QUANTITIES)):
        expected = original.posterior(TEST_X)
        restored = pickle.loads(pickle.dumps(original)).posterior(TEST_X)
        assert torch.equal(restored.mean, expected.mean)
        assert torch.equal(restored.variance, expected.variance)


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_safetensors_serializes_state_dict_of_parent_module(model_name):
    model = get_fitted_model(model_name)
    content = safetensors.torch.save(torch.nn.ModuleDict({"model": model}).state_dict())
    restored = build_model(model_name, TRAIN_X[:3], simulate_fields(TRAIN_X[:3]))
    torch.nn.ModuleDict({"model": restored}).load_state_dict(safetensors.torch.load(content))
    assert_close(restored.predict(TEST_X), model.predict(TEST_X))


@pytest.mark.parametrize("model_name", ["deeponet", "module"])
@pytest.mark.parametrize("cast_index", [0, 1], ids=["parent", "conditioned"])
def test_cast_changes_only_one_of_parent_and_conditioned_model(model_name, cast_index):
    parent = copy.deepcopy(get_fitted_model(model_name))
    models = [parent, parent.condition_on_observations(TEST_X, simulate_fields(TEST_X))]
    expected = [model.predict_mean(TEST_X) for model in models]
    cast_mean = models[cast_index].float().predict_mean(TEST_X)
    assert_close(cast_mean, expected[cast_index].float(), rtol=0, atol=1e-4)
    assert_close(models[1 - cast_index].predict_mean(TEST_X), expected[1 - cast_index])


def test_mps_device_raises(tmp_path):
    get_fitted_model("deeponet").save(tmp_path / "model")
    with pytest.raises(ValueError, match="supports float64, got 'mps'"):
        opuq.load(tmp_path / "model", device="mps")


INEFFECTIVE_OPTIONS = [
    ("detach", {"uncertainty": opuq.NLL(detach=False)}),
    ("floor", {"uncertainty": opuq.NLL(floor=0.1)}),
    ("floor", {"network": opuq.FNO(), "uncertainty": opuq.NLL(head=False, floor=0.1)}),
    ("warp", {"network": opuq.PODDeepONet(features=False, warp=False)}),
    ("rbf", {"network": opuq.PODDeepONet(rbf=False), "uncertainty": opuq.Ensemble()}),
    ("sigma", {"network": opuq.FNO(sigma="point"), "uncertainty": opuq.Dropout()}),
    ("training", {"network": opuq.PODDeepONet(features=False), "training": SHORT_TRAINING}),
]


@pytest.mark.parametrize(("name", "arguments"), INEFFECTIVE_OPTIONS)
def test_ineffective_option_raises_but_stored_one_is_reset(name, arguments):
    with pytest.raises(ValueError, match=f"default value of `{name}`.*no effect"):
        opuq.ModelConfig(**arguments)
    unchecked_config = opuq.ModelConfig()
    vars(unchecked_config).update(arguments)
    decoded, _ = decode_model_config(encode_model_config(unchecked_config, {}), {})
    assert type(opuq.ModelConfig(**decoded).network) is type(unchecked_config.network)


def test_training_of_frozen_module_without_std_network_raises():
    with pytest.raises(ValueError, match="default value of `training`"):
        opuq.ModelConfig(
            network=build_user_module(),
            frozen=True,
            uncertainty=opuq.NoUncertainty(),
            training=SHORT_TRAINING,
        )


def test_default_model_trains_from_scratch_despite_warm_start():
    model = build_model("deeponet", TRAIN_X, simulate_fields(TRAIN_X))
    expected = model.fit().predict_mean(TRAIN_X / 2)
    actual = model.fit(warm_start=get_fitted_model("deeponet")).predict_mean(TRAIN_X / 2)
    assert torch.equal(actual, expected)


def test_warm_start_requires_the_same_configuration():
    model = build_model("published", TRAIN_X, simulate_fields(TRAIN_X))
    assert model.can_warm_start_from(get_fitted_model("published"))
    assert not model.can_warm_start_from(get_fitted_model("plain"))
    assert not get_fitted_model("deeponet").can_warm_start_from(get_fitted_model("deeponet"))


def test_quantity_model_detects_a_function_without_gradient():
    model = get_fitted_model("deeponet")
    assert model.quantity(opuq.Maximum(), lambda field: field.square().sum()).is_differentiable
    assert not model.quantity(opuq.Maximum(), lambda field: GRID[field.argmax()]).is_differentiable
