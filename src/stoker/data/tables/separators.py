"""The separator of a text table, from its first lines. CleverCSV decides between equals."""

import csv
from collections import Counter
from contextlib import suppress

from stoker.data.tables.headers import Row
from stoker.data.tables.numbers import marks_that_fit

_SNIFFED_CHARACTERS = 16_000


def find_separator(lines: list[str], possible: str, has_header: bool) -> str:
    if has_header and _is_one_number_column(lines):
        possible = possible.replace(",", "")
    # Offered them all, it would let cells such as a|b|c or [1, 2, 3] outvote the header.
    alike = {separator: _rows_split_alike(lines, separator) for separator in possible}
    offered = [separator for separator in possible if alike[separator] == max(alike.values())]
    if len(offered) == 1:
        return offered[0]
    from clevercsv import Detector

    sample = "".join(lines)[:_SNIFFED_CHARACTERS].replace("\0", "")
    whole_lines = sample[: sample.rfind("\n") + 1] if len(sample) == _SNIFFED_CHARACTERS else ""
    dialect = Detector().detect(whole_lines or sample, delimiters=offered)
    return (dialect and dialect.delimiter) or offered[0]


def split_lines(lines: list[str], separator: str, is_padded: bool) -> tuple[list[Row], list[int]]:
    """The rows, and the number of lines before each and after the last."""
    rows, ends = list[Row](), [0]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_padded)
    with suppress(csv.Error):  # a cell too long for this reader is left to Arrow
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    return rows, ends


def _is_one_number_column(lines: list[str]) -> bool:
    """Under a header without a comma, each line that has one is a number, such as 1,5."""
    with_commas = [line for line in lines if "," in line]
    return bool(with_commas) and "," not in lines[0] and all(map(marks_that_fit, with_commas))


def _rows_split_alike(lines: list[str], separator: str) -> int:
    widths = Counter(map(len, split_lines(lines, separator, is_padded=True)[0]))
    return max((rows for width, rows in widths.items() if width > 1), default=0)
