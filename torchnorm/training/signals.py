"""Holds Ctrl-C and its relatives back until a step is whole."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far. A second Ctrl-C is not held back.

    At the end, a handler of the user's gets its signal, as a cluster's requeue needs.
    """
    received: list[int] = []

    owner = os.getpid()

    def note(number: int, frame: object) -> None:
        if os.getpid() != owner:  # a worker that was forked meanwhile must not outlive its end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def pass_on() -> None:
        for number in dict.fromkeys(received):
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                signal.raise_signal(number)

    with contextlib.ExitStack() as restore:
        restore.callback(pass_on)
        if threading.current_thread() is threading.main_thread():
            for number in _signal_numbers():
                previous = signal.signal(number, note)
                restore.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield received


def _signal_numbers() -> list[int]:
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none, and nohup ignores it
    is_heeded = hangup is not None and signal.getsignal(hangup) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if is_heeded else [])]


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
