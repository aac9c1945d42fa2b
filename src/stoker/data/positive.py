"""Which of two classes the binary metrics are about. No torch."""

from collections.abc import Sequence
from typing import Any

from stoker.errors import ConfigError
from stoker.io.keys import key_of, listed, loose_key

_CONVENTIONAL = ("1", "true", "yes", "positive")
_PAIRS = (("n", "y"), ("f", "t"), ("neg", "pos"))  # alone, these may mean anything


def positive_class(classes: Sequence[Any], counts: Sequence[int], named: Any = None) -> int:
    """The place of the class that is `named`, else of the conventional one, else of the rarer."""
    if named is not None:
        return _place_of(named, classes)
    keys = [loose_key(key_of(label)) for label in classes]
    usual = [key in _CONVENTIONAL or (keys[1 - n], key) in _PAIRS for n, key in enumerate(keys)]
    return usual.index(True) if sum(usual) == 1 else int(counts[1] <= counts[0])


def _place_of(named: Any, classes: Sequence[Any]) -> int:
    if len(classes) != 2:
        raise ConfigError(f"data.positive is for two classes, and there are {len(classes):,}")
    for spelled in (str, key_of, lambda label: loose_key(key_of(label))):
        if (found := [spelled(label) for label in classes]).count(spelled(named)) == 1:
            return found.index(spelled(named))
    raise ConfigError(f"data.positive is {named!r}, but the classes are {listed(classes)}")
