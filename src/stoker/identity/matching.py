"""The identity of a run that has code of the user's: what it starts from and reads counts too."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from stoker.accel.kernels import processor
from stoker.identity.machine import versions
from stoker.identity.reads import changed_reads
from stoker.identity.start import BUILT, Start
from stoker.runs.folder import Record, RunFolder
from stoker.runs.identity import MEMBER_KEYS, PARENT, Identity
from stoker.runs.remote.mirror import fetch
from stoker.state.store import CheckpointStore

WEIGHTS = "the weights"
"""The key for a live model's, among the digests of what a run has `left`."""

_UNSEEDED = "If that is only chance, call torch.manual_seed before building the model"


@dataclass(frozen=True)
class Match:
    """How far a command is the run that is recorded."""

    changes: dict[str, str]
    excused: frozenset[str] = frozenset()
    """The parts that differ only by use or by chance."""
    is_used: bool = False
    """Whether the live objects are as that run left them."""
    redrawn: Collection[str] = ()


@dataclass(frozen=True, kw_only=True)
class OwnCodeIdentity(Identity):
    start: Start
    of_callbacks: frozenset[str]
    """The parts that stand for the callbacks that can change the run."""
    _matches: dict[Any, Match] = field(default_factory=dict, init=False, compare=False)

    @property
    def start_digest(self) -> str:
        """A fork's numbers come from its parent."""
        return (
            self.start.digest if self.fork_point is None else self.start.outlines.get(BUILT, "none")
        )

    def compare(self, folder: RunFolder, record: Record) -> dict[str, str]:
        stacked = {k: v for k, v in super().compare(folder, record).items() if k == "stack"}
        if record["status"] != "finished":
            return (
                self.match(folder, record, keeps_weights=self.fork_point is not None).changes
                | stacked
            )
        changes = self._differences(record) | changed_reads(
            record.get("reads", {}), is_finished=True
        )
        if not changes and record.get("start", self.start_digest) != self.start_digest:
            what = "the starting weights have" if self.start.is_live else "what its code builds has"
            changes["start"] = f"{what} changed"
        return changes | stacked

    def compare_with_sibling(self, record: Record) -> dict[str, str]:
        reads = changed_reads(record.get("reads", {}), is_finished=False)
        return self._differences(record, MEMBER_KEYS) | reads

    def objection(self, record: Record) -> str | None:
        if "start" not in record:
            return "an earlier Stoker trained it, which did not note all that your code depends on"
        return super().objection(record) or record.get("doubt")

    def resuming(self, folder: RunFolder, record: Record) -> tuple[Self, dict[str, str]]:
        found = self.match(folder, record, keeps_weights=True)
        changes = {key: phrase for key, phrase in found.changes.items() if key != PARENT}
        parts = {
            **self.parts,
            **{k: v for k, v in record["identity"].items() if k in found.excused},
        }
        return replace(self, parts=parts), changes | self._other_stoppers(record)

    def match(self, folder: RunFolder, record: Record, *, keeps_weights: bool) -> Match:
        """For going on with that run. Where it `keeps_weights`, the model's own do not count."""
        key = folder.path, record.get("started"), record.get("steps"), keeps_weights
        if key not in self._matches:
            self._matches[key] = self._match(folder, record, keeps_weights)
        return self._matches[key]

    def _match(self, folder: RunFolder, record: Record, keeps_weights: bool) -> Match:
        changes, start = self._differences(record), self.start
        if not folder.saved_step():
            return Match(changes)
        if "start" not in record:
            if start.was_loaded and not keeps_weights and not start.is_known_to(record):
                changes["start"] = "the starting weights have changed"
            return Match(changes)
        changes |= changed_reads(record.get("reads", {}), is_finished=False)
        left = record.get("left") or {}
        used = {key for key in changes if key in left and left[key] == self.parts.get(key)}
        has_its_weights = start.is_live and left.get(WEIGHTS) == start.weights_digest
        is_used, excused, redrawn = bool(used or has_its_weights), set(used), []
        rest = changes.keys() - used - ({PARENT} if keeps_weights else set())
        is_settled = not rest and (has_its_weights or record["start"] == self.start_digest)
        # A checkpoint is read only where its start may decide the matter.
        if not is_settled and (keeps_weights or rest <= start.outlines.keys()):
            fetch(folder.path, checkpoints=True)
            earlier = CheckpointStore(folder.checkpoints).newest_entry("start")
            if earlier:
                moved = _has_moved(record)
                wrong = start.not_redrawn(earlier, moved=moved)
                wrong = [path for path in wrong if not (keeps_weights and path in start.weights)]
                if is_used:  # all else that it holds is vouched for by its parts
                    wrong = [
                        path for path in wrong if path in start.weights and not has_its_weights
                    ]
                outlines = earlier["outlines"]
                if wrong:
                    changes["start"] = f"{wrong[0]} starts from other values. {_UNSEEDED}"
                else:
                    excused |= {
                        k for k in rest if k in outlines and outlines[k] == start.outlines.get(k)
                    }
                    redrawn = [] if is_used else start.changed(earlier)
                if not moved and outlines.get(BUILT) != start.outlines.get(BUILT):
                    changes[BUILT] = "what its code builds has changed"
        remaining = {key: phrase for key, phrase in changes.items() if key not in excused}
        return Match(remaining, frozenset(excused), is_used, redrawn)

    def _differences(self, record: Record, ignoring: Collection[str] = ()) -> dict[str, str]:
        if "start" not in record and record.get("callbacks") == self.callbacks:
            ignoring = {*ignoring, *self.of_callbacks}  # which such a record has in one digest
        return self.differences(record, ignoring)


def _has_moved(record: Mapping[str, Any]) -> bool:
    """To other libraries or another processor, which may build a model a little otherwise."""
    return (
        record.get("versions") != versions() or record.get("hardware", {}).get("cpu") != processor()
    )
