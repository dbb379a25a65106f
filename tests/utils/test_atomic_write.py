"""Atomic file replacement: modes, and file systems without a directory fsync."""

import errno
import os
import stat

import pytest
import torch
from safetensors.torch import save_file

from botorch_opuq.utils.atomic_write import write_atomically


def fail_directory_fsync(monkeypatch, error_number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "fsync", fsync)


def test_unsupported_directory_fsync_is_ignored(tmp_path, monkeypatch):
    fail_directory_fsync(monkeypatch, errno.EINVAL)
    with write_atomically(tmp_path / "file") as path:
        path.write_text("data")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["data"]


def test_io_error_in_directory_fsync_is_raised(tmp_path, monkeypatch):
    fail_directory_fsync(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"), write_atomically(tmp_path / "file") as path:
        path.write_text("data")


@pytest.mark.parametrize(
    ("umask", "previous_mode", "expected_mode"),
    [(0o022, None, 0o644), (0o007, None, 0o660), (0o022, 0o600, 0o600), (0o077, 0o664, 0o664)],
)
def test_mode_follows_replaced_file_or_umask(tmp_path, umask, previous_mode, expected_mode):
    destination = tmp_path / "file"
    if previous_mode is not None:
        destination.touch()
        destination.chmod(previous_mode)
    previous_umask = os.umask(umask)
    try:
        with write_atomically(destination) as path:
            save_file({"x": torch.zeros(1)}, path)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(destination.stat().st_mode) == expected_mode
