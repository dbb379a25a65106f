"""BoTorch's model contract, for every network and uncertainty method."""

import copy
import pickle

import pytest
import torch
from botorch import acquisition
from botorch.acquisition.logei import qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import (
    qLogExpectedHypervolumeImprovement,
    qLogNoisyExpectedHypervolumeImprovement,
)
from botorch.acquisition.objective import GenericMCObjective, ScalarizedPosteriorTransform
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelList, SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf, optimize_acqf_discrete, optimize_acqf_mixed
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.get_sampler import get_sampler
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from torch.testing import assert_close
from toy import (
    BOUNDS,
    CONV_MODEL_NAME,
    MODEL_CONFIGS,
    NLL_MODEL_NAMES,
    PROBABILISTIC_MODEL_NAMES,
    STRUCTURED_SIMULATORS,
    build_model,
    get_fitted_model,
    get_structured_model,
    sample_inputs,
    simulate_fields,
)

import botorch_opuq as opuq

TRAIN_X = sample_inputs(8)
TRAIN_Y = simulate_fields(TRAIN_X)
TEST_X = sample_inputs(3, 2, seed=1)
SHORT_OPTIMIZATION = {"num_restarts": 2, "raw_samples": 8, "options": {"maxiter": 3}}

for_all_models = pytest.mark.parametrize("model_name", [*MODEL_CONFIGS, CONV_MODEL_NAME])
for_probabilistic_models = pytest.mark.parametrize(
    "model_name", [*PROBABILISTIC_MODEL_NAMES, CONV_MODEL_NAME]
)
for_nll_models = pytest.mark.parametrize("model_name", [*NLL_MODEL_NAMES, CONV_MODEL_NAME])
for_structured_simulators = pytest.mark.parametrize("simulator_name", STRUCTURED_SIMULATORS)
for_linear_and_nonlinear_quantity = pytest.mark.parametrize(
    "quantity", [opuq.Integral(), opuq.Maximum()], ids=str
)


def build_sampler(sample_count=16):
    return SobolQMCNormalSampler(torch.Size([sample_count]), seed=0)


def predict_flat_fields(model, X):
    """Return the predicted mean and std, each `... x 12`."""
    return [values.flatten(X.ndim - 1) for values in model.predict(X)]


def get_quadrature_weights(model):
    return model.domain.weights.flatten()


def assert_finite_values_and_gradient(acq_function, X):
    """Assert one finite value per batch, and a finite, nonzero gradient."""
    X = X.clone().requires_grad_()
    values = acq_function(X)
    assert values.shape == X.shape[:-2]
    assert values.isfinite().all()
    (gradient,) = torch.autograd.grad(values.sum(), X)
    assert gradient.isfinite().all()
    assert gradient.any()


@for_all_models
@pytest.mark.parametrize("batch_shape", [(), (3,), (2, 3)])
def test_batched_posterior_matches_predict(model_name, batch_shape):
    model = get_fitted_model(model_name)
    X = sample_inputs(*batch_shape, 2, seed=1)
    posterior = model.posterior(X)
    mean, std = model.predict(X)
    field_shape = (3, 4) if model_name == CONV_MODEL_NAME else (12,)
    assert posterior.rsample(torch.Size([4, 5])).shape == (4, 5, *batch_shape, 2, 12)
    assert_close(posterior.mean.unflatten(-1, field_shape), mean)
    assert_close(posterior.variance.sqrt().unflatten(-1, field_shape), std)


@for_probabilistic_models
def test_sample_moments_match_posterior_moments(model_name):
    posterior = get_fitted_model(model_name).posterior(TEST_X[0])
    samples = build_sampler(4096)(posterior)
    std = posterior.variance.sqrt()
    assert ((samples.mean(0) - posterior.mean).abs() < 0.02 * std).all()
    assert_close(samples.std(0), std, rtol=0.03, atol=0)
    covariance = posterior.distribution.covariance_matrix
    tolerance = 0.03 * float(covariance.max())
    assert_close(samples.flatten(1).T.cov(), covariance, rtol=0, atol=tolerance)


@pytest.mark.parametrize("output_indices", [None, [0]])
def test_get_sampler_does_not_compute_covariance_root(output_indices, monkeypatch):
    posterior = get_fitted_model("deeponet").posterior(TEST_X, output_indices)
    monkeypatch.setattr(
        posterior, "compute_covariance_root", lambda joint: pytest.fail("Computed the root.")
    )
    assert isinstance(get_sampler(posterior, torch.Size([4])), SobolQMCNormalSampler)


@for_all_models
def test_linear_quantity_equals_weighted_field(model_name):
    model = get_fitted_model(model_name)
    weights = get_quadrature_weights(model)
    integral = model.quantity(opuq.Integral()).posterior(TEST_X)
    field_mean, _ = predict_flat_fields(model, TEST_X)
    field_covariance = model.posterior(TEST_X[:1, :1]).distribution.covariance_matrix[0]
    assert_close(integral.mean[..., 0], field_mean @ weights)
    assert_close(integral.variance[0, 0, 0], weights @ field_covariance @ weights)
    transform = ScalarizedPosteriorTransform(weights, offset=2.0)
    scalarized = model.posterior(TEST_X, posterior_transform=transform)
    assert_close(scalarized.mean, integral.mean + 2)
    assert_close(scalarized.variance, integral.variance)


@for_probabilistic_models
def test_misfit_mean_matches_closed_form(model_name):
    model = get_fitted_model(model_name)
    target = TRAIN_Y[0]
    mean, std = predict_flat_fields(model, TEST_X)
    misfit = opuq.Misfit(target.view(model.domain.shape))
    expected = ((mean - target).square() + std.square()).sum(-1, keepdim=True)
    assert_close(model.quantity(misfit).posterior(TEST_X).mean, expected, rtol=0.02, atol=0)


@for_all_models
def test_gradients_match_finite_differences(model_name):
    model = get_fitted_model(model_name)
    point = [0.3] * model.domain.dim
    quantity_model = model.quantity(opuq.Integral(), opuq.PointValue(point))

    def compute_moments(X):
        posterior = quantity_model.posterior(X)
        return posterior.mean, posterior.variance

    X = TEST_X[0].clone().requires_grad_()
    assert torch.autograd.gradcheck(compute_moments, X, eps=1e-4, atol=1e-5)


@for_all_models
def test_output_indices_select_marginals(model_name):
    model = get_fitted_model(model_name)
    full = model.posterior(TEST_X)
    subset = model.posterior(TEST_X, output_indices=[7, 2])
    assert_close(subset.mean, full.mean[..., [7, 2]])
    assert_close(subset.variance, full.variance[..., [7, 2]])
    assert_close(model.subset_output([7, 2]).posterior(TEST_X).variance, subset.variance)


@for_all_models
def test_observation_noise_tensor_adds_variance(model_name):
    model = get_fitted_model(model_name)
    noise_variance = torch.rand(3, 2, 12).double()
    noisy = model.posterior(TEST_X, observation_noise=noise_variance)
    assert_close(noisy.variance, model.posterior(TEST_X).variance + noise_variance)
    maximum_model = model.quantity(opuq.Maximum())
    noisy = maximum_model.posterior(TEST_X, observation_noise=torch.tensor([[100.0]]).double())
    assert_close(noisy.variance, maximum_model.posterior(TEST_X).variance + 100, rtol=0.05, atol=0)


@for_all_models
def test_train_yvar_sets_observation_noise(model_name):
    def compute_noise_variance(model):
        noisy = model.posterior(TEST_X, observation_noise=True)
        return noisy.variance - model.posterior(TEST_X).variance

    model = build_model(model_name, TRAIN_X, TRAIN_Y, torch.full((8, 12), 0.01).double()).fit()
    assert_close(compute_noise_variance(model), torch.full((3, 2, 12), 0.01).double())
    integral_noise = compute_noise_variance(model.quantity(opuq.Integral()))
    assert_close(integral_noise[0, 0, 0], 0.01 * get_quadrature_weights(model).square().sum())


@for_all_models
def test_float32_model_accepts_float64_candidates(model_name):
    X = TRAIN_X.float()
    model = build_model(model_name, X, simulate_fields(X)).fit()
    initial_mean = model.predict(X).mean
    assert initial_mean.dtype == torch.float32
    for candidates in (TEST_X.float(), TEST_X):
        quantity_model = model.quantity(opuq.Integral())
        ucb = acquisition.qUpperConfidenceBound(quantity_model, 1.0, build_sampler())
        assert_finite_values_and_gradient(ucb, candidates)
        posterior_mean = acquisition.PosteriorMean(quantity_model)
        assert_finite_values_and_gradient(posterior_mean, candidates[:, :1])
    assert torch.equal(model.predict(X).mean, initial_mean)


@for_probabilistic_models
@for_linear_and_nonlinear_quantity
def test_single_objective_acquisition_functions(model_name, quantity):
    model = get_fitted_model(model_name).quantity(quantity)
    for acq_function in (
        acquisition.UpperConfidenceBound(model, 4.0),
        acquisition.LogExpectedImprovement(model, 0.5),
        acquisition.PosteriorStandardDeviation(model),
    ):
        assert_finite_values_and_gradient(acq_function, TEST_X[:, :1])
    X_pending = sample_inputs(20, seed=2)
    # The gradient is zero if the pending points dominate every candidate, so take the worst two.
    X_pending = X_pending[model.posterior(X_pending).mean[:, 0].argsort()[:2]]
    for acq_function in (
        acquisition.qUpperConfidenceBound(model, 4.0, build_sampler(), X_pending=X_pending),
        acquisition.qLogExpectedImprovement(model, 0.5, build_sampler(), X_pending=X_pending),
        qLogNoisyExpectedImprovement(model, TRAIN_X, build_sampler()),
    ):
        assert_finite_values_and_gradient(acq_function, TEST_X)


@for_probabilistic_models
def test_monte_carlo_log_ei_matches_analytic_log_ei(model_name):
    model = get_fitted_model(model_name).quantity(opuq.Integral())
    X = TEST_X[:1, :1]
    best_f = model.posterior(X).mean.item()
    analytic = acquisition.LogExpectedImprovement(model, torch.tensor(best_f, dtype=torch.float64))
    monte_carlo = acquisition.qLogExpectedImprovement(model, best_f, build_sampler(1024))
    assert_close(monte_carlo(X), analytic(X), rtol=0, atol=0.02)


@for_probabilistic_models
@for_linear_and_nonlinear_quantity
def test_duplicate_candidates_add_no_improvement(model_name, quantity):
    model = get_fitted_model(model_name).quantity(quantity)
    X = TEST_X[:1, :1]
    best_f = model.posterior(X).mean.item()

    def compute_log_ei(candidates):
        return acquisition.qLogExpectedImprovement(model, best_f, build_sampler(512))(candidates)

    improvement_ratio = (compute_log_ei(X.expand(1, 4, 2)) - compute_log_ei(X)).exp()
    assert improvement_ratio.item() == pytest.approx(1, abs=0.05)
    first_value, second_value = compute_log_ei(X.expand(2, 1, 2))
    assert first_value.item() == pytest.approx(second_value.item())


@for_probabilistic_models
def test_field_objective_matches_quantity(model_name):
    model = get_fitted_model(model_name)
    objective = GenericMCObjective(lambda field, X=None: field.amax(-1))
    with_objective = acquisition.qSimpleRegret(model, build_sampler(), objective=objective)
    with_quantity = acquisition.qSimpleRegret(model.quantity(opuq.Maximum()), build_sampler())
    assert_close(with_objective(TEST_X), with_quantity(TEST_X))


@for_probabilistic_models
def test_violated_outcome_constraint_reduces_improvement(model_name):
    model = get_fitted_model(model_name).quantity(opuq.Integral(), opuq.Maximum())
    objective = GenericMCObjective(lambda values, X=None: values[..., 0])

    def build_constrained_log_ei(upper_limit):
        constraints = [lambda values: values[..., 1] - upper_limit]
        return acquisition.qLogExpectedImprovement(
            model, -9.0, build_sampler(), objective, constraints=constraints
        )

    feasible = build_constrained_log_ei(99.0)
    infeasible = build_constrained_log_ei(-99.0)
    assert_finite_values_and_gradient(feasible, TEST_X)
    assert (infeasible(TEST_X) < feasible(TEST_X) - 10).all()


@for_probabilistic_models
def test_multi_objective_acquisition_functions(model_name):
    model = get_fitted_model(model_name).quantity(opuq.Integral(), -opuq.Variance())
    reference_point = torch.tensor([-2.0, -2.0]).double()
    partitioning = FastNondominatedPartitioning(reference_point, model.evaluate_quantities(TRAIN_Y))
    ehvi = qLogExpectedHypervolumeImprovement(model, reference_point, partitioning, build_sampler())
    assert_finite_values_and_gradient(ehvi, TEST_X)
    nehvi = qLogNoisyExpectedHypervolumeImprovement(
        model, reference_point, TRAIN_X, build_sampler()
    )
    assert_finite_values_and_gradient(nehvi, TEST_X)
    nehvi.set_X_pending(sample_inputs(2, seed=2))
    assert_finite_values_and_gradient(nehvi, TEST_X)


@for_probabilistic_models
@pytest.mark.filterwarnings("ignore::botorch.exceptions.warnings.OptimizationWarning")
@pytest.mark.filterwarnings("ignore:Optimization failed:RuntimeWarning")
def test_acquisition_optimizers(model_name):
    model = get_fitted_model(model_name).quantity(opuq.Integral())

    def build_log_ei():
        return acquisition.qLogExpectedImprovement(model, 1.0, build_sampler())

    X, _ = optimize_acqf(build_log_ei(), BOUNDS, q=2, sequential=True, **SHORT_OPTIMIZATION)
    assert ((BOUNDS[0] <= X) & (BOUNDS[1] >= X)).all()
    X, _ = optimize_acqf_mixed(
        build_log_ei(), BOUNDS, 1, fixed_features_list=[{0: 1.0}, {0: 2.0}], **SHORT_OPTIMIZATION
    )
    assert X[0, 0].item() in (1.0, 2.0)
    choices = sample_inputs(20, seed=3)
    X, _ = optimize_acqf_discrete(acquisition.PosteriorMean(model), 1, choices)
    assert torch.equal(X[0], choices[model.posterior(choices).mean.argmax()])
    assert len(MaxPosteriorSampling(model, replacement=False)(choices, 3).unique(dim=0)) == 3


@for_probabilistic_models
def test_model_list_with_single_task_gp(model_name):
    integral_model = get_fitted_model(model_name).quantity(opuq.Integral())
    cost_model = SingleTaskGP(TRAIN_X, TRAIN_X[:, :1], input_transform=Normalize(2, bounds=BOUNDS))
    model_list = ModelList(integral_model, cost_model)
    assert_close(model_list.posterior(TEST_X).mean[..., :1], integral_model.posterior(TEST_X).mean)
    objective = GenericMCObjective(lambda values, X=None: values[..., 0] - values[..., 1])
    log_ei = acquisition.qLogExpectedImprovement(model_list, -1.0, objective=objective)
    assert_finite_values_and_gradient(log_ei, TEST_X)


@for_nll_models
@for_linear_and_nonlinear_quantity
def test_look_ahead_acquisition_functions(model_name, quantity):
    model = get_fitted_model(model_name).quantity(quantity)
    knowledge_gradient = acquisition.qKnowledgeGradient(model, 4)
    assert_finite_values_and_gradient(knowledge_gradient, sample_inputs(3, 2 + 4, seed=1))
    variance = acquisition.qNegIntegratedPosteriorVariance(model, sample_inputs(10, seed=2))
    assert_finite_values_and_gradient(variance, TEST_X)
    X_near_maximizer = TEST_X[:, :1] * 0.1 + BOUNDS.new_tensor([1.8, 0.0])
    for X_pending in (None, sample_inputs(1, seed=4)):
        max_value_entropy = acquisition.qMaxValueEntropy(
            model, sample_inputs(30, seed=2), 4, 4, 8, X_pending=X_pending
        )
        assert_finite_values_and_gradient(max_value_entropy, X_near_maximizer)


@for_nll_models
def test_conditioning_matches_dense_gaussian_update(model_name):
    model = get_fitted_model(model_name)
    observed_X, test_X = TEST_X[:2, :1]
    joint_X = torch.cat([observed_X, test_X])
    prior = model.posterior(joint_X)
    observed_field = prior.rsample()[0, :1]
    covariance = prior.distribution.covariance_matrix
    precision = torch.linalg.pinv(covariance[:12, :12], rtol=1e-13, hermitian=True)
    kalman_gain = covariance[12:, :12] @ precision
    expected_mean = prior.mean[1] + kalman_gain @ (observed_field[0] - prior.mean[0])
    expected_variance = (covariance[12:, 12:] - kalman_gain @ covariance[:12, 12:]).diagonal()

    posterior = model.condition_on_observations(observed_X, observed_field).posterior(test_X)
    assert ((posterior.mean - expected_mean).abs() < 0.02 * prior.variance[1].sqrt()).all()
    assert_close(posterior.variance[0], expected_variance, rtol=0.02, atol=0)
    assert torch.equal(model.posterior(joint_X).mean, prior.mean)


@for_nll_models
def test_fantasize_returns_batched_model(model_name):
    model = get_fitted_model(model_name)
    fantasy_model = model.fantasize(TEST_X, build_sampler(4))
    assert fantasy_model.batch_shape == (4, 3)
    posterior = fantasy_model.posterior(TEST_X)
    assert posterior.mean.shape == posterior.rsample()[0].shape == (4, 3, 2, 12)
    assert (posterior.variance < 0.05 * model.posterior(TEST_X).variance).all()


@pytest.mark.parametrize(
    "model_name", [name for name in MODEL_CONFIGS if name not in NLL_MODEL_NAMES]
)
def test_conditioning_without_latent_process_raises(model_name):
    model = get_fitted_model(model_name)
    with pytest.raises(NotImplementedError, match=r"uncertainty=NLL\(\)"):
        model.condition_on_observations(TEST_X[0], simulate_fields(TEST_X[0]))


@for_all_models
def test_state_dict_deepcopy_and_cast_preserve_predictions(model_name):
    model = get_fitted_model(model_name)
    expected = model.predict(TEST_X)
    restored_model = build_model(model_name, TRAIN_X[:3], TRAIN_Y[:3])
    restored_model.load_state_dict(model.state_dict())
    assert_close(restored_model.predict(TEST_X), expected, rtol=0, atol=0)
    float32_mean = copy.deepcopy(model).to(torch.float32).predict(TEST_X.float()).mean
    assert float32_mean.dtype == torch.float32
    assert_close(float32_mean, expected.mean.float(), rtol=0, atol=1e-4)
    assert_close(model.predict(TEST_X), expected, rtol=0, atol=0)


@for_all_models
def test_seeded_fit_is_deterministic_and_preserves_global_rng(model_name):
    X = sample_inputs(12)
    model = build_model(model_name, X, simulate_fields(X))
    rng_state = torch.get_rng_state()
    mean = model.fit(seed=1).predict(TEST_X).mean
    assert torch.equal(model.fit(seed=1).predict(TEST_X).mean, mean)
    assert not torch.equal(model.fit(seed=2).predict(TEST_X).mean, mean)
    assert torch.equal(torch.get_rng_state(), rng_state)


@for_probabilistic_models
def test_results_use_data_device_not_default_device(model_name):
    model = build_model(model_name, TRAIN_X, TRAIN_Y)
    pool = sample_inputs(20, seed=1)
    with torch.device("meta"):
        model.fit()
        quantity_model = model.quantity(opuq.Integral(), opuq.Maximum(), opuq.Variance())
        results = [
            *model.predict(TEST_X),
            quantity_model.posterior(TEST_X).mean,
            quantity_model.posterior(TEST_X).rsample(),
            opuq.select_pool(model, pool, 2),
        ]
    assert {result.device.type for result in results} == {"cpu"}


@for_structured_simulators
def test_structured_posterior_matches_predict_and_its_samples(simulator_name):
    model = get_structured_model(simulator_name)
    posterior = model.posterior(TEST_X)
    std = posterior.variance.sqrt()
    mean, predicted_std = model.predict(TEST_X)
    assert_close(model.output_layout.unflatten(posterior.mean), mean)
    assert_close(model.output_layout.unflatten_std(std), predicted_std)
    assert_close(build_sampler(1024)(posterior).std(0), std, rtol=0.05, atol=1e-12)
    assert_close(model.draw_functions(2000, seed=0)(TEST_X).std(0), std, rtol=0.1, atol=1e-12)
    assert_close(pickle.loads(pickle.dumps(model)).predict(TEST_X).mean, mean, rtol=0, atol=0)


@for_structured_simulators
@pytest.mark.parametrize("quantity_type", [opuq.Integral, opuq.Maximum])
def test_structured_models_serve_acquisition_functions(simulator_name, quantity_type):
    quantity = quantity_type(channel=STRUCTURED_SIMULATORS[simulator_name][1])
    model = get_structured_model(simulator_name).quantity(quantity)
    assert_finite_values_and_gradient(acquisition.UpperConfidenceBound(model, 4.0), TEST_X[:, :1])
    log_nei = qLogNoisyExpectedImprovement(model, TRAIN_X, build_sampler(), prune_baseline=False)
    assert_finite_values_and_gradient(log_nei, TEST_X)
    knowledge_gradient = acquisition.qKnowledgeGradient(model, 4)
    assert_finite_values_and_gradient(knowledge_gradient, sample_inputs(3, 2 + 4, seed=1))


@for_structured_simulators
def test_structured_models_use_data_device_not_default_device(simulator_name):
    simulate, channel = STRUCTURED_SIMULATORS[simulator_name]
    train_Y = simulate(TRAIN_X)
    new_Y = simulate(TEST_X[0])
    with torch.device("meta"):
        model = opuq.NLLDeepONet(TRAIN_X, train_Y).fit()
        conditioned = model.condition_on_observations(TEST_X[0], new_Y)
        results = [
            conditioned.quantity(opuq.Maximum(channel=channel)).posterior(TEST_X).mean,
            model.draw_functions(2)(TEST_X),
            model.get_completed_values(),
        ]
    assert {result.device.type for result in results} == {"cpu"}
