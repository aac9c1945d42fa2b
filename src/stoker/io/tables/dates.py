"""Dates in their common spellings, and the trend and cycles that a model sees of them."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.io.tables import TextTable
from stoker.io.tables.cells import Cells, Column, Floats

_DAY = 86_400.0
PERIODS = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}

_MONTHS = (
    *("january januar jänner janvier enero", "february februar février febrero"),
    *("march märz mrz mars marzo", "april avril abril", "may mai mayo", "june juni juin junio"),
    *("july juli juillet julio", "august août agosto", "september septembre septiembre"),
    *("october oktober octobre octubre", "november novembre noviembre"),
    "december dezember décembre diciembre",
)
# Dates as counts: the lowest and highest that are believed, seconds a unit, and the count in 1970.
_COUNTS = (
    (10_000, 80_000, _DAY, 25_569),  # a spreadsheet's serials, from 1927 to 2119
    (1e8, 4.1e9, 1.0, 0),
    (1e11, 4.1e12, 1e-3, 0),
)
_TIME = (
    r"(?:(?:t|[,:]?\s*|\s+at\s+)(?<!\d)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[ap]m)?\s*(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<ahead>\d\d):?(?P<and>\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|[a-zé]{2,10}(?:,|\.,?))\s+)?"
_NAME = r"(?P<name>[a-zäéû]{3,10})"
_SPELLINGS = tuple(
    _WEEKDAY + date + _TIME
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<year>\d{4})[年년] ?(?P<month>\d\d?)[月월] ?(?P<day>\d\d?)[日일]",
        r"(?P<month>\d\d)/(?P<year>(?:19|20)\d\d)",
        r"(?P<first>\d\d?)(?:[-/]|(?P<dot>\.) ?)(?P<next>\d\d?)[-/.] ?(?P<year>\d{4})",
        r"(?P<first>\d\d)(?P<dot>\.)(?P<next>\d\d)\.(?P<year>\d\d)",
        r"(?P<first>\d\d?)/(?P<next>\d\d?)/(?P<year>\d\d)",
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?" + _NAME + r"[.,]?[-/ ]?(?P<year>\d{4}|\d\d)",
        _NAME + r"\.?[- ](?:(?P<day>\d\d?)(?:st|nd|rd|th)?,? )?(?P<year>\d{4})",
    )
)
_SHORT_YEAR = re.compile(r"\d\d-\d\d-\d\d")  # the year may stand at either end
_EITHER_CENTURY = range(30, 69)  # spreadsheets and POSIX disagree on these years
_OFFSET = (
    r"(?i)(\d:\d\d[\d:.,]*|^\d{4}-\d\d-\d\d[t ]\d\d)\s*([ap]m)?\s*"
    r"(z|utc|gmt|(utc|gmt)?[+-]\d\d:?(\d\d)?)$"
)
_SINCE_1970 = r"^\d{9,}([.,]\d*)?$|^\d(\.\d+)?[eE]\+?\d+$"
_DAY_AND_MONTH = r"^\D*\d\d?[-/.] ?\d\d?[-/.]"


def looks_like_date(text: str) -> bool:
    if re.fullmatch(r"\d{4}-\d\d", text) and int(text[2:4]) + 1 == int(text[5:]):
        return False  # the season 2011-12
    spelled = text.replace("-", "/") if _SHORT_YEAR.fullmatch(text) else text
    return any(_moment(_fields(spelled), day_first) is not None for day_first in (True, False))


def counted_seconds(counts: Floats) -> Floats:
    """From spreadsheet serials, or seconds or milliseconds since 1970. NaN for other numbers."""
    seconds = np.full(len(counts), np.nan)
    for lowest, highest, unit, start in _COUNTS:
        fits = (lowest <= counts) & (counts < highest)
        seconds[fits] = ((counts[fits] - start) * unit).round(3)
    return seconds


def find_day_first(cells: Cells) -> bool | None:
    """Whether 01/02/2024 is in February, as the column shows. None if it has no such spelling."""
    if not pa.types.is_string(cells.values.type):
        return None
    fields = map(_fields, _with_day_and_month(cells.values))
    spelled = next((each for each in fields if "first" in each), None)
    order = None if spelled is None else _order_of(cells.column)
    # Points put the day first wherever they are used, and say nothing of another file's slashes.
    return None if order and spelled and "dot" in spelled else order


def shared_offset(cells: Cells, trained: bool | None = None) -> bool | None:
    """Whether the times have an offset from UTC. All must agree, also with those `trained` on.

    None if there are only gaps and counts since 1970, which programs write for either kind.
    """
    text = cells.text(gap_words=True) if not pa.types.is_temporal(cells.values.type) else None
    if text is None:
        is_aware = getattr(cells.values.type, "tz", None) is not None
        flags = pc.if_else(cells.values.is_valid(), is_aware, None)
    else:
        is_count = pc.match_substring_regex(text, _SINCE_1970)
        flags = pc.if_else(is_count, None, pc.match_substring_regex(text, _OFFSET))
    firsts = {flag: cell for flag in (True, False) if (cell := pc.index(flags, flag).as_py()) >= 0}
    usual = min(firsts, key=firsts.__getitem__, default=None) if trained is None else trained
    if (not usual) in firsts:
        others = "the times above it have" if trained is None else "training's times had"
        raise cells.error(
            firsts[not usual],
            f"has {'no' if usual else 'an'} offset from UTC, where {others} "
            f"{'one' if usual else 'none'}, so they may be hours apart. Write all with an offset, "
            "such as +09:00 or Z, or all in one local time.",
        )
    return usual


def read_seconds(cells: Cells, day_first: bool | None) -> Floats:
    """Seconds since 1970, NaN for gaps. Times with an offset become UTC.

    `day_first` is the order in training, which serves where the column shows none of its own.
    """
    if (seconds := _iso_seconds(cells)) is not None:
        return seconds
    numbers, words = cells.parsed
    seconds = counted_seconds(numbers)
    spelled = np.flatnonzero(words | (np.isnan(seconds) & ~np.isnan(numbers)))
    if len(spelled):
        rows = np.asarray(cells.rows)[spelled]
        seconds[spelled] = _spelled_seconds(
            Cells(cells.column, cells.values.take(spelled), rows), day_first
        )
    return seconds


def read_moments(cells: Cells) -> Floats:
    """Numbers that put the rows in order of time, from dates or from any numbers."""
    values, words = cells.parsed
    if words.sum() <= np.isfinite(values).sum():
        return cells.numbers()
    shared_offset(cells)
    return read_seconds(cells, None)


def date_parts(seconds: Any) -> dict[str, Any]:
    """The trend, and each cycle as a point on a circle, so that December lies beside January."""
    parts = {"trend": seconds}
    for cycle, period in PERIODS.items():
        angle = seconds % period * (2 * np.pi / period)
        parts[f"{cycle} sine"], parts[f"{cycle} cosine"] = np.sin(angle), np.cos(angle)
    return parts


def _spelled_seconds(cells: Cells, trained_order: bool | None) -> Floats:
    levels = cells.levels(gap_words=True)
    shown, moments = cache(lambda: _order_of(cells.column)), []
    for level, text in enumerate(levels.spellings):
        fields = _fields(text)
        order = shown() if "first" in fields else None
        if "first" in fields and order is None and int(fields["first"]) != int(fields["next"]):
            order = _assumed_order(cells, "dot" in fields, trained_order)
            if order is None and _moment(fields, day_first=True) is not None:
                raise cells.error(
                    levels.first(level),
                    "is ambiguous: no other date shows whether the day or the month comes first. "
                    "Write dates as year-month-day, or train with data.day_first.",
                )
        if (moment := _moment(fields, bool(order))) is None:
            which = {None: "", True: " with the day first", False: " with the month first"}[order]
            which = " with a year of four digits" if _SHORT_YEAR.fullmatch(text) else which
            raise cells.not_a(levels.first(level), f"a date{which}")
        if int(year := fields["year"]) in _EITHER_CENTURY:
            raise cells.error(
                levels.first(level),
                f"is ambiguous: it may be in 19{year} or 20{year}. Write years with four digits.",
            )
        moments.append(moment)
    return np.array([*moments, np.nan])[levels.codes]


def _order_of(column: Column) -> bool | None:
    """As the column shows it or else, where the config is silent, the file's other columns do."""
    own, table = column.settled(_shown_order), column.table
    if own is not None or column.conventions.day_first is not None:
        return own
    names = table.names if isinstance(table, TextTable) else []  # a frame may have many writers
    # Points say nothing of slashes.
    starts = ([cell for cell in table.first_cells(name) if "/" in cell] for name in names)
    orders = {_shown_order(pa.array(cells)) for cells in starts if cells} - {None}
    has_slashes = any("/" in cell for cell in table.first_cells(column.name))
    return orders.pop() if len(orders) == 1 and has_slashes else None


def _assumed_order(cells: Cells, has_points: bool, trained_order: bool | None) -> bool | None:
    if (given := cells.column.conventions.day_first) is not None:
        return given
    if has_points:
        return None if trained_order is False else True
    if trained_order is not None:
        cells.column.table.note(
            f"The dates of {cells.name!r} in {cells.source} could be read either way, and are read "
            f"with the {'day' if trained_order else 'month'} first, as in training."
        )
    return trained_order


def _shown_order(texts: pa.Array) -> bool | None:
    for fields in map(_fields, _with_day_and_month(texts)):
        if "first" in fields and (int(fields["first"]) > 12) != (int(fields["next"]) > 12):
            return int(fields["first"]) > 12
    return None


def _with_day_and_month(texts: pa.Array) -> Iterator[str]:
    return map(str, texts.filter(pc.match_substring_regex(texts, _DAY_AND_MONTH)).unique())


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
    text = " ".join(text.lower().split())  # phones put a narrow space before AM
    for spelling in _SPELLINGS:
        if match := re.fullmatch(spelling, text, re.ASCII):
            return {name: value for name, value in match.groupdict().items() if value}
    return {}


def _moment(written: dict[str, str], day_first: bool) -> float | None:
    if not (fields := dict(written)):
        return None
    if "first" in fields:
        day, month = ("first", "next") if day_first else ("next", "first")
        fields |= {"day": fields[day], "month": fields[month]}
    elif "name" in fields:
        months = [i for i, names in enumerate(_MONTHS, 1) if f" {fields['name']}" in f" {names}"]
        fields["month"] = str(months[0] if len(months) == 1 else 0)
    year, hour = int(fields["year"]), int(fields.get("hour", 0))
    if len(fields["year"]) == 2:
        year += 1900 if year >= _EITHER_CENTURY.stop else 2000
    if "half" in fields:
        hour = hour % 12 + 12 * (fields["half"] == "pm")
    date = year, int(fields["month"]), int(fields.get("day", 1))
    try:
        moment = datetime(*date, hour, int(fields.get("minute", 0)), tzinfo=UTC)
    except ValueError:
        return None
    offset = 3600 * int(fields.get("ahead", 0)) + 60 * int(fields.get("and", 0))
    offset *= -1 if fields.get("sign") == "-" else 1
    return moment.timestamp() + float(fields.get("second", "0").replace(",", ".")) - offset
