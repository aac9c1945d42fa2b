"""Where a table starts, below whatever title, export details or group names stand above it."""

from collections import Counter
from collections.abc import Sequence

from stoker.data.tables.numbers import marks_that_fit

Row = Sequence[str]

MOST_ABOVE = 100


def filled(row: Row) -> list[str]:
    return [text for cell in row if (text := cell.strip())]


def find_start(rows: Sequence[Row], has_header: bool) -> int | None:
    """The place of the header, or else of the first row of data. None if all rows are blank.

    In any doubt this is the first row: a missing column is then reported, and no data is skipped.
    """
    rows = rows[: 2 * MOST_ABOVE]
    counts = [len(filled(row)) for row in rows]
    written = [place for place, count in enumerate(counts) if count]
    if not written:
        return None
    lengths = Counter(len(rows[place]) for place in written)
    length = max((n for n, times in lengths.items() if times > 1), default=len(rows[written[-1]]))
    full = min(length, max(counts))

    def is_aside(place: int) -> bool:
        row, count = rows[place], counts[place]
        if row[0].strip().lower() in ("sep=", "sep=;", "sep=,"):
            return True
        if not has_header:  # a thin row may be data, but not a line without any separator
            return len(row) == 1 and length > 2
        if row[0].startswith("#") and len(row) != length:
            return True
        if count >= full or (count == full - 1 and len(row) == length and not row[0].strip()):
            return False  # pandas gives its index no name
        is_set_apart = counts[place + 1 : place + 2] == [0]
        return count <= max(2, full / 2) or len(row) < length or is_set_apart

    start = next((place for place in written if not is_aside(place)), written[0])
    if not has_header or start == written[0]:
        return start
    names = filled(rows[start])
    if not any(map(marks_that_fit, names)):
        return start
    # Years may head columns, but only under a bare title is that likelier than a row of data.
    is_titled = max(counts[:start]) == 1 and full > 2 and not marks_that_fit(names[0])
    return start if is_titled else written[0]
