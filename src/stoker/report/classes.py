"""What the report says of classes where accuracy would mislead."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from stoker.config.scoring import metric_kind
from stoker.errors import StorageError
from stoker.report.charts import Plot, Scale, block, legend, table, tag
from stoker.report.comparison import Comparison, Question, compare_runs
from stoker.report.formats import Column, Digits
from stoker.report.settings import Setting
from stoker.runs.predictions import Predictions, have_predictions
from stoker.runs.rescoring import Outcomes, scorer

_MOST_CURVES = 6
_MOST_ROWS = 100
_POINTS = 300
_BINS = 10
_SHARES = Scale(-0.02, 1.02)

log = logging.getLogger(__name__)


def leading_predictions(
    comparison: Comparison, *, warn: bool = False
) -> tuple[Setting, Predictions] | None:
    """Those of the first setting that has any, on the split that is reported."""
    for setting in comparison.settings:
        runs = setting.finished
        if have_predictions(runs, comparison.split):
            try:
                return setting, Predictions.pooled(runs, comparison.split)
            except StorageError as error:
                if warn:
                    log.warning("The report shows no predictions of %s: %s.", setting.name, error)
                break
    return None


def has_rare_classes(outcomes: Outcomes) -> bool:
    """Whether always predicting the commonest class would have a respectable accuracy."""
    if outcomes.probabilities is None or outcomes.has_tags:
        return False
    counts = outcomes.true.sum(0)
    rarest = counts[counts > 0].min(initial=len(outcomes))
    return bool(counts.max() >= max(4 * rarest, len(outcomes) / 3))


def _with_rare_classes(comparison: Comparison) -> tuple[Setting, Outcomes] | None:
    if not (found := leading_predictions(comparison)):
        return None
    outcomes = Outcomes.of(found[1], found[0].positive)
    return (found[0], outcomes) if has_rare_classes(outcomes) else None


def compare_fittingly(root: Path, question: Question) -> list[Comparison]:
    """As `compare_runs`, but unless it was asked for, accuracy does not lead for rare classes."""
    comparisons = compare_runs(root, question)
    for place, each in enumerate(comparisons):
        is_open = not question.metrics and each.metric == "accuracy" and each.epoch == "best"
        if is_open and (found := _with_rare_classes(each)):
            outcomes = found[1]
            is_sought = outcomes.is_binary and outcomes.true[:, outcomes.positive].mean() < 0.5
            metric = "average_precision" if is_sought else "balanced_accuracy"
            with suppress(StorageError):  # another run's predictions are damaged
                asked = replace(question, metrics=[metric, *each.metrics[:2]])
                comparisons[place] = compare_runs(root, asked)[place]
    return comparisons


def majority_scores(comparison: Comparison) -> tuple[str, list[tuple[str, float]]] | None:
    """With rare classes: the commonest, and the scores of giving each class its share."""
    if not (found := _with_rare_classes(comparison)):
        return None
    setting, outcomes = found
    shares = outcomes.true.mean(0)
    chances = np.broadcast_to(shares, outcomes.true.shape)
    said = np.broadcast_to(np.arange(len(shares)) == shares.argmax(), chances.shape)
    constant, scores = replace(outcomes, predicted=said, probabilities=chances), []
    for metric in dict.fromkeys((comparison.metric, "accuracy")):
        if metric_kind(metric) and not setting.definition(metric):  # as Stoker defines it
            scores.append((metric, scorer(metric)(constant)))
    return (outcomes.names[shares.argmax()], scores) if scores else None


def curves(outcomes: Outcomes) -> list[Element]:
    """Of the positive class; or else of the rarest ones, each against the rest."""
    chances, counts = outcomes.probabilities, outcomes.true.sum(0)
    if chances is None or not np.isfinite(chances).all():
        return []
    places = [outcomes.positive] if outcomes.is_binary else np.argsort(counts, kind="stable")
    if not (outcomes.is_binary or outcomes.has_tags or has_rare_classes(outcomes)):
        return []
    shown = [place for place in places if 0 < counts[place] < len(outcomes)][:_MOST_CURVES]
    if not shown:
        return []
    plot = Plot(_SHARES, _SHARES, 380, 260)
    found, calibrated = [], [tag("polyline.zero", points=plot.points((0, 1), (0, 1)))]
    for number, place in enumerate(shown):
        true, own, name = outcomes.true[:, place], chances[:, place], outcomes.names[place]
        chance = tag("polyline.zero", points=plot.points((0, 1), [true.mean()] * 2))
        found += [chance] if len(shown) == 1 else []
        line = tag("polyline", points=plot.points(*precision_recall(own, true)))
        found.append(tag(f"g.curve.c{number}", tag("title", name), line))
        calibrated.append(tag(f"g.curve.c{number}", *_bins(plot, *calibration(own, true))))
    of = outcomes.names[shown[0]] if len(shown) == 1 else "the rarest classes"
    charts = [
        plot.draw(
            found, f"Precision for {of}" + " (dashed: by chance)" * (len(shown) == 1), "recall"
        ),
        plot.draw(calibrated, f"Calibration: the share that is {of}", "predicted probability"),
    ]
    names = {outcomes.names[place]: f"c{number}" for number, place in enumerate(shown)}
    return charts + [legend(names)] * (len(shown) > 1)


def precision_recall(chances: NDArray[Any], true: NDArray[Any]) -> NDArray[Any]:
    """(2, points): recall and precision, as steps whose area is the average precision."""
    thresholds, found = np.unique(-chances[true], return_counts=True)
    said, found = np.sort(-chances).searchsorted(thresholds, "right"), found.cumsum()
    kept = np.unique(np.linspace(0, len(found) - 1, _POINTS).round().astype(int))
    recall, precision = found[kept] / found[-1], found[kept] / said[kept]
    return np.stack([np.append(0, recall.repeat(2)[:-1]), precision.repeat(2)])


def calibration(chances: NDArray[Any], true: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """For each tenth of the scale that has samples: their mean probability, share and number."""
    bins = np.linspace(0, 1, _BINS + 1)[1:-1].searchsorted(chances)
    said, hits, counts = (np.bincount(bins, each) for each in (chances, true, None))
    kept = counts > 0
    return said[kept] / counts[kept], hits[kept] / counts[kept], counts[kept]


def _bins(
    plot: Plot, said: NDArray[Any], shares: NDArray[Any], counts: NDArray[Any]
) -> list[Element]:
    """A point grows with its samples, as one of few may lie anywhere."""
    marks = [tag("polyline", points=plot.points(said, shares))]
    for mean, share, count in zip(said, shares, counts.tolist(), strict=True):
        x, y = plot.at(mean, share)
        hint = tag("title", f"{share:.1%} of {count:,}, predicted at {mean:.1%}")
        marks.append(tag("circle.point", hint, cx=x, cy=y, r=1.5 + 1.2 * math.log10(count)))
    return marks


def each_class(comparison: Comparison) -> Element | None:
    """The leading setting's scores that are recorded by class, such as `map/cat`."""
    split = comparison.split
    setting = next((each for each in comparison.settings if each.finished), None)
    recorded = setting.finished[0].scores.get(split, {}) if setting else {}
    names = (name.partition("/") for name in recorded)
    pairs = [(metric, part) for metric, _, part in names if part and metric in recorded]
    if setting is None or not pairs:
        return None
    metrics, parts = (list(dict.fromkeys(each)) for each in zip(*pairs, strict=True))
    spreads = {
        metric: {part: setting.spread(split, f"{metric}/{part}") for part in parts}
        for metric in metrics
    }
    sign = -1 if setting.finished[0].directions.get(metrics[0]) == "min" else 1
    means = {part: each.mean if each else math.nan for part, each in spreads[metrics[0]].items()}
    shown = sorted(parts, key=lambda part: (math.isnan(means[part]), sign * means[part]))
    columns = [Column("", shown[:_MOST_ROWS])]
    for metric, each in spreads.items():
        digits = Digits.for_spreads(each.values())
        columns.append(Column(metric, [digits.spread(each[p]) for p in shown[:_MOST_ROWS]], True))
    caption = f"On {split}, the worst first."
    if len(shown) > _MOST_ROWS:
        caption += f" These are {_MOST_ROWS} of {len(shown):,}."
    heading = f"Scores of {comparison.label(setting)}, by class or target"
    return block(heading, caption, tag("div.narrow", table(columns)))
