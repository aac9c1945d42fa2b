"""The files and environment variables that the user's code reads while a run is built and trained.

Python tells of each file that it opens. One that a compiled library opens is found by its name.
"""

import functools
import hashlib
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from platformdirs import user_cache_path

from stoker.io.files import digest_file
from stoker.ownership import is_library, is_users_code, nested
from stoker.state.reach import Reach

_VARIABLE, _NAMED = "$", "?"
_ABSENT = "absent"
_MOST_FILES = 1000
_SYSTEM = ("/dev/", "/proc/", "/sys/", "/etc/", "/usr/")
_CACHERS = ("importlib", "_frozen_importlib", "torch._dynamo", "torch._inductor", "linecache")
"""What these read for the user's code is code, or their own."""

_listener: "ContextVar[Reads | None]" = ContextVar("reads", default=None)


class Reads:
    """A digest for each, by its path or by `$NAME`."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self.doubt: str | None = None
        self.unsteady: str | None = None
        """A variable that was read with two values."""
        self.ignored_code: set[CodeType] = set()
        """That of callbacks which change nothing."""
        self.ignored_paths: list[Path] = []
        """What counts by its content already, or is the run's own."""
        self._written: set[str] = set()
        self._began = time.time()

    @contextmanager
    def listening(self) -> Iterator[None]:
        _hear_of_files()
        kind = type(os.environ)
        if kind is not _Environment:
            os.environ.__class__ = _Environment
        try:
            with _told(self):
                yield
        finally:
            os.environ.__class__ = kind

    def paused(self) -> Any:
        return _told(None)

    def add_named(self, reach: Reach) -> None:
        """The files that the objects name, and that the run has left as they were."""
        for text in _texts(reach):
            with suppress(OSError, ValueError):
                if (key := self._key(text)) and Path(text).stat().st_mtime < self._began:
                    self._add(key if key in self.found else _NAMED + key)

    def _opened(self, file: Any, flags: int, frame: FrameType | None) -> None:
        if isinstance(file, int) or not self._is_users(frame):
            return
        with self.paused(), suppress(OSError, ValueError):
            if flags & (os.O_WRONLY | os.O_TRUNC):
                self._written.add(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100
            elif key := self._key(os.fsdecode(file), may_be_absent=True):
                self._add(key)

    def _looked_up(self, name: str, frame: FrameType | None) -> None:
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", __name__):
            frame = frame.f_back
        if (
            frame
            and is_users_code(frame.f_code, frame.f_globals)
            and self._is_users(frame, data=True)
        ):
            with self.paused():
                now = _digest(key := _VARIABLE + name)
            if self.found.setdefault(key, now) != now:
                self.unsteady = name

    def _is_users(self, frame: FrameType | None, *, data: bool = False) -> bool:
        """Whether the user's code asked for this, since Stoker last called it."""
        is_users = False
        while frame:
            home = frame.f_globals.get("__name__") or ""
            if home.startswith(_CACHERS) or frame.f_code in self.ignored_code:
                return False
            if home.startswith("stoker.") and home != __name__:
                # A data set answers for its files through `fingerprint()`.
                return is_users and (data or not home.startswith("stoker.data."))
            is_users = is_users or is_users_code(frame.f_code, frame.f_globals)
            frame = frame.f_back
        return False

    def _key(self, text: str, *, may_be_absent: bool = False) -> str | None:
        path = Path(os.path.abspath(text))  # noqa: PTH100 (a link counts by its own name)
        if not (path.is_file() or (may_be_absent and not path.exists())):
            return None
        homes = (*self.ignored_paths, user_cache_path())
        is_own = str(path) in self._written or any(map(path.is_relative_to, homes))
        if is_own or str(path).startswith(_SYSTEM) or path.suffix == ".py" or is_library(path):
            return None
        return str(path.relative_to(here) if path.is_relative_to(here := Path.cwd()) else path)

    def _add(self, key: str) -> None:
        if len(self.found) >= _MOST_FILES:
            self.doubt = f"its code reads over {_MOST_FILES:,} files"
        elif key not in self.found:
            self.found[key] = _digest(key)


def changed_reads(reads: Mapping[str, str], *, is_finished: bool) -> dict[str, str]:
    """A phrase for each that is not as it was.

    An unfinished run may go on where a file is missing, as it is after a move: the code would say.
    """
    changes = {}
    for key, before in reads.items():
        if (now := _digest(key)) != before and (
            is_finished or now != _ABSENT or key[0] == _VARIABLE
        ):
            name = f"the variable {key[1:]}" if key[0] == _VARIABLE else key.removeprefix(_NAMED)
            changes[key] = f"{name}, which its code reads, has changed"
    return changes


def _digest(key: str) -> str:
    if key[0] == _VARIABLE:  # it may be a secret
        value = os.environ.get(key[1:])
        return _ABSENT if value is None else hashlib.sha256(os.fsencode(value)).hexdigest()[:32]
    try:
        return digest_file(Path(key.removeprefix(_NAMED)))
    except OSError:
        return _ABSENT


def _texts(reach: Reach) -> Collection[str]:
    codes = (code for function in reach.functions for code in nested(function.__code__))
    held = [value for names in reach.names for value in names.read().values()]
    held += [constant for code in codes for constant in code.co_consts]
    for each in reach.objects.values():
        if isinstance(each, dict | list | tuple) and len(each) <= _MOST_FILES:
            held += each.values() if isinstance(each, dict) else each
    texts = (str(each) for each in held if isinstance(each, str | PurePath))
    return {text for text in texts if "." in text[1:] and len(text) < 4096 and "\n" not in text}


@contextmanager
def _told(reads: Reads | None) -> Iterator[None]:
    token = _listener.set(reads)
    try:
        yield
    finally:
        _listener.reset(token)


@functools.cache
def _hear_of_files() -> None:
    """Once for the process, since such a hook cannot be taken back."""

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and (reads := _listener.get()):
            reads._opened(details[0], details[2], sys._getframe())

    sys.addaudithook(hear)


class _Environment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        if reads := _listener.get():
            reads._looked_up(name, sys._getframe())
        return super().__getitem__(name)
