"""Texts from a table, a file of lines or Python, and their tokens. No torch."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stoker.errors import DataError
from stoker.family.data import Hashes, Index, Source, TwoReadings
from stoker.family.labels import column_of, read_labels
from stoker.io.spreadsheets import PARQUET, TEXTS, WORKBOOKS, table_suffix
from stoker.io.tables import Table, listed, open_table
from stoker.io.tables.cells import Conventions, read_cells
from stoker.io.tables.dates import read_moments
from stoker.io.tables.table import loosely
from stoker.io.text import read_text

if TYPE_CHECKING:
    from stoker.tasks.text.config import TextData

_LINES = (".txt", ".text", ".list", ".lst", "")
_FILES = (*TEXTS, *WORKBOOKS, *PARQUET, ".text", ".json", ".jsonl")
_MOST_BYTES = 8 << 30
_BLOCK = 4096  # texts that are tokenised at once
_MANY = 0.1  # of the texts, from which those with several labels are no mere mistakes


class Tokenizer(NamedTuple):
    """All that turns texts into a model's inputs."""

    definition: str
    """The content of a tokenizer.json, which cuts at `max_length`."""
    max_length: int
    pad_id: int
    has_types: bool
    """Whether the model is told which text of a pair a token is from."""


class Tokens(NamedTuple):
    """Of all the texts, end to end."""

    ids: NDArray[np.int32]
    types: NDArray[np.int8]
    starts: Index
    lengths: Index
    are_cut: NDArray[np.bool_]

    def places(self, texts: Index) -> Index:
        """Of these texts' tokens, in their order."""
        lengths = self.lengths[texts]
        shifts = self.starts[texts] - (np.cumsum(lengths) - lengths)
        places: Index = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        return places


@dataclass(kw_only=True, eq=False)
class Texts(Source):
    noun: ClassVar[str] = "text"

    texts: list[list[str]]
    """One column, or the two of pairs."""
    kind: str = "auto"
    ids: NDArray[Any] | None = None
    _tokens: dict[Tokenizer, Tokens] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.texts[0])

    def hashes(self) -> Hashes:
        return self._hashes

    @cached_property
    def _hashes(self) -> Hashes:
        return np.array(list(map(xxh3_64_intdigest, _keys(self.texts))), np.uint64)

    def groups(self) -> NDArray[Any] | None:
        return self.ids

    def tokens(self, tokenizer: Tokenizer) -> Tokens:
        """Made once, for all the splits and folds."""
        if tokenizer not in self._tokens:
            self._tokens[tokenizer] = _tokenise(self.texts, tokenizer)
        return self._tokens[tokenizer]


def open_texts(data: "TextData", source: Any, kind: str, labelled: bool) -> Texts:
    if not labelled and (bare := _bare_texts(source, data)):
        return bare
    source = Path(source) if isinstance(source, str) else source
    table = open_table(source, data.header)
    texts = texts_in(table, data.text)
    rows, labels, notes = np.arange(len(texts[0])), None, list[str]()
    if labelled:
        kind, found = labels_in(table, source, texts, table.require(data.target), kind, notes)
        rows, labels = np.array(list(found)), list(found.values())
        texts = [[column[row] for row in found] for column in texts]
    if empty := sum(not "".join(each).strip() for each in zip(*texts, strict=True)):
        notes.append(f"{empty:,} of the texts of {table.title} are empty.")
    ids = None
    if data.id is not None and (table.find(data.id) or source is data.train):
        (name,) = table.require([data.id])
        ids = np.array([cell if cell != "" else None for cell in _plain(table, name)], object)[rows]
    columns = {name: partial(column_of, table, name, rows) for name in table.names}
    for split in (data.valid, data.test):
        if split and (time := split.ordered_by) and time in columns:
            columns[time] = partial(_moments, table, time, rows, data.day_first)
    return Texts(
        title=table.title,
        texts=texts,
        labels=labels,
        rows=rows,
        columns=columns,
        kind=kind,
        ids=ids,
        notes=[*table.notes, *notes],
    )


def _moments(table: Table, name: str, rows: Index, day_first: bool | None) -> NDArray[Any]:
    return read_moments(*read_cells(table, [name], Conventions(day_first=day_first), rows))


def _plain(table: Table, name: str) -> list[Any]:
    return list(table.read([name])[name].to_pylist())


def texts_in(table: Table, names: Sequence[str]) -> list[list[str]]:
    columns = table.read(names).values()
    return [[cell or "" for cell in column.cast(pa.string()).to_pylist()] for column in columns]


def _keys(texts: Sequence[Sequence[str]]) -> list[bytes]:
    """Equal for texts that differ only in case and spacing, which many tokenizers cannot see."""
    spaced = ([" ".join(text.casefold().split()) for text in column] for column in texts)
    return ["\n".join(each).encode() for each in zip(*spaced, strict=True)]


def labels_in(
    table: Table,
    source: Any,
    texts: list[list[str]],
    targets: list[str],
    kind: str,
    notes: list[str],
) -> tuple[str, dict[int, Any]]:
    """People disagree about texts, so rows give one text its tags only where `kind` says so."""
    keys = _keys(texts)
    samples = keys if kind == "multilabel" else range(len(keys))
    found, labels = read_labels(
        table, source, list(map(str, samples)), targets, kind, notes, "text"
    )
    if kind == "auto" and found == "multiclass":
        each = defaultdict(set)
        for row, label in labels.items():
            each[keys[row]].add(label)
        several = [row for row in labels if len(each[keys[row]]) > 1]
        count = len({keys[row] for row in several})
        if count > 1 and count >= _MANY * len(each) and len(set(labels.values())) > 2:
            raise TwoReadings(
                f"{table.title} gives {count:,} of its {len(each):,} texts different labels, such "
                f"as {listed(sorted(map(str, each[keys[several[0]]])))} for that in row "
                f"{several[0] + 1}. If those are tags, set data.kind to multilabel. To train on "
                "every row as it is, set it to multiclass.",
                "multilabel",
            )
    return found, labels


def _bare_texts(source: Any, data: "TextData") -> Texts | None:
    """Those that come without columns. None for a table."""
    title, count, notes = "the input", len(data.text), []
    if isinstance(source, str) and not _names_a_file(source):
        source = [source]
    elif isinstance(source, str | os.PathLike):
        if table_suffix(path := Path(source)) not in _LINES or count > 1 or path.is_dir():
            return None
        lines = re.split(r"\r\n|[\r\n]", read_text(path, _MOST_BYTES, "text file"))
        if lines[0] == data.text[0]:
            notes.append(f"The first line of {path} is taken for the name of the column.")
            del lines[0]
        elif data.header is True and _is_header(lines[0], data):
            return None
        title, source = str(path), lines if any(lines[-1:]) else lines[:-1]
    elif hasattr(source, "columns") or isinstance(source, Mapping):
        return None
    elif count == 2 and isinstance(source, tuple) and source and isinstance(source[0], str):
        source = [source]
    if not (items := list(source) if hasattr(source, "__iter__") else [source]):
        raise DataError(f"{title} has no text")
    if isinstance(items[0], Mapping):
        return None
    rows = [[*item] if isinstance(item, list | tuple | np.ndarray) else [item] for item in items]
    for place, row in enumerate(rows):
        if len(row) != count or not all(isinstance(text, str) for text in row):
            wanted = "a text" if count == 1 else "a pair of texts"
            raise DataError(f"item {place} of {title} is {items[place]!r:.80}, and not {wanted}")
    return Texts(title=title, texts=list(map(list, zip(*rows, strict=True))), notes=notes)


def _names_a_file(text: str) -> bool:
    is_like_one = len(text) < 4096 and table_suffix(Path(text)) in _FILES
    return is_like_one and (len(text.split()) == 1 or os.path.isfile(text))  # noqa: PTH113


def _is_header(line: str, data: "TextData") -> bool:
    """The first of plain lines may well have the column's name among its words."""
    names = [loosely(name.strip('" ')) for name in re.split(r"[;\t|]|,(?! )", line)]
    return loosely(data.text[0]) in names


def _tokenise(texts: Sequence[Sequence[str]], tokenizer: Tokenizer) -> Tokens:
    import tokenizers

    encode = tokenizers.Tokenizer.from_str(tokenizer.definition).encode_batch_fast
    samples = texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))
    ids, types, lengths, are_cut = [], [], list[int](), list[bool]()
    for start in range(0, len(samples), _BLOCK):
        encoded = encode(samples[start : start + _BLOCK])
        # GPT-2 makes no token of an empty text, and a model needs one to look at.
        rows = [each.ids or [tokenizer.pad_id] for each in encoded]
        ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
        types.append(np.fromiter(chain.from_iterable(e.type_ids or [0] for e in encoded), np.int8))
        lengths += map(len, rows)
        are_cut += (bool(each.overflowing) for each in encoded)
    sizes = np.array(lengths, np.int64)
    starts = np.cumsum(sizes) - sizes
    return Tokens(np.concatenate(ids), np.concatenate(types), starts, sizes, np.array(are_cut))
