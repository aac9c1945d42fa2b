"""Where Stoker's messages go while it works: stderr or a notebook's cell, and the run's log.txt."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stderr,
    suppress,
)
from importlib import import_module
from pathlib import Path

from stoker.terminal import escaped

_LEVELS = (logging.WARNING, logging.INFO, logging.DEBUG)
_PROGRESS, _SLOW_SECONDS = "stoker.callbacks.progress", 4.0


NOTE = {"is_note": True}
"""As a line's `extra`: it is about the data, and so is shown once even among a search's trials."""


class _Screen(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.notes: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "is_note"):
            self.notes.add(record.getMessage())
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a closed pipe is no reason to lose a run
            # sys.stderr is looked up now, as the progress bar swaps it to keep lines above itself.
            print(f"{prefix}{record.getMessage()}\n", end="", file=sys.stderr, flush=True)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the writes that matter."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def speaking(verbose: int) -> Iterator[None]:
    """0 shows warnings alone, 1 progress too, and 2 every line of the log."""
    with _showing(_Screen(_LEVELS[min(max(verbose, 0), 2)])), _plainly(), _escaping_warnings():
        yield


@contextmanager
def silent() -> Iterator[None]:
    with _showing(_Screen(logging.CRITICAL)):
        yield


@contextmanager
def tersely() -> Iterator[None]:
    """For a search's many trials: of the usual lines, only new notes and slow progress."""
    started = time.time()

    def is_shown(record: logging.LogRecord) -> bool:
        is_slow = record.name == _PROGRESS and record.created - started > _SLOW_SECONDS
        is_news = hasattr(record, "is_note") and record.getMessage() not in screens[0].notes
        return is_slow or is_news or record.levelno > logging.INFO

    screens = [each for each in _screens() if each.level == logging.INFO]
    for screen in screens:
        screen.addFilter(is_shown)
    try:
        yield
    finally:
        for screen in screens:
            screen.removeFilter(is_shown)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Within `speaking` or `silent`. The runs of a stack each have a file open."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("stoker")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


def announce(level: int, text: str) -> None:
    """On the screen alone: it is no part of the log of the run that this process is training."""
    record = logging.makeLogRecord({"levelno": level, "msg": escaped(text)})
    for screen in _screens():
        if level >= screen.level:
            screen.emit(record)


def verbosity() -> int:
    """What `speaking` was given."""
    levels = [each.level for each in _screens()]
    return _LEVELS.index(levels[0]) if levels and levels[0] in _LEVELS else 0


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def _screens() -> list[_Screen]:
    return [each for each in logging.getLogger("stoker").handlers if isinstance(each, _Screen)]


def _plainly() -> AbstractContextManager[object]:
    """A notebook shows stderr in red, as if each line of progress were an error."""
    if not in_notebook():
        return nullcontext()
    # The hub's client imports this, which complains on its first import that it has no widgets.
    with warnings.catch_warnings(action="ignore"), suppress(ImportError):
        import_module("tqdm.auto")
    return redirect_stderr(sys.stdout)


@contextmanager
def _escaping_warnings() -> Iterator[None]:
    """Python's own warnings, in which a library may quote a label or a file's name."""
    before = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **more: escaped(before(*parts, **more))
    try:
        yield
    finally:
        warnings.formatwarning = before


@contextmanager
def _showing(screen: _Screen) -> Iterator[None]:
    """In place of any screen that is attached already."""
    logger = logging.getLogger("stoker")
    level, propagate = logger.level, logger.propagate
    outer = _screens()
    logger.handlers = [each for each in logger.handlers if each not in outer] + [screen]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = [each for each in logger.handlers if each is not screen] + outer
        logger.propagate = propagate
        logger.setLevel(level)
        screen.close()
