"""One spelling for each value, so that files, frames and configs agree on what is equal."""

import math
import re
import unicodedata

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_WHOLE = re.compile(r"([+-]?[0-9]{1,100})(?:\.0*)?")
_NUMBER = re.compile(NUMBER)


def key_of(value: object) -> str:
    """The text under which a value is compared: `2`, `2.0` and `" 02"` all give `"2"`."""
    text = str(value).strip()
    if whole := _WHOLE.fullmatch(text):  # not through a float, which would merge long ids
        return str(int(whole[1]))
    if _NUMBER.fullmatch(text) and math.isfinite(number := float(text)):
        return str(int(number)) if number.is_integer() else repr(number)
    if text.lower() in ("true", "false"):
        return text.lower()
    return unicodedata.normalize("NFC", text)
