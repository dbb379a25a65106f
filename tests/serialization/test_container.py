"""Integrity checks, the version check and file permissions."""

import os
import re
import stat

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy import get_fitted_model

import botorch_opuq as opuq
from botorch_opuq.serialization.container import (
    Document,
    read_document,
    report_invalid_content,
    write_document,
)


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "model.safetensors"
    get_fitted_model("deeponet").save(path)
    return path


def rewrite_metadata(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors, path, metadata | changes)


def flip_bit(content, bit_index):
    flipped = bytearray(content)
    flipped[bit_index // 8] ^= 1 << (bit_index % 8)
    return bytes(flipped)


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-9],
    "extended": lambda content: content + bytes(8),
    "half-zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "flipped-bit": lambda content: flip_bit(content, 8 * (len(content) - 8)),
    "edited-config": lambda content: content.replace(b'matern\\": true', b'matern\\": null'),
    "edited-dtype": lambda content: content.replace(b'"F64"', b'"I64"', 1),
    "edited-version": lambda content: content.replace(b'"version":"2"', b'"version":"1"'),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_damaged_model_is_rejected_with_its_path(corruption, model_path):
    model_path.write_bytes(CORRUPTIONS[corruption](model_path.read_bytes()))
    with pytest.raises(ValueError, match=f"{re.escape(str(model_path))}, which is damaged"):
        opuq.load(model_path)


def test_bit_error_in_any_byte_is_detected(tmp_path):
    path = tmp_path / "document"
    write_document(path, Document({"rate": 0.5}, {"a": torch.ones(2, 1), "b": torch.arange(2)}))
    assert read_document(path).header == {"rate": 0.5}
    content = path.read_bytes()
    for byte_index in range(len(content)):
        path.write_bytes(flip_bit(content, 8 * byte_index + byte_index % 8))
        with pytest.raises(ValueError, match="damaged"), report_invalid_content(path):
            read_document(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "3"}, "Expected a format version from 1 to 2, got 3.*upgrade"),
        ({"format": "pt"}, "Expected the format 'botorch-opuq model', got 'pt'"),
    ],
)
def test_intact_file_of_another_format_is_rejected(changes, message, model_path):
    rewrite_metadata(model_path)
    assert opuq.load(model_path).is_fitted
    rewrite_metadata(model_path, **changes)
    with pytest.raises(ValueError, match=message):
        opuq.load(model_path)


def test_foreign_files_are_rejected_with_their_paths(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "pickle")
    save_file({"a": torch.ones(1)}, tmp_path / "safetensors")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=re.escape(str(path))):
            opuq.load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize(("umask", "expected_mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_file_mode_follows_umask(umask, expected_mode, tmp_path):
    previous_umask = os.umask(umask)
    try:
        write_document(tmp_path / "document", Document({}, {"a": torch.ones(1)}))
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE((tmp_path / "document").stat().st_mode) == expected_mode
    assert [path.name for path in tmp_path.iterdir()] == ["document"]
