import numpy as np
import pytest
import torch
from torch.testing import assert_close

import botorch_opuq as opuq

GRID = torch.linspace(0, 2, 21, dtype=torch.float64)
DOMAIN = opuq.Domain.grid(GRID)
FIELDS = torch.stack([GRID, 1 - GRID**2])[None]


@pytest.mark.parametrize(
    ("quantity", "expected"),
    [
        (opuq.Integral(channel=0), 2),
        (opuq.Mean(channel=1), 1 - 4 / 3),
        (opuq.PointValue(0.55, channel=-1), 1 - 0.55**2),
        (opuq.Maximum(), 2),
        (opuq.Maximum(channel=1), 1),
        (opuq.Variance(channel=0), 1 / 3),
        (-opuq.Variance(channel=0), -1 / 3),
        (opuq.Misfit(FIELDS[0] + 2), 4 * 42),
        (opuq.Misfit(GRID - 1, channel=0), 21),
    ],
)
def test_quantities_match_closed_forms(quantity, expected):
    assert quantity.evaluate(FIELDS, DOMAIN).item() == pytest.approx(expected)


def test_masked_values_are_excluded():
    domain = opuq.Domain.grid(GRID, mask=GRID <= 1)
    field = GRID.where(GRID <= 1, torch.nan)
    assert opuq.Maximum().evaluate(field[None], domain).item() == 1
    assert opuq.Misfit(field + 1).evaluate(field[None], domain).item() == pytest.approx(11)


def test_vectors_default_to_the_unit_interval_and_other_shapes_require_arguments():
    assert opuq.Integral().evaluate(np.linspace(0, 1, 9)[None] ** 2).item() == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match="domain="):
        opuq.Integral().evaluate(torch.ones(1, 4, 5))
    with pytest.raises(ValueError, match="channel="):
        opuq.Integral().evaluate(FIELDS, DOMAIN)


def test_callable_quantity_receives_one_unflattened_field():
    X = torch.rand(9, 1).double()
    model = opuq.NLLDeepONet(X, X[..., None] * FIELDS, domain=DOMAIN).fit()
    quantity_model = model.quantity(lambda field: field[0, -1] if field[0, -1] > 0 else field.sum())
    assert_close(quantity_model.posterior(X).mean, 2 * X, rtol=0, atol=1e-5)
    with pytest.raises(ValueError, match="scalar tensor"):
        model.quantity(lambda field: field[0])
    with pytest.raises(TypeError, match="instance"):
        model.quantity(opuq.Integral)
