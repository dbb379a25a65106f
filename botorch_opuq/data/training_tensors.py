"""Flat training tensors, as surrogates consume them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from botorch_opuq.data.blocks import expand_blocks, reduce_blocks
from botorch_opuq.data.gap_interpolation import interpolate_gaps
from botorch_opuq.data.norms import compute_relative_norms
from botorch_opuq.data.observation_locations import ObservationLocations
from botorch_opuq.data.replicates import ReplicateGroups
from botorch_opuq.data.value_variances import (
    compute_typical_variances,
    find_uninformative_values,
    find_variance_outliers,
)
from botorch_opuq.utils.chunking import concatenate_chunks, iterate_chunks

_MIN_SCATTERED_RUNS = 8
"""Empirical: with fewer runs, a network cannot both be trained on the points and be calibrated."""


@dataclass(frozen=True)
class TrainingTensors:
    """Simulator runs in the original units, without masked values and with any offset subtracted.

    Attributes:
        inputs: `n x p` network inputs.
        outputs: `n x m` fields, NaN where unobserved. With `locations`, they are nearest-neighbour
            interpolants of `observed_values`.
        noise_variances: The known noise variances of `values`, or None.
        locations: The observation points of each run, or None if the values are at the nodes.
        observed_values: The `n x (channel_count * k)` values at `locations`, NaN where unobserved;
            or None.
        error_variances: `n x m` variances of errors that are not observation noise, such as those
            of interpolation or imputation; or None.
        has_pooled_noise: Whether `noise_variances` are estimates from replicates, which are too
            imprecise to weight single values.
    """

    inputs: Tensor
    outputs: Tensor
    noise_variances: Tensor | None = None
    locations: ObservationLocations | None = None
    observed_values: Tensor | None = None
    error_variances: Tensor | None = None
    has_pooled_noise: bool = False

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def values(self) -> Tensor:
        """The observations: `observed_values` if there are `locations`, and else `outputs`."""
        return self.outputs if self.observed_values is None else self.observed_values

    def cast_to_float64(self) -> TrainingTensors:
        """Return the runs with float64 outputs and variances."""
        names = ("outputs", "noise_variances", "observed_values", "error_variances")
        tensors = {name: getattr(self, name) for name in names}
        return replace(self, **{k: v.double() for k, v in tensors.items() if v is not None})

    def compute_relative_norms(self, channel_sizes: Sequence[int]) -> Tensor:
        """Compute the normalisers of relative output errors.

        Args:
            channel_sizes: The sizes of the output channels.

        Returns:
            `n` positive float32 norms with a median of about 1.
        """
        channel_norms = [
            reduce_blocks(self.outputs[chunk].double(), channel_sizes, torch.linalg.vector_norm)
            for chunk in iterate_chunks(*self.outputs.shape)
        ]
        return compute_relative_norms(torch.cat(channel_norms)).float()

    def isolate_variance_outliers(self, channel_sizes: Sequence[int]) -> TrainingTensors:
        """Express the variances as surrogates use them: about uniform noise, plus large errors.

        Args:
            channel_sizes: The sizes of the output channels.

        Returns:
            Runs in which uninformative values are NaN, and all variances are finite. Without
            `locations`, noise above the typical level of a run has moved to `error_variances`,
            which are 0 wherever they were below their mean. With `locations`, `outputs` is finite.
        """
        runs = self._drop_uninformative_values(channel_sizes)
        if runs.locations is not None:
            runs = runs._fill_scattered_runs(channel_sizes)
        if runs.locations is not None or (runs.noise_variances is runs.error_variances is None):
            return runs
        is_observed = ~runs.outputs.isnan()
        error_variances = runs.error_variances
        if error_variances is not None:
            error_variances = error_variances.where(is_observed, 0)
            mean_variances = reduce_blocks(error_variances.mean(0), channel_sizes)
            is_large = error_variances >= expand_blocks(mean_variances, channel_sizes)
            error_variances = error_variances * is_large
        noise_variances = runs.noise_variances
        if noise_variances is not None and not _is_constant_per_run(noise_variances):
            noise_variances = noise_variances.where(is_observed, torch.nan)
            typical_variances = compute_typical_variances(noise_variances, channel_sizes)
            is_outlier = find_variance_outliers(noise_variances, typical_variances)
            is_outlier &= not runs.has_pooled_noise
            excess = (noise_variances - typical_variances).where(is_outlier, 0)
            error_variances = excess if error_variances is None else error_variances + excess
            noise_variances = noise_variances.where(is_observed & ~is_outlier, typical_variances)
        return replace(runs, noise_variances=noise_variances, error_variances=error_variances)

    def impute_outputs(
        self, predict: Callable[[slice], tuple[Tensor, Tensor]], elements_per_run: int
    ) -> TrainingTensors:
        """Impute whole fields as a model's prediction plus its nearest observed residual.

        Args:
            predict: Maps a slice of runs to the predicted `row_count x m` fields and the predicted
                `row_count x (channel_count * k)` values at their observation points.
            elements_per_run: The approximate number of tensor elements that `predict` requires
                per run.

        Returns:
            Runs with the imputed fields as outputs, and without `locations`.
        """
        locations = self.locations
        assert locations is not None

        def impute_chunk(chunk: slice) -> Tensor:
            predicted_fields, predicted_values = predict(chunk)
            residuals = locations.fill_nearest(self.values[chunk] - predicted_values, chunk)
            return (predicted_fields + residuals.nan_to_num()).to(self.outputs)

        outputs = concatenate_chunks(len(self), elements_per_run, impute_chunk)
        return TrainingTensors(self.inputs, outputs, self._fill_noise_variances())

    def merge_duplicate_inputs(self) -> tuple[TrainingTensors, Tensor | None]:
        """Merge the runs that share an input, which would otherwise leak into held-out data.

        Values at the nodes are averaged where observed, weighted by their inverse variances.
        Observation points are concatenated.

        Returns:
            The distinct runs in order of first occurrence, and the `m` noise variances of a single
            run. These are the mean known variances, or else the pooled variances of the
            replicates, or None if there are neither known variances nor differing replicates.
        """
        known_variance = self._average_noise_variances()
        groups = ReplicateGroups.from_equal_rows(self.inputs)
        if len(groups.first_rows) == len(self):
            return self, known_variance
        inputs = concatenate_chunks(
            len(groups.first_rows),
            self.inputs.shape[1],
            lambda chunk: self.inputs[groups.first_rows[chunk]],
        )
        if self.locations is not None:
            return self._concatenate_points(inputs, groups), known_variance
        chunks = [
            self._average_columns(groups, columns)
            for columns in iterate_chunks(self.outputs.shape[1], 4 * len(self))
        ]
        merged = {name: torch.cat([chunk[name] for chunk in chunks], -1) for name in chunks[0]}
        runs = TrainingTensors(
            inputs,
            merged["outputs"],
            merged.get("noise_variances"),
            error_variances=merged.get("error_variances"),
        )
        if known_variance is not None or not merged["pooled_variance"].nan_to_num().any():
            return runs, known_variance
        pooled_variance = _fill_missing_variances(merged["pooled_variance"])
        noise_variances = pooled_variance / merged["counts"].clamp_min(1)
        return replace(
            runs, noise_variances=noise_variances, has_pooled_noise=True
        ), pooled_variance

    def _average_columns(self, groups: ReplicateGroups, columns: slice) -> dict[str, Tensor]:
        """Average the replicates in `columns`. The last axis of each result indexes the columns."""
        values = self.outputs[:, columns]
        variances = {
            name: tensor[:, columns]
            for name in ("noise_variances", "error_variances")
            if (tensor := getattr(self, name)) is not None
        }
        weights = groups.compute_weights(values, variances.get("noise_variances"))
        means = groups.average_values(values, weights)
        counts = groups.reduce_rows(weights)
        rows = (groups.group_indices.bincount()[groups.group_indices] > 1).nonzero()[:, 0]
        deviations = (values[rows] - means[groups.group_indices[rows]]).nan_to_num()
        return {
            "outputs": means,
            "counts": counts,
            "pooled_variance": deviations.square().sum(0) / (counts - 1).relu().sum(0),
            **{name: groups.propagate_variances(v, weights) for name, v in variances.items()},
        }

    def _concatenate_points(self, inputs: Tensor, groups: ReplicateGroups) -> TrainingTensors:
        """Give each group of runs with `locations` the observation points of all its members."""
        assert self.locations is not None
        point_count = self.locations.points.shape[1]

        def concatenate_values(values: Tensor) -> Tensor:
            return groups.concatenate_rows(values.unflatten(1, (-1, point_count))).flatten(1)

        points = groups.concatenate_rows(self.locations.points.mT).mT
        locations = replace(self.locations, points=points.where(~points.isnan(), points[:, :1]))
        values = concatenate_values(self.values)
        variances = self.noise_variances
        variances = None if variances is None else concatenate_values(variances)
        return TrainingTensors(inputs, locations.fill_runs(values), variances, locations, values)

    def _average_noise_variances(self) -> Tensor | None:
        """Return the `m` mean known variances, without the outliers of each column."""
        variances = self.noise_variances if self.locations is None else self._fill_noise_variances()
        if variances is None or _is_constant_per_run(variances):
            return None if variances is None else variances.mean(0)
        variances = variances.where(~self.outputs.isnan(), torch.nan)
        is_outlier = find_variance_outliers(variances, variances.nanmedian(0).values)
        return _fill_missing_variances(variances.where(~is_outlier, torch.nan).nanmean(0))

    def _drop_uninformative_values(self, channel_sizes: Sequence[int]) -> TrainingTensors:
        """Replace by NaN the values whose noise exceeds the amplitude of their channel."""
        variances = self.noise_variances
        if variances is None or self.has_pooled_noise or _is_constant_per_run(variances):
            return self
        if self.locations is not None:
            channel_sizes = [self.locations.points.shape[1]] * len(channel_sizes)
        variances = variances.where(~self.values.isnan(), torch.nan)
        is_dropped = find_uninformative_values(self.values, variances, channel_sizes)
        values = self.values.where(~is_dropped, torch.nan)
        if self.locations is None:
            return replace(self, outputs=values)
        return replace(self, outputs=self.locations.fill_runs(values), observed_values=values)

    def _fill_scattered_runs(self, channel_sizes: Sequence[int]) -> TrainingTensors:
        """Make `outputs` finite, or drop `locations` if no network can be trained on the points."""
        assert self.locations is not None
        channel_means = reduce_blocks(self.outputs.nanmean(0), channel_sizes)
        if len(self) < _MIN_SCATTERED_RUNS or channel_means.isnan().any():
            return TrainingTensors(
                self.inputs,
                self.outputs,
                self._fill_noise_variances(),
                error_variances=self.locations.estimate_fill_variances(self.values),
            )
        if not self.values.isnan().any():
            return self
        is_missing = self.outputs.isnan()
        outputs = self.outputs.where(~is_missing, expand_blocks(channel_means, channel_sizes))
        variances = self.noise_variances
        variances = None if variances is None else variances.where(~self.values.isnan(), 0)
        return replace(self, outputs=outputs, noise_variances=variances)

    def _fill_noise_variances(self) -> Tensor | None:
        """Extend the known variances at `locations` to `n x m`."""
        if self.noise_variances is None:
            return None
        assert self.locations is not None
        variances = self.noise_variances.where(~self.values.isnan(), torch.nan)
        return self.locations.fill_runs(variances).nan_to_num()


def _is_constant_per_run(variances: Tensor) -> bool:
    """Return whether each row of the `n x m` `variances` repeats one number."""
    return bool((variances.amin(1) == variances.amax(1)).all())


def _fill_missing_variances(variances: Tensor) -> Tensor:
    """Interpolate the NaN entries of `m` variances from the adjacent columns."""
    return interpolate_gaps(variances[None], [len(variances)]).means[0].relu()
