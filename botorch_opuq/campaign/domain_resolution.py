"""The choice between the domain that a campaign is given and the one that its directory stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.output_schema import DomainLike, OutputSchema
from botorch_opuq.fields.results import RunResult

# Quadrature weights are recomputed in each process, with the rounding errors of its platform.
_RELATIVE_TOLERANCE = 1e-9


def resolve_domain(
    given: DomainLike, stored: DomainLike, results: Sequence[RunResult], path: Path
) -> DomainLike:
    """Return the domain to use. A new one is accepted only as the correction of a mistake.

    Args:
        given: The argument of the campaign.
        stored: The domain in its directory.
        results: The stored results.
        path: The file of `stored`, for the error message.
    """
    if given is None:
        return stored
    if are_domains_equal(given, stored):
        return given
    old_count = count_fitting_results(results, stored)
    new_count = count_fitting_results(results, given)
    # One result does not establish a shape: it may be cut short.
    if stored is None and not new_count and old_count > 1:
        raise ValueError(
            f"Expected the domain's shape to fit the {old_count} results in {path.parent}, got "
            f"{given}, which fits none. Correct `domain`, or use another directory."
        )
    if stored is not None and old_count and new_count <= old_count:
        raise ValueError(
            f"Expected the domain {stored} of the runs in {path.parent}, got {given} with other "
            f"points, weights or mask. Omit `domain`, or delete {path.name} if it is wrong."
        )
    return given


def count_fitting_results(results: Sequence[RunResult], domain: DomainLike) -> int:
    """Count the `results` that would not be set aside on `domain`."""
    schema = OutputSchema.infer(results, domain)
    return sum(schema.explain_mismatch(result) is None for result in results) if schema else 0


def are_domains_equal(first: object, second: object) -> bool:
    """Compare two domains, dicts of domains or attributes of domains, up to rounding errors."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(
            are_domains_equal(first[name], second[name]) for name in first
        )
    if isinstance(first, Domain) and isinstance(second, Domain):
        return all(
            are_domains_equal(getattr(first, field.name), getattr(second, field.name))
            for field in fields(Domain)
        )
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(are_domains_equal, first, second))
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        tolerance = _RELATIVE_TOLERANCE * float(first.double().abs().max())
        return first.shape == second.shape and torch.allclose(
            first.double(), second.double(), rtol=0, atol=tolerance
        )
    return first is second
