"""Runs gathered into settings, and what tells one setting from another."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from stoker.report.statistics import Spread, average
from stoker.runs.identity import BUILT_DATA, DIGEST
from stoker.runs.listing import Run
from stoker.runs.versions import split_version

UNSET = "–"
_INPUT_KEYS = (
    *("features", "drop", "types", "missing", "header", "id"),
    *("size", "channels", "fit", "like", "augment", "scales"),
    *("frames", "bodies", "layout", "normalise", "inputs"),
    *("standardise", "max_steps", "add_stop_frame"),
)
"""The keys of `data` that change what a model sees of a sample, and not which are scored."""

Member = tuple[int, int | None]
"""A seed and a fold."""


@dataclass(frozen=True, eq=False)
class Setting:
    """Runs that differ only in their seed and fold."""

    name: str
    runs: Sequence[Run]

    @property
    def group(self) -> str:
        """The folder that it lies in. Directly in the root, it is a group of its own."""
        return self.name.rpartition("/")[0] or self.name

    @property
    def directory(self) -> str | None:
        """What `stoker.load` takes. A Trainer's seeds have no folder in common."""
        first = self.runs[0]
        if first.is_member:
            return str(first.folder.path.parent)
        return str(first.folder.path) if len(self.runs) == 1 else None

    @property
    def successor(self) -> str | None:
        """The newer version that has superseded it."""
        return self.runs[0].successor

    @cached_property
    def aliases(self) -> set[str]:
        """The names that mean it: with its version and, if it is the newest, without."""
        is_several = self.name.endswith("*") and len(self.runs) > 1 and not self.runs[0].is_member
        found = {self.name} if is_several else set()
        for run in self.runs if is_several else self.runs[:1]:
            stem, number = split_version(run.name if is_several else self.name)
            found |= {f"{stem}@{number}", stem} if run.is_newest else {f"{stem}@{number}"}
        return found

    @property
    def identity(self) -> Mapping[str, str]:
        return self.runs[0].setting

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.is_finished]

    @property
    def has_folds(self) -> bool:
        return self.runs[0].fold is not None

    @property
    def units(self) -> int:
        """The n behind a mean: finished seeds, or else folds."""
        return len({run.fold for run in self.finished} if self.has_folds else self.finished)

    @cached_property
    def config(self) -> dict[str, str]:
        """The identity as it is shown: lists whole, contents by a few digits, and any `auto`."""
        shown = {
            key: f"#{value.removeprefix(DIGEST)[:6]}" if value.startswith(DIGEST) else value
            for key, value in self.identity.items()
        }
        lists = defaultdict(list)
        for key, value in shown.items():
            stem, _, last = key.rpartition(".")
            is_item = last.isdecimal() and f"{stem}.{int(last) - 1 if int(last) else 0}" in shown
            lists[stem if is_item else key].append(value)
        return {
            key: shown[key] if key in shown else f"[{', '.join(items)}]"
            for key, items in lists.items()
        }

    def value(self, key: str) -> str:
        is_auto = any(key in run.section("auto") for run in self.runs)
        return self.config.get(key, "auto" if is_auto else UNSET)

    def scores(self, split: str, metric: str) -> dict[Member, float]:
        found = ((run, run.scores.get(split, {}).get(metric)) for run in self.finished)
        return {(run.seed, run.fold): score for run, score in found if score is not None}

    def spread(self, split: str, metric: str) -> Spread | None:
        scores = self.scores(split, metric)
        return Spread.of(by_unit(scores)) if scores else None

    def scored_on(self, split: str) -> Hashable:
        """Equal for two settings only if the split holds the same samples and targets in both."""
        if built := self.identity.get(BUILT_DATA + split):
            return built
        if f"data.{split}.path" in self.identity:
            ignored = {"train", "valid", "test", "split_seed"} - {split}
        else:
            is_carved = split == "test" or "data.test.path" not in self.identity
            ignored = {"valid" if split == "test" else "", "" if is_carved else "test"}
        ignored.update(_INPUT_KEYS)
        return frozenset(
            (key, value)
            for key, value in self.identity.items()
            if key == f"{BUILT_DATA}train"
            or (key.startswith("data.") and key.split(".")[1] not in ignored)
        )


def by_unit(scores: Mapping[Member, float]) -> list[float]:
    """A value for each seed or, with folds, the mean over each fold's seeds."""
    units = defaultdict(list)
    for (seed, fold), score in scores.items():
        units[seed if fold is None else fold].append(score)
    return [average(values) for values in units.values()]


def gather(runs: Iterable[Run]) -> list[Setting]:
    """An experiment's folder is a setting. So are a Trainer's folders that differ only in seed.

    A seed that comes again, as after a restart or in a copied folder, is no new evidence, and so
    starts a setting of its own. So do the seeds that have been superseded.
    """
    groups, repeats = defaultdict(list), Counter[Hashable]()
    for run in runs:
        home, keys = run.name.rpartition("/")[0], frozenset(run.setting.items())
        kind = (home, run.is_member, keys, run.successor is None)
        groups[kind, repeats[kind, run.seed, run.fold]].append(run)
        repeats[kind, run.seed, run.fold] += 1
    settings, taken = [], Counter[str]()
    for members in sorted(groups.values(), key=lambda members: members[0].successor is not None):
        taken[name := _name(members)] += 1
        settings.append(Setting(name if taken[name] == 1 else f"{name} ({taken[name]})", members))
    return settings


def _name(runs: Sequence[Run]) -> str:
    first = runs[0]
    if first.is_member:
        return first.name.rpartition("/")[0] or first.folder.path.resolve().parent.name
    if len(runs) == 1:
        return first.name
    return os.path.commonprefix([run.name for run in runs]).rstrip("0123456789") + "*"  # noqa: RUF071


def by_problem(settings: Sequence[Setting]) -> list[list[Setting]]:
    """Settings share a table if they have one target, and one group, training set or test set."""
    problems: list[tuple[set[Hashable], list[Setting]]] = []
    for setting in settings:
        identity = setting.identity
        ties: list[Hashable] = [setting.group]
        ties += [identity.get(key) for key in ("data.train", "data.test.path")]
        ties += [identity.get(BUILT_DATA + split) for split in ("train", "test")]
        marks: set[Hashable] = {(setting.config.get("data.target"), tie) for tie in ties if tie}
        linked = [problem for problem in problems if not marks.isdisjoint(problem[0])]
        if not linked:
            problems.append((marks, [setting]))
            continue
        (first_marks, first), *others = linked
        for other in others:
            first_marks.update(other[0])
            first.extend(other[1])
            problems.remove(other)
        first_marks.update(marks)
        first.append(setting)
    return [members for _, members in problems]


def differing_keys(settings: Sequence[Setting]) -> list[str]:
    keys = dict.fromkeys(key for setting in settings for key in setting.config)
    return [key for key in keys if len({setting.config.get(key) for setting in settings}) > 1]


def telling_keys(settings: Sequence[Setting]) -> list[str]:
    """The differing keys, less the arguments that merely come and go with a section's type."""
    keys = differing_keys(settings)

    def follows_type(key: str) -> bool:
        kind = re.sub(r"\..*", ".type", key)
        if kind == key or kind not in keys or all(key in each.config for each in settings):
            return False
        pairs = {(setting.config.get(kind), setting.config.get(key)) for setting in settings}
        return len(pairs) == len(dict(pairs))

    return [key for key in keys if not follows_type(key)]
