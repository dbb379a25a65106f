"""Observed objective and constraint values, and the scales derived from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# Empirical: few enough runs that the range of their objective values shrinks as a search converges.
_IMPROVEMENT_SCALE_RUN_COUNT = 3
# About 50 float64 epsilons. It keeps the improvement scale positive when the best runs are tied.
_MIN_RELATIVE_IMPROVEMENT_SCALE = 1e-14
# Empirical, in outcome scales: a quantity that changes less does not depend on a run's outliers.
_MAX_UNAFFECTED_CHANGE = 0.1


@dataclass(frozen=True)
class ObservedOutcomes:
    """The objective and the `c` constrained outcomes of `n` runs.

    Attributes:
        values: `n x (1 + c)`. Column 0 is the objective, which is maximised. NaN is a value that
            a partial run did not observe.
        limits: The `c` upper bounds on the other columns.
        is_eligible: `n` booleans, false for the runs outside the current search space.
        is_imputed: `n` booleans, true for the runs with a value that a model predicted.
    """

    values: Tensor
    limits: Tensor
    is_eligible: Tensor | bool = True
    is_imputed: Tensor | bool = False

    def denoise_values(
        self, denoised_values: Tensor, outlier_rows: Sequence[int] = ()
    ) -> ObservedOutcomes:
        """Replace all values by the quantities of the model's completed fields.

        Args:
            denoised_values: `n x (1 + c)`.
            outlier_rows: The runs with values that the model ignores. Those whose quantities
                depend on such values count as imputed.
        """
        denoised = replace(self, values=denoised_values.to(self.values))
        is_imputed = ~self.is_observed
        rows = list(outlier_rows)
        changes = (denoised.values - self.values)[rows].abs() / denoised.outcome_scales
        is_imputed[rows] |= (changes > _MAX_UNAFFECTED_CHANGE).any(1)
        return replace(denoised, is_imputed=is_imputed)

    def impute_values(self, predictions: Tensor) -> ObservedOutcomes:
        """Replace the missing values by those of the `n x (1 + c)` `predictions`.

        A value that is not predicted either becomes the worst of its column.
        """
        values = self.values.where(self.values.isfinite(), predictions.to(self.values))
        is_finite = values.isfinite()
        for column in (~is_finite.any(0)).nonzero()[:, 0].tolist():
            name = f"constraints[{column - 1}]" if column else "the objective"
            raise ValueError(
                f"Expected a finite value of {name} for at least one of the {len(values)} results, "
                "got none. Check the quantity for division by zero or logarithms of non-positive "
                "values."
            )
        worst_values = values.where(is_finite, -torch.inf).amax(0)
        worst_values[0] = values[is_finite[:, 0], 0].min()
        return replace(
            self, values=values.where(is_finite, worst_values), is_imputed=~self.is_observed
        )

    @property
    def is_observed(self) -> Tensor:
        """`n` booleans, true for the runs whose values were all observed."""
        return self.values.isfinite().all(1) & (self.is_imputed ^ True)

    @property
    def is_feasible(self) -> Tensor:
        """`n` booleans, true for the eligible, observed runs that satisfy every constraint."""
        return (self.values[:, 1:] <= self.limits).all(1) & self.is_eligible & self.is_observed

    @property
    def outcome_scales(self) -> Tensor:
        """`1 + c` mean absolute deviations about the median.

        The scale of a constant column is its magnitude, or 1 if that is zero.
        """
        values = self.values.where(self.values.isfinite(), torch.nan)
        deviation = (values - values.nanmedian(0).values).abs().nanmean(0)
        magnitude = values.nan_to_num().abs().amax(0)
        return deviation.where(deviation > 0, magnitude.where(magnitude > 0, 1))

    @property
    def ranking(self) -> Tensor:
        """`n` run indices: feasible runs by decreasing objective, then the others by violation."""
        violation = (self.values[:, 1:] - self.limits).relu() / self.outcome_scales[1:]
        total_violation = violation.sum(1).nan_to_num(torch.inf) + ~self.is_feasible
        objective_order = self.values[:, 0].argsort(descending=True, stable=True)
        return objective_order[total_violation[objective_order].argsort(stable=True)]

    @property
    def predicted_ranking(self) -> Tensor:
        """`ranking`, with the imputed values taken as observed."""
        return replace(self, is_imputed=False).ranking

    @property
    def best_index(self) -> Tensor:
        """The index of the first run in `ranking`, as a scalar tensor."""
        return self.ranking[0]

    @property
    def improvement_scale(self) -> Tensor:
        """The range of the objective over the best runs, as a positive scalar tensor."""
        best_values = self.values[self.ranking[:_IMPROVEMENT_SCALE_RUN_COUNT], 0]
        minimum = _MIN_RELATIVE_IMPROVEMENT_SCALE * self.outcome_scales[0]
        return (best_values.max() - best_values.min()).maximum(minimum)
