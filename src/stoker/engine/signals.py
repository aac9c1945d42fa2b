"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a request to stop after the step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self

from stoker.errors import Terminated

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")
_NOTICE = b"\nSaving after this step. Press Ctrl-C again to stop at once.\n"


class _Raising:
    """A handler that remembers its signal, since a library's import may swallow what it raises."""

    def __init__(self) -> None:
        self.received = 0
        self._process = os.getpid()

    def __call__(self, number: int, _frame: object) -> None:
        if os.getpid() != self._process:  # a forked child inherited this handler
            os._exit(128 + number)
        if not self.received:  # a scheduler may send it again, or to each process
            self.received = number
            stop_for(number)


class StopSignals:
    """While entered, `received` holds the number of the first such signal, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                if signal.getsignal(number) is not None:  # one set from C cannot be put back
                    self._previous[number] = signal.signal(number, self._handle)
        for outer in self._outer():
            self.received = self.received or outer.received
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for outer in self._outer():  # after a run that has failed, the next one is to stop
            outer.received = outer.received or self.received
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None and self.received:
            stop_for(self.received)

    def _outer(self) -> list[_Raising]:
        return [each for each in self._previous.values() if isinstance(each, _Raising)]

    def _handle(self, number: int, _frame: object) -> None:
        if os.getpid() != self._process:  # a forked child inherited this handler
            if number == signal.SIGTERM:
                os._exit(128 + number)
        elif self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            self.received = self.received or number
            if number == signal.SIGINT and os.isatty(0) and os.isatty(2):  # not in a worker
                os.write(2, _NOTICE)  # not print, which this handler may have interrupted


@contextmanager
def raising_on_signals() -> Iterator[None]:
    """Those that would end the process on the spot raise, as Ctrl-C does, so that it can save."""
    handler, is_main = _Raising(), threading.current_thread() is threading.main_thread()
    taken = [
        each for each in stop_signals() if is_main and signal.getsignal(each) == signal.SIG_DFL
    ]
    for number in taken:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
    if handler.received:
        stop_for(handler.received)


def stop_signals() -> list[signal.Signals]:
    """Windows has no SIGUSR1."""
    return [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def stop_for(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)
