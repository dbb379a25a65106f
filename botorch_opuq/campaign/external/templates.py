"""Input files and arguments with `{{name}}` placeholders."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TypeAlias

import numpy as np
from torch import Tensor

from botorch_opuq.campaign.run_context import SimulatorSetupError

PathLike: TypeAlias = str | os.PathLike[str]
TemplatePaths: TypeAlias = Iterable[PathLike] | Mapping[str, PathLike]

_ESCAPED_BRACES = '{{"{{"}}'
_DOUBLE_BRACES = re.compile(re.escape(_ESCAPED_BRACES) + r"|\{\{([^{}\r\n]*)\}\}")
# Other text in double braces, such as `{{1, 2}}` or `{{a, b}}`, is the solver's own syntax.
_NAME_PATTERN = re.compile(r"[^\W\d][^,;=\"']*")


@dataclass(frozen=True)
class InputFile:
    """A file to create in each run's directory.

    Attributes:
        path: The destination, relative to the run's directory.
        content: The bytes of the file, or None for a directory.
        is_executable: Whether the file gets execute permission.
    """

    path: PurePath
    content: bytes | None
    is_executable: bool = False

    def write_to(self, directory: Path) -> None:
        """Create the file under `directory`."""
        path = directory / self.path
        if self.content is None:
            path.mkdir(parents=True, exist_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o777 if self.is_executable else 0o666)
        path.write_bytes(self.content)


def read_templates(templates: TemplatePaths) -> list[InputFile]:
    """Read files and directory trees.

    Args:
        templates: Paths, which keep their last component, or a mapping from destination to path.
    """
    if isinstance(templates, str | os.PathLike):
        templates = [templates]
    if isinstance(templates, Mapping):
        sources = [(PurePath(name), Path(path)) for name, path in templates.items()]
    else:
        sources = [(PurePath(Path(path).name), Path(path)) for path in templates]
    files: dict[PurePath, InputFile] = {}
    for destination, source in sources:
        if destination.is_absolute() or ".." in destination.parts:
            raise ValueError(
                f"Expected each destination in `templates` inside the run's directory, got "
                f"'{destination}'. Pass a relative path without '..'."
            )
        for file in _read_tree(source.expanduser(), destination):
            if file.path in files and file.content is not None:
                raise ValueError(
                    f"Expected distinct destinations in `templates`, got '{file.path}' twice. Pass "
                    "a dict from the path in the run's directory to the template's path."
                )
            files[file.path] = file
    return list(files.values())


def fill_templates(
    command: Sequence[str], files: Sequence[InputFile], x: object
) -> tuple[list[str], list[InputFile]]:
    """Replace the placeholders in a command and its input files. No other byte changes.

    Args:
        command: The argument list.
        files: The templates. In those with a NUL byte, an unknown name is taken as binary data.
        x: A mapping from name to value, or an array whose elements are named `x0`, `x1` and so on.

    Raises:
        SimulatorSetupError: If a placeholder is unknown, or a parameter has no placeholder.
    """
    filler = _PlaceholderFiller(_get_parameters(x))
    arguments = [filler.fill_text(argument, "`command`") for argument in command]
    filled_files = [filler.fill_file(file) for file in files]
    unused_names = [name for name in filler.parameters if name not in filler.used_names]
    if unused_names and (files or filler.used_names):
        placeholders = ", ".join("{{" + name + "}}" for name in unused_names)
        raise SimulatorSetupError(
            f"Expected a placeholder for every parameter, but found no {placeholders} in `command` "
            "or `templates`. Add it (in a comment if the program does not need it), and save "
            "templates as UTF-8 or ASCII."
        )
    return arguments, filled_files


class _PlaceholderFiller:
    """Substitutes in a single pass, so that a value is never read as a placeholder."""

    def __init__(self, parameters: Mapping[str, object]) -> None:
        self.parameters = parameters
        self.used_names: set[str] = set()

    def fill_file(self, file: InputFile) -> InputFile:
        if file.content is None:
            return file
        text = self.fill_text(file.content.decode(errors="surrogateescape"), f"'{file.path}'")
        return replace(file, content=text.encode(errors="surrogateescape"))

    def fill_text(self, text: str, source_name: str) -> str:
        is_binary = "\0" in text

        def substitute(match: re.Match[str]) -> str:
            try:
                return self._format_placeholder(match)
            except ValueError as error:
                if is_binary:
                    return match[0]
                line_number = text.count("\n", 0, match.start()) + 1
                raise SimulatorSetupError(
                    f"Cannot fill {match[0]} in line {line_number} of {source_name}: {error}"
                ) from None

        return _DOUBLE_BRACES.sub(substitute, text)

    def _format_placeholder(self, match: re.Match[str]) -> str:
        if match[0] == _ESCAPED_BRACES:
            return "{{"
        name = match[1].strip()
        format_spec = ""
        if name not in self.parameters and ":" in name:
            name, _, format_spec = name.rpartition(":")
        if name in self.parameters:
            self.used_names.add(name)
            return format(self.parameters[name], format_spec)
        if _NAME_PATTERN.fullmatch(name):
            raise ValueError(
                f"expected one of the parameters {list(self.parameters)}, got {name!r}. Correct "
                f"the name, or write {_ESCAPED_BRACES} for two literal opening braces."
            )
        return match[0]


def _get_parameters(x: object) -> dict[str, object]:
    """Name the values, and convert them to Python scalars, whose text round-trips exactly."""
    if not hasattr(x, "items"):
        values = np.ravel(x.tolist() if isinstance(x, Tensor) else np.asarray(x))
        return {f"x{index}": value for index, value in enumerate(values.tolist())}
    return {
        str(name): value.item() if isinstance(value, np.generic | Tensor) else value
        for name, value in x.items()
    }


def _read_tree(source: Path, destination: PurePath) -> Iterator[InputFile]:
    if source.is_dir():
        yield InputFile(destination, None)
        for child in sorted(source.iterdir()):
            yield from _read_tree(child, destination / child.name)
    else:
        yield InputFile(
            destination, source.read_bytes(), bool(source.stat().st_mode & stat.S_IXUSR)
        )
