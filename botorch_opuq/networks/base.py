"""The architecture interface, and layer builders shared by all networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

from torch import nn

from botorch_opuq.fields.layout import Layout

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
}


class Architecture(ABC):
    """A configuration that builds a network for given input and output layouts.

    Any object with a `build` method is accepted in its place. Only a subclass can override the
    class attributes.

    Attributes:
        default_learning_rate: Used if `Adam.rate` is None. None selects the default of `Adam`.
        expects_function_inputs: Whether the inputs are functions on a grid, and so are scaled per
            channel instead of per value.
    """

    default_learning_rate: ClassVar[float | None] = None
    expects_function_inputs: ClassVar[bool] = False

    @abstractmethod
    def build(self, inputs: Layout, outputs: Layout, *, sigma: bool) -> nn.Module:
        """Build an untrained network.

        Args:
            inputs: The layout of one input.
            outputs: The layout of one output field, with `m` unmasked values.
            sigma: Whether the network also predicts log σ.

        Returns:
            A module that maps `n x *inputs.shape` to the mean or, with `sigma`, to (mean, log σ).
            The mean has all the values of `n x *outputs.shape` or only the unmasked ones, in C
            order. So has log σ, or it is `n x t`, with each value applying to `m / t` consecutive
            values of the field.
        """


def get_default_learning_rate(architecture: object) -> float | None:
    """Return the learning rate of `architecture`, or None if it is not an `Architecture`."""
    return architecture.default_learning_rate if isinstance(architecture, Architecture) else None


def uses_function_inputs(architecture: object) -> bool:
    """Return whether `architecture` is an `Architecture` that expects functions as inputs."""
    return isinstance(architecture, Architecture) and architecture.expects_function_inputs


def build_activation(name: str) -> nn.Module:
    """Build the activation function that `ACTIVATIONS` lists under `name`."""
    if name not in ACTIVATIONS:
        raise ValueError(f"Expected `activation` to be one of {list(ACTIVATIONS)}, got {name!r}.")
    return ACTIVATIONS[name]()


def build_mlp(
    sizes: Sequence[int], activation: str, *, linear_output: bool = False
) -> nn.Sequential:
    """Build a multilayer perceptron.

    Args:
        sizes: The number of input features, followed by the width of each layer.
        activation: The name of the activation function that follows each layer.
        linear_output: Whether to omit the activation after the last layer.

    Returns:
        A module that maps `... x sizes[0]` to `... x sizes[-1]`.
    """
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(sizes):
        layers += [nn.Linear(input_size, output_size), build_activation(activation)]
    return nn.Sequential(*(layers[:-1] if linear_output else layers))
