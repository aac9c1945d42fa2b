"""A run in a bucket is what its manifest with the highest number says.

It lies in RUN/.stoker, beside the objects that it names. None of them is ever written twice.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Self

from stoker.errors import StorageError
from stoker.runs.folder import parse_json
from stoker.runs.remote.bucket import Object, is_plain

OBJECTS = ".stoker"
_FORMAT = 1
_NAME = re.compile(r"manifest-([0-9]{12})\.json")
_UPLOAD = re.compile(r"([0-9]+)-[0-9a-f]+")


@dataclass(frozen=True)
class Entry:
    upload: str
    """Its object: the number of the manifest that began its writer's lease, and a random part."""
    size: int
    digest: str


@dataclass(frozen=True)
class Manifest:
    files: Mapping[str, Entry] = field(default_factory=dict)
    token: str = ""
    """The same in all the manifests of one lease."""
    owner: str = ""
    """In words."""
    seconds: float = 0
    """For how long the owner holds the run from now on. The last manifest of a lease has 0."""

    def to_bytes(self) -> bytes:
        return json.dumps({"format": _FORMAT} | asdict(self), indent=1).encode()

    @classmethod
    def parse(cls, content: bytes, run: str) -> Self:
        with suppress(ValueError, TypeError, AttributeError):
            match parse_json(content):
                case {"format": int(version)} if version > _FORMAT:
                    raise StorageError(f"{run} was written by a newer Stoker. Upgrade to open it.")
                case {
                    "files": dict(files),
                    "token": str(token),
                    "owner": str(owner),
                    "seconds": int(seconds) | float(seconds),
                } if 0 <= seconds < 1e9:
                    entries = {name: Entry(**entry) for name, entry in files.items()}
                    if all(is_kept(k) and _is_sound(entry) for k, entry in entries.items()):
                        return cls(entries, token, owner, seconds)
        raise StorageError(
            f"the manifest of {run} is damaged, or names a file outside the run. Restore it from "
            "a copy, or delete all that lies under that address."
        )


def is_kept(name: str) -> bool:
    """Of a file in a run's folder. Locks and drafts are not."""
    return is_plain(name) and not name.startswith(".") and "/.partial" not in name


def manifest_name(number: int) -> str:
    return f"manifest-{number:012d}.json"


def number_of(each: Object | None) -> int:
    """0 for anything but a manifest."""
    return _number(_NAME, each)


def lease_of(each: Object) -> int:
    """0 for anything but an upload."""
    return _number(_UPLOAD, each)


def newest_in(objects: Sequence[Object]) -> Object | None:
    return max(filter(number_of, objects), key=number_of, default=None)


def _number(pattern: re.Pattern[str], each: Object | None) -> int:
    match = pattern.fullmatch(each.key.rpartition("/")[2]) if each else None
    return int(match[1]) if match else 0


def _is_sound(entry: Entry) -> bool:
    return bool(_UPLOAD.fullmatch(entry.upload)) and type(entry.size) is int and entry.size >= 0
