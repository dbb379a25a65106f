"""Split-conformal prediction bands, whose coverage holds for any error distribution."""

import math
from typing import Any

import torch
from botorch.models.model import Model
from torch import Tensor

from botorch_opuq.analysis.holdout_predictions import (
    HoldoutRuns,
    iterate_marginals,
    parse_model_inputs,
    select_output,
)
from botorch_opuq.analysis.metrics import check_coverage_level
from botorch_opuq.inference.point_prediction import assign_points
from botorch_opuq.inference.prediction import OutputValues, name_outputs
from botorch_opuq.models.operator_model import OperatorModel

# Keeps `ceil` from rounding up a product that exceeds an integer only by floating-point error.
_ROUNDING_TOLERANCE = 1e-9


class ConformalBand:
    """Split-conformal bands `mean ± radius * σ`, with the radius estimated from held-out runs.

    A new run that is exchangeable with the held-out runs lies in the band with a probability of at
    least `level`. The guarantee holds for the model's current parameters, so create a new band
    after each fit.

    Args:
        model: Any BoTorch model. Where its σ is 0, the radius is in the data's units.
        X: `n` held-out inputs, in any form of the training inputs.
        Y: Their `n` results, in any form of the training results. NaN means unobserved.
        level: The coverage probability, between 0 and 1.
        whole_field: Whether the band covers all observed values of a run jointly, or each
            marginally.

    Attributes:
        radius: One value for each of the `m` unmasked values; infinite where too few runs observe
            it. It is a single value if `whole_field`, or if the runs have their own points. For
            named outputs, it is a dict of such tensors.
    """

    def __init__(
        self, model: Model, X: Any, Y: Any, level: float = 0.95, *, whole_field: bool = False
    ) -> None:
        check_coverage_level(level)
        runs = HoldoutRuns(model, X, Y)
        run_scores: dict[str, list[Tensor]] = {name: [] for name in runs.layout.names}
        for chunks in runs.iterate_predictions(observation_noise=True):
            for name, (truth, mean, std) in chunks.items():
                scores = (mean - truth).abs() / _replace_zero_std(std)
                run_scores[name].extend(_find_maxima(scores) if whole_field else scores)
        if whole_field:
            maxima = torch.cat([torch.stack(rows) for rows in run_scores.values()], 1)
            radii = dict.fromkeys(run_scores, _compute_value_radii(_find_maxima(maxima), level))
        else:
            radii = {
                name: _compute_pooled_radius(rows, level)
                if name in runs.own_point_names
                else _compute_value_radii(torch.stack(rows), level)
                for name, rows in run_scores.items()
            }
        if all(radius.isinf().all() for radius in radii.values()):
            min_run_count = math.ceil(level / (1 - level) - _ROUNDING_TOLERANCE)
            raise ValueError(
                f"Expected at least {min_run_count} held-out runs that observe a value for "
                f"level={level}, got fewer among {len(runs.inputs)}. Add runs, or lower `level`."
            )
        self.model = model
        self.level = level
        self.radius: OutputValues = name_outputs(radii, radii.values())
        self._layout = runs.layout
        self._input_size = runs.inputs.shape[1]

    def __call__(self, X: Any, at: Any = None) -> tuple[OutputValues, OutputValues]:
        """Evaluate the band.

        Args:
            X: `...` inputs, in any form of the training inputs.
            at: Points as for `OperatorModel.predict`, for the outputs with a single radius.

        Returns:
            The lower and the upper bound, each shaped as the mean of `predict`. Complex bounds hold
            for the real and the imaginary parts.
        """
        inputs = parse_model_inputs(self.model, X, self._input_size)
        flat_inputs = inputs.reshape(-1, inputs.shape[-1])
        radii = [
            select_output(self.radius, block.name).expand(block.size)
            for block in self._layout.blocks
        ]
        bound_chunks = []
        for _, mean, std in iterate_marginals(self.model, flat_inputs, observation_noise=True):
            half_width = torch.cat(radii) * _replace_zero_std(std)
            bound_chunks.append(torch.stack([mean - half_width, mean + half_width]))
        lower, upper = torch.cat(bound_chunks, 1).view(2, *inputs.shape[:-1], -1)
        bounds: Any = (self._layout.unflatten(lower), self._layout.unflatten(upper))
        if at is None:
            return bounds
        point_bounds = self._evaluate_at_points(X, at)
        if self._layout.names == ("",):
            return point_bounds
        return bounds[0] | point_bounds[0], bounds[1] | point_bounds[1]

    def _evaluate_at_points(self, X: Any, at: Any) -> tuple[OutputValues, OutputValues]:
        if not isinstance(self.model, OperatorModel):
            raise TypeError(
                f"Expected a model of a field for at=, got a {type(self.model).__name__}. Omit at=."
            )
        means, stds = self.model.predict(X, at=at, observation_noise=True)
        names = list(assign_points(self._layout, at))

        def shift_mean(mean: Any, std: Any, radius: Tensor) -> Any:
            if isinstance(mean, list):
                return [shift_mean(*pair, radius) for pair in zip(mean, std, strict=True)]
            direction = (1 + 1j) / math.sqrt(2) if mean.is_complex() else 1
            return mean + direction * radius * _replace_zero_std(std)

        bounds = []
        for name in names:
            radius = select_output(self.radius, name)
            if len(radius) > 1:
                raise ValueError(
                    f"Expected a single radius for at=, got {len(radius)}, which hold only at the "
                    "nodes. Create the band from runs with their own points, or with whole_field."
                )
            moments = (select_output(means, name), select_output(stds, name))
            bounds.append([shift_mean(*moments, sign * radius[0]) for sign in (-1, 1)])
        lower, upper = zip(*bounds, strict=True)
        return name_outputs(names, lower), name_outputs(names, upper)


def _find_maxima(scores: Tensor) -> Tensor:
    """Reduce `n x m` scores to their `n x 1` maxima; NaN for a row without a score."""
    padded_scores = torch.nn.functional.pad(scores.nan_to_num(-1, math.inf), (0, 1), value=-1)
    maxima = padded_scores.amax(1, keepdim=True)
    return maxima.where(maxima >= 0, math.nan)


def _compute_value_radii(scores: Tensor, level: float) -> Tensor:
    """Compute the conformal quantile of each column of `n x m` scores, without their NaN."""
    run_counts = (~scores.isnan()).sum(0, keepdim=True).double()
    ranks = (level * (run_counts + 1) - _ROUNDING_TOLERANCE).ceil().long()
    padded_scores = torch.nn.functional.pad(scores, (0, 0, 0, 1), value=math.inf)
    sorted_scores = padded_scores.nan_to_num(math.inf, math.inf).sort(0).values
    return sorted_scores.gather(0, ranks - 1)[0]


def _compute_pooled_radius(run_scores: list[Tensor], level: float) -> Tensor:
    """Compute the one radius that covers a random point of a new run.

    Runs are exchangeable and their points are not, so each run's scores share a weight of 1.
    """
    observed_scores = [scores[~scores.isnan()] for scores in run_scores]
    groups = [scores for scores in observed_scores if len(scores)]
    groups.append(run_scores[0].new_full((1,), math.inf))
    scores, order = torch.cat(groups).sort()
    weights = torch.cat([torch.ones_like(group).double() / len(group) for group in groups])
    is_sufficient = weights[order].cumsum(0) >= level * len(groups) - _ROUNDING_TOLERANCE
    return scores[is_sufficient][:1]


def _replace_zero_std(std: Tensor) -> Tensor:
    return std.where(std > 0, 1)
