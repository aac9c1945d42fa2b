"""Data that has been opened, but not yet split or turned into tensors. No torch."""

import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from stoker.data.cache import Rows, UnreadableSamples, file_digests
from stoker.errors import DataError
from stoker.io.files import digest_text
from stoker.io.folders import left_out, printable, refuse_split_folders, visible_files

Index = NDArray[np.int64]
Column = Sequence[Any] | NDArray[Any] | Callable[[], NDArray[Any]]


@dataclass(kw_only=True, eq=False)
class Source(ABC):
    """The samples of one file, folder or object. The folds of an experiment share it."""

    noun: ClassVar[str] = "sample"
    """What messages call one sample."""
    without_columns: ClassVar[str] = "It has none to split by."
    """Advice for one who splits by a column where there are none."""

    title: str
    """What messages call them all."""
    labels: Sequence[Any] | None = None
    """Each sample's class or amounts, for a family that has a `Target`."""
    names: Sequence[str] | None = None
    """Each sample's path, as the user knows it."""
    rows: Index | None = None
    """Each sample's row in its table, where some were left out."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """What else is known about each sample, to split by: values, or a function that reads them."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told, however it is split."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def content(self) -> str | None:
        """A digest of the samples alone. None stands for the file or folder in the config."""
        return None

    def digest(self) -> str | None:
        """Of all that a run's results depend on."""
        if (content := self.content) is None:
            return None
        columns = {name: self.column(name).tolist() for name in self.columns}
        return digest_text(repr([content, as_list(self.labels), as_list(self.names), columns]))

    def column(self, name: str) -> NDArray[Any]:
        """A value for each sample."""
        if name not in self.columns:
            known = f"Its columns are {', '.join(self.columns)}." if self.columns else ""
            raise DataError(f"{self.title} has no column {name!r}. {known or self.without_columns}")
        values = self.columns[name]
        return values() if callable(values) else np.asarray(values)

    def usable(self) -> Index:
        """The samples to split and to predict. It may be costly, as finding a run never asks."""
        return np.arange(len(self))

    def strata(self) -> NDArray[Any] | None:
        """For a family without a `Target`: each sample's class, which splits keep in balance."""
        return None

    def hashes(self) -> NDArray[np.uint64] | None:
        """Equal for equal samples, which a drawn split keeps together."""
        return None

    def signatures(self, kinds: Collection[str] | None = None) -> dict[str, NDArray[np.uint64]]:
        """Hashes by which a later run knows these samples again, by what they are hashes of.

        Given the `kinds` that an earlier run has saved, it returns those that it can work out.
        """
        hashes = self.hashes() if kinds is None or "content" in kinds else None
        return {} if hashes is None else {"content": hashes}

    def id_kinds(self) -> set[str]:
        """The kinds of signature that are of a sample's name alone, and not of its content."""
        return set()

    def groups(self) -> NDArray[Any] | None:
        """A value for each sample, or None for one in no group. No split parts a group."""
        return None

    def hold(self) -> None:  # noqa: B027 (optional)
        """Several folds are about to read it, so it may keep what it would read again."""

    def thumbnails(self, places: Sequence[int], side: int) -> list[NDArray[np.uint8]]:
        """For the report: RGB pixels of these samples, at most `side` high and wide."""
        return []


@dataclass(kw_only=True, eq=False)
class Files(Source):
    """A file for each sample."""

    noun: ClassVar[str] = "file"
    without_labels: ClassVar[str] = "Put each class in a folder of its own."

    paths: Sequence[Any]

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def in_folder(cls, root: Any, suffixes: str | Sequence[str], *, labelled: bool) -> Self:
        """At any depth. If `labelled`, each has the name of its top folder as its class.

        Otherwise `root` may also be one file, or a list of them.
        """
        ends = tuple(map(str.lower, [suffixes] if isinstance(suffixes, str) else suffixes))
        if not labelled and (isinstance(root, list | tuple) or Path(root).is_file()):
            named = list(map(os.fspath, root if isinstance(root, list | tuple) else [root]))
            return cls(title=f"the {cls.noun}s", paths=named, names=named)
        if not (isinstance(root, str | os.PathLike) and Path(root).is_dir()):
            raise DataError(f"expected a folder of {cls.noun}s, not {str(root)[:200]}")
        root = Path(root)
        found, nouns = visible_files(root), f"{cls.noun}s"
        names = [name for name in found if name.lower().endswith(ends)]
        if not names:
            other = f" It holds {found[0]} and the like." if found else ""
            raise DataError(f"{root} holds no {nouns} ({', '.join(ends)}).{other}")
        others = [name for name in found if not name.lower().endswith(ends)]
        kind = ", ".join(ends) if cls.noun == Files.noun else nouns
        notes, labels = left_out(others, f"in {root} that are not {kind}"), None
        if labelled:
            outside = [name for name in names if "/" not in name]
            notes += left_out(outside, f"in {root} outside class folders")
            names = [name for name in names if "/" in name]
            labels = [unicodedata.normalize("NFC", printable(n[: n.index("/")])) for n in names]
            if not labels:
                raise DataError(f"the {nouns} in {root} have no labels. {cls.without_labels}")
            refuse_split_folders(root)
        start = os.path.join(root, "")  # noqa: PTH118 (a Path for each file would be slow)
        paths, shown = [start + name for name in names], [printable(name) for name in names]
        return cls(title=str(root), paths=paths, names=shown, labels=labels, notes=notes)

    @cached_property
    def digests(self) -> NDArray[np.uint64]:
        return file_digests([os.fspath(path) for path in self.paths], self.title)

    @property
    def content(self) -> str:
        return xxh3_128(self.digests.data).hexdigest()

    def hashes(self) -> NDArray[np.uint64]:
        """Only what a run trains on has its digests worked out by now, and kept in the cache."""
        if "digests" not in vars(self):
            self.digests = file_digests([os.fspath(path) for path in self.paths], None)
        return self.digests


@dataclass(kw_only=True, eq=False)
class Decodable(Source):
    """Samples that are costly to decode, and so are kept in the cache as rows of one shape."""

    _peers: Sequence["Decodable"] = field(default=(), repr=False, init=False)
    _decoded: dict[str, Rows] = field(default_factory=dict, repr=False, init=False)

    @staticmethod
    def together(sources: dict[str, Any]) -> dict[str, Any]:
        """The train source decodes the others too, so that one error names all unreadable files."""
        sources["train"]._peers = [each for name, each in sources.items() if name != "train"]
        return sources

    @abstractmethod
    def cached(self, form: Any) -> Rows:
        """Decodes the samples to this form, unless the cache has them."""

    def decoded(self, form: Any) -> Rows:
        """As `cached`, but once."""
        faults: list[str] = []
        for source in (self, *self._peers):
            try:
                if repr(form) not in source._decoded:
                    source._decoded[repr(form)] = source.cached(form)
            except UnreadableSamples as error:
                faults += error.faults
        if faults:
            raise UnreadableSamples(self.noun, list(dict.fromkeys(faults)))
        return self._decoded[repr(form)]


@dataclass(frozen=True, eq=False)
class Part:
    """The samples of a source that are in one split, or that a trained model is given."""

    source: Any
    """The `Source` that the family opened."""
    index: Index
    """Their places in it."""
    targets: NDArray[Any] | None = None
    """As the family's `Target` has encoded their labels: class numbers, or standardised amounts."""
    split: str | None = None
    """train, valid or test; None for new data."""
    training: bool = False
    """Whether the model is about to be trained on them, and so whether to augment."""
    notes: list[str] = field(default_factory=list)
    """A family adds what the user should be told about this split of the data."""
    roles: dict[str, str] = field(default_factory=dict)
    """A family adds, to the training part, what `check --data` shows."""
    bags: NDArray[np.int8] | None = None
    """Of the training part, if it is bagged: the bag from 1 up that holds each out, or -1."""

    def __len__(self) -> int:
        return len(self.index)

    def take(self, values: Sequence[Any]) -> list[Any]:
        """Its own, of a value for each sample of the source."""
        return list(map(list(values).__getitem__, self.index.tolist()))

    def names(self) -> NDArray[Any] | None:
        names = self.source.names
        return None if names is None else np.asarray(names, dtype=object)[self.index]

    def row_numbers(self) -> Index:
        return self.index if self.source.rows is None else self.source.rows[self.index]


def as_list(values: Any) -> Any:
    """An array or a Series prints cut short, and may not count from 0."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if values and hasattr(values[0], "tolist"):
        values = [each.tolist() for each in values]
    return values
