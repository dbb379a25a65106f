"""The default DeepONet on the airfoil data of mathLab's Smithers, in raw units.

python examples/compare/airfoil.py airfoil DIRECTORY --trials 5

Rows with index % 5 == 2 are held out.
"""

from functools import partial
from pathlib import Path

import numpy as np

import botorch_opuq as opuq
from botorch_opuq.benchmarks import cli
from botorch_opuq.benchmarks.study import compute_median


def run_trial(directory, seed):
    X = np.load(directory / "params.npy")
    coords = np.load(directory / "coords_airfoil.npy")
    Y = np.stack([np.load(directory / f"snapshots_{name}_airfoil.npy") for name in ("p", "wn")], 1)
    is_test = np.arange(len(X)) % 5 == 2
    domain = opuq.Domain.points(coords.T)

    def predict(fields):
        model = opuq.NLLDeepONet(X[~is_test], fields[~is_test], domain=domain).fit(seed)
        return model.predict(X[is_test]).mean.numpy()

    predictions = {
        "separate models": np.stack([predict(Y[:, 0]), predict(Y[:, 1])], 1),
        "two channels": predict(Y),
        "nearest neighbour": Y[~is_test][abs(X[is_test] - X[~is_test].T).argmin(1)],
    }
    norm = partial(np.linalg.norm, axis=2)
    return {
        name: 100 * (norm(prediction - Y[is_test]) / norm(Y[is_test])).mean(0)
        for name, prediction in predictions.items()
    }


def run_benchmark(study, options):
    trials = study.run_trials(partial(run_trial, options.directory), "airfoil")
    columns = list(enumerate(["pressure error %", "wall shear error %"]))
    study.write_report(
        [
            {"model": name}
            | {title: compute_median(trial[name][i] for trial in trials) for i, title in columns}
            for name in trials[0]
        ]
    )


if __name__ == "__main__":
    command = cli.Command(
        __doc__, lambda parser, name: parser.add_argument("directory", type=Path), run_benchmark
    )
    cli.run_commands({"airfoil": command}, "results/compare")
