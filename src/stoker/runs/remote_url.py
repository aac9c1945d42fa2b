"""Tells a folder from a URL, which must never be taken for one."""

import re
from pathlib import Path

from stoker.errors import ConfigError

# Two letters or more, as one is a drive. A Path has lost the second slash.
_SCHEME = r"\s*([A-Za-z][A-Za-z0-9+.:-]+):[/\\]"


def local_folder(given: str | Path) -> Path:
    if url := re.match(_SCHEME, str(given)):
        raise ConfigError(f"runs cannot be kept at a {url[1]}:// address. Name a folder.")
    return Path(given).expanduser()
