"""Base classes for modules with data-dependent shapes or a fixed precision."""

import copy
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class ResizableModule(nn.Module):
    """A module whose tensors take their shapes from the data, or from a loaded state dict.

    Args:
        buffer_names: The buffers to register. Each is initially empty.
    """

    def __init__(self, *buffer_names: str) -> None:
        super().__init__()
        for name in buffer_names:
            self.register_buffer(name, torch.empty(0, device="cpu"))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, tensor in [*self._buffers.items(), *self._parameters.items()]:
            saved_tensor = state_dict.get(prefix + name)
            if tensor is not None and saved_tensor is not None:
                tensor.data = torch.empty_like(saved_tensor, device=tensor.device)
        super()._load_from_state_dict(state_dict, prefix, *args)


class Float64Module(ResizableModule):
    """A `ResizableModule` that follows device transfers but ignores dtype conversions.

    BoTorch's analytic acquisition functions cast their model to the dtype of the candidates.
    Linear solves with a relative jitter of 1e-13 are meaningless in float32.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(restrict_to_device_transfer(fn), recurse)


def replace_children(module: ModuleT, **children: nn.Module) -> ModuleT:
    """Copy a module shallowly, with its own registry of child modules.

    Args:
        module: The module, which is not modified.
        children: The child modules to replace, by attribute name. All others are shared.
    """
    result = copy.copy(module)
    result._modules = {**module._modules, **children}
    return result


def restrict_to_device_transfer(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Remove the dtype cast from a tensor conversion.

    Args:
        convert: A conversion, as passed to `nn.Module._apply`.

    Returns:
        A function that moves a tensor to the device that `convert` would, and keeps its dtype.
    """
    return lambda tensor: tensor.to(convert(tensor.new_empty(0)).device)
