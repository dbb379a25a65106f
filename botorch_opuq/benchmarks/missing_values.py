"""Accuracy, coverage and fitting time with missing values, relative to complete data."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.benchmarks.arguments import add_choices, build_integer_parser
from botorch_opuq.benchmarks.study import Study, compute_median, measure_minimum_time
from botorch_opuq.utils.seeding import derive_seed

_STEP_COUNT = 81
_TEST_RUN_COUNT = 500
_MISSING_FRACTION = 0.1
_TRUNCATED_FRACTION = 0.2
_TRUNCATION_RANGE = (0.3, 0.9)
_FLAGGED_PERIOD = 41
_FLAGGED_VARIANCE = 1e6


class ODEProblem(NamedTuple):
    """An initial value problem whose states are the channels of the output.

    Attributes:
        compute_rates: Maps `c x n` states and `d x n` parameters to the `c` rates.
        initial_state: The `c` initial values.
        end_time: The end of the interval.
        bounds: The lower and the upper bounds of the `d` parameters.
    """

    compute_rates: Callable[[np.ndarray, np.ndarray], list[np.ndarray]]
    initial_state: tuple[float, ...]
    end_time: float
    bounds: tuple[tuple[float, ...], tuple[float, ...]]

    def simulate_runs(self, unit_inputs: np.ndarray) -> np.ndarray:
        """Solve for `n x d` inputs in the unit cube, and return the `n x c x steps` states."""
        lower, upper = np.array(self.bounds)
        parameters = (lower + (upper - lower) * unit_inputs).T
        shape = (len(self.initial_state), len(unit_inputs))
        solution = solve_ivp(
            lambda _, state: np.concatenate(self.compute_rates(state.reshape(shape), parameters)),
            (0, self.end_time),
            np.repeat(self.initial_state, shape[1]),
            method="DOP853",
            t_eval=np.linspace(0, self.end_time, _STEP_COUNT),
            rtol=1e-11,
            atol=1e-12,
        )
        return solution.y.reshape(*shape, -1).swapaxes(0, 1)


PROBLEMS = {
    "duffing": ODEProblem(
        lambda y, p: [y[1], -p[0] * y[1] - p[1] * y[0] - p[2] * y[0] ** 3],
        (1.0, 0.0),
        8.0,
        ((0.2, 1.0, 0.0), (0.8, 2.0, 1.0)),
    ),
    "lotka-volterra": ODEProblem(
        lambda y, p: [y[0] * (p[0] - p[1] * y[1]), y[1] * (p[2] * y[0] - p[3])],
        (2.0, 1.0),
        6.0,
        ((0.8,) * 4, (1.2,) * 4),
    ),
    "sir": ODEProblem(
        lambda y, p: [-p[0] * y[0] * y[1], p[0] * y[0] * y[1] - p[1] * y[1]],
        (0.98, 0.02),
        20.0,
        ((0.5, 0.1), (1.0, 0.3)),
    ),
}
CASES = ("random-values", "random-ends", "region-ends", "flagged")


@dataclass
class Measurement:
    """One fit. `gap_coverage` is that of the values that the nearest training run lacks."""

    error: float
    coverage: float
    gap_coverage: float
    seconds: float


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_choices(parser, "--problem", PROBLEMS)
    add_choices(parser, "--case", CASES)
    parser.add_argument(
        "--runs", type=build_integer_parser(2), nargs="+", default=[50], help="training set sizes"
    )


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = []
    raw_results = {}
    for name in options.problem:
        for run_count in options.runs:
            label = f"{name}-{run_count}"
            cases = ["complete", *options.case]
            trials = study.run_trials(
                partial(_run_trial, name, run_count, cases, study.device), label
            )
            raw_results[label] = trials
            rows += [{"study": label, **_summarize_case(trials, case)} for case in cases]
    study.write_report(rows, raw_results)


def _summarize_case(trials: list[dict[str, Measurement]], case: str) -> dict[str, object]:
    """Medians over the trials. The ratios are to complete data with the same seed."""
    pairs = [(trial[case], trial["complete"]) for trial in trials]
    return {
        "case": case,
        "L2": compute_median(item.error for item, _ in pairs),
        "error ratio": compute_median(item.error / complete.error for item, complete in pairs),
        "2σ %": 100 * compute_median(item.coverage for item, _ in pairs),
        "2σ % in gaps": 100 * compute_median(item.gap_coverage for item, _ in pairs),
        "seconds": compute_median(item.seconds for item, _ in pairs),
        "time ratio": compute_median(item.seconds / complete.seconds for item, complete in pairs),
    }


def _run_trial(
    name: str, run_count: int, cases: list[str], device: str, seed: int
) -> dict[str, Measurement]:
    """Fit the default model once per case, on the same runs."""
    problem = PROBLEMS[name]
    engine = torch.quasirandom.SobolEngine(len(problem.bounds[0]), scramble=True, seed=seed)
    generator = np.random.default_rng(derive_seed(seed, 0))
    X = engine.draw(run_count, dtype=torch.float64).numpy()
    test_X = generator.random((_TEST_RUN_COUNT, X.shape[1]))
    Y = problem.simulate_runs(X)
    test_Y = problem.simulate_runs(test_X)
    nearest_runs = np.linalg.norm(test_X[:, None] - X, axis=2).argmin(1)
    domain = opuq.Domain.grid(np.linspace(0, problem.end_time, _STEP_COUNT))
    to_tensor = partial(torch.tensor, device=device)
    measurements = {}
    for case in cases:
        generator = np.random.default_rng(derive_seed(seed, 1))
        is_missing = _sample_missing_values(case, X, Y.shape, generator)
        values = np.where(is_missing, np.nan, Y)
        variances = None
        if case == "flagged":
            variances = to_tensor(is_missing * _FLAGGED_VARIANCE)
            values = Y + is_missing * generator.standard_normal(Y.shape)
        model = opuq.NLLDeepONet(to_tensor(X), to_tensor(values), variances, domain=domain)
        seconds = measure_minimum_time(partial(model.fit, seed), 1)
        mean, std = model.predict(to_tensor(test_X))
        is_in_gap = to_tensor(is_missing[nearest_runs])
        measurements[case] = _measure_errors(mean, std, to_tensor(test_Y), is_in_gap, seconds)
    return measurements


def _sample_missing_values(
    case: str, X: np.ndarray, shape: tuple[int, ...], generator: np.random.Generator
) -> np.ndarray:
    """Return the `n x c x steps` flags of the values that `case` removes or flags."""
    if case in ("random-ends", "region-ends"):
        order = generator.permutation(len(X)) if case == "random-ends" else np.argsort(-X[:, 0])
        rows = order[: max(1, round(_TRUNCATED_FRACTION * len(X)))]
        ends = np.full(len(X), np.inf)
        ends[rows] = generator.uniform(*_TRUNCATION_RANGE, len(rows))
        return np.broadcast_to(np.linspace(0, 1, _STEP_COUNT) > ends[:, None, None], shape)
    fractions = {"complete": 0, "random-values": _MISSING_FRACTION, "flagged": 1 / _FLAGGED_PERIOD}
    return generator.random(shape) < fractions[case]


def _measure_errors(
    mean: Tensor, std: Tensor, test_Y: Tensor, is_in_gap: Tensor, seconds: float
) -> Measurement:
    """Summarise `n x c x steps` predictions. The initial state is known, so it is excluded."""
    errors = (mean - test_Y)[..., 1:]
    relative_errors = errors.norm(dim=2) / test_Y[..., 1:].norm(dim=2)
    is_covered = (errors.abs() <= 2 * std[..., 1:]).double()
    gap_coverage = is_covered[is_in_gap[..., 1:]].mean()
    return Measurement(
        float(relative_errors.mean()), float(is_covered.mean()), float(gap_coverage), seconds
    )
