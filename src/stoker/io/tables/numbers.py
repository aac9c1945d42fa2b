"""Numbers as people write them: either decimal mark, thousands apart, per cent and currencies."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# These patterns serve both Python and Arrow.
_SPACES = " \u00a0\u2009\u202f"
_CURRENCY = "(?:US|[RAC])?[$]|[€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|kr|zł|Kč"
_AROUND = f"(?:[-+()%{_SPACES}−]|{_CURRENCY})*"
_FRAME = re.compile(r"(?P<minus>-#|#-|\(#\))|\+?#")
_UNIT = re.compile(f"%|{_CURRENCY}")
_EXAMINED = 25

_GROUPED = r"[1-9][0-9]{0,2}[.,][0-9]{3}"
"""A thousand times more to some readers than to others."""
_DOUBTFUL = rf"^\s*{_AROUND}{_GROUPED}{_AROUND}\s*$"


def _pattern(mark: str) -> str:
    between = f"[{',' if mark == '.' else '.'}'’{_SPACES}]"
    lakhs = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if mark == "." else ""
    whole = f"[1-9][0-9]{{0,2}}(?:{between}[0-9]{{3}})+{lakhs}|[0-9]+"
    digits = f"(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    return f"^(?P<before>{_AROUND})(?P<digits>{digits})(?P<after>{_AROUND})$"


_PATTERNS = {mark: re.compile(_pattern(mark)) for mark in ".,"}


class Amounts(NamedTuple):
    values: NDArray[np.float64]  # NaN where the text is no number
    units: NDArray[np.object_]  # "%", a currency or ""


def read_amounts(texts: pa.Array, mark: str) -> Amounts:
    """Trimmed texts as numbers with this decimal mark. 12% is 0.12, and (5) and 5- are -5."""
    parts = pc.extract_regex(texts, _PATTERNS[mark].pattern)
    before, digits, after = (pc.struct_field(parts, [place]) for place in range(3))
    plain = pc.replace_substring_regex(digits, f"[^0-9eE{mark}+-]", "")
    plain = pc.replace_substring(plain, ",", ".")
    frames = pc.binary_join_element_wise(before, after, "#").fill_null("").dictionary_encode()
    meanings = [_meaning(frame) for frame in frames.dictionary.to_pylist()]
    codes = frames.indices.to_numpy()
    signs = np.array([sign for sign, _ in meanings])[codes]
    units = np.array([unit for _, unit in meanings], dtype=object)[codes]
    # 12.3e-2 is the very float that 0.123 is, which 12.3 / 100 need not be.
    shifted = pa.array(units == "%", pa.bool_())
    has_exponent = pc.match_substring(plain, "e", ignore_case=True)
    plain = pc.if_else(shifted, pc.binary_join_element_wise(plain, "e-2", ""), plain)
    plain = pc.if_else(pc.and_(shifted, has_exponent), None, plain)
    return Amounts(np.asarray(plain.cast(pa.float64())) * signs, units)


def marks_that_fit(text: str) -> list[str]:
    """The decimal marks with which this is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if pattern.match(text.strip())]


def shown_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark that a column's cells prove, as 1,5 and 1.234,5 and 1.234.567 all do."""
    fits = [marks_that_fit(text) for text in _marked(texts)]
    if 2 * sum(map(bool, fits)) < len(fits):
        return None
    votes = Counter(marks[0] for marks in fits if len(marks) == 1)
    return max(votes, key=votes.__getitem__, default=None)


def are_doubtful(texts: pa.Array) -> pa.Array:
    """Which are written as 1,234 or 1.234, and so prove no decimal mark."""
    return pc.match_substring_regex(texts, _DOUBTFUL).fill_null(False)


def telling_cells(texts: pa.Array) -> list[str]:
    """The first that have a point or a comma, and are not doubtful."""
    marked = _with_marks(texts)
    return list(marked.filter(pc.invert(are_doubtful(marked)))[:_EXAMINED].to_pylist())


def has_marked_number(texts: pa.Array) -> bool:
    """Whether the decimal mark matters to any of them."""
    if not any(pc.any(pc.match_substring(texts, mark)).as_py() for mark in ".,"):
        return False
    marked = pc.utf8_trim_whitespace(_with_marks(texts))
    fits = (pc.match_substring_regex(marked, each.pattern) for each in _PATTERNS.values())
    return any(pc.any(flags).as_py() for flags in fits)


def are_plain_decimals(texts: Sequence[str]) -> bool:
    """Whether there is no cause to doubt that 1.234 is a little over 1.

    Whoever writes 950 for 950.000 does not write 1.200 for 1.2, so those two together are a cause.
    """
    marked = _marked(texts)
    if not marked or any("," in text and marks_that_fit(text) for text in marked):
        return False
    has_bare = any(re.fullmatch(r"\D*[1-9]\d{0,2}\D*", text) for text in texts)
    return not (
        has_bare and any(re.fullmatch(r"\D*[1-9]\d{0,2}\.\d\d0\D*", text) for text in texts)
    )


def as_written(cell: object) -> str:
    """A typed cell as text that has one meaning only."""
    if not isinstance(cell, float):
        return str(cell)
    text = str(cell).removesuffix(".0")
    return f"{text}0" if re.fullmatch(f"-?{_GROUPED}", text) else text


def _with_marks(texts: pa.Array) -> pa.Array:
    return texts.filter(pc.match_substring_regex(texts, "[0-9][.,]|[.,][0-9]"))


def _marked(texts: Iterable[str]) -> list[str]:
    marked = (text for text in texts if ("." in text or "," in text) and re.search(r"\d", text))
    return list(islice(marked, _EXAMINED))


def _meaning(frame: str) -> tuple[float, str]:
    """The sign and the unit of what stands around the digits, as in "($#)"."""
    units = _UNIT.findall(frame)
    match = _FRAME.fullmatch("".join(_UNIT.sub("", frame).split()).replace("−", "-"))
    if match is None or len(units) > 1:
        return np.nan, ""
    return -1.0 if match["minus"] else 1.0, "".join(units)
