"""The interface between a campaign and its goal."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from torch import Tensor

from botorch_opuq.campaign.round import Round
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.quantities import Constraint
from botorch_opuq.search_space.feasible_set import SimulatorArgument
from botorch_opuq.search_space.parameters import ParameterValue
from botorch_opuq.search_space.space import SearchSpace
from botorch_opuq.utils.validation import ArrayLike


class Goal(ABC):
    """A search space, and a policy that selects inputs from it with torch's global generator.

    Attributes:
        input_template: An empty `0 x *input_shape` tensor with the inputs' dtype and device.
        initial_design_size: The default of the campaign's `n_initial`.
        input_domain: The domain of the inputs, if they are functions on a known one.
        search_space: The parameters, or None for a pool without labels.
    """

    input_template: Tensor
    initial_design_size: int
    input_domain: Domain | None = None
    search_space: SearchSpace | None = None

    @abstractmethod
    def describe_search_space(self) -> dict[str, object]:
        """Return JSON data that identifies the search space in a campaign's directory."""

    @abstractmethod
    def sample_initial_design(
        self, count: int, seed: int, skip_count: int, excluded_X: Tensor
    ) -> Tensor:
        """Continue the initial design.

        Args:
            count: The number of inputs.
            seed: Determines the design.
            skip_count: The number of inputs already drawn from it.
            excluded_X: The inputs of all runs so far, which are not repeated.

        Returns:
            `count x *input_shape` inputs, or fewer if the search space is exhausted.
        """

    @abstractmethod
    def select_candidates(
        self,
        model: Model,
        round: Round,
        constraints: Sequence[Constraint],
        acq_function: AcquisitionFunction | None,
    ) -> Tensor:
        """Select the inputs of a round.

        Args:
            model: The model, fitted to the results of `round`.
            round: The batch size and the runs so far.
            constraints: The campaign's outcome constraints.
            acq_function: The function to maximise, or None for the goal's default policy.

        Returns:
            `round.q x *input_shape` new inputs, or fewer if the search space is exhausted.
        """

    def parse_inputs(self, X: Any, name: str = "X") -> Tensor:
        """Convert a user's inputs, aligning labelled ones by name. They may be out of bounds.

        Args:
            X: `n` inputs, or one input without a batch axis.
            name: The argument name for error messages.

        Returns:
            `n x *input_shape` finite inputs with the dtype and device of `input_template`.
        """
        if self.search_space is not None:
            X = self.search_space.parse_inputs(X, name)
        input_shape = tuple(self.input_template.shape[1:])
        rows = Layout(input_shape, self.input_domain).validate_and_flatten_rows(X, name).detach()
        if rows.ndim > 2 or not rows.numel():
            raise ValueError(
                f"Expected one or more inputs in {name}, got shape {tuple(rows.shape)}. Pass one "
                "input per row."
            )
        return rows.to(self.input_template).view(-1, *input_shape)

    def validate_batch(self, X: Tensor) -> Tensor:
        """Check a proposed batch against the search space.

        Args:
            X: `n x *input_shape` inputs.

        Returns:
            `X`, in which entries that rounding has moved past a bound are clamped.
        """
        space = self.search_space
        if space is None:
            return X
        clamped_X = X.clamp(*space.bounds.to(X))
        for x, clamped_x in zip(X, clamped_X, strict=True):
            is_rounded = space.match_inputs(x, clamped_x[None])
            if violation := space.explain_violation(clamped_x if is_rounded else x):
                raise ValueError(
                    f"Expected `acquisition` to return inputs in the search space, but {violation}."
                    " Return an acquisition function, which the campaign maximises within it."
                )
        return clamped_X

    def to_argument(self, x: Tensor) -> SimulatorArgument:
        """Copy one input to the form that the simulator gets."""
        return x.clone() if self.search_space is None else self.search_space.to_argument(x)

    def to_parameters(self, x: Tensor) -> dict[str, ParameterValue] | None:
        """Convert one input to a dict by name, or return None for a pool without labels."""
        return None if self.search_space is None else self.search_space.to_parameters(x)

    def resolve_batch(self, batch: ArrayLike) -> ArrayLike:
        """Convert the `batch` that an acquisition rule returned to inputs."""
        return batch
