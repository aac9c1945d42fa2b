"""One run's folder in the mirror, and how it is made to match the newest manifest."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from pathlib import Path

from xxhash import xxh3_128

from stoker.errors import StorageError
from stoker.io.files import replacing, write_text, writing
from stoker.runs.folder import ELSEWHERE, IMPORTANCE
from stoker.runs.remote.bucket import Bucket, Missing, Object
from stoker.runs.remote.manifest import OBJECTS, Entry, Manifest, is_kept, newest_in

LOOSE = ("tags.json", "search.json", "oof.csv", IMPORTANCE)
"""No run's owner writes these, so each is an object under its own name, and in no manifest."""
STATE = ".remote"
LARGE = 100_000_000
"""So many bytes take long enough to be spoken of."""

_TRIES = 20

log = logging.getLogger(__name__)


class Depth(IntEnum):
    """How much of a run is downloaded. Each has what those before it have."""

    RESULTS = 0
    WEIGHTS = 1
    CHECKPOINTS = 2


@dataclass
class State:
    """What the folder has of the bucket."""

    version: str | None = None
    """Of the manifest that it matches."""
    token: str | None = None
    """Of a lease that has not ended, under which it may have got ahead of the bucket."""
    stamps: dict[str, str] = field(default_factory=dict)
    """For each upload, the stamp of the file that has its content."""
    depth: int = -1


class RunCopy:
    def __init__(self, bucket: Bucket, path: Path) -> None:
        self.bucket, self.path = bucket, path
        self.url, self.prefix = bucket.url(path), f"{bucket.key(path)}/{OBJECTS}".lstrip("/")

    def state(self) -> State:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return State(**json.loads((self.path / STATE).read_bytes()))
        return State()

    def note(self, state: State) -> None:
        write_text(self.path / STATE, json.dumps(asdict(state)))

    def newest(self) -> tuple[Object | None, Manifest]:
        for _ in range(_TRIES):
            if (head := newest_in(self.bucket.objects(self.prefix))) is None:
                return None, Manifest()
            with suppress(Missing):  # its owner has just replaced it
                return head, self.read(head)
        raise StorageError(f"the manifest of {self.url} is listed, but cannot be read")

    def read(self, head: Object) -> Manifest:
        return Manifest.parse(self.bucket.read(head.key), self.url)

    def files(self) -> Iterator[str]:
        """Those that belong in a manifest. Another run may lie inside this one's folder."""
        for folder, inner, names in os.walk(self.path):
            inner[:] = [name for name in inner if not Path(folder, name, STATE).exists()]
            for file in (Path(folder, name) for name in names):
                name = file.relative_to(self.path).as_posix()
                if is_kept(name) and file.name not in LOOSE and not file.is_symlink():
                    yield name

    def pull(self, depth: Depth, also: Path | None = None) -> None:
        """`also` is a folder of a greater depth. A run ahead of the bucket is left alone."""
        with writing(self.path), self.bucket.turn(self.prefix):
            missed = None
            for _ in range(_TRIES):
                state, (head, manifest) = self.state(), self.newest()
                if state.token == manifest.token and manifest.seconds:
                    return None
                if head and head == missed:
                    break
                try:
                    return self._match(head, manifest, state, depth, also)
                except Missing:  # its owner has moved on, or else it is lost
                    missed = head
        raise StorageError(
            f"{self.url} lacks a file that its manifest names, or changes faster than it can be "
            "downloaded. Try again, or restore it from a copy."
        )

    def _match(
        self, head: Object | None, manifest: Manifest, state: State, depth: Depth, also: Path | None
    ) -> None:
        if head is None:
            if (self.path / STATE).exists():
                self._remove(list(self.files()))
                for name in (ELSEWHERE, STATE):
                    (self.path / name).unlink(missing_ok=True)
            return
        self.path.mkdir(parents=True, exist_ok=True)
        here, stale = set(self.files()), set[str]()
        if state.version != version_of(head):
            self.note(state := State(stamps=state.stamps))
            stale = {name for name in here if not self._has(name, manifest, state)}
        wanted = {
            name: entry
            for name, entry in manifest.files.items()
            if _depth_of(name) <= depth or (self.path / name).parent == also
            if name in stale or name not in here
        }
        self._remove(stale - wanted.keys())
        if (size := sum(entry.size for entry in wanted.values())) > LARGE:
            log.info("Downloading %s MB from %s", f"{size / 1e6:,.0f}", self.url)
        for name in manifest.files:  # a checkpoint's folder tells its step, even while it is empty
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            for name in sorted(wanted, key=lambda name: name == "run.json"):
                self._download(wanted[name], self.path / name)
                state.stamps[wanted[name].upload] = stamp_of(self.path / name)
            state.version, state.depth = version_of(head), max(depth, state.depth)
        finally:
            uploads = {entry.upload for entry in manifest.files.values()}
            state.stamps = {k: stamp for k, stamp in state.stamps.items() if k in uploads}
            self.note(state)
        (self.path / ELSEWHERE).touch()
        until = head.written + manifest.seconds if manifest.seconds else 0
        os.utime(self.path / ELSEWHERE, (until, until))

    def _has(self, name: str, manifest: Manifest, state: State) -> bool:
        entry = manifest.files.get(name)
        return entry is not None and state.stamps.get(entry.upload) == stamp_of(self.path / name)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink()
        for folder, _, _ in os.walk(self.path, topdown=False):
            with suppress(OSError):  # it is not empty
                if Path(folder) != self.path:
                    Path(folder).rmdir()

    def _download(self, entry: Entry, target: Path) -> None:
        digest = xxh3_128()
        with replacing(target) as draft, draft.open("wb") as file:
            for piece in self.bucket.pieces(f"{self.prefix}/{entry.upload}", entry.size):
                digest.update(piece)
                file.write(piece)
            # A checkpoint has a checksum of its own, and the one before it to fall back on.
            if (
                digest.hexdigest() != entry.digest
                and self.path / "checkpoints" not in target.parents
            ):
                raise StorageError(
                    f"{self.bucket.url(target)} is damaged: its checksum is not the one in the "
                    "manifest. Restore it from a copy, or train anew with --restart."
                )


def version_of(head: Object | None) -> str | None:
    """The number alone would not do, as a run that is deleted and trained anew counts from 1."""
    return f"{head.key} {head.etag}" if head else None


def stamp_of(file: Path) -> str:
    status = file.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _depth_of(name: str) -> Depth:
    if name.startswith(("checkpoints/", "damaged-", "tensorboard/")):
        return Depth.CHECKPOINTS
    is_weights = name in ("model.safetensors", "attributes.safetensors")
    return Depth.WEIGHTS if is_weights else Depth.RESULTS
