"""The host memory that this process may use, in a container or a batch job too."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_BYTES_PER_MEBIBYTE = 1 << 20


def get_memory_limit() -> int:
    """Return the minimum, in bytes, of the physical memory and the cgroup and Slurm limits."""
    limits = [psutil.virtual_memory().total, _get_slurm_limit(), *_read_cgroup_limits()]
    return min(limit for limit in limits if limit > 0)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and of its ancestors, all of which apply."""
    if not _MEMBERSHIP_PATH.exists():
        return
    for line in _MEMBERSHIP_PATH.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if not controllers:  # Version 2 has a single hierarchy.
            paths = [(_CGROUP_ROOT, "memory.max"), (_CGROUP_ROOT, "memory.high")]
        elif "memory" in controllers.split(","):
            paths = [(_CGROUP_ROOT / "memory", "memory.limit_in_bytes")]
        else:
            continue
        group = PurePosixPath(group_name.lstrip("/"))
        for mount_point, file_name in paths:
            for ancestor in (group, *group.parents):
                # A container mounts only its own group, as the root. "max" means no limit.
                with suppress(OSError, ValueError):
                    yield int((mount_point / ancestor / file_name).read_text())


def _get_slurm_limit() -> int:
    """Return the job's memory on this node, or 0. Slurm can enforce it without a cgroup."""
    per_node = _get_integer_variable("SLURM_MEM_PER_NODE")
    per_cpu = _get_integer_variable("SLURM_MEM_PER_CPU")
    return (per_node or per_cpu * _get_integer_variable("SLURM_CPUS_ON_NODE")) * _BYTES_PER_MEBIBYTE


def _get_integer_variable(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
