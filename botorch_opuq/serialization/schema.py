"""Explicit maps between the keys of a file and the attributes of modules and dataclasses.

File keys and tags are literals, so renaming a class or an attribute does not change the format.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any, NamedTuple


class TensorSchema(NamedTuple):
    """One buffer or parameter of a component.

    Attributes:
        attribute: The name of the buffer or parameter.
        shape: Space-separated axis sizes, such as `"2 m"`; `""` for a scalar and `"..."` for any
            shape. A symbol must have one value throughout the component, and `_` matches any
            size. A tensor of shape `(0,)` matches every schema, because it represents an
            unfitted or unused tensor.
        is_optional: Whether older files lack the tensor. It then keeps its initial value.
    """

    attribute: str
    shape: str
    is_optional: bool = False


@dataclass(frozen=True)
class ComponentSchema:
    """The stored form of one module class, declared as its class attribute `schema`.

    Attributes:
        tag: The literal type name in the file.
        version: Incremented, together with a migration, when a released key changes.
        tensors: From file keys to the module's own persistent buffers and parameters.
        children: From file keys to the attribute names of the child modules that hold tensors.
    """

    tag: str
    version: int
    tensors: Mapping[str, TensorSchema] = field(default_factory=dict)
    children: Mapping[str, str] = field(default_factory=dict)

    @property
    def attributes(self) -> dict[str, str]:
        """From the file keys of all tensors and children to their attribute names."""
        return {key: tensor.attribute for key, tensor in self.tensors.items()} | dict(self.children)


class FieldSchema(NamedTuple):
    """One field of a dataclass.

    Attributes:
        key: The literal name in the file.
        attribute: The name of the field.
        default: The value for older files that lack `key`. It must reproduce their behaviour,
            whatever the default of the dataclass is. Without it, `key` is required.
    """

    key: str
    attribute: str
    default: object = MISSING


class RecordSchema:
    """The stored form of one dataclass.

    Args:
        tag: The literal type name in the file.
        record_type: The dataclass. Its constructor takes the fields as keyword arguments.
        fields: The fields. A string is a required field whose key equals its attribute name.
        to_storable: Converts a record to an equal one whose fields can be encoded.
    """

    def __init__(
        self,
        tag: str,
        record_type: type,
        fields: Sequence[str | FieldSchema],
        to_storable: Callable[[Any], object] = lambda record: record,
    ) -> None:
        self.to_storable = to_storable
        self.tag = tag
        self.record_type = record_type
        self.fields = tuple(
            FieldSchema(entry, entry) if isinstance(entry, str) else entry for entry in fields
        )
