"""Finds the files that annotations name, which have often moved since they were written."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from stoker.io.folders import IMAGE_SUFFIXES, visible_files
from stoker.io.text import read_text

SPLITS = {
    "train": ("train", "training"),
    "valid": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
"""How exports spell each split, in any case."""

_MOST_LIST_BYTES = 1 << 30
_LOOKED_FOR = 20  # files, to tell which folder is meant


def located(written: Sequence[Path], folders: Sequence[Path], *, told: bool = False) -> list[Path]:
    """All in the one folder that has the most of them, and all shortened alike.

    A path may start with folders of the machine that wrote it. A split's own folder is kept, as
    another split may have files of the same names, unless the user has `told` where to look.
    """

    def tail(path: Path, cut: int) -> Path:
        parts = path.parts
        nearest = range(max(len(parts) - 3, 0), len(parts) - 1)
        kept = [n for n in nearest if is_split(parts[n]) and not told]
        return Path(*parts[min(cut, len(parts) - 1, *kept[-1:]) :]) if cut else path

    sample = {*written[:: len(written) // _LOOKED_FOR + 1]}
    cuts = range(max((len(path.parts) for path in sample), default=0))
    most, best = 0, (0, folders[0])
    for cut, folder in ((cut, folder) for cut in cuts for folder in folders):
        if (count := sum(map(os.path.exists, {folder / tail(p, cut) for p in sample}))) > most:
            most, best = count, (cut, folder)
        if most == len(sample):
            break
    found = [best[1] / tail(path, best[0]) for path in written]
    is_merged = best[0] and len({*found}) < len({*written})
    return [folders[0] / path for path in written] if is_merged else found


def is_split(name: str) -> bool:
    return any(name.lower() in spellings for spellings in SPLITS.values())


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    paths = (folder / name for name in visible_files(folder)) if folder.is_dir() else ()
    return [path for path in paths if path.suffix.lower() in suffixes]


def images_under(folder: Path) -> list[Path]:
    return files_under(folder, IMAGE_SUFFIXES)


def images_by_stem(folder: Path) -> dict[Path, Path]:
    """For annotations that have their image's name, but not its suffix."""
    return {path.relative_to(folder).with_suffix(""): path for path in images_under(folder)}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def first_existing(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def common_folder(folders: Iterable[Path]) -> Path:
    return Path(os.path.commonpath([*{*folders}]))


def lines_of(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path, _MOST_LIST_BYTES, "list").splitlines()), 1)
    return [(number, line) for number, line in lines if line]


def as_path(written: str) -> Path:
    return Path(written.strip().replace("\\", "/"))


def identified(home: Path, paths: Sequence[Path]) -> list[tuple[Path, str, int | str]]:
    """Each image with a name and an id: the name without its suffix, and a number if it is one.

    Images that would share an id, as a.jpg and a.png or 7.jpg and 007.jpg, are known by more.
    """
    names = [p.relative_to(home).as_posix() if p.is_relative_to(home) else p.name for p in paths]
    stems = (Path(name).with_suffix("").as_posix() for name in names)
    ids = [int(stem) if stem.isdecimal() else stem for stem in stems]
    for longer in (names, [path.as_posix() for path in paths]):
        users = Counter(each for each, _ in {*zip(ids, paths, strict=True)})
        ids = [each if users[each] == 1 else more for each, more in zip(ids, longer, strict=True)]
    return list(zip(paths, names, ids, strict=True))
