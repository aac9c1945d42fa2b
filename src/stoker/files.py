"""Writes that survive a kill, and digests of content."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from stoker.errors import ConfigError, StokerError, StorageError
from stoker.spreadsheets import write_delimited


def check_folder_of(path: Path) -> None:
    """Before the work whose result is to go there."""
    if not path.absolute().parent.is_dir():
        raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk, a read-only folder and the like into a clear error."""
    try:
        yield
    except StokerError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror or error}. What was saved before is whole. "
            "Free some space or fix the permissions, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path beside the target. The target is then the old file or the new, never a mix."""
    draft = path.with_name(f".partial-{path.name}")
    with writing(path):
        try:
            yield draft
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty folder that is gone afterwards, along with whatever a kill had left in it."""
    shutil.rmtree(path, ignore_errors=True)
    try:
        path.mkdir(parents=True)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_table(table: Any, path: Path) -> None:
    """A DataFrame as CSV or, if the name says so, as TSV."""
    with replacing(path) as draft:
        write_delimited(table, draft, "\t" if path.suffix.lower() == ".tsv" else ",")


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()


def digest_text(text: str) -> str:
    return xxh3_128(text.encode(errors="backslashreplace")).hexdigest()
