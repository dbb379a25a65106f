"""The distribution of a model's outputs, before it is wrapped as a BoTorch posterior."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian


class OutputDistribution(NamedTuple):
    """The distribution of a model's `k` outputs: a Gaussian, optionally transformed.

    Attributes:
        gaussian: The distribution of `... x q x m` values.
        transform: Maps `... x m` values to `... x k` outputs, or None for the identity.
        output_count: `k`.
    """

    gaussian: FactoredGaussian
    transform: Callable[[Tensor], Tensor] | None
    output_count: int
