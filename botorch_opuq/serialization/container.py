"""The container of all formats: a JSON header, named tensors and a checksum. It has no pickle.

A document is stored either as a safetensors file or as a JSON-compatible payload.
"""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from botorch_opuq.utils.atomic_write import write_atomically

JSON: TypeAlias = Any
Payload: TypeAlias = dict[str, JSON]

FORMAT_NAME = "botorch-opuq model"
FORMAT_VERSION = 2


class Document(NamedTuple):
    """A header with the tensors that it describes.

    Attributes:
        header: Parsed JSON data.
        tensors: The tensors by file key. Those that were read are on the CPU.
        version: The format version in which the document was stored.
    """

    header: JSON
    tensors: dict[str, Tensor]
    version: int = FORMAT_VERSION

    def check_content(self, expected_content: str) -> None:
        """Raise a `ValueError` unless the header declares the content type `expected_content`."""
        if self.header["content"] != expected_content:
            raise ValueError(
                f"Expected the content {expected_content!r}, got {self.header['content']!r}."
            )

    def get_section(self, section: str) -> dict[str, Tensor]:
        """Return the tensors whose keys start with `section` and a slash, without that prefix."""
        prefix = f"{section}/"
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in self.tensors.items()
            if key.startswith(prefix)
        }


def write_document(path: str | os.PathLike[str], document: Document) -> None:
    """Write a safetensors file atomically.

    Args:
        path: The file to create or replace.
        document: Its content.
    """
    tensors = _prepare_tensors(document.tensors)
    metadata = {"format": FORMAT_NAME, "version": str(FORMAT_VERSION)}
    metadata |= _serialize_header(document.header, tensors)
    with write_atomically(Path(path).expanduser()) as temporary_path:
        # safetensors creates its file with mode 0600, regardless of the umask.
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        safetensors.torch.save_file(tensors, temporary_path, metadata)
        temporary_path.chmod(default_mode)


def read_document(path: str | os.PathLike[str]) -> Document:
    """Read a file of any supported version. Call this inside `report_invalid_content`.

    Args:
        path: The safetensors file.
    """
    with safe_open(Path(path).expanduser(), "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT_NAME:
            raise ValueError(
                f"Expected the format {FORMAT_NAME!r}, got {metadata.get('format')!r}."
            )
        version = _parse_version(metadata["version"])
        # The copies do not depend on the memory-mapped file, which may be replaced later.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    if version == 1:
        return Document(json.loads(metadata["description"]), tensors, version)
    return Document(_parse_header(metadata, tensors), tensors, version)


def pack_document(document: Document) -> Payload:
    """Convert a document to JSON data, with its tensors as safetensors bytes in base64.

    Args:
        document: The content of the payload.
    """
    tensors = _prepare_tensors(document.tensors)
    arrays = base64.b64encode(safetensors.torch.save(tensors)).decode()
    payload: Payload = {"version": FORMAT_VERSION, "arrays": arrays}
    return payload | _serialize_header(document.header, tensors)


def unpack_document(payload: Payload) -> Document:
    """Read a payload of any supported version. Call this inside `report_invalid_content`.

    Args:
        payload: The result of `pack_document`.
    """
    version = _parse_version(str(payload["version"]))
    tensors = safetensors.torch.load(base64.b64decode(payload["arrays"]))
    if version == 1:
        return Document(json.loads(payload["value"]), tensors, version)
    return Document(_parse_header(payload, tensors), tensors, version)


@contextmanager
def report_invalid_content(source: object) -> Iterator[None]:
    """Convert the errors of parsing a document to a `ValueError` that names its source.

    Args:
        source: The path of the file, or a description of the payload.
    """
    try:
        yield
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = str(error) if isinstance(error, ValueError) else repr(error)
        raise ValueError(
            f"Cannot read {source}, which is damaged or has an unsupported format. "
            f"{reason.rstrip('.')}. Restore it from a backup, or upgrade botorch_opuq if a later "
            "version wrote it."
        ) from error


def _parse_version(text: str) -> int:
    if text not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(f"Expected a format version from 1 to {FORMAT_VERSION}, got {text}.")
    return int(text)


def _serialize_header(header: JSON, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    header_text = json.dumps(header)
    return {"header": header_text, "checksum": _compute_checksum(header_text, tensors)}


def _parse_header(entries: Mapping[str, str], tensors: Mapping[str, Tensor]) -> JSON:
    checksum = _compute_checksum(entries["header"], tensors)
    if checksum != entries["checksum"]:
        raise ValueError(f"Expected the checksum {entries['checksum']}, got {checksum}.")
    return json.loads(entries["header"])


def _compute_checksum(header_text: str, tensors: Mapping[str, Tensor]) -> str:
    """Hash the header and the key, dtype, shape and bytes of each contiguous CPU tensor."""
    digest = hashlib.sha256(header_text.encode())
    for key, tensor in sorted(tensors.items()):
        dtype_name = str(tensor.dtype).removeprefix("torch.")
        digest.update(json.dumps([key, dtype_name, list(tensor.shape)]).encode())
        # `flatten` keeps an arbitrary stride on 0 or 1 elements, which a dtype view rejects.
        values = tensor.as_strided((tensor.numel(),), (1,))
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _prepare_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU tensors that share no storage, as safetensors requires."""
    prepared = {}
    storage_addresses = set()
    for key, tensor in tensors.items():
        cpu_tensor = tensor.detach().cpu().contiguous()
        address = cpu_tensor.untyped_storage().data_ptr()
        prepared[key] = cpu_tensor.clone() if address in storage_addresses else cpu_tensor
        storage_addresses.add(address)
    return prepared
