"""A search continues past diverged runs, and reports each of them once."""

import numpy as np
import pytest

import botorch_opuq as opuq

T = np.linspace(0, 2, 21)
BOUNDS = np.array([[0.1, 2.0], [2.0, 6.0]])


def simulate(x):
    return np.exp(-x[0] * T) * np.cos(x[1] * T)


def test_calibration_converges_and_warns_once():
    factors = iter([1, 1, 1e30])
    campaign = opuq.Campaign(opuq.Minimize(opuq.Misfit(simulate([0.7, 4.2])), BOUNDS))
    with pytest.warns(opuq.OutlierWarning, match=r"ids \[2\]") as caught:
        campaign.run(lambda x: simulate(x) * next(factors, 1) ** (T >= 1), 16, progress=False)
    assert len(caught) == 1
    assert campaign.best.value < 1e-6


def test_diverged_run_is_never_the_best():
    X = np.random.default_rng(0).uniform(*BOUNDS, (12, 2))
    Y = np.stack([x[0] * (1 + simulate(x)) for x in X])
    row = X[:, 0].argmin()
    Y[row] *= np.exp(15 * T)
    campaign = opuq.Campaign(opuq.Maximize(opuq.Maximum(), BOUNDS))
    campaign.tell(X, Y)
    with pytest.warns(opuq.OutlierWarning):
        assert campaign.best.value == pytest.approx(2 * X[:, 0].max())
    assert campaign.history.best[-1] == campaign.best.value
    assert not campaign.history.feasible[row]
