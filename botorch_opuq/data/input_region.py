"""The region of inputs in which a model is expected to be evaluated."""

import torch
from torch import Tensor

from botorch_opuq.data.training_data import TrainingData

# Bounds the cost for large data sets, whose leading runs represent the rest.
_MAX_RUN_COUNT = 1024
# Empirical: a design of few runs leaves about this fraction of each range beyond its extremes.
_MARGIN = 0.15


class InputRegion:
    """The search space or, without one, the neighbourhood of the training inputs.

    Args:
        data: The training data.
    """

    def __init__(self, data: TrainingData) -> None:
        self._space = data.search_space
        self._runs = data.X[:_MAX_RUN_COUNT].double().nan_to_num()
        lower, upper = self._runs.aminmax(dim=0)
        # A user's function may be undefined outside the range of the runs.
        margin = _MARGIN * (data.input_map is None and data.offset is None)
        self._lower = lower.lerp(upper, -margin)
        self._upper = upper.lerp(lower, -margin)

    def sample(self, count: int) -> Tensor:
        """Sample `count x d` inputs with the global CPU generator.

        Without a search space they have the covariance of the runs, so that input functions are
        as smooth as those of the runs.
        """
        runs = self._runs
        if self._space is not None:
            unit_inputs = torch.rand(count, self._space.dim, dtype=torch.float64, device="cpu")
            return self._space.from_unit(unit_inputs).to(runs)
        weights = torch.randn(count, len(runs), device="cpu").to(runs) / len(runs) ** 0.5
        center = runs.mean(0)
        samples = center + (1 + 2 * _MARGIN) * weights @ (runs - center)
        return samples.clamp(self._lower, self._upper)

    def to_unit(self, X: Tensor) -> Tensor:
        """Scale `... x d` inputs, so that each column of the region has a range of at most 1."""
        X = X.to(self._runs)
        if self._space is not None:
            return self._space.to_unit(X)
        ranges = self._upper - self._lower
        return ((X - self._lower) / ranges.where(ranges > 0, 1)).nan_to_num()
