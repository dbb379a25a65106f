"""Interpolation stencils, and the helpers that all interpolators share."""

from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.utils.chunking import iterate_chunks


class Stencil(NamedTuple):
    """A sparse linear map from nodal values to the values at `k` points.

    Attributes:
        indices: `... x k x width` indices into the unmasked values of one channel.
        weights: `... x k x width` weights of those values.
    """

    indices: Tensor
    weights: Tensor

    def interpolate(self, values: Tensor) -> Tensor:
        """Apply an unbatched `k x width` stencil.

        Args:
            values: `... x node_count` nodal values.

        Returns:
            `... x k` interpolated values.
        """
        indices = self.indices.to(values.device)
        weights = self.weights.to(values)
        chunks = iterate_chunks(len(indices), values.shape[:-1].numel() * indices.shape[1])
        results = [(values[..., indices[chunk]] * weights[chunk]).sum(-1) for chunk in chunks]
        return torch.cat(results, -1)


def compute_smoothstep(x: Tensor) -> Tensor:
    """Evaluate the quintic smoothstep, which is twice continuously differentiable.

    Args:
        x: Values of any shape.

    Returns:
        Values that rise from 0 at `x <= 0` to 1 at `x >= 1`.
    """
    x = x.clamp(0, 1)
    return x**3 * (10 - 15 * x + 6 * x**2)


def raise_if_outside_domain(points: Tensor, is_outside: Tensor) -> None:
    """Raise a `ValueError` if any point is flagged as outside the domain.

    Args:
        points: `k x dim` coordinates.
        is_outside: `k` flags.
    """
    if bool(is_outside.any()):
        raise ValueError(
            f"Expected points inside the domain, got {int(is_outside.sum())} of {len(points)} "
            f"outside it, such as {points[is_outside][0].tolist()}. Use the units and axis order "
            "of the domain."
        )
