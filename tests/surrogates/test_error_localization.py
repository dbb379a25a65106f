"""The standard deviation at moving fronts and peaks."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import botorch_opuq as opuq

T = torch.linspace(0, 1, 120, dtype=torch.float64)
X, TEST_X = torch.tensor(np.random.default_rng(0).random((240, 3))).split([40, 200])


def compute_front_distances(inputs):
    return T - 0.2 - 0.3 * inputs[:, :1] ** 2 - 0.2 * inputs[:, 1:2] - 0.1 * inputs[:, 2:]


def simulate_front(inputs):
    return (compute_front_distances(inputs) / 0.01).tanh()


@pytest.fixture(scope="module")
def front_model():
    return opuq.NLLDeepONet(X, simulate_front(X)).fit()


def test_std_follows_the_front(front_model):
    mean, std = front_model.predict(TEST_X)
    is_covered = (mean - simulate_front(TEST_X)).abs() < 2 * std
    distances = compute_front_distances(TEST_X).abs()
    fixed_mean, fixed_std = front_model.get_search_model().predict(TEST_X)
    was_covered = (fixed_mean - simulate_front(TEST_X)).abs() < 2 * fixed_std
    assert torch.equal(mean, fixed_mean)
    assert was_covered[distances < 0.02].double().mean() < 0.5
    assert is_covered[distances < 0.02].double().mean() > 0.65
    assert is_covered.double().mean() > 0.9
    assert std[distances > 0.15].mean() < 0.25 * std[distances < 0.02].mean()


def test_total_variance_is_the_sum_over_the_field(front_model):
    variance = front_model.predict(TEST_X).std.square().sum(1)
    expected = variance / simulate_front(X).var(0, correction=0).sum()
    total_variance = front_model.compute_total_variance_process(TEST_X).variance
    assert_close(total_variance, expected, rtol=1e-4, atol=0)


def test_conditioning_and_linear_quantities_agree_with_the_field(front_model):
    inputs = TEST_X[:4]
    model = front_model.condition_on_observations(inputs[:1], simulate_front(inputs[:1]))
    mean, std = model.predict(inputs)
    prior_error = front_model.predict_mean(inputs[:1]) - simulate_front(inputs[:1])
    assert (mean[:1] - simulate_front(inputs[:1])).norm() < prior_error.norm()
    posterior = model.subset_output([50]).posterior(inputs)
    assert_close(posterior.mean[:, 0], mean[:, 50])
    assert_close(posterior.variance[:, 0].sqrt(), std[:, 50])
    points = inputs[1:].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: model.predict(x).std.sum(), points, atol=1e-3)


def test_saved_and_exported_model_predicts_identically(front_model, tmp_path):
    front_model.save(tmp_path / "model")
    program = opuq.load(tmp_path / "model").export().module()
    assert_close(program(TEST_X), tuple(front_model.predict(TEST_X)))


def test_maximum_covers_the_height_of_a_moving_peak():
    def simulate_peak(inputs):
        return (-((T - inputs[:, :1]) / 0.04).square()).exp() * (1 + inputs[:, 1:2])

    model = opuq.NLLDeepONet(X, simulate_peak(X)).fit()
    posterior = model.quantity(opuq.Maximum()).posterior(TEST_X[:, None])
    errors = posterior.mean.flatten() - simulate_peak(TEST_X).amax(1)
    std = posterior.variance.flatten().sqrt()
    assert (errors.abs() < 2 * std).double().mean() > 0.75
    assert std.median() < 3 * errors.square().mean().sqrt()


def test_std_has_a_finite_gradient_beside_a_constant_value():
    inputs = TEST_X[:2].clone().requires_grad_()
    model = opuq.NLLDeepONet(X[:6], X[:6, :1].sin() * T).fit()
    (gradient,) = torch.autograd.grad(model.predict(inputs).std.sum(), inputs)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_smooth_field_keeps_fixed_error_modes():
    values = (-2 * X[:, :1] * T).exp() * ((4 + 4 * X[:, 1:2]) * T).cos()
    assert opuq.NLLDeepONet(X, values).fit().surrogate.has_fixed_modes
