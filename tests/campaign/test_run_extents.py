"""Runs of different extents: interrupted ones are partial, and those of other geometry complete."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import botorch_opuq as opuq

SPACE = {"slope": opuq.Real(0, 1), "length": opuq.Real(1, 2)}
SLOPES = [0.1, 0.5, 0.9, 0.2, 0.3, 0.4, 0.25]


def tell_curves(lengths, ends):
    campaign = opuq.Campaign(opuq.Maximize(opuq.Integral(), SPACE))
    axes = [np.linspace(0, end, 25) for end in ends]
    pairs = zip(SLOPES, axes, strict=True)
    fields = [opuq.Field(np.sin(4 * axis) + 2 + slope * axis, axis) for slope, axis in pairs]
    campaign.tell({"slope": SLOPES, "length": lengths}, fields)
    return campaign


@pytest.mark.parametrize("lengths", [[1.2, 1.5, 1.9, 2, 2, 2, 2], [1, 1, 1, 2, 2, 2, 2]])
def test_length_that_most_runs_share_is_still_geometry(lengths):
    campaign = tell_curves(lengths, lengths)
    ends = np.array(lengths)
    expected = (1 - np.cos(4 * ends)) / 4 + 2 * ends + np.array(SLOPES) * ends**2 / 2
    assert_allclose(campaign.to_dataframe()["objective"], expected, rtol=1e-4)
    predicted_ends = campaign.model.predict_coordinates(campaign.X)[:, -1].flatten()
    assert_allclose(predicted_ends, ends, atol=0.1)


@pytest.mark.parametrize(
    ("lengths", "ends"),
    [
        ([1.1, 1.9, 1.4, 1.2, 1.7, 1.5, 1.3], [0.4, 2, 0.9, 1.3, 0.6, 1.1, 2]),
        ([1, 1, 1, 2, 2, 2, 2], [0.4, 1.2, 0.9, 2, 2, 2, 2]),
    ],
)
def test_interrupted_runs_are_partial_however_many_there_are(lengths, ends):
    statuses = tell_curves(lengths, ends).to_dataframe()["status"].tolist()
    assert statuses == ["complete" if end == 2 else "partial" for end in ends]
