"""Checkpoints: written beside their place, synced, renamed, and only then pruned."""

import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any, Protocol

from stoker.errors import ConfigError, StorageError
from stoker.io.files import digest_file, digest_text, scratch_folder, sync, writing
from stoker.state.tree import put_together, snapshot, take_apart
from stoker.state.weights import read_tensors, write_tensors

FORMAT = 1
_TENSORS, _TREE = "state.safetensors", "state.json"

log = logging.getLogger(__name__)


class Store(Protocol):
    def save(self, step: int, state: Any, best_step: int | None) -> Path | None: ...

    def newest(self) -> Any | None: ...


class DamagedCheckpoint(StorageError):
    pass


class MemoryStore:
    """Lets a run without a folder be resumed by the process that ran it."""

    def __init__(self) -> None:
        self._state: Any = None

    def save(self, step: int, state: Any, best_step: int | None) -> None:
        self._state = snapshot(state)

    def newest(self) -> Any | None:
        return snapshot(self._state)


class CheckpointStore:
    def __init__(self, directory: Path, keep: int | None = None) -> None:
        self.directory = directory
        self._keep = keep
        self._draft = directory / ".partial"

    def steps(self) -> list[int]:
        names = (
            re.fullmatch(r"step-([0-9]{9,})", path.name) for path in self.directory.glob("step-*")
        )
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step:09d}"

    def save(self, step: int, state: Any, best_step: int | None) -> Path:
        skeleton, tensors = take_apart(state)
        target = self.path(step)
        with writing(target), scratch_folder(self._draft) as draft:
            write_tensors(tensors, draft / _TENSORS)
            tree = {"format": FORMAT, "checksum": _checksum(draft, skeleton), "state": skeleton}
            (draft / _TREE).write_text(json.dumps(tree))
            for written in (draft / _TENSORS, draft / _TREE, draft):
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

    def newest_step(self) -> int | None:
        steps = self.steps()
        while steps:
            try:
                self.checksum(steps[-1])
            except DamagedCheckpoint as error:
                steps.pop()
                instead = f"Falling back to step {steps[-1]:,}" if steps else "There is no other"
                log.warning("%s. %s.", error, instead)
            else:
                return steps[-1]
        return None

    def load(self, step: int, checksum: str | None = None) -> Any:
        """Given its `checksum`, that very checkpoint, and no other that has taken its place."""
        if checksum not in (self.checksum(step), None):
            raise StorageError(
                f"{self.path(step)} is not the checkpoint that this run was forked from. Fork it "
                "again with `resume`."
            )
        return self._read(step)

    def checksum(self, step: int) -> str:
        """Of the whole checkpoint, once its content is found to match."""
        path = self.path(step)
        if not path.exists():
            kept = ", ".join(map(str, self.steps())) or "none"
            raise ConfigError(f"{self.directory} has no step {step}. The steps kept: {kept}.")
        try:
            tree = self._tree(step)
            if tree["format"] > FORMAT:
                raise StorageError(f"{path} was written by a newer Stoker. Upgrade to open it.")
            if tree["checksum"] == (checksum := _checksum(path, tree["state"])):
                return checksum
            fault = "its checksum is wrong"
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            fault = f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError, TypeError, RecursionError):
            fault = f"{_TREE} cannot be understood"
        except StorageError:
            raise
        except OSError as error:  # it may well be whole, so it is not passed over
            raise StorageError(f"cannot read {path}: {error.strerror}") from error
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {fault}")

    def _tree(self, step: int) -> Any:
        return json.loads((self.path(step) / _TREE).read_bytes())

    def _read(self, step: int) -> Any:
        tensors, _ = read_tensors(self.path(step) / _TENSORS)
        return put_together(self._tree(step)["state"], tensors)

    def _set_aside(self, step: int) -> None:
        if (path := self.path(step)).exists():
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)


def _checksum(checkpoint: Path, skeleton: Any) -> str:
    return digest_text(digest_file(checkpoint / _TENSORS) + json.dumps(skeleton))
