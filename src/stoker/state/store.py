"""Checkpoints: written beside their place, synced, renamed, and only then pruned."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from stoker.errors import StorageError
from stoker.io.files import scratch_folder, sync, writing
from stoker.state.background import Write, copies_to_write
from stoker.state.checkpoints import (
    DRAFT,
    FORMAT,
    SHARDED_FORMAT,
    TENSORS,
    TREE,
    CheckpointFolder,
    checksum_of,
    part_names,
)
from stoker.state.frozen import Frozen, FrozenFiles, digests_in
from stoker.state.parts import read_parts
from stoker.state.tree import put_together, take_apart
from stoker.state.weights import read_tensors, write_tensors

WriteParts = Callable[[Path], dict[str, str]]
"""Has every process write its part in this folder. Returns the digests of their files."""


class Store(Protocol):
    @property
    def frozen(self) -> Frozen: ...

    def save(self, step: int, state: Any, best_step: int | None) -> Path | None: ...

    def begin_saving(self, step: int, state: Any, best_step: int | None) -> Path | Write | None:
        """As `save`, or else the write goes on from a copy. Nothing is saved until it has ended."""

    def newest(self, built: Collection[Any] = (), *, in_place: bool = False) -> Any | None: ...


class MemoryStore:
    """Lets a run without a folder be resumed by the process that ran it."""

    def __init__(self) -> None:
        self.frozen = Frozen()
        self._saved: tuple[Any, dict[str, Tensor]] = None, {}
        self._given: set[int] = set()

    def take_over(self, tensors: Iterable[Tensor]) -> None:
        """Nothing will change these again, so the next save need not copy them."""
        self._given = {tensor.data_ptr() for tensor in tensors if tensor.is_cpu}

    def save(self, step: int, state: Any, best_step: int | None) -> None:
        skeleton, tensors, digests = _split(state, self.frozen)
        given, self._given = self._given, set()
        copies = {k: v.to("cpu", copy=v.data_ptr() not in given) for k, v in tensors.items()}
        self._saved = skeleton, copies | self.frozen.find(digests)

    begin_saving = save

    def newest(self, built: Collection[Any] = (), *, in_place: bool = False) -> Any | None:
        return put_together(*self._saved)


class CheckpointStore(CheckpointFolder):
    def __init__(self, directory: Path, keep: int | None = None) -> None:
        super().__init__(directory)
        self.frozen = FrozenFiles(directory)
        self.on_commit: Callable[[], None] = lambda: None
        """Called after each save, by the thread that saved."""
        self._keep = keep
        self._draft = directory / DRAFT

    def save(
        self, step: int, state: Any, best_step: int | None, parts: WriteParts | None = None
    ) -> Path:
        return self._commit(step, *_split(state, self.frozen), best_step, parts)

    def begin_saving(self, step: int, state: Any, best_step: int | None) -> Path | Write:
        skeleton, tensors, digests = _split(state, self.frozen)
        if (copies := copies_to_write(tensors)) is None:
            return self._commit(step, skeleton, tensors, digests, best_step)
        return Write(step, partial(self._commit, step, skeleton, copies, digests, best_step))

    def _commit(
        self,
        step: int,
        skeleton: Any,
        tensors: dict[str, Tensor],
        digests: dict[str, str],
        best_step: int | None,
        parts: WriteParts | None = None,
    ) -> Path:
        target, tree = self.path(step), {"format": FORMAT, "state": skeleton, "frozen": digests}
        with self.frozen.drafting, writing(target), scratch_folder(self._draft) as draft:
            if parts:
                tree |= {"format": SHARDED_FORMAT, "parts": parts(draft)}
            write_tensors(tensors, draft / TENSORS)
            (draft / TREE).write_text(json.dumps({"checksum": checksum_of(draft, tree)} | tree))
            for written in (draft / TENSORS, draft / TREE, draft):
                sync(written)
            self._set_aside(step)
            draft.rename(target)
            sync(self.directory)
            for old in self.steps()[: -self._keep] if self._keep else ():
                if old not in (best_step, step):
                    shutil.rmtree(self.path(old).rename(draft))  # never seen half deleted
        self.on_commit()
        return target

    def newest(
        self, built: Collection[Any] = (), *, in_place: bool = False, repair: bool = True
    ) -> Any | None:
        """The newest state that is whole. Only the run's one writer may `repair`.

        `built` has the model's tensors as it is built, which make up for frozen ones that are lost.
        `in_place` gives its folder instead, from which each process can `read_share`.
        """
        step = self.newest_step()
        state = None if step is None else self._read(step, built, in_place)
        if repair:
            # This clears a kill's draft, and if saving cannot work, fails before the first step.
            with writing(self.directory), scratch_folder(self._draft):
                for later in self.steps():
                    if step is None or later > step:
                        self._set_aside(later)
            # The run's own files of weights will be written anew, so nothing may rely on them.
            if self.frozen.files() or (step is not None and self._tree(step).get("frozen")):
                self.frozen.hold_only(self._needed(), built)
        return state

    def newest_entry(self, name: str) -> Any | None:
        """One that has no tensors."""
        step = self.newest_step()
        return None if step is None else put_together(self._tree(step)["state"].get(name), {})

    def load(
        self,
        step: int,
        checksum: str | None = None,
        built: Collection[Any] = (),
        *,
        in_place: bool = False,
    ) -> Any:
        """Given its `checksum`, that very checkpoint, and no other that has taken its place."""
        if checksum not in (self.checksum(step), None):
            raise StorageError(
                f"{self.path(step)} is not the checkpoint that this run was forked from. Fork it "
                "again with `resume`."
            )
        return self._read(step, built, in_place)

    def read_share(self, checkpoint: Path, rank: int, ranks: int) -> tuple[Any, bool]:
        """A state that stays in its files, and whether it was sharded: then only with own rows."""
        tree = json.loads((checkpoint / TREE).read_bytes())
        tensors = _tensors(checkpoint, tree, rank, ranks) | self.frozen.find(tree.get("frozen", {}))
        return put_together(tree["state"], tensors, copy=False), bool(part_names(tree))

    def rely_on(self, files: Iterable[Path]) -> None:
        """Lets go of the frozen tensors that these files, in the run's folder, are read to have."""
        if self.frozen.files():
            self.frozen.hold_only(self._needed().difference(*map(digests_in, files)))

    def _needed(self) -> set[str]:
        digests: set[str] = set()
        for step in self.steps():
            damage = (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError)
            with writing(self.directory), suppress(*damage):
                digests.update(self._tree(step).get("frozen", {}).values())
        return digests

    def _read(self, step: int, built: Collection[Any], in_place: bool) -> Any:
        if in_place:
            return self.path(step).absolute()
        tree = self._tree(step)
        tensors = _tensors(self.path(step), tree)
        frozen = self.frozen.find(tree.get("frozen", {}), built)
        self.frozen.expect(frozen.values())
        return put_together(tree["state"], tensors | frozen)

    def _set_aside(self, step: int) -> None:
        if (path := self.path(step)).exists():
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)


def _tensors(checkpoint: Path, tree: Any, rank: int = 0, ranks: int = 1) -> dict[str, Tensor]:
    rows = read_parts((checkpoint / name for name in part_names(tree)), rank, ranks)
    return read_tensors(checkpoint / TENSORS)[0] | rows


def _split(state: Any, frozen: Frozen) -> tuple[Any, dict[str, Tensor], dict[str, str]]:
    """Its skeleton, the tensors that have changed, and the digests of those that have not."""
    skeleton, tensors = take_apart(state)
    digests = frozen.leave_out(tensors)
    return skeleton, {k: tensor for k, tensor in tensors.items() if k not in digests}, digests
