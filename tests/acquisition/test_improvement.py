import pytest
import torch
from botorch.models.deterministic import GenericDeterministicModel
from torch.testing import assert_close
from toy import get_fitted_model, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.acquisition.evaluation import evaluate_acquisition
from botorch_opuq.acquisition.improvement import PenalizedPosteriorMean, build_expected_improvement
from botorch_opuq.acquisition.objectives import ObservedOutcomes


@pytest.mark.parametrize("limit", [1.0, -9.0], ids=["feasible", "infeasible"])
def test_expected_improvement_is_independent_of_units(limit):
    model = get_fitted_model("deeponet")
    X = sample_inputs(20, seed=1)

    def evaluate_in_units(scale):
        quantity_model = model.quantity(lambda y: scale * y[0], lambda y: scale * y[-1])
        values = scale * simulate_fields(model.data.X)[:, [0, -1]]
        outcomes = ObservedOutcomes(values, values.new_tensor([scale * limit]))
        torch.manual_seed(0)
        return evaluate_acquisition(build_expected_improvement(quantity_model, outcomes, X[:0]), X)

    expected = evaluate_in_units(1.0)
    assert expected.isfinite().all()
    assert expected.std() > 0
    assert_close(evaluate_in_units(1e-9), expected)
    assert_close(evaluate_in_units(1e9), expected)


def test_penalized_mean_without_constraints_is_the_scaled_improvement():
    model = GenericDeterministicModel(lambda X: X.sum(-1, keepdim=True))
    outcomes = ObservedOutcomes(torch.tensor([[0.0], [1.0], [4.0], [5.0]]), torch.empty(0))
    values = PenalizedPosteriorMean(model, outcomes)(torch.tensor([[[5.0]], [[7.0]]]))
    assert values.tolist() == [0, (7 - 5) / (5 - 1)]


def test_penalized_mean_is_negative_where_the_upper_confidence_bound_violates_a_limit():
    model = get_fitted_model("deeponet")
    quantity_model = model.quantity(opuq.PointValue(0.0), opuq.PointValue(1.0))
    values = simulate_fields(model.data.X)[:, [0, -1]]
    X = sample_inputs(50, seed=1)
    posterior = quantity_model.posterior(X)
    excess = posterior.mean[:, 1] + 2 * posterior.variance[:, 1].sqrt()
    outcomes = ObservedOutcomes(values, values.new_zeros(1))
    incumbent = values[values[:, 1] <= 0, 0].max()
    improvement = (posterior.mean[:, 0] - incumbent) / outcomes.improvement_scale
    penalized = evaluate_acquisition(PenalizedPosteriorMean(quantity_model, outcomes), X)
    assert (excess < -1e-3).any()
    assert (excess > 1e-2).any()
    assert_close(penalized[excess < -1e-3], improvement[excess < -1e-3])
    assert (penalized[excess > 1e-2] < 0).all()
