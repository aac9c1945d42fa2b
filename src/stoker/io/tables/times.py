"""Times of day and durations in their common spellings, as seconds."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.io.keys import NUMBER
from stoker.io.tables.cells import Cells, Floats
from stoker.io.tables.dates import PERIODS, date_parts

_MINUTE, _HOUR = 60.0, 3600.0
_UNITS = {
    name: seconds
    for seconds, names in {
        1e-9: "ns nanosecond",
        1e-6: "us μs microsecond",
        1e-3: "ms msec millisecond",
        1.0: "s sec sek second sekunde seconde segundo 秒",
        _MINUTE: "m mn min minute minuto 分 分钟",
        _HOUR: "h hr hour std stunde heure hora 時間 小时",
        PERIODS["day"]: "d day tag tage jour día 日 天",
        PERIODS["week"]: "w wk week woche semaine semana",
    }.items()
    for word in names.split()
    for name in ((word, f"{word}s", f"{word}n") if len(word) > 1 else (word,))
}
_HOW_MANY = r"[0-9]{1,15}(?:[.,][0-9]+)?"
_SIXTY = r"[0-5][0-9]"
_WITH_UNIT = rf"({_HOW_MANY}) ?([^\W\d_]+)\.?(?:,? and |[,:]? ?)"
_IN_UNITS = re.compile(rf"(?:{_WITH_UNIT})+")
_ISO = re.compile(rf"p((?:{_HOW_MANY}[wd])*)(?:t((?:{_HOW_MANY}[hms])+))?")
_HOURS_AND_MINUTES = re.compile(rf"(?<=[0-9])( ?h ?{_SIXTY})$")  # 1h30
_STOPWATCH = re.compile(
    rf"(?:(?P<days>[0-9]{{1,9}})(?: ?(?:days?|d),? \+?|[.: ](?=[0-9]+:..:)))?"
    rf"(?P<first>[0-9]{{1,9}}):(?P<next>{_SIXTY})(?::(?P<last>{_SIXTY}))?(?P<part>[.,][0-9]+)?"
)
_MORNING, _AFTERNOON = r"a\.? ?m\.?|午前|上午|오전", r"p\.? ?m\.?|午後|下午|오후"
_CLOCK = re.compile(
    rf"(?:(?P<before>{_MORNING}|{_AFTERNOON}) ?|t)?(?P<hour>[0-9][0-9]?)"
    rf"(?:(?:[:.時时点시]| ?h) ?(?:(?P<minute>{_SIXTY})[分분]?"
    rf"(?:[:.](?P<second>{_SIXTY}(?:[.,][0-9]+)?))?)?)?"
    rf" ?(?:(?P<after>{_MORNING}|{_AFTERNOON})|uhr|hrs?|h)?"
    r" ?(?P<zone>z|utc|gmt|[+-][0-9]{2}(?::?[0-9]{2})?)?"
)
_NAMED_TIMES = {"noon": "12:00", "midnight": "0:00"}
_DURATION_NAME = re.compile(
    r"(?i)durat|dauer|elapsed|length|runtime|wait|delay|(\b|_)(lap|pace)(\b|_)"
)
_FEWEST = 20  # distinct values, below which 1:10 may be a ratio and "3 days" a category


class Span(NamedTuple):
    seconds: float
    form: Literal["pair", "triple", "stated"]  # 3:45, which is taken as hours; 1:03:45; any other


def clock_role(name: str, texts: Sequence[str]) -> Literal["time", "duration"] | None:
    """What most of these distinct texts are, if either."""
    texts = [_normal(text) for text in texts]
    spans = [span for text in texts if (span := _span(text))]
    # Digits and points alone are more often a code or a version.
    times = [text for text in texts if re.search(r"[^\d.]", text) and _time(text) is not None]
    if max(len(spans), len(times)) < max(0.8 * len(texts), 1):
        return None
    is_plain = any(re.search(r"^0\d:|:\d\d:|\d ?[ap]\.?m|^pt?\d", text) for text in texts)
    if len(texts) <= _FEWEST and not is_plain:
        return None
    if {unit for text in texts for _, unit in re.findall(_WITH_UNIT, text)} & {*_UNITS} == {"m"}:
        return None  # metres, or millions
    if len(times) > len(spans):
        return "time"
    # A stopwatch leaves out the hour, and pads neither it nor the minutes. A clock is regular.
    forms = {span.form for span in spans}
    is_regular = len(forms) == 1 or all(re.match(r"\d\d:", text) for text in times)
    are_hours = not any(re.search(r"\d ?h\d\d$|:", text) for text in times)
    is_time = len(times) == len(spans) and is_regular and not are_hours
    return "time" if is_time and not _DURATION_NAME.search(name) else "duration"


def time_parts(seconds: Any) -> dict[str, Any]:
    """The time since midnight, and its point on a circle, so that 23:59 lies beside 0:00."""
    cycles = date_parts(seconds)
    return {"clock": seconds} | {part: cycles[part] for part in ("day sine", "day cosine")}


def time_unit(cells: Cells) -> str:
    """What the column's plain numbers are: 1430 `hhmm`, 14.5 `hours`, or 0.604 of a `day`."""
    values, words = cells.parsed
    numbers = values[np.isfinite(values)]
    if words.any() or not len(numbers) or numbers.max() <= 1:
        return "day"  # as a spreadsheet holds a time
    if numbers.max() > 24:
        return "hhmm"
    minutes = np.unique((numbers % 1 * 100).round(6))
    if len(minutes) > 3 and minutes.max() < 60 and (minutes % 1 == 0).all():
        return "h.mm"
    return "hours"


def read_times(cells: Cells, unit: str) -> Floats:
    """Seconds since midnight on the clock as it is written, NaN for gaps."""
    levels, zones = cells.levels(gap_words=True), set()
    seconds = np.full(len(levels.keys) + 1, np.nan)
    for level, text in enumerate(map(_normal, levels.spellings)):
        if re.fullmatch(NUMBER, text):
            found = _counted_time(float(text), "seconds" if _holds_seconds(cells) else unit)
        elif (found := _time(text)) is not None and (match := _CLOCK.fullmatch(text)):
            zones.add(re.sub(r"[a-z:0]|[+-][0:]+$", "", match["zone"] or ""))
        if found is None:
            raise cells.not_a(levels.first(level), "a time of day such as 14:30 or 2:30 PM")
        seconds[level] = found
    if len(zones) > 1:
        note = f"The times of {cells.name!r} in {cells.source} have several offsets from UTC."
        cells.column.table.note(f"{note} Each is read as its own clock shows it.")
    return seconds[levels.codes]


def duration_unit(cells: Cells) -> str:
    """What the column shows 3:45 to be: `m:ss`, `h:mm` for want of anything else, or ""."""
    texts = [*map(_normal, cells.levels(gap_words=True).spellings)]
    spans = [*filter(None, map(_span, texts))]
    pairs = [abs(span.seconds) for span in spans if span.form == "pair"]
    triples = [abs(span.seconds) for span in spans if span.form == "triple"]
    if not pairs:
        return ""
    if any(re.fullmatch(r"-?\d+:\d\d[.,]\d+", text) for text in texts):
        return "m:ss"  # beside 3:45.2
    if triples and min(triples) >= _HOUR and max(pairs) < 60 * _HOUR:
        return "m:ss"  # 59:30, and then 1:02:03
    return "h:mm" if len(pairs) == len(spans) else ""


def read_durations(cells: Cells, unit: str) -> Floats:
    """Seconds, NaN for gaps. `unit` is training's `duration_unit`."""
    if _holds_seconds(cells) and not cells.parsed[1].any() and unit != "h:mm":
        return cells.numbers()
    levels = cells.levels(gap_words=True)
    seconds, pair = np.full(len(levels.keys) + 1, np.nan), unit
    for level, text in enumerate(map(_normal, levels.spellings)):
        span = _span(text)
        if re.fullmatch(NUMBER, text) and (_holds_seconds(cells) or float(text) == 0):
            span = Span(float(text), "stated")
        if span is None:
            what = "a duration such as 1:30:00 or 90 min"
            raise cells.not_a(levels.first(level), what + " (it has no unit)" * text.isdigit())
        if span.form == "pair" and not pair and (pair := duration_unit(cells)) != "m:ss":
            raise cells.error(
                levels.first(level),
                "is ambiguous: it may be hours and minutes, or minutes and seconds. Write all as "
                "hours:minutes:seconds.",
            )
        # A spreadsheet turns 3:45 into 03:45:00, but seconds show another meaning.
        if unit == "h:mm" and span.seconds % _MINUTE:
            raise cells.error(
                levels.first(level),
                "has seconds, where training's durations were like 3:45, and were taken for hours "
                "and minutes. Write it as those were, or train on hours:minutes:seconds.",
            )
        seconds[level] = span.seconds / (60 if span.form == "pair" and pair == "m:ss" else 1)
    return seconds[levels.codes]


def _holds_seconds(cells: Cells) -> bool:
    return cells.column.table.holds_durations(cells.name)


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().replace("−", "-").split())


def _amount(text: str | None) -> float:
    return float((text or "0").replace(",", "."))


def _time(text: str) -> float | None:
    if not (match := _CLOCK.fullmatch(_NAMED_TIMES.get(text, text))):
        return None
    hour, half = int(match["hour"]), match["before"] or match["after"]
    is_range = (match["zone"] or "").startswith("-") and not match["second"]  # 8:00-10:00
    if is_range or (match["zone"] and not match["minute"]) or (half and hour > 12):
        return None
    if half:
        hour = hour % 12 + 12 * bool(re.fullmatch(_AFTERNOON, half))
    seconds = hour * _HOUR + _amount(match["minute"]) * _MINUTE + _amount(match["second"])
    return seconds if seconds <= PERIODS["day"] else None


def _counted_time(number: float, unit: str) -> float | None:
    if unit in ("hhmm", "h.mm"):
        hours, minutes = divmod(round(number * (100 if unit == "h.mm" else 1), 6), 100)
        seconds = hours * _HOUR + minutes * _MINUTE if minutes < 60 else -1
    else:
        seconds = round(number * {"day": PERIODS["day"], "hours": _HOUR, "seconds": 1}[unit], 3)
    return seconds if 0 <= seconds <= PERIODS["day"] else None


def _span(text: str) -> Span | None:
    sign = -1 if text.startswith("-") else 1
    text = text[text.startswith(("-", "+")) :]
    if match := _STOPWATCH.fullmatch(text):
        days, first, then, last, part = map(_amount, match.groups())
        if match["part"] and not match["last"]:  # 1:23.4
            return Span(sign * (first * _MINUTE + then + part), "stated")
        clock = first * _HOUR + then * _MINUTE + last + part
        if match["days"]:  # Python and pandas count -1 day and 23 hours as an hour before
            is_floored = "," in text.partition(":")[0] or "+" in text
            return Span(sign * days * PERIODS["day"] + clock * (is_floored or sign), "stated")
        return Span(sign * clock, "triple" if match["last"] else "pair")
    if iso := _ISO.fullmatch(text):
        text = iso[1] + (iso[2] or "")
    text = _HOURS_AND_MINUTES.sub(r"\1m", text)
    if not _IN_UNITS.fullmatch(text):
        return None
    amounts = re.findall(_WITH_UNIT, text)
    if not all(unit in _UNITS and not re.fullmatch(r"[1-9]\d*,\d{3}", n) for n, unit in amounts):
        return None  # 1,200 min may be a thousand times more
    return Span(sign * sum(_amount(n) * _UNITS[unit] for n, unit in amounts), "stated")
