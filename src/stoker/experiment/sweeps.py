"""The settings that a sweep stands for. No torch."""

import math
from itertools import product
from typing import Any

from stoker.config.experiments import Range, Sweep, choice_key
from stoker.errors import ConfigError
from stoker.state.seeds import derive_seed

_MOST_SETTINGS = 10_000
_TRIES_PER_DRAW = 100


def expand(sweep: Sweep, pinned: set[str]) -> list[dict[str, Any]]:
    """Overrides for each setting. Keys that are `pinned` from outside are left out of the sweep."""
    values = {key: choices for key, choices in sweep.values.items() if key not in pinned}
    sizes = [math.inf if isinstance(each, Range) else len(each) for each in values.values()]
    count = min(math.prod(sizes), sweep.draws or math.inf)
    if count > _MOST_SETTINGS:
        raise ConfigError(
            f"the sweep has {count:,} settings, and the limit is {_MOST_SETTINGS:,}. Set `draws`."
        )
    if count == math.prod(sizes):
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    settings: dict[str, dict[str, Any]] = {}
    for draw in range(int(count) * _TRIES_PER_DRAW):
        setting = {key: _draw(key, choices, draw) for key, choices in values.items()}
        settings.setdefault(choice_key(setting), setting)
        if len(settings) == count:
            break
    return list(settings.values())


def _draw(key: str, choices: list[Any] | Range, draw: int) -> Any:
    """A function of the key and the draw alone, so more draws keep the earlier ones."""
    share = (derive_seed(0, f"sweep/{key}", draw) >> 11) / 2**53
    if not isinstance(choices, Range):
        return choices[int(share * len(choices))]
    whole = isinstance(choices.min, int) and isinstance(choices.max, int)
    low, high = choices.min, choices.max + whole
    value = low * (high / low) ** share if choices.log else low + (high - low) * share
    # Three digits, of the range's width where that is narrow, keep the folder's name readable.
    digits = 2 - math.floor(math.log10(value if choices.log and value < high - low else high - low))
    return min(max(math.floor(value) if whole else round(value, digits), choices.min), choices.max)
