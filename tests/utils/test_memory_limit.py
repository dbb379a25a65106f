"""Memory limits from cgroups and Slurm."""

import psutil
import pytest
import torch

from botorch_opuq.utils import memory_limit
from botorch_opuq.utils.memory import check_memory_limit


@pytest.fixture(autouse=True)
def isolate_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limit, "_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory_limit, "_CGROUP_ROOT", tmp_path)
    for name in ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"]:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "4096"}, 4096),
        ("0::/job", {"job/memory.max": "4096", "job/memory.high": "2048"}, 2048),
        ("0::/", {"memory.max": "max", "other/memory.max": "4096"}, None),
        ("5:cpu:/\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "8192"}, 8192),
        ("4:memory:/docker/1f3a", {"memory/memory.limit_in_bytes": "1024"}, 1024),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
    ],
)
def test_cgroup_limit(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit.get_memory_limit() == (expected or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "100"}, 100 * 2**20),
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "3"}, 300 * 2**20),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
    ],
)
def test_slurm_limit(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory_limit.get_memory_limit() == (expected or psutil.virtual_memory().total)


def test_request_above_job_limit_is_refused(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1024")
    with pytest.raises(MemoryError, match=r"2\.1 GB, but the limit on device cpu is 1\.1 GB"):
        check_memory_limit(2**28, torch.device("cpu"), "The covariance")
