"""Conversion of the result of a user's `offset` to flat vectors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from botorch_opuq.fields.output_layout import OutputBlock, OutputLayout
from botorch_opuq.utils.validation import as_tensor


def flatten_offset(offset: Any, layout: OutputLayout, X: Tensor) -> Tensor:
    """Broadcast and flatten known additive terms.

    Args:
        offset: `n` rows that broadcast to the output or, for named outputs, a dict of those. An
            output that the dict omits has no offset.
        layout: The layout of the outputs.
        X: The `n x d` inputs at which `offset` was evaluated.

    Returns:
        `n x m` values.
    """
    terms = offset if isinstance(offset, Mapping) else {"": offset}
    if not terms or not set(terms) <= set(layout.names):
        expected = "one array" if layout.names == ("",) else f"a dict with keys in {layout.names}"
        raise ValueError(
            f"Expected offset to return {expected}, got {type(offset).__name__} with the keys "
            f"{[name for name in terms if name]}. Return the same form as the simulator."
        )
    parts = [
        _flatten_term(as_batch_result(terms[block.name], "offset", X, block.is_complex), block)
        if block.name in terms
        else X.new_zeros(X.shape[0], block.size)
        for block in layout.blocks
    ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def as_batch_result(result: Any, name: str, X: Tensor, allow_complex: bool = False) -> Tensor:
    """Validate what a user's function returned for a batch of inputs.

    Args:
        result: The returned value.
        name: The argument name of the function, for error messages.
        X: Its `n x d` inputs.
        allow_complex: Whether complex values are valid.

    Returns:
        An `n x ...` tensor with at least two dimensions, on the device of `X`.
    """
    if X.requires_grad and torch.is_grad_enabled() and not isinstance(result, Tensor):
        raise TypeError(
            f"Expected {name} to return a tensor, so that it is differentiable, got a "
            f"{type(result).__name__}. Implement it with torch operations."
        )
    rows = as_tensor(result, f"{name}'s result", allow_complex=allow_complex).to(X.device)
    if rows.shape[:1] != X.shape[:1]:
        raise ValueError(
            f"Expected {name} to return one row per input ({len(X)} rows), got shape "
            f"{tuple(rows.shape)}. Implement it for a batch of inputs."
        )
    return rows[:, None] if rows.ndim == 1 else rows


def _flatten_term(rows: Tensor, block: OutputBlock) -> Tensor:
    shape = block.layout.shape
    rows = block.layout.broadcast_rows(rows)
    row_shape = tuple(rows.shape[1:])
    if row_shape not in (shape, (math.prod(shape),), (*shape, 1)) and (*row_shape, 1) != shape:
        raise ValueError(
            f"Expected each row of offset's result to have shape {shape}, got {row_shape}. Return "
            "one field or one number per input."
        )
    coordinates = None
    if block.is_moving and block.layout.domain is not None:
        coordinates = rows.real.new_zeros(rows.shape[0], *block.layout.domain.nodes.shape)
    return block.flatten(rows.reshape(-1, *shape), coordinates)
