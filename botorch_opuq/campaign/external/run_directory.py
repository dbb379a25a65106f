"""The directory of one run: a lock, a subdirectory per attempt, and markers of finished ones."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

_LOCK_NAME = ".lock"
_MARKER_SUFFIX = ".finished"
_POLL_INTERVAL_SECONDS = 0.05


@contextmanager
def lock_run_directory(directory: Path, check_abort: Callable[[], None]) -> Iterator[int]:
    """Wait until no program runs in `directory`, and lock it.

    A child process that inherits the descriptor holds the lock after this process has died.

    Args:
        directory: The run's directory.
        check_abort: Called while waiting. It raises to end the wait.

    Yields:
        The descriptor of the lock file.
    """
    import fcntl  # The package must be importable on Windows, which lacks this module.

    with (directory / _LOCK_NAME).open("ab") as lock_file:
        while True:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                check_abort()
                time.sleep(_POLL_INTERVAL_SECONDS)
                continue
            except OSError:
                pass  # Without file locks, attempts are still isolated by their directories.
            break
        yield lock_file.fileno()


def wait_for_program(directory: Path, deadline: float) -> None:
    """Wait until no program runs in `directory`, or until `time.monotonic()` is `deadline`."""

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    if (directory / _LOCK_NAME).exists():
        with suppress(OSError), lock_run_directory(directory, check_deadline):
            pass


def create_attempt_directory(directory: Path) -> Path:
    """Create the next `attempt-N` in `directory`. No earlier attempt's process can write to it."""
    for attempt_number in count(1):
        with suppress(FileExistsError):
            attempt_directory = directory / f"attempt-{attempt_number}"
            attempt_directory.mkdir()
            break
    return attempt_directory


def get_marker_path(attempt_directory: Path, fingerprint: str) -> Path:
    """Return the file that marks a successful attempt whose inputs have the hash `fingerprint`."""
    return attempt_directory.with_name(f".{attempt_directory.name}.{fingerprint}{_MARKER_SUFFIX}")


def find_finished_attempts(directory: Path, fingerprint: str) -> list[Path]:
    """List the successful attempts whose inputs have the hash `fingerprint`, latest first."""
    attempts = sorted(directory.glob("attempt-*"), key=lambda path: (len(path.name), path.name))
    return [path for path in reversed(attempts) if get_marker_path(path, fingerprint).exists()]


def remove_markers(directory: Path) -> None:
    """Exclude the attempts so far from recovery, so that a retry runs the program again."""
    for path in directory.glob(f".*{_MARKER_SUFFIX}"):
        path.unlink(missing_ok=True)
