"""Scales with round ticks, and the frame of a chart."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from xml.etree.ElementTree import Element

from stoker.report.page.markup import tag

_LEFT, _TOP, _RIGHT, _BOTTOM = 54, 8, 14, 38
_PADDING = 0.04
_LOG_RATIO = 30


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
