"""NLL-FNO against neuraloperator's FNO: one training step, and its small Darcy data set.

python examples/compare/fno.py step
python examples/compare/fno.py darcy DIRECTORY --trials 3

DIRECTORY holds darcy_train_16.pt, darcy_test_16.pt and darcy_test_32.pt from neuraloperator.
"""

from functools import partial
from itertools import product
from pathlib import Path

import torch
from neuralop.losses import H1Loss
from neuralop.models import FNO

import botorch_opuq as opuq
from botorch_opuq.benchmarks import cli
from botorch_opuq.benchmarks.study import compute_median, measure_minimum_time
from botorch_opuq.fields.layout import Layout
from botorch_opuq.training.cuda_graphs import CUDAGraphRunner, allow_cuda_graphs

SIZES = [
    ((128,), 1, 16, 32),
    ((16, 16), 1, 6, 16),
    ((60, 40), 36, 12, 8),
    ((128, 128), 76, 16, 4),
    ((20, 20, 20), 1, 5, 4),
]


def measure_step_seconds(network, x):
    fused = not any(weight.is_complex() for weight in network.parameters())
    optimizer = torch.optim.AdamW(
        network.parameters(), fused=fused, foreach=not fused, capturable=x.is_cuda
    )

    def step(x):
        network(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return measure_minimum_time(partial(CUDAGraphRunner(step), x), 8)


def compare_steps(study, options):
    """Both have 4 layers of 32 channels, and the same modes and decoder.

    neuraloperator is timed with its default blocks, and with those reduced to ours. On CUDA, all
    are timed eagerly, and again as CUDA graphs, which `fit` uses.
    """
    rows = []
    modes = [False] if study.device == "cpu" else [False, True]
    for graphs, size in product(modes, SIZES):
        with allow_cuda_graphs(graphs):
            rows.append(
                {"grid": str(size[0]), "graphs": graphs} | measure_time_ratios(*size, study.device)
            )
    study.write_report(rows)


def measure_time_ratios(grid, output_channel_count, modes, batch, device):
    x = torch.randn(batch, 1, *grid, device=device)
    opuq_network = opuq.FNO(modes=modes).build(
        Layout((1, *grid)), Layout((output_channel_count, *grid)), sigma=False
    )
    peer = partial(FNO, (2 * modes - 1,) * len(grid), 1, output_channel_count, 32)
    reduced_peer = peer(use_channel_mlp=False, lifting_channel_ratio=0)
    opuq_seconds, default_seconds, reduced_seconds = (
        measure_step_seconds(net.to(device), x) for net in (opuq_network, peer(), reduced_peer)
    )
    forward = [
        measure_minimum_time(torch.no_grad()(partial(net, x)), 6)
        for net in (opuq_network, reduced_peer)
    ]
    return {
        "ms": 1e3 * opuq_seconds,
        "default peer / ours": default_seconds / opuq_seconds,
        "reduced peer / ours": reduced_seconds / opuq_seconds,
        "the same, predicting": forward[1] / forward[0],
    }


def fit_peer_predictor(X, Y):
    """The settings of neuraloperator's own example, with 12 modes, 32 channels and 30 epochs."""
    network = FNO((12, 12), 1, 1, 32).to(Y.device)
    loss = H1Loss(d=2)
    center = Y.mean()
    scale = Y.std()
    optimizer = torch.optim.AdamW(network.parameters(), 8e-3, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for _ in range(30):
        for rows in torch.randperm(len(X)).split(32):
            optimizer.zero_grad()
            loss(network(X[rows, None].float()), ((Y[rows] - center) / scale)[:, None]).backward()
            optimizer.step()
        schedule.step()
    return lambda x: network(x[:, None].float())[:, 0].detach() * scale + center


def fit_opuq_predictor(X, Y):
    model = opuq.NLLFNO(X, Y).fit(torch.initial_seed())
    return lambda x: model.predict(x).mean


def run_darcy_trial(fit, directory, device, seed):
    train, *tests = (
        torch.load(directory / f"darcy_{name}.pt", device, weights_only=True)
        for name in ("train_16", "test_16", "test_32")
    )
    torch.manual_seed(seed)
    fitted = []
    row = {"seconds": measure_minimum_time(lambda: fitted.append(fit(train["x"], train["y"])), 1)}
    for test in tests:
        errors = (fitted[0](test["x"]) - test["y"]).norm(dim=(1, 2)) / test["y"].norm(dim=(1, 2))
        row[f"error at {test['y'].shape[1]}"] = errors.mean().item()
    return row


def compare_darcy(study, options):
    rows = []
    for name, fit in [("NLLFNO", fit_opuq_predictor), ("neuraloperator", fit_peer_predictor)]:
        trials = study.run_trials(
            partial(run_darcy_trial, fit, options.directory, study.device), name
        )
        rows.append(
            {"method": name} | {k: compute_median(trial[k] for trial in trials) for k in trials[0]}
        )
    study.write_report(rows)


if __name__ == "__main__":
    commands = {
        "step": cli.Command(compare_steps.__doc__, lambda parser, name: None, compare_steps),
        "darcy": cli.Command(
            __doc__, lambda parser, name: parser.add_argument("directory", type=Path), compare_darcy
        ),
    }
    cli.run_commands(commands, "results/compare")
