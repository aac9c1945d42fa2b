"""Finds the clips in a folder or in memory, with their labels. No torch."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.array_files import is_array_file
from stoker.data.folders import left_out, printable, refuse_split_folders, visible_files
from stoker.errors import DataError
from stoker.tasks.skeleton.arrays import USUAL_AXES
from stoker.tasks.skeleton.clips import Clips
from stoker.tasks.skeleton.ntu import NAMES, PROTOCOLS
from stoker.tasks.skeleton.patterns import LABEL, NTU_SUFFIX, Pattern
from stoker.tasks.skeleton.spec import SkeletonData

Fields = Mapping[str, str]

_KINDS = ".skeleton, .mat, .npy, .npz, .h5, .txt or .csv"


def open_split(source: Any, data: SkeletonData) -> Clips:
    """Those that a config names, less the actions that its protocol does not cover."""
    clips = labelled_clips(source, data.pattern, len(data.axes or USUAL_AXES))
    if data.protocol is None:
        return clips
    most, column, _ = PROTOCOLS[data.protocol]
    labels: Any = clips.labels
    if column not in clips.columns or not isinstance(labels[0], int):
        raise DataError(
            f"data.protocol: {data.protocol} needs NTU's names, as in S001C001P001R001A001, and "
            f"{clips.title} has others. Split with `test: {{where: {{{column}: […]}}}}`."
        )
    later = np.array(labels) > most
    which = f"of actions after the {most} that {data.protocol} covers"
    notes = left_out(np.array(clips.names or labels, object)[later].tolist(), which)
    return _some(clips, np.flatnonzero(~later).tolist(), notes) if notes else clips


def labelled_clips(source: Any, pattern: str | None, ndim: int) -> Clips:
    """`ndim` counts the axes of one clip."""
    if isinstance(source, tuple) and len(source) == 2 and not _is_path(source[1]):
        source = {"clips": source[0], "labels": source[1]}
    if isinstance(source, Mapping):
        return _with_columns(source, ndim)
    found = new_clips(source, (), ndim)
    if found.names is None:
        raise DataError("the arrays have no labels. Give (clips, labels).")
    fields, which = _fields(source, found.names, pattern)
    kept = [place for place, each in enumerate(fields) if each]
    if not kept:
        raise DataError(_unlabelled(found, pattern))
    strays = [name for name, each in zip(found.names, fields, strict=True) if not each]
    clips = _some(found, kept, left_out(strays, f"in {found.title} {which}"))
    columns = {name: _typed([fields[n][name] for n in kept]) for name in fields[kept[0]]}
    reading = {name: partial(np.array, values, object) for name, values in columns.items()}
    return replace(clips, labels=columns[LABEL], columns=reading)


def new_clips(source: Any, suffixes: Sequence[str], ndim: int) -> Clips:
    """Without labels. In a folder, files with these `suffixes` are preferred to other arrays."""
    if _is_path(source) and Path(source).is_dir():
        return _in_folder(Path(source), suffixes)
    is_one = _is_path(source) or getattr(source, "ndim", ndim + 1) <= ndim
    if not (is_one or hasattr(source, "ndim") or isinstance(source, Sequence)):
        raise DataError(f"expected a folder, files or arrays, not a {type(source).__name__}")
    items = [source] if is_one else list(source)
    if not items:
        raise DataError("there are no clips")
    if not all(map(_is_path, items)):
        return Clips(title="the arrays", items=[np.asarray(each) for each in items], labels=None)
    paths = [os.fspath(item) for item in items]
    for path in paths:
        if not Path(path).is_file():
            raise DataError(f"{path} does not exist")
        if not _is_clip(path):
            raise DataError(f"cannot tell what {path} is. A clip is a {_KINDS} file.")
    title = paths[0] if is_one else "the files"
    return Clips(title=title, items=paths, names=list(map(printable, paths)), labels=None)


def _in_folder(root: Path, suffixes: Sequence[str]) -> Clips:
    found = visible_files(root)
    names = [name for name in found if name.lower().endswith(tuple(suffixes) or NTU_SUFFIX)]
    names = names or list(filter(_is_clip, found))
    if not names:
        other = f" It holds {found[0]} and the like." if found else ""
        raise DataError(f"{root} holds no clips ({_KINDS}).{other}")
    notes = left_out(sorted({*found} - {*names}), f"in {root} of other kinds")
    paths, shown = [f"{root}{os.sep}{name}" for name in names], list(map(printable, names))
    return Clips(title=str(root), items=paths, names=shown, labels=None, notes=notes)


def _fields(source: Any, names: Sequence[str], pattern: str | None) -> tuple[list[Fields], str]:
    """What each file's name says, if anything, and a phrase for those that say nothing."""
    is_folder = _is_path(source) and Path(source).is_dir()
    paths = names if is_folder else [Path(name).absolute().as_posix() for name in names]
    naming = NAMES if pattern is None else Pattern(pattern)
    fields: list[Fields] = [naming.fields(path) or {} for path in paths]
    if pattern is not None or any(fields) or not is_folder:
        return fields, f"that do not match {pattern}" if pattern else "without NTU's names"
    refuse_split_folders(Path(source))
    folders = [unicodedata.normalize("NFC", name).partition("/") for name in names]
    return [{LABEL: top} if rest else {} for top, _, rest in folders], "outside class folders"


def _with_columns(source: Mapping[str, Any], ndim: int) -> Clips:
    if not {"clips", "labels"} <= source.keys():
        raise DataError("expected `clips` and `labels`, and any further columns to split by")
    clips = new_clips(source["clips"], (), ndim)
    columns = {name: np.asarray(values) for name, values in source.items() if name != "clips"}
    for name, values in columns.items():
        if values.shape != (len(clips),):
            raise DataError(f"there are {len(clips):,} clips, but {name} is {values.shape}")
    if (labels := columns.pop("labels")).dtype.kind == "f":
        if not (labels == labels.round()).all():
            raise DataError("the labels are not all whole numbers, so they are not classes")
        labels = labels.astype(int)
    reading = {name: values.copy for name, values in columns.items()}
    return replace(clips, labels=labels.tolist(), columns=reading)


def _some(clips: Clips, places: Sequence[int], notes: list[str]) -> Clips:
    def of(values: Any) -> Any:
        return None if values is None else [values[place] for place in places]

    if not places:
        raise DataError(f"no clip of {clips.title} is left. {' '.join(notes)}")
    columns = {name: read()[places].copy for name, read in clips.columns.items()}
    parts = {key: of(getattr(clips, key)) for key in ("items", "names", "labels")}
    return replace(clips, **parts, columns=columns, notes=clips.notes + notes)


def _unlabelled(found: Clips, pattern: str | None) -> str:
    example = repr((found.names or [""])[0])
    if pattern is not None:
        return f"no file of {found.title} matches {pattern!r}. One is called {example}."
    return (
        f"the clips of {found.title}, such as {example}, have no labels. Put each class in a "
        'folder of its own, or set data.pattern, as in "a{label}_s{subject}.mat".'
    )


def _typed(values: list[str]) -> list[Any]:
    return list(map(int, values)) if all(map(str.isdecimal, values)) else values


def _is_clip(name: str) -> bool:
    return name.lower().endswith(NTU_SUFFIX) or is_array_file(Path(name))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
