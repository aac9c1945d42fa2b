"""Each setting against the baseline: how large the difference is, and whether it is real."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from stoker.report.settings import Member, Setting, by_unit
from stoker.report.statistics import CONFIDENCE, Interval, Spread, crossed_p, paired_interval

FEWEST_PAIRS = 3
BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
OTHER_DATA = "different test data"
SUPERSEDED = "superseded"
_ROUNDING = 1e-12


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
