"""Runs gathered into settings, which are ranked on validation and tested against a baseline."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from stoker.config.problems import unknown
from stoker.errors import ConfigError
from stoker.report.statistics import (
    CONFIDENCE,
    Interval,
    Spread,
    average,
    crossed_p,
    paired_interval,
)
from stoker.runs.identity import BUILT_DATA, DIGEST
from stoker.runs.listing import Run, folds_of
from stoker.runs.metric_log import at_last_epoch
from stoker.runs.selection import runs_under, select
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
FEWEST_PAIRS = 3
BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
OTHER_DATA = "different test data"
SUPERSEDED = "superseded"
_ROUNDING = 1e-12
EPOCHS = ("best", "last")
MODES = ("min", "max")
_USUAL_METRICS = 3
_OF_OVERRIDES = re.compile(r"base|[^/@~]+=[^/@~]+")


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


def _gather(runs: Iterable[Run]) -> list[Setting]:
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


def _by_problem(settings: Sequence[Setting]) -> list[list[Setting]]:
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


@dataclass(frozen=True)
class Difference:
    """The setting's score less the baseline's, over the seeds and folds that both finished."""

    by_member: Mapping[Member, float] = field(default_factory=dict)
    obstacle: str | None = None
    """Why there can be no verdict."""
    interval: Interval | None = None
    verdict: str | None = None

    @cached_property
    def pairs(self) -> list[float]:
        return by_unit(self.by_member)

    @property
    def mean(self) -> float | None:
        return Spread.of(self.pairs).mean if self.pairs else None


def judge(
    settings: Sequence[Setting], baseline: Setting, split: str, metric: str, mode: str
) -> dict[Setting, Difference]:
    found = {
        each: _pair(each, baseline, split, metric) for each in settings if each is not baseline
    }
    testable = {setting: each for setting, each in found.items() if each.obstacle is None}
    share = _test_share(baseline)
    return found | {
        setting: _tested(difference, len(testable), share, mode)
        for setting, difference in testable.items()
    }


def _tested(difference: Difference, comparisons: int, test_share: float, mode: str) -> Difference:
    interval = paired_interval(difference.pairs, comparisons=comparisons, test_share=test_share)
    if interval.low <= 0 <= interval.high:
        return replace(difference, interval=interval, verdict=UNCLEAR)
    grid = _whole_seeds(difference.by_member) if test_share else []
    if len(grid) > 1 and comparisons * crossed_p(grid, test_share) >= 1 - CONFIDENCE:
        return replace(difference, interval=interval, obstacle="it may be the seeds' luck")
    verdict = BETTER if (interval.low > 0) == (mode == "max") else WORSE
    return replace(difference, interval=interval, verdict=verdict)


def _whole_seeds(values: Mapping[Member, float]) -> list[list[float]]:
    """(seeds, folds), of the seeds that have every fold."""
    seeds, folds = (dict.fromkeys(part) for part in zip(*values, strict=True))
    rows = ([values[seed, fold] for fold in folds if (seed, fold) in values] for seed in seeds)
    return [row for row in rows if len(row) == len(folds)]


def _pair(setting: Setting, baseline: Setting, split: str, metric: str) -> Difference:
    is_same = setting.scored_on(split) == baseline.scored_on(split)
    if not is_same or _sizes_differ(setting, baseline, split):
        return Difference(obstacle=OTHER_DATA if split == "test" else "different validation data")
    if _definition(setting, metric) != _definition(baseline, metric):
        return Difference(obstacle=f"{metric} is defined differently")
    own, base = setting.scores(split, metric), baseline.scores(split, metric)
    shared = {member: own[member] - base[member] for member in own if member in base}
    pairs = by_unit(shared)
    unit = "folds" if baseline.has_folds else "seeds"
    if len(pairs) < FEWEST_PAIRS:
        return Difference(shared, f"under {FEWEST_PAIRS} shared {unit}")
    if not all(map(math.isfinite, [*own.values(), *base.values()])):
        return Difference(shared, "a score is not finite")
    if max(pairs) - min(pairs) <= _ROUNDING * max(map(abs, base.values())):
        return Difference(shared, f"the {unit} do not vary" if any(pairs) else "identical scores")
    return Difference(shared)


def _sizes_differ(setting: Setting, baseline: Setting, split: str) -> bool:
    """As they do when `data.missing` takes away some rows' targets."""
    sizes = {run.fold: run.section("samples").get(split) for run in baseline.finished}
    pairs = ((sizes.get(run.fold), run.section("samples").get(split)) for run in setting.finished)
    return any(one and other and one != other for one, other in pairs)


def _definition(setting: Setting, metric: str) -> dict[str, str]:
    """The keys that say what is measured under this name."""
    name, identity = metric.partition("/")[0], setting.identity
    if name == "loss":
        return {key: value for key, value in identity.items() if key.startswith(("loss.", "task."))}
    specs: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in identity.items():
        if match := re.fullmatch(r"metrics\.([0-9]+)\.(.+)", key):
            specs[match[1]][match[2]] = value
    spec = next((each for each in specs.values() if each.get("name", each.get("type")) == name), {})
    return {key: value for key, value in spec.items() if key != "per_class" and value != name}


def _test_share(setting: Setting) -> float:
    """A fold's size over that of the others. It counts the folds that were not selected, too."""
    if not setting.has_folds:
        return 0.0
    planned = {name.rpartition("-fold")[2] for run in setting.runs for name in run.planned}
    return 1 / (max(len(planned), *(1 + (run.fold or 0) for run in setting.runs)) - 1)


@dataclass(frozen=True)
class Question:
    """What the user asks of the runs."""

    patterns: Sequence[str] = ()
    baseline: str | None = None
    metrics: Sequence[str] = ()
    mode: str | None = None
    epoch: str = "best"
    all_versions: bool = False
    """Whether superseded settings are ranked and tested too."""

    def __post_init__(self) -> None:
        if self.epoch not in EPOCHS:
            raise ConfigError(unknown("epoch", self.epoch, EPOCHS))
        if self.mode not in (None, *MODES):
            raise ConfigError(unknown("mode", self.mode, MODES))
        if self.mode and not self.metrics:
            raise ConfigError("a mode says which way a metric is better, so name the metric too")


@dataclass(frozen=True)
class Comparison:
    """The settings that work on one problem, best first."""

    settings: Sequence[Setting]
    ranks: Mapping[Setting, int]
    metrics: Sequence[str]
    """Those to show. The first one ranks, and is tested."""
    mode: str
    epoch: str
    baseline: Setting | None
    differences: Mapping[Setting, Difference]
    set_aside: Sequence[Setting] = ()
    """The superseded ones, which are shown but neither ranked nor tested."""

    @property
    def metric(self) -> str:
        return self.metrics[0]

    @cached_property
    def splits(self) -> list[str]:
        counted = [each for each in self.settings if each not in self.set_aside] or self.settings
        found = {split for each in counted for run in each.finished for split in run.scores}
        return [split for split in ("valid", "test") if split in found]

    @property
    def split(self) -> str:
        """The one that is reported."""
        return "test" if "test" in self.splits else "valid"

    @cached_property
    def groups(self) -> list[str]:
        return sorted({setting.group for setting in self.settings})

    @property
    def title(self) -> str:
        names = [group.rpartition("/")[2] for group in self.groups]
        return ", ".join(names[:4]) + (", …" if len(names) > 4 else "")

    @property
    def names_tell_all(self) -> bool:
        """Whether each setting is named after its overrides, so that its keys need no columns."""
        return all(_OF_OVERRIDES.fullmatch(self.label(setting)) for setting in self.settings)

    def leaders(self, count: int) -> list[Setting]:
        """The first settings, with the baseline among them."""
        first = list(self.settings[:count])
        if self.baseline is not None and self.baseline not in first:
            first[-1] = self.baseline
        return first

    def label(self, setting: Setting) -> str:
        """Its name, less a group that they all share."""
        return setting.name.rpartition("/")[2] if len(self.groups) == 1 else setting.name


def compare_runs(root: Path, question: Question) -> list[Comparison]:
    everything = runs_under(root)
    runs = select(everything, question.patterns, root, with_newest=True)
    if not runs:
        raise ConfigError(f"there are no runs in {root}. Name their folder with --runs.")
    if question.baseline and not _named(question.baseline, _gather(runs), root):
        added = _baseline_runs(question.baseline, everything, root)
        runs = list({run.name: run for run in (*runs, *added)}.values())
    if question.epoch == "last":
        runs = [at_last_epoch(run) for run in runs]
    known = metric_names(runs)
    for metric in question.metrics if known else ():
        if metric not in known:
            raise ConfigError(unknown("metric", metric, known))
    return [_compare(settings, question, root) for settings in _by_problem(_gather(runs))]


def metric_names(runs: Sequence[Run]) -> list[str]:
    names = (name for run in runs for scores in run.scores.values() for name in scores)
    return list(dict.fromkeys(names))


def usual_metrics(runs: Sequence[Run]) -> list[str]:
    """The monitored metric first, and the loss last: it has no units, and changes with its type."""
    scored = [run for run in runs if run.scores]
    monitored = {str(run.section("monitor").get("metric", "loss")) for run in scored}
    counts = Counter(name for run in scored for name in set().union(*run.scores.values()))
    directed = {name for run in scored for name in run.directions}
    names = [name for name in metric_names(scored) if "/" not in name or {name} == monitored]
    names.sort(
        key=lambda name: (
            -counts[name],
            name not in directed,
            name == "loss",
            {name} != monitored,
        )
    )
    first, *others = names or ["loss"]
    return [first, *(name for name in others if name != "loss")][:_USUAL_METRICS]


def _compare(settings: list[Setting], question: Question, root: Path) -> Comparison:
    def is_current(setting: Setting) -> bool:
        return question.all_versions or setting.successor is None

    runs = [run for each in [*filter(is_current, settings)] or settings for run in each.finished]
    if question.epoch == "last" and not all("test" in run.scores for run in runs):
        settings = [_without_test(setting) for setting in settings]  # or a mean would be of a few
    known = metric_names(runs)
    asked = [name for name in dict.fromkeys(question.metrics) if name in known]
    metrics = asked or usual_metrics(runs)[: 1 if question.baseline else None]
    is_as_asked = bool(asked) and asked[0] == question.metrics[0]
    mode = (is_as_asked and question.mode) or _direction(metrics[0], runs)
    current = [setting for setting in settings if is_current(setting)]
    aside = [setting for setting in settings if not is_current(setting)]
    ranked = _ranked(current, metrics[0], mode)
    ranks = {setting: place for place, setting in enumerate(ranked, 1)}
    current = [*ranked, *(setting for setting in current if setting not in ranks)]
    comparison = Comparison(
        [*current, *aside], ranks, metrics, mode, question.epoch, None, {}, aside
    )
    if question.baseline is None:
        return comparison
    match _named(question.baseline, settings, root):
        case []:
            apart = dict.fromkeys(settings, Difference(obstacle=OTHER_DATA))
            return replace(comparison, differences=apart)
        case [baseline]:
            differences = judge(current, baseline, comparison.split, metrics[0], mode)
            untested = (setting for setting in aside if setting is not baseline)
            differences |= dict.fromkeys(untested, Difference(obstacle=SUPERSEDED))
            return replace(comparison, baseline=baseline, differences=differences)
        case several:
            names = ", ".join(setting.name for setting in several[:5])
            raise ConfigError(
                f"the baseline {question.baseline} could be any of {names}. Name one."
            )


def _without_test(setting: Setting) -> Setting:
    runs = [
        replace(run, scores={split: each for split, each in run.scores.items() if split != "test"})
        for run in setting.runs
    ]
    return replace(setting, runs=runs)


def _direction(metric: str, runs: Sequence[Run]) -> str:
    """A part, such as f1/cat, goes the way of its whole."""
    for name in (metric, metric.partition("/")[0]):
        if way := next((run.directions[name] for run in runs if name in run.directions), None):
            return way
    if metric == "loss":
        return "min"
    raise ConfigError(f"say which way {metric} is better: --metric {metric} --mode min, or max")


def _ranked(settings: Sequence[Setting], metric: str, mode: str) -> list[Setting]:
    """Never on test. A mean over only some folds is of other data, and so gets no rank."""
    costs = {}
    for setting in settings:
        lacks_folds = setting.has_folds and setting.units < len(folds_of(setting.runs))
        if (spread := setting.spread("valid", metric)) and not lacks_folds:
            cost = spread.mean if mode == "min" else -spread.mean
            costs[setting] = cost if math.isfinite(cost) else math.inf
    return sorted(costs, key=costs.__getitem__)


def _named(name: str, settings: Sequence[Setting], root: Path) -> list[Setting]:
    """By the path, or else by the whole name, or else by the name's end, or else by its group."""
    name, path = name.rstrip("/"), Path(name).absolute()
    newest = [each for each in settings if any(run.is_newest for run in each.runs)]
    return (
        [each for each in settings if each.directory and path == Path(each.directory).absolute()]
        or [each for each in settings if name in each.aliases]
        or [each for each in settings if any(one.endswith(f"/{name}") for one in each.aliases)]
        or [each for each in newest if each.name.startswith(f"{name}/")]
        or [each for each in newest if path in (root.absolute() / each.name).parents]
    )


def _baseline_runs(name: str, everything: Sequence[Run], root: Path) -> list[Run]:
    """A baseline need not be among the patterns."""
    settings = _gather(everything)
    if not (found := _named(name, settings, root)):
        raise ConfigError(unknown("baseline", name, [setting.name for setting in settings]))
    return [run for setting in found for run in setting.runs]
