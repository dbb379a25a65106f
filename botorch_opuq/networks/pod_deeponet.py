"""The default DeepONet, whose trunk is the POD basis of the outputs."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from botorch_opuq.fields.layout import Layout
from botorch_opuq.networks.base import Architecture, build_mlp
from botorch_opuq.networks.log_std_networks import add_log_std_network
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema

# The fixed sizes of the neural branch (empirical). Stored weights depend on them.
_MAX_MODE_COUNT = 128
_BRANCH_WIDTHS = (128, 128, 128)


@dataclass(frozen=True)
class PODDeepONet(Architecture):
    """A POD-DeepONet whose branch is a deep-kernel Gaussian process.

    The attributes enable the terms of the branch. With an uncertainty method that has no Gaussian
    process, the branch is the sum of the neural network and the linear term, trained by Adam, and
    the other three attributes have no effect.

    Attributes:
        features: A neural network, whose last hidden layer enters the kernel.
        linear: A linear map from the input to the POD coefficients.
        rbf: A squared-exponential kernel, for smooth structure that the features miss.
        matern: A Matérn 3/2 kernel, for kinks and shocks.
        warp: Whether the network also warps the inputs of the `rbf` and `matern` kernels.
    """

    features: bool = True
    linear: bool = True
    rbf: bool = True
    matern: bool = True
    warp: bool = True

    def __post_init__(self) -> None:
        if not (self.features or self.linear or self.rbf or self.matern):
            raise ValueError(
                "Expected at least one of `features`, `linear`, `rbf` and `matern` to be True, got "
                "False for all. Enable one."
            )

    def build(self, inputs: Layout, outputs: Layout, *, sigma: bool) -> nn.Module:
        """Build the network without a Gaussian process. See `Architecture.build`."""
        if not (self.features or self.linear):
            raise ValueError(
                "Expected `features` or `linear` to be True for a branch without a Gaussian "
                "process, got False for both. Enable one, or use uncertainty=NLL()."
            )
        network = PODDeepONetModule(self, inputs, outputs)
        return add_log_std_network(network, inputs, outputs) if sigma else network


class PODDeepONetModule(nn.Module):
    """The network `center + branch(x) @ trunk`. Its output is zero until `set_trunk` is called.

    Attributes:
        center: The `m` mean output.
        trunk: `r x m` POD modes, padded with zero rows.
        branch_networks: The networks whose sum is the branch.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "pod_deeponet",
        1,
        tensors={"center": TensorSchema("center", "m"), "trunk": TensorSchema("trunk", "r m")},
        children={"branch_networks": "branch_networks"},
    )

    center: Tensor
    trunk: Tensor

    def __init__(self, config: PODDeepONet, inputs: Layout, outputs: Layout) -> None:
        super().__init__()
        self.input_layout = inputs
        mode_count = min(_MAX_MODE_COUNT, outputs.size)
        self.register_buffer("center", torch.zeros(outputs.size))
        self.register_buffer("trunk", torch.zeros(mode_count, outputs.size))
        self.branch_networks = nn.ModuleList()
        if config.linear:
            self.branch_networks.append(nn.Linear(inputs.size, mode_count))
        if config.features:
            sizes = [inputs.size, *_BRANCH_WIDTHS, mode_count]
            self.branch_networks.append(build_mlp(sizes, "gelu", linear_output=True))

    def set_trunk(self, center: Tensor, modes: Tensor) -> None:
        """Set the fixed basis.

        Args:
            center: The `m` mean output.
            modes: The leading POD modes as rows of length `m`. Rows beyond `r` are ignored.
        """
        self.center.copy_(center)
        self.trunk[: len(modes)] = modes[: len(self.trunk)]

    def forward(self, x: Tensor) -> Tensor:
        """Map `n x *input shape` to the `n x m` mean."""
        x = self.input_layout.flatten(x)
        coefficients = torch.stack([network(x) for network in self.branch_networks]).sum(0)
        return torch.addmm(self.center, coefficients, self.trunk)
