"""BoTorch's Gaussian processes, with the settings that suit a noise-free simulator."""

import gpytorch
import torch
from botorch.exceptions.errors import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from linear_operator.utils.errors import NotPSDError


def fit_gp(X, Y, noise, bounds=None):
    """One GP per column of `Y`, with noise fixed at that fraction of its variance, or inferred.

    A fit that fails is repeated with ten times the noise, so that the peer never crashes.
    """
    variance = None if noise is None else (noise * Y.var(0).clamp_min(1e-30)).expand_as(Y)
    with gpytorch.settings.min_fixed_noise(double_value=1e-16), torch.enable_grad():
        model = SingleTaskGP(X, Y, variance, input_transform=Normalize(X.shape[1], bounds=bounds))
        try:
            fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
        except (ModelFittingError, NotPSDError):
            if noise is None or noise > 1e-4:
                raise
            return fit_gp(X, Y, 10 * noise, bounds)
    return model
