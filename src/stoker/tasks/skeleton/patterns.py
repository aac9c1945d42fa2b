"""What a file's name says about its clip. No NumPy, as the config imports it."""

import re
import unicodedata
from pathlib import Path
from string import Formatter

from stoker.errors import DataError

LABEL, SUBJECT = "label", "subject"
NTU_SUFFIX = ".skeleton"


class Pattern:
    """`{name}` stands for any text, `{name:d}` and `{name:3d}` for digits, and `*` for anything.

    It is matched against the end of a path, so it may name the folders above a file too.
    """

    def __init__(self, text: str) -> None:
        self._shortest, self._longest = (_compiled(text, lazy) for lazy in ("?", ""))
        if LABEL not in self._shortest.groupindex:
            raise ValueError(
                "expected {label} where the class stands, as in a{label}_s{subject}.mat"
            )

    @staticmethod
    def names_arrays(text: str) -> bool:
        return Path(text).suffix.lower() not in ("", ".*", NTU_SUFFIX)

    def fields(self, path: str) -> dict[str, str] | None:
        """Of two readings, as `a{label}_*` has for a1_s2_t3, the one with more numbers is meant."""
        path = unicodedata.normalize("NFC", path)
        matches = (each.search(path) for each in (self._shortest, self._longest))
        if not (readings := [match.groupdict() for match in matches if match]):
            return None
        worse, better = sorted(readings, key=_count_numbers)
        if worse != better and _count_numbers(worse) == _count_numbers(better):
            raise DataError(
                f"data.pattern reads {path} in two ways: {worse} and {better}. Spell more of the "
                "name out, or write a field that holds only digits as {name:d}."
            )
        return better


def _count_numbers(fields: dict[str, str]) -> int:
    return sum(map(str.isdecimal, fields.values()))


def _compiled(text: str, lazy: str) -> re.Pattern[str]:
    parts, seen = [], set()
    for literal, name, kind, _ in Formatter().parse(unicodedata.normalize("NFC", text)):
        parts.append(f"[^/]*{lazy}".join(map(re.escape, literal.split("*"))))
        if name is None:
            continue
        digits = re.fullmatch(r"0?([1-9]?)d", kind or "")
        if not name.isidentifier() or (kind and not digits):
            raise ValueError("expected each field as {name}, or as {name:d} if it holds digits")
        count = f"{{{digits[1]}}}" if digits and digits[1] else "+"
        value = "(?<![0-9])[0-9]+(?![0-9])" if digits and count == "+" else f"[0-9]{count}"
        field = f"(?P<{name}>{value if digits else f'[^/]+{lazy}'})"
        parts.append(f"(?P={name})" if name in seen else field)
        seen.add(name)
    return re.compile(f"(?:^|/){''.join(parts)}$", re.IGNORECASE)
