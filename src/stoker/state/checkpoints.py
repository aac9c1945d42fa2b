"""Which checkpoints a folder holds, and whether they are whole. No torch."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.errors import ConfigError, StorageError
from stoker.io.files import digest_file, digest_text

FORMAT, SHARDED_FORMAT = 2, 3
TENSORS, TREE, DRAFT = "state.safetensors", "state.json", ".partial"

log = logging.getLogger(__name__)


class DamagedCheckpoint(StorageError):
    pass


class CheckpointFolder:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def steps(self) -> list[int]:
        names = (
            re.fullmatch(r"step-([0-9]{9,})", path.name) for path in self.directory.glob("step-*")
        )
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step:09d}"

    def newest_step(self, fetch: Callable[[Path], None] = lambda path: None) -> int | None:
        """Of those that are whole. Each is given to `fetch` before it is read."""
        steps = self.steps()
        while steps:
            fetch(self.path(steps[-1]))
            try:
                self.checksum(steps[-1])
            except DamagedCheckpoint as error:
                steps.pop()
                instead = f"Falling back to step {steps[-1]:,}" if steps else "There is no other"
                log.warning("%s. %s.", error, instead)
            else:
                return steps[-1]
        return None

    def checksum(self, step: int) -> str:
        """Of the whole checkpoint, once its content is found to match."""
        path = self.path(step)
        if not path.exists():
            kept = ", ".join(map(str, self.steps())) or "none"
            raise ConfigError(f"{self.directory} has no step {step}. The steps kept: {kept}.")
        try:
            tree = self._tree(step)
            if tree["format"] > SHARDED_FORMAT:
                raise StorageError(f"{path} was written by a newer Stoker. Upgrade to open it.")
            parts = {name: digest_file(path / name) for name in part_names(tree)}
            if tree["checksum"] == (checksum := checksum_of(path, tree | {"parts": parts})):
                return checksum
            fault = "its checksum is wrong"
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            fault = f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError, TypeError, RecursionError):
            fault = f"{TREE} cannot be understood"
        except StorageError:
            raise
        except OSError as error:  # it may well be whole, so it is not passed over
            raise StorageError(f"cannot read {path}: {error.strerror}") from error
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {fault}")

    def _tree(self, step: int) -> Any:
        return json.loads((self.path(step) / TREE).read_bytes())


def checksum_of(checkpoint: Path, tree: Any) -> str:
    """The tree's `parts`, if it has any, has the digest of each."""
    rest = json.dumps(tree["frozen"]) if tree["format"] > 1 else ""
    rest += json.dumps(tree["parts"]) if tree.get("parts") else ""
    return digest_text(digest_file(checkpoint / TENSORS) + json.dumps(tree["state"]) + rest)


def part_name(rank: int) -> str:
    return f"part-{rank:05d}.safetensors"


def part_names(tree: Any) -> list[str]:
    """The files in which the processes of a sharded run have written their rows."""
    return [part_name(rank) for rank in range(len(tree.get("parts", ())))]
