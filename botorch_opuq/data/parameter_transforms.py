"""Monotone transforms of single parameters, which are finite and smooth for every real value."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

TransformName: TypeAlias = Literal["auto", "log", "sqrt"] | None

EXPONENTS: dict[TransformName, float] = {"log": 0.0, "sqrt": 0.5, None: 1.0}
"""The exponent of `apply_power_transform` for each fixed transform."""

# Empirical: the transform differs from the power law by 2.5e-5 at the smallest training value, and
# maps 0 to a point about two decades below that value.
_RELATIVE_LINEAR_WIDTH = 0.01
# Avoids the division by 0 in the logarithmic limit, with an error below the rounding error.
_MIN_EXPONENT = 1e-10


class ParameterSpec(NamedTuple):
    """What is known about one input column before the fit.

    Attributes:
        name: The name that `print(model)` shows.
        transform: A key of `EXPONENTS`, or "auto" to select one from the data.
        is_discrete: Whether the column is declared to have no values between its levels.
    """

    name: str
    transform: TransformName = "auto"
    is_discrete: bool = False


def get_fixed_exponents(parameters: Sequence[ParameterSpec], like: Tensor) -> Tensor:
    """Return the `p` float64 exponents on the device of `like`. They are 1 for "auto"."""
    exponents = [EXPONENTS.get(parameter.transform, 1.0) for parameter in parameters]
    return like.new_tensor(exponents, dtype=torch.float64)


def compute_linear_widths(inputs: Tensor) -> Tensor:
    """Return the `p` magnitudes below which the transforms of `n x p` inputs are linear."""
    magnitudes = inputs.double().abs()
    smallest = magnitudes.where(magnitudes > 0, torch.inf).amin(0)
    return _RELATIVE_LINEAR_WIDTH * smallest.nan_to_num(posinf=1.0)


def apply_power_transform(inputs: Tensor, exponents: Tensor, linear_widths: Tensor) -> Tensor:
    """Compute `sinh(exponent * asinh(input / linear_width)) / exponent`.

    Far above `linear_width`, this is an affine function of `input ** exponent`, or of `log(input)`
    for the exponent 0. It is odd, and linear around 0.

    Args:
        inputs: `... x p`.
        exponents: `... x p` values in [0, 1], broadcast against `inputs`.
        linear_widths: `p` results of `compute_linear_widths`.

    Returns:
        `... x p` float64 values.
    """
    exponents = exponents.clamp_min(_MIN_EXPONENT)
    return (exponents * (inputs / linear_widths).asinh()).sinh() / exponents
