"""Finds the files of a data set. No torch."""

from collections.abc import Collection, Iterable
from pathlib import Path

from stoker.io.folders import visible_files
from stoker.io.pictures import SUFFIXES
from stoker.io.text import read_text

_MOST_BYTES = 1 << 30


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    paths = (folder / name for name in visible_files(folder)) if folder.is_dir() else ()
    return [path for path in paths if path.suffix.lower() in suffixes]


def images_under(folder: Path) -> list[Path]:
    return files_under(folder, SUFFIXES)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def first_existing(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def lines_of(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path, _MOST_BYTES, "list").splitlines()), 1)
    return [(number, line) for number, line in lines if line]


def as_path(written: str) -> Path:
    return Path(written.strip().replace("\\", "/"))


def name_in(home: Path, path: Path) -> str:
    return path.relative_to(home).as_posix() if path.is_relative_to(home) else path.name
