"""The distance of an input from the region that the training runs cover."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from botorch_opuq.data.input_encoder import PCAInputEncoder
from botorch_opuq.data.transforms import compute_unit_variance_scaling
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.modules import Float64Module


@dataclass(frozen=True)
class _SupportConstants:
    """Empirical settings. The predictions of stored models depend on the first four."""

    # The deviation reaches half of its slope at this fraction of the range beyond the margin.
    onset_width: float = 0.1
    # A linear output changes by √12 standard deviations over the range. Its slope may then vanish.
    range_slope: float = 12**0.5
    # The runs say nothing about a constant parameter, whose effect may exceed all that they show.
    constant_parameter_std: float = 6.0
    # The ratio of the relative error to the relative distance from the span.
    span_slope: float = 2.0
    # The margin of a range follows this many spacings between the outermost runs, up to a limit.
    tail_spacing_count: int = 4
    max_relative_margin: float = 0.2
    # In scaled units. Exceeds the float32 rounding error of an input.
    rounding_tolerance: float = 1e-6


_CONSTANTS = _SupportConstants()


class TrainingSupport(Float64Module):
    """Features that are 0 where the runs test the model, and grow with the distance from there.

    Cross-validation cannot detect an error in a direction that no run explores. The squared norm of
    the features is the prior variance of that error, relative to the variance of the outputs.
    Ranges and levels are in scaled units. An empty tensor disables its features.

    Attributes:
        limits: The `2 x p` training range of each parameter, widened by a margin.
        ranges: The `p` widths of the training ranges; 0 for a constant parameter.
        span_scale: The `p` scales of the parameters for the span. They omit the encoder's
            transforms and weights, which could hide a linear dependence.
        span_basis: `p x k` orthonormal directions in which the parameters vary. Reduced inputs
            use the encoder's components instead.
        span_margin: The largest distance of a run from the span of the other runs.
        levels: `p x L` sorted values of the swept parameters, padded with the last value.
        level_stds: The `p` relative errors midway between two levels; 0 if not swept.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "training_support",
        1,
        tensors={
            "limits": TensorSchema("limits", "2 p", is_optional=True),
            "ranges": TensorSchema("ranges", "p", is_optional=True),
            "span_scale": TensorSchema("span_scale", "p", is_optional=True),
            "span_basis": TensorSchema("span_basis", "p _", is_optional=True),
            "span_margin": TensorSchema("span_margin", "", is_optional=True),
            "levels": TensorSchema("levels", "p _", is_optional=True),
            "level_stds": TensorSchema("level_stds", "p", is_optional=True),
        },
    )

    limits: Tensor
    ranges: Tensor
    span_scale: Tensor
    span_basis: Tensor
    span_margin: Tensor
    levels: Tensor
    level_stds: Tensor

    def __init__(self) -> None:
        super().__init__(*self.schema.tensors)

    def fit(self, encoder: PCAInputEncoder, inputs: Tensor) -> None:
        """Measure the ranges and the span of `n x p` training inputs, in the user's units."""
        for name in self.schema.tensors:
            setattr(self, name, encoder.center.new_empty(0))
        if encoder.has_parameters or not encoder.is_reduced:
            self._fit_limits(encoder, inputs)
        self._fit_span(encoder, inputs)

    def set_levels(self, levels: Tensor, level_stds: Tensor) -> None:
        """Set the attributes of the same names."""
        self.levels = levels
        self.level_stds = level_stds

    def compute_features(
        self, encoder: PCAInputEncoder, inputs: Tensor, scaled_inputs: Tensor
    ) -> Tensor:
        """Map `... x p` inputs and their scaled form to `... x f` features; none if not fitted."""
        features = [scaled_inputs[..., :0]]
        if self.limits.numel():
            features.append(self._compute_range_features(scaled_inputs))
        if self.span_margin.numel():
            _, residuals = self._project_onto_span(encoder, inputs)
            distances = (residuals.square().sum(-1, keepdim=True) + 1e-300).sqrt()
            features.append(
                _CONSTANTS.span_slope * residuals * (1 - self.span_margin / distances).relu()
            )
        if self.levels.numel():
            features.append(self._compute_level_features(scaled_inputs))
        return torch.cat(features, -1)

    def compute_coordinates(self, scaled_inputs: Tensor) -> Tensor:
        """Map `... x p` scaled inputs to coordinates in which the error has a lengthscale of 1."""
        if not self.limits.numel():
            return scaled_inputs
        # The logarithmic tails give a constant parameter a lengthscale without knowing its units.
        lower, upper = self.limits
        half_widths = ((upper - lower) / 2).clamp_min(1e-100)
        return ((scaled_inputs - (lower + upper) / 2) / half_widths).asinh()

    def _fit_limits(self, encoder: PCAInputEncoder, inputs: Tensor) -> None:
        """Set `ranges`, and `limits` that further inputs like `inputs` rarely exceed."""
        run_count, parameter_count = inputs.shape
        tail_count = min(_CONSTANTS.tail_spacing_count, run_count - 1)
        rows = [0, tail_count, -1 - tail_count, -1]
        lower, inner_lower, inner_upper, upper = encoder(inputs.sort(0).values[rows])
        magnitudes = (encoder.center / encoder.scale).abs()
        tolerances = _CONSTANTS.rounding_tolerance * magnitudes.clamp_max(1)
        self.ranges = (upper - lower).where(upper - lower > tolerances, 0)
        spacings = torch.stack([inner_lower - lower, upper - inner_upper]) / max(tail_count, 1)
        # The distance beyond the last run is about exponential, with the spacing as its mean.
        margins = spacings.maximum(self.ranges / run_count) * (1 + math.log(parameter_count))
        margins = margins.minimum(_CONSTANTS.max_relative_margin * self.ranges) + tolerances
        self.limits = torch.stack([lower - margins[0], upper + margins[1]])

    def _fit_span(self, encoder: PCAInputEncoder, inputs: Tensor) -> None:
        """Set `span_basis` and `span_margin`, unless the runs vary in every direction."""
        if not encoder.is_reduced:
            _, self.span_scale = compute_unit_variance_scaling(inputs, inputs.shape[1])
            points = (inputs - encoder.center) / self.span_scale
            _, singular_values, directions = torch.linalg.svd(points, full_matrices=False)
            tolerance = _CONSTANTS.rounding_tolerance * len(inputs) ** 0.5
            self.span_basis = directions[singular_values > tolerance].T.contiguous()
        rank = (encoder.components if encoder.is_reduced else self.span_basis).shape[1]
        if rank in (0, inputs.shape[1]):
            return
        coordinate_chunks = []
        distance_chunks = []
        for chunk in iterate_chunks(*inputs.shape):
            coordinates, residuals = self._project_onto_span(encoder, inputs[chunk])
            coordinate_chunks.append(coordinates)
            distance_chunks.append(residuals.norm(dim=1))
        coordinates = torch.cat(coordinate_chunks)
        squared_norms = coordinates.square().sum(0).clamp_min(1e-300)
        if rank == len(inputs) - 1:
            # The runs are the vertices of a simplex, so the LOO distances are its altitudes.
            distances = 1 / (coordinates / squared_norms).norm(dim=1)
        else:
            leverages = (coordinates.square() / squared_norms).sum(1) + 1 / len(inputs)
            distances = torch.cat(distance_chunks) / (1 - leverages).clamp_min(1 / len(inputs))
        self.span_margin = distances.max().nan_to_num(posinf=0) + _CONSTANTS.rounding_tolerance

    def _project_onto_span(self, encoder: PCAInputEncoder, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `... x k` coordinates and `... x p` residuals of unscaled inputs."""
        basis = encoder.components if encoder.is_reduced else self.span_basis
        scale = encoder.scale if encoder.is_reduced else self.span_scale
        points = (inputs - encoder.center) / scale
        coordinates = points @ basis
        return coordinates, points - coordinates @ basis.T

    def _compute_range_features(self, scaled_inputs: Tensor) -> Tensor:
        """Return `... x p` multiples of the signed distance beyond `limits`."""
        lower, upper = self.limits
        excess = scaled_inputs - scaled_inputs.clamp(lower, upper)
        is_constant = self.ranges == 0
        # A constant parameter has no scale, so any change beyond rounding has the same variance.
        relative_excess = excess / (upper - lower).where(is_constant, self.ranges).clamp_min(1e-100)
        onset = relative_excess.abs() / (relative_excess.abs() + _CONSTANTS.onset_width)
        constant_features = _CONSTANTS.constant_parameter_std * relative_excess.tanh()
        return onset * constant_features.where(
            is_constant, _CONSTANTS.range_slope * relative_excess
        )

    def _compute_level_features(self, scaled_inputs: Tensor) -> Tensor:
        """Return `... x p` parabolas that are 0 at the levels, and `level_stds` between them."""
        lower = self.levels[:, :-1]
        gaps = self.levels.diff(dim=1)
        fractions = ((scaled_inputs[..., None] - lower) / gaps.clamp_min(1e-100)).clamp(0, 1)
        return self.level_stds * (4 * fractions * (1 - fractions)).sum(-1)
