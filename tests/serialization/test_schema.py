"""The schemas decouple file keys from Python names, and version 2's keys stay fixed."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
from fixtures.v1 import user_code
from fixtures.v1.files import MODEL_NAMES, extract_fixture
from torch import nn

import botorch_opuq as opuq
from botorch_opuq.models.record_schemas import MODEL_CONFIG_SCHEMA, RECORD_SCHEMAS
from botorch_opuq.serialization.components import ComponentTree
from botorch_opuq.serialization.container import read_document
from botorch_opuq.serialization.records import RecordCodec
from botorch_opuq.serialization.schema import (
    ComponentSchema,
    FieldSchema,
    RecordSchema,
    TensorSchema,
)

SNAPSHOT_PATH = Path(__file__).with_name("format_v2_keys.txt")
ALL_RECORD_SCHEMAS = [*RECORD_SCHEMAS, MODEL_CONFIG_SCHEMA]


def list_format_keys(directory):
    """List the records, header keys, components and tensor keys of all fixtures in version 2."""
    lines = {
        " ".join(["record", schema.tag, *(field.key for field in schema.fields)])
        for schema in ALL_RECORD_SCHEMAS
    }
    for name in MODEL_NAMES:
        path = extract_fixture(f"{name}.safetensors", directory)
        model = opuq.load(path, **user_code.get_load_arguments(name))
        for module in [*model.data.modules(), *model.surrogate.modules()]:
            if type(module).__module__.startswith("botorch_opuq") and module.state_dict():
                assert isinstance(module.schema, ComponentSchema)
        model.save(path)
        header, tensors, _ = read_document(path)
        lines.add(" ".join(["header", *header]))
        lines.add(f"model_type {header['model_type']}")
        for manifest in header["components"].values():
            lines |= {f"component {item['type']} {item['version']}" for item in manifest.values()}
        if not name.startswith("user-"):
            lines |= {"tensor " + re.sub(r"\b\d+\b", "#", key) for key in tensors}
    return sorted(lines)


def test_version_2_keys_match_snapshot(tmp_path):
    """A changed or deleted line needs a migration; a new line needs a default for older files."""
    lines = list_format_keys(tmp_path)
    (tmp_path / SNAPSHOT_PATH.name).write_text("\n".join(lines) + "\n")
    expected_lines = SNAPSHOT_PATH.read_text().splitlines()
    assert lines == expected_lines, f"The current keys are in {tmp_path / SNAPSHOT_PATH.name}."


@pytest.mark.parametrize("schema", ALL_RECORD_SCHEMAS, ids=lambda schema: schema.tag)
def test_record_schema_covers_every_field(schema):
    expected_attributes = {field.name for field in dataclasses.fields(schema.record_type)}
    assert {field.attribute for field in schema.fields} == expected_attributes


@dataclasses.dataclass
class OldConfig:
    size: int


@dataclasses.dataclass
class NewConfig:
    width: int
    is_normalized: bool = True


OLD_CODEC = RecordCodec([RecordSchema("config", OldConfig, ["size"])])
NEW_FIELDS = [FieldSchema("size", "width"), FieldSchema("normalized", "is_normalized", False)]
NEW_CODEC = RecordCodec([RecordSchema("config", NewConfig, NEW_FIELDS)])


def test_record_survives_renaming_and_a_new_field():
    encoded = json.loads(json.dumps(OLD_CODEC.encode_value(OldConfig(3), {})))
    assert NEW_CODEC.decode_value(encoded, {}) == NewConfig(3, is_normalized=False)
    assert NEW_CODEC.decode_value(NEW_CODEC.encode_value(NewConfig(3), {}), {}) == NewConfig(3)


def test_unknown_and_incomplete_records_are_rejected():
    with pytest.raises(ValueError, match="got \\['normalized', 'size'\\]"):
        OLD_CODEC.decode_value(NEW_CODEC.encode_value(NewConfig(3), {}), {})
    with pytest.raises(ValueError, match="got \\[\\]"):
        NEW_CODEC.decode_value({"type": "config", "fields": {}}, {})
    with pytest.raises(ValueError, match="got 'other'"):
        NEW_CODEC.decode_value({"type": "other", "fields": {}}, {})
    with pytest.raises(TypeError, match="got OldConfig"):
        NEW_CODEC.encode_value(OldConfig(3), {})


class OldComponent(nn.Module):
    schema = ComponentSchema(
        "component",
        1,
        tensors={"matrix": TensorSchema("matrix", "2 m"), "vector": TensorSchema("vector", "m")},
        children={"layer": "layer"},
    )

    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.rand(2, 3))
        self.register_buffer("vector", torch.rand(3))
        self.layer = nn.Linear(1, 1)


class NewComponent(nn.Module):
    schema = ComponentSchema(
        "component",
        1,
        tensors={
            "matrix": TensorSchema("basis", "2 m"),
            "vector": TensorSchema("center", "m"),
            "gain": TensorSchema("gain", "", is_optional=True),
        },
        children={"layer": "readout"},
    )

    def __init__(self):
        super().__init__()
        self.register_buffer("basis", torch.zeros(2, 3))
        self.register_buffer("center", torch.zeros(3))
        self.register_buffer("gain", torch.tensor(7.0))
        self.readout = nn.Linear(1, 1)


def test_component_survives_renaming_and_a_new_tensor():
    old = OldComponent()
    new = NewComponent()
    source = ComponentTree(nn.Sequential(old))
    target = ComponentTree(nn.Sequential(new))
    target.restore_tensors(source.export_tensors(), source.build_manifest())
    assert torch.equal(new.basis, old.matrix)
    assert torch.equal(new.center, old.vector)
    assert torch.equal(new.readout.weight, old.layer.weight)
    assert new.gain == 7
    assert target.export_tensors().keys() == source.export_tensors().keys() | {"0.gain"}


@pytest.mark.parametrize(
    ("tensors", "manifest", "message"),
    [
        ({"vector": torch.zeros(4)}, {}, "shape 'm' with {'m': 3} for 'vector'"),
        ({"vector": torch.zeros(3, 1)}, {}, "shape 'm'"),
        ({"matrix": torch.zeros(1, 3)}, {}, "shape '2 m'"),
        ({"layer.weight": torch.zeros(2, 1)}, {}, "size mismatch for layer.weight"),
        ({"gain": torch.zeros(())}, {}, "got 'gain'"),
        ({}, {"": {"type": "component", "version": 2}}, "'version': 2"),
        ({}, {"": {"type": "other", "version": 1}}, "'type': 'other'"),
    ],
)
def test_mismatched_component_is_rejected(tensors, manifest, message):
    components = ComponentTree(OldComponent())
    with pytest.raises(ValueError, match=message):
        components.restore_tensors(components.export_tensors() | tensors, manifest)


def test_tensor_outside_the_schema_is_not_exported_silently():
    module = OldComponent()
    module.register_buffer("undeclared", torch.ones(1))
    with pytest.raises(TypeError, match="got 'undeclared'"):
        ComponentTree(module).export_tensors()
