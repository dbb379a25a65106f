"""The configuration of an Ax experiment with fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ax.core.parameter import ParameterType
from ax.core.search_space import SearchSpace as AxSearchSpace
from torch import Tensor, nn

from botorch_opuq.ax.parameters import split_constraints
from botorch_opuq.ax.search_space import ExperimentSpace
from botorch_opuq.fields.quantities import Quantity, QuantityLike, as_quantity
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.models.payloads import (
    Payload,
    StoredSpaceConfig,
    pack_experiment_config,
    unpack_experiment_config,
)
from botorch_opuq.networks.base import Architecture
from botorch_opuq.search_space.constraints import ParameterConstraint

# MySQL returns the bounds of a range, which Ax stores as FLOAT, with six significant digits.
_STORED_BOUND_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class FieldExperimentConfig:
    """What an experiment with fields needs beyond Ax's own configuration.

    Attributes:
        quantities: Maps metric names to the quantities that compute them from a trial's field.
        model_config: The configuration of the field model.
        parameter_constraints: The constraints that are callables.
        has_fixed_columns: Whether input tensors have a column for each fixed parameter, as they do
            for a dict of parameters.
    """

    quantities: Mapping[str, Quantity]
    model_config: ModelConfig
    parameter_constraints: Sequence[ParameterConstraint] = ()
    has_fixed_columns: bool = False

    def build_space(self, ax_space: AxSearchSpace) -> ExperimentSpace:
        """Combine `ax_space` with the constraints that are callables."""
        return ExperimentSpace.from_ax_space(
            ax_space, self.parameter_constraints, self.has_fixed_columns
        )

    def to_payload(self, ax_space: AxSearchSpace) -> Payload:
        """Convert to JSON data without user code, with the exact bounds of `ax_space`."""
        bounds = {
            name: [parameter.lower, parameter.upper]
            for name, parameter in ax_space.range_parameters.items()
            if parameter.parameter_type == ParameterType.FLOAT
        }
        space = StoredSpaceConfig(bounds, len(self.parameter_constraints), self.has_fixed_columns)
        return pack_experiment_config(self.quantities, self.model_config, space)

    @classmethod
    def from_payload(
        cls,
        payload: Payload,
        ax_space: AxSearchSpace,
        *,
        quantities: Mapping[str, QuantityLike] | None = None,
        parameter_constraints: Sequence[str | ParameterConstraint] | None = None,
        network: Architecture | nn.Module | None = None,
        input_map: Callable[[Tensor], Tensor] | None = None,
        offset: Callable[[Tensor], Tensor] | None = None,
    ) -> FieldExperimentConfig:
        """Invert `to_payload`.

        Args:
            payload: The JSON data, of any supported format version.
            ax_space: The loaded search space. Bounds that a database rounded are restored in place.
            quantities, parameter_constraints, network, input_map, offset: Those that are user code.
        """
        stored = unpack_experiment_config(payload)
        _, callables = split_constraints(parameter_constraints)
        user_quantities = dict(quantities or {})
        arguments = {"network": network, "input_map": input_map, "offset": offset}
        user_arguments = {name: value for name, value in arguments.items() if value is not None}
        missing = [
            f"quantities[{name!r}]"
            for name, quantity in stored.quantities.items()
            if quantity is None and name not in user_quantities
        ]
        missing += [name for name in stored.user_supplied if name not in user_arguments]
        unexpected = [name for name in user_quantities if name not in stored.quantities]
        unexpected += [name for name in user_arguments if name not in stored.user_supplied]
        if len(callables) < stored.space.constraint_count:
            missing.append(f"parameter_constraints ({stored.space.constraint_count} callables)")
        if missing or unexpected:
            raise ValueError(
                "Expected exactly the arguments that are user code, which is not stored, got "
                f"missing: {', '.join(missing) or 'none'}; "
                f"unexpected: {', '.join(unexpected) or 'none'}. "
                "Pass the missing arguments to the loader, and omit the unexpected ones."
            )
        all_quantities = {
            name: as_quantity(user_quantities[name]) if quantity is None else quantity
            for name, quantity in stored.quantities.items()
        }
        _restore_exact_bounds(ax_space, stored.space.bounds)
        stored.config_arguments.update(user_arguments)
        model_config = ModelConfig(**stored.config_arguments)
        return cls(all_quantities, model_config, callables, stored.space.has_fixed_columns)


def parse_quantities(quantities: Mapping[str, QuantityLike]) -> dict[str, Quantity]:
    """Validate the `quantities` of a `FieldClient`, and convert callables to quantities."""
    if not isinstance(quantities, Mapping) or not quantities:
        raise ValueError(
            f"Expected quantities to map one or more names to quantities, got {quantities!r}. "
            "Pass, for example, {'lift': Integral()}."
        )
    return {name: as_quantity(quantity) for name, quantity in quantities.items()}


def _restore_exact_bounds(ax_space: AxSearchSpace, bounds: Mapping[str, Sequence[float]]) -> None:
    for name, parameter in ax_space.range_parameters.items():
        loaded_bounds = (parameter.lower, parameter.upper)
        exact_bounds = bounds.get(name, loaded_bounds)
        pairs = zip(loaded_bounds, exact_bounds, strict=True)
        if all(math.isclose(*pair, rel_tol=_STORED_BOUND_TOLERANCE) for pair in pairs):
            parameter.update_range(*exact_bounds)
