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
    files = [folder.config, *sorted(path for path in folder.code.rglob("*") if path.is_file())]
    contents = {
        file.relative_to(folder.path).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    }
    digest = hashlib.sha256(json.dumps([record["code"], contents], sort_keys=True).encode())
    return user_state_path("stoker") / "trusted" / digest.hexdigest()
