"""One run's folder: its layout, its lock and its record."""

import json
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from xxhash import xxh3_128

from stoker.errors import ConfigError, StokerError, StorageError
from stoker.io.files import digest_file, write_json, writing

ELSEWHERE = ".elsewhere"
"""In a mirror. Its time is that until which another machine holds the run."""
_NAME = ".lock"
_PATIENCE = 2.0  # seconds: a look at the status holds the lock too, for a moment


class Busy(Exception):
    pass


@contextmanager
def holding(folder: Path, patience: float = _PATIENCE) -> Iterator[None]:
    lock = FileLock(folder / _NAME)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        raise Busy from None
    try:
        yield
    finally:
        lock.release()


def is_held(folder: Path) -> bool:
    """Where that cannot be found out, as in someone else's folder, it is taken to be."""
    with suppress(OSError):
        if (folder / ELSEWHERE).stat().st_mtime > time.time():
            return True
    try:
        with FileLock(folder / _NAME, timeout=0):
            return False
    except OSError:  # Timeout is one too
        return True


_NUMBER = (int, float)
_LARGEST = 2**63
_NO_PATH = re.compile(r"\x00|[^/\\]{256}|^.{4096}")
_PATHS = ("code.", "directory", "member", "parent.directory", "planned.")


@dataclass(frozen=True)
class _Entries:
    """An object. Keys that are not named here may hold anything, as a later Stoker's do."""

    always: dict[str, Any]
    to_open: dict[str, Any]
    """What listing a run can do without, but not predicting with it or continuing it."""
    optional: dict[str, Any]


# A shape is a type, None, a tuple of alternatives, [each item], {str: each value}, or _Entries.
_CODE = {"root": str, "paths": [str], "modules": {str: str}, "assets": [str]}
_PARENT = {"directory": str, "step": int, "checksum": (str, None)}
_AUTO = {
    "threads": int,
    "compile": bool,
    "pure": bool,
    "stack": _Entries(
        {}, {"members": [str]}, {"slot": int, "numbers": [str], "steps": int, "shrinks": bool}
    ),
}
_RECORD = _Entries(
    always={"format": int, "status": str, "identity": {str: str}},
    to_open={
        "error": (str, None),
        "steps": int,
        "best_step": (int, None),
        "stopped_by": (str, None),
        "metrics": {str: {str: (*_NUMBER, None)}},
        "seconds": _NUMBER,
        "exact": bool,
        "inexact_because": [str],
        "auto": _Entries({}, {}, _AUTO),
        "member": (str, None),
        "parent": (_Entries({}, _PARENT, {}), None),
        "callbacks": str,
        "code": (_Entries({}, _CODE, {}), None),
    },
    optional={
        "started": str,
        "owner": _Entries({"pid": int, "host": str, "user": str}, {}, {}),
        "git_commit": (str, None),
        "live_weights": (dict, None),
        "start": (str, None),
        "reads": {str: str},
        "hub": {str: str},
        "left": ({str: str}, None),
        "doubt": (str, None),
        "directory": str,
        "total_steps": int,
        "updates": int,
        "rung": _NUMBER,
        "steps_per_epoch": (int, None),
        "versions": dict,
        "hardware": dict,
        "parameters": int,
        "samples": {str: (int, None)},
        "directions": {str: (str, None)},
        "planned": [str],
        "held_out": {str: str},
        "monitor": (_Entries({}, {}, {"metric": str, "mode": str}), None),
        "checksums": {str: str},
        "completed_with": {str: _NUMBER},
        "threshold": (float, [float]),
        "calibration": _Entries({"scale": [float], "offset": [float]}, {}, {}),
    },
)


def fault_in(record: Any, *, to_open: bool) -> str | None:
    return next(_faults(record, _RECORD, "", to_open), None)


def _faults(value: Any, shape: Any, key: str, to_open: bool) -> Iterator[str]:
    shapes = shape if isinstance(shape, tuple) else (shape,)
    fitting = [each for each in shapes if type(value) is _type_of(each)]
    name, inside = f"`{key}`" if key else "it", f"{key}." if key else ""
    match fitting:
        case []:
            yield f"{name} cannot be {value!r:.40}"
        case [_Entries() as entries]:
            for needed in entries.always | (entries.to_open if to_open else {}):
                if needed not in value:
                    yield f"`{inside}{needed}` is missing"
            for own, each in (entries.always | entries.to_open | entries.optional).items():
                if own in value:
                    yield from _faults(value[own], each, inside + own, to_open)
        case [list([each])]:
            for place, item in enumerate(value):
                yield from _faults(item, each, f"{inside}{place}", to_open)
        case [dict() as each]:
            for own, item in value.items():
                yield from _faults(item, each[str], inside + own, to_open)
        case _ if type(value) is int and abs(value) > _LARGEST and not key.endswith("seed"):
            yield f"{name} is too large"
        case _ if type(value) is str and key.startswith(_PATHS) and _NO_PATH.search(value):
            yield f"{name} is not a path"


def _type_of(shape: Any) -> type:
    if isinstance(shape, _Entries):
        return dict
    return shape if isinstance(shape, type) else type(shape)


FORMAT = 2
Record = dict[str, Any]
IMPORTANCE = "importance.csv"
"""What `stoker explain` has found, in a run's folder or an experiment's."""

_DEEPEST = 100
_MOST_BYTES = 1 << 30
_LONGEST_PIECE = 1 << 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def attributes(self) -> Path:
        return self.path / "attributes.safetensors"

    @property
    def inputs(self) -> Path:
        return self.path / "inputs.json"

    @property
    def samples(self) -> Path:
        return self.path / "samples.safetensors"

    @property
    def setup(self) -> list[Path]:
        """What is written before the first step."""
        return [self.config, self.inputs, self.samples]

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def summary(self) -> Path:
        return self.path / "model.txt"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def predictions(self, split: str) -> Path:
        return self.path / "predictions" / f"{split}.csv"

    def pictures(self, split: str) -> list[Path]:
        """Of predictions, where the task draws any."""
        files = self.predictions(split).parent.glob(f"{split}-*")
        drawn = sorted(file for file in files if file.suffix in (".jpg", ".svg") and file.is_file())
        record = (self.peek() or {}) if drawn else {}
        return [file for file in drawn if self.is_intact(file, record)]

    def contents(self) -> list[Path]:
        """What is here under any name that a run writes to. The record comes last."""
        files = (*self.setup, self.weights, self.metrics, self.log, self.summary)
        folders = (self.code, self.checkpoints, self.path / "predictions")
        return [path for path in (*files, *folders, self.path / "run.json") if path.exists()]

    def saved_step(self) -> int:
        """That of the newest checkpoint, or 0."""
        steps = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return max(map(int, filter(str.isdecimal, steps)), default=0)

    def read(self, *, to_open: bool = True) -> Record:
        """Each known entry has its type, and all are there that it takes `to_open` the run."""
        record: Record = read_json(path := self.path / "run.json")
        match record:
            case {"format": int(version)} if version > FORMAT:
                raise StorageError(
                    f"{self.path} was written by a newer Stoker. Upgrade to open it."
                )
        if fault := fault_in(record, to_open=to_open):
            raise StorageError(
                f"{path} is not the record of a Stoker run: {fault}. Restore it from a copy, or "
                "train anew with --restart."
            )
        if record["status"] == "running" and "steps" in record:  # saves leave it as it is
            return record | {"steps": max(record["steps"], self.saved_step())}
        return record

    def peek(self) -> Record | None:
        """The record, which may lack entries; or None where there is none that can be listed."""
        try:
            return self.read(to_open=False)
        except StorageError:
            return None

    def write(self, record: Record) -> None:
        write_json(self.path / "run.json", as_json({"format": FORMAT} | record))

    def checksums(self, *, finished: bool) -> dict[str, str]:
        """For the record. Until the run is finished, only its setup stays as it is."""
        files = [*self._results(), self.metrics] if finished else self.setup
        files += sorted(self.code.rglob("*.py"))
        with writing(self.path):
            return {self._name(file): _checksum(file) for file in files if file.is_file()}

    def damaged(self, record: Record) -> list[Path]:
        """Of what a checkpoint can give back, all that is not as the run wrote it."""
        needed = (*self.setup, self.weights, self.attributes)  # predictions may be deleted
        files = (file for file in self._results() if file in needed or file.exists())
        return [file for file in files if not self.is_intact(file, record)]

    def is_intact(self, file: Path, record: Record) -> bool:
        """A file of which the record has no checksum passes, as those of older runs must."""
        if (expected := record.get("checksums", {}).get(self._name(file))) is None:
            return True
        try:
            return file.is_file() and _checksum(file) == expected
        except OSError as error:  # it may well be whole, so it is not to be replaced
            raise StorageError(f"cannot read {file}: {error.strerror}") from None

    def verified(self, file: Path) -> Path:
        """One of the run's files, once it is found to be as the run wrote it."""
        if file.exists() and not self.is_intact(file, self.peek() or {}):
            raise StorageError(
                f"{file} is damaged, or was edited: its checksum is not the one in run.json. "
                "Train the same run again to have it written anew from the last checkpoint. If "
                "you edited it on purpose, delete its line under `checksums` in run.json."
            )
        return file

    def verify_setup(self, *, is_vouched_for: bool) -> None:
        """Whoever vouches for a run's config and code has read them, and may have mended them.

        Otherwise a change to the code takes away the trust that running it needs.
        """
        record = self.read()
        if is_vouched_for:
            code = (name for name in record.get("checksums", {}) if name.startswith("code/"))
            for file in (self.config, *(self.path / name for name in code)):
                if not self.is_intact(file, record):
                    log.warning("%s is no longer as the run wrote it.", file)
        elif self.config.exists() and not self.is_intact(self.config, record):
            raise ConfigError(
                f"{self.config} is damaged, or was edited: its checksum is not the one in "
                "run.json. Train the same run again to have it written anew. Or read it, then "
                "pass --trust-code (trust_code=True)."
            )

    def set_aside_damage(self, record: Record) -> None:
        """For the run's one writer, before it writes those files again."""
        for file in filter(Path.exists, self.damaged(record)):
            with writing(file):
                aside = file.replace(self.path / f"damaged-{file.name}")
            log.warning(
                "%s is damaged, so it is written again. It is kept as %s.", file, aside.name
            )
        if not self.is_intact(self.metrics, record):
            log.warning("%s is damaged, and its rows cannot be logged again.", self.metrics)

    def _results(self) -> list[Path]:
        predictions = sorted(self.path.glob("predictions/[!.]*"))
        return [*self.setup, self.weights, self.attributes, *predictions]

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def status(self, record: Record) -> str:
        """A killed run could not say so itself, but its lock died with it."""
        is_orphan = record["status"] == "running" and not is_held(self.path)
        return "interrupted" if is_orphan else str(record["status"])


def read_json(path: Path) -> Any:
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size <= _MOST_BYTES):
            raise ValueError(f"it is not a file of at most {_MOST_BYTES >> 30} GB")
        return parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def parse_json(content: bytes) -> Any:
    """Only what can be walked, printed and written again. Anything else is a ValueError."""
    try:
        value = json.loads(text := content.decode("utf-8-sig"))
        if text.count("[") + text.count("{") > _DEEPEST:
            level: list[Any] = [[value]]
            for _ in range(_DEEPEST + 1):
                inner = (each.values() if type(each) is dict else each for each in level)
                level = [item for each in inner for item in each if type(item) in (list, dict)]
            if level:
                raise RecursionError
    except RecursionError:
        raise ValueError(f"it is nested more than {_DEEPEST} levels deep") from None
    if "\\u" in text:
        json.dumps(value, ensure_ascii=False).encode()  # which refuses half a surrogate pair
    return value


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Around code that takes a file's content on trust. Older runs have no checksum to tell by."""
    try:
        yield
    except StokerError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise StorageError(
            f"{path} is damaged ({error!r:.200}). Restore it from a copy, or train anew with "
            "--restart."
        ) from error


def _checksum(file: Path) -> str:
    """Text counts whatever its line ends, which git and Windows change."""
    if file.suffix in (".safetensors", ".jpg"):
        return digest_file(file)
    digest = xxh3_128()
    with file.open(encoding="latin-1") as text:
        while piece := text.read(_LONGEST_PIECE):
            digest.update(piece.encode("latin-1"))
    return digest.hexdigest()


def as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
