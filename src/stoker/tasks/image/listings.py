"""Images that a table lists, by path and label. No torch."""

import os
import posixpath
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.family.labels import LABEL_NAMES, are_flags, column_of, read_labels
from stoker.io.folders import IMAGE_SUFFIXES
from stoker.io.tables import Table, listed, open_table
from stoker.tasks.image.images import Pictures
from stoker.tasks.image.recipe import Columns

_PROBES = 32


def listed_images(source: Any, columns: Columns, *, labelled: bool, is_new: bool) -> Pictures:
    """The paths of new data start from its own folder, or else from where training's did."""
    table = open_table(source)
    path, targets = find_columns(table, columns, labelled=labelled)
    names = [str(cell or "").strip() for cell in table.read([path])[path].to_pylist()]
    rows, labels, kind, notes = np.arange(len(names)), None, columns.kind, []
    if targets:
        if columns.target is None and targets[0].lower() not in LABEL_NAMES:
            which = "columns" if len(targets) > 1 else "column"
            notes.append(
                f"The labels of {table.title} are taken from its {which} {listed(targets)}."
            )
        files = list(map(_same_file, names))
        kind, found = read_labels(table, source, files, targets, kind, notes, "image")
        rows, labels = np.array(list(found)), list(found.values())
        names = [names[row] for row in rows]
    if "" in names:
        raise DataError(f"{table.title}, row {rows[names.index('')] + 1}: no path in {path!r}")
    beside = os.fspath(Path(source).absolute().parent if isinstance(source, Path) else Path.cwd())
    roots = [beside, columns.root or beside] if is_new else [columns.root or beside]
    relative = [name.replace("\\", "/") for name in names]
    root = _root_of(relative, roots, table.title)
    unsplittable = targets if kind == "multilabel" else ()
    others = [name for name in table.names if name not in (path, *unsplittable)]
    return Pictures(
        title=table.title,
        paths=[os.path.join(root, name) for name in relative],  # noqa: PTH118
        names=names,
        labels=labels,
        rows=rows,
        columns={name: partial(column_of, table, name, rows) for name in others},
        kind=kind,
        notes=[*table.notes, *notes],
    )


def find_columns(table: Table, columns: Columns, *, labelled: bool) -> tuple[str, list[str]]:
    """The names of the column of paths and, if `labelled`, of those of labels."""
    if any(name.lower().endswith(IMAGE_SUFFIXES) for name in table.names):
        raise DataError(f"{table.title} has no header. Add a first line such as: path,label")
    if columns.path is not None:
        (path,) = table.require([columns.path])
    else:
        found = [name for name in table.names if _holds_paths(table, name)]
        path = _only(found, table, "file names", "path")
    if not labelled:
        return path, []
    if (target := columns.target) is not None:
        return path, table.require([target] if isinstance(target, str) else target)
    others = [name for name in table.names if name != path and not name.startswith("Unnamed: ")]
    usual = [name for name in others if name.lower() in LABEL_NAMES]
    if not usual and len(others) > 1 and are_flags(table, others):
        return path, others
    return path, [_only(usual or others, table, "labels", "target")]


def _only(found: list[str], table: Table, what: str, key: str) -> str:
    if len(found) != 1:
        raise DataError(
            f"cannot tell which column of {table.title} holds the {what}. Set data.{key} to one "
            f"of {listed(table.names)}{', or to several' if key == 'target' else ''}."
        )
    return found[0]


def _holds_paths(table: Table, name: str) -> bool:
    try:
        _, (cells,) = next(table.blocks([name]))
    except DataError:
        if name == table.names[0]:
            raise
        return False  # a column of lists, say
    return any(
        str(cell).strip().lower().endswith(IMAGE_SUFFIXES) for cell in cells[:_PROBES].to_pylist()
    )


def _root_of(names: list[str], roots: list[str], title: str) -> str:
    probes = names[:: max(len(names) // _PROBES, 1)]
    for root in roots:
        if any(Path(root, name).is_file() for name in probes):
            return root
    raise DataError(
        f"the images that {title} lists are not there, such as {Path(roots[0], names[0])}. Paths "
        "start from the table's folder, unless data.root names another."
    )


def _same_file(path: str) -> str:
    return path and posixpath.normpath(path.replace("\\", "/"))
