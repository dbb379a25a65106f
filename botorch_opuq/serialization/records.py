"""Conversion of dataclasses to JSON data, with their arrays in a separate tensor dictionary."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, is_dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.serialization.container import JSON
from botorch_opuq.serialization.schema import RecordSchema
from botorch_opuq.utils.validation import ArrayLike, as_tensor


class RecordCodec:
    """Encodes scalars, sequences, mappings, arrays and the dataclasses of a fixed table.

    A dataclass becomes `{"type": tag, "fields": {...}}`, a mapping `{"mapping": {...}}` and an
    array `{"tensor": key}` or `{"complex": [real, imaginary]}`. Decoding constructs no type
    outside the table.

    Args:
        schemas: One schema for each supported dataclass.
    """

    def __init__(self, schemas: Iterable[RecordSchema]) -> None:
        self._schemas_by_tag = {schema.tag: schema for schema in schemas}
        self._schemas_by_type = {
            schema.record_type: schema for schema in self._schemas_by_tag.values()
        }

    def has_schema(self, value: object) -> bool:
        """Return whether the exact type of `value` is in the table. A subclass is user code."""
        return type(value) in self._schemas_by_type

    def encode_value(self, value: object, tensors: dict[str, Tensor]) -> JSON:
        """Convert a value to JSON data.

        Args:
            value: The value to encode.
            tensors: Receives the arrays in `value`, under keys that start with `config/`.
        """
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, tuple | list):
            return [self.encode_value(item, tensors) for item in value]
        if isinstance(value, Mapping):
            items = {key: self.encode_value(item, tensors) for key, item in value.items()}
            return {"mapping": items}
        if self.has_schema(value):
            schema = self._schemas_by_type[type(value)]
            fields = self.encode_fields(schema, schema.to_storable(value), tensors)
            return {"type": schema.tag, "fields": fields}
        if is_dataclass(value):
            raise TypeError(
                f"Expected a built-in configuration class, got {type(value).__name__}, which "
                "cannot be stored without its code. Use the built-in class that it extends."
            )
        if isinstance(value, Tensor) and value.is_complex():
            return {"complex": self.encode_value([value.real.clone(), value.imag.clone()], tensors)}
        key = f"config/{len(tensors)}"
        if not isinstance(value, Tensor):
            value = as_tensor(cast(ArrayLike, value), "a configuration value")
        tensors[key] = value
        return {"tensor": key}

    def encode_fields(
        self, schema: RecordSchema, record: object, tensors: dict[str, Tensor]
    ) -> dict[str, JSON]:
        """Convert the fields of a dataclass to JSON data, by file key.

        Args:
            schema: The fields to encode.
            record: An object with the attributes that `schema` names.
            tensors: As in `encode_value`.
        """
        return {
            field.key: self.encode_value(getattr(record, field.attribute), tensors)
            for field in schema.fields
        }

    def decode_value(self, encoded: JSON, tensors: Mapping[str, Tensor]) -> Any:
        """Invert `encode_value`. Lists become tuples.

        Args:
            encoded: The JSON data.
            tensors: The arrays that `encoded` refers to.
        """
        if isinstance(encoded, list):
            return tuple(self.decode_value(item, tensors) for item in encoded)
        if not isinstance(encoded, dict):
            return encoded
        if "tensor" in encoded:
            return tensors[encoded["tensor"]]
        if "complex" in encoded:
            return torch.complex(*self.decode_value(encoded["complex"], tensors))
        if "mapping" in encoded:
            items = encoded["mapping"].items()
            return {key: self.decode_value(item, tensors) for key, item in items}
        if encoded["type"] not in self._schemas_by_tag:
            raise ValueError(f"Expected a known record type, got {encoded['type']!r}.")
        schema = self._schemas_by_tag[encoded["type"]]
        return schema.record_type(**self.decode_fields(schema, encoded["fields"], tensors))

    def decode_fields(
        self, schema: RecordSchema, encoded: Mapping[str, JSON], tensors: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """Invert `encode_fields`.

        Args:
            schema: The expected fields.
            encoded: The JSON data by file key. It may lack the fields that have a default.
            tensors: The arrays that `encoded` refers to.

        Returns:
            The keyword arguments of `schema.record_type`.
        """
        known_keys = {field.key for field in schema.fields}
        required_keys = {field.key for field in schema.fields if field.default is MISSING}
        if not required_keys <= encoded.keys() <= known_keys:
            raise ValueError(
                f"Expected the fields {sorted(known_keys)} for {schema.tag!r}, "
                f"got {sorted(encoded)}."
            )
        arguments = {field.attribute: field.default for field in schema.fields}
        for field in schema.fields:
            if field.key in encoded:
                arguments[field.attribute] = self.decode_value(encoded[field.key], tensors)
        return arguments
