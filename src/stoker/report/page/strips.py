"""Each seed's or fold's score as a dot, and each difference from the baseline as a bar."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from stoker.report.comparison import Comparison
from stoker.report.numbers import brief
from stoker.report.page.axes import Scale
from stoker.report.page.markup import block, breakable, tag
from stoker.report.settings import Setting, by_unit
from stoker.report.statistics import CONFIDENCE, average
from stoker.report.verdicts import BETTER, WORSE

_MOST_SETTINGS = 20
_HEIGHT = 26
_MIDDLE = _HEIGHT // 2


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
        f"{split} {metric}": (
            scale,
            {each: _dots(values, scale, colours.get(each, "")) for each, values in scores.items()},
        )
    }
    if bars := _bars(comparison, list(scores)):
        panels[f"difference from the baseline, with its {CONFIDENCE:.0%} interval"] = bars
    rows = [
        tag(
            "tr",
            tag("td", *breakable(comparison.label(setting))),
            *(_strip(scale, marks.get(setting, [])) for scale, marks in panels.values()),
        )
        for setting in scores
    ]
    head = tag("tr", tag("th"), *(tag("th", heading) for heading in panels))
    foot = tag("tr", tag("td"), *(_axis(scale) for scale, _ in panels.values()))
    unit = "fold" if any(setting.has_folds for setting in scores) else "seed"
    caption = f"A dot is one {unit}, and the upright line is their mean."
    if len(comparison.settings) > _MOST_SETTINGS:
        caption += f" These are the first {_MOST_SETTINGS} settings."
    return block("Spread of the scores", caption, tag("table.strips", head, *rows, foot))


def _dots(values: Sequence[float], scale: Scale, colour: str) -> list[Element]:
    mean = _place(scale, average(values))
    dots = [
        tag(f"circle.dot.{colour}", tag("title", brief(v)), cx=_place(scale, v), cy=_MIDDLE, r=4)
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
    zero = _place(scale, 0)
    marks = {each: [tag("line.zero", x1=zero, x2=zero, y1=0, y2=_HEIGHT)] for each in settings}
    for setting, (interval, verdict) in tested.items():
        ends = interval.low, interval.high
        low, high, middle = (_place(scale, value) for value in (*ends, average(ends)))
        colour = verdict if verdict in (BETTER, WORSE) else ""
        marks[setting] += [
            tag(f"line.bar.{colour}", x1=low, x2=high, y1=_MIDDLE, y2=_MIDDLE),
            tag(f"circle.point.{colour}", cx=middle, cy=_MIDDLE, r=4),
        ]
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
