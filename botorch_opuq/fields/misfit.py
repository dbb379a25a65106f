"""The weighted sum of squared differences between a run's outputs and a measurement."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from botorch_opuq.fields.channels import Channel, get_output_name
from botorch_opuq.fields.functionals import (
    Functional,
    add_squared_residuals,
)
from botorch_opuq.fields.labelled_arrays import drop_row_labels
from botorch_opuq.fields.misfit_term import MisfitTerm, bind_term
from botorch_opuq.fields.observation import Field, Observation
from botorch_opuq.fields.observed_run import ObservedRun
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.fields.output_schema import RequiredOutputs
from botorch_opuq.fields.quantity import BuiltinQuantity
from botorch_opuq.fields.results import RunResult, parse_result
from botorch_opuq.fields.user_functionals import ParameterDecoder
from botorch_opuq.utils.autograd import cached_constant

_MEASUREMENT_FIELDS = ("target", "weights", "noise_std")


@dataclass(frozen=True, eq=False)
class Misfit(BuiltinQuantity):
    """The sum of `weights * |output - target|² / noise_std²` over the measured values.

    Attributes:
        target: The measurement, in any form that a simulator may return. NaN or a mask means
            unmeasured. A dict needs only the measured outputs.
        channel: The name or index of the measured channel, or None for all channels.
        weights: Non-negative weights that broadcast to `target`, or a dict of them by name.
        noise_std: Positive standard deviations that broadcast to `target`, or a dict by name.
        at: The `k` or `k x dim` coordinates of `target`, or a dict of them by name. The output is
            interpolated to them. A `Field` as `target` has the same effect.
    """

    target: Any
    channel: Channel = None
    _: KW_ONLY
    weights: Any = None
    noise_std: Any = None
    at: Any = None

    def __post_init__(self) -> None:
        if self.at is not None:  # `at` locates the values, so an index only identifies rows.
            has_labels = isinstance(self.at, dict | pd.Series | pd.DataFrame)
            reference = self.at if has_labels else self.target
            for name in _MEASUREMENT_FIELDS:
                object.__setattr__(self, name, drop_row_labels(getattr(self, name), reference))
        if not any(bool(term.target.values.isfinite().any()) for term in self._terms):
            raise ValueError(
                "Expected the Misfit target to have a measured value with a positive weight, got "
                "none. Pass a finite target."
            )

    def to_storable(self) -> Misfit:
        """Return an equal misfit whose attributes are plain arrays and `Observation`s."""
        arguments: dict[str, Any] = {}
        for name in _MEASUREMENT_FIELDS:
            if (value := getattr(self, name)) is not None:
                result = parse_result(value)
                arguments[name] = result[""].values if result.is_plain else dict(result)
        return replace(self, **arguments)

    def get_required_outputs(self) -> RequiredOutputs:
        return {
            get_output_name(term.channel): tuple(term.target.values.shape)
            if term.target.coordinates is None and not term.target.labels and not term.target.dims
            else None
            for term in self._terms
        }

    def build_functional(
        self, layout: OutputLayout, search_space: ParameterDecoder | None = None
    ) -> Functional:
        return add_squared_residuals([bind_term(term, layout) for term in self._terms])

    def evaluate_run(self, run: ObservedRun) -> Tensor:
        term_values = []
        for term in self._terms:
            layout, values = run.on_domain if term.target.coordinates is None else run.on_own_points
            term_values.append(bind_term(term, layout)(values))
        return torch.stack(term_values).sum()

    @cached_constant
    def _terms(self) -> list[MisfitTerm]:
        targets = parse_result(self.target).to("cpu", torch.float64)
        if self.channel is not None and "" not in targets:
            name = get_output_name(self.channel)
            if name != self.channel or name not in targets:
                raise ValueError(
                    f"Expected channel to be one of the target's names {list(targets)}, got "
                    f"{self.channel!r}. Omit channel to compare all of them."
                )
        names = [*targets, *targets[""].labels] if "" in targets else list(targets)
        names = [*names, get_output_name(self.channel)]
        weights = _parse_option(self.weights, "weights", names)
        noise_std = _parse_option(self.noise_std, "noise_std", names)
        if isinstance(self.at, Mapping) and not set(self.at) <= set(names):
            raise ValueError(f"Expected the keys of at to be among {names}, got {list(self.at)}.")
        terms = [
            self._build_term(name or self.channel, target, weights, noise_std)
            for name, target in targets.items()
            if self.channel is None or name in ("", self.channel)
        ]
        is_single_column = self.channel is None and len(terms) == 1
        return [term._replace(is_name_optional=is_single_column) for term in terms]

    def _build_term(
        self,
        channel: Channel,
        target: Observation,
        weights: RunResult | None,
        noise_std: RunResult | None,
    ) -> MisfitTerm:
        name = get_output_name(channel)
        weight_values = _broadcast_option(weights, "weights", name, target)
        std_values = _broadcast_option(noise_std, "noise_std", name, target)
        is_measured = ~target.values.isnan() & (weight_values != 0)
        scales = (weight_values.sqrt() / std_values).where(is_measured, 1)
        if not bool((scales.isfinite() & (scales > 0)).all()) or bool(target.values.isinf().any()):
            raise ValueError(
                "Expected a finite target, finite weights >= 0 and finite noise_std > 0 for every "
                "measured value of a Misfit, got other values. Mark unmeasured values with NaN in "
                "the target."
            )
        target = replace(target, values=target.values.masked_fill(~is_measured, math.nan))
        at = self.at.get(name) if isinstance(self.at, Mapping) else self.at
        if at is None or (name and not target.values.ndim and channel != self.channel):
            return MisfitTerm(channel, target, replace(target, values=scales), False)
        if target.coordinates is not None:
            raise ValueError(
                "Expected the coordinates of a Misfit target once, got both at= and a target with "
                "coordinates. Omit at=, or pass the bare values."
            )
        located_target, located_scales = (
            Observation.from_field(Field(values, at)) for values in (target.values, scales)
        )
        return MisfitTerm(channel, located_target, located_scales, True)


def _parse_option(value: Any, option: str, names: list[str]) -> RunResult | None:
    if value is None:
        return None
    parsed = parse_result(value).to("cpu", torch.float64)
    if not set(parsed) <= {"", *names}:
        raise ValueError(
            f"Expected the keys of {option} to be among the target's names "
            f"{sorted(set(names) - {''})}, got {list(parsed)}."
        )
    return parsed


def _broadcast_option(
    parsed: RunResult | None, option: str, name: str, target: Observation
) -> Tensor:
    """Get `weights` or `noise_std` in the shape of `target.values`. The default is 1."""
    ones = torch.ones_like(target.values.real)
    if parsed is None:
        return ones
    given = parsed.get(name) or parsed.get("")
    by_label = {key: observation.values for key, observation in parsed.items()}
    if given is not None and given.labels:
        by_label = dict(zip(given.labels, given.values, strict=True))
    if target.labels and (given is None or given.labels):
        missing_names = [label for label in target.labels if label not in by_label]
    else:
        missing_names = [name] if given is None or (given.labels and name not in by_label) else []
    if missing_names:
        raise ValueError(f"Expected {option} for {missing_names}, got it for {list(by_label)}.")
    if given is None or given.labels:
        if not target.labels:
            return by_label[name] * ones
        return torch.stack([by_label[label] * ones[0] for label in target.labels])
    if given.dims != target.dims and set(given.dims) == set(target.dims):
        given = given.transpose_to(target.dims)
    values = given.values
    if given.coordinates is not None and target.coordinates is not None:
        values = values[..., _match_points(given.coordinates, target.coordinates, option)]
    elif target.grid_shape:
        ones = ones.unflatten(-1, target.grid_shape)
    try:
        return values.expand_as(ones).reshape(target.values.shape)
    except RuntimeError as error:
        raise ValueError(
            f"Expected {option} to broadcast to the target's shape {tuple(ones.shape)}, got shape "
            f"{tuple(values.shape)}. For one value per channel, add a trailing axis of size 1."
        ) from error


def _match_points(points: Tensor, target_points: Tensor, option: str) -> list[int]:
    """Find the index in `points` of each of the target's points."""
    if torch.equal(points, target_points):
        return list(range(len(points)))
    indices = {tuple(point): index for index, point in enumerate(points.tolist())}
    try:
        return [indices[tuple(point)] for point in target_points.tolist()]
    except KeyError as error:
        raise ValueError(
            f"Expected {option} at every point of the target, got none at {error.args[0]}."
        ) from error
