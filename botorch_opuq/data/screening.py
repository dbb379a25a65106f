"""Preparation of a model's runs for a fit: outliers, scale blocks and precision."""

from dataclasses import replace
from typing import NamedTuple

from botorch_opuq.data.column_blocks import find_scale_blocks
from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.outliers import mask_outliers
from botorch_opuq.data.precision import exceeds_float32_range
from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.data.training_tensors import TrainingTensors


class ScreenedRuns(NamedTuple):
    """The arguments of a surrogate's fit.

    Attributes:
        tensors: The runs without outliers, in float64 if `requires_float64`.
        layouts: The layouts, with the blocks of outputs to scale separately.
        outlier_rows: The sorted indices of the runs that had outliers.
        requires_float64: Whether the variances exceed the range of float32.
    """

    tensors: TrainingTensors
    layouts: OperatorLayouts
    outlier_rows: list[int]
    requires_float64: bool


def screen_runs(data: TrainingData, *, drop_outliers: bool, split_channels: bool) -> ScreenedRuns:
    """Decide how to scale the outputs, and which values to ignore.

    Args:
        data: The runs.
        drop_outliers: Whether to mask diverged runs and penalty values.
        split_channels: Whether parts of a vector without a domain may be scaled separately.
    """
    inputs = data.compute_input_features()
    values = data.Y
    channel_sizes = data.layouts.outputs.channel_sizes
    block_sizes = channel_sizes
    outlier_rows: list[int] = []
    if drop_outliers and data.observation_points is not None:
        point_counts = [data.observation_points.shape[1]] * len(channel_sizes)
        values, outlier_rows = mask_outliers(values, point_counts, inputs)
    elif drop_outliers:
        values, outlier_rows = mask_outliers(values, channel_sizes, inputs)
    if split_channels and data.observation_points is None:
        block_sizes = find_scale_blocks(data.output_layout, values, inputs)
    if drop_outliers and block_sizes != channel_sizes:
        # A large block hides the outliers of a small one in the same channel.
        values, block_rows = mask_outliers(values, block_sizes, inputs)
        outlier_rows = sorted({*outlier_rows, *block_rows})
        if block_rows:
            block_sizes = find_scale_blocks(data.output_layout, values, inputs)
    tensors = data.build_training_tensors(values)
    requires_float64 = exceeds_float32_range(tensors.outputs, block_sizes)
    return ScreenedRuns(
        tensors.cast_to_float64() if requires_float64 else tensors,
        replace(data.layouts, output_blocks=block_sizes),
        outlier_rows,
        requires_float64,
    )
