"""One call of a simulator, and the classification of its errors. This code runs in the worker."""

from __future__ import annotations

import errno
import multiprocessing
import pickle
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
import torch

from botorch_opuq.campaign.external.process import ExternalProgramError
from botorch_opuq.campaign.run_context import (
    RunContext,
    SimulationInterruptedError,
    SimulatorSetupError,
)
from botorch_opuq.fields.results import parse_result

Simulator: TypeAlias = Callable[..., Any]
"""Maps one input to its result. The goal determines the type of the input."""

# SIGHUP, SIGINT, SIGKILL and SIGTERM come from outside a program, unlike SIGSEGV or SIGABRT.
_EXTERNAL_SIGNAL_NUMBERS = (1, signal.SIGINT, 9, signal.SIGTERM)
_SHELL_SIGNAL_OFFSET = 128
_SHELL_CANNOT_EXECUTE_STATUSES = (126, 127)
_RESOURCE_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)


class ErrorKind(Enum):
    """What an error says about the input that was being simulated."""

    INPUT = auto()
    """The input failed."""
    POSSIBLE_BUG = auto()
    """Typical of a mistake in the simulator, but an input can cause it too."""
    BUG = auto()
    """A mistake in the simulator, which need not affect every input."""
    INFRASTRUCTURE = auto()
    """No input can be simulated until the user intervenes."""
    WORKER_LOSS = auto()
    """The worker or the program was killed, possibly because of the input."""
    INTERRUPTION = auto()
    """The simulation was stopped on request."""


@dataclass(frozen=True)
class SimulationOutcome:
    """The result or the error of one simulation. It can always be pickled.

    Attributes:
        seconds: The duration of the simulation.
        arrays: The result, from `RunResult.to_arrays`; None if there is no numeric result.
        error_kind: None if the result has a finite value.
        error: The exception, if there was one.
        reason: The text of the error.
    """

    seconds: float
    arrays: dict[str, np.ndarray] | None = None
    error_kind: ErrorKind | None = None
    error: BaseException | None = None
    reason: str = ""

    @classmethod
    def from_error(cls, error: BaseException, kind: ErrorKind, seconds: float) -> SimulationOutcome:
        """Describe a simulation that ended with `error` after `seconds`."""
        reason = "".join(traceback.format_exception_only(error)).strip()
        return cls(seconds, None, kind, error, reason)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        error = None if self.error is None else _copy_error(self.error, self.reason)
        return type(self), (self.seconds, self.arrays, self.error_kind, error, self.reason)


def run_simulation(simulate: Simulator, x: object, context: RunContext) -> SimulationOutcome:
    """Call `simulate(x)` and catch its errors, so that a future raises only the executor's own.

    Args:
        simulate: The simulator.
        x: Its argument.
        context: The files of the run.
    """
    start_time = time.monotonic()
    try:
        context.check_stop_request()
        with context.activate():
            value = simulate(x)
    except Exception as error:
        seconds = time.monotonic() - start_time
        return SimulationOutcome.from_error(error, _classify_error(error), seconds)
    seconds = time.monotonic() - start_time
    try:
        arrays, has_finite_value = _convert_result(value)
    except (ValueError, TypeError) as error:
        # Some simulators return None for an input that fails.
        kind = ErrorKind.POSSIBLE_BUG if value is None else ErrorKind.BUG
        return SimulationOutcome.from_error(error, kind, seconds)
    if has_finite_value:
        return SimulationOutcome(seconds, arrays)
    return SimulationOutcome(seconds, arrays, ErrorKind.INPUT, reason="The result is not finite.")


def _convert_result(value: object) -> tuple[dict[str, np.ndarray], bool]:
    """Return the arrays of a result, and whether it has a finite value."""
    thread_count = torch.get_num_threads()
    is_pool_worker = (
        multiprocessing.parent_process() is not None
        and threading.current_thread() is threading.main_thread()
    )
    if is_pool_worker:  # OpenMP deadlocks in a forked process whose parent has used it.
        torch.set_num_threads(1)
    try:
        result = parse_result(value)
        # The copy protects a result from a simulator that reuses its output buffer.
        arrays = {key: array.copy() for key, array in result.to_arrays().items()}
        return arrays, any(output.values.isfinite().any() for output in result.values())
    finally:
        if is_pool_worker:
            torch.set_num_threads(thread_count)


def _classify_error(error: Exception) -> ErrorKind:
    if isinstance(error, SimulationInterruptedError):
        return ErrorKind.INTERRUPTION
    if isinstance(error, SimulatorSetupError | CancelledError | pickle.PicklingError):
        return ErrorKind.INFRASTRUCTURE
    if isinstance(error, OSError) and error.errno in _RESOURCE_ERROR_NUMBERS:
        return ErrorKind.INFRASTRUCTURE
    returncode = _find_returncode(error)
    if isinstance(error, BrokenExecutor) or any(
        returncode in (-number, _SHELL_SIGNAL_OFFSET + number)
        for number in _EXTERNAL_SIGNAL_NUMBERS
    ):
        return ErrorKind.WORKER_LOSS
    if returncode in _SHELL_CANNOT_EXECUTE_STATUSES or isinstance(
        error,
        TypeError | AttributeError | LookupError | UnboundLocalError | FileNotFoundError,
    ):
        return ErrorKind.POSSIBLE_BUG
    if isinstance(error, NameError | ImportError | SyntaxError | PermissionError):
        return ErrorKind.BUG
    return ErrorKind.INPUT


def _find_returncode(error: BaseException) -> int | None:
    """Return the exit status of the subprocess that caused `error`, if one did."""
    for cause in (error, error.__cause__, error.__context__):
        if isinstance(cause, subprocess.CalledProcessError | ExternalProgramError):
            return cause.returncode
    return None


def _copy_error(error: BaseException, reason: str) -> BaseException:
    """Return an exception that survives pickling, with the traceback of `error` as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(reason)
    if frames := traceback.format_tb(error.__traceback__):
        copy.add_note("Traceback in the worker:\n" + "".join(frames))
    return copy
