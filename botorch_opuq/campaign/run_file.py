"""The NumPy file of one run. It has no pickle."""

from __future__ import annotations

import json
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.campaign.run import Run, RunOrigin
from botorch_opuq.fields.results import RunResult
from botorch_opuq.serialization.migrate_v1 import migrate_campaign_run
from botorch_opuq.utils.atomic_write import write_atomically

FORMAT_VERSION = 2

# Each write begins with a new random "revision" array, so these first bytes identify the content.
# File times cannot: their resolution is coarse, and NFS clients cache them.
REVISION_BYTE_COUNT = 512

# The keys "order" and "round" encode a missing outcome and the origin as negative values.
_PENDING_ORDER = -1
_ROUND_BY_ORIGIN = {RunOrigin.INITIAL_DESIGN: -1, RunOrigin.EXTERNAL: -2}
_ORIGIN_BY_ROUND = {code: origin for origin, code in _ROUND_BY_ORIGIN.items()}

# From the keys of the JSON text "state" to the attributes of `Run`.
_STATE_ATTRIBUTES = {
    "seconds": "seconds",
    "cancelled": "is_cancelled",
    "owner": "owner",
    "started": "is_started",
    "errors": "error_count",
    "worker_losses": "worker_loss_count",
    "crashed_owners": "crashed_owners",
}

_DECODING_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    RuntimeError,
    EOFError,
    OSError,
    zipfile.BadZipFile,
    zlib.error,
)


def write_run_file(path: Path, run: Run) -> None:
    """Write `run` to `path` atomically."""
    arrays = _encode_run(run)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez(stream, **arrays)  # type: ignore[arg-type]


def read_run_file(path: Path, stream: BinaryIO, input_template: Tensor) -> Run:
    """Read a run of any supported format version.

    Args:
        path: The file, whose stem is the run id.
        stream: The open file.
        input_template: `0 x *input_shape`, with the dtype and device of the inputs.
    """
    try:
        stream.seek(0)
        with np.load(stream, allow_pickle=False) as file:
            arrays = dict(file)
        if arrays["version"] == 1:
            arrays = migrate_campaign_run(arrays)
        return _decode_run(int(path.stem), arrays, input_template)
    except _DECODING_ERRORS as error:
        raise ValueError(
            f"{path} is damaged, or is not a run of this campaign: {error!r}. "
            "Restore it, or remove it from the directory to continue without that run."
        ) from error


def _encode_run(run: Run) -> dict[str, np.ndarray]:
    state = {key: getattr(run, attribute) for key, attribute in _STATE_ATTRIBUTES.items()}
    arrays = {
        "revision": np.frombuffer(uuid.uuid4().bytes, np.uint8),
        "version": np.asarray(FORMAT_VERSION),
        "round": np.asarray(_ROUND_BY_ORIGIN.get(run.origin, run.round_index)),
        "order": np.asarray(run.completion_index if run.is_completed else _PENDING_ORDER),
        "state": np.asarray(json.dumps(state)),
        "x": run.x.cpu().numpy(),
    }
    if run.asked_x is not None:
        arrays["asked_x"] = run.asked_x.cpu().numpy()
    if run.failure_reason is not None:
        arrays["failure"] = np.asarray(run.failure_reason)
    return arrays if run.result is None else arrays | run.result.to_arrays()


def _decode_run(run_id: int, arrays: Mapping[str, np.ndarray], input_template: Tensor) -> Run:
    def decode_input(key: str) -> Tensor:
        return torch.from_numpy(arrays[key]).to(input_template).view(input_template.shape[1:])

    if arrays["version"] != FORMAT_VERSION:
        raise ValueError(f"expected format version 1 to {FORMAT_VERSION}, got {arrays['version']}")
    round_code = int(arrays["round"])
    origin = _ORIGIN_BY_ROUND.get(round_code, RunOrigin.ACQUISITION)
    state = json.loads(str(arrays["state"]))
    run = Run(
        run_id,
        decode_input("x"),
        origin,
        round_code if origin is RunOrigin.ACQUISITION else None,
        decode_input("asked_x") if "asked_x" in arrays else None,
        **{_STATE_ATTRIBUTES[key]: value for key, value in state.items()},
    )
    run = replace(run, crashed_owners=tuple(run.crashed_owners))
    if arrays["order"] == _PENDING_ORDER:
        return run
    run = replace(run, completion_index=int(arrays["order"]))
    if "failure" in arrays:
        return replace(run, failure_reason=str(arrays["failure"]))
    return replace(run, result=RunResult.from_arrays(arrays).to(input_template.device))
