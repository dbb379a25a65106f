"""Gaussian random fields that can be evaluated and differentiated exactly, anywhere."""

import numpy as np

# The period exceeds the unit cube by this many length scales: the covariance there is 1.5e-8.
_PERIOD_MARGIN = 6.0
# The highest frequency times the length scale: the spectrum there is 1.3e-14 of its peak.
_BANDWIDTH = 8.0


class GaussianField:
    """The Gaussian field with the covariance `exp(-|x - y|² / 2 length²)` on the unit cube.

    A sample is `standard_normal(basis_size) @ evaluate_basis(points)`. The basis is a Fourier
    series whose period is long enough to change the covariance by less than 1e-7.

    Args:
        length: The length scale.
        dim: The number of spatial dimensions.

    Attributes:
        basis_size: The number of basis functions.
    """

    def __init__(self, length: float, dim: int) -> None:
        if not 0 < length < np.inf:
            raise ValueError(f"Expected `length` to be positive and finite, got {length!r}.")
        base_frequency = 2 * np.pi / (1 + _PERIOD_MARGIN * length)
        max_harmonic = int(np.ceil(_BANDWIDTH / length / base_frequency))
        self._frequencies = base_frequency * np.arange(-max_harmonic, max_harmonic + 1)
        spectrum = np.exp(-((self._frequencies * length) ** 2) / 2)
        self._amplitudes = np.sqrt(2 * spectrum / spectrum.sum())
        self.dim = dim
        self.basis_size = len(spectrum) ** dim

    def evaluate_basis(
        self, points: np.ndarray, derivative_orders: tuple[int, ...] | None = None
    ) -> np.ndarray:
        """Evaluate the basis functions, or a partial derivative of them.

        Args:
            points: `k x dim` coordinates.
            derivative_orders: The order of the derivative along each axis; None for all 0.

        Returns:
            `basis_size x k` values.
        """
        values = np.ones((1, len(points)))
        for coordinates, order in zip(points.T, derivative_orders or (0,) * self.dim, strict=True):
            axis_basis = self.evaluate_axis_basis(coordinates, order)
            values = (values[:, None] * axis_basis).reshape(-1, len(points))
        return values

    def evaluate_axis_basis(self, coordinates: np.ndarray, derivative_order: int = 0) -> np.ndarray:
        """Evaluate the 1-D functions whose tensor products are the basis.

        Args:
            coordinates: `k` coordinates along one axis.
            derivative_order: The order of the derivative.

        Returns:
            `frequencies x k` values.
        """
        # At this phase, each pair of opposite frequencies spans the sine and the cosine.
        phase = (2 * derivative_order - 1) * np.pi / 4
        cosines = np.cos(np.outer(self._frequencies, coordinates) + phase)
        return (self._amplitudes * self._frequencies**derivative_order)[:, None] * cosines
