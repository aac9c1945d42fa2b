"""Dates in their common spellings, and the trend and cycles that a model sees of them."""

import re
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from stoker.tasks.tabular.cells import Cells, Floats

_DAY = 86_400.0
PERIODS = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_TIME = (
    r"(?:(?:t|,?\s+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r"\s*(?P<half>[ap]m)?\s*(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<ahead>\d\d):?(?P<and>\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
_SPELLINGS = tuple(
    re.compile(_WEEKDAY + date + _TIME, re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<first>\d\d?)[-/.](?P<next>\d\d?)[-/.](?P<year>\d{4})",
        r"(?P<first>\d\d?)/(?P<next>\d\d?)/(?P<year>\d\d)",
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ](?P<name>[a-z]{3,9})[.,]?[-/ ](?P<year>\d{4}|\d\d)",
        r"(?P<name>[a-z]{3,9})\.?[- ](?:(?P<day>\d\d?)(?:st|nd|rd|th)?,? )?(?P<year>\d{4})",
    )
)


def looks_like_date(text: str) -> bool:
    return any(_moment(text, day_first) is not None for day_first in (True, False))


def find_day_first(cells: Cells) -> bool | None:
    """Whether 01/02/2024 is in February, as the other cells show. None if it never matters."""
    if not pa.types.is_string(cells.values.type) or _iso_seconds(cells) is not None:
        return None
    levels = cells.levels(gap_words=True)
    doubtful = None
    for level, text in enumerate(levels.spellings):
        if "first" not in (fields := _fields(text)):
            continue
        first, second = int(fields["first"]), int(fields["next"])
        if (first > 12) != (second > 12):
            return first > 12
        if first != second and first <= 12 and doubtful is None:
            doubtful = level
    if doubtful is not None:
        raise cells.error(
            levels.first(doubtful),
            "is ambiguous: no date in the column shows whether the day or the month comes first. "
            "Write dates as year-month-day.",
        )
    return None


def read_seconds(cells: Cells, day_first: bool | None) -> Floats:
    """Seconds since 1970, NaN for gaps. Times with an offset become UTC."""
    if (seconds := _iso_seconds(cells)) is not None:
        return seconds
    if day_first is None:
        day_first = find_day_first(cells)
    levels = cells.levels(gap_words=True)
    moments = [_moment(text, bool(day_first)) for text in levels.spellings]
    if None in moments:
        order = {None: "", True: " with the day first", False: " with the month first"}[day_first]
        raise cells.not_a(levels.first(moments.index(None)), f"a date{order}")
    return np.array([*moments, np.nan])[levels.codes]


def date_parts(seconds: Floats) -> dict[str, Floats]:
    """The trend, and each cycle as a point on a circle, so that December lies beside January."""
    parts = {"trend": seconds}
    for cycle, period in PERIODS.items():
        angle = seconds % period * (2 * np.pi / period)
        parts[f"{cycle} sine"], parts[f"{cycle} cosine"] = np.sin(angle), np.cos(angle)
    return parts


def _iso_seconds(cells: Cells) -> Floats | None:
    """The quick way, for typed columns and for text that is all ISO 8601."""
    values = cells.values if pa.types.is_temporal(cells.values.type) else cells.text(gap_words=True)
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            values[:64].cast(kind, safe=False)  # a cast that fails is slow, so fail on a few
            moments = values.cast(kind, safe=False)
        except pa.ArrowInvalid:
            continue
        microseconds = np.asarray(moments.cast(pa.int64()).cast(pa.float64(), safe=False))
        return np.asarray(microseconds / 1e6)
    return None


def _fields(text: str) -> dict[str, str]:
    for spelling in _SPELLINGS:
        if match := spelling.fullmatch(text.lower()):
            return {name: value for name, value in match.groupdict().items() if value}
    return {}


def _moment(text: str, day_first: bool) -> float | None:
    if not (fields := _fields(text)):
        return None
    if "first" in fields:
        day, month = ("first", "next") if day_first else ("next", "first")
        fields |= {"day": fields[day], "month": fields[month]}
    elif "name" in fields:
        months = (i for i, month in enumerate(_MONTHS, 1) if month.startswith(fields["name"]))
        fields["month"] = str(next(months, 0))
    year, hour = int(fields["year"]), int(fields.get("hour", 0))
    if len(fields["year"]) == 2:
        year += 1900 if year >= 69 else 2000  # as POSIX reads them
    if "half" in fields:
        hour = hour % 12 + 12 * (fields["half"] == "pm")
    date = year, int(fields["month"]), int(fields.get("day", 1))
    try:
        moment = datetime(*date, hour, int(fields.get("minute", 0)), tzinfo=UTC)
    except ValueError:
        return None
    offset = 3600 * int(fields.get("ahead", 0)) + 60 * int(fields.get("and", 0))
    offset *= -1 if fields.get("sign") == "-" else 1
    return moment.timestamp() + float(fields.get("second", 0)) - offset
