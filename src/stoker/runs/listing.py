"""The runs under a folder, as their records tell of them. Anything else in it is passed over."""

import csv
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from stoker.runs.folder import Record, RunFolder
from stoker.runs.identity import MEMBER_KEYS
from stoker.runs.tags import Tags

STATUSES = ("finished", "pruned", "running", "interrupted", "failed", "pending", "unreadable")
Scores = Mapping[str, Mapping[str, float]]
"""By split, then by metric."""

PROBABILITY = "probability_"
"""Begins the name of each class's column in a table of predictions."""

_OF_SPLITS = ("samples", "held_out")
_MEMBER = re.compile(r"seed(-?[0-9]+)(?:-fold([0-9]+))?")
_OWN_FOLDERS = ("checkpoints", "code", "media", "predictions")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What a record says, with every type checked, so that a damaged one is found out here."""

    name: str
    """Its path below the folder that was searched."""
    folder: RunFolder
    status: str
    is_member: bool
    """Whether it is one of the seeds and folds in an experiment's folder."""
    seed: int
    fold: int | None
    setting: Mapping[str, str]
    """Its identity, less the seed and the fold."""
    scores: Scores = field(default_factory=dict)
    planned: Sequence[str] = ()
    record: Record = field(default_factory=dict, repr=False)
    is_newest: bool = True
    """Whether it is in the version that a name without @ means. `names.with_successors` tells."""
    successor: str | None = None
    """The newer version that has superseded it, such as `base@2`."""

    @classmethod
    def read(cls, name: str, folder: RunFolder) -> Self | None:
        if (record := folder.peek()) is None:
            return None
        try:
            identity = {key: str(value) for key, value in record["identity"].items()}
            own = {key: identity.pop(key) for key in MEMBER_KEYS if key in identity}
            fold = own.get("data.test.fold")
            return cls(
                name,
                folder,
                folder.status(record),
                record["member"] == folder.path.name,
                int(own.get("seed", 0)),
                None if fold is None else int(fold),
                identity,
                {split: as_scores(values) for split, values in record["metrics"].items()},
                [str(member) for member in record.get("planned") or ()],
                record,
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    @property
    def version(self) -> str:
        """The name of its experiment's folder, or else its own."""
        return self.name.rpartition("/")[0] if self.is_member else self.name

    @property
    def homes(self) -> list[Path]:
        """Its experiment's folder, if it is in one, and its own."""
        return [self.folder.path.parent, self.folder.path] if self.is_member else [self.folder.path]

    @cached_property
    def tags(self) -> Tags:
        return Tags.of(*self.homes)

    @cached_property
    def directions(self) -> dict[str, str]:
        """`min` or `max`, for each metric whose better way is known."""
        monitor = self.section("monitor")
        stated = {"loss": "min", **self.section("directions")}
        stated[str(monitor.get("metric"))] = monitor.get("mode")
        return {name: way for name, way in stated.items() if way in ("min", "max")}

    @cached_property
    def positive(self) -> str | None:
        """Of two classes, the one that binary metrics are about."""
        if (label := self.record.get("positive")) is not None:
            return str(label)
        if "held_out" in self.record:
            return None
        # In runs that recorded neither, it was the second.
        names = next((row for split in self.scores for row in self._predicted(split)), [])
        is_binary = names[-3:-2] == ["prediction"] and names[-1].startswith(PROBABILITY)
        return names[-1].removeprefix(PROBABILITY) if is_binary else None

    def shares_samples(self, other: Self, split: str) -> bool:
        """Of two runs whose configs ask for the same split, whether it came out the same."""
        both = (self, other)
        sizes, digests = ([run.section(key).get(split) for run in both] for key in _OF_SPLITS)
        if all(digests):
            return bool(digests[0] == digests[1])
        if all(sizes) and sizes[0] != sizes[1]:
            return False
        if not any(digests):
            return True
        # One is older than the digests, and so may have been split by other rules.
        own, theirs = ([row[:1] for row in run._predicted(split)] for run in both)
        return own == theirs if own and theirs else f"data.{split}.path" in self.setting

    def _predicted(self, split: str) -> Iterator[list[str]]:
        """The rows of its table of predictions, of which the first has the names."""
        path = self.folder.predictions(split)
        with suppress(OSError, ValueError, csv.Error), path.open(encoding="utf-8", newline="") as f:
            yield from csv.reader(f)

    def section(self, key: str) -> Mapping[str, Any]:
        value = self.record.get(key)
        return value if isinstance(value, dict) else {}

    def number(self, key: str) -> float | None:
        value = self.record.get(key)
        return value if isinstance(value, int | float) and math.isfinite(value) else None


def as_scores(values: Mapping[str, Any]) -> dict[str, float]:
    """JSON holds null for a score that was not finite."""
    return {name: math.nan if value is None else float(value) for name, value in values.items()}


def find_runs(root: Path, name: str = "") -> list[Run]:
    """At any depth, in order, and with the members that were asked for but have not started."""
    runs = list(_walk(root, name, [Path(os.path.realpath(root))]))
    return sorted(runs, key=lambda run: natural_order(run.folder.path))


def natural_order(path: Path) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def runs_of(version: Path) -> list[Run]:
    """A folder's own run, or else its seeds and folds. It looks no deeper, and says nothing."""
    if own := Run.read(version.name, RunFolder(version)):
        return [own]
    found = (Run.read(name, RunFolder(version / name)) for name in _subfolders(version, []))
    members = [run for run in found if run and run.is_member]
    return sorted([*members, *_absent(members)], key=lambda run: natural_order(run.folder.path))


def members_of(experiment: Path) -> list[Run]:
    """The seeds and folds in an experiment's folder."""
    return [run for run in find_runs(experiment) if run.is_member and "/" not in run.name]


def folds_of(members: Sequence[Run]) -> set[int | None]:
    """All that the data was dealt into, though only some of them may have been forked."""
    planned = map(_MEMBER.fullmatch, {name for run in members for name in run.planned})
    return {run.fold for run in members} | {int(m[2]) for m in planned if m and m[2]}


def _walk(path: Path, name: str, searched: list[Path]) -> Iterator[Run]:
    has_record = os.path.isfile(f"{path}/run.json")  # noqa: PTH113 (Path.is_file can raise)
    run = Run.read(name or path.resolve().name, RunFolder(path)) if has_record else None
    if run is not None:
        yield run
        if run.is_member:
            return
    elif has_record:
        log.warning("Passing over %s: its run.json cannot be read.", path)
    below = [
        run
        for child in _subfolders(path, searched)
        if not (has_record and child in _OWN_FOLDERS)
        for run in _walk(path / child, f"{name}/{child}" if name else child, searched)
    ]
    yield from below
    yield from _absent([run for run in below if run.is_member and run.folder.path.parent == path])


def _subfolders(path: Path, searched: list[Path]) -> Iterator[str]:
    """Links are followed, but never into or around a folder that is being searched."""
    with suppress(OSError):
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if entry.name.startswith(".") or not os.path.isdir(entry):  # noqa: PTH112
                continue
            if entry.is_symlink():
                target = Path(entry).resolve()
                if any(
                    target.is_relative_to(top) or top.is_relative_to(target) for top in searched
                ):
                    continue
                searched.append(target)
            yield entry.name


def _absent(members: Sequence[Run]) -> Iterator[Run]:
    """A fork is of one run, whatever was asked for along with its parent."""
    planned = {name for run in members if not run.section("parent") for name in run.planned}
    for name in planned - {run.folder.path.name for run in members}:
        if match := _MEMBER.fullmatch(name):
            sibling = members[0]
            path = sibling.folder.path.with_name(name)
            yield replace(
                sibling,
                name=sibling.name.removesuffix(sibling.folder.path.name) + name,
                folder=RunFolder(path),
                status="unreadable" if os.path.lexists(path / "run.json") else "pending",
                seed=int(match[1]),
                fold=None if match[2] is None else int(match[2]),
                scores={},
                record={},
            )
