"""One active-learning campaign, evaluated on held-out runs after every round."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.analysis.holdout_predictions import iterate_holdout_predictions
from botorch_opuq.analysis.metrics import Metrics
from botorch_opuq.benchmarks.pools.protocols import StudyProtocol
from botorch_opuq.problems.base import PoolProblem
from botorch_opuq.utils.seeding import derive_seed

WHOLE_POOL = "whole-pool"


@dataclass
class Trial:
    """Each list has an entry per fit. `seconds` excludes the evaluation."""

    run_counts: list[int]
    metrics: list[Metrics]
    seconds: float


class _LazyInputFunctions:
    """Input functions computed on access, so that a large pool needs no memory."""

    def __init__(self, problem: PoolProblem, parameters: Tensor) -> None:
        self.problem = problem
        self.parameters = parameters

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, rows: slice) -> Tensor:
        return self.problem.inputs(self.parameters[rows]).float()


def run_trial(
    protocol: StudyProtocol,
    model: Callable[..., opuq.OperatorModel],
    rule: str,
    device: str,
    seed: int,
) -> tuple[Trial, np.ndarray]:
    """Return the trial, and the `3 x *shape` truth, mean and σ of a held-out run, NaN where masked.

    The pool, the initial design and the held-out runs depend on `seed` alone.
    """
    problem = protocol.problem()
    pool = _LazyInputFunctions(
        problem, problem.sample(protocol.pool_size, derive_seed(seed, 0)).to(device)
    )
    test_X = _LazyInputFunctions(
        problem, problem.sample(protocol.test_count, derive_seed(seed, 1)).to(device)
    )[:]
    test_Y = problem.solve(test_X)
    if rule == WHOLE_POOL:
        protocol = replace(protocol, budget=protocol.pool_size, rounds=0)
        rule = "random"
    goal = opuq.Learn(pool, rule=rule, input_domain=problem.input_domain)  # type: ignore[arg-type]
    trial = Trial(protocol.run_counts, [], 0.0)
    campaign = opuq.Campaign(
        goal, domain=problem.domain, model=model, n_initial=trial.run_counts[0], seed=seed
    )
    for previous_count, run_count in zip([0, *trial.run_counts], trial.run_counts, strict=False):
        start_time = time.perf_counter()
        fitted_model = campaign.run(
            problem.solve, run_count, q=run_count - previous_count, progress=False
        ).model
        trial.seconds += time.perf_counter() - start_time
        trial.metrics.append(
            Metrics.from_predictions(
                iterate_holdout_predictions(fitted_model, test_X, test_Y, observation_noise=False)
            )
        )
        example = torch.cat([test_Y[:1], *fitted_model.predict(test_X[:1])]).cpu()
        del fitted_model
    if problem.domain.mask is not None:
        example = example.where(problem.domain.mask, torch.nan)
    return trial, example.numpy()
