"""Ask, tell and the serial run loop."""

import numpy as np
import pytest
import torch
from botorch.acquisition import UpperConfidenceBound
from torch.testing import assert_close
from toy import BOUNDS, DOMAIN, SHORT_TRAINING, compute_forcing, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.problems import two_peak

MINIMIZER = torch.tensor([1.3, 0.7], dtype=torch.float64)


def create_misfit_campaign(**kwargs):
    return opuq.Campaign(opuq.Minimize(opuq.Misfit(simulate_fields(MINIMIZER)), BOUNDS), **kwargs)


def test_misfit_converges_to_high_precision():
    campaign = create_misfit_campaign().run(simulate_fields, 18, progress=False)
    assert campaign.X.shape == (18, 2)
    assert campaign.best.value < 1e-14
    assert_close(campaign.best.x, MINIMIZER, rtol=0, atol=1e-6)
    assert_close(campaign.recommend().x, MINIMIZER, rtol=0, atol=1e-6)


def test_constrained_optimum_lies_on_active_constraint(capsys):
    """u(0) = a sin(b) is largest where the amplitude a reaches its limit and b = π / 2."""
    goal = opuq.Maximize(opuq.PointValue(0.0), BOUNDS)
    campaign = opuq.Campaign(goal, domain=DOMAIN, constraints=[opuq.Maximum() <= 1.2])
    campaign.run(simulate_fields, 20)
    progress_output = capsys.readouterr().err
    assert "20/20" in progress_output
    assert f"best={campaign.best.value:.6g}" in progress_output
    assert 1.19 < campaign.best.value <= 1.2
    field = simulate_fields(campaign.recommend().x)
    assert 1.19 < field[0] <= field.max() <= 1.2 + 1e-4


def test_tell_accepts_numpy_results_in_any_order():
    campaign = create_misfit_campaign(n_initial=4)
    X = campaign.ask(4).numpy()
    campaign.tell(X[3].astype("float32"), simulate_fields(torch.tensor(X[3])).tolist())
    assert np.array_equal(campaign.pending, X[:3])
    campaign.tell(X[:3][::-1], simulate_fields(torch.tensor(X[:3])).numpy()[::-1])
    batch = torch.cat([campaign.ask(3), campaign.ask(2)])
    assert len(torch.cat([batch, campaign.X]).unique(dim=0)) == 9
    assert torch.equal(campaign.model.data.X, campaign.X)


def test_results_told_before_first_ask_replace_initial_design():
    observed_rounds = []

    def select_batch(model, round):
        observed_rounds.append((round, len(round.Y)))
        return sample_inputs(2, seed=round + 1)

    X = sample_inputs(3)
    campaign = create_misfit_campaign(acquisition=select_batch)
    for _ in range(2):
        campaign.tell(X, simulate_fields(X))
    campaign.run(simulate_fields, 6, progress=False)
    assert observed_rounds == [(0, 3), (1, 5)]
    assert len(campaign.X) == 6


def test_round_is_unaffected_by_later_outcomes_and_by_writes():
    rounds = []

    def select_batch(model, round):
        rounds.append(round)
        return sample_inputs(1, seed=1)

    campaign = create_misfit_campaign(acquisition=select_batch, n_initial=4)
    X = campaign.ask(4)
    Y = simulate_fields(X)
    campaign.tell(X[[1, 0]], Y[[1, 0]])
    campaign.fail(X[2])
    campaign.fail(campaign.ask(1))
    campaign.tell(X[3], Y[3])
    (round,) = rounds
    round.X.zero_()
    round.Y.zero_()
    assert isinstance(round, int)
    assert (round, round.q) == (0, 1)
    assert torch.equal(round.X, X[[1, 0]])
    assert torch.equal(round.Y, Y[[1, 0]])
    assert torch.equal(round.failed, X[2:3])
    assert torch.equal(round.pending, X[3:])
    with pytest.raises(AttributeError):
        round.q = 2


def test_user_acquisition_function_is_maximized():
    def build_acquisition(model, round):
        return UpperConfidenceBound(model.quantity(opuq.PointValue(0.0)), 1.0)

    goal = opuq.Maximize(opuq.PointValue(0.0), BOUNDS)
    campaign = opuq.Campaign(goal, acquisition=build_acquisition)
    assert campaign.run(simulate_fields, 12, progress=False).best.value > 1.99


def test_seed_determines_inputs_and_global_state_is_preserved():
    def run_campaign(seed):
        return create_misfit_campaign(seed=seed).run(simulate_fields, 8, progress=False).X

    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()[1].copy()  # noqa: NPY002
    X = run_campaign(seed=1)
    assert torch.equal(X, run_campaign(seed=1))
    assert not torch.equal(X, run_campaign(seed=2))
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)  # noqa: NPY002
    assert torch.is_grad_enabled()
    assert torch.get_default_dtype() == torch.float32


def test_float32_bounds_with_fixed_parameter():
    goal = opuq.Maximize(opuq.Maximum(), torch.tensor([[0.5, 1.0], [2.0, 1.0]]))
    campaign = opuq.Campaign(goal).run(simulate_fields, 8, progress=False)
    assert campaign.best.x.tolist() == [2, 1]


def test_numpy_bounds_pass_numpy_inputs_to_simulator():
    def simulate_ramp(x):
        assert isinstance(x, np.ndarray)
        return np.linspace(0, 1, 9) * x

    goal = opuq.Maximize(opuq.Integral(), np.array([[0], [2]]))
    campaign = opuq.Campaign(goal).run(simulate_ramp, 5, progress=False)
    assert campaign.best.value == pytest.approx(1)


def test_invalid_quantity_raises_after_first_result():
    campaign = opuq.Campaign(opuq.Minimize(opuq.Misfit(np.zeros(5)), BOUNDS))
    with pytest.raises(ValueError, match="Misfit target"):
        campaign.run(simulate_fields, 10, progress=False)
    assert len(campaign.X) == 1


def test_invalid_tell_records_nothing():
    campaign = create_misfit_campaign()
    X = campaign.ask(3)
    campaign.tell(X[0], simulate_fields(X[0]))
    for Y, message in [(simulate_fields(X), "one field"), ([torch.ones(12), "n/a"], "numeric")]:
        with pytest.raises(ValueError, match=message):
            campaign.tell(X[1:], Y)
    assert torch.equal(campaign.pending, X[1:])


def test_failures_are_recorded_with_reasons():
    outcomes = iter(
        [None, "raise", torch.full((12,), torch.nan), torch.ones(5), torch.full((12,), torch.inf)]
    )

    def simulate_with_failures(x):
        outcome = next(outcomes, None)
        if isinstance(outcome, str):
            raise OSError("invalid mesh")
        return simulate_fields(x) if outcome is None else outcome

    campaign = create_misfit_campaign().run(simulate_with_failures, 10, progress=False)
    expected_substrings = ["invalid mesh", "finite", "shape", "finite"]
    for failure, substring in zip(campaign.failures, expected_substrings, strict=True):
        assert substring in failure.reason
    assert len(campaign.model.data.X) == 6


@pytest.mark.parametrize(
    ("n_initial", "success_count", "budget", "expected_failure_count"),
    [(None, 0, 100, 8), (12, 0, 100, 12), (50, 0, 100, 20), (50, 1, 100, 20), (None, 0, 3, 3)],
)
def test_consecutive_failures_raise_from_simulator_error(
    n_initial, success_count, budget, expected_failure_count
):
    campaign = create_misfit_campaign(n_initial=n_initial)

    def simulate_then_fail(x):
        return simulate_fields(x) if len(campaign.X) < success_count else 1 / 0

    with pytest.raises(RuntimeError, match="division by zero") as exception_info:
        campaign.run(simulate_then_fail, budget, progress=False)
    assert isinstance(exception_info.value.__cause__, ZeroDivisionError)
    assert len(campaign.failures) == expected_failure_count


def test_search_avoids_failing_region():
    def simulate_with_failing_region(x):
        if x[0] < -1.5 and x[1] < 3:
            raise FloatingPointError
        return two_peak.velocity(x)

    goal = opuq.Maximize(opuq.Integral(), torch.tensor(two_peak.BOUNDS).double())
    campaign = opuq.Campaign(goal, n_initial=10)
    campaign.run(simulate_with_failing_region, 10, progress=False)
    initial_failure_count = len(campaign.failures)
    campaign.run(simulate_with_failing_region, 40, progress=False)
    assert campaign.best.value > two_peak.MAXIMUM - 1e-3
    assert len(campaign.failures) - initial_failure_count < 0.15 * 30


@pytest.mark.parametrize("model_class", [opuq.NLLDeepONet, opuq.NLLFNO])
def test_learn_simulates_each_input_once_until_pool_is_exhausted(model_class):
    pool = compute_forcing(sample_inputs(14)).repeat(2, 1)
    simulated_inputs = []

    def simulate_square(x):
        simulated_inputs.append(x)
        return x**2

    kwargs = {"training": SHORT_TRAINING} if model_class is opuq.NLLFNO else {}
    campaign = opuq.Campaign(
        opuq.Learn(pool), model=lambda X, Y: model_class(X, Y, **kwargs), n_initial=5
    )
    campaign.run(simulate_square, 11, q=3, progress=False)
    assert len(campaign.X) == len(simulated_inputs) == 11
    campaign.run(simulate_square, 100, q=4, progress=False)
    assert torch.equal(torch.stack(simulated_inputs).sort(0).values, pool[:14].sort(0).values)
    with pytest.raises(RuntimeError, match="Enlarge the pool"):
        campaign.ask()


def test_acquisition_rule_may_return_pool_indices():
    pool = sample_inputs(30)
    campaign = opuq.Campaign(
        opuq.Learn(pool),
        n_initial=4,
        acquisition=lambda model, round: opuq.select_pool(model, pool, 3, rule="greedy"),
    )
    X = campaign.run(simulate_fields, 10, progress=False).X
    assert len(torch.cat([X, pool]).unique(dim=0)) == 30
    assert len(X.unique(dim=0)) == 10
