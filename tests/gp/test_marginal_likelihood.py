"""The marginal likelihood and its closed-form gradient against GPyTorch and autograd."""

import math

import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from torch.testing import assert_close

from botorch_opuq.gp.marginal_likelihood import (
    KernelTrainingData,
    MarginalLikelihoodLoss,
    maximize_marginal_likelihood,
)


def build_training_data(row_count, mode_count, is_noise_known):
    inputs = torch.randn(row_count, 2, dtype=torch.float64)
    targets = torch.randn(row_count, mode_count, dtype=torch.float64) / mode_count**0.5
    noise_variances = 0.1 * torch.rand_like(inputs[:, 0]) if is_noise_known else None
    return KernelTrainingData(lambda rows: inputs[rows], inputs, targets, noise_variances)


def compute_reference_losses(kernel, data, blocks, outputscale):
    """Return the negative log posterior per row, averaged over the unit-variance modes."""
    inputs = data.encoded_inputs
    hidden_units = kernel.compute_hidden_units(inputs)
    embedding = kernel.embed_inputs(inputs, inputs.square().sum(1), hidden_units)
    hyperparameters = kernel.compute_member_hyperparameters()
    noise_variances = 0 if data.noise_variances is None else data.noise_variances
    diagonal = (hyperparameters.nugget + noise_variances) * torch.eye(len(inputs))
    covariances = hyperparameters.compute_covariance(embedding, embedding, inputs @ inputs.T)
    covariances = outputscale[:, None, None] * (covariances + diagonal)
    targets = data.targets * data.targets.shape[1] ** 0.5
    losses = kernel.compute_negative_log_prior()
    for member_rows in blocks:
        log_likelihoods = [
            MultivariateNormal(inputs.new_zeros(len(rows)), covariance[rows][:, rows])
            .log_prob(targets[rows].T)
            .mean()
            for covariance, rows in zip(covariances, member_rows, strict=True)
        ]
        losses = losses - torch.stack(log_likelihoods)
    row_count = sum(member_rows.shape[1] for member_rows in blocks)
    return losses / row_count - math.log(2 * math.pi) / 2


@pytest.mark.parametrize("is_noise_known", [True, False])
@pytest.mark.parametrize(
    ("row_count", "mode_count", "block_count"), [(12, 3, 1), (6, 20, 1), (390, 2, 2)]
)
def test_loss_and_gradient_match_reference(
    build_random_kernel, row_count, mode_count, block_count, is_noise_known
):
    data = build_training_data(row_count + 2, mode_count, is_noise_known)
    kernel = build_random_kernel(data.encoded_inputs, is_pca_reduced=True).requires_grad_()
    member_rows = torch.stack([torch.randperm(row_count + 2)[:row_count] for _ in range(3)])
    loss = MarginalLikelihoodLoss(kernel, data, member_rows)
    outputscale = kernel.outputscale if is_noise_known else loss.estimate_outputscale()
    outputscale = outputscale.clone().requires_grad_()
    expected = compute_reference_losses(
        kernel, data, member_rows.chunk(block_count, 1), outputscale
    )
    parameters = list(kernel.parameters())
    outputscale_gradient, *gradients = torch.autograd.grad(
        expected.sum(), [outputscale, *parameters]
    )

    losses, gradient_proxy = loss()
    assert_close(losses, expected)
    assert_close(list(torch.autograd.grad(gradient_proxy, parameters)), gradients)
    if not is_noise_known:
        assert_close(outputscale_gradient, torch.zeros_like(outputscale))


@pytest.mark.parametrize("train_network", [True, False])
def test_maximization_recovers_the_noise_variance(build_random_kernel, train_network):
    data = build_training_data(150, 4, is_noise_known=False)
    inputs = data.encoded_inputs
    signal = torch.cat([inputs.sin(), inputs.cos()], 1) / 2
    data = data._replace(targets=signal + 0.1 * data.targets)
    kernel = build_random_kernel(inputs)
    hidden_units = kernel.compute_hidden_units(inputs)
    member_rows = torch.arange(150).expand(3, -1)
    maximize_marginal_likelihood(kernel, data, member_rows, 30, train_network=train_network)
    assert kernel.compute_pooled_hyperparameters().nugget.item() == pytest.approx(0.01, rel=0.2)
    assert torch.allclose(kernel.compute_hidden_units(inputs), hidden_units) != train_network
