"""A model's validated training data, and the map from user inputs to network inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.data.dataset import FieldDataset
from botorch_opuq.data.flat_outputs import FlatOutputs, flatten_dataset
from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.observation_locations import ObservationLocations
from botorch_opuq.data.offsets import as_batch_result, flatten_offset
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.results import parse_results
from botorch_opuq.search_space.parameters import Categorical
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.chunking import concatenate_chunks
from botorch_opuq.utils.modules import ResizableModule
from botorch_opuq.utils.validation import as_tensor, check_finite


class TrainingData(ResizableModule):
    """A validated copy of the runs, unaffected by later changes to the user's arrays.

    Args:
        dataset: The runs.
        input_domain: The domain of the network's input functions.
        input_map: Maps a batch of inputs to the network's inputs.
        offset: Maps a batch of inputs to known additive terms of their outputs.
        outputs: The flattened results, if they are already known. `dataset` then needs results only
            if an output has its own points.

    Attributes:
        X: `n x d` flattened inputs in the user's units, including masked values.
        Y, Yvar, error_variances, observation_points: See `FlatOutputs`. Variances that are not
            known are empty.
        input_layout: The layout of the user's inputs, before any encoding or `input_map`.
        output_layout: The layout of the named outputs.
        output_schema: The form in which further results are expected.
        search_space: The named parameters, or None.
        layouts: The layouts of the network's inputs and outputs.
        original_runs: The dataset without its inputs, if an output has its own points. Otherwise
            `Y` determines the results.
    """

    schema = ComponentSchema(
        tag="training_data",
        version=1,
        tensors={
            "X": TensorSchema("X", "n d"),
            "Y": TensorSchema("Y", "n m"),
            "Yvar": TensorSchema("Yvar", "_ _"),
            "error_variances": TensorSchema("error_variances", "n m", is_optional=True),
            "observation_points": TensorSchema("observation_points", "n _ _"),
        },
    )

    X: Tensor
    Y: Tensor
    Yvar: Tensor
    error_variances: Tensor
    observation_points: Tensor | None

    def __init__(
        self,
        dataset: FieldDataset,
        input_domain: Domain | None,
        input_map: Callable[[Tensor], Tensor] | None,
        offset: Callable[[Tensor], Any] | None,
        outputs: FlatOutputs | None = None,
    ) -> None:
        super().__init__("X", "Y", "Yvar", "error_variances")
        self.input_map = input_map
        self.offset = offset
        self.search_space = dataset.search_space
        self.output_schema = dataset.schema
        input_shape = tuple(dataset.inputs.shape[1:])
        is_network_input = input_map is None and not self._encodes_inputs
        self.input_layout = Layout.from_shape(
            input_shape, input_domain if is_network_input else None, "train_X"
        )
        self.X = concatenate_chunks(
            len(dataset),
            math.prod(input_shape),
            lambda chunk: as_tensor(dataset.inputs[chunk], "train_X").detach().flatten(1),
        )
        unmasked_inputs = self._get_unmasked_inputs()
        check_finite(unmasked_inputs, "train_X")

        outputs = outputs or flatten_dataset(dataset, self._encode_inputs(unmasked_inputs))
        self.output_layout = outputs.layout
        self.Y = outputs.values
        self.X = self.X.to(self.Y.device)
        empty = self.Y.new_empty(0)
        self.Yvar = empty if outputs.noise_variances is None else outputs.noise_variances
        errors = outputs.error_variances
        self.error_variances = empty.clone() if errors is None else errors
        self.register_buffer("observation_points", outputs.observation_points)
        if not bool(_find_observed_runs(self.Y).any()):
            raise ValueError(
                "Expected train_Y to have a finite value, got only NaN or infinity in "
                f"{len(self.Y)} runs. Check the simulator's results."
            )
        self.original_runs = None
        if any(spec.shape is None for spec in dataset.schema.specs):
            # Listing the variances copies those that are still rows of the user's array.
            variances = None if dataset.variances is None else list(dataset.variances)
            self.original_runs = replace(dataset, inputs=self.X[:0].cpu(), variances=variances)

        network_input_layout = self.input_layout
        if not is_network_input:
            row_shape = tuple(self._map_inputs(self.X[:2]).shape[1:])
            name = "the encoded inputs" if input_map is None else "input_map's result"
            network_input_layout = Layout.from_shape(row_shape, input_domain, name)
        inputs_are_functions = (
            input_map is not None or input_domain is not None or len(network_input_layout.shape) > 1
        )
        self.layouts = OperatorLayouts(
            network_input_layout,
            outputs.layout.layout,
            inputs_are_functions,
        )

    def get_dataset(self) -> FieldDataset:
        """Get the runs, each with its own points if it has any."""
        inputs = self.X.view(len(self.X), *self.input_layout.shape)
        if self.original_runs is not None:
            return replace(self.original_runs, inputs=inputs)
        layout = self.output_layout
        variances = None
        if self.Yvar.numel():
            std = layout.unflatten_std(self.Yvar.sqrt().expand_as(self.Y))
            variances = {k: v.square() for k, v in std.items()} if isinstance(std, dict) else std**2
        return FieldDataset(
            inputs,
            parse_results(layout.unflatten(self.Y)),
            None if variances is None else parse_results(variances),
            self.output_schema,
            self.search_space,
        )

    def parse_inputs(self, X: Any, name: str = "X") -> Tensor:
        """Convert a user's inputs to `... x d` rows, aligned by name if both have labels.

        Args:
            X: Inputs in any form of `train_X`, or flattened.
            name: The argument name for error messages.
        """
        if self.search_space is not None:
            rows = self.search_space.parse_inputs(X, name)
            X = rows[0] if len(rows) == 1 and _holds_only_scalars(X) else rows
        return self.input_layout.validate_and_flatten_rows(X, name)

    def transform_inputs(self, X: Tensor) -> tuple[Tensor, Tensor | None]:
        """Validate inputs, and call `compute_network_inputs` and `compute_offset`.

        Args:
            X: `... x q x d` flattened user inputs.

        Returns:
            The `... x q x p` network inputs, and the `... x q x m` offset or None.
        """
        if not isinstance(X, Tensor) and self.search_space is not None:
            X = self.search_space.parse_inputs(X)
        X = as_tensor(X, "X").to(self.X.device)
        input_size = self.X.shape[1]
        if X.ndim < 2 or X.shape[-1] != input_size:
            raise ValueError(
                f"Expected X of shape batch x q x {input_size}, got shape {tuple(X.shape)}. "
                "Flatten each input in C order, or call predict, which accepts the shape of the "
                "training inputs."
            )
        batch_shape = X.shape[:-1]
        flat_X = X.flatten(0, -2)
        inputs = self.compute_network_inputs(flat_X)
        check_finite(inputs.detach(), "X" if self.input_map is None else "input_map's result")
        inputs = inputs.to(torch.promote_types(inputs.dtype, X.dtype)).unflatten(0, batch_shape)
        offset = self.compute_offset(flat_X)
        if offset is None:
            return inputs, None
        check_finite(offset.detach(), "offset's result")
        return inputs, offset.unflatten(0, batch_shape)

    def compute_network_inputs(self, X: Tensor) -> Tensor:
        """Map `n x d` inputs to `n x p` unmasked network inputs. No branch depends on values."""
        return self.layouts.inputs.drop_masked_values(self._map_inputs(X).flatten(1))

    def compute_offset(self, X: Tensor) -> Tensor | None:
        """Map `n x d` inputs to their `n x m` offsets, if any. No branch depends on values."""
        if self.offset is None:
            return None
        return flatten_offset(self.offset(self._restore_rows(X)), self.output_layout, X)

    def compute_input_features(self) -> Tensor:
        """Compute the `n x p` unmasked, encoded inputs of the runs, without `input_map`."""
        return self._encode_inputs(self._get_unmasked_inputs())

    def build_training_tensors(self, values: Tensor) -> TrainingTensors:
        """Compute the network inputs, and subtract `offset` from the outputs.

        Args:
            values: `Y`, or a copy in which further values are NaN.

        Returns:
            The tensors on which a surrogate is fitted, without runs that have no observed value.
        """
        is_observed = _find_observed_runs(values)
        rows = slice(None) if bool(is_observed.all()) else is_observed
        elements_per_run = self.layouts.inputs.size + self.layouts.outputs.size
        concatenate_runs = partial(concatenate_chunks, len(self.Y), elements_per_run)
        if self.input_map is None:
            inputs = self.compute_input_features()
        else:
            inputs = concatenate_runs(lambda chunk: self.transform_inputs(self.X[chunk])[0])
        outputs = values
        if self.offset is not None:
            all_locations = self._get_locations(slice(None))
            outputs = concatenate_runs(partial(self._subtract_offset, values, all_locations))
        tensors = TrainingTensors(
            inputs[rows],
            outputs[rows],
            self.Yvar.expand_as(outputs)[rows] if self.Yvar.numel() else None,
            error_variances=self.error_variances[rows] if self.error_variances.numel() else None,
        )
        locations = self._get_locations(rows)
        if locations is None:
            return tensors
        values = tensors.outputs
        fields = locations.fill_runs(values)
        return replace(tensors, outputs=fields, locations=locations, observed_values=values)

    def get_example_runs(self, max_count: int) -> tuple[Tensor, Tensor]:
        """Get the first runs with roughly completed values, on which to try a quantity.

        Args:
            max_count: The largest number of runs.

        Returns:
            `k x m` finite values, and their `k x d` inputs.
        """
        rows = _find_observed_runs(self.Y).nonzero()[:max_count, 0]
        locations = self._get_locations(rows)
        values = self.Y[rows]
        if locations is not None:
            values = locations.fill_runs(values)
        column_means = values.nanmean(0)
        column_means = column_means.where(column_means.isfinite(), values.nanmean())
        return values.where(values.isfinite(), column_means), self.X[rows]

    @cached_property
    def _encodes_inputs(self) -> bool:
        """Whether the features of the search space differ from its columns."""
        parameters = () if self.search_space is None else self.search_space.parameters
        return any(isinstance(item, Categorical) or getattr(item, "log", 0) for item in parameters)

    def _encode_inputs(self, X: Tensor) -> Tensor:
        return self.search_space.encode(X) if self.search_space and self._encodes_inputs else X

    def _map_inputs(self, X: Tensor) -> Tensor:
        """Apply `input_map` to `n x d` inputs or, without one, encode them."""
        if self.input_map is None:
            return self._encode_inputs(X)
        return as_batch_result(self.input_map(self._restore_rows(X)), "input_map", X)

    def _restore_rows(self, X: Tensor) -> Tensor:
        """Convert `n x d` inputs to the row shape and dtype of `train_X`."""
        return X.to(self.X.dtype).unflatten(1, self.input_layout.shape)

    def _get_locations(self, rows: Tensor | slice) -> ObservationLocations | None:
        domain = self.layouts.outputs.domain
        if self.observation_points is None or domain is None:
            return None
        return ObservationLocations(self.observation_points[rows], domain)

    def _get_unmasked_inputs(self) -> Tensor:
        layout = self.input_layout
        if layout.unmasked_indices is None:
            return self.X
        return concatenate_chunks(
            len(self.X), layout.size, lambda chunk: layout.drop_masked_values(self.X[chunk])
        )

    def _subtract_offset(
        self, values: Tensor, locations: ObservationLocations | None, chunk: slice
    ) -> Tensor:
        offset = self.transform_inputs(self.X[chunk])[1]
        assert offset is not None
        if locations is not None:
            offset = locations.interpolate(offset, chunk)
        return (values[chunk] - offset).to(values)


def _find_observed_runs(values: Tensor) -> Tensor:
    """Flag the rows of `n x m` values that have a finite value."""
    is_observed = values[:, 0].isfinite()
    for row in (~is_observed).nonzero()[:, 0].tolist():
        is_observed[row] = values[row].isfinite().any()
    return is_observed


def _holds_only_scalars(X: Any) -> bool:
    """Whether inputs are one row, such as a Series or a dict of numbers, and not a batch."""
    if isinstance(X, Mapping | list | tuple):
        items = X.values() if isinstance(X, Mapping) else X
        return all(not isinstance(item, Mapping) and not np.ndim(item) for item in items)
    return np.ndim(X) <= 1
