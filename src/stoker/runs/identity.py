"""What makes two runs the same run."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

from stoker.io.files import digest_text
from stoker.runs.folder import Record, RunFolder

DIGEST = "digest:"
"""Begins a value that stands for content, and so can only be said to have changed."""
BUILT_DATA = "the data of "
"""Begins the part for a split that was identified once built, rather than by its files."""
MEMBER_KEYS = ("seed", "data.test.fold", "data.valid.fold")
"""What the runs in one experiment's folder may differ in."""
PARENT = "parent"
"""The part for the setting that a fork came from, which the forks of its seeds share."""


@dataclass(frozen=True)
class Identity:
    parts: Mapping[str, str]
    """Each deciding setting, file and object, by a name that the user would know."""
    doubt: str | None = None
    """Why equal parts might not mean equal results."""
    callbacks: str = ""
    """A digest of them all, for records with no `start`, whose parts leave every callback out."""
    fork_point: str | None = None
    """The checksum of the checkpoint that a fork starts from."""
    may_stack: bool = True
    """A stack rounds otherwise and draws other masks, so it stands only for a run that may."""
    outdated: Callable[[RunFolder, Record], dict[str, str]] | None = None
    """For a run with equal parts: what an earlier Stoker made of them that this one would not."""

    def with_parts(self, parts: Mapping[str, str], doubt: str | None = None) -> Self:
        return replace(self, parts={**self.parts, **parts}, doubt=self.doubt or doubt)

    def differences(self, record: Record, ignoring: Collection[str] = ()) -> dict[str, str]:
        """A phrase for each part in which a recorded run differs."""
        old, new = record["identity"], self.parts
        return {
            key: _phrase(key, old.get(key), new.get(key))
            for key in {**old, **new}
            if old.get(key) != new.get(key) and key not in ignoring
        }

    def compare(self, folder: RunFolder, record: Record) -> dict[str, str]:
        """Why the run in this folder is not to be continued or reused, if it is not."""
        changes = self.differences(record)
        if not self.may_stack and "stack" in record.get("auto", {}):
            changes["stack"] = "that run is part of a stack"
        return changes

    def compare_with_sibling(self, record: Record) -> dict[str, str]:
        """The same for joining another seed's or fold's experiment."""
        return self.differences(record, MEMBER_KEYS)

    def resuming(self, folder: RunFolder, record: Record) -> tuple[Self, dict[str, str]]:
        """This identity as that run would have had it, and what has changed since."""
        return self, self.differences(record, [PARENT]) | self._other_stoppers(record)

    def starts_as(self, record: Record) -> bool:
        return self.fork_point == (record.get("parent") or {}).get("checksum")

    def objection(self, record: Record) -> str | None:
        """Why a finished run with the same parts may still not stand for this one."""
        if "start" not in record and record.get("callbacks") not in (self.callbacks, digest_of({})):
            return "it had other callbacks, which may have changed it"
        return self.doubt

    def _other_stoppers(self, record: Record) -> dict[str, str]:
        is_stopped = "start" not in record and record["stopped_by"] == "callback"
        has_others = is_stopped and record["callbacks"] != self.callbacks
        return {"callbacks": "the callbacks have changed"} if has_others else {}


def digest_of(parts: Mapping[str, str]) -> str:
    return digest_text(repr(sorted(parts.items())))


def _phrase(key: str, old: str | None, new: str | None) -> str:
    if key == PARENT:
        return "that run is a fork" if new is None else "this one has another parent"
    name = key.removesuffix(".type")
    if any(value and value.startswith(DIGEST) for value in (old, new)):
        return f"{name} {'is new' if old is None else 'is gone' if new is None else 'has changed'}"
    return f"{name}: {old or 'default'} -> {new or 'default'}"
