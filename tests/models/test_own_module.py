"""`OperatorModel` with a user's module."""

import pytest
import torch
from neuralop.models import FNO
from torch import nn
from toy import build_user_module, compute_forcing, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.analysis.metrics import Metrics


def sample_runs(run_count, seed):
    X = sample_inputs(run_count, seed=seed).float()
    return compute_forcing(X)[:, None], simulate_fields(X)[:, None].square()


def build_neuralop_fno():
    return FNO((6,), in_channels=1, out_channels=1, hidden_channels=8, n_layers=2)


def test_frozen_neuraloperator_fno_keeps_its_weights_and_mean(tmp_path):
    network = build_neuralop_fno()
    X, Y = sample_runs(64, seed=0)
    test_X, test_Y = sample_runs(100, seed=1)
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        (network(X) - Y).square().mean().backward()
        optimizer.step()
    pretrained_weights = [weight.clone() for weight in network.parameters()]
    model = opuq.OperatorModel(
        network, *sample_runs(64, seed=2), frozen=True, training=opuq.Adam(20)
    ).fit()
    mean, std = model.predict(test_X)
    assert torch.equal(mean, network(test_X))
    assert all(map(torch.equal, pretrained_weights, network.parameters()))
    assert all(weight.requires_grad for weight in network.parameters())
    coverage = Metrics.from_predictions([(test_Y[:, 0], mean[:, 0], std[:, 0])]).coverage
    assert 0.85 < coverage[1] < 0.99
    model.save(tmp_path / "model")
    loaded_model = opuq.load(tmp_path / "model", network=build_neuralop_fno())
    assert torch.equal(loaded_model.predict(test_X).std, std)


def test_untrained_neuraloperator_fno_is_trained():
    test_X, test_Y = sample_runs(50, seed=1)
    model = opuq.OperatorModel(
        build_neuralop_fno(), *sample_runs(64, seed=0), training=opuq.Adam(40, rate=1e-2)
    ).fit()
    assert (model.predict(test_X).mean - test_Y).norm() < 0.2 * test_Y.norm()


def test_training_restarts_after_a_divergence():
    X = sample_inputs(16)
    Y = simulate_fields(X)
    output_factors = [torch.nan]

    def inject_nan_once(module, inputs, output):
        return output * output_factors.pop() if module.training and output_factors else output

    network = build_user_module()
    network.register_forward_hook(inject_nan_once)
    model = opuq.OperatorModel(network, X, Y, training=opuq.Adam(200, rate=0.3)).fit()
    assert not output_factors
    assert (model.predict(X).mean - Y).norm() < 0.2 * (Y - Y.mean(0)).norm()


def test_std_covers_the_errors_after_an_excessive_learning_rate():
    """At this rate the network does no better than the mean field, and σ must show that."""
    X = sample_inputs(16)
    Y = simulate_fields(X)
    network = nn.Sequential(
        nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 12)
    )
    model = opuq.OperatorModel(network, X, Y, training=opuq.Adam(100, rate=3.0)).fit()
    mean, std = model.predict(X)
    assert (mean - Y).norm() < 1.05 * (Y - Y.mean(0)).norm()
    assert 0.5 < std.norm() / (mean - Y).norm() < 3


def test_module_with_nan_weights_raises():
    network = build_user_module()
    network[0].weight.data.fill_(torch.nan)
    X = sample_inputs(8)
    model = opuq.OperatorModel(network, X, simulate_fields(X), training=opuq.Adam(5))
    with pytest.raises(FloatingPointError, match="finite"):
        model.fit()
    assert not model.is_fitted
