"""Runs gathered into settings, and what sets those apart: keys, samples and the positive class."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from stoker.report.statistics import (
    Spread,
    average,
)
from stoker.runs.identity import BUILT_DATA, DIGEST
from stoker.runs.listing import Run
from stoker.runs.versions import split_version

UNSET, AUTO = "–", "auto"
_INPUT_KEYS = (
    *("features", "drop", "types", "missing", "header", "id", "positive", "bags"),
    *("size", "channels", "fit", "like", "augment", "scales"),
    *("frames", "bodies", "layout", "normalise", "inputs"),
    *("standardise", "max_steps", "add_stop_frame"),
)
"""The keys of `data` that change what a model sees of a sample, and not which are scored."""

Member = tuple[int, int | None]
"""A seed and a fold."""
_EVEN = re.compile(r"(balanced_)?accuracy|mcc|auc|top[0-9]+")
"""The metrics that are the same whichever of two classes is the positive one."""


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
        """The identity as it is shown: lists whole, and contents by a few digits."""
        first_seed = min(run.seed for run in self.runs)
        return _shown({**self.identity, **({"seed": str(first_seed)} if first_seed else {})})

    @cached_property
    def _decided(self) -> dict[str, str]:
        """The keys of each section that was left to the data, as the loss may be."""
        found: dict[str, str] = {}
        for run in self.runs:
            for name, section in run.section("auto").items():
                for key, value in section.items() if isinstance(section, dict) else ():
                    key, text = f"{name}.{key}", value if type(value) is str else json.dumps(value)
                    found[key] = text if found.get(key, text) == text else AUTO
        return found

    def heeds(self, key: str) -> bool:
        """A baseline's name says what it is, and the network's keys mean nothing to it."""
        return key.startswith("data.") or not self.runs[0].record.get("baseline")

    def value(self, key: str) -> str:
        if self.config.get(key, AUTO) != AUTO:
            return self.config[key]
        is_auto = key in self.config or any(key in run.section("auto") for run in self.runs)
        return self._decided.get(key, AUTO if is_auto else UNSET)

    @cached_property
    def positive(self) -> str | None:
        return self.finished[0].positive if self.finished else None

    def positive_in(self, metric: str) -> str | None:
        """The positive class, if this metric would be another with the other class."""
        spec = self.definition(metric)
        is_even = "/" in metric or metric == "loss" or _EVEN.fullmatch(spec.get("type", metric))
        is_averaged = spec.get("average") not in (None, "null", "binary")
        return None if is_even or is_averaged else self.positive

    def definition(self, metric: str) -> dict[str, str]:
        """The keys that say what is measured under this name."""
        name, identity = metric.partition("/")[0], self.identity
        if name == "loss":
            return {
                key: value for key, value in identity.items() if key.startswith(("loss.", "task."))
            }
        specs: dict[str, dict[str, str]] = defaultdict(dict)
        for key, value in identity.items():
            if match := re.fullmatch(r"metrics\.([0-9]+)\.(.+)", key):
                specs[match[1]][match[2]] = value
        spec = next(
            (each for each in specs.values() if each.get("name", each.get("type")) == name), {}
        )
        return {key: value for key, value in spec.items() if key != "per_class" and value != name}

    def scores(self, split: str, metric: str) -> dict[Member, float]:
        found = ((run, run.scores.get(split, {}).get(metric)) for run in self.finished)
        return {(run.seed, run.fold): score for run, score in found if score is not None}

    def spread(self, split: str, metric: str) -> Spread | None:
        scores = self.scores(split, metric)
        return Spread.of(by_unit(scores)) if scores else None

    def shares_samples(self, other: "Setting", split: str) -> bool:
        """Whether the split holds the same samples and targets in both, fold by fold."""
        if self._source_of(split) != other._source_of(split):
            return False
        theirs = {(run.seed, run.fold): run for run in other.finished}
        by_fold = {run.fold: run for run in other.finished}
        pairs = (
            (run, theirs.get((run.seed, run.fold), by_fold.get(run.fold))) for run in self.finished
        )
        return all(one.shares_samples(two, split) for one, two in pairs if two)

    def _source_of(self, split: str) -> Hashable:
        """What the config says of the split's samples and targets."""
        if built := self.identity.get(BUILT_DATA + split):
            return built
        if split not in ("valid", "test"):  # one of `valid_sets`
            ignored = {"train", "valid", "test", "split_seed"}
        elif f"data.{split}.path" in self.identity:
            ignored = {"train", "valid", "test", "split_seed"} - {split}
        else:
            is_carved = split == "test" or "data.test.path" not in self.identity
            ignored = {"valid" if split == "test" else "", "" if is_carved else "test"}
        ignored.update(_INPUT_KEYS)
        return frozenset(
            (key, value)
            for key, value in self.identity.items()
            if key == f"{BUILT_DATA}train"
            or f"{key}.".startswith(f"valid_sets.{split}.")
            or (key.startswith("data.") and key.split(".")[1] not in ignored)
        )


def _shown(identity: Mapping[str, str]) -> dict[str, str]:
    shown = {
        key: f"#{value.removeprefix(DIGEST)[:6]}" if value.startswith(DIGEST) else value
        for key, value in identity.items()
    }
    places = defaultdict(set)
    for key in shown:
        stem, _, last = key.rpartition(".")
        places[stem].add(last)
    joined = {}
    for key, value in shown.items():
        stem = key.rpartition(".")[0]
        if stem in joined:
            continue
        if "0" in places[stem] and places[stem] == set(map(str, range(len(places[stem])))):
            items = (shown[f"{stem}.{place}"] for place in range(len(places[stem])))
            quoted = (json.dumps(item) if ", " in item else item for item in items)
            joined[stem] = f"[{', '.join(quoted)}]"
        else:
            joined[key] = value
    return joined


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


def differing_keys(settings: Sequence[Setting]) -> list[str]:
    """Every one, also where a setting lacks it or has left it at its default."""
    keys = dict.fromkeys(key for setting in settings for key in setting.config)
    return [
        key
        for key in keys
        if len({each.config.get(key) for each in settings if each.heeds(key)}) > 1
        and len({each.value(key) for each in settings if each.heeds(key)}) > 1
    ]


def untold_keys(settings: Sequence[Setting]) -> list[str]:
    """The differing keys, less those that the settings' names spell out."""

    def values_beside_names(key: str) -> set[str]:
        whole = key.removesuffix(".type")  # a search's trials go by the last part
        word = f"(?:{re.escape(whole)}|{re.escape(whole.rpartition('.')[2])})"
        return {
            setting.value(key)
            for setting in settings
            if setting.heeds(key)
            if setting.value(key) not in re.findall(rf"(?:^|[/,]){word}=([^,@]*)", setting.name)
        }

    return [key for key in differing_keys(settings) if len(values_beside_names(key)) > 1]


def sample_sets(settings: Sequence[Setting], split: str) -> dict[Setting, int]:
    """A number, from 1, for each set of samples that their scores come from."""
    numbers: dict[Setting, int] = {}
    firsts: list[Setting] = []
    for setting in sorted(settings, key=lambda setting: not setting.finished):
        first = next((each for each in firsts if setting.shares_samples(each, split)), setting)
        if first is setting:
            firsts.append(setting)
        numbers[setting] = numbers.get(first, len(firsts))
    return numbers
