"""The expected form of a simulator's results."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import torch

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.observation import Observation
from botorch_opuq.fields.output_spec import OutputSpec, compute_overlap, matches_domain
from botorch_opuq.fields.results import ArrayResults, RunResult

DomainLike: TypeAlias = Domain | Mapping[str, Domain] | None
"""One domain for every output that matches it, a domain for each named output, or None."""

RequiredOutputs: TypeAlias = dict[str, tuple[int, ...] | None]
"""The names of outputs, each with the shape of any target. `""` is the only field."""

# One domain applies to the named outputs whose points span this fraction of it.
_MIN_DOMAIN_OVERLAP = 0.5

_DESCRIBED_FIELDS = (
    "name",
    "shape",
    "channel_shape",
    "coordinate_dim",
    "is_complex",
    "labels",
    "dims",
    "is_domain_given",
    "interval",
)


class OutputReader(Protocol):
    """An object that reads outputs, such as a quantity."""

    def get_required_outputs(self) -> RequiredOutputs:
        """Get the names of the outputs that it reads, each with the shape of any target."""


@dataclass(frozen=True, eq=False)
class OutputSchema:
    """The outputs that a run is expected to have.

    Attributes:
        specs: The form of each output, sorted by name.
    """

    specs: tuple[OutputSpec, ...]

    @classmethod
    def infer(
        cls,
        results: Sequence[RunResult],
        domain: DomainLike = None,
        quantities: Iterable[OutputReader] = (),
        inputs: Any = None,
    ) -> OutputSchema | None:
        """Infer the schema from the domain, then the targets, then the majority of the runs.

        Args:
            results: The results of all runs, including those that will not fit.
            domain: The given domain.
            quantities: The objectives and constraints.
            inputs: The runs' `n x ...` inputs, which tell an early end from a varying extent.

        Returns:
            The schema, or None without results. If no result is consistent with the domain or a
            target, no result fits the schema.
        """
        _check_domain(domain)
        if not len(results):
            return None
        if isinstance(results, ArrayResults):
            results = results[:1]
        has_values = [result.has_values for result in results]
        rows = [row for row, is_usable in enumerate(has_values) if is_usable]
        rows = rows or list(range(len(results)))
        results = [results[row] for row in rows]
        if any("" not in result for result in results):
            results = [_split_labels(result) for result in results]
        required = merge_required_outputs(quantities)
        observations = {
            name: [result[name] for result in results if name in result]
            for name in _infer_names(results, domain, required)
        }
        domains = _assign_domains(observations, domain)
        if len(observations) == 1 and required.get("") is not None:
            required[next(iter(observations))] = required[""]
        specs = []
        for name, members in observations.items():
            spec = OutputSpec.infer(name, members, domains.get(name), required.get(name))
            by_row = {row: result.get(name) for row, result in zip(rows, results, strict=True)}
            specs.append(spec.infer_interval(list(map(by_row.get, range(len(has_values)))), inputs))
        return cls(tuple(specs))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return tuple(spec.name for spec in self.specs)

    def __getitem__(self, name: str) -> OutputSpec:
        return {spec.name: spec for spec in self.specs}[name]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OutputSchema) or self.to_description() != other.to_description():
            return False
        pairs = ((a.domain, b.domain) for a, b in zip(self.specs, other.specs, strict=True))
        return all(
            first.is_equal_to(second) if first else second is None for first, second in pairs
        )

    def __hash__(self) -> int:
        return hash(self.names)

    def align(self, result: RunResult) -> RunResult:
        """Convert a result to the form of the schema.

        An omitted output becomes NaN, and an additional one is ignored.

        Raises:
            ValueError: If the result does not fit. The message is the reason.
        """
        if self.names != ("",):
            result = _split_labels(result)
        elif self.specs[0].labels and "" not in result:
            result = _join_labels(result)
        if set(self.names) - set(result) and set(result) - set(self.names):
            raise ValueError(
                f"Expected {_describe_names(self.names)}, got {_describe_names(tuple(result))}. "
                "Return the same outputs from every run, under the names that domain= uses."
            )
        like = next(iter(result.values())).values
        return RunResult({s.name: s.align(result.get(s.name), like) for s in self.specs})

    def explain_mismatch(self, result: RunResult) -> str | None:
        """Get the reason why `result` does not fit, or None if it fits."""
        try:
            self.align(result)
        except ValueError as error:
            return str(error)
        return None

    def is_partial(self, result: RunResult) -> bool:
        """Return whether a result that fits has an unobserved value, or ends early."""
        for spec, observation in zip(self.specs, self.align(result).values(), strict=True):
            is_missing = _find_missing_values(spec, observation)
            if not len(is_missing) or is_missing.any() or spec.find_missing_ends(observation):
                return True
        return False

    def may_be_truncated(self, result: RunResult) -> bool:
        """Return whether a bare array in `result` has the expected rank, but too few values."""
        return any(
            spec.shape is not None
            and (observation := result.get(spec.name)) is not None
            and observation.coordinates is None
            and observation.values.ndim == len(spec.shape)
            and observation.values.numel() < math.prod(spec.shape)
            for spec in self.specs
        )

    def is_empty(self, result: RunResult) -> bool:
        """Return whether a result has no finite value."""
        return not result.has_values

    def to_description(self) -> list[dict[str, Any]]:
        """Convert to JSON data, without the domains."""
        return [
            {
                key: list(value) if isinstance(value := getattr(spec, key), tuple) else value
                for key in _DESCRIBED_FIELDS
            }
            for spec in self.specs
        ]

    @classmethod
    def from_description(
        cls, description: Sequence[Mapping[str, Any]], domain: DomainLike = None
    ) -> OutputSchema:
        """Invert `to_description`.

        Args:
            description: The JSON data.
            domain: The domain that was given when the schema was inferred.
        """
        specs = []
        for entry in description:
            arguments: dict[str, Any] = {
                key: tuple(entry[key]) if isinstance(entry[key], list) else entry[key]
                for key in _DESCRIBED_FIELDS
            }
            spec = OutputSpec(**arguments)
            if spec.is_domain_given:
                given = domain.get(spec.name) if isinstance(domain, Mapping) else domain
                spec = replace(spec, domain=given, is_domain_given=given is not None)
            specs.append(spec)
        return cls(tuple(specs))


def merge_required_outputs(readers: Iterable[OutputReader]) -> RequiredOutputs:
    """Collect the outputs that any of `readers` requires."""
    required: RequiredOutputs = {}
    for reader in readers:
        for name, shape in reader.get_required_outputs().items():
            required[name] = required.get(name) if shape is None else shape
    return required


def _check_domain(domain: object) -> None:
    for value in domain.values() if isinstance(domain, Mapping) else [domain]:
        if value is not None and not isinstance(value, Domain):
            raise TypeError(
                "Expected domain to be a Domain or a dict of them by output name, got a "
                f"{type(value).__name__}. Wrap the axes in Domain.grid(...) or the points in "
                "Domain.points(...)."
            )


def _find_missing_values(spec: OutputSpec, observation: Observation) -> torch.Tensor:
    """Flag the unobserved values among those inside the mask, as a vector."""
    is_missing = observation.values.isnan()
    if spec.shape is not None and spec.domain is not None and spec.domain.mask is not None:
        mask = spec.domain.mask.flatten().to(is_missing.device)
        is_missing = is_missing.reshape(-1, len(mask))[:, mask]
    return is_missing.flatten()


def _infer_names(
    results: Sequence[RunResult], domain: DomainLike, required: Iterable[str]
) -> list[str]:
    """List the outputs of at least half of the runs, and those that the user refers to."""
    named_results = [result for result in results if "" not in result]
    counts = Counter(name for result in named_results for name in result)
    domain_names = set(domain) if isinstance(domain, Mapping) else set()
    if domain_names - set(counts):
        return sorted(domain_names)
    referenced_names = domain_names | (set(required) & set(counts))
    if 2 * len(named_results) < len(results) and not referenced_names:
        return [""]
    threshold = min(len(named_results) / 2, max(counts.values()))
    return sorted(referenced_names | {name for name in counts if counts[name] >= threshold})


def _assign_domains(
    observations: Mapping[str, Sequence[Observation]], domain: DomainLike
) -> Mapping[str, Domain]:
    """Assign one domain to the outputs that match it or, if none does, to all but the scalars."""
    if not isinstance(domain, Domain):
        return domain or {}

    def is_on_domain(observation: Observation) -> bool:
        coordinates = observation.coordinates
        if not matches_domain(observation, domain) or not observation.values.numel():
            return False
        return coordinates is None or compute_overlap(coordinates, domain) >= _MIN_DOMAIN_OVERLAP

    names = [name for name, members in observations.items() if any(map(is_on_domain, members))]
    field_names = [
        name for name, members in observations.items() if any(each.values.ndim for each in members)
    ]
    return dict.fromkeys(names or field_names or observations, domain)


def _split_labels(result: RunResult) -> RunResult:
    """Convert one labelled array to one output per label."""
    if "" not in result or not result[""].labels:
        return result
    labels = result[""].labels
    return RunResult({label: result[""].select_channel(i) for i, label in enumerate(labels)})


def _join_labels(result: RunResult) -> RunResult:
    """Convert named scalars to one labelled array."""
    if any(observation.values.ndim for observation in result.values()):
        return result
    values = torch.stack([observation.values for observation in result.values()])
    return RunResult({"": Observation(values, labels=tuple(result))})


def _describe_names(names: tuple[str, ...]) -> str:
    return "one unnamed output" if names == ("",) else f"the outputs {list(names)}"
