"""Imputation of whole fields for the POD-GP surrogate, from runs observed at scattered points."""

from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.pod import POD, compute_pod
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.gp.deep_kernel_gp import DeepKernelGP
from botorch_opuq.gp.kernels import REGRESSOR_SCALES
from botorch_opuq.gp.means import MEAN_NETWORK_COUNT, NeuralMean, NeuralMeanTrainer
from botorch_opuq.gp.polynomial_basis import ChebyshevBasis
from botorch_opuq.training.adam import Adam
from botorch_opuq.utils.chunking import iterate_chunks

_MAX_IMPUTED_MODES = 256
"""Empirical: the width of the mean networks, which bounds the rank of their nonlinear part."""


class ImputationResult(NamedTuple):
    """Imputed fields, and the model that they came from.

    Attributes:
        runs: The runs with whole fields, and without `locations`.
        pod: The POD of their outputs.
        neural_mean: The trained mean networks, with the coefficients of `pod` as outputs.
    """

    runs: TrainingTensors
    pod: POD
    neural_mean: NeuralMean


def impute_fields(
    runs: TrainingTensors, gp: DeepKernelGP, layouts: OperatorLayouts, training_config: Adam | None
) -> ImputationResult:
    """Train the GP's mean networks on scattered values, through a polynomial basis.

    Args:
        runs: Runs with `locations` and `observed_values`.
        gp: Its input encoder and feature networks are fitted in place.
        layouts: The layouts of the inputs and outputs.
        training_config: The optimiser settings, or None for the defaults.

    Returns:
        The imputed fields, their POD and the mean.
    """
    assert runs.locations is not None
    assert runs.observed_values is not None
    points = runs.locations.points
    run_count, point_count = points.shape[:2]
    channel_count = layouts.outputs.channel_count
    values = runs.observed_values.double().view(run_count, channel_count, point_count)
    channel_moments = [torch.std_mean(channel[~channel.isnan()]) for channel in values.unbind(1)]
    scale, center = (torch.stack(moment)[:, None] for moment in zip(*channel_moments, strict=True))
    scale = scale.where(scale > 0, 1)
    basis = ChebyshevBasis(runs.locations.domain, int((~values.isnan()).sum()) // channel_count)
    nodes = runs.locations.domain.nodes.to(values.device)

    trainer = gp.build_mean_trainer(runs.inputs, layouts.input_channel_count, training_config)
    variances = runs.noise_variances
    if variances is not None:
        variances = (variances.reshape(values.shape) / scale.square()).flatten(1)
    neural_mean = trainer.fit_scattered_values(
        basis, points, ((values - center) / scale).flatten(1), variances
    )
    run_coefficients = _sample_member_predictions(neural_mean, trainer)

    def evaluate_fields(coefficients: Tensor, coordinates: Tensor, offset: Tensor | int) -> Tensor:
        standardized = basis.evaluate_at(coefficients, coordinates)
        return (standardized.unflatten(1, (channel_count, -1)) * scale + offset).flatten(1)

    def predict_chunk(chunk: slice) -> tuple[Tensor, Tensor]:
        return (
            evaluate_fields(run_coefficients[chunk], nodes, center),
            evaluate_fields(run_coefficients[chunk], points[chunk], center),
        )

    elements_per_point = basis.term_count // basis.terms_per_axis * channel_count
    elements_per_field = elements_per_point * max(point_count, len(nodes))
    imputed_runs = runs.impute_outputs(predict_chunk, elements_per_field)
    pod = compute_pod(imputed_runs.outputs, channel_count, _MAX_IMPUTED_MODES)

    # The map from polynomial to POD coefficients is affine. Its linear part is applied to the
    # readout weights, and its offset is added to their intercept.
    polynomial_weights = neural_mean.readout_weights.flatten(0, 1)
    pod_weights = [
        _project_onto_pod(evaluate_fields(polynomial_weights[chunk], nodes, 0), pod)
        for chunk in iterate_chunks(len(polynomial_weights), elements_per_field)
    ]
    readout_weights = torch.cat(pod_weights).unflatten(0, (MEAN_NETWORK_COUNT, -1))
    center_field = evaluate_fields(torch.zeros_like(polynomial_weights[:1]), nodes, center)
    pod_offset = _project_onto_pod(center_field - pod.center, pod)
    readout_weights[:, 0] += pod_offset / REGRESSOR_SCALES.intercept
    return ImputationResult(
        imputed_runs, pod, NeuralMean(readout_weights, neural_mean.held_out_rows)
    )


def _sample_member_predictions(neural_mean: NeuralMean, trainer: NeuralMeanTrainer) -> Tensor:
    """Return, for each training run, the prediction of one of the two networks, chosen at random.

    Its difference from their average is a sample of the error, so the imputed fields also reflect
    the uncertainty far from the observed points.
    """
    predictions = []
    for member_index in range(MEAN_NETWORK_COUNT):
        weights = torch.zeros_like(neural_mean.readout_weights)
        weights[member_index] = MEAN_NETWORK_COUNT * neural_mean.readout_weights[member_index]
        member_mean = neural_mean._replace(readout_weights=weights)
        predictions.append(member_mean.evaluate_at(trainer.kernel, trainer.encoded_inputs))
    first, second = predictions
    return first.where(torch.rand_like(first[:, :1]) < 0.5, second)


def _project_onto_pod(centered_fields: Tensor, pod: POD) -> Tensor:
    """Return the `n x r` POD coefficients of `n x m` centred fields."""
    return centered_fields / pod.scale @ pod.basis.double().T
