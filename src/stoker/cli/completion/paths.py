"""The files and run folders whose names begin with what was typed."""

import os
from collections.abc import Iterator
from pathlib import Path


def paths(typed: str, endings: tuple[str, ...] = ("",)) -> list[str]:
    """Folders, and the files with these endings."""
    return [
        word + "/" * path.is_dir()
        for word, path in _entries(Path(), typed)
        if path.is_dir() or word.endswith(endings)
    ]


def run_folders(typed: str, given_root: str | None) -> list[str]:
    """By their names below the root, or by their paths. Nothing inside a run is offered."""
    from stoker.runs.selection import runs_root

    root = runs_root(given_root)
    by_path = [pair for pair in _entries(Path(), typed) if "/" in typed or pair[1] == root]
    return [
        word + "/" * (not _is_run(path))
        for word, path in (*_names(root, typed), *by_path)
        if path.is_dir() and not _is_run(path.parent)
    ]


def _names(root: Path, typed: str) -> Iterator[tuple[str, Path]]:
    """Each once, as it means its newest version. The versions come once an @ has been typed."""
    from stoker.runs.versions import split_version, versions_of

    folder, slash, start = typed.rpartition("/")
    if typed.startswith(("/", "~", "./", "../")):
        return
    homes = versions_of(root / folder) or [root / folder.removesuffix("@1")]
    for each in homes if folder else [root]:
        for name, path in _entries(each, start.partition("@")[0]):
            stem, number = split_version(name)
            yield folder + slash + (f"{stem}@{number}" if "@" in start else stem), path


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def _entries(start: Path, typed: str) -> Iterator[tuple[str, Path]]:
    folder, slash, name = typed.rpartition("/")
    place = start / os.path.expanduser(folder + slash)  # noqa: PTH111 (Path's raises on ~nobody)
    for path in sorted(place.iterdir()) if place.is_dir() else ():
        if path.name.startswith(name) and (name or not path.name.startswith(".")):
            yield folder + slash + path.name, path
