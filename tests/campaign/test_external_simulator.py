"""Templates, exit states and process clean-up of ExternalSimulator, outside a campaign."""

import os
import pickle
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import botorch_opuq as opuq
from botorch_opuq.campaign.external.process import ExternalProgramError
from botorch_opuq.campaign.run_context import RunContext, SimulatorSetupError


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))


def read_stdout(directory):
    return (directory / "stdout.txt").read_bytes()


def fill_template(content, x):
    Path("case.in").write_bytes(content)
    return opuq.ExternalSimulator(["cat", "case.in"], read_stdout, templates=["case.in"])(x)


def test_only_placeholders_change():
    deck = b"\xef\xbb\xbf! 20\xb0C\r\n$a ${a} {a} %a% \\1 {{1, 2}} {{a, b}} {{}} {b {c 1;}}\r\n"
    placeholders = b'{{a}} {{ a }} {{{a}}} {{"{{"}}a}} {{a:8.2f}} {{Radius [m]}}\r{{n}}'
    filled = fill_template(deck + placeholders, {"a": 0.5, "Radius [m]": 1e-15, "n": np.int64(3)})
    assert filled == deck + b"0.5 0.5 {0.5} {{a}}     0.50 1e-15\r3"


@pytest.mark.parametrize("convert", [list, np.array, lambda x: torch.tensor(x, dtype=float)])
def test_floats_keep_full_precision(convert):
    x = [0.1 + 0.2, -np.pi * 1e-300]
    assert list(map(float, fill_template(b"{{x0}} {{x1}}", convert(x)).split())) == x


def test_values_stay_text():
    value = "a b; touch created $(touch created) '\" \\1 {{n}}"
    simulate = opuq.ExternalSimulator(["printf", "%s|", "{{text}}", "-n={{n}}"], read_stdout)
    assert simulate({"text": value, "n": 2}).decode() == f"{value}|-n=2|"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{{a}}\n{{bb}}", r"\{\{bb\}\} in line 2 of 'case.in'.*\['a', 'b'\]"),
        (b"{{a}} {{x[1]}}", r"got 'x\[1\]'"),
        (b"{{a}} {b}", r"found no \{\{b\}\}"),
        (b"{{a}} {{b:d}}", "format code"),
        ("{{a}} {{b}}".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_template_raises_before_any_run(content, message):
    with pytest.raises(SimulatorSetupError, match=message):
        fill_template(content, {"a": 1.0, "b": 2.0})
    assert list(Path("temporary").iterdir()) == []


def test_directory_template_keeps_structure_and_modes():
    Path("case/empty").mkdir(parents=True)
    Path("case/mesh").write_bytes(b"\0{{a}}{{z}}")
    Path("case/run").write_text("#!/bin/sh\ntest -d empty && cat mesh && printf {{a}}")
    Path("case/run").chmod(0o755)
    simulate = opuq.ExternalSimulator(["./run"], read_stdout, templates={".": "case"})
    assert simulate({"a": 7}) == b"\x007{{z}}7"
    assert list(Path("temporary").iterdir()) == []


def test_relative_executable_is_resolved_in_current_directory():
    Path("solver").write_text("#!/bin/sh\necho $1")
    Path("solver").chmod(0o755)
    simulate = opuq.ExternalSimulator(["./solver", "{{x0}}"], read_stdout, directory="kept")
    assert simulate([2.5]) == b"2.5\n"
    assert [path.read_text() for path in Path("kept").rglob("stdout.txt")] == ["2.5\n"]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"command": "solver case.in"}, TypeError, "list of arguments"),
        ({"read_output": "output.txt"}, TypeError, "function"),
        ({"timeout": 0}, ValueError, "positive"),
        ({"templates": ["missing.in"]}, FileNotFoundError, "missing.in"),
        ({"templates": [__file__, __file__]}, ValueError, "twice"),
        ({"templates": {"../case.in": __file__}}, ValueError, "inside the run's directory"),
    ],
)
def test_invalid_arguments(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        opuq.ExternalSimulator(**{"command": ["true"], "read_output": read_stdout, **arguments})


def test_failure_quotes_end_of_stderr_and_keeps_streams():
    command = ["sh", "-c", "echo started; seq 5000 >&2; echo diverged >&2; exit 3"]
    with pytest.raises(ExternalProgramError, match=r"(?s)status 3.*5000\ndiverged$") as caught:
        opuq.ExternalSimulator(command, read_stdout)([])
    assert len(str(caught.value)) < 1500
    assert pickle.loads(pickle.dumps(caught.value)).returncode == 3
    (stdout_path,) = Path("temporary").rglob("stdout.txt")
    assert stdout_path.read_text() == "started\n"


def test_timeout_ends_descendants_that_ignore_sigterm_or_leave_the_group(tmp_path):
    script = f"""
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
with open({str(tmp_path / "pids")!r}, "a") as file:
    print(os.getpid(), file=file)
time.sleep(600)
"""
    simulate = opuq.ExternalSimulator([sys.executable, "-S", "-c", script], read_stdout, timeout=2)
    with pytest.raises(ExternalProgramError, match="timeout of 2 s"):
        simulate([])
    assert [psutil.pid_exists(int(pid)) for pid in Path("pids").read_text().split()] == [False] * 2


def test_exception_in_caller_ends_program(tmp_path):
    script = f"echo $$ > {tmp_path}/pid; kill -USR1 {os.getpid()}; exec sleep 600"
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            opuq.ExternalSimulator(["sh", "-c", script], read_stdout)([])
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert not psutil.pid_exists(int(Path("pid").read_text()))


def test_finished_attempt_is_recovered_only_for_same_call(tmp_path):
    simulate = opuq.ExternalSimulator(["sh", "-c", "echo {{x0}} $PWD"], read_stdout)

    def simulate_in_run(*inputs):
        with RunContext(tmp_path / "run", tmp_path / "stop", is_temporary=False).activate():
            return [simulate([x]) for x in inputs]

    first, replicate = simulate_in_run(1, 1)
    assert first != replicate
    assert simulate_in_run(1, 1) == [first, replicate]
    assert simulate_in_run(2) == [f"2 {tmp_path}/run/attempt-3\n".encode()]
