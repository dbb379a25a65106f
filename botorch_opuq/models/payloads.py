"""Results and experiment configurations as JSON-compatible payloads, which Ax can store."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from botorch_opuq.fields.quantities import Quantity
from botorch_opuq.fields.results import RunResult, parse_result
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.models.record_schemas import (
    RECORD_CODEC,
    decode_model_config,
    encode_model_config,
    is_builtin,
)
from botorch_opuq.serialization import migrate_v1
from botorch_opuq.serialization.container import (
    Document,
    Payload,
    pack_document,
    report_invalid_content,
    unpack_document,
)


class StoredSpaceConfig(NamedTuple):
    """What Ax's own storage of a search space lacks.

    Attributes:
        bounds: The exact lower and upper bound of each continuous parameter.
        constraint_count: The number of parameter constraints that are user code.
        has_fixed_columns: Whether input tensors have a column for each fixed parameter.
    """

    bounds: Mapping[str, list[float]] = {}
    constraint_count: int = 0
    has_fixed_columns: bool = False


class StoredExperimentConfig(NamedTuple):
    """The part of an experiment's configuration that is not user code.

    Attributes:
        quantities: The quantities by name; None for those that are user code.
        config_arguments: The stored keyword arguments of `ModelConfig`.
        user_supplied: The names of the keyword arguments of `ModelConfig` that are user code.
        space: The details of the search space.
    """

    quantities: dict[str, Quantity | None]
    config_arguments: dict[str, Any]
    user_supplied: tuple[str, ...]
    space: StoredSpaceConfig


def pack_result(result: RunResult) -> Payload:
    """Convert `result`, the outputs of one run, to a payload."""
    tensors = {key: torch.from_numpy(array) for key, array in result.to_arrays().items()}
    return pack_document(Document({"content": "result"}, tensors))


def unpack_result(payload: Payload, description: str) -> RunResult:
    """Invert `pack_result`.

    Args:
        payload: A payload of any supported format version.
        description: Names the result in the `ValueError` for a damaged payload.

    Returns:
        The result, on the CPU.
    """
    with report_invalid_content(description):
        document = unpack_document(payload)
        if document.version == 1:
            return parse_result(migrate_v1.migrate_array(document).tensors["array"])
        document.check_content("result")
        return RunResult.from_arrays(document.tensors)


def pack_experiment_config(
    quantities: Mapping[str, Quantity], config: ModelConfig, space: StoredSpaceConfig
) -> Payload:
    """Convert an experiment's configuration to a payload, without any user code.

    Args:
        quantities: The quantities by name.
        config: The model configuration.
        space: The details of the search space.
    """
    storable_quantities = {
        name: quantity if is_builtin(quantity) else None for name, quantity in quantities.items()
    }
    tensors: dict[str, Tensor] = {}
    header = {
        "content": "experiment_config",
        "quantities": RECORD_CODEC.encode_value(storable_quantities, tensors),
        "config": encode_model_config(config, tensors),
        "space": space._asdict(),
    }
    return pack_document(Document(header, tensors))


def unpack_experiment_config(payload: Payload) -> StoredExperimentConfig:
    """Invert `pack_experiment_config`.

    Args:
        payload: A payload of any supported format version.
    """
    with report_invalid_content("the experiment's configuration"):
        document = unpack_document(payload)
        if document.version == 1:
            document = migrate_v1.migrate_experiment_config(document)
        document.check_content("experiment_config")
        quantities = RECORD_CODEC.decode_value(document.header["quantities"], document.tensors)
        arguments, user_supplied = decode_model_config(document.header["config"], document.tensors)
        space = StoredSpaceConfig(**document.header.get("space", {}))
        return StoredExperimentConfig(quantities, arguments, user_supplied, space)
