"""Check σ on held-out inputs of the two-peak problem, pooled over the seeds."""

import argparse
from functools import partial

import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.analysis.metrics import Metrics
from botorch_opuq.benchmarks.arguments import add_choices, build_integer_parser
from botorch_opuq.benchmarks.study import Study, compute_median
from botorch_opuq.benchmarks.two_peak.trial import FORMS, build_preset
from botorch_opuq.problems import two_peak as problem

_TEST_COUNT = 500
_DIFFERENCE_INDICES = (10, 22)


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_choices(parser, "--form", FORMS)
    parser.add_argument(
        "--runs", type=build_integer_parser(2), nargs="+", default=[30, 100, 300], help="sizes"
    )


def run_benchmark(study: Study, options: argparse.Namespace) -> None:
    rows = []
    for form in options.form:
        for run_count in options.runs:
            results = study.run_trials(
                partial(_run_trial, form, run_count, study.device), f"{form} {run_count}"
            )
            row = {"input": form, "runs": run_count}
            for name in results[0][0]:
                metrics = Metrics.from_predictions(predictions[name] for predictions, _ in results)
                row |= {f"{name}: 2σ %": 100 * metrics.coverage[1], f"{name}: NLL": metrics.nll}
            rows.append(row | {"unseen σ / seen σ": compute_median(ratio for _, ratio in results)})
    study.write_report(rows)


def _run_trial(
    form: str, run_count: int, device: str, seed: int
) -> tuple[dict[str, tuple[Tensor, Tensor, Tensor]], float]:
    """Truth, mean and σ of each output; and the ratio of σ outside to inside a half box."""
    generator = torch.Generator().manual_seed(seed)
    lower, upper = torch.tensor(problem.BOUNDS, dtype=torch.float64, device=device)
    unit = torch.rand(run_count + _TEST_COUNT, 2, generator=generator, dtype=torch.float64).to(
        device
    )
    X, test_X = lower.lerp(upper, unit).split([run_count, _TEST_COUNT])
    factory = build_preset("default", form).factory
    Y = problem.velocity(test_X)

    def fit_model(inputs: Tensor) -> opuq.OperatorModel:
        model = factory(inputs, problem.velocity(inputs))
        assert isinstance(model, opuq.OperatorModel)
        return model.fit(seed)

    model = fit_model(X)
    integral = model.quantity(opuq.Integral())
    weights = torch.zeros_like(Y[0])
    weights[_DIFFERENCE_INDICES[0]] = 1
    weights[_DIFFERENCE_INDICES[1]] = -1
    difference = ScalarizedPosteriorTransform(weights)
    predictions = {"field": (Y, *model.predict(test_X))}
    for name, posterior, truth in [
        ("integral", integral.posterior(test_X), integral.evaluate_quantities(Y)),
        (
            "difference",
            model.posterior(test_X, posterior_transform=difference),
            Y @ weights[:, None],
        ),
    ]:
        predictions[name] = truth, posterior.mean, posterior.variance.sqrt()
    X = lower.lerp(upper, unit[:run_count] * unit.new_tensor([0.5, 1]))
    std = fit_model(X).predict(test_X).std.mean(1)
    is_extrapolation = unit[run_count:, 0] > 0.5
    return predictions, float(std[is_extrapolation].median() / std[~is_extrapolation].median())
