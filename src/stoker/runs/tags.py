"""tags.json: the tags and the note of a run or an experiment. No run ever writes it."""

import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from stoker.errors import ConfigError, StorageError
from stoker.io.files import write_json, writing
from stoker.runs.folder import read_json
from stoker.runs.remote.mirror import publish

_TAG = re.compile(r"[^\s,!-][^\s,]{0,63}")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tags:
    names: tuple[str, ...] = ()
    note: str = ""

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not os.path.lexists(path := f"{folder}/tags.json"):
            return cls()
        match read_json(Path(path)):
            case {"tags": list(names), "note": str(note)} if {*map(type, names)} <= {str}:
                return cls(tuple(names), note)
        raise StorageError(f"{path} should hold a list of `tags` and a `note`. Mend or delete it.")

    @classmethod
    def of(cls, *folders: Path) -> Self:
        """Those of them all, with the last note that there is."""
        found = []
        for folder in folders:
            try:
                found.append(cls.read(folder))
            except StorageError as error:
                log.warning("Passing over the tags: %s", error)
        names = dict.fromkeys(name for each in found for name in each.names)
        return cls(tuple(names), next((each.note for each in found[::-1] if each.note), ""))


def change_tags(
    folder: Path, added: Collection[str], removed: Collection[str], note: str | None
) -> Tags:
    for name in added:
        if not (_TAG.fullmatch(name) and name.isprintable()):
            raise ConfigError(
                f"{name!r:.80} cannot be a tag. That is one word of up to 64 characters, with no "
                "comma, and no - or ! in front. Longer text goes in --note."
            )
    path = folder / "tags.json"
    with writing(path), FileLock(folder / ".tags.lock"):
        old = Tags.read(folder)
        names = [name for name in dict.fromkeys([*old.names, *added]) if name not in removed]
        note = old.note if note is None else note.encode(errors="backslashreplace").decode()
        write_json(path, {"tags": names, "note": note})
        publish(path)
    return Tags(tuple(names), note)
