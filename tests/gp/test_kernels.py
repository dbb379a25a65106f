"""The deep kernel against its formula, evaluated for one pair of inputs at a time."""

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

TERMS = ["use_features", "use_linear", "use_rbf", "use_matern", "use_warp"]


def compute_naive_embedding(kernel, member, x):
    """Return one member's features and warped coordinates of a single encoded input."""
    ard_weights = kernel.log_ard_weights[member, 0].exp()
    weighted_input = x * pad(ard_weights, (0, len(x) - len(ard_weights)), value=1)
    hidden = weighted_input @ kernel.first_layer_weight[member] + kernel.first_layer_bias[member, 0]
    hidden = (
        hidden.tanh() @ kernel.second_layer_weight[member] + kernel.second_layer_bias[member, 0]
    )
    hidden = hidden.tanh() / max(len(hidden), 1) ** 0.5
    warped = weighted_input[: len(ard_weights)] * kernel.log_inverse_lengthscale[member, 0].exp()
    warped = pad(warped, (0, 2))
    if kernel.config.use_warp:
        displacement = hidden @ kernel.warp_weight[member]
        warped[: len(displacement)] += displacement
    return hidden, warped


def compute_naive_terms(kernel, member, x, y):
    """Return the inner-product terms and the squared distance of one member."""
    values = kernel.log_hyperparameters[member].exp()
    x_hidden, x_warped = compute_naive_embedding(kernel, member, x)
    y_hidden, y_warped = compute_naive_embedding(kernel, member, y)
    inner_products = values[0] * x_hidden @ y_hidden + kernel.config.use_linear * values[1] * x @ y
    isotropic_term = kernel.is_pca_reduced * (values[6] * (x - y)).square().sum()
    squared_distance = (x_warped - y_warped).square().sum() + isotropic_term
    return kernel.outputscale[member] * inner_products, squared_distance


def compute_naive_covariance(kernel, members, x, y):
    """Return the covariance of the kernel that pools `members`."""
    terms = torch.tensor([compute_naive_terms(kernel, member, x, y) for member in members])
    inner_products, squared_distance = terms.mean(0)
    values = kernel.log_hyperparameters[members].mean(0).exp()
    matern_distance = values[5] * squared_distance.sqrt()
    rbf = kernel.config.use_rbf * values[2] * (-squared_distance / 2).exp()
    matern = kernel.config.use_matern * values[3] * (1 + matern_distance) * (-matern_distance).exp()
    return inner_products + kernel.outputscale[members].log().mean().exp() * (1 + rbf + matern)


def compute_naive_matrix(kernel, members, inputs):
    return torch.tensor(
        [[compute_naive_covariance(kernel, members, x, y) for y in inputs] for x in inputs]
    )


def embed_inputs(kernel, inputs):
    return kernel.embed_inputs(inputs, inputs.square().sum(1), kernel.compute_hidden_units(inputs))


@pytest.mark.parametrize(
    ("is_pca_reduced", "disabled_term"), [(False, None), *((True, term) for term in [None, *TERMS])]
)
def test_member_and_pooled_covariances_match_formula(
    build_random_kernel, is_pca_reduced, disabled_term
):
    inputs = 0.3 * torch.randn(4, 11, dtype=torch.float64)
    config_fields = {term: term != disabled_term for term in TERMS}
    kernel = build_random_kernel(inputs, is_pca_reduced, **config_fields)
    kernel.set_outputscale(inputs.new_tensor([0.5, 1.0, 3.0]))
    embedding = embed_inputs(kernel, inputs)
    gram_matrix = inputs @ inputs.T

    hyperparameters = kernel.compute_member_hyperparameters()
    actual = hyperparameters.compute_covariance(embedding, embedding, gram_matrix)
    expected = torch.stack([compute_naive_matrix(kernel, [member], inputs) for member in range(3)])
    assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    assert_close(hyperparameters.compute_variance(embedding), expected.diagonal(dim1=1, dim2=2))

    embedding = kernel.pool_embeddings(embedding)
    hyperparameters = kernel.compute_pooled_hyperparameters()
    actual = hyperparameters.compute_covariance(embedding, embedding, gram_matrix)
    expected = compute_naive_matrix(kernel, [0, 1, 2], inputs)
    assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    assert_close(hyperparameters.compute_variance(embedding), expected.diagonal())


@pytest.mark.parametrize("is_pca_reduced", [False, True])
def test_pooled_covariance_is_positive_definite(build_random_kernel, is_pca_reduced):
    inputs = torch.randn(80, 3, dtype=torch.float64)
    kernel = build_random_kernel(inputs, is_pca_reduced)
    embedding = kernel.pool_embeddings(embed_inputs(kernel, inputs))
    hyperparameters = kernel.compute_pooled_hyperparameters()
    covariance = hyperparameters.compute_covariance(embedding, embedding, inputs @ inputs.T)
    assert_close(covariance, covariance.T)
    assert torch.linalg.eigvalsh(covariance).min() > 1e-8


def test_compensating_an_ard_change_restores_hidden_units(build_random_kernel):
    inputs = torch.randn(6, 11, dtype=torch.float64)
    kernel = build_random_kernel(inputs, is_pca_reduced=True)
    expected = kernel.compute_hidden_units(inputs)
    previous_log_ard_weights = kernel.log_ard_weights.clone()
    kernel.log_ard_weights += torch.randn_like(kernel.log_ard_weights)
    assert not torch.allclose(kernel.compute_hidden_units(inputs), expected)
    kernel.compensate_ard_change(previous_log_ard_weights)
    assert_close(kernel.compute_hidden_units(inputs), expected)
