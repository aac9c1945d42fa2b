"""One writer for each run. The system releases the lock however its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_NAME = ".lock"
_PATIENCE = 2.0  # seconds: a look at the status holds the lock too, for a moment


class Busy(Exception):
    pass


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _NAME)
    try:
        lock.acquire(timeout=_PATIENCE)
    except Timeout:
        raise Busy from None
    try:
        yield
    finally:
        lock.release()


def is_held(folder: Path) -> bool:
    """Where that cannot be found out, as in someone else's folder, it is taken to be."""
    try:
        with FileLock(folder / _NAME, timeout=0):
            return False
    except OSError:  # Timeout is one too
        return True
