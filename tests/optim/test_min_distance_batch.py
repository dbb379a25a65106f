import pytest
import torch
from botorch.acquisition import UpperConfidenceBound, qLogExpectedImprovement
from botorch.exceptions.warnings import OptimizationWarning
from hypothesis import given
from hypothesis import strategies as st
from toy import get_fitted_model, sample_inputs

import botorch_opuq as opuq


def build_ucb():
    return UpperConfidenceBound(get_fitted_model("deeponet").quantity(opuq.Integral()), 4.0)


@given(st.floats(0, 0.5), st.integers(0, 99))
def test_each_point_is_the_best_choice_beyond_min_distance(min_distance, seed):
    choices = sample_inputs(200, seed=seed)
    acq_function = build_ucb()
    batch, values = opuq.optimize_acqf_spaced(acq_function, 4, choices, min_distance)
    all_values = acq_function(choices[:, None])
    for index in range(4):
        is_available = ((choices[:, None] - batch[:index]).norm(dim=2) > min_distance).all(1)
        assert torch.equal(batch[index], choices[is_available][all_values[is_available].argmax()])
        assert values[index] == all_values[is_available].max()


def test_too_few_distinct_choices_give_a_warning_and_a_smaller_batch():
    with pytest.warns(OptimizationWarning, match="only 3"):
        batch, _ = opuq.optimize_acqf_spaced(build_ucb(), 5, sample_inputs(3).repeat(4, 1).numpy())
    assert len(batch.unique(dim=0)) == len(batch) == 3


def test_min_distance_applies_to_pending_points():
    choices = sample_inputs(200)
    X_pending, _ = opuq.optimize_acqf_spaced(build_ucb(), 1, choices)
    acq_function = qLogExpectedImprovement(build_ucb().model, 0.0, X_pending=X_pending)
    batch, _ = opuq.optimize_acqf_spaced(acq_function, 2, choices, min_distance=0.7)
    assert (batch - X_pending).norm(dim=1).min() > 0.7
