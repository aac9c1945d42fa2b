"""Writes that survive a kill, and digests of content."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from xxhash import xxh3_128

from stoker.errors import ConfigError, StokerError, StorageError
from stoker.io.spreadsheets import write_delimited

_CANNOT_SYNC = (errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_REMEDIES = {
    (errno.ENOSPC, errno.EDQUOT): "Free some space",
    (errno.EFBIG,): "Free some space where a file may be this large, or lift `ulimit -f`",
    (errno.EACCES, errno.EPERM): "Fix the permissions, or close any program that has it open",
    (errno.EROFS,): "Choose a folder that is not read-only",
    (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP): "Check the path",
    (errno.ENAMETOOLONG,): "Choose a shorter name or folder",
    (errno.EMFILE, errno.ENFILE): "Raise the limit on open files (`ulimit -n`)",
    _CANNOT_SYNC: "Choose a name and a file system that allow this",
}


def cache_folder() -> Path:
    return Path(os.environ.get("STOKER_CACHE") or user_cache_path("stoker")).expanduser()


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
            f"{_remedy(error)}, then run the same command again."
        ) from error


def _remedy(error: OSError) -> str:
    told = re.search(r"\(os error (\d+)\)", str(error))  # as libraries in Rust word it
    number = error.errno or (told and int(told[1]))
    remedies = (remedy for numbers, remedy in _REMEDIES.items() if number in numbers)
    return next(remedies, "Check the disk, or the connection to it")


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
    except OSError as error:
        # SMB and some FUSE file systems cannot do this for a folder, and offer nothing else.
        if error.errno not in _CANNOT_SYNC or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()


def digest_text(text: str) -> str:
    return xxh3_128(text.encode(errors="backslashreplace")).hexdigest()
