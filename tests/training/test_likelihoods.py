import numpy as np
import pytest
import torch
from scipy.integrate import quad
from toy import build_user_module, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.training.likelihoods import LIKELIHOODS


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize("z", [-3.0, 0.0, 0.7])
def test_crps_and_nll_match_scipy(name, z):
    likelihood = LIKELIHOODS[name]
    distribution = likelihood.scipy_distribution
    error = torch.tensor(z, dtype=torch.float64)
    expected_crps = (
        quad(lambda x: distribution.cdf(x) ** 2, -np.inf, z)[0]
        + quad(lambda x: distribution.sf(x) ** 2, z, np.inf)[0]
    )
    assert distribution.var() == pytest.approx(1)
    assert likelihood.compute_crps(error).item() == pytest.approx(expected_crps)
    nll = likelihood.compute_nll(2 * error, variance=error.new_tensor(4))
    assert nll.item() == pytest.approx(np.log(2) - distribution.logpdf(z), rel=1e-12)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_nll_does_not_read_tensor_values_on_the_host(name):
    """Reading a meta tensor raises, as does a device synchronisation in a CUDA graph capture."""
    error = torch.empty(3, 4, device="meta")
    nll = LIKELIHOODS[name].compute_nll(error, torch.ones_like(error))
    assert nll.is_meta
    assert nll.shape == error.shape


@pytest.mark.parametrize("name", ["laplace", "student-t"])
@pytest.mark.parametrize("build_network", [opuq.PODDeepONet, build_user_module])
def test_heavy_tailed_likelihoods_halve_the_error_under_outliers(name, build_network):
    train_X = sample_inputs(60)
    test_X = sample_inputs(100, seed=1)
    noise = 0.01 * torch.randn(60, 12)
    outliers = 5 * torch.randn(60, 12) * (torch.rand(60, 12) < 0.1)
    train_Y = simulate_fields(train_X) + noise + outliers
    is_user_module = build_network is build_user_module
    training = opuq.Adam(400, 20, rate=3e-2, decay=0) if is_user_module else None

    def compute_test_error(likelihood):
        uncertainty = opuq.NLL(likelihood=likelihood)
        model = opuq.OperatorModel(
            build_network(), train_X, train_Y, uncertainty=uncertainty, training=training
        ).fit()
        return opuq.diagnose(model, test_X, simulate_fields(test_X)).relative_l2

    assert compute_test_error(name) < 0.5 * compute_test_error("gaussian")
