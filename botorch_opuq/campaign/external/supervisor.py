"""A script that runs one program, and ends its processes at a timeout or an interruption.

It is a separate process, so it also acts when its caller is killed. It imports nothing from this
package, which keeps its start-up fast. Its argument is a JSON object with the parameters of
`supervise_program`, and it prints the program's status as a JSON object.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

STDOUT_NAME = "stdout.txt"
STDERR_NAME = "stderr.txt"

_POLL_INTERVAL_SECONDS = 0.1
_GRACE_PERIOD_SECONDS = 2.0
# A program that modified a file this recently may be writing its results.
_RECENT_WRITE_SECONDS = 0.5
_PR_SET_CHILD_SUBREAPER = 36


def supervise_program(
    command: list[str], timeout: float | None, stop_path: str | None, marker_path: str
) -> dict[str, object]:
    """Run `command` in the working directory, in a process group of its own.

    Args:
        command: The argument list.
        timeout: The limit on the wall time in seconds, if any.
        stop_path: A file whose creation interrupts the program.
        marker_path: The file to create once the program has succeeded and its outputs are on disk.

    Returns:
        The `state` ("exited", "timeout", "interrupted" or "not_started"), and the `returncode` or
        the `error`.
    """
    # The sentinel stays in the caller's process group and reads the caller's pipe. It therefore
    # exits on a signal to that group, and when the caller closes the pipe or dies.
    sentinel = subprocess.Popen(
        ["/bin/sh", "-c", "read line"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    os.setsid()
    signal_numbers: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, frame: signal_numbers.append(number))
    if sys.platform == "linux":  # Descendants that daemonise remain descendants of this process.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    try:
        with open(STDOUT_NAME, "wb") as stdout, open(STDERR_NAME, "wb") as stderr:
            program = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, process_group=0
            )
    except OSError as error:
        _stop_process(sentinel)
        return {"state": "not_started", "error": str(error)}
    start_time = time.monotonic()
    state = "exited"
    while state == "exited" and not _wait_for_exit(program):
        if signal_numbers or sentinel.poll() is not None or os.path.exists(stop_path or ""):
            state = "exited" if _wait_for_final_writes(program) else "interrupted"
        elif timeout is not None and time.monotonic() - start_time > timeout:
            state = "timeout"
    if signal_numbers:  # A batch system signals every process. The program may then exit with 0.
        state = "interrupted"
    if state != "exited":
        _terminate_descendants(program)
    _signal_group(program, signal.SIGKILL)
    _stop_process(sentinel)
    if state == "exited" and program.returncode == 0:
        _flush_outputs()
        Path(marker_path).touch()
    return {"state": state, "returncode": program.returncode}


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _wait_for_exit(program: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        program.wait(_POLL_INTERVAL_SECONDS)
    return program.returncode is not None


def _wait_for_final_writes(program: subprocess.Popen[bytes]) -> bool:
    """Wait briefly for a program that is writing files, and return whether it has exited."""
    deadline = time.monotonic() + _GRACE_PERIOD_SECONDS
    while program.poll() is None and time.monotonic() < deadline and _has_recent_write():
        _wait_for_exit(program)
    return program.poll() is not None


def _has_recent_write() -> bool:
    try:
        write_time = max((path.lstat().st_mtime for path in Path().iterdir()), default=0)
    except FileNotFoundError:  # The program has just renamed or removed a file.
        return True
    return time.time() - write_time < _RECENT_WRITE_SECONDS


def _signal_group(program: subprocess.Popen[bytes], signal_number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for zombies.
        os.killpg(program.pid, signal_number)


def _terminate_descendants(program: subprocess.Popen[bytes]) -> None:
    """Send SIGTERM, and later SIGKILL. MPI ranks, for example, leave the program's group."""
    # This precedes the slow import, during which the program could finish unnoticed.
    _signal_group(program, signal.SIGTERM)
    import psutil

    for signal_number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(OSError):
                if signal_number == signal.SIGKILL or os.getpgid(process.pid) != program.pid:
                    os.kill(process.pid, signal_number)
        psutil.wait_procs(descendants, _GRACE_PERIOD_SECONDS)


def _flush_outputs() -> None:
    """Flush the outputs before the marker exists, so that a power cut cannot truncate them."""
    for path in Path().rglob("*"):
        if path.is_file() and not path.is_symlink():
            with suppress(OSError), path.open("rb") as file:
                os.fsync(file.fileno())


if __name__ == "__main__":
    print(json.dumps(supervise_program(**json.loads(sys.argv[1]))))
