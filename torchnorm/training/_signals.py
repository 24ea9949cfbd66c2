"""Holds Ctrl-C, SIGTERM and SIGHUP back until the trainer is between two steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far. A second Ctrl-C is not held back."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in _numbers():
                previous = signal.signal(number, note)
                restore.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield received


def _numbers() -> list[int]:
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none, and nohup ignores it
    is_heeded = hangup is not None and signal.getsignal(hangup) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if is_heeded else [])]


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
