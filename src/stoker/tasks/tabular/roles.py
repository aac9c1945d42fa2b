"""What each of a table's columns holds, as its cells show."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.io.keys import CODE, NUMBER
from stoker.io.tables import Table, TextTable
from stoker.io.tables.cells import Cells, Column, Conventions, Floats, Levels
from stoker.io.tables.dates import (
    counted_seconds,
    looks_like_date,
)
from stoker.io.tables.numbers import marks_that_fit
from stoker.io.tables.times import clock_role
from stoker.tasks.tabular.formulas import look_like_formulas

Role = Literal["number", "category", "date", "time", "duration", "formula", "id", "text", "empty"]

_FEW = 20  # distinct values that make sense as categories, however they are spelled
_UNITS = 3  # as in "300 g" and "2 kg"
_EXAMINED = 500  # distinct values on which dates and formulas are recognised
# For numbers too far apart to be seen to count the rows, as in a sample of a larger table.
_FIRST_ROWS = 20_000
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|key)|id[\W_].*|index|idx|unnamed: 0)|.*[a-z]I[dD]")
_DATE_NAME = re.compile(
    r"(?i:(.*[\W_])?(date|datum|fecha|datetime|timestamp|dob|birthday)([\W_].*)?|.*_(at|on)"
    r"|.*(datum|birthdate))|.*[a-z](Date|At)"
)
# A number with signs around it that may or may not be readable: "< 0.5", "12*", '="12"'.
_DRESSED = re.compile(r"[-+−–(<>≤≥~≈='\"\s$€£¥]*\d+([.,'’\s]\d{3})*([.,，．]\d+)?[-)*'\"\s$€£¥%‰]*")
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?(?P<unit>[^\d\s.,][^\d]{0,11}[23]?)")


@dataclass(frozen=True)
class Finding:
    role: Role
    remark: str = ""  # what the user should know, where the role is a judgement


def infer_role(cells: Cells) -> Finding:
    """The column's role.

    Numbers with a stray word, and numbers in a spelling that cannot be read safely, are still
    `number`: reading them then stops at the cell, where `category` would train on nonsense.
    """
    if pa.types.is_temporal(cells.values.type):
        return Finding("date" if cells.values.null_count < len(cells) else "empty")
    if cells.column.table.holds_durations(cells.name):
        return Finding("duration" if cells.values.null_count < len(cells) else "empty")
    named_like_id = _ID_NAME.fullmatch(cells.name) is not None
    values, words = cells.parsed
    numbers = values[~np.isnan(values)]
    if not words.any():
        if len(numbers) == 0:
            return Finding("empty")
        if _DATE_NAME.fullmatch(cells.name) and _are_dates(numbers):
            return Finding("date", "is named like a date, and its numbers are read as dates")
        is_whole = (numbers == np.rint(numbers)).all()
        if are_merged_codes(cells) and (is_whole or len(np.unique(numbers)) <= _FEW):
            role = _infer_text(cells, cells.levels(gap_words=True), mostly_numbers=False).role
            remark = "has codes that differ only in their zeros, and is not read as numbers"
            return Finding("text" if role == "text" else "category", remark)
        if not (named_like_id and is_whole):
            is_code = is_whole and _has_leading_zeros(cells)
            return Finding(
                "number", "has leading zeros, as codes do, and is read as numbers" * bool(is_code)
            )
        if len(cells.levels().keys) == len(cells):  # as text, since floats would merge long ids
            return Finding("id")
        return Finding("number", "is named like an identifier, but repeats, and is read as numbers")

    levels = cells.levels(gap_words=True)
    if named_like_id and len(levels.keys) == len(cells):
        return Finding("id")
    word_count, distinct_words = int(words.sum()), len(np.unique(levels.codes[words]))
    distinct_numbers = len(levels.keys) - distinct_words
    spelled = [
        levels.spellings[code] for code in np.unique(levels.codes[words])[:_EXAMINED] if code >= 0
    ]
    if _most([looks_like_date(word) for word in spelled]) and _are_dates(numbers):
        return Finding("date")
    are_exponents = 2 * sum(CODE.fullmatch(k) is not None for k in levels.keys) > distinct_numbers
    if are_exponents or (levels.as_codes and any(re.search(r"^[A-Za-z]+\d", w) for w in spelled)):
        return _infer_text(cells, levels, mostly_numbers=False)
    # "1", "2", "3+" is a scale with a word at its end, and not a typo.
    scale = distinct_numbers <= _FEW // 2 and word_count >= max(3, 0.02 * len(cells))
    typo = len(numbers) >= 9 * word_count or distinct_words <= min(5, distinct_numbers - 1)
    measured = (
        len(numbers) > word_count
        and distinct_numbers > _FEW
        and (numbers != np.rint(numbers)).any()
    )
    if (typo and not scale) or measured:
        return Finding("number")
    return _infer_text(cells, levels, mostly_numbers=len(numbers) > word_count)


def are_merged_codes(cells: Cells) -> bool:
    """Whether different codes, such as 0117 and 117, would be one if they were read as numbers."""
    if not pa.types.is_string(cells.values.type):
        return False
    values = cells.parsed[0]
    if len(np.unique(values[:_EXAMINED])) > _EXAMINED // 5:  # many values: amounts, unless padded
        padded = cells.values.filter(pc.starts_with(cells.values, "0"))
        if not pc.any(pc.match_substring_regex(padded, r"^0\d+$")).as_py():
            return False
    is_number = ~np.isnan(values)
    count = len(np.unique(values[is_number]))
    if len(cells.values.filter(is_number).unique()) == count:  # each is spelled in one way
        return False
    levels = cells.levels()
    return levels.as_codes and len(np.unique(levels.codes[is_number])) > count


def first_roles(table: Table, names: list[str]) -> dict[str, Role]:
    """Judged on the first rows."""
    return {cells.name: infer_role(cells).role for cells in first_cells(table, names)}


def first_cells(table: Table, names: list[str]) -> Iterator[Cells]:
    for name, values in zip(names, next(table.blocks(names))[1], strict=True):
        first = values[:_FIRST_ROWS]
        yield Cells(Column(table, name, Conventions()), first, range(len(first)))


def looks_headerless(table: Table) -> bool:
    """Whether the names are data: some are numbers, and so are all above columns of numbers."""
    numeric = [name for name in table.names if marks_that_fit(name)]
    if not isinstance(table, TextTable) or not numeric:
        return False
    if len(numeric) > 2 and numeric == [str(place) for place in range(len(numeric))]:
        return False  # as pandas heads the columns of an array
    named = [n for n in table.names if n not in (*numeric, "?") and not n.startswith("Unnamed: ")]
    return not (named and {"number", "id"} & {*first_roles(table, named).values()})


def _infer_text(cells: Cells, levels: Levels, mostly_numbers: bool) -> Finding:
    counts, distinct = levels.counts, len(levels.keys)
    texts = levels.spellings[:: -(-distinct // _EXAMINED)]
    if _most([looks_like_date(text) for text in texts]):
        return Finding("date")
    if role := clock_role(cells.name, texts):
        return Finding(role)
    words = [text for text in texts if not re.fullmatch(NUMBER, text)]
    if _most([_DRESSED.fullmatch(word) is not None for word in words]) and not _is_scale(
        words, distinct
    ):
        return Finding("number")
    units = [match["unit"] if (match := _WITH_UNIT.fullmatch(text)) else "" for text in texts]
    is_spaced = any(re.search(r"\d[ .,]", text) for text in texts)  # unlike the seat 12A
    measured = _most([bool(unit) for unit in units]) and len({*units} - {""}) <= (
        _UNITS if is_spaced else 1
    )
    if measured and distinct > _FEW:
        return Finding("number")
    if look_like_formulas(texts):
        return Finding("formula")
    if counts.max() == 1 or (distinct > _FEW and distinct > counts.sum() / 2):
        return Finding("text")
    if mostly_numbers or measured:
        return Finding("category", "mixes numbers and words, and is read as categories")
    return Finding("category")


def _is_scale(words: list[str], distinct: int) -> bool:
    """As in "<5", "5", "6", ">6": a few classes, of which the outer ones are open. Or stars."""
    return distinct <= _FEW // 2 and all(re.search(r"^[<>≤≥]|\*$", word) for word in words)


def _are_dates(numbers: Floats) -> bool:
    others = np.unique(numbers[np.isnan(counted_seconds(numbers))])[:_EXAMINED]
    return all(looks_like_date(f"{number:.0f}") for number in others)  # 20240131


def _has_leading_zeros(cells: Cells) -> bool:
    if not pa.types.is_string(cells.values.type):
        return False
    return bool(pc.any(pc.match_substring_regex(cells.values[:_EXAMINED], r"^0\d\d+$")).as_py())


def _most(flags: list[bool]) -> bool:
    return sum(flags) >= 0.8 * len(flags)
