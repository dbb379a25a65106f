"""The expected form of one output, and its inference from a domain, a target and the runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.extents import infer_complete_end
from botorch_opuq.fields.grid_mesh import GridMesh
from botorch_opuq.fields.mesh import to_float64_array
from botorch_opuq.fields.observation import Observation
from botorch_opuq.utils.validation import as_tensor

_Value = TypeVar("_Value", bound=Hashable)


@dataclass(frozen=True, eq=False)
class OutputSpec:
    """The expected form of one output.

    Attributes:
        name: The name of the output; `""` if it is the only one and has none.
        shape: The shape of an array without coordinates, or None if runs have their own points.
        channel_shape: `(channel_count,)` if a channel axis precedes the own points or the axes of
            the domain, and otherwise `()`.
        coordinate_dim: The number of coordinates of an own point; 0 if `shape` is set.
        is_complex: Whether the values are complex.
        labels: The names of the entries along axis 0, if they have names.
        dims: The order of the named dimensions, if they have names.
        domain: The given domain, or the grid that all runs share, or None.
        is_domain_given: Whether `domain` is the user's.
        interval: For own points in one dimension, the start and end of a complete run. An entry is
            None if the runs do not agree on it.
    """

    name: str
    shape: tuple[int, ...] | None
    channel_shape: tuple[int, ...] = ()
    coordinate_dim: int = 0
    is_complex: bool = False
    labels: tuple[str, ...] = ()
    dims: tuple[str, ...] = ()
    domain: Domain | None = None
    is_domain_given: bool = False
    interval: tuple[float | None, float | None] = (None, None)

    @classmethod
    def infer(
        cls,
        name: str,
        observations: Sequence[Observation],
        domain: Domain | None = None,
        target_shape: tuple[int, ...] | None = None,
    ) -> OutputSpec:
        """Infer the form that most observations have, among those that are consistent.

        `infer_interval` completes it.

        Args:
            name: The name of the output.
            observations: Its observations, in the order of the runs.
            domain: The given domain, or None.
            target_shape: The shape of a `Misfit` target for the output or one of its channels.
        """
        observations = [each for each in observations if not each.is_placeholder] or observations
        spec = cls(
            name,
            None,
            is_complex=any(observation.values.is_complex() for observation in observations),
            labels=_infer_labels(observations),
            dims=infer_dims(observations, domain),
            domain=domain,
            is_domain_given=domain is not None,
        )
        candidates = [
            observation
            for observation in map(spec._order_axes, observations)
            if (domain is None or matches_domain(observation, domain))
            and _matches_target(observation, target_shape)
        ]
        if not candidates:
            return replace(spec, shape=target_shape if domain is None else domain.shape)
        forms = [_get_form(observation, domain) for observation in candidates]
        counts = Counter(forms)
        form = max(counts, key=lambda form: (counts[form], form[0], math.prod(form[1])))
        members = [member for member, other in zip(candidates, forms, strict=True) if other == form]
        point_sets = [member.coordinates for member in members if member.coordinates is not None]
        if not point_sets:
            channel_shape = () if domain is None else form[1]
            shape = _find_most_common(tuple(member.values.shape) for member in members)
            return replace(spec, shape=shape, channel_shape=channel_shape)
        return replace(
            spec,
            channel_shape=form[1],
            coordinate_dim=form[0],
            domain=domain or _find_shared_grid(members),
        )

    def infer_interval(self, observations: Sequence[Observation | None], inputs: Any) -> OutputSpec:
        """Return a copy with the `interval` of the given domain, or else of the runs.

        Args:
            observations: One per run; None if the run omitted the output.
            inputs: The runs' `n x ...` inputs, or None if unknown.
        """
        if self.coordinate_dim != 1:
            return self
        if self.domain is not None:
            nodes = self.domain.nodes
            return replace(self, interval=(float(nodes.min()), float(nodes.max())))
        rows = []
        axes = []
        profiles = []
        for row, observation in enumerate(observations):
            if observation is None or observation.coordinates is None:
                continue
            observation = self._order_axes(observation)
            if (
                _get_form(observation, None) == (1, self.channel_shape)
                and observation.values.numel()
            ):
                assert observation.coordinates is not None
                axis, order = np.unique(to_float64_array(observation.coordinates), True)
                values = to_float64_array(observation.channel_values)[:, order]
                rows.append(row)
                axes.append(axis)
                profiles.append(values[: math.prod(self.channel_shape)])
        if not rows:
            return self
        if inputs is not None:
            inputs = to_float64_array(as_tensor(inputs, "X")).reshape(len(observations), -1)[rows]
        mirrored_axes = [-axis[::-1] for axis in axes]
        start = infer_complete_end(mirrored_axes, [values[:, ::-1] for values in profiles], inputs)
        end = infer_complete_end(axes, profiles, inputs)
        return replace(self, interval=(None if start is None else -start, end))

    def align(self, observation: Observation | None, like: Tensor) -> Observation:
        """Convert an observation to this form, with NaN in place of infinity.

        Args:
            observation: The observation, or None if the run omitted the output.
            like: A tensor with the device and precision for an omitted output.

        Raises:
            ValueError: If the observation does not fit. The message is the reason.
        """
        if observation is None or observation.is_placeholder:
            observation = self._create_missing_observation(like.real)
        if self.labels and observation.labels and not set(observation.labels) <= set(self.labels):
            raise self._create_error(f"labels {list(self.labels)}", f"{list(observation.labels)}")
        if self.dims and observation.dims and set(observation.dims) != set(self.dims):
            raise self._create_error(f"dimensions {self.dims}", f"{observation.dims}")
        observation = self._order_axes(observation)
        if observation.values.is_complex() and not self.is_complex:
            raise self._create_error("real values", "complex values")
        if self.shape is None:
            observation = self._align_own_points(observation)
        else:
            observation = self._align_array(observation, self.shape)
        values = observation.values
        if self.is_complex:
            values = values.to(values.dtype.to_complex())
        missing_value = complex(math.nan, math.nan) if self.is_complex else math.nan
        values = values.masked_fill(~values.isfinite(), missing_value)
        return replace(observation, values=values, labels=self.labels)

    def find_missing_ends(self, observation: Observation) -> list[float]:
        """List the ends of `interval` that an aligned, non-empty observation does not reach."""
        if observation.coordinates is None or self.interval == (None, None):
            return []
        ends = np.array([end for end in self.interval if end is not None])
        axis = np.unique(to_float64_array(observation.coordinates))
        is_reached = GridMesh((axis,)).contains(ends[:, None]) & (len(axis) > 1 or ends == axis[0])
        return ends[~is_reached].tolist()

    def _order_axes(self, observation: Observation) -> Observation:
        """Order the dimensions and labels as far as they match; missing labels become NaN."""
        if observation.dims != self.dims and set(observation.dims) == set(self.dims):
            observation = observation.transpose_to(self.dims)
        labels = observation.labels
        if labels and labels != self.labels and set(labels) <= set(self.labels):
            observation = observation.reindex(self.labels)
        if not self.name and not observation.values.ndim:
            return replace(observation, values=observation.values[None])
        return observation

    def _align_array(self, observation: Observation, shape: tuple[int, ...]) -> Observation:
        values = observation.values
        if observation.coordinates is not None:
            if self.domain is not None and has_nodes_of(observation, self.domain):
                values = values.unflatten(-1, self.domain.shape)
            else:
                raise self._create_error(
                    f"an array of shape {shape} without coordinates"
                    if self.domain is None
                    else f"the points of {self.domain}, between {_format_box(self.domain.nodes)}",
                    _describe(observation),
                    "Return a Field from every run, in the units and axis order of any domain.",
                )
        if _squeeze(values.shape) == _squeeze(shape):
            return Observation(values.reshape(shape))
        remedy = (
            "An array of another size may be cut short or on another grid: return "
            "Field(values, coordinates), or pad it with NaN."
        )
        actual_shape = tuple(values.shape)
        if sorted(actual_shape) == sorted(shape) or actual_shape[:-1] == shape:
            remedy = (
                f"Read with channels first, it has {actual_shape[0]} channels of shape "
                f"{actual_shape[1:]}; with channels last, {actual_shape[-1]} channels of shape "
                f"{actual_shape[:-1]}. Put channels first with np.moveaxis(values, -1, 0), and "
                "the other axes in the order of the domain."
            )
        source = "" if self.domain is None else f" (on {self.domain})"
        raise self._create_error(f"shape {shape}{source}", f"shape {actual_shape}", remedy)

    def _align_own_points(self, observation: Observation) -> Observation:
        domain = self.domain if self.is_domain_given else None
        if observation.coordinates is None and domain and matches_domain(observation, domain):
            values = observation.values.reshape(-1, math.prod(domain.shape))
            if domain.mask is not None:
                values = values[:, domain.mask.flatten().to(values.device)]
            observation = Observation(values, domain.nodes.to(values.device))
        coordinates = observation.coordinates
        channel_count = math.prod(self.channel_shape)
        if (
            coordinates is None
            or coordinates.shape[1] != self.coordinate_dim
            or observation.values.shape[:-1].numel() != channel_count
        ):
            raise self._create_error(
                f"a Field of {channel_count} channels in {self.coordinate_dim} dimensions",
                _describe(observation),
                "Return Field(values, coordinates) with the same channels from every run.",
            )
        if domain is not None and not matches_domain(observation, domain):
            raise self._create_error(
                f"points in the domain, between {_format_box(domain.nodes)}",
                _describe(observation),
                "Use the units and axis order of the domain.",
            )
        values = observation.values.reshape(*self.channel_shape, len(coordinates))
        return replace(observation, values=values)

    def _create_missing_observation(self, like: Tensor) -> Observation:
        if self.shape is not None:
            return Observation(like.new_full(self.shape, math.nan))
        coordinates = like.new_zeros(0, self.coordinate_dim, dtype=torch.float64)
        return Observation(like.new_zeros(*self.channel_shape, 0), coordinates)

    def _create_error(self, expected: str, actual: str, remedy: str = "") -> ValueError:
        subject = f"output {self.name!r}" if self.name else "the result"
        remedy = remedy or "Return the same form from every run."
        return ValueError(f"Expected {subject} to have {expected}, got {actual}. {remedy}")


def matches_domain(observation: Observation, domain: Domain) -> bool:
    """Return whether an array has the shape of `domain`, or own points overlap its extent."""
    coordinates = observation.coordinates
    if coordinates is None:
        shape = tuple(observation.values.shape)
        return domain.shape in (shape, shape[1:]) or shape == (*domain.shape, 1)
    if coordinates.shape[1] != domain.dim:
        return False
    return not len(coordinates) or compute_overlap(coordinates, domain) >= 0


def compute_overlap(coordinates: Tensor, domain: Domain) -> float:
    """Compare the bounding boxes of `k x dim` coordinates and a domain.

    Returns:
        The smallest ratio of intersection to union along an axis; negative if they are disjoint.
    """
    lower, upper = (corner.cpu() for corner in coordinates.aminmax(dim=0))
    domain_lower, domain_upper = domain.nodes.aminmax(dim=0)
    intersection = upper.minimum(domain_upper) - lower.maximum(domain_lower)
    union = upper.maximum(domain_upper) - lower.minimum(domain_lower)
    return float((intersection / union).nan_to_num(1).min())


def _find_most_common(values: Iterable[_Value]) -> _Value:
    return Counter(values).most_common(1)[0][0]


def _infer_labels(observations: Sequence[Observation]) -> tuple[str, ...]:
    """Find the most common set of labels (the larger on a tie), in its first order."""
    orders = [observation.labels for observation in observations if observation.labels]
    counts = Counter(map(frozenset, orders))
    return max(orders, key=lambda order: (counts[frozenset(order)], len(order)), default=())


def infer_dims(observations: Sequence[Observation], domain: Domain | None) -> tuple[str, ...]:
    """Find the order of dimensions that best matches the domain, or else the most common one."""
    named = [observation for observation in observations if observation.dims]
    if not named:
        return ()
    dims = _find_most_common(observation.dims for observation in named)
    example = next(observation for observation in named if observation.dims == dims)
    if domain is None or not example.values.numel():
        return dims

    def score_order(order: tuple[str, ...]) -> tuple[bool, bool, float]:
        transposed = example.transpose_to(order)
        if not matches_domain(transposed, domain):
            return False, False, 0
        if transposed.coordinates is None:
            return True, True, 0
        overlap = compute_overlap(transposed.coordinates, domain)
        return True, has_nodes_of(transposed, domain), overlap

    return max(permutations(dims), key=score_order)


def _matches_target(observation: Observation, target_shape: tuple[int, ...] | None) -> bool:
    if target_shape is None or observation.coordinates is not None:
        return True
    shape = observation.values.shape
    is_flattened_target = _squeeze(target_shape) == (shape.numel(),)
    return is_flattened_target or _squeeze(target_shape) in (_squeeze(shape), _squeeze(shape[1:]))


def _get_form(observation: Observation, domain: Domain | None) -> tuple[int, tuple[int, ...]]:
    """Get the number of coordinates and the part of the shape that runs must agree on."""
    shape = tuple(observation.values.shape)
    if observation.coordinates is not None:
        return observation.coordinates.shape[1], shape[:-1]
    if domain is None:
        return 0, shape
    return domain.dim, shape[:1] if shape[1:] == domain.shape else ()


def _find_shared_grid(observations: Sequence[Observation]) -> Domain | None:
    """Build the grid on which all observations lie, if there is one."""
    first = observations[0]
    assert first.coordinates is not None
    shape = first.grid_shape or (len(first.coordinates),)
    if len(shape) != first.coordinates.shape[1] or min(shape) < 2:
        return None
    grid = first.coordinates.unflatten(0, shape)
    axes = [grid[..., i].movedim(i, 0).reshape(size, -1)[:, 0] for i, size in enumerate(shape)]
    if not all(bool((axis.diff() > 0).all() or (axis.diff() < 0).all()) for axis in axes):
        return None
    domain = Domain.grid(*axes)
    return domain if all(has_nodes_of(member, domain) for member in observations) else None


def has_nodes_of(observation: Observation, domain: Domain) -> bool:
    """Return whether the own points are exactly those of `domain`, including any masked ones."""
    coordinates = observation.coordinates
    nodes = domain.coords.flatten(0, -2)
    if coordinates is None or coordinates.shape != nodes.shape:
        return False
    return torch.equal(coordinates, nodes.to(coordinates.device))


def _squeeze(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _format_box(points: Tensor) -> str:
    return " and ".join(str(corner.tolist()) for corner in points.aminmax(dim=0))


def _describe(observation: Observation) -> str:
    shape = tuple(observation.values.shape)
    if observation.coordinates is None:
        return f"an array of shape {shape} without coordinates"
    if not len(observation.coordinates):
        return "a Field without points"
    return f"a Field of shape {shape} with points between {_format_box(observation.coordinates)}"
