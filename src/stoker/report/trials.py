"""The report's charts of a search: how it went, and what each key did."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from statistics import median
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from stoker.metrics.formulas import midranks
from stoker.report.charts import Plot, Scale, block, dots, strips, table, tag
from stoker.report.comparison import Comparison
from stoker.report.formats import rounded
from stoker.report.settings import differing_keys
from stoker.report.tuning import finalists_table, search_notes
from stoker.runs.search import Trial

_FEWEST_SETTINGS = 6
_MOST_KEYS = 12
_MOST_CHOICES = 12
_BINS = 4
_ROOM = 0.08
_APART = "Pruned trials have no final score, and are the ticks along the top."


@dataclass(frozen=True)
class _Scores:
    """The trials that ended well or were pruned, on one scale."""

    trials: Sequence[Trial]
    name: str
    sign: int
    """1 where lower is better."""

    @cached_property
    def scale(self) -> Scale:
        """A trial that diverged would flatten the rest, so it is drawn at the edge."""
        costs = [self.sign * each.score for each in self.trials if each.score is not None]
        best = min(costs)
        limit = best + 8 * (median(costs) - best) or math.inf
        kept = [cost for cost in costs if cost <= limit or limit == best]
        return Scale.over((self.sign * cost for cost in kept), may_be_log=True)

    def plot(self, x: Scale, width: int, height: int) -> Plot:
        """With room above the scores for the pruned trials."""
        y = self.scale
        high = y.high * (y.high / y.low) ** _ROOM if y.is_log else y.high + _ROOM * (y.high - y.low)
        return Plot(x, replace(y, high=high), width, height)

    def drawn(self, score: float) -> float:
        return min(max(score, self.scale.low), self.scale.high)

    def marks(self, plot: Plot, places: Sequence[tuple[float, Trial]]) -> list[Element]:
        made = []
        for place, trial in places:
            if trial.score is not None:
                x, y = plot.at(place, self.drawn(trial.score))
                hint = tag("title", f"{trial.name}: {rounded(trial.score)}")
                made.append(tag("circle.dot.c0", hint, cx=x, cy=y, r=3.5))
            elif trial.status == "pruned":
                x, hint = plot.at(place, plot.y.low)[0], tag("title", f"{trial.name}: pruned")
                made.append(tag("line.pruned", hint, x1=x, x2=x, y1=0, y2=7))
        return made

    def share_explained(self, key: str) -> float:
        """Of the variance in the trials' ranks, by this key alone, less what chance explains.

        A pruned trial ranks below all that got further.
        """
        trials = [each for each in self.trials if key in each.values]
        standings = [self._standing(each) for each in trials]
        order = {standing: place for place, standing in enumerate(sorted(set(standings)))}
        ranks = midranks(np.array([order[each] for each in standings], float))
        values = [each.values[key] for each in trials]
        if _is_range(values):
            bins = ((midranks(np.array(values, float)) - 0.5) * _BINS / len(values)).astype(int)
        else:
            bins = np.unique(list(map(_text, values)), return_inverse=True)[1]
        groups = [ranks[bins == each] for each in np.unique(bins)]
        if len(groups) == len(ranks) or not np.ptp(ranks):
            return 0.0
        within = sum(len(each) * each.var() for each in groups) / (len(ranks) - len(groups))
        return max(0.0, float(1 - within / ranks.var(ddof=1)))

    def _standing(self, trial: Trial) -> tuple[float, float]:
        if trial.score is not None:
            return -math.inf, self.sign * trial.score
        last = trial.rungs[-1] if trial.rungs and trial.status == "pruned" else None
        return (0, 0) if last is None else (-len(trial.rungs), self.sign * last)


def _scores_of(comparison: Comparison) -> _Scores | None:
    """A search's; or else those of a sweep, whose settings stand in for trials."""
    split, metric, mode = comparison.ranked_on, comparison.metric, comparison.mode
    if search := comparison.search:
        split, metric, mode, trials = search.split, search.metric, search.mode, search.trials
    else:
        trials = []
        settings = [each for each in comparison.ranks if not each.runs[0].record.get("baseline")]
        keys = differing_keys(settings)
        for each in settings if len(settings) >= _FEWEST_SETTINGS else ():
            if (spread := each.spread(split, metric)) and math.isfinite(spread.mean):
                values = {key: _parsed(each.value(key)) for key in keys}
                trials.append(Trial(comparison.label(each), values, 0, "finished", [], spread.mean))
    has_any = any(each.score is not None for each in trials)
    return _Scores(trials, f"{split} {metric}", 1 if mode == "min" else -1) if has_any else None


def search_progress(comparison: Comparison) -> Element | None:
    if not ((search := comparison.search) and (scores := _scores_of(comparison))):
        return None
    numbered, count = list(enumerate(search.trials, 1)), len(search.trials)
    plot = scores.plot(Scale(0, count + 1), 380, 220)
    xs, ys = zip(*((n, each.score) for n, each in numbered if each.score is not None), strict=True)
    best = list(accumulate(ys, min if search.mode == "min" else max))
    steps = plot.points([*np.repeat(xs, 2)[1:], count + 1], np.repeat(best, 2))
    marks = [tag("g.curve.c1", tag("polyline", points=steps)), *scores.marks(plot, numbered)]
    caption = "A dot is a whole trial, and the line is the best so far."
    if (default := search.trials[0].score) is not None:
        marks.insert(
            0, tag("polyline.zero", points=plot.points((0, count + 1), [scores.drawn(default)] * 2))
        )
        caption += " The dashed line is the default setting."
    parts = [plot.draw(marks, scores.name, "trial")]
    if search.confirmation and search.confirmation.finalists:
        finalists = table(finalists_table(search).columns)
        parts.append(tag("figure.worst", tag("figcaption", "Finalists, tried afresh"), finalists))
    notes = [*search_notes(search), caption, *[_APART] * bool(comparison.pruned)]
    return block("The search", " ".join(notes), tag("div.pair", *parts))


def effects(comparison: Comparison) -> Element | None:
    if not (scores := _scores_of(comparison)):
        return None
    keys = dict.fromkeys(key for trial in scores.trials for key in trial.values)
    shares = {key: scores.share_explained(key) for key in keys}
    shown = sorted(keys, key=lambda key: -shares[key])[:_MOST_KEYS]
    if not shown:
        return None
    charts = [_effect(scores, key, f"{key}: {shares[key]:.0%}") for key in shown]
    caption = (
        f"The {scores.name} of each trial, against each key. The share is how much of the trials' "
        "order that key explains by itself. It is a rough guide, as the other keys vary too."
    )
    if comparison.pruned:
        caption += f" {_APART}"
    if len(shown) < len(keys):
        caption += f" These are {len(shown)} of {len(keys)} keys."
    return block("Each key's effect", caption, tag("div.charts", *charts))


def _effect(scores: _Scores, key: str, title: str) -> Element:
    pairs = [(trial.values[key], trial) for trial in scores.trials if key in trial.values]
    values, scale = [value for value, _ in pairs], scores.scale
    if _is_range(values):
        plot = scores.plot(Scale.over(values, may_be_log=True), 270, 150)
        return plot.draw(scores.marks(plot, pairs), title, key)
    labels, marks = {}, {}
    for text in list(dict.fromkeys(map(_text, _in_order(values))))[:_MOST_CHOICES]:
        own = [trial for value, trial in pairs if _text(value) == text]
        whole = [scores.drawn(each.score) for each in own if each.score is not None]
        pruned = sum(trial.status == "pruned" for trial in own)
        labels[text] = text + f" ({pruned} pruned)" * bool(pruned)
        marks[text] = dots(whole, scale, "c0") if whole else []
    return tag("figure.choices", tag("figcaption", title), strips(labels, {"": (scale, marks)}))


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _is_range(values: Sequence[Any]) -> bool:
    return _are_numbers(values) and len(set(values)) > _BINS


def _in_order(values: Sequence[Any]) -> list[Any]:
    return sorted(values, key=float if _are_numbers(values) else _text)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return int(text) if text.isdecimal() else float(text)
    return text
