"""Function draws are fixed, differentiable functions with the moments of the posterior."""

import copy

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.sampling.pathwise import get_matheron_path_model
from torch.testing import assert_close
from toy import BOUNDS, get_fitted_model, sample_inputs, simulate_fields

import botorch_opuq as opuq

TEST_X = sample_inputs(12, seed=1)


def compute_correlation(covariance):
    std = covariance.diagonal().sqrt()
    return covariance / std / std[:, None]


@pytest.mark.parametrize("model_name", ["deeponet", "published", "module", "fno-ensemble"])
def test_moments_of_draws_match_the_posterior(model_name):
    model = get_fitted_model(model_name).quantity(opuq.Integral(), opuq.PointValue([0.3]))
    posterior = model.posterior(TEST_X)
    samples = model.draw_functions(4000, seed=0)(TEST_X)
    std = posterior.variance.sqrt()
    assert ((samples.mean(0) - posterior.mean).abs() < 0.07 * std).all()
    assert_close(samples.std(0), std, rtol=0.05, atol=0)
    expected = compute_correlation(posterior.distribution.covariance_matrix)
    assert_close(samples.flatten(1).T.corrcoef(), expected, rtol=0, atol=0.1)


def test_draws_are_fixed_differentiable_functions():
    model = copy.deepcopy(get_fitted_model("deeponet"))
    draws = model.draw_functions(3, seed=0)
    values = draws(TEST_X)
    assert values.shape == (3, 12, 12)
    assert not values.requires_grad
    assert torch.equal(model.draw_functions(3, seed=0)(TEST_X), values)
    assert torch.autograd.gradcheck(draws, TEST_X[:2].clone().requires_grad_(), fast_mode=True)
    model.fit(seed=1)
    assert_close(draws(TEST_X.flip(0)[:5]), values.flip(1)[:, :5])


def test_draws_of_a_conditioned_model_pass_through_the_observation():
    model = get_fitted_model("deeponet")
    conditioned = model.condition_on_observations(TEST_X[:1], simulate_fields(TEST_X[:1]))
    prior_std, std = (item.draw_functions(50, 0)(TEST_X[0]).std(0) for item in (model, conditioned))
    assert (std < 0.1 * prior_std).all()


@pytest.mark.parametrize("quantities", [[opuq.Maximum()], [opuq.Integral(), opuq.Maximum()]])
def test_matheron_path_model_evaluates_each_draw_at_its_own_inputs(quantities):
    model = get_fitted_model("deeponet").quantity(*quantities)
    paths = get_matheron_path_model(model, torch.Size([3]))
    values = paths(TEST_X)
    assert values.shape == (3, 12, len(quantities))
    own_values = paths(TEST_X.view(3, 4, 2))
    assert_close(own_values, values.view(3, 3, 4, -1).diagonal().permute(2, 0, 1))


def test_optimal_samples_and_thompson_sampling_find_the_maximum():
    model = get_fitted_model("deeponet").quantity(opuq.Integral())
    torch.manual_seed(0)
    paths = get_matheron_path_model(model, torch.Size([3]))
    torch.manual_seed(0)
    X, values = get_optimal_samples(model, BOUNDS, 3, raw_samples=256, num_restarts=2)
    assert_close(values, paths(X[:, None])[:, 0])
    assert (values >= paths(sample_inputs(100)).amax(1)).all()
    pair = get_fitted_model("deeponet").quantity(opuq.Integral(), opuq.Maximum())
    transform = ScalarizedPosteriorTransform(torch.tensor([1.0, 0.0]).double())
    for acq_function in (
        PathwiseThompsonSampling(model),
        PathwiseThompsonSampling(pair, posterior_transform=transform),
    ):
        candidates = TEST_X.view(6, 2, 2)
        posterior = model.posterior(candidates)
        error = acq_function(candidates) - posterior.mean.sum((1, 2))
        assert (error.abs() < 5 * posterior.variance.sqrt().sum((1, 2))).all()
