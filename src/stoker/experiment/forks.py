"""Resuming on purpose: what may change, and where the fork starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from stoker.errors import ConfigError, StorageError
from stoker.runs.folder import Record, RunFolder
from stoker.runs.identity import DIGEST, MEMBER_KEYS, PARENT, Identity, digest_of
from stoker.state.store import CheckpointStore

_FIXED = {
    "batch_size": "the step would no longer say which samples have been seen",
    "drop_last": "the step would no longer say which samples have been seen",
    "seed": "the weights would still be those that the old seed began",
    "data": "samples that were trained on could end up held out",
    "weights": "the checkpoint's weights would replace them",
}
_INHERITED = ("exact", "inexact_because", "versions", "hardware", "steps_per_epoch")


@dataclass(frozen=True)
class Fork:
    """A new run that goes on from another's newest checkpoint."""

    parent: RunFolder
    record: Record
    """The parent's."""
    changes: Mapping[str, str]
    step: int
    checksum: str | None

    @classmethod
    def needed(cls, parent: RunFolder, record: Record, changes: Mapping[str, str]) -> Self | None:
        """None where nothing that decides the result has changed."""
        if not changes:
            return None
        check_forkable(changes)
        store = CheckpointStore(parent.checkpoints)
        if (step := store.newest_step()) is not None:
            return cls(parent, record, changes, step, store.checksum(step))
        if record["status"] == "finished":
            raise StorageError(
                f"{parent.path} has no checkpoint left. Start from it with `weights`."
            )
        return cls(parent, record, changes, 0, None)

    def identity(self, own: Identity) -> Identity:
        setting = {k: v for k, v in self.record["identity"].items() if k not in MEMBER_KEYS}
        lineage = {PARENT: DIGEST + digest_of(setting)}
        return replace(own.with_parts(lineage), fork_point=self.checksum)

    def entries(self) -> dict[str, Any]:
        """For the fork's own record. It trains alone, even where its parent was in a stack."""
        inherited = {key: self.record[key] for key in _INHERITED if key in self.record}
        autos = {key: value for key, value in self.record["auto"].items() if key != "stack"}
        parent = {"directory": str(self.parent.path.resolve()), "step": self.step}
        parent |= {"checksum": self.checksum, "changes": list(self.changes.values())}
        return (inherited if self.step else {}) | {"auto": autos, "parent": parent}

    def __str__(self) -> str:
        changes = "; ".join(self.changes.values())
        return f"A fork of {self.parent.path} at step {self.step:,}: {changes}."


def check_forkable(changes: Mapping[str, str]) -> None:
    """`changes` holds a phrase for each dotted key."""
    for key, phrase in changes.items():
        if (reason := _FIXED.get(key.partition(".")[0])) and not key.endswith(".py"):
            raise ConfigError(
                f"cannot resume with this change ({phrase}): {reason}. "
                "Train a new run that starts from this one's `weights`."
            )
