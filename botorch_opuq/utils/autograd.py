"""Control of autograd's modes for predictions and for cached tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@contextmanager
def disable_inference_mode() -> Iterator[None]:
    """Create tensors that autograd can use later, without changing whether it records.

    A tensor that outlives the call must not be an inference tensor, which cannot be saved for a
    backward pass. `torch.inference_mode(False)` alone would also enable gradients.
    """
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        yield


def cached_constant(compute: Callable[..., T]) -> "cached_property[T]":
    """Define a `cached_property` whose tensors do not depend on the first caller's autograd mode.

    Args:
        compute: The method that computes the value.
    """
    return cached_property(disable_inference_mode()(compute))


def enable_grad_if_required(*inputs: object) -> AbstractContextManager[None]:
    """Record a graph only if gradients are enabled, and one of `inputs` requires them.

    Args:
        inputs: Tensors. Other objects never require gradients.
    """
    requires_grad = any(isinstance(value, Tensor) and value.requires_grad for value in inputs)
    return torch.set_grad_enabled(requires_grad and torch.is_grad_enabled())
