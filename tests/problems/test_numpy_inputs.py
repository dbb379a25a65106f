"""The problems whose bounds are tuples accept the NumPy arrays that a campaign then passes."""

from functools import partial

import pytest
import torch

import botorch_opuq as opuq
from botorch_opuq.problems import brusselator, environmental, two_peak

SENSOR_DOMAIN = environmental.build_sensor_domain()


@pytest.mark.parametrize(
    ("bounds", "simulate"),
    [
        (two_peak.BOUNDS, two_peak.velocity),
        (brusselator.BOUNDS, partial(brusselator.compute_weighted_state, size=6)),
        (environmental.BOUNDS, partial(environmental.compute_concentration, domain=SENSOR_DOMAIN)),
    ],
)
def test_campaign_result_equals_result_of_tensor_input(bounds, simulate):
    campaign = opuq.Campaign(opuq.Maximize(opuq.Maximum(), bounds)).run(simulate, 1, progress=False)
    assert torch.equal(campaign.Y[0], simulate(campaign.X[0]))
