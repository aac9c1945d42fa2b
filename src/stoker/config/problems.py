"""Wording for mistakes. It stands apart so that `list` and `compare` need no pydantic."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 16
_LONGEST_VALUE = 100
# What other tools call a setting, where spelling would never lead to it.
_KNOWN_AS = {
    "lr": ["optimizer.lr"],
    "learning_rate": ["lr", "optimizer.lr"],
    "weight_decay": ["optimizer.weight_decay"],
    "warmup": ["schedule.warmup"],
    "patience": ["early_stopping.patience"],
    "criterion": ["loss"],
    "validation": ["valid"],
    "target": ["data.target"],
}


def suggestion(name: object, known: Iterable[str]) -> str:
    """The nearest valid name, or else all of them, as a sentence."""
    by_lower_case = {choice.lower(): choice for choice in known}
    for key in _KNOWN_AS.get(str(name), ()):
        if key.partition(".")[0] in by_lower_case:
            return f"Did you mean {key!r}?"
    if nearest := get_close_matches(str(name).lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if not by_lower_case:
        return "There are none to choose from."
    choices = sorted(by_lower_case.values())
    more = ", …" if len(choices) > _MOST_LISTED else ""
    return f"Choose from: {', '.join(choices[:_MOST_LISTED])}{more}."


def brief(value: object) -> str:
    """A wrong value may be a whole data set."""
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else " ".join(text[:_LONGEST_VALUE].split()) + "…"


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    return f"unknown {what} {name!r}. {suggestion(name, known)}"
