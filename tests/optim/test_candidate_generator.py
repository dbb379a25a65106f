from unittest.mock import Mock

import pytest
import torch
from botorch.acquisition import PosteriorMean, qLogExpectedImprovement
from torch.testing import assert_close
from toy import BOUNDS, get_fitted_model, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.acquisition.objectives import ObservedOutcomes
from botorch_opuq.optim import default_generator
from botorch_opuq.optim.candidate_generator import AcquisitionCandidateGenerator, CandidateGenerator
from botorch_opuq.optim.default_generator import (
    GaussNewtonCandidateGenerator,
    ImprovementCandidateGenerator,
    build_default_generator,
)
from botorch_opuq.optim.search_region import SearchRegion

NO_POINTS = BOUNDS[:0]
POINTS = sample_inputs(6, seed=1)


class FixedRankingGenerator(CandidateGenerator):
    def __init__(self, region):
        super().__init__(region)
        self.pending_counts = []

    def rank_candidates(self, X_pending):
        self.pending_counts.append(len(X_pending))
        return POINTS


def build_generator(objective, failed_X=NO_POINTS):
    field_model = get_fitted_model("deeponet")
    model = field_model.quantity(objective)
    fields = field_model.get_denoised_fields()
    outcomes = ObservedOutcomes(model.evaluate_quantities(fields), BOUNDS.new_empty(0))
    region = SearchRegion(BOUNDS, field_model.data.X, failed_X)
    return build_default_generator(model, outcomes, region, fields, model)


def test_batch_skips_successful_failed_and_pending_inputs():
    generator = FixedRankingGenerator(SearchRegion(BOUNDS, POINTS[[0]], POINTS[[2]]))
    assert torch.equal(generator.generate_candidates(2, POINTS[[3]]), POINTS[[1, 4]])
    assert generator.pending_counts == [1, 2]


def test_batch_is_truncated_when_only_duplicates_remain():
    generator = FixedRankingGenerator(SearchRegion(BOUNDS, POINTS[:4], NO_POINTS))
    assert torch.equal(generator.generate_candidates(5, NO_POINTS), POINTS[4:])
    assert generator.generate_candidates(1, POINTS[4:]).shape == (0, 2)


def test_analytic_acquisition_function_is_maximized():
    model = get_fitted_model("deeponet")
    acq_function = PosteriorMean(model.quantity(opuq.PointValue(0.0)))
    region = SearchRegion(BOUNDS, model.data.X, NO_POINTS)
    X = AcquisitionCandidateGenerator(acq_function, region).generate_candidates(1, NO_POINTS)
    assert acq_function(X[:, None]) >= acq_function(sample_inputs(2000, 1, seed=2)).max()


def test_given_acquisition_function_receives_the_batch_as_pending_inputs():
    model = get_fitted_model("deeponet")
    acq_function = qLogExpectedImprovement(model.quantity(opuq.PointValue(0.0)), best_f=1.0)
    region = SearchRegion(BOUNDS, model.data.X, NO_POINTS)
    X = AcquisitionCandidateGenerator(acq_function, region).generate_candidates(2, POINTS[:1])
    assert torch.equal(acq_function.X_pending, torch.cat([POINTS[:1], X[:1]]))


@pytest.mark.parametrize(
    ("objective", "expected_type"),
    [
        (-opuq.Misfit(simulate_fields(POINTS[0])), GaussNewtonCandidateGenerator),
        (opuq.Misfit(simulate_fields(POINTS[0])), ImprovementCandidateGenerator),
        (opuq.Integral(), ImprovementCandidateGenerator),
    ],
)
def test_only_a_minimized_sum_of_squares_uses_gauss_newton(objective, expected_type):
    assert type(build_generator(objective)) is expected_type


def test_gauss_newton_runs_once_and_not_in_the_constructor(monkeypatch):
    solver = Mock(wraps=default_generator.minimize_sum_of_squares)
    monkeypatch.setattr(default_generator, "minimize_sum_of_squares", solver)
    generator = build_generator(-opuq.Misfit(simulate_fields(POINTS[0])))
    assert solver.call_count == 0
    assert len(generator.generate_candidates(2, NO_POINTS).unique(dim=0)) == 2
    assert solver.call_count == 1


def test_gauss_newton_step_is_accepted_also_after_a_failure():
    target_x = get_fitted_model("deeponet").data.X[-1] + 1e-3
    objective = -opuq.Misfit(simulate_fields(target_x))
    generator = build_generator(objective)
    assert generator.accepts_gauss_newton_step
    assert_close(generator.generate_candidates(1, NO_POINTS)[0], target_x, rtol=0, atol=3e-4)
    failed_X = generator.gauss_newton_candidate[None]
    X = build_generator(objective, failed_X).generate_candidates(1, NO_POINTS)
    assert not torch.equal(X, failed_X)
    assert_close(X, failed_X, rtol=0, atol=1e-5)
