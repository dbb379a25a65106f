"""Sequential greedy generation of a batch of candidates, for `Campaign` and for Ax."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions import UnsupportedError
from torch import Tensor

from botorch_opuq.acquisition.penalty import ViolationFunction
from botorch_opuq.optim.search_region import SearchRegion

# Empirical. In the unit cube, a candidate keeps this distance from the pending inputs, or half
# their distance from the nearest successful run if that is more.
_MIN_PENDING_DISTANCE = 1e-2


class CandidateGenerator(ABC):
    """Builds a batch one candidate at a time. A subclass implements `rank_candidates`.

    Args:
        region: The search space, and the inputs that have been simulated.
    """

    def __init__(self, region: SearchRegion) -> None:
        self.region = region

    @abstractmethod
    def rank_candidates(self, X_pending: Tensor) -> Tensor:
        """Search for the next single candidate.

        Args:
            X_pending: `k x d` inputs without a result, including the batch so far; `k` may be 0.

        Returns:
            `n x d` alternatives, best first. They may include simulated or pending inputs.
        """

    def generate_candidates(self, q: int, X_pending: Tensor) -> Tensor:
        """Generate distinct candidates that are neither simulated nor pending.

        Random numbers are drawn from torch's global generator.

        Args:
            q: The batch size.
            X_pending: `k x d` inputs that are being simulated; `k` may be 0.

        Returns:
            `q x d` candidates, or fewer if a search finds only duplicates.
        """
        initial_pending_count = len(X_pending)
        for _ in range(q):
            excluded_X = torch.cat([self.region.simulated_X, X_pending])
            self.region.update_probing(X_pending)
            candidates = self.rank_candidates(X_pending)
            candidate = next((x for x in candidates if not contains_row(excluded_X, x)), None)
            if candidate is None:
                break
            X_pending = torch.cat([X_pending, candidate[None]])
        return X_pending[initial_pending_count:]


class AcquisitionCandidateGenerator(CandidateGenerator):
    """Maximises a given acquisition function.

    Args:
        acq_function: The acquisition function. Its `X_pending` is replaced when inputs are pending.
            If it does not support that, the candidates keep a distance from the pending inputs.
        region: The search space, and the inputs that have been simulated.
    """

    def __init__(self, acq_function: AcquisitionFunction, region: SearchRegion) -> None:
        super().__init__(region)
        self.acq_function = acq_function

    def rank_candidates(self, X_pending: Tensor) -> Tensor:
        violation_functions = []
        if len(X_pending):
            try:
                self.acq_function.set_X_pending(X_pending)
            except UnsupportedError:
                violation_functions.append(self._build_distance_violation(X_pending))
        return self.region.maximize_acquisition(
            self.acq_function, self.region.successful_X, violation_functions=violation_functions
        )

    def _build_distance_violation(self, X_pending: Tensor) -> ViolationFunction:
        """Build the violation that is positive within a ball around each pending input."""
        to_unit = self.region.space.to_unit
        centers = to_unit(X_pending)
        run_distances = torch.cdist(centers, to_unit(self.region.successful_X)).amin(1)
        radii = (run_distances / 2).clamp_min(_MIN_PENDING_DISTANCE)
        return lambda X: (1 - (to_unit(X)[:, None] - centers).norm(dim=2) / radii).amax(1)


def contains_row(X: Tensor, row: Tensor) -> bool:
    """Test for an exact duplicate.

    Args:
        X: `n x d` points.
        row: One point of shape `d`.

    Returns:
        Whether a row of `X` equals `row`.
    """
    return bool((row == X).all(1).any())
