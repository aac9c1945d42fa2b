"""Numbers as people read them, and tables as plain text, Markdown, LaTeX or CSV.

In each format, a name is only ever text.
"""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from unicodedata import combining, east_asian_width

from stoker.io.spreadsheets import escape_formula
from stoker.report.statistics import Spread
from stoker.terminal import printable

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, [ and * would be read as its options
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "↓": r"$\downarrow$",
    "↑": r"$\uparrow$",
    "–": "--",
    "…": r"\ldots{}",
}


@dataclass(frozen=True)
class Digits:
    decimals: int

    @classmethod
    def for_spreads(cls, spreads: Iterable[Spread | None]) -> Self:
        """Four digits of the typical mean, or up to six if the typical deviation needs them."""
        known = [spread for spread in spreads if spread]
        mean = _magnitude(spread.mean for spread in known)
        deviation = _magnitude(spread.std or 0 for spread in known)
        if mean is None:
            return cls(3)
        needed = 0 if deviation is None else 1 - deviation
        return cls(max(0, 3 - mean, min(needed, 5 - mean)))

    def __call__(self, value: float, sign: str = "") -> str:
        if not math.isfinite(value):
            return "NaN"
        is_extreme = abs(value) >= 1e9 or self.decimals > 8
        return f"{value:{sign}.3e}" if is_extreme else f"{value:{sign},.{self.decimals}f}"

    def spread(self, spread: Spread | None) -> str:
        if spread is None:
            return ""
        return self(spread.mean) + ("" if spread.std is None else f" ± {self(spread.std)}")


def rounded(value: float) -> str:
    if not math.isfinite(value):
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.4g}"


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _magnitude(values: Iterable[float]) -> int | None:
    """The power of ten of the median size."""
    sizes = sorted(abs(value) for value in values if value and math.isfinite(value))
    return math.floor(math.log10(sizes[(len(sizes) - 1) // 2])) if sizes else None


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[str]
    is_numeric: bool = False


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    title: str = ""
    notes: Sequence[str] = ()

    @property
    def width(self) -> int:
        """As plain text."""
        return sum(2 + max(map(_width, (each.heading, *each.cells))) for each in self.columns) - 2


def as_text(table: Table) -> str:
    padded = [
        _padded([printable(cell) for cell in (column.heading, *column.cells)], column.is_numeric)
        for column in table.columns
    ]
    header, *rows = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
    rule = "  ".join("-" * _width(cells[0]) for cells in padded)
    notes = ["", *map(printable, table.notes)] if table.notes else []
    return "\n".join([*filter(None, [printable(table.title)]), header, rule, *rows, *notes])


def as_markdown(table: Table) -> str:
    padded = []
    for column in table.columns:
        rule = "---:" if column.is_numeric else "---"
        cells = [_markdown(column.heading), rule, *map(_markdown, column.cells)]
        padded.append(_padded(cells, column.is_numeric))
    rows = "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))
    title = table.title and f"**{_markdown(table.title)}**"
    return "\n\n".join(filter(None, [title, rows, " ".join(map(_markdown, table.notes))]))


def as_latex(table: Table) -> str:
    """A `tabular` with the rules of booktabs. The title and notes are comments."""
    lines = zip(*((column.heading, *column.cells) for column in table.columns), strict=True)
    header, *rows = (" & ".join(map(_latex, line)) + r" \\" for line in lines)
    layout = "".join("r" if column.is_numeric else "l" for column in table.columns)
    comments = [f"% {_latex(line)}" for line in (table.title, *table.notes) if line]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{layout}}}", *body, r"\end{tabular}"])


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(record.get(name)) for name in names] for record in records)
    return text.getvalue().removesuffix("\n")


WRITERS = {"text": as_text, "md": as_markdown, "latex": as_latex}


def _cell(value: Any) -> Any:
    return escape_formula(printable(value)) if isinstance(value, str) else value


def _markdown(text: str) -> str:
    special = r"[\\`*<>|&$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[])"
    return re.sub(special, r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    unjoined = re.split(r"(?<=-)(?=-)", printable(text))  # or two hyphens would make a dash
    return "{}".join("".join(_LATEX.get(each, each) for each in part) for part in unjoined)


def _padded(cells: Sequence[str], to_the_right: bool) -> list[str]:
    widths = [_width(cell) for cell in cells]
    widest = max(widths)
    gaps = [" " * (widest - width) for width in widths]
    return [
        gap + cell if to_the_right else cell + gap for cell, gap in zip(cells, gaps, strict=True)
    ]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (east_asian_width(each) in "WF") for each in text if not combining(each))
