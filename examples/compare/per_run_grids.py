"""The cost of per-run grids, against the same runs on a common grid.

python examples/compare/per_run_grids.py per-run-grids DATA_DIRECTORY --trials 3

DATA_DIRECTORY holds cu_flyer/cu_flyer.npz and holed_poisson/holed_poisson.npz. The error is the
RMSE over the test runs' standard deviation. The time is the CPU time of construction and fit.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp

import botorch_opuq as opuq
from botorch_opuq.benchmarks import cli
from botorch_opuq.benchmarks.study import compute_median


def measure_model(seed, X, Y, test_X, test_Y, at=None, **options):
    start = time.process_time()
    model = opuq.NLLDeepONet(X, Y, **options).fit(seed)
    seconds = time.process_time() - start
    prediction = model.predict(test_X, at=at)
    mean, std = (np.stack([np.asarray(row) for row in rows]) for rows in prediction)
    return {
        "error %": 100 * np.sqrt(np.mean((mean - test_Y) ** 2) / test_Y.var(0).mean()),
        "2 sigma coverage %": 100 * np.mean(abs(mean - test_Y) <= 2 * std),
        "fit seconds": seconds,
    }


def compare_curves(seed, X, Y, fields, times, test_X, test_Y):
    measure = partial(measure_model, seed, X, test_X=test_X, test_Y=test_Y)
    domain = opuq.Domain.grid(times)
    return {
        "common grid": measure(Y, domain=domain),
        "own grids": measure(fields, at=times),
        "own grids, given domain": measure(fields, domain=domain),
    }


def run_cu_flyer(directory, seed):
    data = dict(np.load(directory / "cu_flyer" / "cu_flyer.npz"))
    offsets = data["train_native_offsets"][1:101]
    columns = (np.split(data[f"train_native_{name}"], offsets)[:-1] for name in ("Y", "time"))
    fields = list(map(opuq.Field, *columns))
    X, Y = (data[name][:100] for name in ("train_X", "train_Y"))
    times = data["coordinates"][:, 0]
    return compare_curves(seed, X, Y, fields, times, data["test_X"], data["test_Y"])


def solve_oscillator(x, end):
    def compute_rates(time, state):
        position, velocity = state
        force = (1 + x[0]) * position + 0.5 * x[1] * position**3
        return velocity, -force - (0.1 + 0.4 * x[2]) * velocity

    return solve_ivp(compute_rates, (0, end), [1, 0], rtol=1e-6, atol=1e-9, dense_output=True)


def run_oscillator(directory, seed):
    """A damped Duffing oscillator with adaptive steps. Every fifth run ends early."""
    rng = np.random.default_rng(seed)
    X = rng.random((160, 3))
    times = np.linspace(0, 10, 200)
    Y = np.array([solve_oscillator(x, 10).sol(times)[0] for x in X])
    ends = np.where(np.arange(60) % 5 == 0, rng.uniform(3, 9, 60), 10)
    fields = [opuq.Field(run.y[0], run.t) for run in map(solve_oscillator, X, ends)]
    return compare_curves(seed, X[:60], Y[:60], fields, times, X[60:], Y[60:])


def run_holed_poisson(directory, seed):
    """Each run's nodes are shuffled, and thinned by a different 10%."""
    data = dict(np.load(directory / "holed_poisson" / "holed_poisson.npz"))
    rng = np.random.default_rng(seed)
    fields = []
    for values, nodes in zip(data["train_Y"], data["train_coordinates"], strict=True):
        kept = rng.permutation(len(values))[: round(0.9 * len(values))]
        fields.append(opuq.Field(values[kept], nodes[kept]))
    measure = partial(
        measure_model, seed, data["train_X"], test_X=data["test_X"], test_Y=data["test_Y"]
    )
    return {
        "common grid": measure(data["train_Y"]),
        "own grids": measure(fields, at=list(data["test_coordinates"])),
    }


PROBLEMS = {
    "cu_flyer": run_cu_flyer,
    "oscillator": run_oscillator,
    "holed_poisson": run_holed_poisson,
}


def run_benchmark(study, options):
    rows = []
    for problem, run_trial in PROBLEMS.items():
        trials = study.run_trials(partial(run_trial, options.directory), problem)
        for name, metrics in trials[0].items():
            medians = {key: compute_median(trial[name][key] for trial in trials) for key in metrics}
            rows.append({"problem": problem, "runs": name} | medians)
    study.write_report(rows)


if __name__ == "__main__":
    command = cli.Command(
        __doc__, lambda parser, name: parser.add_argument("directory", type=Path), run_benchmark
    )
    cli.run_commands({"per-run-grids": command}, "results/compare")
