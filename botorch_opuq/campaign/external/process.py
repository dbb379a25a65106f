"""Starts a program through the supervisor, and converts its status to an exception."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from botorch_opuq.campaign.external import supervisor
from botorch_opuq.campaign.run_context import SimulationInterruptedError, SimulatorSetupError

_STDERR_TAIL_BYTES = 1000


class ExternalProgramError(subprocess.SubprocessError):
    """An external program exited with an error, or exceeded its timeout.

    Attributes:
        returncode: The exit status, or the negated signal number; None after a timeout.
    """

    def __init__(self, message: str, returncode: int | None = None) -> None:
        super().__init__(message)
        self.returncode = returncode


def run_program(
    command: Sequence[str],
    directory: Path,
    *,
    timeout: float | None,
    stop_path: Path | None,
    marker_path: Path,
    lock_descriptor: int,
) -> None:
    """Run `command` in `directory`, and raise unless it exits with status 0.

    Args:
        command: The argument list.
        directory: The working directory, which receives the output streams.
        timeout: The limit on the wall time in seconds, if any.
        stop_path: A file whose creation interrupts the program.
        marker_path: The file that is created if the program succeeds, even if this process dies.
        lock_descriptor: A locked file, which stays locked until the program has ended.
    """
    request = {
        "command": list(command),
        "timeout": timeout,
        "stop_path": stop_path and str(stop_path),
        "marker_path": str(marker_path),
    }
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb") as read_end, open(write_descriptor, "wb") as write_end:
        process = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, json.dumps(request)],
            cwd=directory,
            env={**os.environ, "PWD": str(directory)},
            stdin=read_end,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[lock_descriptor],
        )
        try:
            output, diagnostics = process.communicate()
        except BaseException:
            write_end.close()  # The supervisor ends the program when this pipe closes.
            process.communicate()
            raise
    if process.returncode > 0:
        raise SimulatorSetupError(
            f"The supervisor of {command[0]!r} failed: {diagnostics.decode(errors='replace')}"
        )
    status = json.loads(output) if output else {"state": "exited", "returncode": process.returncode}
    _check_status(status, command[0], directory, timeout)


def describe_run_directory(directory: Path) -> str:
    """Name `directory`, and quote the end of the program's stderr, or else of its stdout."""
    for name in (supervisor.STDERR_NAME, supervisor.STDOUT_NAME):
        if (directory / name).is_file():
            with (directory / name).open("rb") as stream:
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES))
                if tail := stream.read().decode(errors="replace").strip():
                    return f"The files are in {directory}, and {name} ends with:\n{tail}"
    return f"The files are in {directory}."


def _check_status(status: dict, program: str, directory: Path, timeout: float | None) -> None:
    if status["state"] == "not_started":
        raise SimulatorSetupError(
            f"Cannot start {program!r}: {status['error']}. Pass a list whose first item is an "
            "executable on the PATH, the path of one, or './name' for an executable template."
        )
    if status["state"] == "interrupted":
        raise SimulationInterruptedError(f"{program!r} was interrupted.")
    returncode = None if status["state"] == "timeout" else status["returncode"]
    if returncode == 0:
        return
    if returncode is None:
        event = f"exceeded the timeout of {timeout:g} s"
    elif returncode < 0:
        event = f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"
    else:
        event = f"exited with status {returncode}"
    message = f"{program!r} {event}. {describe_run_directory(directory)}"
    raise ExternalProgramError(message, returncode)
