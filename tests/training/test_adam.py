import pytest
import torch

import botorch_opuq as opuq


def test_preconditioning_solves_an_ill_conditioned_regression():
    inputs = torch.randn(512, 20) * torch.logspace(0, -2, 20)
    inputs = inputs @ torch.linalg.qr(torch.randn(20, 20)).Q
    expected_weight = torch.randn(20, 5)

    def compute_relative_error(precondition):
        weight = torch.zeros(20, 5)

        def compute_loss(rows):
            return (inputs[rows] @ (weight - expected_weight)).square().mean()

        training = opuq.Adam(400, batch_size=None, rate=0.05, decay=0, precondition=precondition)
        training.minimize_loss([weight], compute_loss, torch.arange(512))
        return (weight - expected_weight).norm() / expected_weight.norm()

    assert compute_relative_error(precondition=True) < 0.01
    assert compute_relative_error(precondition=False) > 0.1


def test_persistent_divergence_raises_and_restores_the_parameters():
    weight = torch.ones(3)

    def compute_loss(rows):
        return (-weight).sqrt().sum()

    with pytest.raises(FloatingPointError, match="diverged in all 3 attempts"):
        opuq.Adam(5).minimize_loss([weight], compute_loss, torch.arange(4))
    assert torch.equal(weight, torch.ones(3))
