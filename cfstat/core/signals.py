"""Cleanup on termination signals."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


@contextmanager
def unwind_on_signal() -> Iterator[None]:
    """Run the block's `finally` clauses before a signal with the default action terminates the process.

    Signals for which the program has installed a handler are unaffected.
    """
    fatal_signals = [signal_number for signal_number, handler in _get_handlers().items() if handler is signal.SIG_DFL]
    received_signals: list[int] = []

    def raise_system_exit(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:  # a second signal must not interrupt the cleanup
            raise SystemExit(128 + signal_number)

    try:
        for signal_number in fatal_signals:
            signal.signal(signal_number, raise_system_exit)
        yield
    finally:
        for signal_number in fatal_signals:
            signal.signal(signal_number, signal.SIG_DFL)
        if received_signals:
            signal.raise_signal(received_signals[0])


@contextmanager
def defer_termination() -> Iterator[None]:
    """Delay the termination signals until the block exits, and then deliver them to their previous handlers."""
    handlers = _get_handlers()
    received_signals: list[int] = []
    try:
        for signal_number in handlers:
            signal.signal(signal_number, lambda signal_number, frame: received_signals.append(signal_number))
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        for signal_number in received_signals:
            signal.raise_signal(signal_number)


def _get_handlers() -> dict[int, Any]:
    """Return the handlers that can be replaced and restored, by signal. Only the main thread can replace any."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: handler for number in _SIGNALS if (handler := signal.getsignal(number)) is not None}
