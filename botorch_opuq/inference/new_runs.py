"""Conversion of runs that a model was not trained on to its flat values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from botorch_opuq.data.dataset import FieldDataset, check_run_counts, parse_run_results
from botorch_opuq.data.flat_outputs import FlatOutputs, flatten_new_runs
from botorch_opuq.inference.prediction import predict_mean_values
from botorch_opuq.inference.predictor import FieldPredictor


class NewRuns(NamedTuple):
    """Runs to condition on.

    Attributes:
        X: `batch x k x d` inputs.
        values: `fantasies x batch x k x m` values, NaN where unobserved.
        noise_variances: Variances that broadcast to `values`, or None for the model's own.
        error_variances: The `k x m` variances of any interpolation error.
    """

    X: Tensor
    values: Tensor
    noise_variances: Tensor | None
    error_variances: Tensor | None


def flatten_runs(predictor: FieldPredictor, X: Any, Y: Any) -> FlatOutputs:
    """Align results with the training data, and interpolate them onto the model's nodes.

    Args:
        predictor: The fitted model.
        X: `n` inputs, in any form of `train_X`.
        Y: Their results, in any form of `train_Y`.
    """
    data = predictor.data
    inputs = data.parse_inputs(X).detach().reshape(-1, data.X.shape[1])
    results = parse_run_results(Y, X)
    check_run_counts(len(inputs), len(results))
    dataset = FieldDataset(inputs, results, None, data.output_schema)
    return flatten_new_runs(
        dataset, data.output_layout, lambda: predict_mean_values(predictor, inputs)
    )


def parse_new_runs(predictor: FieldPredictor, X: Any, Y: Any, noise: Tensor | None) -> NewRuns:
    """Parse the arguments of `condition_on_observations`. Tensors keep their autograd graphs."""
    inputs = X if isinstance(X, Tensor) else torch.atleast_2d(predictor.data.parse_inputs(X))
    run_count = inputs.shape[-2]
    layout = predictor.output_layout
    error_variances = None
    if isinstance(Y, Tensor) and not Y.is_complex() and Y.shape[-2:] == (run_count, layout.size):
        values = Y
    elif isinstance(Y, Tensor) and layout.is_plain:
        shape = layout.layout.validate_and_flatten_rows(torch.zeros_like(Y), "Y").shape
        values = layout.layout.drop_masked_values(Y.reshape(shape))
    else:
        outputs = flatten_runs(predictor, X, Y)
        values = outputs.values
        error_variances = outputs.error_variances
    if values.shape[-2:-1] != (run_count,) or not bool(values.isfinite().any(-1).all()):
        raise ValueError(
            f"Expected Y to hold one result with a finite value for each of the {run_count} "
            f"inputs, got values of shape {tuple(values.shape)}, of which "
            f"{int((~values.isfinite()).sum())} are not finite. Drop the failed runs."
        )
    return NewRuns(inputs, values, noise, error_variances)
