"""Check that a device agrees with the CPU, and that saved models move between them."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.benchmarks.study import Study
from botorch_opuq.problems.burgers import Burgers

_TOLERANCE = 1e-4


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.set_defaults(device="cuda")


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = [
        {
            "model": model_class.__name__,
            "check": name,
            "value": value,
            "limit": limit,
            "passed": value <= limit,
        }
        for model_class in (opuq.NLLDeepONet, opuq.NLLFNO)
        for name, value, limit in _run_checks(model_class, study.device, study.seeds[0])
    ]
    study.write_report(rows)
    if not all(row["passed"] for row in rows):
        raise SystemExit(f"{study.device} does not agree with the CPU.")


def _run_checks(
    model_class: type[opuq.NLLDeepONet | opuq.NLLFNO], device: str, seed: int
) -> Iterator[tuple[str, float, float]]:
    """Yield each check's name, value and limit. Fits differ, since each device has its own RNG."""
    problem = Burgers(32)
    X = problem.inputs(problem.sample(164, seed))
    Y = problem.solve(X)
    errors = []
    for source_device, target_device in [("cpu", device), (device, "cpu")]:
        training = opuq.Adam(20) if model_class is opuq.NLLFNO else None
        training_data = X[100:].to(source_device), Y[100:].to(source_device)
        model = model_class(
            *training_data, input_domain=problem.input_domain, training=training
        ).fit(seed)
        errors.append(opuq.diagnose(model, X[:100], Y[:100]).relative_l2)
        with tempfile.TemporaryDirectory() as directory:
            model.save(path := Path(directory, "model"))
            loaded_model = opuq.load(path, device=target_device)
        pairs = zip(
            _compute_outputs(model, X[:100].to(source_device)),
            _compute_outputs(loaded_model, X[:100].to(target_device)),
            strict=True,
        )
        difference = max(float((a.cpu() - b.cpu()).norm() / a.norm().cpu()) for a, b in pairs)
        yield f"saved on {source_device}, loaded on {target_device}", difference, _TOLERANCE
    yield f"error of a fit on {device} / on the CPU", errors[1] / errors[0], 2.0


def _compute_outputs(model: opuq.OperatorModel, X: Tensor) -> list[Tensor]:
    posterior = model.quantity(opuq.Integral(), opuq.Variance()).posterior(X.flatten(1)[:, None])
    results = [*model.predict(X), posterior.mean, posterior.variance]
    if any(result.device != X.device for result in results):
        raise SystemExit(f"A model on {X.device} gave a result on another device.")
    opuq.select_pool(model, X, 4)
    return results
