"""One spelling for each value, so that files, frames and configs agree on what is equal."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
GAPS = (
    *("", "?", "n/a", "N/A", "#N/A", "nan", "NaN", "<NA>", "NaT", "NULL"),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"),
    *("#NV", "#WERT!", "#ZAHL!", "#BEZUG!", "#N/D", "#VALEUR!", "#NOMBRE!"),
)
TRUTHS = {
    **dict.fromkeys(("true", "WAHR", "VRAI", "VERDADERO"), True),
    **dict.fromkeys(("false", "FALSCH", "FAUX", "FALSO"), False),
}
"""English in any case, and the others only as spreadsheets write them: "Faux" is a leather."""
CODE = re.compile(r"[0-9]+[eE][0-9]+")
"""As the seat 1E5. Programs write a number's exponent with a sign, or after a point."""

_WHOLE = re.compile(r"([+-]?[0-9]{1,100})(?:\.0*)?")
_NUMBER = re.compile(NUMBER)
_DIGITS = re.compile(r"(?P<sign>[+-]?)(?P<whole>[0-9]+)(?:\.(?P<decimals>[0-9]*))?")
_LETTERED = re.compile(r"[A-Za-z]+[0-9][0-9.]*")
_TYPOGRAPHY = str.maketrans("‘’“”–—‐‑", "''\"\"----", "\0\u00ad\u200b\ufeff")
_RARE = 0.1


def key_of(value: object, as_code: bool = False) -> str:
    """The text under which a value is compared: `2`, `2.0` and `" 02"` all give `"2"`.

    In a column whose values `are_codes`, a number stays as it is written.
    """
    text = str(value).strip()
    if as_code and _NUMBER.fullmatch(text):
        return text
    if whole := _WHOLE.fullmatch(text):  # not through a float, which would merge long ids
        return str(int(whole[1]))
    if (
        _NUMBER.fullmatch(text)
        and not CODE.fullmatch(text)
        and math.isfinite(number := float(text))
    ):
        return str(int(number)) if number.is_integer() else repr(number)
    if (truth := TRUTHS.get(text, TRUTHS.get(text.lower()))) is not None:
        return str(truth).lower()
    return unicodedata.normalize("NFC", text)


def are_codes(values: Iterable[object]) -> bool:
    """Whether the zeros in a column mean something, as in 0117 beside 117, or 345.10 and 345.1.

    They do not where all are padded to one width, nor where programs wrote 1 and 1.0.
    """
    texts = {str(value).strip() for value in values}
    numbers = [match for text in texts if (match := _DIGITS.fullmatch(text))]
    widths = {len(number["whole"]) for number in numbers}
    padded = {len(number["whole"]) for number in numbers if number["whole"].startswith("0")}
    if padded and max(padded) > min(widths):
        return True
    endings = defaultdict(set)
    for number in numbers:
        decimals = number["decimals"] or ""
        endings[number["sign"], number["whole"], decimals.rstrip("0")].add(decimals)
    doubled = {value: found for value, found in endings.items() if len(found) > 1}
    if doubled and any(_LETTERED.fullmatch(text) for text in texts):  # so it is not of numbers
        return any(len(found - {""}) > 1 for found in doubled.values())
    return bool(doubled) and all(decimals for *_, decimals in doubled)


def tidy(name: str) -> str:
    """One form of a name, whatever system composed its accents and spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def loose_key(key: str) -> str:
    """Without what typing or a word processor changes: case, spacing, quotes, a full stop."""
    plain = unicodedata.normalize("NFKC", key).translate(_TYPOGRAPHY).casefold()
    return re.sub(r"(?<=\d),(?=\d)", ".", " ".join(plain.split())).removesuffix(".") or key


def lookalikes(keys: Iterable[str]) -> list[list[str]]:
    """The groups that have one loose key."""
    groups = defaultdict(list)
    for key in keys:
        groups[loose_key(key)].append(key)
    return [group for group in groups.values() if len(group) > 1]


def by_loose_key(values: Mapping[str, T]) -> dict[str, T]:
    """Those whose loose key is theirs alone."""
    doubtful = {key for group in lookalikes(values) for key in group}
    return {loose_key(key): value for key, value in values.items() if key not in doubtful}


def typos(counts: Mapping[str, int]) -> dict[str, str]:
    """For each rare spelling of a common word, that word. "AA" and "aa" may differ on purpose."""
    found: dict[str, str] = {}
    for group in lookalikes(counts):
        usual = max(group, key=counts.__getitem__)
        if len(usual) > 2 or usual.lower() == "no":
            rare = max(_RARE * counts[usual], min(1, counts[usual] - 1))
            found |= {key: usual for key in group if counts[key] <= rare}
    return found


def listed(values: Sequence[object], most: int = 20) -> str:
    """Values as a message shows them, cut short where they are many."""
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(repr, values[:most])) + more
