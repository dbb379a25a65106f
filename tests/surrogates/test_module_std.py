"""A frozen user's module that returns its own standard deviation."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import botorch_opuq as opuq


class IntervalModule(nn.Module):
    def __init__(self, std_offset=0.25):
        super().__init__()
        self.layer = nn.Linear(2, 5).double().requires_grad_(False)
        self.std_offset = std_offset

    def forward(self, X):
        mean = self.layer(X)
        return mean, self.std_offset + mean.square()


def sample_runs():
    return torch.rand(12, 2, dtype=torch.float64), torch.rand(12, 5, dtype=torch.float64)


def test_frozen_module_keeps_its_mean_and_std(tmp_path):
    module = IntervalModule()
    X, Y = sample_runs()
    Y[0, 3:] = torch.nan
    model = opuq.OperatorModel(module, X, Y, frozen=True).fit()
    assert_close(tuple(model.predict(X)), module(X))
    assert model.compute_total_variance_process(X).variance.min() > 0
    model.save(tmp_path / "model")
    assert_close(tuple(opuq.load(tmp_path / "model", network=module).predict(X)), module(X))


def test_invalid_module_std_raises():
    with pytest.raises(ValueError, match="non-negative std"):
        opuq.OperatorModel(IntervalModule(-5), *sample_runs(), frozen=True).fit()
    with pytest.raises(TypeError, match="frozen=True"):
        opuq.OperatorModel(IntervalModule(), *sample_runs()).fit()
