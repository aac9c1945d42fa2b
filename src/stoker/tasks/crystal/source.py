"""Structures and their labels, from tables, XYZ files, JSON, folders and Python. No torch."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from ase import Atoms
from numpy.typing import NDArray

from stoker.errors import DataError, Unreadable
from stoker.family.data import Source, TwoReadings, UnreadableSamples, cached_arrays, file_digests
from stoker.family.labels import LABEL_NAMES, column_of, read_labels
from stoker.io.files import digest_text
from stoker.io.folders import left_out, printable, visible_files
from stoker.io.spreadsheets import PARQUET, TEXTS, WORKBOOKS, table_suffix
from stoker.io.tables import Table, listed, open_table
from stoker.io.text import read_json
from stoker.tasks.crystal.graphs import Graphs, graph_of
from stoker.tasks.crystal.structures import XYZ, crystal_of, explaining, frames_in, is_structure

if TYPE_CHECKING:
    from stoker.tasks.crystal.config import CrystalData

_FORMAT = 1  # of the graphs in the cache
_PROBES = 32
_UNLABELLED = "has no labels. Give a table of structures and their labels."

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class Structures(Source):
    noun: ClassVar[str] = "structure"

    items: list[Any]
    """Paths, or what `is_structure` takes."""
    data: "CrystalData"
    kind: str = "auto"
    is_kept: bool = False
    """Whether their graphs go into the cache. New data leaves nothing there."""

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def content(self) -> str:
        paths = [item for item in self.items if isinstance(item, str)]
        files = dict(zip(paths, file_digests(paths, self.title).tolist(), strict=True))
        return digest_text(
            repr([files[x] if isinstance(x, str) else _digest(x) for x in self.items])
        )

    def hashes(self) -> NDArray[np.uint64]:
        return self.graphs.hashes

    @cached_property
    def graphs(self) -> Graphs:
        if not self.is_kept:
            return self._read()
        libraries = list(map(version, ("ase", "pymatgen-core", "vesin")))
        key = repr([_FORMAT, libraries, self.data.neighbours, self.data.cutoff, self.content])
        return Graphs(**cached_arrays(digest_text(key), lambda: vars(self._read())))

    def _read(self) -> Graphs:
        if self.is_kept:
            log.info("Finding the neighbours in %s structures, once.", f"{len(self):,}")
        graphs, faults = [], []
        for place, item in enumerate(self.items):
            try:
                graphs.append(graph_of(crystal_of(item), self.data.neighbours, self.data.cutoff))
            except Unreadable as error:
                row = place if self.rows is None else self.rows[place]
                name = item if isinstance(item, str) else f"{self.title}, structure {row + 1}"
                faults.append(f"{name}: {error}")
        if faults:
            raise UnreadableSamples(self.noun, faults)
        return Graphs.joined(graphs)


def _digest(item: Any) -> str:
    if isinstance(item, Atoms):
        arrays = item.numbers, item.positions, item.cell.array, item.pbc
        item = [each.tolist() for each in arrays], item.info.get("occupancy")
    return digest_text(repr(item.as_dict() if hasattr(item, "as_dict") else item))


class Listing(NamedTuple):
    """All the structures of a source, and what else it says of each."""

    items: list[Any]
    names: list[str] | None = None
    table: Table | None = None
    column: str | None = None
    """The one that the structures are from."""
    notes: Sequence[str] = ()

    def others(self) -> list[str]:
        names = self.table.names if self.table else []
        return [name for name in names if name != self.column and not name.startswith("Unnamed: ")]


def open_structures(
    data: "CrystalData", source: Any, kind: str | None, is_kept: bool
) -> Structures:
    """With labels of this `kind`, unless it is None."""
    found = _listing(data, source)
    title = str(source) if isinstance(source, str | Path) else "the data"
    rows, labels, columns, notes = list(range(len(found.items))), None, {}, list(found.notes)
    if not rows:
        raise DataError(f"{title} holds no structure (CIF, POSCAR or extended XYZ)")
    if kind is not None:
        kind = "multilabel" if data.separator else kind
        if not (table := found.table) or not (others := found.others()):
            raise DataError(f"{title} {_UNLABELLED}")
        usual = [name for name in others if name.lower() in LABEL_NAMES]
        targets = table.require(data.target or [_only(usual or others, others, title, "target")])
        keys = found.names or list(map(str, rows))
        kind, known = read_labels(table, source, keys, targets, kind, notes, Structures.noun)
        rows, labels = list(known), list(known.values())
        columns = {name: partial(column_of, table, name, np.array(rows)) for name in others}
    return Structures(
        title=title,
        items=[found.items[row] for row in rows],
        names=found.names and [found.names[row] for row in rows],
        labels=labels,
        rows=np.array(rows),
        columns=columns,
        notes=[*(found.table.notes if found.table else ()), *notes],
        data=data,
        kind=kind or "auto",
        is_kept=is_kept,
    )


def guessed_labels(data: "CrystalData", source: Path) -> tuple[str, list[str], str]:
    """For a starter: the likeliest column of labels, the others, and its kind."""
    found = _listing(data, source)
    if not found.table or not (others := found.others()):
        raise DataError(f"{source} {_UNLABELLED}")

    def promise(name: str) -> tuple[bool, bool, int]:
        assert found.table is not None
        has_fractions = any(re.fullmatch(r"-?\d*[.,]\d+", x) for x in found.table.first_cells(name))
        return name.lower() in LABEL_NAMES, has_fractions, others.index(name)

    target = max(others, key=promise)
    try:
        keys = list(map(str, range(len(found.items))))
        kind = read_labels(found.table, source, keys, [target], "auto", [], Structures.noun)[0]
    except TwoReadings as doubt:
        kind = doubt.guess
    return target, [name for name in others if name != target], kind


def _listing(data: "CrystalData", source: Any) -> Listing:
    if isinstance(source, str | Path):
        return _on_disk(data, Path(source))
    if not is_structure(source) and (isinstance(source, Mapping) or hasattr(source, "columns")):
        return _of_columns(data, source, "the data")
    items = source if isinstance(source, Iterable) and not is_structure(source) else [source]
    items = [os.fspath(each) if isinstance(each, Path) else each for each in items]
    if items and isinstance(items[0], Mapping) and not is_structure(items[0]):
        return _of_columns(data, _by_column(items), "the data")
    if items and all(isinstance(each, Atoms) for each in items):
        return _of_frames(items, "the data")
    return Listing(items, items if all(isinstance(each, str) for each in items) else None)


def _on_disk(data: "CrystalData", path: Path) -> Listing:
    if path.is_dir():
        names = list(filter(is_structure, files := visible_files(path)))
        notes = left_out(sorted({*files} - {*names}), f"in {path} that are not structures")
        return Listing([str(path / n) for n in names], list(map(printable, names)), notes=notes)
    if table_suffix(path) in XYZ:
        try:
            with explaining():
                frames = frames_in(path)
        except Unreadable as error:
            raise DataError(f"cannot read {path}: {error}") from None
        names = [f"{path.name}@{place}" for place in range(len(frames))]
        return _of_frames(frames, str(path))._replace(names=names)
    if table_suffix(path) == ".json":
        return _of_json(data, read_json(path, "table of structures"), str(path))
    if is_structure(path.name) and table_suffix(path) not in (*TEXTS, *WORKBOOKS, *PARQUET):
        return Listing([str(path)], [str(path)])
    return _of_table(data, open_table(path, data.header), path.absolute().parent)


def _of_json(data: "CrystalData", content: Any, title: str) -> Listing:
    """One structure of pymatgen's, or a table in pandas' `split` form (Matbench's) or `records`."""
    if is_structure(content):
        return Listing([content], [title])
    try:
        if isinstance(content, dict):
            content = [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
        columns = _by_column(content)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            f"{title} is neither a structure of pymatgen's nor a table of them. Save a DataFrame "
            "with to_json(orient='split')."
        ) from None
    return _of_columns(data, columns, title, Path(title).absolute().parent)


def _by_column(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _of_frames(frames: list[Atoms], title: str) -> Listing:
    rows = [each.info | getattr(each.calc, "results", {}) for each in frames]
    return Listing(frames, table=_table_of(_by_column(rows), title))


def _table_of(columns: Mapping[Any, Any], title: str) -> Table | None:
    """Of those that hold plain values, unlike forces or structures."""
    plain = {k: v for k, v in columns.items() if not any(map(_is_compound, v))}
    if table := open_table(plain) if plain else None:
        table.title = title
    return table


def _is_compound(cell: Any) -> bool:
    return hasattr(cell, "__len__") and not isinstance(cell, str)


def _of_columns(data: "CrystalData", frame: Any, title: str, folder: Path | None = None) -> Listing:
    columns = {str(name): frame[name] for name in getattr(frame, "columns", frame)}
    held = [k for k, v in columns.items() if any(_is_compound(x) and is_structure(x) for x in v)]
    table = _table_of(columns, title)
    if table and not held:
        return _of_table(data, table, folder or Path.cwd())
    name = data.path if data.path in held else _only(held, list(columns), title, "path")
    return Listing(list(columns[name]), None, table, name)


def _of_table(data: "CrystalData", table: Table, folder: Path) -> Listing:
    """New data is looked for in its table's folder first, and else where training's was."""
    is_new = data.train is None
    roots = [folder, data.root or folder] if is_new else [data.root or folder]

    def homes(cells: Sequence[str]) -> list[Path]:
        return [root for root in roots if any(os.path.isfile(_located(root, x)) for x in cells)]  # noqa: PTH113

    def lists_files(name: str) -> bool:
        cells = table.first_cells(name)[:_PROBES]
        return any(map(is_structure, cells)) or bool(homes(cells))

    if data.header is True and homes(table.names):
        raise DataError(f"{table.title} has no header. Set data.header to [path, target].")
    found = [data.path] if data.path else list(filter(lists_files, table.names))
    (column,) = table.require([_only(found, table.names, table.title, "path")])
    names = [(x or "").strip() for x in table.read([column])[column].cast("string").to_pylist()]
    root = (homes(names) or roots)[0]
    return Listing([_located(root, name) if name else None for name in names], names, table, column)


def _located(root: Path, name: str) -> str:
    """A bare id stands for its CIF."""
    path = str(root / name.strip().replace("\\", "/"))
    return next(filter(os.path.isfile, (path, f"{path}.cif")), path)


def _only(found: list[str], names: list[str], title: str, key: str) -> str:
    if len(found) != 1:
        what = {"path": "structures or their files", "target": "labels"}[key]
        raise DataError(
            f"cannot tell which column of {title} holds the {what}. Set data.{key} to one of "
            f"{listed(names)}."
        )
    return found[0]
