"""Which folder a run belongs in: `name`, `name@2` and so on. No result is ever overwritten."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock

from stoker.errors import ConfigError, StorageError
from stoker.io.files import sync, writing
from stoker.runs.folder import Busy, Record, RunFolder, holding
from stoker.runs.identity import Identity
from stoker.runs.remote.lease import Changed, Lease
from stoker.runs.remote.mirror import fetch, is_mirrored, leasing, refresh_versions
from stoker.runs.versions import split_version, versions_of


@dataclass(frozen=True)
class Choice:
    folder: RunFolder
    record: Record | None = None
    """None for a new run."""
    why_new: str | None = None
    """For the user, where an earlier run might have been expected to serve."""
    displaces: bool = False
    """Whether the folder holds a damaged run, which is to be set aside."""
    lease: Lease | None = None
    """Once it is claimed, if it is kept in a bucket."""

    @property
    def is_finished(self) -> bool:
        """A run whose files are lost or damaged is not: its last checkpoint can give them back."""
        if self.record is None or self.record["status"] != "finished":
            return False
        fetch(self.folder.path)
        return self.folder.weights.exists() and not self.folder.damaged(self.record)


@dataclass(frozen=True)
class Place:
    base: Path
    member: str | None = None
    """The run's folder within an experiment's, such as `seed0`. Without it, the two are one."""

    @classmethod
    def at(cls, directory: Path) -> Self:
        """For a run that has a folder to itself. `name@2` needs a name, which `.` has not."""
        if is_mirrored(directory) and not is_mirrored(directory.parent):
            raise ConfigError("a run needs a name in its bucket, as in s3://BUCKET/NAME")
        return cls(directory.resolve() if directory.name in ("", "..") else directory)

    @classmethod
    def of(cls, folder: RunFolder, record: Record) -> Self:
        path, member = folder.path, record["member"]
        path = path.resolve() if len(path.parts) < 2 or ".." in path.parts[-2:] else path
        version, member = (path.parent, member) if member == path.name else (path, None)
        return cls(version.with_name(split_version(version.name)[0]), member)

    def choose(self, identity: Identity, *, restart: bool = False) -> Choice:
        """Only looks. The newest folder with this identity, or else a new one."""
        versions, objection = versions_of(self.base), None
        others: list[tuple[RunFolder, Record, dict[str, str]]] = []
        sibling = cache(self._sibling)  # one look each, as other processes may be adding runs
        for version in reversed(versions):
            folder = self._run(version)
            record = folder.peek()
            if not restart and self._is_the_damaged_one(version, record, identity):
                news = f"{folder.path} was damaged. It trains anew, and its files are set aside."
                return Choice(folder, None, news, displaces=True)
            witness = (folder, record) if record else sibling(version)
            if witness is None or (record is None and folder.contents()):
                objection = objection or _obstacle(folder)
            elif changes := (
                identity.compare(folder, record)
                if record
                else identity.compare_with_sibling(witness[1])
            ) or (identity.outdated and identity.outdated(*witness)):
                others += [] if _is_stillborn(*witness) else [(*witness, changes)]
            elif record is None:
                return Choice(folder)
            elif identity.starts_as(record):
                objection = None if restart else _objection(identity, folder, record)
                if not (restart or objection):
                    return Choice(folder, record)
                others = []
                break
        why_new = objection or _nearest(others)
        last = versions[-1] if versions else self.base
        folder = self._run(last)
        is_free = not folder.contents() or _is_stillborn(folder, folder.peek())
        if not is_free or sibling(last):
            folder = self._run(self.base.with_name(f"{self.base.name}@{self._number(last) + 1}"))
        return Choice(folder, None, why_new)

    @contextmanager
    def claim(self, identity: Identity, first_record: Record, *, restart: bool) -> Iterator[Choice]:
        """Chooses, and holds the run's lock. A new run has its record before anyone else looks."""
        with ExitStack() as held:
            while True:
                refresh_versions(self.base)
                folder = self.choose(identity, restart=restart).folder
                version = folder.path.parent if self.member else folder.path
                with writing(folder.path):
                    version.mkdir(parents=True, exist_ok=True)
                    with FileLock(version / ".claim"):
                        choice = self.choose(identity, restart=restart)
                        if choice.folder != folder:
                            continue  # another process took it first
                        folder.path.mkdir(exist_ok=True)
                        try:
                            choice = replace(choice, lease=held.enter_context(own(folder)))
                        except Changed:
                            continue  # or another machine did
                        if choice.record is None:
                            (_set_aside if choice.displaces else _clear)(folder)
                            folder.write(first_record | {"directory": str(folder.path.resolve())})
                            sync(folder.path)
                        break
            yield choice

    def newest(self) -> RunFolder | None:
        refresh_versions(self.base)
        for run in map(self._run, reversed(versions_of(self.base))):
            if (record := run.peek()) and not _is_stillborn(run, record):
                return run
        return None

    def records(self) -> Iterator[Record]:
        """Newest first, for each version: this run's, or else another's of its experiment."""
        for version in reversed(versions_of(self.base)):
            if record := self._run(version).peek():
                yield record
            elif sibling := self._sibling(version):
                yield sibling[1]

    def _number(self, version: Path) -> int:
        return 1 if version == self.base else split_version(version.name)[1]

    def _run(self, version: Path) -> RunFolder:
        return RunFolder(version / self.member if self.member else version)

    def _is_the_damaged_one(self, version: Path, record: Record | None, identity: Identity) -> bool:
        """Among sound seeds and folds. In a new version, it would draw them all after it."""
        folder = self._run(version)
        if not (self.member and (_damage(folder, record) if record else folder.contents())):
            return False
        if record and (identity.compare(folder, record) or not identity.starts_as(record)):
            return False
        return any(
            not (identity.compare_with_sibling(theirs) or _objection(identity, run, theirs))
            and not (identity.outdated and identity.outdated(run, theirs))
            for run, theirs in self._siblings(version)
        )

    def _sibling(self, version: Path) -> tuple[RunFolder, Record] | None:
        return next(self._siblings(version), None)

    def _siblings(self, version: Path) -> Iterator[tuple[RunFolder, Record]]:
        """The other runs in an experiment's folder."""
        names = next(os.walk(version), ("", []))[1] if self.member else []
        for name in sorted(names):  # not a glob, which would look into each of a thousand seeds
            run = RunFolder(version / name)
            record = run.peek() if name != self.member else None
            if record and not _is_stillborn(run, record):
                yield run, record


@contextmanager
def own(folder: RunFolder) -> Iterator[Lease | None]:
    with ExitStack() as held:
        try:
            with writing(folder.path):
                held.enter_context(holding(folder.path))
        except Busy:
            owner = (folder.peek() or {}).get("owner")
            who = (
                "process {pid} of {user} on {host}".format(**owner) if owner else "another process"
            )
            raise StorageError(
                f"{folder.path} is locked: {who} is training it. Wait for it to end, or stop it."
            ) from None
        yield held.enter_context(leasing(folder.path))


def _objection(identity: Identity, folder: RunFolder, record: Record) -> str | None:
    reason = identity.objection(record) if record["status"] == "finished" else None
    return _damage(folder, record) or (reason and _not_reusable(folder, reason))


def _damage(folder: RunFolder, record: Record) -> str | None:
    """To a finished run, beyond what its checkpoint can mend."""
    if record["status"] != "finished":
        return None
    if obstacle := _obstacle(folder):
        return obstacle
    if not folder.saved_step():
        fetch(folder.path)
    is_lost = not (folder.weights.exists() or folder.saved_step())
    if not (is_lost or folder.saved_step()) and (damaged := folder.damaged(record)):
        return f"A new run, as {damaged[0]} is damaged, and no checkpoint is left."
    return _not_reusable(folder, "its weights are gone") if is_lost else None


def _not_reusable(folder: RunFolder, reason: str) -> str:
    return f"A new run, as {folder.path} cannot be reused: {reason}."


def _obstacle(folder: RunFolder) -> str | None:
    """What keeps a folder that has no usable record from being used."""
    found = folder.contents()
    if not found or found[-1].name != "run.json":
        return f"A new folder, so as not to overwrite {found[0]}." if found else None
    try:
        folder.read()
    except StorageError as error:
        return f"A new run: {error}"
    return None


def _nearest(others: list[tuple[RunFolder, Record, dict[str, str]]]) -> str | None:
    if not others:
        return None
    folder, record, changes = min(others, key=lambda other: len(other[2]))
    text = f"A new run, as this one differs from {folder.path}: {'; '.join(changes.values())}."
    if record["status"] != "finished" and folder.saved_step():
        text += " That one is unfinished: `resume` would take it on from its last checkpoint."
    return text


def _is_stillborn(folder: RunFolder, record: Record | None) -> bool:
    """A run that failed before it logged or saved anything need not keep its name."""
    if record is None or record["status"] != "failed" or any(folder.checkpoints.glob("*step-*")):
        return False
    has_rows = folder.metrics.exists() and folder.metrics.stat().st_size > 0
    has_own_rows = has_rows and not (record.get("parent") or {}).get("step")
    return not has_own_rows and not folder.weights.exists()


def _set_aside(folder: RunFolder) -> None:
    """The record goes last, so that a kill leaves a folder that is still seen to be damaged."""
    aside = next(path for n in count(1) if not (path := folder.path / f"damaged-{n}").exists())
    aside.mkdir()
    for path in [*folder.path.glob(folder.attributes.name), *folder.contents()]:
        path.rename(aside / path.name)


def _clear(folder: RunFolder) -> None:
    """What a stillborn run learned from its data must not pass for its successor's."""
    shutil.rmtree(folder.code, ignore_errors=True)
    for file in (*folder.setup, folder.summary):
        file.unlink(missing_ok=True)
