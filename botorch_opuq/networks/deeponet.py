"""The NLL-DeepONet of Winovich, Daneker, Lu and Lin (arXiv 2503.03178, section 2.2)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.networks.base import Architecture, build_mlp
from botorch_opuq.networks.trunk_cache import TrunkCache
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema


@dataclass(frozen=True)
class DeepONet(Architecture):
    """Dense branch and trunk networks, whose last layers split into a mean and a log σ head.

    Attributes:
        branch: The width of each branch layer. The last is the number of basis functions.
        trunk: The width of each trunk layer, ending in the same number.
        split: The number of final layers that exist twice, once for the mean and once for σ.
        activation: The activation function after every layer except the branch's last.
        sigma_trunk: Whether σ shares the mean's trunk, has its own last `split` layers, or has a
            separate trunk.
        sigmoid: Whether branch and trunk end in sigmoids, as in Mukherjee and Roy
            (arXiv 2308.06338). A constant is subtracted from their non-negative inner product.
    """

    branch: tuple[int, ...] = (40, 40, 40)
    trunk: tuple[int, ...] = (40, 40, 40)
    split: int = 1
    activation: str = "relu"
    sigma_trunk: Literal["shared", "split", "separate"] = "split"
    sigmoid: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.split <= min(len(self.branch), len(self.trunk)):
            raise ValueError(
                f"Expected `split` to be from 1 to the number of layers, got {self.split} for "
                f"branch={self.branch} and trunk={self.trunk}. Change `split`, or add layers."
            )
        if self.branch[-1] != self.trunk[-1]:
            raise ValueError(
                "Expected `branch` and `trunk` to end in the same number of basis functions, got "
                f"{self.branch[-1]} and {self.trunk[-1]}. Make their last widths equal."
            )
        if self.sigma_trunk not in ("shared", "split", "separate"):
            raise ValueError(
                "Expected `sigma_trunk` to be 'shared', 'split' or 'separate', got "
                f"{self.sigma_trunk!r}."
            )

    @classmethod
    def published(cls) -> DeepONet:
        """Return the configuration of the paper's elliptic studies."""
        return cls((50, 50, 50, 50, 150), (30, 30, 30, 30, 150), split=2, activation="leaky_relu")

    def build(self, inputs: Layout, outputs: Layout, *, sigma: bool) -> DeepONetModule:
        """Build a `DeepONetModule`. See `Architecture.build` for the arguments."""
        return DeepONetModule(self, inputs, outputs, sigma)


class MultiHeadMLP(nn.Module):
    """Shared layers, followed by parallel heads of equal shape.

    Args:
        sizes: The number of input features, followed by the width of each layer.
        config: Supplies the activation function, and whether each head ends in a sigmoid.
        head_count: The number of heads.
        head_depth: The number of final layers that belong to each head.
        linear_output: Whether to omit the activation after the last layer.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "multi_head_mlp", 1, children={"shared_layers": "shared_layers", "heads": "heads"}
    )

    def __init__(
        self,
        sizes: list[int],
        config: DeepONet,
        *,
        head_count: int,
        head_depth: int,
        linear_output: bool,
    ) -> None:
        super().__init__()
        self.shared_layers = build_mlp(sizes[:-head_depth], config.activation)
        self.heads = nn.ModuleList()
        for _ in range(head_count):
            head = build_mlp(
                sizes[-head_depth - 1 :],
                config.activation,
                linear_output=linear_output or config.sigmoid,
            )
            if config.sigmoid:
                head.append(nn.Sigmoid())
            self.heads.append(head)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Map `... x sizes[0]` to one `... x sizes[-1]` tensor per head."""
        hidden = self.shared_layers(x)
        return [head(hidden) for head in self.heads]


class DeepONetModule(nn.Module):
    """The network that `DeepONet` builds. After training, it caches the trunk's grid values.

    Attributes:
        unit_coordinates: The `points x dim` unmasked output points, scaled to the unit cube.
        sigmoid_offset: The value subtracted from each inner product: that of two vectors of
            `sigmoid(0)`. It is 0 without sigmoids.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "deeponet",
        1,
        tensors={"unit_coordinates": TensorSchema("unit_coordinates", "points dim")},
        children={"trunk": "trunk", "branch": "branch"},
    )

    unit_coordinates: Tensor

    def __init__(self, config: DeepONet, inputs: Layout, outputs: Layout, sigma: bool) -> None:
        super().__init__()
        self.input_layout = inputs
        self.channel_count = outputs.channel_count if outputs.domain else 1
        self.domain = outputs.domain or Domain.grid(*map(range, outputs.shape))
        self.register_buffer("unit_coordinates", self.domain.to_unit(self.domain.nodes))
        self.trunk = MultiHeadMLP(
            [self.domain.dim, *config.trunk],
            config,
            head_count=2 if sigma and config.sigma_trunk != "shared" else 1,
            head_depth=len(config.trunk) if config.sigma_trunk == "separate" else config.split,
            linear_output=False,
        )
        self.branch = MultiHeadMLP(
            [inputs.size, *config.branch[:-1], config.branch[-1] * self.channel_count],
            config,
            head_count=2 if sigma else 1,
            head_depth=config.split,
            linear_output=True,
        )
        self.sigmoid_offset = config.trunk[-1] / 4 if config.sigmoid else 0.0
        self._trunk_cache = TrunkCache[list[Tensor]]()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Map `n x *input shape` to the `n x m` mean and, if there is that head, log σ."""
        x = self.input_layout.flatten(x)
        matrices = self._trunk_cache.get_or_compute(
            [self.trunk, self.branch.heads], self._compute_trunk_matrices
        )
        if matrices is None or self.sigmoid_offset:
            branch_outputs = self.branch(x)
            trunk_outputs = matrices or self.trunk(self.unit_coordinates)
            return self._compute_inner_products(branch_outputs, trunk_outputs)
        shared_features = self.branch.shared_layers(x)
        outputs = []
        for head, matrix in zip(self.branch.heads, matrices, strict=True):
            hidden = shared_features
            for layer in list(head.children())[:-1]:
                hidden = layer(hidden)
            outputs.append(torch.addmm(matrix[-1], hidden, matrix[:-1]))
        return tuple(outputs)

    def evaluate_at(self, x: Tensor, points: Tensor) -> tuple[Tensor, ...]:
        """Evaluate the network at arbitrary points.

        Args:
            x: `n x *input shape` inputs.
            points: `[n x] k x dim` coordinates, in the units of the domain.

        Returns:
            The `n x (channels * k)` mean and, if there is that head, log σ.
        """
        return self.build_point_evaluator(x)(points)

    def build_point_evaluator(self, x: Tensor) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """Run the branch once on the inputs `x`, and return `evaluate_at` for those inputs."""
        branch_outputs = self.branch(self.input_layout.flatten(x))

        def evaluate_points(points: Tensor) -> tuple[Tensor, ...]:
            trunk_outputs = self.trunk(self.domain.to_unit(points).to(x))
            return self._compute_inner_products(branch_outputs, trunk_outputs)

        return evaluate_points

    def _compute_trunk_matrices(self) -> list[Tensor]:
        """Compute the matrices to cache.

        With sigmoids, they are the trunk's outputs on the grid. Otherwise each branch head's linear
        last layer is multiplied in, giving `(width + 1) x m` weights whose last row is the bias.
        """
        trunk_outputs = self.trunk(self.unit_coordinates)
        if self.sigmoid_offset:
            return trunk_outputs
        affine_maps = []
        for head in self.branch.heads:
            weight, bias = list(head.children())[-1].parameters()
            affine_maps.append(torch.cat([weight.T, bias[None]]))
        return list(self._compute_inner_products(affine_maps, trunk_outputs))

    def _compute_inner_products(
        self, branch_outputs: list[Tensor], trunk_outputs: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """Contract each `n x (channels * basis)` branch output with its `[n x] k x basis` trunk."""
        products = []
        mean_and_log_std_bases = (trunk_outputs[0], trunk_outputs[-1])
        for coefficients, basis in zip(branch_outputs, mean_and_log_std_bases, strict=False):
            product = (coefficients.unflatten(1, (self.channel_count, -1)) @ basis.mT).flatten(1)
            products.append(product - self.sigmoid_offset if self.sigmoid_offset else product)
        return tuple(products)
