"""A simulator that writes input files, runs a program and reads its output."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

from botorch_opuq.campaign.external import run_directory
from botorch_opuq.campaign.external.process import (
    ExternalProgramError,
    describe_run_directory,
    run_program,
)
from botorch_opuq.campaign.external.templates import (
    InputFile,
    PathLike,
    TemplatePaths,
    fill_templates,
    read_templates,
)
from botorch_opuq.campaign.run_context import RunContext, SimulatorSetupError, get_run_context


class ExternalSimulator:
    """Runs a program, without a shell, in a new directory for each input. It requires POSIX.

    `{{name}}` in a template or an argument is replaced by that parameter's value, with full
    precision; `{{name:10.3e}}` applies a format. The parameters of plain bounds are `x0`, `x1` and
    so on. The program's output streams are saved as `stdout.txt` and `stderr.txt`.

    Args:
        command: The executable and its arguments. The working directory is the run's directory, so
            an argument that names a file is either a template's name or an absolute path.
        read_output: Maps the run's directory, a `Path`, to the result. It is called only if the
            program exits with status 0.
        templates: Files and directories to fill and copy into the run's directory, or a dict from
            the path there to the template's path. They are read once, now.
        timeout: The seconds after which the program and its descendants are ended, and the run
            fails.
        directory: Where runs are kept unless the campaign has a directory. By default they are in
            the temporary directory, and only those that fail are kept.
    """

    def __init__(
        self,
        command: Sequence[PathLike],
        read_output: Callable[[Path], Any],
        *,
        templates: TemplatePaths = (),
        timeout: float | None = None,
        directory: PathLike | None = None,
    ) -> None:
        if os.name != "posix":
            raise NotImplementedError("ExternalSimulator requires Linux, macOS or WSL.")
        if isinstance(command, str | bytes | os.PathLike) or not command:
            raise TypeError(
                f"Expected `command` to be a list of arguments, got {command!r}. No shell splits "
                "it, so pass, for example, ['solver', 'case.in']."
            )
        if not callable(read_output):
            raise TypeError(
                f"Expected `read_output` to be a function, got {read_output!r}. Pass one that maps "
                "the run's directory to the result."
            )
        if timeout is not None and not timeout > 0:
            raise ValueError(f"Expected `timeout` to be positive seconds or None, got {timeout!r}.")
        self.read_output = read_output
        self.timeout = None if timeout is None else float(timeout)
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        self._templates = read_templates(templates)
        self.command = [self._resolve_executable(str(command[0])), *map(str, command[1:])]
        self._local_file_names = list(filter(os.path.isfile, self.command[1:]))

    def __call__(self, x: object) -> Any:
        """Simulate one input: a dict from name to value, or an array."""
        command, files = fill_templates(self.command, self._templates, x)
        context = get_run_context()
        with _convert_write_errors():
            directory = self._create_run_directory(context)
        attempt_directory, result = self._recover_or_run(command, files, directory, context)
        if self.directory is None and (context is None or context.is_temporary):
            shutil.rmtree(attempt_directory, ignore_errors=True)
            if not any(directory.glob("attempt-*")):
                shutil.rmtree(directory, ignore_errors=True)
        return result

    def _recover_or_run(
        self,
        command: list[str],
        files: list[InputFile],
        directory: Path,
        context: RunContext | None,
    ) -> tuple[Path, Any]:
        """Return the directory and the result of an earlier, unrecorded attempt or a new one."""
        # Equal calls within one run are replicates, so they must not recover each other's output.
        call_index = 0 if context is None else context.call_count
        fingerprint = hashlib.sha256(repr((call_index, command, files)).encode()).hexdigest()[:16]
        check_stop_request = (lambda: None) if context is None else context.check_stop_request
        if context is not None:
            context.call_count += 1
        with run_directory.lock_run_directory(directory, check_stop_request) as lock_descriptor:
            for attempt_directory in run_directory.find_finished_attempts(directory, fingerprint):
                with suppress(Exception):  # Unreadable outputs are replaced by a new attempt.
                    return attempt_directory, self.read_output(attempt_directory)
            check_stop_request()
            with _convert_write_errors():
                attempt_directory = run_directory.create_attempt_directory(directory)
                for file in files:
                    file.write_to(attempt_directory)
            with self._explain_missing_files(attempt_directory):
                run_program(
                    command,
                    attempt_directory,
                    timeout=self.timeout,
                    stop_path=None if context is None else context.stop_path,
                    marker_path=run_directory.get_marker_path(attempt_directory, fingerprint),
                    lock_descriptor=lock_descriptor,
                )
        try:
            return attempt_directory, self.read_output(attempt_directory)
        except Exception as error:
            error.add_note(f"Raised by `read_output`. {describe_run_directory(attempt_directory)}")
            raise

    @contextmanager
    def _explain_missing_files(self, directory: Path) -> Iterator[None]:
        """Attribute an error exit to an argument that names a file outside the run's directory."""
        try:
            yield
        except ExternalProgramError as error:
            names = [name for name in self._local_file_names if not (directory / name).exists()]
            if not names or error.returncode is None:
                raise
            raise FileNotFoundError(
                f"{error}\n`command` names {names}, which the run's directory does not contain. If "
                "the program reads them, add them to `templates`, or pass their absolute paths."
            ) from error

    def _create_run_directory(self, context: RunContext | None) -> Path:
        if context is not None and not (context.is_temporary and self.directory):
            context.create_parent_directory()
            context.directory.mkdir(exist_ok=True)
            return context.directory
        if self.directory is not None:
            self.directory.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="opuq-run-", dir=self.directory))

    def _resolve_executable(self, name: str) -> str:
        """Make a relative path absolute, unless it names a template. Workers search the PATH."""
        if any(file.path == PurePath(name) and file.content for file in self._templates):
            return os.path.join(os.curdir, PurePath(name))
        return str(Path(name).expanduser().absolute()) if os.sep in name else name


@contextmanager
def _convert_write_errors() -> Iterator[None]:
    """Keep a full or read-only disk from being recorded as a failure of the input."""
    try:
        yield
    except OSError as error:
        raise SimulatorSetupError(f"Cannot write the program's input files: {error}") from error
