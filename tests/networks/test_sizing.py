import math

import pytest
import torch

import botorch_opuq as opuq
from botorch_opuq.fields.layout import Layout


def build_sigmoid_deeponet(layer_widths):
    config = opuq.DeepONet(layer_widths, layer_widths, sigmoid=True)
    return config.build(Layout((40,)), Layout((4, 5)), sigma=False)


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_bound_matches_the_published_formula():
    """The networks are small enough for the covering number not to overflow."""
    covering_number = 2 ** (2 * 12) * (3 * 7**0.5) ** 7 * (2 * 5**0.5) ** 5 / 0.1**12
    entropy = math.log(1 + covering_number) + math.log(4 / 0.9)
    expected_bound = 0.1 / (32**0.5 * 4 * 1.5**2) * (1e6 / entropy) ** 0.5
    bounds = {"branch_norm": 3, "trunk_norm": 2, "label_bound": 4, "output_bound": 1.5}
    log_bound = opuq.log_basis_bound(10**6, 7, 5, theta=0.1, delta=0.1, **bounds)
    assert log_bound == pytest.approx(math.log(expected_bound))


def test_bound_grows_with_the_square_root_of_the_sample_count():
    small_log_bound = opuq.log_basis_bound(10**4, 9000, 9000, theta=0.01)
    large_log_bound = opuq.log_basis_bound(10**6, 9000, 9000, theta=0.01)
    assert large_log_bound - small_log_bound == pytest.approx(math.log(10))


@pytest.mark.parametrize(("q", "expected_width"), [(5, 50), (50, 43)])
def test_sized_network_is_the_widest_within_its_budget(q, expected_width):
    layer_widths = opuq.size_deeponet(q, 18_010, inputs=40, dim=2).branch
    assert layer_widths == (expected_width,) * 4 + (q,)
    network = build_sigmoid_deeponet(layer_widths)
    wider_network = build_sigmoid_deeponet((expected_width + 1,) * 4 + (q,))
    assert count_parameters(network) <= 18_010 < count_parameters(wider_network)
    (branch_output,) = network.branch(100 * torch.randn(9, 40))
    assert 0 <= branch_output.min() < branch_output.max() <= 1
    with pytest.raises(ValueError, match="at least"):
        opuq.size_deeponet(q, 10, inputs=40, dim=2)
