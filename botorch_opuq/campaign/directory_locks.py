"""Locks between the processes that share a campaign's directory."""

from __future__ import annotations

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

# Without `flock`, a holder on another host counts as dead once it has not renewed its lease for
# this long. All processes must use the same value.
_LEASE_SECONDS = 15.0

_UNSUPPORTED_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@dataclass
class _Probe:
    """A lock that was found held. Its lease expires only for the object that keeps observing it."""

    lock: BaseFileLock
    first_time: float
    is_conclusive: bool = False


class DirectoryLocks:
    """Named locks that end with their holder's process, on whichever host it ran.

    Args:
        directory: The directory of the lock files. The first acquisition creates it.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._probes: dict[str, _Probe] = {}

    @cached_property
    def uses_leases(self) -> bool:
        """Whether the file system lacks `flock`.

        The fallback of `FileLock` is unsuitable: it never breaks a lock from another host.
        """
        try:
            with FileLock(self.directory / "probe.lock", timeout=0, fallback_to_soft=False):
                return False
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in _UNSUPPORTED_FLOCK_ERRNOS:
                raise
            return True

    @contextmanager
    def hold_lock(self, name: str) -> Iterator[None]:
        """Wait for the exclusive, non-reentrant lock `name`, and hold it within the context."""
        with self._create_lock(name):
            yield

    def acquire_owner_lock(self, owner: str) -> BaseFileLock:
        """Mark the new token `owner` as alive until `release_owner_lock` or the process's end."""
        lock = self._create_lock(owner)
        lock.acquire()
        return lock

    def is_owner_alive(self, owner: str) -> bool:
        """Return whether the lock of the token `owner` is held. It requires the write lock."""
        probe = self._probes.get(owner)
        lock = self._create_lock(owner) if probe is None else probe.lock
        start_time = time.monotonic()
        try:
            # An attempt may break an expired lease without acquiring it, so a second one follows.
            with suppress(Timeout):
                lock.acquire(blocking=False)
            if not lock.is_locked:
                lock.acquire(blocking=False)
        except Timeout:
            probe = self._probes.setdefault(owner, _Probe(lock, time.monotonic()))
            probe.is_conclusive = start_time > probe.first_time + _LEASE_SECONDS
            return True
        self._probes.pop(owner, None)
        release_owner_lock(lock)
        return False

    def is_owner_undecided(self, owner: str) -> bool:
        """Return whether `is_owner_alive` has yet to observe `owner` for a whole lease."""
        return self.uses_leases and not (
            owner in self._probes and self._probes[owner].is_conclusive
        )

    def reset_probes(self) -> None:
        """Discard all observations of owners, which may have died since."""
        self._probes.clear()

    def _create_lock(self, name: str) -> BaseFileLock:
        if not self.uses_leases:
            return FileLock(self.directory / f"{name}.lock", thread_local=False)
        return SoftFileLease(
            self.directory / f"{name}.lease",
            lease_duration=_LEASE_SECONDS,
            thread_local=False,
        )


def release_owner_lock(lock: BaseFileLock) -> None:
    """Release the `lock` of an owner token and delete its file. Tokens are never reused."""
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)
