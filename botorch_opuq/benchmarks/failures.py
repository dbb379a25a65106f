"""Search and learn with a simulator that fails at random, or in a quarter of the box."""

import argparse
import math
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.benchmarks.arguments import add_choices
from botorch_opuq.benchmarks.study import Study, compute_median
from botorch_opuq.problems import two_peak
from botorch_opuq.search_space.space import as_search_space

_OSCILLATOR_BOUNDS = [[0.1, 2.0], [2.0, 6.0]]
_OSCILLATOR_PARAMETERS = [0.7, 4.2]
_RANDOM_FAILURE_RATE = 0.2
_INITIAL_RUN_COUNT = 10
# Whether each parameter is in its lower half. These quarters exclude two-peak's optimum.
_QUARTERS = [(True, True), (True, False), (False, True)]

Simulator = Callable[[Tensor], Tensor]


def measure_random_failures(device: str, seed: int) -> dict[str, float]:
    """The README's calibration after 20 successful runs, where 20% of the runs fail."""
    bounds = torch.tensor(_OSCILLATOR_BOUNDS, dtype=torch.float64, device=device)
    generator = random.Random(seed)
    simulate = _inject_failures(
        _simulate_oscillator, lambda x: generator.random() < _RANDOM_FAILURE_RATE
    )
    misfit = opuq.Misfit(_simulate_oscillator(bounds.new_tensor(_OSCILLATOR_PARAMETERS)))
    campaign = opuq.Campaign(opuq.Minimize(misfit, bounds), seed=seed)
    while len(campaign.X) < 20:
        campaign.run(simulate, 20 + len(campaign.failures), progress=False)
    return {"misfit": campaign.best.value}


def measure_failing_quarter(device: str, seed: int) -> dict[str, float]:
    """Two-peak in 10 + 40 runs, with a failing quarter of the box that excludes the optimum."""
    bounds = torch.tensor(two_peak.BOUNDS, dtype=torch.float64, device=device)
    goal = opuq.Maximize(opuq.Integral(), bounds)
    campaign = opuq.Campaign(goal, n_initial=_INITIAL_RUN_COUNT, seed=seed)
    simulate = _inject_failures(two_peak.velocity, partial(_is_in_quarter, bounds, seed))
    failure_percentage = _run_campaign(campaign, simulate, 50)
    regret = two_peak.MAXIMUM - float(two_peak.compute_position(campaign.best.x))
    return {"later runs failed %": failure_percentage, "regret": regret}


def measure_optimum_on_edge(device: str, seed: int) -> dict[str, float]:
    """The README's calibration in 60 runs, with true parameters in a failing quarter."""
    bounds = torch.tensor(_OSCILLATOR_BOUNDS, dtype=torch.float64, device=device)
    true_x = bounds.new_tensor(_OSCILLATOR_PARAMETERS)
    # The quarter is a rectangle in a corner, whose aspect ratio depends on the seed.
    width = random.Random(seed).uniform(0.4, 0.5)
    corner = bounds[0].lerp(bounds[1], bounds.new_tensor([width, 1 - 0.25 / width]))
    true_x[1] = (corner[1] + bounds[1, 1]) / 2

    def is_failing(X: Tensor) -> Tensor:
        return (X[..., 0] < corner[0]) & (X[..., 1] > corner[1])

    misfit = opuq.Misfit(_simulate_oscillator(true_x))
    campaign = opuq.Campaign(opuq.Minimize(misfit, bounds), n_initial=_INITIAL_RUN_COUNT, seed=seed)
    simulate = _inject_failures(_simulate_oscillator, lambda x: bool(is_failing(x)))
    failure_percentage = _run_campaign(campaign, simulate, 60)
    axes = [bounds[0, i].lerp(bounds[1, i], torch.linspace(0, 1, 300).to(bounds)) for i in (0, 1)]
    X = torch.cartesian_prod(*(torch.cat([axis, corner[i, None]]) for i, axis in enumerate(axes)))
    values = misfit.evaluate(_simulate_oscillator(X[~is_failing(X)]))
    regret = (campaign.best.value - values.min()) / (values.max() - values.min())
    return {"later runs failed %": failure_percentage, "regret, % of range": 100 * float(regret)}


def measure_learning(device: str, seed: int) -> dict[str, float]:
    """`Learn` on two-peak's box in 10 + 40 runs, with a failing quarter."""
    bounds = torch.tensor(two_peak.BOUNDS, dtype=torch.float64, device=device)
    campaign = opuq.Campaign(opuq.Learn(bounds=bounds), n_initial=_INITIAL_RUN_COUNT, seed=seed)
    is_failing = partial(_is_in_quarter, bounds, seed)
    failure_percentage = _run_campaign(
        campaign, _inject_failures(two_peak.velocity, is_failing), 50
    )
    X = torch.stack([x for x in as_search_space(bounds).sample(512, seed + 1) if not is_failing(x)])
    error = opuq.diagnose(campaign.model, X, two_peak.velocity(X)).relative_l2
    return {"later runs failed %": failure_percentage, "error %": 100 * error}


CASES = {
    "random": measure_random_failures,
    "quarter": measure_failing_quarter,
    "edge": measure_optimum_on_edge,
    "learn": measure_learning,
}


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_choices(parser, "--case", CASES)


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    results = {
        case: study.run_trials(partial(CASES[case], study.device), case) for case in options.case
    }
    rows = []
    for case, trials in results.items():
        for figure in trials[0]:
            values = sorted(trial[figure] for trial in trials)
            rows.append(
                {
                    "case": case,
                    "figure": figure,
                    "median": compute_median(values),
                    "90% of trials at most": values[math.ceil(0.9 * len(values)) - 1],
                    "maximum": values[-1],
                }
            )
    study.write_report(rows, results)


def _simulate_oscillator(X: Tensor) -> Tensor:
    """Map `... x 2` dampings and frequencies to `... x 41` displacements."""
    t = torch.linspace(0, 2, 41, dtype=X.dtype, device=X.device)
    return (-X[..., :1] * t).exp() * (X[..., 1:] * t).cos()


def _is_in_quarter(bounds: Tensor, seed: int, x: Tensor) -> bool:
    return tuple((x < bounds.mean(0)).tolist()) == _QUARTERS[seed % len(_QUARTERS)]


def _inject_failures(simulate: Simulator, is_failing: Callable[[Tensor], bool]) -> Simulator:
    def simulate_or_fail(x: Tensor) -> Tensor:
        if is_failing(x):
            raise RuntimeError("The solver diverged.")
        return simulate(x)

    return simulate_or_fail


def _run_campaign(campaign: opuq.Campaign, simulate: Simulator, budget: int) -> float:
    """Return the percentage of the runs after the initial design that fail."""
    initial_count = len(campaign.run(simulate, _INITIAL_RUN_COUNT, progress=False).failures)
    total_count = len(campaign.run(simulate, budget, progress=False).failures)
    return 100 * (total_count - initial_count) / (budget - _INITIAL_RUN_COUNT)
