"""HTML and SVG as a tree, in which a string can only ever be text, and the charts made of it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from stoker.report.comparison import BETTER, WORSE, Comparison
from stoker.report.formats import Column, rounded
from stoker.report.settings import Setting, by_unit
from stoker.report.statistics import CONFIDENCE, average
from stoker.runs.metric_log import Log
from stoker.terminal import printable

Child = Element | str | None
K = TypeVar("K")
_LEFT, _TOP, _RIGHT, _BOTTOM = 54, 8, 14, 38
_PADDING = 0.04
_LOG_RATIO = 30
_MOST_SETTINGS = 20
_HEIGHT = 26
_MIDDLE = _HEIGHT // 2
_POINTS = 150
_MOST_CURVES = 24
_EVERY_RUNS = re.compile(r"loss|(lr|grad_norm)(/.*)?")
_START = 0.12
"""The share of training whose values may run off the chart, as they would flatten all the rest."""


def tag(name: str, /, *children: Child, **attributes: str | float | None) -> Element:
    """`tag("td.number", "1")` has the class `number`. In attributes, `_` stands for `-`."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes).strip() or None, **attributes}
    element = Element(name)
    for key, value in given.items():
        if value is not None:
            text = f"{value:.1f}" if isinstance(value, float) else printable(str(value))
            element.set(key.replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def breakable(text: str) -> list[Child]:
    """A long name may wrap between its overrides, or the parts of its path."""
    first, *rest = re.split(r"(?<=[,/])(?=[^\W\d])|(?<=/)(?=\w{8})", text)
    return [first, *(child for part in rest for child in (tag("wbr"), part))]


def block(heading: str, caption: str, *children: Child) -> Element:
    return tag("div.block", tag("h3", heading), tag("p.caption", caption), *children)


def legend(colours: Mapping[str, str]) -> Element:
    keys = (tag("span", tag(f"i.swatch.{colour}"), label) for label, colour in colours.items())
    return tag("p.legend", *keys)


def table(columns: Sequence[Column]) -> Element:
    kinds = [".number" if column.is_numeric else "" for column in columns]

    def row(name: str, cells: Iterable[str]) -> Element:
        return tag(
            "tr",
            *(tag(name + kind, *breakable(cell)) for kind, cell in zip(kinds, cells, strict=True)),
        )

    lines = zip(*(column.cells for column in columns), strict=True)
    head = tag("thead", row("th", (column.heading for column in columns)))
    return tag("div.scroll", tag("table", head, tag("tbody", *(row("td", each) for each in lines))))


def body_rows(made: Element) -> list[Element]:
    """Of a `table`, to mark up further."""
    return made.findall("./table/tbody/tr")


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def over(cls, values: Iterable[float], *, may_be_log: bool = False) -> Self:
        """With a little room around the finite values."""
        finite = [value for value in values if abs(value) < 1e300] or [0.0]
        low, high = min(finite), max(finite)
        if may_be_log and 0 < _LOG_RATIO * low < high:
            room = math.exp(_PADDING * (math.log(high) - math.log(low)))
            return cls(low / room, high * room, is_log=True)
        is_flat = high - low <= 1e-9 * abs(high)
        room = _PADDING * (abs(high) if is_flat else high - low) or 1.0
        return cls(low - room, high + room)

    def share(self, value: float) -> float:
        """0 at the low end and 1 at the high. What is far outside is kept where it can be drawn."""
        low, high = self.low, self.high
        if self.is_log:
            low, high, value = (math.log(max(each, 1e-300)) for each in (low, high, value))
        return min(max((value - low) / (high - low), -9.0), 10.0)

    def ticks(self, most: int = 6) -> dict[float, str]:
        if self.is_log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
            factors = (1, 3) if len(powers) <= 4 else (1,)
            values = [factor * 10.0**power for power in powers for factor in factors]
            values = [value for value in values if self.low <= value <= self.high]
            return {value: f"{value:g}" for value in values[:: 1 + len(values) // (most + 1)]}
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / most))
        step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= most)
        places = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return {place * step: _tick(place * step, step) for place in places}


@dataclass(frozen=True)
class Plot:
    x: Scale
    y: Scale
    width: int = 270
    height: int = 190
    """Of the area inside the axes."""

    def at(self, x: float, y: float) -> tuple[float, float]:
        return self.width * self.x.share(x), self.height * (1 - self.y.share(y))

    def points(self, xs: Iterable[float], ys: Iterable[float]) -> str:
        return " ".join("{:.1f},{:.1f}".format(*self.at(x, y)) for x, y in zip(xs, ys, strict=True))

    def draw(self, marks: Iterable[Element], title: str, x_label: str) -> Element:
        frame = []
        for value, text in self.y.ticks().items():
            y = self.at(self.x.low, value)[1]
            frame.append(tag("line.grid", x1=0, x2=self.width, y1=y, y2=y))
            frame.append(tag("text", text, x=-6, y=y + 4, text_anchor="end"))
        for value, text in self.x.ticks().items():
            x = self.at(value, self.y.low)[0]
            frame.append(tag("line.axis", x1=x, x2=x, y1=self.height, y2=self.height + 4))
            frame.append(tag("text", text, x=x, y=self.height + 17, text_anchor="middle"))
        frame.append(tag("line.axis", x1=0, x2=self.width, y1=self.height, y2=self.height))
        frame.append(
            tag("text", x_label, x=self.width / 2, y=self.height + 34, text_anchor="middle")
        )
        inside = tag("svg", *marks, width=self.width, height=self.height)  # which clips them
        box = f"{-_LEFT} {-_TOP} {_LEFT + self.width + _RIGHT} {_TOP + self.height + _BOTTOM}"
        chart = tag("svg.chart", *frame, inside, viewBox=box, role="img", aria_label=title)
        return tag("figure", tag("figcaption", title), chart)


def _tick(value: float, step: float) -> str:
    """With the digits that tell it from its neighbours."""
    if value == 0:
        return "0"
    power = math.floor(math.log10(step) + 1e-9)
    if not -5 <= power < 11:
        return f"{value:.{1 + math.floor(math.log10(abs(value)) + 1e-9) - power}g}"
    for least, size, ending in ((8, 1e9, "G"), (5.5, 1e6, "M"), (3.5, 1e3, "k")):
        if math.log10(step) >= least:
            return f"{value / size:.10g}{ending}"
    return f"{value:,.{max(0, -power)}f}"


def score_strips(comparison: Comparison, colours: Mapping[Setting, str]) -> Element | None:
    split, metric = comparison.split, comparison.metric
    scores = {
        setting: values
        for setting in comparison.leaders(_MOST_SETTINGS)
        if (values := by_unit(setting.scores(split, metric))) and all(map(math.isfinite, values))
    }
    if sum(map(len, scores.values())) < 2:
        return None
    scale = Scale.over(value for values in scores.values() for value in values)
    panels = {
        f"{split} {comparison.named(metric)}": (
            scale,
            {each: dots(values, scale, colours.get(each, "")) for each, values in scores.items()},
        )
    }
    if bars := _bars(comparison, list(scores)):
        panels[f"difference from the baseline, with its {CONFIDENCE:.0%} interval"] = bars
    unit = "fold" if any(setting.has_folds for setting in scores) else "seed"
    caption = f"A dot is one {unit}, and the upright line is their mean."
    if len(comparison.settings) > _MOST_SETTINGS:
        caption += f" These are the first {_MOST_SETTINGS} settings."
    labels = {setting: comparison.label(setting) for setting in scores}
    return block("Spread of the scores", caption, strips(labels, panels))


def strips(
    labels: Mapping[K, str], panels: Mapping[str, tuple[Scale, Mapping[K, Sequence[Element]]]]
) -> Element:
    """A row for each label, and under each heading its marks along one scale."""
    rows = [
        tag(
            "tr",
            tag("td", *breakable(label)),
            *(_strip(scale, marks.get(key, [])) for scale, marks in panels.values()),
        )
        for key, label in labels.items()
    ]
    head = tag("tr", tag("th"), *(tag("th", heading) for heading in panels))
    foot = tag("tr", tag("td"), *(_axis(scale) for scale, _ in panels.values()))
    return tag("table.strips", head, *rows, foot)


def zero_line(scale: Scale) -> Element:
    zero = _place(scale, 0)
    return tag("line.zero", x1=zero, x2=zero, y1=0, y2=_HEIGHT)


def bar(scale: Scale, low: float, middle: float, high: float, colour: str) -> list[Element]:
    hint = tag("title", f"{rounded(middle)} [{rounded(low)}, {rounded(high)}]")
    ends = {"x1": _place(scale, low), "x2": _place(scale, high)}
    return [
        tag(f"line.bar.{colour}", **ends, y1=_MIDDLE, y2=_MIDDLE),
        tag(f"circle.point.{colour}", hint, cx=_place(scale, middle), cy=_MIDDLE, r=4),
    ]


def dots(values: Sequence[float], scale: Scale, colour: str) -> list[Element]:
    mean = _place(scale, average(values))
    dots = [
        tag(f"circle.dot.{colour}", tag("title", rounded(v)), cx=_place(scale, v), cy=_MIDDLE, r=4)
        for v in values
    ]
    return [*dots, tag("line.mean", x1=mean, x2=mean, y1=4, y2=_HEIGHT - 4)]


def _bars(
    comparison: Comparison, settings: Sequence[Setting]
) -> tuple[Scale, dict[Setting, list[Element]]] | None:
    differences = {each: comparison.differences.get(each) for each in settings}
    tested = {each: (d.interval, d.verdict) for each, d in differences.items() if d and d.interval}
    if not tested:
        return None
    scale = Scale.over(
        [0, *(end for found, _ in tested.values() for end in (found.low, found.high))]
    )
    marks = {each: [zero_line(scale)] for each in settings}
    for setting, (interval, verdict) in tested.items():
        low, high = interval.low, interval.high
        colour = verdict if verdict in (BETTER, WORSE) else ""
        marks[setting] += bar(scale, low, average((low, high)), high, colour)
    return scale, marks


def _strip(scale: Scale, marks: Sequence[Element]) -> Element:
    places = [_place(scale, value) for value in scale.ticks()]
    grid = [tag("line.grid", x1=place, x2=place, y1=0, y2="100%") for place in places]
    return tag("td", tag("svg", *grid, *marks, height=_HEIGHT))


def _axis(scale: Scale) -> Element:
    labels = [
        tag("text", text, x=_place(scale, value), y=15, text_anchor="middle")
        for value, text in scale.ticks().items()
    ]
    return tag("td", tag("svg", *labels, height=20))


def _place(scale: Scale, value: float) -> str:
    return f"{scale.share(value):.2%}"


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
    usual = [("train", "loss"), ("valid", "loss"), ("valid", comparison.metric)]
    further = _further_curves([log for each in shown.values() for log in each], comparison.metric)
    for split, metric in dict.fromkeys([*usual, *further[:_MOST_CURVES]]):
        found = {setting: band_of(each, split, metric, axis) for setting, each in shown.items()}
        if bands := {setting: band for setting, band in found.items() if band}:
            drawn |= set(bands)
            marked = [(comparison.label(each), colours[each], band) for each, band in bands.items()]
            title = metric if split == "callback" else f"{split} {comparison.named(metric)}"
            charts.append(_chart(marked, title, axis))
    if not charts:
        return None
    keys = legend({comparison.label(each): colours[each] for each in colours if each in drawn})
    caption = "The line is the mean over runs, and the band reaches from the lowest to the highest."
    if len(shown) < len(comparison.settings):
        caption += f" These are {len(drawn)} of the {len(comparison.settings)} settings."
    if len(further) > _MOST_CURVES:
        caption += f" metrics.jsonl has {len(further) - _MOST_CURVES} more."
    return block("Learning curves", caption, keys, tag("div.charts", *charts))


def _further_curves(logs: Sequence[Log], metric: str) -> list[tuple[str, str]]:
    """The metric on the other validation sets, and what the task and the callbacks have logged."""
    splits = dict.fromkeys(split for log in logs for split in log)
    curves = [
        (each, metric) for each in splits if each not in ("train", "valid", "test", "callback")
    ]
    for split in ("callback", "train"):
        entries = (entry for log in logs for entry in log.get(split, ()))
        for name in dict.fromkeys(name for entry in entries for name in entry.metrics):
            if split == "callback" or not _EVERY_RUNS.fullmatch(name):
                curves.append((split, name))
    return curves


def band_of(logs: Sequence[Log], split: str, metric: str, axis: str) -> Band | None:
    """It ends when most runs have, since those that go on longest are not a fair sample."""
    traces = []
    for log in logs:
        pairs = [(getattr(e, axis), e.metrics.get(metric, math.nan)) for e in log.get(split, ())]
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
