"""Functionals that run user code, written with torch, NumPy or plain Python."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor

from botorch_opuq.fields.functionals import Functional, NonlinearFunctional
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.utils.validation import as_tensor

_PROBE_ROW_COUNT = 3
# The finite-difference step, as a fraction of the difference between two runs.
_PROBE_STEP = 1e-3
_PROBE_RELATIVE_TOLERANCE = 0.02


class ParameterDecoder(Protocol):
    """The part of a search space that converts inputs to a function's `parameters` argument."""

    @property
    def names(self) -> tuple[str, ...] | None:
        """The names of the parameters, or None for plain bounds."""

    @property
    def parameters(self) -> Sequence[Any]:
        """The parameters, whose `levels` are None if they are continuous."""

    def to_parameters(self, x: Tensor) -> dict[str, Any]:
        """Convert `d` inputs to Python values by name."""


class SubclassFunctional(NonlinearFunctional):
    """The function that a user's subclass of `Quantity` returned from `bind`."""

    def is_differentiable(self, values: Tensor, inputs: Tensor | None = None) -> bool:
        return _has_correct_gradient(self, values, None, [])


@dataclass(frozen=True, eq=False)
class CallableFunctional(Functional):
    """A user's function of one run's outputs and, optionally, its parameters.

    Attributes:
        function: The function.
        layout: The layout of the flat values.
        takes_parameters: Whether the function has a second argument.
        search_space: Names the inputs. Without names, the function gets the `d` inputs.
    """

    function: Callable[..., Any]
    layout: OutputLayout
    takes_parameters: bool = False
    search_space: ParameterDecoder | None = None

    @property
    def needs_inputs(self) -> bool:
        return self.takes_parameters

    def __call__(self, values: Tensor, inputs: Tensor | None = None) -> Tensor:
        batch_shape = values.shape[:-1]
        rows = values.reshape(-1, values.shape[-1])
        if not self.takes_parameters or inputs is None:
            return self.evaluate_rows(rows).reshape(batch_shape)
        input_rows = inputs.to(values).expand(*batch_shape, -1).reshape(len(rows), -1)
        space = self.search_space
        if space is None or space.names is None:
            return self.evaluate_rows(rows, input_rows).reshape(batch_shape)
        columns = dict(zip(space.names, input_rows.T, strict=True))
        # The space of an Ax experiment adds its fixed and derived parameters, which have no column.
        complete_parameters = getattr(space, "complete_parameters", dict)
        discrete_columns = self._list_discrete_columns()
        if not discrete_columns:
            return self.evaluate_rows(rows, complete_parameters(columns)).reshape(batch_shape)
        # Discrete parameters are Python values, so each combination is a batch of its own.
        levels, groups = input_rows.detach()[:, discrete_columns].unique(dim=0, return_inverse=True)
        result = rows.new_zeros(len(rows))
        for group in range(len(levels)):
            indices = (groups == group).nonzero()[:, 0]
            decoded = space.to_parameters(input_rows[indices[0]].detach())
            parameters = {
                name: decoded[name] if position in discrete_columns else column[indices]
                for position, (name, column) in enumerate(columns.items())
            }
            group_values = self.evaluate_rows(rows[indices], complete_parameters(parameters))
            result = result.index_put((indices,), group_values)
        return result.reshape(batch_shape)

    def is_differentiable(self, values: Tensor, inputs: Tensor | None = None) -> bool:
        inputs = inputs if self.takes_parameters else None
        return _has_correct_gradient(self, values, inputs, self._list_discrete_columns())

    def evaluate_rows(
        self, rows: Tensor, parameters: Mapping[str, Any] | Tensor | None = None
    ) -> Tensor:
        """Evaluate the function on `n x m` values.

        Args:
            rows: The values.
            parameters: `n x d` inputs or, by name, `n` values or one Python value.

        Returns:
            `n` values.
        """
        if self.takes_parameters and parameters is None:
            raise ValueError(
                "Expected the parameters of each run for a function of (outputs, parameters), got "
                "None. Pass parameters=, or give the function's second argument a default."
            )
        other_arguments = (parameters,) if self.takes_parameters else ()
        outputs = self.layout.unflatten(rows)
        labels = self.layout.blocks[0].labels
        try:
            return _map_function(self.function, (outputs, *other_arguments), len(rows)).to(rows)
        except (IndexError, TypeError):
            if not labels or not isinstance(outputs, Tensor):
                raise
        # The function indexes a labelled array, such as a Series, by label.
        outputs = dict(zip(labels, outputs.unbind(1), strict=True))
        return _map_function(self.function, (outputs, *other_arguments), len(rows)).to(rows)

    def _list_discrete_columns(self) -> list[int]:
        parameters = () if self.search_space is None else self.search_space.parameters
        return [index for index, parameter in enumerate(parameters) if parameter.levels is not None]


def _split_differentiable(tensor: Tensor) -> list[Any]:
    return [row.clone() for row in tensor]


def _split_detached(tensor: Tensor) -> list[Any]:
    return list(tensor.detach().to("cpu", copy=True))


def _split_to_numpy(tensor: Tensor) -> list[Any]:
    return list(tensor.detach().to("cpu", copy=True).numpy())


# The types in which a function gets its (outputs, parameters), in the order in which they are
# tried. All are copies, because the function may modify its arguments.
_ARGUMENT_SPLITTERS = (
    (_split_differentiable, _split_differentiable),
    (_split_detached, _split_detached),
    (_split_detached, _split_to_numpy),
    (_split_to_numpy, _split_to_numpy),
)


def _split_runs(argument: Any, split: Callable[[Tensor], list[Any]], runs: range) -> list[Any]:
    """Convert a batched tensor, a Python value or a dict of those to one argument per run."""
    if isinstance(argument, Mapping):
        columns = [_split_runs(value, split, runs) for value in argument.values()]
        return [dict(zip(argument, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(argument, Tensor):
        return split(argument[runs.start : runs.stop])
    return [argument] * len(runs)


def _map_leaves(convert: Callable[[Any], Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        {name: convert(value) for name, value in argument.items()}
        if isinstance(argument, Mapping)
        else convert(argument)
        for argument in arguments
    )


def _map_function(function: Callable[..., Any], arguments: tuple[Any, ...], count: int) -> Tensor:
    """Apply a function of one run to `count` runs: vectorised if it allows, and else in a loop."""
    in_dims = _map_leaves(lambda x: 0 if isinstance(x, Tensor) else None, arguments)
    copies = _map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, arguments)
    try:
        result = torch.vmap(function, in_dims)(*copies)
    except Exception:  # `vmap` supports neither NumPy nor data-dependent control flow.
        result = None
    if isinstance(result, Tensor):
        return _as_scalars(result, count)
    results: list[Any] = []
    errors: list[Exception] = []
    with warnings.catch_warnings():
        # NumPy and torch warn about the conversions between their types that are tried here.
        warnings.filterwarnings("ignore", ".*(__array_wrap__|__array__|requires_grad=True).*")
        while len(results) < count:
            # The chunks double in size, so that a type that fails converts few runs.
            runs = range(len(results), min(2 * len(results) + 1, count))
            pairs = zip(arguments, _ARGUMENT_SPLITTERS[len(errors)], strict=False)
            columns = [_split_runs(argument, split, runs) for argument, split in pairs]
            try:
                results += list(map(function, *columns))
            except Exception as error:
                errors.append(error)
                if len(errors) == len(_ARGUMENT_SPLITTERS):
                    raise errors[0] from error
    if all(isinstance(value, Real) for value in results):
        return torch.tensor(results, dtype=torch.float64, device="cpu")
    scalars = [_as_scalars(value, None) for value in results]
    return torch.cat([scalar.to(scalars[0].device) for scalar in scalars])


def _as_scalars(value: Any, count: int | None) -> Tensor:
    """Check the function's value for one run, or its `count` stacked values."""
    name = "the value of the quantity"
    if value is None:
        raise ValueError(f"Expected {name} to be a number, got None. Return the value.")
    tensor = as_tensor(value, name, allow_complex=True)
    if tensor.numel() != (count or 1) or tensor.is_complex():
        shape = tuple(tensor.shape[1:] if count else tensor.shape)
        raise ValueError(
            "Expected the quantity to return a real number or scalar tensor for one run, got "
            f"shape {shape} and dtype {tensor.dtype}. End the function with a real reduction."
        )
    return tensor.reshape(-1)


def _has_correct_gradient(
    functional: Functional, values: Tensor, inputs: Tensor | None, discrete_columns: list[int]
) -> bool:
    """Compare autograd with central differences along the lines between runs."""
    with torch.inference_mode(False), torch.enable_grad():
        given = [values] if inputs is None else [values, inputs.to(values.device)]
        points = [tensor[:_PROBE_ROW_COUNT].detach().double().clone() for tensor in given]
        directions = [rows.roll(1, 0) - rows if len(rows) > 1 else rows.clone() for rows in points]
        if inputs is not None:
            directions[1][:, discrete_columns] = 0

        def evaluate_along_lines(steps: Tensor) -> Tensor:
            pairs = zip(points, directions, strict=True)
            return functional(*(rows + steps[:, None] * direction for rows, direction in pairs))

        steps = torch.zeros_like(points[0][:, 0], requires_grad=True)
        centers = evaluate_along_lines(steps)
        if not centers.requires_grad:
            return False
        (slopes,) = torch.autograd.grad(centers.sum(), steps, materialize_grads=True)
    with torch.no_grad():
        if not bool(slopes.any()):  # A step function has different values, but no slope.
            return bool((centers == centers[0]).all())
        rises = evaluate_along_lines(steps + _PROBE_STEP) - evaluate_along_lines(
            steps - _PROBE_STEP
        )
        error = (rises - 2 * _PROBE_STEP * slopes).abs()
        rounding_error = torch.finfo(torch.float32).eps * centers.abs()
        is_correct = error <= _PROBE_RELATIVE_TOLERANCE * rises.abs() + rounding_error
        return 2 * int(is_correct.sum()) >= len(is_correct)
