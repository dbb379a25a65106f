"""Disable each option of the default model in turn, on five small problems."""

import argparse
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.analysis.metrics import Metrics
from botorch_opuq.benchmarks.arguments import add_choices
from botorch_opuq.benchmarks.study import Study
from botorch_opuq.models.config import ModelOptions
from botorch_opuq.problems import environmental, two_peak
from botorch_opuq.problems.advection import Advection
from botorch_opuq.problems.burgers import Burgers

_NETWORK_OPTIONS = ("features", "linear", "rbf", "matern", "warp")
_UNCERTAINTY_OPTIONS = ("last_stage", "head", "calibrate", "modes", "noise")
_TEST_COUNT = 200


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_choices(parser, "--off", ["nothing", *_NETWORK_OPTIONS, *_UNCERTAINTY_OPTIONS])


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = []
    for option in options.off:
        trials = study.run_trials(partial(_run_trial, option, study.device), option)
        row = {"off": option}
        for name in trials[0]:
            values = np.array([trial[name] for trial in trials])
            row[name] = np.exp(np.log(values).mean()) if name.endswith("error %") else values.mean()
        rows.append(row)
    study.write_report(rows)


def _run_trial(option: str, device: str, seed: int) -> dict[str, float]:
    """Each problem's error, then means over the problems."""
    network = opuq.PODDeepONet()
    uncertainty = opuq.NLL()
    overrides: dict[str, Any] = {option: False}
    network = replace(network, **overrides) if option in _NETWORK_OPTIONS else network
    uncertainty = (
        replace(uncertainty, **overrides) if option in _UNCERTAINTY_OPTIONS else uncertainty
    )
    row = {}
    measurements = []
    for name, X, Y, noise, options in _generate_problems(seed):
        X, Y, observed = (values.to(device) for values in (X, Y, Y + noise))
        train = slice(-_TEST_COUNT)
        test = slice(-_TEST_COUNT, None)
        options["uncertainty"] = uncertainty
        start_time = time.perf_counter()
        model = opuq.NLLDeepONet(X[train], observed[train], network=network, **options).fit(seed)
        seconds = time.perf_counter() - start_time
        mean, std = model.predict(X[test])
        field_metrics = Metrics.from_predictions(
            [(Y[test].flatten(1), mean.flatten(1), std.flatten(1))]
        )
        quantity_model = model.quantity(opuq.Mean())
        posterior = quantity_model.posterior(X[test].flatten(1))
        truth = quantity_model.evaluate_quantities(Y[test].flatten(1))
        mean_metrics = Metrics.from_predictions(
            [(truth, posterior.mean, posterior.variance.sqrt())]
        )
        row[f"{name} error %"] = 100 * field_metrics.relative_l2
        measurements.append(
            [100 * field_metrics.coverage[1], field_metrics.nll, mean_metrics.nll, seconds]
        )
    names = ("2σ %", "NLL", "NLL of the mean", "seconds")
    return row | dict(zip(names, np.mean(measurements, 0), strict=True))


def _generate_problems(
    seed: int,
) -> Iterator[tuple[str, Tensor, Tensor, Tensor | float, ModelOptions]]:
    """Yield each problem's name, inputs, true fields, noise and model options."""
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(bounds: Sequence[Sequence[float]], run_count: int) -> Tensor:
        lower, upper = torch.tensor(bounds, dtype=torch.float64)
        return lower.lerp(
            upper, torch.rand(run_count + _TEST_COUNT, len(lower), generator=generator).double()
        )

    X = sample_uniform(two_peak.BOUNDS, 100)
    Y = two_peak.velocity(X)
    yield "two-peak", X, Y, 0.0, {}
    yield "noisy", X, Y, 0.2 * torch.randn(Y.shape, generator=generator), {}
    X = sample_uniform(environmental.BOUNDS, 40)
    domain = environmental.build_sensor_domain()
    yield (
        "environmental",
        X,
        environmental.compute_concentration(X, domain),
        0.0,
        {"domain": domain},
    )
    for name, problem in [("Burgers", Burgers()), ("advection", Advection((21, 14), 4))]:
        X = problem.inputs(problem.sample(100 + _TEST_COUNT, seed))
        yield (
            name,
            X,
            problem.solve(X),
            0.0,
            {"domain": problem.domain, "input_domain": problem.input_domain},
        )
