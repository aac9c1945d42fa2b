"""The report's look at the leading setting's predictions, and at the worst of them."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stoker.report.charts import (
    Plot,
    Scale,
    block,
    table,
    tag,
)
from stoker.report.classes import curves, leading_predictions
from stoker.report.comparison import Comparison
from stoker.report.formats import Column, Digits, counted
from stoker.report.statistics import Spread
from stoker.runs.listing import Run
from stoker.runs.predictions import Predictions
from stoker.runs.rescoring import Outcomes

Thumbnails = Callable[[Run, str, Sequence[int]], list[bytes]]
"""A JPEG for each of these rows of a split, where its samples are pictures."""
Caption = Callable[[Run, str], str]
"""For the pictures that a run has drawn of a split."""
_WORST = 10
_MOST_POINTS = 2000
_MOST_TARGETS = 4
_MOST_CLASSES = 16
_TYPES = {".jpg": "image/jpeg", ".svg": "image/svg+xml"}


def mistakes(comparison: Comparison, thumbnails: Thumbnails) -> Element | None:
    split = comparison.split
    if not (found := leading_predictions(comparison, warn=True)):
        return None
    setting, predictions = found
    rows = "out-of-fold" if setting.has_folds and split == "test" else split
    seeds = len({run.seed for run in setting.finished})
    caption = f"On {len(predictions.table):,} {rows} samples, with the chosen weights"
    caption += f", averaged over {seeds} seeds." if seeds > 1 else "."
    if predictions.has_tags:
        parts = [_tags(predictions)]
    elif predictions.classes:
        parts = _classes(predictions, partial(thumbnails, setting.finished[0], split))
    else:
        count = min(len(predictions.targets), _MOST_TARGETS)
        parts = [part for place in range(count) for part in _amounts(predictions, place)]
        if count < len(predictions.targets):
            caption += f" These are the first {count} of {len(predictions.targets)} targets."
    parts += curves(Outcomes.of(predictions, setting.positive))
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


def _tags(predictions: Predictions) -> Element:
    truth, said = (  # (samples, tags)
        predictions.table[names].astype(str).isin(["1", "1.0"]).to_numpy()
        for names in (predictions.targets, predictions.predicted)
    )
    hits, true, found = (truth & said).sum(0), truth.sum(0), said.sum(0)
    wholes = {"precision": found, "recall": true, "f1": (true + found) / 2}
    columns = [Column("tag", predictions.classes), Column("samples", [*map(str, true)], True)]
    for name, whole in wholes.items():
        shares = [f"{a / b:.3f}" if b else "" for a, b in zip(hits, whole, strict=True)]
        columns.append(Column(name, shares, True))
    return tag("figure.worst", tag("figcaption", "Each tag"), table(columns))


def _classes(
    predictions: Predictions, jpegs: Callable[[Sequence[int]], list[bytes]]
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
        tag("div", _image(jpeg, ".jpg", f"row {number}"), tag("b", label), f"taken for {other}")
        for jpeg, number, label, other in zip(jpegs(numbers), numbers, true, said, strict=False)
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


def pictures(comparison: Comparison, caption: Caption) -> Element | None:
    """Those of the leading setting that has any."""
    split = comparison.split
    for setting in comparison.settings:
        if drawn := [file for run in setting.finished[:1] for file in run.folder.pictures(split)]:
            heading = f"Predictions of {comparison.label(setting)}"
            images = (_image(file.read_bytes(), file.suffix, file.stem) for file in drawn)
            return block(
                heading, caption(setting.finished[0], split), tag("div.gallery.large", *images)
            )
    return None


def _image(content: bytes, suffix: str, alt: str) -> Element:
    """As an image, an SVG can run no script, whoever wrote it."""
    return tag("img", src=f"data:{_TYPES[suffix]};base64,{b64encode(content).decode()}", alt=alt)
