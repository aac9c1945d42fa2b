"""Which folder a run belongs in: `name`, `name@2` and so on. No result is ever overwritten."""

import glob
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from stoker.errors import StorageError
from stoker.files import sync, writing
from stoker.runs.folder import Record, RunFolder
from stoker.runs.identity import MEMBER_KEYS, Identity
from stoker.runs.lock import Busy, holding


@dataclass(frozen=True)
class Choice:
    folder: RunFolder
    record: Record | None = None
    """None for a new run."""
    why_new: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.record is not None and self.record["status"] == "finished"


@dataclass(frozen=True)
class Place:
    base: Path
    member: str | None = None
    """The run's folder within an experiment's, such as `seed0`. Without it, the two are one."""

    @classmethod
    def of(cls, folder: RunFolder, record: Record) -> Self:
        path, member = folder.path, record["member"]
        path = path.resolve() if len(path.parts) < 2 or ".." in path.parts[-2:] else path
        version, member = (path.parent, member) if member == path.name else (path, None)
        return cls(version.with_name(re.sub(r"@\d+$", "", version.name)), member)

    def choose(self, identity: Identity, *, restart: bool = False) -> Choice:
        """Only looks. The newest folder with this identity, or else a new one."""
        versions, why_new = self._versions(), None
        for version in reversed(versions):
            folder = self._run(version)
            record = folder.peek()
            if (witness := record or self._sibling(version)) is None:
                continue
            if changes := identity.differences(witness, MEMBER_KEYS if record is None else ()):
                if not _is_stillborn(folder, record):
                    why_new = why_new or f"differs from {version}: {'; '.join(changes.values())}"
                continue
            if folder.is_vacant():
                return Choice(folder)
            choice = Choice(folder, record)
            objection = identity.objection(witness) if choice.is_finished else None
            if record is not None and not restart and not objection:
                return choice
            why_new = f"{folder.path} is not reused: {objection}" if objection else None
            break
        last = versions[-1] if versions else self.base
        folder = self._run(last)
        if self._sibling(last) is None and (
            folder.is_vacant() or _is_stillborn(folder, folder.peek())
        ):
            return Choice(folder, None, why_new)
        following = self.base.with_name(f"{self.base.name}@{self._number(last) + 1}")
        return Choice(self._run(following), None, why_new)

    @contextmanager
    def claim(self, identity: Identity, first_record: Record, *, restart: bool) -> Iterator[Choice]:
        """Chooses, and holds the run's lock. A new run has its record before anyone else looks."""
        with ExitStack() as held:
            while True:
                folder = self.choose(identity, restart=restart).folder
                version = folder.path.parent if self.member else folder.path
                with writing(folder.path):
                    version.mkdir(parents=True, exist_ok=True)
                    with FileLock(version / ".claim"):
                        choice = self.choose(identity, restart=restart)
                        if choice.folder != folder:
                            continue  # another process took it first
                        folder.path.mkdir(exist_ok=True)
                        held.enter_context(own(folder))
                        if choice.record is None:
                            shutil.rmtree(folder.code, ignore_errors=True)
                            folder.write(first_record)
                            sync(folder.path)
                        break
            yield choice

    def newest(self) -> RunFolder | None:
        runs = [self._run(version) for version in self._versions()]
        return next((run for run in reversed(runs) if run.peek()), None)

    def _versions(self) -> list[Path]:
        others = self.base.parent.glob(f"{glob.escape(self.base.name)}@*")
        found = [path for path in (self.base, *others) if self._number(path) and path.is_dir()]
        return sorted(found, key=self._number)

    def _number(self, version: Path) -> int:
        suffix = version.name.removeprefix(f"{self.base.name}@")
        return 1 if version == self.base else int(suffix) if suffix.isdecimal() else 0

    def _run(self, version: Path) -> RunFolder:
        return RunFolder(version / self.member if self.member else version)

    def _sibling(self, version: Path) -> Record | None:
        """The record of any other run in an experiment's folder."""
        others = (
            (RunFolder(file.parent) for file in version.glob("*/run.json")) if self.member else ()
        )
        records = ((run, run.peek()) for run in others if run.path.name != self.member)
        return next(
            (record for run, record in records if record and not _is_stillborn(run, record)), None
        )


@contextmanager
def own(folder: RunFolder) -> Iterator[None]:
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
        yield


def _is_stillborn(folder: RunFolder, record: Record | None) -> bool:
    """A run that failed before it logged or saved anything need not keep its name."""
    if record is None or record["status"] != "failed" or any(folder.checkpoints.glob("*step-*")):
        return False
    return not folder.metrics.exists() or folder.metrics.stat().st_size == 0
