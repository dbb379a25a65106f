"""Ten DeepONets of one size, with q basis functions and n values at a fixed q/√n or q/n^(2/3)."""

import argparse
from functools import partial

import numpy as np
import torch
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.analysis.plots import create_subplots
from botorch_opuq.benchmarks.arguments import build_integer_parser
from botorch_opuq.benchmarks.study import Study, compute_median
from botorch_opuq.fields.layout import Layout
from botorch_opuq.problems.reaction import Reaction
from botorch_opuq.utils.seeding import fork_seeded_rng

_SCALING_EXPONENTS = {"q/√n": 2.0, "q/n^(2/3)": 1.5}
_BASIS_SIZES = range(5, 55, 5)
_PARAMETER_COUNT = 18_010
_POINTS_PER_RUN = 100
_BATCH_SIZE = 10


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "--length", type=float, nargs="+", default=[1e-3, 0.2], help="of the source"
    )
    parser.add_argument(
        "--epochs", type=build_integer_parser(1), default=200, help="passes over the values"
    )
    parser.add_argument(
        "--first", type=build_integer_parser(_POINTS_PER_RUN), default=10_000, help="n at q = 5"
    )


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = []
    raw_results = {}
    figure, axes = create_subplots(1, len(options.length))
    for length, ax in zip(options.length, axes[0], strict=True):
        for law, exponent in _SCALING_EXPONENTS.items():
            sizes = [round(options.first * (q / _BASIS_SIZES[0]) ** exponent) for q in _BASIS_SIZES]
            functions = (
                partial(_run_trial, length, q, n, options.epochs, study.device)
                for q, n in zip(_BASIS_SIZES, sizes, strict=True)
            )
            losses = [compute_median(study.run_trials(function, law)) for function in functions]
            increase_count = int((np.diff(losses) > 0).sum())
            row = {
                "length": length,
                "fixed": law,
                "monotonic": not increase_count,
                "increases": increase_count,
            }
            rows.append(
                row | {f"q={q}": loss for q, loss in zip(_BASIS_SIZES, losses, strict=True)}
            )
            raw_results[f"{length} {law}"] = {"n": sizes, "loss": losses}
            ax.semilogy(_BASIS_SIZES, losses, "o-", label=f"fixed {law}")
        ax.set(xlabel="q", ylabel="training loss", title=f"length scale {length:g}")
        ax.legend(fontsize="small")
    study.save_figure(figure, "losses")
    study.write_report(rows, raw_results)


def _run_trial(length: float, q: int, n: int, epochs: int, device: str, seed: int) -> float:
    """The final mean squared error on the `n` training values, 100 of each solution."""
    problem = Reaction(length)
    sources = problem.inputs(problem.sample(n // _POINTS_PER_RUN, seed)).float()
    nodes = problem.domain.nodes
    network_config = opuq.size_deeponet(q, _PARAMETER_COUNT, inputs=sources.shape[1], dim=2)
    with fork_seeded_rng(seed, torch.device(device)):
        index = torch.randint(len(nodes), (len(sources), _POINTS_PER_RUN))
        values = problem.solve(sources).flatten(1).gather(1, index).to(device)
        sources = sources.to(device)
        points = nodes[index].to(device)
        layouts = Layout(problem.input_shape), Layout(problem.domain.shape, problem.domain)
        network = network_config.build(*layouts, sigma=False).float().to(device)

        def compute_loss(rows: Tensor) -> Tensor:
            return (
                (network.evaluate_at(sources[rows], points[rows])[0] - values[rows]).square().mean()
            )

        rows = torch.arange(len(sources), device=device)
        opuq.Adam(epochs, _BATCH_SIZE, rate=(1e-3,), decay=0).minimize_loss(
            network.parameters(), compute_loss, rows
        )
    return float(compute_loss(rows))
