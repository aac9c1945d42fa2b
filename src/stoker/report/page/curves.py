"""Learning curves: each setting's mean over its runs, in a band from the lowest to the highest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from stoker.report.comparison import Comparison
from stoker.report.logs import Log
from stoker.report.page.axes import Plot, Scale
from stoker.report.page.markup import block, tag
from stoker.report.settings import Setting

_POINTS = 150
_START = 0.12
"""The share of training whose values may run off the chart, as they would flatten all the rest."""


@dataclass(frozen=True)
class Band:
    x: NDArray[Any]
    mean: NDArray[Any]
    low: NDArray[Any]
    high: NDArray[Any]


def learning_curves(
    comparison: Comparison, logs: Mapping[Setting, Sequence[Log]], colours: Mapping[Setting, str]
) -> Element | None:
    shown = {setting: logs[setting] for setting in colours}
    entries = [entry for each in shown.values() for log in each for entry in log["train"][-1:]]
    axis = "epoch" if all(entry.epoch for entry in entries) else "step"
    charts, drawn = [], set()
    for split, metric in dict.fromkeys(
        [("train", "loss"), ("valid", "loss"), ("valid", comparison.metric)]
    ):
        found = {setting: band_of(each, split, metric, axis) for setting, each in shown.items()}
        if bands := {setting: band for setting, band in found.items() if band}:
            drawn |= set(bands)
            marked = [(comparison.label(each), colours[each], band) for each, band in bands.items()]
            charts.append(_chart(marked, f"{split} {metric}", axis))
    if not charts:
        return None
    keys = [
        tag("span", tag(f"i.swatch.{colour}"), comparison.label(setting))
        for setting, colour in colours.items()
        if setting in drawn
    ]
    caption = "The line is the mean over runs, and the band reaches from the lowest to the highest."
    if len(shown) < len(comparison.settings):
        caption += f" These are {len(drawn)} of the {len(comparison.settings)} settings."
    return block("Learning curves", caption, tag("p.legend", *keys), tag("div.charts", *charts))


def band_of(logs: Sequence[Log], split: str, metric: str, axis: str) -> Band | None:
    """It ends when most runs have, since those that go on longest are not a fair sample."""
    traces = []
    for log in logs:
        pairs = [(getattr(e, axis), e.metrics.get(metric, math.nan)) for e in log[split]]
        if finite := sorted(pair for pair in pairs if all(map(math.isfinite, pair))):
            traces.append(np.array(finite).T)  # (2, points)
    if not traces:
        return None
    x = np.unique(np.concatenate([trace[0] for trace in traces]))
    x = x[np.unique(np.linspace(0, len(x) - 1, _POINTS).round().astype(int))]
    values = np.stack([np.interp(x, xs, ys, left=np.nan, right=np.nan) for xs, ys in traces])
    kept = 2 * np.isfinite(values).sum(axis=0) >= len(traces)
    if not kept.any():
        return None
    values = values[:, kept]  # (runs, points)
    return Band(x[kept], np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))


def _chart(bands: Sequence[tuple[str, str, Band]], title: str, axis: str) -> Element:
    settled = [
        value
        for _, _, band in bands
        for edge in (band.low, band.high)
        for value in edge[band.x >= _START * band.x[-1]]
    ]
    end = max(band.x[-1] for _, _, band in bands)
    plot = Plot(Scale(0, 1.02 * end or 1), Scale.over(settled, may_be_log=True))
    marks = []
    for label, colour, band in reversed(bands):  # the best on top
        outline = f"{plot.points(band.x, band.high)} {plot.points(band.x[::-1], band.low[::-1])}"
        x, y = plot.at(band.x[-1], band.mean[-1])
        marks.append(
            tag(
                f"g.curve.{colour}",
                tag("title", label),
                tag("polygon", points=outline),
                tag("polyline", points=plot.points(band.x, band.mean)),
                tag("circle.point", cx=x, cy=y, r=2),
            )
        )
    return plot.draw(marks, title + (" (log scale)" if plot.y.is_log else ""), axis)
