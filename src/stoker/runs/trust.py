"""Which runs' code this user has trained, and so may run without being asked."""

import hashlib
import json
import logging
from pathlib import Path

from platformdirs import user_state_path

from stoker.runs.folder import Record, RunFolder

log = logging.getLogger(__name__)


def trust(folder: RunFolder, record: Record) -> None:
    try:
        mark = _mark(folder, record)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    except OSError as error:
        log.warning("Cannot note that this run is yours (%s). It will need --trust-code.", error)


def is_trusted(folder: RunFolder, record: Record) -> bool:
    return _mark(folder, record).exists()


def _mark(folder: RunFolder, record: Record) -> Path:
    """It lies outside the run, and is named after all that decides what would be executed."""
    contents = {
        path.relative_to(folder.path).as_posix(): path.is_file() and _digest(path.read_bytes())
        for path in (folder.config, *folder.code.rglob("*"))
    }
    facts = json.dumps([record["code"], record.get("directory"), contents], sort_keys=True)
    return user_state_path("stoker") / "trusted" / _digest(facts.encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
