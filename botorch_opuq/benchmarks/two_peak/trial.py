"""Bayesian optimisation of the two-peak problem, on the schedules of the paper's section 4."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Literal

import torch
from botorch.acquisition import AcquisitionFunction, PosteriorMean, UpperConfidenceBound
from botorch.models.model import Model
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.optim.min_distance_batch import evaluate_acquisition
from botorch_opuq.optim.refinement import refine_candidates
from botorch_opuq.problems import two_peak as problem
from botorch_opuq.search_space.space import as_search_space

FORMS = ("parameters", "function")
STRATEGIES = ("ucb", "greedy", "random")
ROUNDS = 20
_DECAY = 0.9
_LEARNING_RATES = (1e-4, 5e-5, 1e-5)
_GRID_SHAPE = (250, 200)


@dataclass(frozen=True)
class Schedule:
    """Initial runs with α < -2, then `batch_size` candidates and some random queries per round."""

    initial_run_count: int
    batch_size: int
    initial_random_count: int

    def count_random_queries(self, round_index: int) -> int:
        return round(self.initial_random_count * _DECAY**round_index)

    def count_queries(self, rounds: int) -> list[int]:
        """The number of runs before each round, and after the last."""
        sizes = (self.batch_size + self.count_random_queries(k) for k in range(rounds))
        return list(itertools.accumulate(sizes, initial=self.initial_run_count))


SHORT_SCHEDULE = Schedule(10, 5, 4)
LONG_SCHEDULE = Schedule(50, 10, 5)
"""147 and 294 queries in 20 rounds."""


@dataclass(frozen=True)
class Method:
    """A model of the problem.

    Attributes:
        factory: From the runs to a model.
        objective: From that model to one of the integral.
        refine_maximum: Refine the best grid point by gradient ascent.
    """

    factory: Callable[[Tensor, Tensor], Model]
    objective: Callable[[Model], Model] = methodcaller("quantity", opuq.Integral())
    schedule: Schedule = SHORT_SCHEDULE
    refine_maximum: bool = True


def build_domain(quadrature: Literal["high-order", "trapezoid"] = "high-order") -> opuq.Domain:
    """Build the grid of 33 times."""
    return opuq.Domain.grid(
        problem.get_times(torch.zeros((), dtype=torch.float64)), quadrature=quadrature
    )


def build_preset(name: str, form: str, strategy: str = "ucb", step_fraction: float = 1.0) -> Method:
    """Build the "default" method, or the "paper"'s with `step_fraction` of its training steps.

    Fewer steps take a learning rate that is higher in proportion.
    """
    config = opuq.ModelConfig(domain=build_domain())
    if form == "function":
        config = replace(
            config,
            input_map=problem.compute_sigmoid_acceleration,
            offset=problem.compute_initial_velocity,
        )
    if name == "default":
        return Method(partial(opuq.NLLDeepONet.from_config, config))
    layers, epochs = (
        ((40, 40, 40), 45_000) if form == "parameters" else ((40, 40, 40, 40, 50), 15_000)
    )
    config = replace(
        config,
        domain=build_domain("trapezoid"),
        network=opuq.DeepONet(layers, layers),
        uncertainty=opuq.NoUncertainty() if strategy == "greedy" else opuq.NLL.published(),
        training=opuq.Adam(
            max(1, round(epochs * step_fraction)),
            None,
            tuple(rate / step_fraction for rate in _LEARNING_RATES),
            0,
        ),
    )
    return Method(
        partial(_fit_without_warm_start, config),
        schedule=LONG_SCHEDULE if form == "parameters" else SHORT_SCHEDULE,
        refine_maximum=False,
    )


def _fit_without_warm_start(config: opuq.ModelConfig, X: Tensor, Y: Tensor) -> opuq.OperatorModel:
    """Fit from fresh weights. A campaign does not warm-start a model that is already fitted."""
    return opuq.NLLDeepONet.from_config(config, X, Y).fit(int(torch.randint(1 << 30, ())))


def build_candidate_grid(bounds: Tensor, shape: tuple[int, int] = _GRID_SHAPE) -> Tensor:
    """Build the `n x 2` points of a grid in `bounds`; 50,000 by default."""
    axes = [
        torch.linspace(lower, upper, n, dtype=bounds.dtype, device=bounds.device)
        for (lower, upper), n in zip(bounds.T.tolist(), shape, strict=True)
    ]
    return torch.cartesian_prod(*axes)


@dataclass
class Trial:
    """One optimisation. Each list has an entry before each round, and one after the last."""

    queries: list[int]
    value_error: list[float]
    location_error: list[float]
    seconds: list[float]


def run_trial(
    method: Method, strategy: str, seed: int, rounds: int = ROUNDS, device: str = "cpu"
) -> tuple[Trial, opuq.Campaign[Model]]:
    """Optimise once. The initial design and the random queries depend on `seed` alone."""
    bounds = torch.tensor(problem.BOUNDS, dtype=torch.float64, device=device)
    grid = build_candidate_grid(bounds)
    schedule = method.schedule
    generator = torch.Generator().manual_seed(seed)
    unit = torch.rand(schedule.initial_run_count, 2, generator=generator, dtype=torch.float64).to(
        device
    )
    initial_X = bounds[0] + unit * bounds.new_tensor([5.0, 6.0])
    shuffled = iter(torch.randperm(len(grid), generator=generator).tolist())

    def select_candidates(model: Model, round: opuq.Round) -> Tensor:
        random_count = schedule.count_random_queries(round) + schedule.batch_size * (
            strategy == "random"
        )
        extras = grid[list(itertools.islice(shuffled, random_count))]
        if strategy == "random":
            return extras
        objective = method.objective(model)
        decay = _DECAY**round
        acq_function: AcquisitionFunction = PosteriorMean(objective)
        if strategy == "ucb":
            acq_function = UpperConfidenceBound(objective, beta=(2 * decay) ** 2)
        return torch.cat(
            [opuq.optimize_acqf_spaced(acq_function, schedule.batch_size, grid, decay)[0], extras]
        )

    start_time = time.perf_counter()
    goal = opuq.Maximize(opuq.Integral(), bounds)
    campaign = opuq.Campaign(goal, model=method.factory, acquisition=select_candidates, seed=seed)
    campaign.tell(initial_X, problem.velocity(initial_X))
    trial = Trial(schedule.count_queries(rounds), [], [], [])
    for budget in trial.queries:
        campaign.run(problem.velocity, budget, progress=False)
        location, value = _find_predicted_maximum(method, campaign, grid, bounds)
        trial.value_error.append(abs(value - problem.MAXIMUM))
        trial.location_error.append(
            float((location - location.new_tensor(problem.MAXIMIZER)).norm())
        )
        trial.seconds.append(time.perf_counter() - start_time)
    return trial, campaign


def _find_predicted_maximum(
    method: Method, campaign: opuq.Campaign[Model], grid: Tensor, bounds: Tensor
) -> tuple[Tensor, float]:
    mean = PosteriorMean(method.objective(campaign.model))
    if method.refine_maximum:
        coarse = torch.cat([grid.view(*_GRID_SHAPE, 2)[::5, ::5].flatten(0, 1), campaign.X])
        grid = refine_candidates(
            mean,
            coarse[evaluate_acquisition(mean, coarse).topk(3).indices],
            as_search_space(bounds),
        )
    value, index = evaluate_acquisition(mean, grid).max(0)
    return grid[index], float(value)
