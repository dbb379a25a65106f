"""The tokens that mark who simulates a pending run, and whether that owner is still active.

A `run` call owns its runs until it returns. The runs that `ask` hands out belong to the asking
process for as long as it lives, because it may drop its `Campaign` while it simulates.
"""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from filelock import BaseFileLock

from botorch_opuq.campaign.directory_locks import DirectoryLocks, release_owner_lock

_SESSION_PREFIX = "run-"
_ASKER_PREFIX = "ask-"

# The token and the lock of each process id and lock directory with unanswered `ask` calls. The
# process id distinguishes the entries that a forked child inherits.
_ASKERS: dict[tuple[int, Path], tuple[str, BaseFileLock]] = {}


def is_session_owner(owner: str) -> bool:
    """Return whether the token `owner` belongs to a `run` call rather than to `ask`."""
    return owner.startswith(_SESSION_PREFIX)


class RunOwners:
    """Issues owner tokens, and tests their liveness.

    Args:
        locks: The locks of the campaign's directory, or None if it has none.
    """

    def __init__(self, locks: DirectoryLocks | None) -> None:
        self._locks = locks
        self._session_locks: dict[str, BaseFileLock | None] = {}

    def register_session(self) -> str:
        """Return a new token that is active until `unregister_session`."""
        if self._locks is not None:
            self._locks.reset_probes()
        owner = _SESSION_PREFIX + uuid.uuid4().hex
        self._session_locks[owner] = (
            None if self._locks is None else self._locks.acquire_owner_lock(owner)
        )
        return owner

    def unregister_session(self, owner: str) -> None:
        """Deactivate the token `owner`, if it is still active."""
        if (lock := self._session_locks.pop(owner, None)) is not None:
            release_owner_lock(lock)

    def register_asker(self) -> str:
        """Return the token of this process's `ask` calls. Hold the write lock to call this."""
        if self._locks is None:
            return _ASKER_PREFIX
        for key, (_, lock) in list(_ASKERS.items()):
            if key[0] != os.getpid() or not Path(lock.lock_file).exists():
                _ASKERS.pop(key, None)  # The finaliser of the lock closes its file descriptor.
        key = (os.getpid(), self._locks.directory)
        if key not in _ASKERS:
            owner = _ASKER_PREFIX + uuid.uuid4().hex
            _ASKERS[key] = (owner, self._locks.acquire_owner_lock(owner))
        return _ASKERS[key][0]

    def unregister_idle_asker(self, pending_owners: set[str | None]) -> None:
        """Deactivate this process's `ask` token, unless it is one of `pending_owners`."""
        owner = self._get_asker()
        if self._locks is not None and owner is not None and owner not in pending_owners:
            release_owner_lock(_ASKERS.pop((os.getpid(), self._locks.directory))[1])

    def is_active(self, owner: str) -> bool:
        """Return whether a `run` call in this process must leave the runs of `owner` alone."""
        if owner in self._session_locks:
            return True
        if self._locks is None or owner == self._get_asker():
            return False
        return self._locks.is_owner_alive(owner)

    def is_undecided(self, owner: str) -> bool:
        """Return whether `is_active` must be polled for longer to rule out that `owner` is dead."""
        return self._locks is not None and self._locks.is_owner_undecided(owner)

    def _get_asker(self) -> str | None:
        entry = self._locks and _ASKERS.get((os.getpid(), self._locks.directory))
        return entry[0] if entry else None
