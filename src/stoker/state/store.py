"""Checkpoints: written beside their place, synced, renamed, and only then pruned."""

import json
import shutil
from pathlib import Path
from typing import Any, Protocol

from stoker.errors import StorageError
from stoker.io.files import scratch_folder, sync, writing
from stoker.state.checkpoints import FORMAT, TENSORS, TREE, CheckpointFolder, checksum_of
from stoker.state.tree import put_together, snapshot, take_apart
from stoker.state.weights import read_tensors, write_tensors


class Store(Protocol):
    def save(self, step: int, state: Any, best_step: int | None) -> Path | None: ...

    def newest(self) -> Any | None: ...


class MemoryStore:
    """Lets a run without a folder be resumed by the process that ran it."""

    def __init__(self) -> None:
        self._state: Any = None

    def save(self, step: int, state: Any, best_step: int | None) -> None:
        self._state = snapshot(state)

    def newest(self) -> Any | None:
        return snapshot(self._state)


class CheckpointStore(CheckpointFolder):
    def __init__(self, directory: Path, keep: int | None = None) -> None:
        super().__init__(directory)
        self._keep = keep
        self._draft = directory / ".partial"

    def save(self, step: int, state: Any, best_step: int | None) -> Path:
        skeleton, tensors = take_apart(state)
        target = self.path(step)
        with writing(target), scratch_folder(self._draft) as draft:
            write_tensors(tensors, draft / TENSORS)
            tree = {"format": FORMAT, "checksum": checksum_of(draft, skeleton), "state": skeleton}
            (draft / TREE).write_text(json.dumps(tree))
            for written in (draft / TENSORS, draft / TREE, draft):
                sync(written)
            self._set_aside(step)
            draft.rename(target)
            sync(self.directory)
            for old in self.steps()[: -self._keep] if self._keep else ():
                if old not in (best_step, step):
                    shutil.rmtree(self.path(old).rename(draft))  # never seen half deleted
        return target

    def newest(self, *, repair: bool = True) -> Any | None:
        """The newest state that is whole. Only the run's one writer may `repair`."""
        step = self.newest_step()
        if repair:
            # This clears a kill's draft, and if saving cannot work, fails before the first step.
            with writing(self.directory), scratch_folder(self._draft):
                for later in self.steps():
                    if step is None or later > step:
                        self._set_aside(later)
        return None if step is None else self._read(step)

    def load(self, step: int, checksum: str | None = None) -> Any:
        """Given its `checksum`, that very checkpoint, and no other that has taken its place."""
        if checksum not in (self.checksum(step), None):
            raise StorageError(
                f"{self.path(step)} is not the checkpoint that this run was forked from. Fork it "
                "again with `resume`."
            )
        return self._read(step)

    def _read(self, step: int) -> Any:
        tensors, _ = read_tensors(self.path(step) / TENSORS)
        return put_together(self._tree(step)["state"], tensors)

    def _set_aside(self, step: int) -> None:
        if (path := self.path(step)).exists():
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
