"""Atomic and durable file replacement."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Replace `path` atomically, or leave it unchanged if the body raises.

    As with `open`, an existing file keeps its mode, and the umask determines that of a new file.

    Args:
        path: The destination file.

    Yields:
        An empty temporary file in the same directory. On exit, it is flushed and renamed to `path`.
    """
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.touch()
        mode = _get_mode(path if path.exists() else temporary_path)
        _set_mode(temporary_path, mode | stat.S_IRUSR | stat.S_IWUSR)
        yield temporary_path
        _flush_to_disk(temporary_path, os.O_RDWR)
        # A writer such as safetensors replaces the temporary file with one of mode 0600.
        _set_mode(temporary_path, mode)
        temporary_path.replace(path)
        if os.name == "posix":
            _flush_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def _get_mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def _set_mode(path: Path, mode: int) -> None:
    if _get_mode(path) != mode:  # File systems with a fixed mode reject `chmod`.
        path.chmod(mode)


def _flush_directory(directory: Path) -> None:
    try:
        _flush_to_disk(directory, os.O_RDONLY)
    except OSError as error:
        # CIFS and several FUSE file systems do not implement `fsync` for directories.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def _flush_to_disk(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
