"""A fixed polynomial basis, for scattered observations from which no POD can be computed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain


@dataclass(frozen=True)
class _BasisConstants:
    """Empirical limits on the size of the basis."""

    # The basis grows with the data, so that each term is well determined.
    observations_per_term: int = 64
    # Even little data gets enough terms for a smooth field.
    min_terms_per_axis: int = 7
    # These two bound the cost of a training step.
    max_terms_per_axis: int = 48
    max_terms: int = 400


_CONSTANTS = _BasisConstants()


class ChebyshevBasis:
    """Tensor products of Chebyshev polynomials on the bounding box of a domain.

    The polynomial of degree `d` is divided by `(1 + d / 2)²`, an empirical decay that biases
    gradient descent towards smooth fields.

    Args:
        domain: The domain of the fields.
        observation_count: The number of training values per channel, over all runs.

    Attributes:
        terms_per_axis: The number of degrees along each axis.
        term_count: The number of basis functions.
    """

    def __init__(self, domain: Domain, observation_count: int) -> None:
        target_count = max(
            observation_count // _CONSTANTS.observations_per_term,
            _CONSTANTS.min_terms_per_axis**domain.dim,
        )
        target_count = min(target_count, _CONSTANTS.max_terms)
        self.domain = domain
        self.terms_per_axis = min(
            round(target_count ** (1 / domain.dim)), _CONSTANTS.max_terms_per_axis
        )
        self.term_count = self.terms_per_axis**domain.dim

    def evaluate_at(self, coefficients: Tensor, points: Tensor) -> Tensor:
        """Evaluate expansions in the basis.

        Args:
            coefficients: `... x n x (channels term_count)`.
            points: `[n x] j x dim`, in the domain's coordinates.

        Returns:
            `... x n x (channels j)` values.
        """
        degrees = torch.arange(self.terms_per_axis, device=coefficients.device).to(coefficients)
        angles = self.domain.to_unit(points).clamp(-1, 1).acos().to(coefficients)
        axis_polynomials = (angles.movedim(-1, 0)[..., None, :] * degrees[:, None]).cos_()
        axis_polynomials.div_((1 + degrees[:, None] / 2) ** 2)
        values = coefficients.unflatten(-1, (-1, self.terms_per_axis)) @ axis_polynomials[0]
        for polynomials in axis_polynomials[1:]:
            values = values.unflatten(-2, (-1, self.terms_per_axis))
            values = (values * polynomials[..., None, :, :]).sum(-2)
        return values.flatten(-2)
