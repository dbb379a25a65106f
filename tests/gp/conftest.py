import gpytorch
import pytest
import torch

from botorch_opuq.gp.kernels import DeepKernel, KernelConfig


class ReferenceGP(gpytorch.models.ExactGP):
    """GPyTorch's exact GP, with a zero mean and known noise variances."""

    def __init__(self, kernel, inputs, noise_variances, targets):
        likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise_variances)
        super().__init__(inputs, targets, likelihood)
        self.kernel = kernel

    def forward(self, inputs):
        mean = torch.zeros_like(inputs[..., 0])
        return gpytorch.distributions.MultivariateNormal(mean, self.kernel(inputs))


@pytest.fixture
def predict_with_gpytorch():
    """Return a function that gives the `q x r` posterior mean and the `q x q` covariance."""

    @torch.no_grad()
    def predict_moments(kernel, inputs, noise_variances, targets, test_inputs):
        posteriors = [
            ReferenceGP(kernel, inputs, noise_variances, column).eval()(test_inputs)
            for column in targets.T
        ]
        mean = torch.stack([posterior.mean for posterior in posteriors], 1)
        return mean, posteriors[0].covariance_matrix

    return predict_moments


@pytest.fixture
def build_random_kernel():
    """Return a factory of three-member kernels with no parameter at its initial value."""

    def build_kernel(encoded_inputs, is_pca_reduced=False, **config_fields):
        kernel = DeepKernel(KernelConfig(**config_fields))
        kernel.reset_parameters(
            encoded_inputs, member_count=3, hidden_width=5, is_pca_reduced=is_pca_reduced
        )
        kernel.log_hyperparameters.fill_(-1)
        for parameter in kernel.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        return kernel

    return build_kernel
