"""Model files and warm-start files.

The tensor keys of a model file start with a section: `config/` for the arrays of the configuration
and the output layout, `data/` for the flat training data, `results/<run>/` and `variances/<run>/`
for runs with their own points, and `parameters/` for the surrogate. A warm-start file has only the
last.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from botorch_opuq.data.dataset import FieldDataset
from botorch_opuq.data.flat_outputs import FlatOutputs
from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.fields.output_schema import DomainLike, OutputSchema
from botorch_opuq.fields.results import RunResult
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.models.record_schemas import (
    RECORD_CODEC,
    decode_model_config,
    encode_model_config,
)
from botorch_opuq.serialization import migrate_v1
from botorch_opuq.serialization.components import ComponentTree
from botorch_opuq.serialization.container import (
    JSON,
    Document,
    read_document,
    report_invalid_content,
    write_document,
)
from botorch_opuq.surrogates.base import Surrogate


class StoredModel(NamedTuple):
    """The content of a model file, as the arguments that construct the unfitted model.

    Attributes:
        model_type: The tag of the model class.
        config_arguments: The stored keyword arguments of `ModelConfig`.
        user_supplied: The names of the keyword arguments of `ModelConfig` that are user code.
        dataset: The runs. It has results only if an output has its own points.
        outputs: The flat results, without the variances that `restore_section` loads.
        document: The migrated file, for `restore_section`.
    """

    model_type: str
    config_arguments: dict[str, Any]
    user_supplied: tuple[str, ...]
    dataset: FieldDataset
    outputs: FlatOutputs
    document: Document


def save_model(
    path: str | os.PathLike[str],
    model_type: str,
    config: ModelConfig,
    data: TrainingData,
    surrogate: Surrogate,
) -> None:
    """Write a model file atomically.

    Args:
        path: The file to create or replace.
        model_type: The tag of the model class.
        config: The model configuration. User code in it is not stored.
        data: The training data.
        surrogate: The fitted or unfitted surrogate.
    """
    # The output layout holds the domains.
    config = replace(
        config, domain=None, input_domain=data.layouts.inputs.domain, search_space=data.search_space
    )
    config_tensors: dict[str, Tensor] = {}
    manifests, tensors = _export_sections({"data": data, "parameters": surrogate})
    header = {
        "content": "model",
        "model_type": model_type,
        "config": encode_model_config(config, config_tensors),
        "input_shape": data.input_layout.shape,
        "output_schema": data.output_schema.to_description(),
        "output_layout": RECORD_CODEC.encode_value(data.output_layout, config_tensors),
        "components": manifests,
    }
    if data.original_runs is not None:
        tensors |= _export_runs("results", data.original_runs.results)
        tensors |= _export_runs("variances", data.original_runs.variances or ())
    write_document(path, Document(header, config_tensors | tensors))


def read_model(path: str | os.PathLike[str]) -> StoredModel:
    """Read a model file of any supported format version, with its tensors on the CPU.

    Args:
        path: The file that `save_model` wrote.
    """
    with report_invalid_content(path):
        document = read_document(path)
        if document.version == 1:
            document = migrate_v1.migrate_model(document)
        document.check_content("model")
        header = document.header
        arguments, user_supplied = decode_model_config(header["config"], document.tensors)
        tensors = document.get_section("data")
        try:
            inputs = tensors["X"].unflatten(1, header["input_shape"])
            read_dataset = _read_version_1_dataset if document.version == 1 else _read_dataset
            dataset, layout = read_dataset(document, inputs, arguments)
        except RuntimeError as error:
            raise ValueError(f"Expected training data of the declared shapes: {error}") from error
        outputs = FlatOutputs(
            layout, tensors["Y"], observation_points=tensors.get("observation_points")
        )
        if outputs.observation_points is None and outputs.values.shape[1:] != (layout.size,):
            raise ValueError(
                f"Expected {layout.size} values per run, got shape {tuple(outputs.values.shape)}."
            )
        arguments["domain"] = _get_given_domains(layout)
        return StoredModel(
            header["model_type"], arguments, user_supplied, dataset, outputs, document
        )


def restore_section(document: Document, section: str, module: nn.Module) -> None:
    """Load one section of a file into a module.

    Args:
        document: A migrated model file or warm-start file.
        section: `"data"` or `"parameters"`.
        module: The training data or the surrogate, constructed like the saved one.

    Raises:
        ValueError: If the section is damaged or does not match `module`.
    """
    components = ComponentTree(module)
    tensors = document.get_section(section)
    if document.version == 1 and section == "parameters":
        tensors = migrate_v1.migrate_parameters(tensors, components.build_manifest())
    components.restore_tensors(tensors, document.header["components"][section])


def save_warm_start(path: str | os.PathLike[str], surrogate: Surrogate) -> None:
    """Write the parameters of a surrogate atomically, without configuration or training data.

    Args:
        path: The file to create or replace.
        surrogate: The fitted surrogate.
    """
    manifests, tensors = _export_sections({"parameters": surrogate})
    write_document(path, Document({"content": "warm_start", "components": manifests}, tensors))


def load_warm_start(path: str | os.PathLike[str], surrogate: Surrogate) -> None:
    """Load a warm-start file of any supported format version into a surrogate.

    Args:
        path: The file that `save_warm_start` wrote.
        surrogate: A surrogate that is constructed like the saved one.

    Raises:
        ValueError: If the file is damaged or belongs to a different model.
    """
    with report_invalid_content(path):
        document = read_document(path)
        if document.version == 1:
            document = migrate_v1.migrate_warm_start(document)
        document.check_content("warm_start")
    try:
        restore_section(document, "parameters", surrogate)
    except ValueError as error:
        raise ValueError(f"{path} is damaged or belongs to a different model. {error}") from error


def _export_sections(modules: Mapping[str, nn.Module]) -> tuple[JSON, dict[str, Tensor]]:
    """Return the manifest of each section, and the tensors of all sections by file key."""
    manifests = {}
    tensors = {}
    for section, module in modules.items():
        components = ComponentTree(module)
        manifests[section] = components.build_manifest()
        for key, tensor in components.export_tensors().items():
            tensors[f"{section}/{key}"] = tensor
    return manifests, tensors


def _export_runs(section: str, results: Sequence[RunResult]) -> dict[str, Tensor]:
    return {
        f"{section}/{index}/{key}": torch.from_numpy(array)
        for index, result in enumerate(results)
        for key, array in result.to_arrays().items()
    }


def _read_runs(document: Document, section: str) -> list[RunResult]:
    """Invert `_export_runs`."""
    runs: dict[int, dict[str, Tensor]] = {}
    for path, tensor in document.get_section(section).items():
        index, _, key = path.partition("/")
        runs.setdefault(int(index), {})[key] = tensor
    return [RunResult.from_arrays(runs[index]) for index in range(len(runs))]


def _get_given_domains(layout: OutputLayout) -> DomainLike:
    """Get the `domain` argument of the model that has `layout`."""
    domains = {
        block.name: block.layout.domain
        for block in layout.blocks
        if block.domain_source == "given" and block.layout.domain is not None
    }
    return domains.get("", domains) or None


def _read_dataset(
    document: Document, inputs: Tensor, arguments: Mapping[str, Any]
) -> tuple[FieldDataset, OutputLayout]:
    layout = RECORD_CODEC.decode_value(document.header["output_layout"], document.tensors)
    described_schema = OutputSchema.from_description(
        document.header["output_schema"], _get_given_domains(layout)
    )
    specs = tuple(
        replace(spec, domain=block.layout.domain) if block.domain_source == "shared" else spec
        for spec, block in zip(described_schema.specs, layout.blocks, strict=True)
    )
    dataset = FieldDataset(
        inputs,
        _read_runs(document, "results"),
        _read_runs(document, "variances") or None,
        OutputSchema(specs),
        arguments["search_space"],
    )
    return dataset, layout


def _read_version_1_dataset(
    document: Document, inputs: Tensor, arguments: Mapping[str, Any]
) -> tuple[FieldDataset, OutputLayout]:
    """Read the runs of a file that declares one output shape, in place of a schema and a layout."""
    tensors = document.get_section("data")
    layout = Layout(tuple(document.header["output_shape"]), arguments["domain"])
    points = tensors.get("observation_points")
    if points is None:
        results = layout.unflatten(tensors["Y"])
    else:
        results = tensors["Y"].unflatten(1, (*layout.channel_shape, -1))
    dataset = FieldDataset.from_runs(inputs, results, domain=layout.domain, train_at=points)
    return dataset, OutputLayout.from_schema(dataset.schema)
