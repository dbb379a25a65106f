"""Conversion between the state of a module tree and the tensors of a file.

A component is a module whose class declares a `ComponentSchema`, which gives the file keys of its
tensors and children. Stock torch modules and user modules keep the names of their state dict.
A path or key is a dot-separated sequence of such names, and the root module has the path `""`.
"""

from collections.abc import Mapping

from torch import Tensor, nn

from botorch_opuq.serialization.container import JSON
from botorch_opuq.serialization.schema import ComponentSchema

_UNUSED_TENSOR_SHAPE = (0,)


class ComponentTree:
    """The components of a module, with the translation of their attribute paths to file keys.

    Args:
        root: The module whose tensors are exported or restored.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._schemas_by_module_path = {
            path: schema
            for path, module in root.named_modules(remove_duplicate=False)
            if isinstance(schema := getattr(type(module), "schema", None), ComponentSchema)
        }
        self._schemas_by_file_path = {
            self._get_file_key(path): schema
            for path, schema in self._schemas_by_module_path.items()
        }

    def build_manifest(self) -> dict[str, JSON]:
        """Return the tag and the schema version of each component, by its path in the file."""
        return {
            path: {"type": schema.tag, "version": schema.version}
            for path, schema in self._schemas_by_file_path.items()
        }

    def export_tensors(self) -> dict[str, Tensor]:
        """Return the persistent tensors by file key. They share storage with the module."""
        return {
            self._get_file_key(key): value
            for key, value in self._root.state_dict().items()
            if isinstance(value, Tensor)
        }

    def restore_tensors(self, tensors: Mapping[str, Tensor], manifest: Mapping[str, JSON]) -> None:
        """Validate stored tensors and load them into the module.

        Args:
            tensors: The result of `export_tensors` on a module of the same structure.
            manifest: The result of `build_manifest` on that module.

        Raises:
            ValueError: If a component type, a key or a shape does not match.
        """
        expected_manifest = self.build_manifest()
        for path, entry in manifest.items():
            if entry != expected_manifest.get(path):
                raise ValueError(
                    f"Expected the component {expected_manifest.get(path)} at {path!r}, "
                    f"got {entry}."
                )
        complete_tensors = self._get_optional_tensors() | dict(tensors)
        for path, schema in self._schemas_by_file_path.items():
            _check_shapes(schema, path, complete_tensors)
        state = {self._get_state_key(key): tensor for key, tensor in complete_tensors.items()}
        try:
            self._root.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(str(error)) from error

    def _get_optional_tensors(self) -> dict[str, Tensor]:
        """Return copies of the initial values of the tensors that older files lack."""
        optional_keys = {
            join_path(path, key)
            for path, schema in self._schemas_by_file_path.items()
            for key, tensor_schema in schema.tensors.items()
            if tensor_schema.is_optional
        }
        tensors = self.export_tensors()
        return {key: tensors[key].clone() for key in optional_keys & tensors.keys()}

    def _get_file_key(self, state_key: str) -> str:
        module_path = ""
        file_key = ""
        for name in state_key.split(".") if state_key else ():
            stored_name = name
            if (schema := self._schemas_by_module_path.get(module_path)) is not None:
                keys = {attribute: key for key, attribute in schema.attributes.items()}
                if name not in keys:
                    raise TypeError(
                        f"Expected one of {sorted(keys)} in the component {schema.tag!r}, got "
                        f"{name!r}. Add it to the component's `schema`."
                    )
                stored_name = keys[name]
            module_path = join_path(module_path, name)
            file_key = join_path(file_key, stored_name)
        return file_key

    def _get_state_key(self, file_key: str) -> str:
        state_key = ""
        for name in file_key.split("."):
            schema = self._schemas_by_module_path.get(state_key)
            if schema is not None and name not in schema.attributes:
                raise ValueError(
                    f"Expected a key of the component {schema.tag!r}, got {file_key!r}."
                )
            state_key = join_path(state_key, name if schema is None else schema.attributes[name])
        return state_key


def join_path(path: str, name: str) -> str:
    """Append `name` to the dot-separated `path`, which is empty for the root."""
    return f"{path}.{name}" if path else name


def _check_shapes(schema: ComponentSchema, path: str, tensors: Mapping[str, Tensor]) -> None:
    """Check the tensors of the component at `path` against the shapes of its schema."""
    axis_sizes: dict[str, int] = {}
    for name, tensor_schema in schema.tensors.items():
        key = join_path(path, name)
        if key in tensors and not _match_shape(tensor_schema.shape, tensors[key], axis_sizes):
            raise ValueError(
                f"Expected the shape {tensor_schema.shape!r} with {axis_sizes} for {key!r}, "
                f"got {tuple(tensors[key].shape)}."
            )


def _match_shape(pattern: str, tensor: Tensor, axis_sizes: dict[str, int]) -> bool:
    """Return whether `tensor` has the shape `pattern`, and add new symbols to `axis_sizes`."""
    if pattern == "..." or tensor.shape == _UNUSED_TENSOR_SHAPE:
        return True
    symbols = pattern.split()
    return len(symbols) == tensor.ndim and all(
        size == (int(symbol) if symbol.isdecimal() else axis_sizes.setdefault(symbol, size))
        for symbol, size in zip(symbols, tensor.shape, strict=True)
        if symbol != "_"
    )
