"""A user-supplied module as an architecture."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from botorch_opuq.fields.layout import Layout
from botorch_opuq.networks.base import Architecture
from botorch_opuq.networks.log_std_networks import add_log_std_network
from botorch_opuq.serialization.schema import ComponentSchema
from botorch_opuq.utils.modules import restrict_to_device_transfer


@dataclass(frozen=True)
class UserModuleConfig(Architecture):
    """An architecture that builds copies of a user-supplied module.

    Attributes:
        module: The module to copy. It is never modified.
        frozen: Whether the copies are excluded from training, and work in the original units.
    """

    module: nn.Module
    frozen: bool = False

    def build(self, inputs: Layout, outputs: Layout, *, sigma: bool) -> nn.Module:
        """Copy the module, and add a log σ network if `sigma`. See `Architecture.build`."""
        network = UserModuleWrapper(copy.deepcopy(self.module), self.frozen)
        return add_log_std_network(network, inputs, outputs) if sigma else network


class UserModuleWrapper(nn.Module):
    """Calls a module in the precision of its own weights, which may be complex.

    Args:
        module: Returns the mean or, if `is_frozen`, optionally the tuple (mean, std).
        is_frozen: Whether the module is excluded from training.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "user_module_wrapper", 1, children={"module": "module"}
    )

    def __init__(self, module: nn.Module, is_frozen: bool) -> None:
        super().__init__()
        self.module = module
        self.is_frozen = is_frozen
        self.register_state_dict_post_hook(_remove_metadata_entry)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(restrict_to_device_transfer(fn), recurse)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the module to `n x *input shape`, and return the mean in the dtype of `x`."""
        return self.predict_moments(x)[0]

    def predict_moments(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Apply the module to `n x *input shape`, and return its mean and its own std or None."""
        module_dtype = next(self.module.parameters(), x).dtype.to_real()
        output = self.module(x.to(module_dtype))
        match output:
            case Tensor():
                return output.to(x.dtype), None
            case (Tensor() as mean, Tensor() as std) if self.is_frozen:
                std = std.reshape(*std.shape, *[1] * (mean.ndim - std.ndim))
                return mean.to(x.dtype), std.to(x.dtype).expand_as(mean)
        raise TypeError(
            "Expected the module to return one tensor or, with frozen=True, the two tensors "
            f"(mean, std), got a {type(output).__name__} with frozen={self.is_frozen}. Wrap it so "
            "that it returns only the predicted field."
        )

    def reinitialize_weights(self) -> None:
        """Call each layer's `reset_parameters`, or permute its weights if it has none."""
        for layer in self.module.modules():
            reset_parameters = getattr(layer, "reset_parameters", None)
            if callable(reset_parameters):
                reset_parameters()
                continue
            for weight in layer.parameters(recurse=False):
                permutation = torch.randperm(weight.numel(), device=weight.device)
                weight.data = weight.data.flatten()[permutation].view(weight.shape)


def _remove_metadata_entry(module: nn.Module, state_dict: dict[str, object], *_: object) -> None:
    """Remove the non-tensor entry that neuraloperator's models add to a state dict."""
    state_dict.pop("_metadata", None)
