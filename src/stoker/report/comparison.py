"""Settings, ranked on validation and tested against a baseline."""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from stoker.config.problems import unknown
from stoker.errors import ConfigError
from stoker.report.settings import Member, Setting, by_unit, gather, sample_sets
from stoker.report.statistics import (
    CONFIDENCE,
    Interval,
    Spread,
    crossed_p,
    paired_interval,
)
from stoker.runs.identity import BUILT_DATA
from stoker.runs.listing import Run, folds_of
from stoker.runs.metric_log import at_last_epoch
from stoker.runs.search import Search, is_confirming, read_search
from stoker.runs.selection import runs_under, select

FEWEST_PAIRS = 3
BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
OTHER_DATA = "different test data"
SUPERSEDED = "superseded"
_ROUNDING = 1e-12
EPOCHS = ("best", "last")
MODES = ("min", "max")
_USUAL_METRICS = 3

log = logging.getLogger(__name__)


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
    if not setting.shares_samples(baseline, split):
        return Difference(obstacle=f"different {'validation' if split == 'valid' else split} data")
    if setting.definition(metric) != baseline.definition(metric):
        return Difference(obstacle=f"{metric} is defined differently")
    has_scores = setting.finished and baseline.finished
    if has_scores and setting.positive_in(metric) != baseline.positive_in(metric):
        return Difference(obstacle="another positive class")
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
    split: str | None = None
    """The one to report, in place of the test data."""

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
    asked_split: str | None = None
    ranked_on: str = "valid"
    """The split that chose the weights."""
    pruned: Sequence[Setting] = ()
    """A search's trials that it did not train to the end. They are not among the `settings`."""
    search: Search | None = None
    """That of the group, if these settings come from one."""

    @property
    def metric(self) -> str:
        return self.metrics[0]

    @cached_property
    def splits(self) -> list[str]:
        counted = [each for each in self.settings if each not in self.set_aside] or self.settings
        found = {split for each in counted for run in each.finished for split in run.scores}
        return [
            each
            for each in dict.fromkeys((self.ranked_on, self.asked_split or "test"))
            if each in found
        ]

    @property
    def split(self) -> str:
        """The one that is reported."""
        return self.asked_split or ("test" if "test" in self.splits else self.ranked_on)

    @cached_property
    def groups(self) -> list[str]:
        return sorted({setting.group for setting in self.settings})

    @property
    def title(self) -> str:
        names = [group.rpartition("/")[2] for group in self.groups]
        return ", ".join(names[:4]) + (", …" if len(names) > 4 else "")

    def named(self, metric: str) -> str:
        """With its positive class, where the settings agree on one."""
        classes = {each.positive_in(metric) for each in self.settings if each.finished}
        return with_class(metric, classes.pop() if len(classes) == 1 else None)

    def leaders(self, count: int) -> list[Setting]:
        """The first settings, with the baseline among them."""
        first = list(self.settings[:count])
        if self.baseline is not None and self.baseline not in first:
            first[-1] = self.baseline
        return first

    def label(self, setting: Setting) -> str:
        """Its name, less a group that they all share."""
        return setting.name.rpartition("/")[2] if len(self.groups) == 1 else setting.name


def with_class(metric: str, positive: str | None) -> str:
    return metric if positive is None else f"{metric} ({positive})"


def compare_runs(root: Path, question: Question) -> list[Comparison]:
    everything = runs_under(root)
    runs = select(everything, question.patterns, root, with_newest=True)
    if not runs:
        raise ConfigError(f"there are no runs in {root}. Name their folder with --runs.")
    runs = _without_confirmations(runs) or runs
    runs = [run for run in runs if run.scores or "refit_of" not in run.record] or runs
    if question.baseline and not _named(question.baseline, gather(runs), root):
        added = _baseline_runs(question.baseline, everything, root)
        runs = list({run.name: run for run in (*runs, *added)}.values())
    if question.epoch == "last":
        runs = [at_last_epoch(run) for run in runs]
    splits = dict.fromkeys(split for run in runs for split in run.scores)
    if question.split and question.split not in splits:
        raise ConfigError(unknown("split", question.split, splits))
    for metric in question.metrics if splits else ():
        runs = _with_metric(runs, metric, question.epoch)
    return [_compare(settings, question, root) for settings in _by_problem(gather(runs))]


def ranked_settings(group: Path) -> list[Setting]:
    """The settings whose weights can be used, best first on validation, as `compare` has them.

    Scores on other validation data cannot be ranked with these. Then the settings that count are
    those that share the data of the search, or else of the most settings.
    """
    runs = _without_confirmations(runs_under(group, group.name))
    trained = [run for run in runs if not (run.successor or run.record.get("baseline"))]
    comparison = _compare(gather(trained), Question(), group.parent)
    ranked = list(comparison.ranks)
    sets = sample_sets(ranked, comparison.ranked_on)
    counted = [each for each in ranked if _is_trial(each, comparison.search)] or ranked
    usual = Counter(sets[each] for each in counted).most_common(1)
    if others := [each for each in ranked if sets[each] != usual[0][0]]:
        log.warning("Passing over %s, validated on other data.", ", ".join(s.name for s in others))
    return [each for each in ranked if each not in others]


def _without_confirmations(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if not is_confirming(run.homes[0])]


def _search_of(settings: Sequence[Setting]) -> Search | None:
    groups = {each.runs[0].homes[0].parent for each in settings}
    search = read_search(groups.pop()) if len(groups) == 1 else None
    return (
        search if any(_is_trial(each, search) for each in settings if not each.successor) else None
    )


def _is_trial(setting: Setting, search: Search | None) -> bool:
    return search is not None and any(_folder(setting) == trial.name for trial in search.trials)


def _folder(setting: Setting) -> str:
    return setting.runs[0].homes[0].name


def _winner_first(ranked: list[Setting], search: Search) -> list[Setting]:
    """Among the trials. Fresh folds are better evidence than the one set that ranks the rest."""
    winner = [each for each in ranked if _folder(each) == search.winner]
    first = next((at for at, each in enumerate(ranked) if _is_trial(each, search)), 0)
    return [*ranked[:first], *winner, *(each for each in ranked[first:] if each not in winner)]


def _with_metric(runs: Sequence[Run], metric: str, epoch: str) -> list[Run]:
    """Runs that did not record it get it from their saved predictions."""
    held_out = (scores for run in runs for split, scores in run.scores.items() if split != "train")
    if all(metric in scores for scores in held_out):
        return list(runs)
    from stoker.runs import rescoring  # pandas

    known, scored = metric_names(runs), list(runs)
    if rescoring.can_compute(metric):
        rescored = partial(rescoring.with_score, metric=metric, score=rescoring.scorer(metric))
        scored = [rescored(run) if _has_chosen(run, epoch) else run for run in runs]
    elif metric not in known:
        raise ConfigError(unknown("metric", metric, known))
    if metric not in metric_names(scored):
        which = " of the last epoch" * (epoch == "last")
        raise ConfigError(
            f"no run has recorded {metric}, or has saved predictions{which} that it can score. "
            f"They have {', '.join(known)}."
        )
    return scored


def _has_chosen(run: Run, epoch: str) -> bool:
    """Whether that epoch's weights are those that made its predictions."""
    return epoch == "best" or run.number("best_step") in (None, run.number("steps"))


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

    pruned = [each for each in settings if any(run.status == "pruned" for run in each.runs)]
    search, settings = _search_of(settings), [each for each in settings if each not in pruned]
    if pruned and not settings:
        raise ConfigError("these runs were pruned, and have no final scores. See `stoker list`.")
    runs = [run for each in [*filter(is_current, settings)] or settings for run in each.finished]
    if question.epoch == "last" and not all("test" in run.scores for run in runs):
        settings = [_without_test(setting) for setting in settings]  # or a mean would be of a few
    known = metric_names(runs)
    asked = [name for name in dict.fromkeys(question.metrics) if name in known]
    usual = dict.fromkeys([*([search.metric] if search else []), *usual_metrics(runs)])
    metrics = asked or list(usual)[: 1 if question.baseline else _USUAL_METRICS]
    is_as_asked = bool(asked) and asked[0] == question.metrics[0]
    mode = (is_as_asked and question.mode) or _direction(metrics[0], runs)
    current = [setting for setting in settings if is_current(setting)]
    aside = [setting for setting in settings if not is_current(setting)]
    monitored = {str(run.section("monitor").get("split", "valid")) for run in runs}
    split = monitored.pop() if len(monitored) == 1 else "valid"
    ranked = _ranked(current, split, metrics[0], mode)
    if search and (metrics[0], mode, question.epoch) == (search.metric, search.mode, "best"):
        ranked = _winner_first(ranked, search)
    ranks = {setting: place for place, setting in enumerate(ranked, 1)}
    current = [*ranked, *(setting for setting in current if setting not in ranks)]
    comparison = Comparison(
        [*current, *aside],
        ranks,
        metrics,
        mode,
        question.epoch,
        None,
        {},
        aside,
        question.split,
        split,
        pruned,
        search,
    )
    if question.baseline is None:
        return comparison
    match _named(question.baseline, settings, root):
        case [] if _named(question.baseline, pruned, root):
            raise ConfigError(f"the baseline {question.baseline} was pruned. Name a finished one.")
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


def _ranked(settings: Sequence[Setting], split: str, metric: str, mode: str) -> list[Setting]:
    """Never on test. A mean over only some folds is of other data, and so gets no rank.

    Nor does the score of another positive class than most have.
    """
    costs = {}
    for setting in settings:
        lacks_folds = setting.has_folds and setting.units < len(folds_of(setting.runs))
        if (spread := setting.spread(split, metric)) and not lacks_folds:
            cost = spread.mean if mode == "min" else -spread.mean
            costs[setting] = cost if math.isfinite(cost) else math.inf
    classes = Counter(setting.positive_in(metric) for setting in costs)
    usual = max(classes, key=classes.__getitem__, default=None)
    alike = [setting for setting in costs if setting.positive_in(metric) == usual]
    return sorted(alike, key=costs.__getitem__)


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
    settings = gather(everything)
    if not (found := _named(name, settings, root)):
        raise ConfigError(unknown("baseline", name, [setting.name for setting in settings]))
    return [run for setting in found for run in setting.runs]
