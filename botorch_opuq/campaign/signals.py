"""Handling of SIGINT and SIGTERM while a campaign runs."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self


class SignalMonitor:
    """Counts SIGINT and SIGTERM, and defers them during critical sections.

    As a context manager in the main thread, it wraps the existing handlers and restores them on
    exit. A signal with the default action raises `SystemExit`, so that executors shut down. An
    ignored signal stays ignored. In any other thread it installs nothing.

    Attributes:
        signal_count: The number of signals received so far.
    """

    def __init__(self) -> None:
        self.signal_count = 0
        self._previous_handlers: dict[int, Callable[[int, FrameType | None], Any] | int] = {}
        self._deferred_signals: list[int] = []
        self._is_deferring = False
        self._handler_error: BaseException | None = None

    def __enter__(self) -> Self:
        _ACTIVE_MONITORS.append(self)
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(signal_number)
                if handler is not None and handler != signal.SIG_IGN:
                    self._previous_handlers[signal_number] = handler
                    signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.restore_handlers()
        _ACTIVE_MONITORS.remove(self)

    def restore_handlers(self) -> None:
        """Reinstall the handlers that preceded this monitor."""
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def raise_if_interrupted(self) -> None:
        """Raise a handler's exception again, in case the simulator has caught it."""
        if self._handler_error is not None:
            raise self._handler_error

    @contextmanager
    def defer_signals(self, is_deferring: bool = True) -> Iterator[None]:
        """Postpone signals until the body ends or, with False, allow them in a deferring body."""
        was_deferring = self._is_deferring
        try:
            self._set_deferring(is_deferring)
            yield
        finally:
            self._set_deferring(was_deferring)

    def _set_deferring(self, is_deferring: bool) -> None:
        self._is_deferring = is_deferring
        while self._deferred_signals and not is_deferring:
            self._call_previous_handler(self._deferred_signals.pop(0), None)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self.signal_count += 1
        # A second signal is not deferred, so that a blocked critical section can be interrupted.
        if self._is_deferring and not self._deferred_signals:
            self._deferred_signals.append(signal_number)
        else:
            self._call_previous_handler(signal_number, frame)

    def _call_previous_handler(self, signal_number: int, frame: FrameType | None) -> None:
        handler = self._previous_handlers[signal_number]
        try:
            if not callable(handler):
                raise SystemExit(128 + signal_number)
            handler(signal_number, frame)
        except BaseException as error:
            self._handler_error = error
            raise


_ACTIVE_MONITORS: list[SignalMonitor] = []


def _restore_handlers_after_fork() -> None:
    """A process pool forks its workers during `run`. They must not inherit its handlers."""
    for monitor in reversed(_ACTIVE_MONITORS):
        monitor.restore_handlers()


if os.name == "posix":
    os.register_at_fork(after_in_child=_restore_handlers_after_fork)
