"""The folders of one name: `base`, `base@2`, `base@3` and so on."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_NUMBERED = re.compile(r"(.+)@([1-9][0-9]*)", re.DOTALL)


def split_version(name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 1)


def versions_of(base: Path, numbered: Mapping[str, list[Path]] | None = None) -> list[Path]:
    """Those that exist, oldest first. `numbered` spares a look at the folder around them."""
    later = (numbered_in(base.parent) if numbered is None else numbered).get(base.name, [])
    return [base, *later] if os.path.exists(base) else later  # noqa: PTH110 (Path's can raise)


def numbered_in(folder: Path) -> dict[str, list[Path]]:
    """By the name before the @, in order."""
    found = defaultdict(list)
    with suppress(OSError, ValueError):
        names = filter(_NUMBERED.fullmatch, os.listdir(folder))  # noqa: PTH208 (far faster)
        for name in sorted(names, key=split_version):
            found[split_version(name)[0]].append(folder / name)
    return dict(found)
