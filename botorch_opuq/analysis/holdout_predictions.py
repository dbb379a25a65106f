"""Chunked predictions of any BoTorch model on held-out runs, at the runs' own points."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from botorch_opuq.analysis.metrics import PredictionChunk, concatenate_outputs
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.observation import Observation
from botorch_opuq.fields.output_layout import OutputBlock, OutputLayout
from botorch_opuq.fields.output_schema import OutputSchema
from botorch_opuq.fields.results import ArrayResults, RunResult, parse_results
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.models.quantity_model import QuantityModel
from botorch_opuq.surrogates.uncertainty import NLL
from botorch_opuq.training.likelihoods import GAUSSIAN, Likelihood
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.validation import ArrayLike, as_tensor

# Empirical estimate of the memory that one input needs, in tensor elements. It sets the chunk size.
_BASE_ELEMENTS_PER_INPUT = 4096
_OUTPUTS_PER_ELEMENT = 4


def get_output_layout(model: Model) -> OutputLayout:
    """Get the layout of the outputs of `model`, which may be any BoTorch model."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected `model` to be a BoTorch Model, got {type(model).__name__}.")
    if isinstance(model, OperatorModel):
        return model.output_layout
    return OutputLayout.from_layout(Layout((model.num_outputs,)))


def parse_model_inputs(model: Model, X: Any, input_size: int | None = None) -> Tensor:
    """Convert inputs to the `... x d` tensor that `posterior` takes.

    Args:
        model: Any BoTorch model.
        X: Inputs in the form of the training inputs. Labels are aligned if the model has any.
        input_size: `d`, for a model that declares no input layout. By default, `X` has one row per
            input.
    """
    field_model = model.field_model if isinstance(model, QuantityModel) else model
    if isinstance(field_model, OperatorModel):
        return field_model.parse_inputs(X)
    X = as_tensor(X, "X")
    shape = (input_size,) if input_size else tuple(X.shape[1:]) or (1,)
    return Layout(shape).validate_and_flatten_rows(X, "X")


def get_model_likelihood(model: Model) -> Likelihood:
    """Get the distribution of the errors of `model` in units of σ; Gaussian unless configured."""
    if isinstance(model, OperatorModel) and isinstance(model.uncertainty, NLL):
        return model.uncertainty.distribution
    return GAUSSIAN


@torch.no_grad()
def iterate_marginals(
    model: Model, X: Tensor, *, observation_noise: bool
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Predict the marginal moments in chunks of inputs.

    Args:
        model: Any BoTorch model without a batch shape.
        X: `n x d` inputs.
        observation_noise: Whether the standard deviation includes the observation noise.

    Yields:
        A slice of the rows of `X`, and their `chunk_size x m` means and standard deviations.
    """
    elements_per_input = model.num_outputs // _OUTPUTS_PER_ELEMENT + _BASE_ELEMENTS_PER_INPUT
    for rows in iterate_chunks(len(X), elements_per_input):
        if isinstance(model, OperatorModel):
            mean, std = model.predict_values(X[rows], observation_noise=observation_noise)
        else:
            # The base class `Posterior` does not declare `mean` and `variance`.
            posterior = cast(
                GPyTorchPosterior,
                model.posterior(X[rows, None], observation_noise=observation_noise),
            )
            mean = posterior.mean[..., 0, :]
            std = posterior.variance[..., 0, :].sqrt()
        if mean.ndim != 2:
            raise ValueError(
                f"Expected `model` to have no batch shape, got {tuple(mean.shape[:-2])}. Pass a "
                "single model."
            )
        yield rows, mean, std


class HoldoutRuns:
    """Held-out runs, in a form that can be compared with a model's predictions.

    Args:
        model: Any BoTorch model without a batch shape.
        X: `n` inputs, in any form of the training inputs.
        Y: Their `n` results, in any form of the training results. NaN means unobserved.

    Attributes:
        inputs: `n x d` inputs.
        own_point_names: The outputs for which each run has its own points.
    """

    def __init__(self, model: Model, X: Any, Y: Any) -> None:
        self.model = model
        self.layout = get_output_layout(model)
        self.inputs = torch.atleast_2d(parse_model_inputs(model, X)).flatten(0, -2)
        self.own_point_names: list[str] = []
        self._results: Tensor | list[RunResult]
        results = parse_results(Y, X) if isinstance(model, OperatorModel) else None
        if results is None:
            self._results = flatten_with_gaps(Y, self.layout.layout)
        elif isinstance(results, ArrayResults) and self.layout.is_plain:
            self._results = flatten_with_gaps(results.array, self.layout.layout)
        else:
            self._results = align_results(cast(OperatorModel, model), results)
            outputs = self._results[0].items() if self._results else ()
            self.own_point_names = [name for name, item in outputs if item.coordinates is not None]
        if len(self.inputs) != len(self._results) or not len(self.inputs):
            raise ValueError(
                "Expected X and Y to have one row for each of one or more runs, got "
                f"{len(self.inputs)} and {len(self._results)} rows. Put the runs on the first axis."
            )

    def iterate_predictions(
        self, *, observation_noise: bool
    ) -> Iterator[dict[str, PredictionChunk]]:
        """Predict the runs in chunks.

        Args:
            observation_noise: Whether the standard deviation includes the observation noise.

        Yields:
            The real values of each output, by name. The truth is NaN where it is unobserved, and
            after the last own point of a run.
        """
        marginals = iterate_marginals(self.model, self.inputs, observation_noise=observation_noise)
        for rows, mean, std in marginals:
            if isinstance(self._results, Tensor):
                yield {"": (self._results[rows].to(mean.device), mean, std)}
                continue
            chunks = {}
            for block in self.layout.blocks:
                outputs = [result[block.name].to(mean.device) for result in self._results[rows]]
                if block.name in self.own_point_names:
                    chunks[block.name] = self._predict_own_points(
                        block, self.inputs[rows], outputs, observation_noise
                    )
                else:
                    columns = self.layout.get_slice(block.name)
                    truth = torch.stack([block.flatten(output.values) for output in outputs])
                    chunks[block.name] = (truth, mean[:, columns], std[:, columns])
            yield chunks

    @torch.no_grad()
    def _predict_own_points(
        self, block: OutputBlock, X: Tensor, outputs: list[Observation], observation_noise: bool
    ) -> PredictionChunk:
        runs = []
        for x, output in zip(X, outputs, strict=True):
            truth, mean, std = predict_observation(
                cast(OperatorModel, self.model), x, block, output, observation_noise
            )
            if block.is_complex:
                truth = torch.view_as_real(truth)
                mean = torch.view_as_real(mean)
                std = (std / math.sqrt(2))[..., None].expand_as(mean)
            runs.append(torch.stack([truth.to(mean), mean, std], -1).flatten(0, -2))
        truth, mean, std = pad_sequence(runs, batch_first=True, padding_value=math.nan).unbind(-1)
        return truth, mean, std


def iterate_holdout_predictions(
    model: Model, X: Any, Y: Any, *, observation_noise: bool
) -> Iterator[PredictionChunk]:
    """Yield the chunks of `HoldoutRuns.iterate_predictions`, with all outputs side by side.

    Args:
        model, X, Y: As for `HoldoutRuns`.
        observation_noise: Whether the standard deviation includes the observation noise.
    """
    chunks = HoldoutRuns(model, X, Y).iterate_predictions(observation_noise=observation_noise)
    return map(concatenate_outputs, chunks)


def align_results(model: OperatorModel, results: Sequence[RunResult]) -> list[RunResult]:
    """Align further runs with the outputs of a model.

    An output may have its own points although the training runs had none, and vice versa. Points
    beyond the axes of a given domain are dropped: the model does not predict there.

    Args:
        model: The model.
        results: The parsed results.
    """
    specs = []
    for spec in model.data.output_schema.specs:
        block = model.output_layout[spec.name]
        domain = block.layout.domain
        outputs = [result[spec.name] for result in results if spec.name in result]
        if domain is not None and any(output.coordinates is not None for output in outputs):
            channel_shape = block.layout.channel_shape
            spec = replace(spec, shape=None, channel_shape=channel_shape, coordinate_dim=domain.dim)
        elif block.domain_source != "derived":
            spec = replace(spec, shape=block.layout.shape)
        specs.append(spec)
    schema = OutputSchema(tuple(specs))
    return [_drop_outside_points(schema.align(result), model.output_layout) for result in results]


def predict_observation(
    model: OperatorModel,
    x: Tensor,
    block: OutputBlock,
    observation: Observation,
    observation_noise: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Predict one output of one run at its own points.

    Args:
        model: The model.
        x: The input, of shape `d`.
        block: The output.
        observation: Its aligned values, with `k` points.
        observation_noise: Whether the standard deviation includes the observation noise.

    Returns:
        The true values, means and standard deviations, each `[channels] x k`.
    """
    truth = observation.values
    if not truth.numel():
        return truth, truth, truth.real
    at = {block.name: observation.coordinates} if block.name else observation.coordinates
    moments = model.predict(x[None], at=at, observation_noise=observation_noise)
    mean, std = (select_output(values, block.name).reshape(truth.shape) for values in moments)
    return truth.to(mean.device), mean, std


def select_output(values: Any, name: str) -> Any:
    """Return the output `name` of `values`, which are a dict unless there is one unnamed output."""
    return values[name] if isinstance(values, Mapping) else values


def flatten_with_gaps(Y: ArrayLike, layout: Layout) -> Tensor:
    """Convert the results `Y`, each shaped as `layout`, to `n x m` unmasked values with any NaN."""
    values = as_tensor(Y, "Y")
    is_missing = values.isnan()
    rows = layout.validate_and_flatten_rows(values.masked_fill(is_missing, 0), "Y")
    rows = rows.masked_fill(is_missing.reshape(rows.shape), math.nan)
    return layout.drop_masked_values(rows.reshape(-1, rows.shape[-1]))


def _drop_outside_points(result: RunResult, layout: OutputLayout) -> RunResult:
    outputs = dict(result)
    for block in layout.blocks:
        output = result[block.name]
        domain = block.layout.domain
        if output.coordinates is None or domain is None or block.domain_source == "derived":
            continue
        is_inside = torch.ones_like(output.coordinates[:, 0], dtype=torch.bool)
        columns = output.coordinates.T
        for axis, is_periodic, column in zip(domain.axes, domain.periodic, columns, strict=False):
            if not is_periodic:
                is_inside &= (column >= float(axis.min())) & (column <= float(axis.max()))
        outputs[block.name] = Observation(
            output.values[..., is_inside], output.coordinates[is_inside]
        )
    return RunResult(outputs)
