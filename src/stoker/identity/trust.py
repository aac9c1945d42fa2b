"""Which runs' code this user has trained, and so may run without being asked."""

import hashlib
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_state_path

from stoker.config.components import Reference
from stoker.errors import ConfigError
from stoker.runs.folder import Record, RunFolder
from stoker.tasks.discovery import Installed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Permit:
    """What may be imported for a config that was read from a run's folder."""

    folder: RunFolder
    is_trusted: bool
    named: Sequence[Reference]
    """The code that the folder names, in the config as it will be used."""
    own: Collection[Reference]
    """The code that the caller's overrides name."""
    has_own_task: bool
    """The caller's task may name further code, as its metrics."""
    carried: Collection[Path]
    """Import paths that came along with the run, and so may have passed through other hands."""
    copies: Mapping[str, bytes]
    """The source that each module had in training."""

    def check(self, reference: Reference) -> None:
        is_own = reference in self.own or (self.has_own_task and reference not in self.named)
        if not (is_own or self.is_trusted or isinstance(reference, Installed)):
            raise self._refusal(Path(str(reference)).name, "its config.yaml and code/")

    def carries(self, module: str, file: Path) -> bool:
        depth = module.count(".") + file.name.startswith("__init__.")
        return any(root in self.carried for root in file.parents[depth : depth + 1])

    def source(self, module: str, file: Path) -> bytes:
        """Of a module that it carries."""
        if (source := file.read_bytes()) != self.copies.get(module):
            raise self._refusal(str(file), "that file")
        return source

    def _refusal(self, code: str, reading: str) -> ConfigError:
        return ConfigError(
            f"{self.folder.path} would run Python code ({code}) that you did not train it with. "
            f"Read {reading}, then pass --trust-code (trust_code=True)."
        )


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
