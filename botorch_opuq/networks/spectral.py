"""A spectral convolution whose truncated Fourier transforms are real matrix products.

Activations are `*grid x batch x channels`. In that order, the transform of each axis and the mixing
of the modes are single matrix products on contiguous memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from botorch_opuq.networks.grid import Grid
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema

# A layer starts close to the identity. The scales of its random initial weights are empirical.
_SPECTRAL_INITIAL_SCALE = 0.1
_POINTWISE_INITIAL_SCALE = 0.5


class TruncatedDFT:
    """The discrete Fourier transform between a grid and its lowest modes.

    Args:
        grid: The grid of the transformed values.
        mode_counts: The first axis keeps the wavenumbers `0 <= k < mode_counts[0]`, and each other
            axis keeps `|k| < mode_counts[axis]`.
        padding: A non-periodic axis gets a period of `1 + padding` times its length, which is
            equivalent to zero padding and has no cost.
        reference: A tensor with the dtype and device of the transformed values.

    Attributes:
        mode_count: The total number of modes.
    """

    def __init__(
        self, grid: Grid, mode_counts: Sequence[int], padding: float, reference: Tensor
    ) -> None:
        self.grid_shape = grid.shape
        self.mode_count = mode_counts[0] * math.prod(2 * count - 1 for count in mode_counts[1:])
        self._forward_matrices: list[Tensor] = []
        self._inverse_matrices: list[Tensor] = []
        for axis, (coordinates, weights) in enumerate(grid.axis_quadratures):
            period = 1 if grid.periodic[axis] else 1 + padding
            min_wavenumber = 0 if axis == 0 else 1 - mode_counts[axis]
            wavenumbers = torch.arange(min_wavenumber, mode_counts[axis], device="cpu")
            angles = 2 * math.pi / period * wavenumbers[:, None] * coordinates
            cosines = angles.cos()
            sines = angles.sin()
            basis = torch.stack([cosines, -sines], 1)
            if axis == 0:
                # The input is real, so each positive wavenumber also represents its conjugate.
                multiplicities = 1 + (wavenumbers > 0)
            else:
                # The input is complex, with the real parts followed by the imaginary parts.
                basis = torch.cat([basis, torch.stack([sines, cosines], 1)], 2)
                weights = weights.repeat(2)
                multiplicities = torch.ones_like(wavenumbers)
            # On a grid coarser than the training grid, modes above the Nyquist limit would alias.
            is_resolved = 2 * wavenumbers.abs() <= len(coordinates) * period
            basis = basis * is_resolved[:, None, None]
            forward_matrix = (basis * weights / period).flatten(0, 1)
            inverse_matrix = (basis * multiplicities[:, None, None]).flatten(0, 1).T
            self._forward_matrices.append(forward_matrix.to(reference))
            self._inverse_matrices.append(inverse_matrix.to(reference))

    def compute_spectrum(self, x: Tensor) -> Tensor:
        """Transform `*grid x b x c` values to `modes x 2 x b x c` real and imaginary parts."""
        spectrum = x.reshape(1, self.grid_shape[0], -1)
        next_axis_sizes = [*self.grid_shape[1:], 1]
        for matrix, next_size in zip(self._forward_matrices, next_axis_sizes, strict=True):
            spectrum = torch.bmm(matrix.expand(len(spectrum), -1, -1), spectrum)
            spectrum = spectrum.view(-1, 2 * next_size, spectrum.shape[2] // next_size)
        return spectrum.view(self.mode_count, 2, *x.shape[-2:])

    def add_inverse_transform(self, x: Tensor, spectrum: Tensor) -> Tensor:
        """Add the inverse transform of a spectrum to grid values, in one fused product.

        Args:
            x: Contiguous `*grid x b x c` values.
            spectrum: `modes x 2 x b x c` real and imaginary parts.

        Returns:
            The `*grid x b x c` sum.
        """
        column_count = math.prod(spectrum.shape[2:])
        for matrix in reversed(self._inverse_matrices[1:]):
            spectrum = spectrum.reshape(-1, matrix.shape[1], column_count)
            spectrum = torch.bmm(matrix.expand(len(spectrum), -1, -1), spectrum)
            column_count *= len(matrix) // 2
        rows = x.view(self.grid_shape[0], -1)
        total = torch.addmm(rows, self._inverse_matrices[0], spectrum.view(-1, column_count))
        return total.view(x.shape)


class SpectralLayer(nn.Module):
    """A complex `width x width` matrix for each mode, plus a pointwise linear layer."""

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "spectral_layer",
        1,
        tensors={
            "real_weight": TensorSchema("real_weight", "modes width width"),
            "imaginary_weight": TensorSchema("imaginary_weight", "modes width width"),
        },
        children={"pointwise_linear": "pointwise_linear"},
    )

    def __init__(self, mode_count: int, width: int) -> None:
        super().__init__()
        self.real_weight = _sample_spectral_weight(mode_count, width)
        self.imaginary_weight = _sample_spectral_weight(mode_count, width)
        self.pointwise_linear = nn.Linear(width, width)
        self.pointwise_linear.weight.data.mul_(_POINTWISE_INITIAL_SCALE).add_(torch.eye(width))

    def forward(self, x: Tensor, dft: TruncatedDFT, lifting_matrix: Tensor | None = None) -> Tensor:
        """Apply the layer.

        Args:
            x: `*grid x b x width` values, or `*grid x b x c` with `lifting_matrix`.
            dft: The transform on the grid of `x`.
            lifting_matrix: A `width x c` matrix to apply to `x` first. It commutes with the
                transform, so only the `c` input channels are transformed.

        Returns:
            `*grid x b x width` values.
        """
        spectrum = dft.compute_spectrum(x)
        pointwise_weight: Tensor = self.pointwise_linear.weight
        if lifting_matrix is not None:
            spectrum = spectrum @ lifting_matrix.T
            pointwise_weight = pointwise_weight @ lifting_matrix
        real, imaginary = spectrum.unbind(1)
        spectrum_times_i = torch.cat([-imaginary, real], 1)
        mixed_spectrum = torch.baddbmm(
            spectrum.flatten(1, 2) @ self.real_weight, spectrum_times_i, self.imaginary_weight
        )
        pointwise_output = linear(x, pointwise_weight, self.pointwise_linear.bias)
        return dft.add_inverse_transform(pointwise_output, mixed_spectrum.view(spectrum.shape))


def _sample_spectral_weight(mode_count: int, width: int) -> nn.Parameter:
    weight = torch.randn(mode_count, width, width) * _SPECTRAL_INITIAL_SCALE / width**0.5
    return nn.Parameter(weight)
