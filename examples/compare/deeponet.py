"""NLL-DeepONet against DeepXDE's DeepONet and POD-DeepONet, and a GP per output.

pip install deepxde
python examples/compare/deeponet.py burgers --runs 300

Each network of DeepXDE trains for a multiple of the time that ours took. If its error is still
higher, ours is more than that many times faster to the same error.
"""

import math
import os
import time
from functools import partial

import torch
from peers import fit_gp

import botorch_opuq as opuq
from botorch_opuq.benchmarks import cli
from botorch_opuq.benchmarks.arguments import build_integer_parser
from botorch_opuq.benchmarks.pools.protocols import PROTOCOLS
from botorch_opuq.benchmarks.study import compute_median, measure_minimum_time

os.environ["DDE_BACKEND"] = "pytorch"
from deepxde.nn import DeepONetCartesianProd, PODDeepONet

WIDTH = 128
MODE_COUNT = 64
TEST_COUNT = 200


def fit_deepxde_predictor(pod, X, Y, coords, seconds):
    """Standardised data, the relative loss, fused Adam, and a cosine schedule over `seconds`."""
    start_time = time.perf_counter()
    input_center = X.mean(0)
    center = Y.mean(0)
    input_scale = (X - input_center).std()
    scale = (Y - center).std()
    branch = [X.shape[1], WIDTH, WIDTH, WIDTH]
    if pod:
        _, singular, basis = torch.svd_lowrank((Y - center) / scale, min(MODE_COUNT, *Y.shape))
        basis = basis * (singular / len(Y) ** 0.5).sqrt()
        network = PODDeepONet(basis, [*branch, basis.shape[1]], "gelu", "Glorot normal")
    else:
        trunk = [coords.shape[1], WIDTH, WIDTH, WIDTH, MODE_COUNT]
        network = DeepONetCartesianProd([*branch, MODE_COUNT], trunk, "gelu", "Glorot normal")
    network.to(X.device)
    x = (X - input_center) / input_scale
    y = (Y - center) / scale
    norms = Y.norm(dim=1) / scale
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.01, fused=True)
    while (progress := (time.perf_counter() - start_time) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 3e-3 * min(
            20 * progress, (1 + math.cos(math.pi * progress)) / 2
        )
        rows = torch.randint(len(x), (64,))
        points = slice(None) if pod or len(coords) <= 512 else torch.randint(len(coords), (512,))
        optimizer.zero_grad()
        error = network((x[rows], 3 * coords[points])) - y[rows][:, points]
        (error.norm(dim=1) / norms[rows]).mean().backward()
        optimizer.step()
    return torch.no_grad()(
        lambda X: network(((X - input_center) / input_scale, 3 * coords)) * scale + center
    )


def fit_gp_predictor(X, Y):
    """On the leading principal components of input and output, since one per value takes hours."""
    X = X.double()
    Y = Y.double()
    input_basis = torch.pca_lowrank(X, min(16, *X.shape))[2]
    output_basis = torch.pca_lowrank(Y, min(16, *Y.shape))[2]
    center = Y.mean(0)
    model = fit_gp(X @ input_basis, (Y - center) @ output_basis, 1e-6)

    @torch.no_grad()
    def predict(X):
        posterior = model.posterior((X.double() @ input_basis)[:, None])
        posterior.variance[:, 0] @ output_basis.T.square()
        return posterior.mean[:, 0] @ output_basis.T + center

    return predict


def run_trial(options, seed):
    torch.manual_seed(seed)
    problem = PROTOCOLS[options.name]["cpu"].problem()
    X = problem.inputs(problem.sample(TEST_COUNT + options.runs, seed)).float().to(options.device)
    Y = problem.solve(X)
    model = opuq.NLLDeepONet(
        X[TEST_COUNT:], Y[TEST_COUNT:], domain=problem.domain, input_domain=problem.input_domain
    )
    fit_seconds = measure_minimum_time(partial(model.fit, seed), 1)
    X = X.flatten(1)
    Y = Y.flatten(1)
    data = (X[TEST_COUNT:], Y[TEST_COUNT:])
    coords = problem.domain.to_unit(problem.domain.nodes).to(X)
    fits = {
        "NLLDeepONet": lambda: lambda X: model.predict(X).mean.flatten(1),
        "NLLDeepONet, mean alone": lambda: lambda X: model.predict_mean(X).flatten(1),
        "DeepXDE DeepONet": partial(
            fit_deepxde_predictor, False, *data, coords, options.times * fit_seconds
        ),
        "DeepXDE POD-DeepONet": partial(
            fit_deepxde_predictor, True, *data, coords, options.times * fit_seconds
        ),
    }
    if options.gp:
        fits["BoTorch GP per mode"] = partial(fit_gp_predictor, *data)
    rows = {}
    for name, fit in fits.items():
        start_time = time.perf_counter()
        predict = fit()
        seconds = fit_seconds if name.startswith("NLL") else time.perf_counter() - start_time
        errors = (predict(X[:TEST_COUNT]) - Y[:TEST_COUNT]).norm(dim=1) / Y[:TEST_COUNT].norm(dim=1)
        rows[name] = {"fit s": seconds, "error %": 100 * errors.mean().item()}
        rows[name] |= {
            f"ms for {n}": 1e3 * measure_minimum_time(partial(predict, X[:n]), 5)
            for n in (1, TEST_COUNT)
        }
    return rows


def add_arguments(parser, name):
    parser.add_argument("--runs", type=build_integer_parser(8), default=300)
    parser.add_argument(
        "--times", type=build_integer_parser(1), default=5, help="the peers' time over ours"
    )
    parser.add_argument("--gp", action="store_true", help="also fit GPs")


def run_benchmark(study, options):
    trials = study.run_trials(partial(run_trial, options), options.name)
    study.write_report(
        [
            {"method": name}
            | {key: compute_median(trial[name][key] for trial in trials) for key in row}
            for name, row in trials[0].items()
        ]
    )


if __name__ == "__main__":
    commands = dict.fromkeys(
        ["burgers", "darcy", "advection"], cli.Command(__doc__, add_arguments, run_benchmark)
    )
    cli.run_commands(commands, "results/compare")
