"""Pieces of the commented configs that `stoker init` writes."""

import json
import os
import re
from pathlib import Path

_NOT_TEXT = ("true", "false", "null")


def scalar(text: str) -> str:
    """YAML for exactly this text."""
    is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", text) and text.lower() not in _NOT_TEXT
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def path_from(folder: Path, path: Path) -> str:
    """Relative where the data lies in or just above the config's folder, so both can move."""
    relative = Path(os.path.relpath(path, folder))
    return scalar((path.absolute() if relative.parts.count("..") > 1 else relative).as_posix())


def commented(line: str, comment: str) -> str:
    return f"{line:<36} # {comment}"
