"""A cache of trunk outputs, invalidated by any change of the weights."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class TrunkCache(Generic[T]):
    """Caches one value that depends only on the weights of some modules.

    The weights are compared by value, so no way of modifying them leaves the entry stale.
    """

    def __init__(self) -> None:
        self._weights: Tensor | None = None
        self._value: T | None = None

    def get_or_compute(
        self, modules: Sequence[nn.Module], compute_value: Callable[[], T]
    ) -> T | None:
        """Return the cached value, after recomputing it if the weights have changed.

        Args:
            modules: The modules on whose weights the value depends.
            compute_value: Computes the value from the current weights.

        Returns:
            The value, or None if it cannot be cached: a weight requires gradients, a module has
            forward hooks such as those of dropout, or the cache is empty during `torch.export`.
        """
        layers = [layer for module in modules for layer in module.modules()]
        weights = [
            weight
            for layer in layers
            for weight in layer._parameters.values()
            if weight is not None
        ]
        has_hooks = any(layer._forward_pre_hooks or layer._forward_hooks for layer in layers)
        if has_hooks or any(weight.requires_grad for weight in weights):
            return None
        if torch.compiler.is_exporting():
            return self._value
        flat_weights = torch.cat([weight.flatten() for weight in weights])
        if self._weights is None or not _are_identical(self._weights, flat_weights):
            with torch.inference_mode(False):
                self._value = compute_value()
            self._weights = flat_weights
        return self._value


def _are_identical(first: Tensor, second: Tensor) -> bool:
    return (
        first.dtype == second.dtype and first.device == second.device and torch.equal(first, second)
    )
