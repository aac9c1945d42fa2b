"""Where the leading setting goes wrong: its parity plot or confusion matrix, and worst samples."""

import logging
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stoker.errors import StorageError
from stoker.report.comparison import Comparison
from stoker.report.formats import Column
from stoker.report.numbers import Digits, counted
from stoker.report.page.axes import Plot, Scale
from stoker.report.page.markup import block, table, tag
from stoker.report.statistics import Spread
from stoker.runs.listing import Run
from stoker.runs.predictions import Predictions, have_predictions

Thumbnails = Callable[[Run, str, Sequence[int]], list[bytes]]
"""A JPEG for each of these rows of a split, where its samples are pictures."""

_WORST = 10
_MOST_POINTS = 2000
_MOST_TARGETS = 4
_MOST_CLASSES = 16

log = logging.getLogger(__name__)


def mistakes(comparison: Comparison, thumbnails: Thumbnails) -> Element | None:
    split = comparison.split
    setting = next((s for s in comparison.settings if have_predictions(s.finished, split)), None)
    if setting is None:
        return None
    try:
        predictions = Predictions.pooled(setting.finished, split)
    except StorageError as error:
        log.warning("The report shows no predictions of %s: %s.", setting.name, error)
        return None
    rows = "out-of-fold" if setting.has_folds and split == "test" else split
    seeds = len({run.seed for run in setting.finished})
    caption = f"On {len(predictions.table):,} {rows} samples, with the chosen weights"
    caption += f", averaged over {seeds} seeds." if seeds > 1 else "."
    if predictions.classes:
        parts = _classes(predictions, partial(thumbnails, setting.finished[0], split))
    else:
        count = min(len(predictions.targets), _MOST_TARGETS)
        parts = [part for place in range(count) for part in _amounts(predictions, place)]
        if count < len(predictions.targets):
            caption += f" These are the first {count} of {len(predictions.targets)} targets."
    heading = f"Predictions of {comparison.label(setting)}"
    return block(heading, f"{caption} Rows are counted from 0.", tag("div.pair", *parts))


def _amounts(predictions: Predictions, place: int) -> list[Element]:
    name, rows = predictions.targets[place], predictions.table
    truth, predicted = rows[name].to_numpy(), rows[predictions.predicted[place]].to_numpy()
    known = np.flatnonzero(np.isfinite(truth) & np.isfinite(predicted))
    errors = predicted - truth
    worst = known[np.argsort(-np.abs(errors[known]), kind="stable")[:_WORST]]
    some = np.random.default_rng(0).permutation(known)[:_MOST_POINTS]
    scale = Scale.over(value for each in (truth, predicted) for value in each[[*some, *worst]])
    plot = Plot(scale, scale, 380, 330)
    diagonal = tag("polyline.zero", points=plot.points(*[(scale.low, scale.high)] * 2))

    def dots(kind: str, chosen: NDArray[Any], radius: float) -> Element:
        places = (plot.at(truth[row], predicted[row]) for row in chosen)
        return tag(f"g.{kind}", *(tag("circle", cx=x, cy=y, r=radius) for x, y in places))

    cloud = dots("cloud.c0", some, 3 if len(some) < 400 else 2)
    title = f"Predicted {name}" + (
        f" ({len(some):,} of the samples)" if len(some) < len(known) else ""
    )
    chart = plot.draw([diagonal, cloud, dots("ring.worse", worst, 4)], title, f"true {name}")
    digits = Digits.for_spreads(Spread(truth[row], abs(errors[row])) for row in worst)
    columns = [
        *_keys(predictions, worst),
        Column("true", [digits(truth[row]) for row in worst], True),
        Column("predicted", [digits(predicted[row]) for row in worst], True),
        Column("error", [digits(errors[row], "+") for row in worst], True),
    ]
    return [chart, tag("figure.worst", tag("figcaption", "Worst samples (ringed)"), table(columns))]


def _classes(
    predictions: Predictions, pictures: Callable[[Sequence[int]], list[bytes]]
) -> list[Element]:
    rows, classes = predictions.table, predictions.classes
    truth, predicted = (
        pd.Index(classes).get_indexer(rows[name])
        for name in (*predictions.targets, *predictions.predicted)
    )
    known = np.flatnonzero((truth >= 0) & (predicted >= 0))
    counts = np.zeros((len(classes), len(classes)), int)  # (true, predicted)
    np.add.at(counts, (truth[known], predicted[known]), 1)
    probabilities = rows[predictions.probabilities].to_numpy()
    wrong = known[truth[known] != predicted[known]]
    worst = wrong[np.argsort(-probabilities[wrong, predicted[wrong]], kind="stable")[:_WORST]]
    if not len(worst):
        return [_confusion(counts, classes)]
    heading = tag(
        "figcaption", f"Worst samples: the most confident of {counted(len(wrong), 'mistake')}"
    )
    chances = [f"{probabilities[row, predicted[row]]:.1%}" for row in worst]
    true, said = ([classes[each[row]] for row in worst] for each in (truth, predicted))
    listed = table(
        [
            *_keys(predictions, worst),
            Column("true", true),
            Column("predicted", said),
            Column("confidence", chances, True),
        ]
    )
    parts = [_confusion(counts, classes), tag("figure.worst", heading, listed)]
    numbers = rows.iloc[worst, 0].tolist()
    cards = [
        tag(
            "div",
            tag(
                "img", src=f"data:image/jpeg;base64,{b64encode(jpeg).decode()}", alt=f"row {number}"
            ),
            tag("b", label),
            f"taken for {other}",
        )
        for jpeg, number, label, other in zip(pictures(numbers), numbers, true, said, strict=False)
    ]
    return [*parts, tag("div.gallery", *cards)] if cards else parts


def _confusion(counts: NDArray[Any], classes: Sequence[str]) -> Element:
    """Shaded by the share of the true class, so that rare classes show too."""
    errors = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES])
    head = tag(
        "tr", tag("th"), *(tag("th", tag("span", classes[n]), title=classes[n]) for n in shown)
    )
    lines = []
    for true in shown:
        cells = []
        for predicted in shown:
            count = counts[true, predicted]
            share = count / max(counts[true].sum(), 1)
            cells.append(
                tag(
                    ("td.hit" if true == predicted else "td.miss") + (".dark" * int(share > 0.55)),
                    f"{count:,}" if count else "",
                    style=f"--share:{share**0.6:.0%}",
                    title=f"{share:.1%} of {classes[true]} taken for {classes[predicted]}",
                )
            )
        lines.append(tag("tr", tag("th", classes[true], title=classes[true]), *cells))
    title = "Confusion matrix: true classes down, predicted across"
    if len(shown) < len(classes):
        title += f" (the {len(shown)} most confused of {len(classes):,})"
    is_crowded, has_words = len(shown) > 5, any(len(classes[n]) > 3 for n in shown)
    kinds = ".crowded" * is_crowded + ".upright" * (is_crowded and has_words)
    matrix = tag(f"table.confusion{kinds}", head, *lines)
    return tag("figure.matrix", tag("figcaption", title), tag("div.scroll", matrix))


def _keys(predictions: Predictions, chosen: NDArray[Any]) -> list[Column]:
    rows = predictions.table.iloc[chosen]
    return [Column(key, [str(value) for value in rows[key]]) for key in predictions.keys]
