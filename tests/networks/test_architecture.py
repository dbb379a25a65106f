import pytest
import torch
from torch import nn

import botorch_opuq as opuq
from botorch_opuq.networks.base import get_default_learning_rate, uses_function_inputs


class BuildOnlyArchitecture:
    def build(self, inputs, outputs, *, sigma):
        return nn.Linear(inputs.size, outputs.size)


@pytest.mark.parametrize(
    ("architecture", "expected_learning_rate", "expects_function_inputs"),
    [
        (opuq.FNO(), 1e-2, True),
        (opuq.ConvDeepONet(), 1e-3, True),
        (opuq.DeepONet(), None, False),
        (BuildOnlyArchitecture(), None, False),
    ],
)
def test_architecture_defaults(architecture, expected_learning_rate, expects_function_inputs):
    assert get_default_learning_rate(architecture) == expected_learning_rate
    assert uses_function_inputs(architecture) is expects_function_inputs


def test_an_object_with_only_a_build_method_can_be_fitted():
    X = torch.randn(32, 2)
    Y = X @ torch.randn(2, 5)
    model = opuq.OperatorModel(
        BuildOnlyArchitecture(),
        X,
        Y,
        uncertainty=opuq.NoUncertainty(),
        training=opuq.Adam(100, rate=3e-2, decay=0),
    ).fit()
    assert (model.predict(X).mean - Y).norm() < 0.01 * Y.norm()
