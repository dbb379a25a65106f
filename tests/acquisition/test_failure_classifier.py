import pytest
import torch

from botorch_opuq.acquisition.expectation_propagation import ClassifierBatch, update_sites
from botorch_opuq.acquisition.failure_classifier import FailureClassifier
from botorch_opuq.search_space.space import as_search_space


def sample_cube(count, dim, seed=0):
    return as_search_space([[0] * dim, [1] * dim]).sample(count, seed)


def fit_classifier(X, is_failed):
    return FailureClassifier(X[~is_failed], X[is_failed], lambda X: X)


@pytest.mark.parametrize("rate", [1e-3, 0.2])
def test_expectation_propagation_agrees_with_monte_carlo(rate):
    x = torch.tensor([0.0, 0.3, 0.6, 1.5, 1.9], dtype=torch.float64)
    is_success = x < 1
    covariance = (-(x[:, None] - x).abs()).exp()
    zeros = x.new_zeros(1, 5)
    batch = ClassifierBatch(covariance[None], zeros[:, :1] + 0.5, zeros[:, :1] + rate, zeros, zeros)
    for _ in range(40):
        batch, posterior = update_sites(batch, is_success)
    normals = torch.randn(200_000, 5, dtype=x.dtype, generator=torch.Generator().manual_seed(0))
    latents = 0.5 + normals @ torch.linalg.cholesky(covariance).T
    success_probability = (1 - rate) * (latents > 0).double()
    likelihood = success_probability.where(is_success, 1 - success_probability).prod(1)
    negative_probability = likelihood @ (latents < 0).double() / likelihood.sum()
    assert posterior.log_evidence.item() == pytest.approx(likelihood.mean().log().item(), abs=0.05)
    assert posterior.negative_probability[0].tolist() == pytest.approx(
        negative_probability.tolist(), abs=0.05
    )


def test_scattered_failures_exclude_no_input():
    X = sample_cube(60, 2)
    is_failed = torch.rand(60, generator=torch.Generator().manual_seed(0)) < 0.2
    classifier = fit_classifier(X, is_failed)
    assert (classifier.compute_violation(X[is_failed]) < 0).all()


def test_region_of_one_parameter_is_learned_among_random_failures():
    X = sample_cube(80, 6)
    is_random_failure = torch.rand(80, generator=torch.Generator().manual_seed(0)) < 0.1
    classifier = fit_classifier(X, (X[:, 4] > 0.7) | is_random_failure)
    test_X = sample_cube(256, 6, seed=1)
    log_odds = classifier.predict_log_odds(test_X)
    assert (log_odds[test_X[:, 4] > 0.75] > 0).all()
    assert (log_odds[test_X[:, 4] < 0.6] < classifier.max_log_odds).all()


def test_edge_is_resolved_between_close_runs():
    offsets = torch.logspace(-3, -0.31, 8, dtype=torch.float64)
    X = torch.cat([0.5 - offsets, 0.5 + offsets])[:, None]
    classifier = fit_classifier(X, X[:, 0] > 0.5)
    lower, upper = classifier.predict_log_odds(X.new_tensor([[0.495], [0.505]]))
    assert lower < -3
    assert upper > 3
