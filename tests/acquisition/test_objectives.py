import pytest
import torch

from botorch_opuq.acquisition.objectives import ObservedOutcomes

VALUES = torch.tensor([[1.0, 0.0], [9.0, 5.0], [3.0, 1.0], [7.0, 2.0], [2.0, 0.5]]).double()
LIMITS = torch.tensor([1.0]).double()


def test_ranking_orders_feasible_runs_by_objective_and_the_others_by_violation():
    outcomes = ObservedOutcomes(VALUES, LIMITS)
    assert outcomes.is_feasible.tolist() == [True, False, True, False, True]
    assert outcomes.ranking.tolist() == [2, 4, 0, 3, 1]
    assert outcomes.best_index == 2
    assert outcomes.improvement_scale == 3 - 1


def test_ineligible_runs_rank_after_the_feasible_runs():
    is_eligible = torch.tensor([True, True, False, True, True])
    assert ObservedOutcomes(VALUES, LIMITS, is_eligible).ranking.tolist() == [4, 0, 2, 3, 1]


def test_scales_are_positive_for_constant_columns():
    values = torch.tensor([[-4.0, 0.0, 1.0], [-4.0, 0.0, 2.0], [-4.0, 0.0, 6.0]]).double()
    outcomes = ObservedOutcomes(values, torch.tensor([1.0, 9.0]).double())
    assert outcomes.outcome_scales.tolist() == pytest.approx([4, 1, (1 + 0 + 4) / 3])
    assert 0 < outcomes.improvement_scale < 1e-12


def test_run_with_an_imputed_value_guides_the_search_but_is_not_the_incumbent():
    values = torch.tensor([[1.0], [torch.nan], [2.0], [torch.nan]]).double()
    predictions = torch.tensor([[0.0], [5.0], [0.0], [torch.nan]])
    outcomes = ObservedOutcomes(values, LIMITS[:0]).impute_values(predictions)
    assert outcomes.values[:, 0].tolist() == [1, 5, 2, 1]
    assert outcomes.best_index == 2
    assert outcomes.predicted_ranking[0] == 1
