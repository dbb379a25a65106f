"""A campaign's directory: a JSON header, the domain, and one file per run."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from botorch_opuq.campaign.directory_locks import DirectoryLocks
from botorch_opuq.campaign.domain_resolution import are_domains_equal
from botorch_opuq.campaign.result_assessment import TargetShapes
from botorch_opuq.campaign.run import Run
from botorch_opuq.campaign.run_file import (
    FORMAT_VERSION,
    REVISION_BYTE_COUNT,
    read_run_file,
    write_run_file,
)
from botorch_opuq.fields.output_schema import DomainLike
from botorch_opuq.models.record_schemas import RECORD_CODEC
from botorch_opuq.serialization.container import (
    Document,
    read_document,
    report_invalid_content,
    write_document,
)
from botorch_opuq.serialization.migrate_v1 import migrate_campaign_header
from botorch_opuq.utils.atomic_write import write_atomically

FORMAT_NAME = "botorch-opuq campaign"

WRITE_LOCK = "write"
"""The name of the lock that every write requires. Reads need none: all writes are atomic."""


class RunStore:
    """Reads and writes the files of one campaign.

    Args:
        directory: The campaign's directory. It is created if it does not exist.
        search_space: A JSON description of the search space. An existing directory must match it.
        domain: The domain of the results, which is stored if the directory is new.

    Attributes:
        locks: The locks of the directory.
        domain_path: The file of the stored domain.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        search_space: Mapping[str, object],
        domain: DomainLike,
    ) -> None:
        self.directory = Path(directory).expanduser().resolve()
        self.locks = DirectoryLocks(self.directory / "locks")
        self.domain_path = self.directory / "domain.safetensors"
        self._header_path = self.directory / "campaign.json"
        self._runs_directory = self.directory / "runs"
        self._search_space = search_space
        self._revisions: dict[str, bytes] = {}
        self._final_file_names: set[str] = set()
        if not self._header_path.exists():
            self._create_directory(domain)
        self.read_target_shapes()

    def write_run(self, run: Run) -> bytes:
        """Create or replace the file of `run`, and return its revision."""
        path = self._runs_directory / _format_file_name(run)
        write_run_file(path, run)
        with path.open("rb") as stream:
            return stream.read(REVISION_BYTE_COUNT)

    def read_changed_runs(self, input_template: Tensor) -> dict[Run, bytes]:
        """Read the runs whose current revision has not been passed to `mark_as_loaded`.

        Args:
            input_template: `0 x *input_shape`, with the dtype and device of the inputs.

        Returns:
            The revision of each such run.
        """
        revisions = {}
        for name in set(os.listdir(self._runs_directory)) - self._final_file_names:
            if name.startswith(".") or not name.endswith(".npz"):
                continue
            path = self._runs_directory / name
            with path.open("rb") as stream:
                revision = stream.read(REVISION_BYTE_COUNT)
                if revision != self._revisions.get(name):
                    revisions[read_run_file(path, stream, input_template)] = revision
        return revisions

    def mark_as_loaded(self, run: Run, revision: bytes) -> None:
        """Skip the file of `run` while it has this `revision`; for ever, if it has a result."""
        if run.has_result:
            self._final_file_names.add(_format_file_name(run))
        else:
            self._revisions[_format_file_name(run)] = revision

    def read_domain(self) -> DomainLike:
        """Read the stored domain, or return None if there is none."""
        if not self.domain_path.exists():
            return None
        with report_invalid_content(self.domain_path):
            document = read_document(self.domain_path)
            document.check_content("domain")
            return RECORD_CODEC.decode_value(document.header["domain"], document.tensors)

    def read_target_shapes(self) -> TargetShapes:
        """Validate the header, and return the target shapes that it stores."""
        try:
            header = json.loads(self._header_path.read_bytes())
            if header["version"] == 1:
                header = migrate_campaign_header(header)
            format_name = header["format"]
            format_version = header["version"]
            stored_search_space = header["inputs"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self._header_path} is damaged, or is not a campaign header: {error!r}. "
                "Restore it, or use another directory."
            ) from error
        if (format_name, format_version) != (FORMAT_NAME, FORMAT_VERSION):
            raise ValueError(
                f"Expected format {FORMAT_NAME!r} version 1 to {FORMAT_VERSION} in "
                f"{self._header_path}, got {format_name!r} version {format_version!r}. Upgrade "
                "botorch_opuq, or use another directory."
            )
        if stored_search_space != self._search_space:
            raise ValueError(
                f"Expected the search space {stored_search_space} that {self.directory} stores, "
                f"got {self._search_space}. Use another directory, and pass the old runs to "
                "`tell` to keep them."
            )
        return header.get("target_shapes", {})

    def write_settings(self, domain: DomainLike, target_shapes: TargetShapes) -> None:
        """Write the domain and the header in the current format, unless they are unchanged.

        Together with the runs, they determine the output schema.

        Args:
            domain: The domain of the results, or None.
            target_shapes: The shapes that the goal's targets impose on the results.
        """
        if domain is not None and not are_domains_equal(domain, self.read_domain()):
            tensors: dict[str, Tensor] = {}
            encoded = {"content": "domain", "domain": RECORD_CODEC.encode_value(domain, tensors)}
            write_document(self.domain_path, Document(encoded, tensors))
        header = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            "inputs": self._search_space,
            "target_shapes": target_shapes,
        }
        content = json.dumps(header).encode()
        if not self._header_path.exists() or self._header_path.read_bytes() != content:
            with write_atomically(self._header_path) as temporary_path:
                temporary_path.write_bytes(content)

    def _create_directory(self, domain: DomainLike) -> None:
        self._runs_directory.mkdir(parents=True, exist_ok=True)
        with self.locks.hold_lock(WRITE_LOCK):
            if self._header_path.exists():
                return
            if any(self._runs_directory.glob("*.npz")):
                raise ValueError(
                    f"Expected the header {self._header_path} for the runs in "
                    f"{self._runs_directory}, but it is missing. Restore it."
                )
            self.write_settings(domain, {})


def _format_file_name(run: Run) -> str:
    return f"{run.run_id:06d}.npz"
