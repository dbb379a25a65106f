"""Prediction with an FNO at another resolution than that of its training data."""

from __future__ import annotations

import torch
from torch import Tensor

from botorch_opuq.data.transforms import AffineScaler
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.inference.grid_resampling import build_mask_weights, resample_values, resize_grid
from botorch_opuq.inference.prediction import Prediction, predict_fields
from botorch_opuq.inference.predictor import FieldPredictor
from botorch_opuq.networks.base import Architecture
from botorch_opuq.networks.fno import FNO, FNOModule
from botorch_opuq.networks.grid import Grid
from botorch_opuq.networks.log_std_networks import MeanLogStdNetwork
from botorch_opuq.surrogates.network_base import NetworkSurrogate
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.validation import ArrayLike, as_tensor


def needs_regridding(
    predictor: FieldPredictor, architecture: Architecture, X: ArrayLike, domain: Domain | None
) -> bool:
    """Return whether `X` is on another grid, and the model is independent of the resolution.

    Args:
        predictor: The fitted model.
        architecture: Its network configuration.
        X: The user's inputs.
        domain: The user's domain of `X`, if one was passed.
    """
    if not isinstance(architecture, FNO) or architecture.kernel > 1:
        return False
    data = predictor.data
    if predictor.conditioning_data or data.input_map is not None or data.search_space is not None:
        return False
    if not data.output_layout.is_plain:
        return False
    row_shape = data.input_layout.shape
    shape = as_tensor(X, "X").shape
    return domain is not None or (len(shape) == len(row_shape) + 1 and shape[1:] != row_shape)


class RegriddingPredictor:
    """Evaluates a fitted FNO on another grid.

    The mean is the network's output on the new grid. The variance is that on the training grid,
    plus the squared difference between the means on the two grids, because no training run
    validates the scales that the new grid adds.

    Args:
        predictor: The fitted model, for which `needs_regridding` holds.
        row_shape: The shape of one input on the new grid.
        domain: The domain of the new grid. Required if the training grid is masked.
    """

    def __init__(
        self, predictor: FieldPredictor, row_shape: tuple[int, ...], domain: Domain | None
    ) -> None:
        assert isinstance(predictor.surrogate, NetworkSurrogate)
        self._predictor = predictor
        self._surrogate = predictor.surrogate
        layouts = predictor.data.layouts
        training_grid = Grid.from_layouts(layouts.inputs, layouts.outputs)
        first_axis = _find_first_grid_axis(layouts.inputs, training_grid)
        grid_shape = row_shape[first_axis : first_axis + len(training_grid.shape)]
        expected_shape = _replace_grid_shape(layouts.inputs, training_grid, grid_shape)
        if row_shape != expected_shape or min(grid_shape) < 2:
            raise ValueError(
                f"Expected each row of X to have shape {layouts.inputs.shape}, or that shape with "
                f"other sizes for the grid {training_grid.shape}, got {row_shape}. Pass one run "
                "per row."
            )
        self._training_grid = training_grid
        self._grid = resize_grid(training_grid, grid_shape, domain)
        self._output_shape = _replace_grid_shape(layouts.outputs, training_grid, grid_shape)
        input_shape = (training_grid.input_channel_count, *grid_shape)
        self._input_layout = Layout(input_shape, self._grid.domain)

    def predict(self, X: Tensor, observation_noise: bool) -> Prediction:
        """Predict the mean and standard deviation on the new grid.

        Args:
            X: `n x *row_shape` inputs.
            observation_noise: Whether `std` includes the observation noise.
        """
        template = self._predictor.data.Y
        layout = self._input_layout
        rows = (
            layout.validate_and_flatten_rows(X.flatten(1), "X").view(len(X), -1).to(template.device)
        )
        mean = template.new_empty(len(X), *self._output_shape)
        std = torch.empty_like(mean)
        size_ratio = max(layout.size / self._surrogate.layouts.inputs.size, 1)
        for chunk in iterate_chunks(len(X), int(size_ratio * self._surrogate.elements_per_input)):
            inputs = layout.unflatten(layout.drop_masked_values(rows[chunk]))
            resampled_inputs = resample_values(inputs.double(), self._grid, self._training_grid)
            reference = predict_fields(
                self._predictor, resampled_inputs.flatten(1), observation_noise
            )
            reference_mean = self._resample_to_new_grid(reference.mean, len(inputs))
            reference_std = self._resample_to_new_grid(reference.std, len(inputs))
            chunk_mean = self._compute_network_mean(inputs)
            chunk_mean = self._add_offset(chunk_mean, inputs.view(X[chunk].shape))
            chunk_std = reference_std.hypot(chunk_mean - reference_mean)
            mask_weights = build_mask_weights(self._grid, chunk_mean)
            mean[chunk] = (chunk_mean * mask_weights).view(-1, *self._output_shape)
            std[chunk] = (chunk_std * mask_weights).view(-1, *self._output_shape)
        return Prediction(mean, std)

    def _resample_to_new_grid(self, values: Tensor, row_count: int) -> Tensor:
        """Map values on the training grid to `row_count x channels x *new grid`."""
        values = values.double().view(row_count, -1, *self._training_grid.shape)
        return resample_values(values, self._training_grid, self._grid)

    def _resample_scaler(self, scaler: AffineScaler, layout: Layout) -> tuple[Tensor, Tensor]:
        """Return the scaler's center and scale, each `1 x channels x *new grid`."""
        center = self._resample_to_new_grid(layout.unflatten(scaler.center), 1)
        scale = self._resample_to_new_grid(layout.unflatten(scaler.scale), 1)
        return center, scale

    def _compute_network_mean(self, inputs: Tensor) -> Tensor:
        """Average the networks' `n x channels x *new grid` outputs, in the user's units."""
        surrogate = self._surrogate
        layouts = surrogate.layouts
        input_center, input_scale = self._resample_scaler(surrogate.input_scaler, layouts.inputs)
        center, scale = self._resample_scaler(surrogate.output_scaler, layouts.outputs)
        is_unmasked = build_mask_weights(self._grid, inputs) > 0
        scaled_inputs = ((inputs - input_center) / input_scale).where(is_unmasked, 0)
        scaled_inputs = scaled_inputs.to(surrogate.noise_variance)
        outputs = []
        for network in surrogate.networks:
            operator = network.mean_network if isinstance(network, MeanLogStdNetwork) else network
            assert isinstance(operator, FNOModule)
            outputs.append(operator(scaled_inputs, self._grid))
        return (center + scale * torch.stack(outputs).mean(0)).contiguous()

    def _add_offset(self, mean: Tensor, X: Tensor) -> Tensor:
        """Add the user's offset at `n x *row_shape` inputs, if the model has one."""
        compute_offset = self._predictor.data.offset
        if compute_offset is None:
            return mean
        offset = as_tensor(compute_offset(X), "offset's result").to(mean)
        if offset[0].numel() == 1:
            offset = offset.reshape(len(X), *[1] * len(self._output_shape))
        return (mean.view(-1, *self._output_shape) + offset).view(mean.shape)


def _find_first_grid_axis(layout: Layout, grid: Grid) -> int:
    """Return the index of the first grid axis in a row, which may end in a singleton axis."""
    dim = len(grid.shape)
    trailing_axis_count = int(layout.shape[-dim:] != grid.shape)
    return len(layout.shape) - dim - trailing_axis_count


def _replace_grid_shape(layout: Layout, grid: Grid, grid_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a row, with `grid_shape` in place of the grid's axis sizes."""
    first_axis = _find_first_grid_axis(layout, grid)
    return (*layout.shape[:first_axis], *grid_shape, *layout.shape[first_axis + len(grid.shape) :])
