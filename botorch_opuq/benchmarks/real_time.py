"""Inference on about 12,800 points of a disk: cached, uncached and point by point."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.benchmarks.arguments import build_integer_parser
from botorch_opuq.benchmarks.study import Study, measure_minimum_time
from botorch_opuq.networks.deeponet import DeepONetModule
from botorch_opuq.problems.elliptic import Elliptic

_BATCH_SIZE = 64


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "--size", type=build_integer_parser(8), default=129, help="grid points per axis"
    )


@torch.no_grad()
def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    problem = Elliptic(disk=True, size=options.size)
    X, Y = (item.float().to(study.device) for item in problem.draw(256, 0.25, study.seeds[0]))
    published_model = opuq.NLLDeepONet(
        X,
        Y,
        domain=problem.domain,
        training=opuq.Adam(1),
        network=opuq.DeepONet.published(),
        uncertainty=opuq.NLL.published(),
    ).fit()
    default_model = opuq.NLLDeepONet(X, Y, domain=problem.domain).fit()
    (network,) = (item for item in published_model.modules() if isinstance(item, DeepONetModule))
    points = problem.domain.nodes.to(study.device)
    x = X[:1] / X.std()

    def evaluate_pointwise() -> tuple[Tensor, ...]:
        return network.evaluate_at(x.expand(len(points), -1).contiguous(), points[:, None])

    program = published_model.export().module()
    functions: dict[str, Callable[[], object]] = {
        "network, branch and trunk for each point": evaluate_pointwise,
        "network, one branch pass and the trunk": partial(network.evaluate_at, x, points),
        "network, cached": partial(network, x),
        "predict": partial(published_model.predict, X[:1]),
        "exported program": partial(program, X[:1]),
        "predict, default DeepONet": partial(default_model.predict, X[:1]),
    }
    times = {name: measure_minimum_time(function, 20) for name, function in functions.items()}
    for name, model in [("predict", published_model), ("predict, default DeepONet", default_model)]:
        times[f"{name}, per input of {_BATCH_SIZE}"] = (
            measure_minimum_time(partial(model.predict, X[:_BATCH_SIZE]), 10) / _BATCH_SIZE
        )
    naive_seconds, uncached_seconds, *_ = times.values()
    difference = (network(x)[0] - evaluate_pointwise()[0].T).abs().max() / network(x)[0].abs().max()
    print(f"{len(points):,} points; cached and pointwise differ by {difference:.1e} of the maximum")
    study.write_report(
        [
            {
                "form": name,
                "ms": 1e3 * seconds,
                "naive / this": naive_seconds / seconds,
                "uncached / this": uncached_seconds / seconds,
            }
            for name, seconds in times.items()
        ]
    )
