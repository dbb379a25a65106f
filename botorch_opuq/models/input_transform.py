"""The `input_transform` option: its validation, and its meaning for each input column."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from botorch_opuq.data.parameter_transforms import EXPONENTS, ParameterSpec, TransformName
from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.search_space.parameters import Categorical, Real

InputTransformLike: TypeAlias = (
    TransformName | Sequence[TransformName] | Mapping[str, TransformName]
)
"""One transform for all parameters, one per column, or those of some parameters by name."""


def parse_input_transform(value: InputTransformLike) -> InputTransformLike:
    """Validate the transform names in `value`, and return a copy of it that can be stored."""
    if isinstance(value, Mapping):
        return {str(name): _check_transform_name(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(_check_transform_name(item) for item in value)
    return _check_transform_name(value)


def build_parameter_specs(
    input_transform: InputTransformLike, data: TrainingData
) -> tuple[ParameterSpec, ...]:
    """Describe each column of the encoded inputs.

    Args:
        input_transform: A result of `parse_input_transform`.
        data: The training data.

    Returns:
        One entry per column; none if the inputs are functions.
    """
    if data.layouts.inputs_are_functions:
        if input_transform not in ("auto", None):
            raise ValueError(
                f"Expected input_transform='auto' or None for function inputs, got "
                f"{input_transform!r}. Transform the functions in train_X or in input_map."
            )
        return ()
    space = data.search_space
    if space is None or len(space.labels) != data.X.shape[1]:
        names = tuple(f"x{index}" for index in range(data.layouts.inputs.size))
        return tuple(map(ParameterSpec, names, _expand_transforms(input_transform, names)))

    specs = []
    transforms = _expand_transforms(input_transform, space.labels)
    columns = zip(space.labels, space.parameters, transforms, data.X[:1].T, strict=True)
    for name, parameter, transform, column in columns:
        features = parameter.encode(column)
        # The search space has already encoded logarithms and indicators.
        is_encoded = isinstance(parameter, Categorical) or getattr(parameter, "log", False)
        spec = ParameterSpec(
            name, None if is_encoded else transform, is_discrete=not isinstance(parameter, Real)
        )
        specs.extend([spec] * features.shape[1])
    return tuple(specs)


def _check_transform_name(value: object) -> TransformName:
    names: tuple[TransformName, ...] = ("auto", *EXPONENTS)
    if not isinstance(value, str | None) or value not in names:
        raise ValueError(
            f"Expected input_transform to be one of {list(names)}, a list with one of them per "
            f"parameter, or a dict of them by parameter name, got {value!r}. Pass any other "
            "transform as input_map."
        )
    return names[names.index(value)]


def _expand_transforms(value: InputTransformLike, names: Sequence[str]) -> list[TransformName]:
    """Return one transform for each of the parameter `names`."""
    if value is None or isinstance(value, str):
        return [_check_transform_name(value)] * len(names)
    if isinstance(value, Mapping):
        if unknown_names := [name for name in value if name not in names]:
            raise ValueError(
                f"Expected the keys of input_transform to be among the parameters {list(names)}, "
                f"got {unknown_names}. Use the parameters' names, or pass a list."
            )
        return [value.get(name, "auto") for name in names]
    if len(value) != len(names):
        raise ValueError(
            f"Expected input_transform to have {len(names)} entries, one per parameter, got "
            f"{len(value)}. Pass 'auto' for the parameters whose transform is not fixed."
        )
    return list(value)
