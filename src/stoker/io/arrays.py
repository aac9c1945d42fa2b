"""The arrays in NPY, NPZ, MAT, HDF5 and text files, by name. Nothing is unpickled. No torch."""

import csv
import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from stoker.errors import DataError, StokerError, needs_extra
from stoker.io.keys import GAPS
from stoker.io.text import check_archive, check_growth, most_unpacked, read_text

Lines = dict[int, list[str]]
"""Cells, by the number of their line."""

_MOST_BYTES = 8 << 30
_GAPS = frozenset((*GAPS, "NA"))
_COMMENT = re.compile(r"(?!#[A-Z/0]+[!?]?(?:[,;\s]|$))#.*")  # but #N/A is a spreadsheet's cell
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+")
_ADVICE = (
    "It should hold numbers alone, with a point for decimals, and commas or spaces between them"
)


def read_numbers(path: Path) -> NDArray[np.float64]:
    """Comments and a header are skipped, and a gap is NaN. A fault is a ValueError.

    A row of empty cells stays, as the rows after it would otherwise stand for other joints.
    """
    lines = enumerate(read_text(path, _MOST_BYTES, "text file").splitlines(), 1)
    bare = ((number, _COMMENT.sub("", line) if "#" in line else line) for number, line in lines)
    texts = {number: line for number, line in bare if line.strip(" ")}
    if not (filled := [number for number, line in texts.items() if line.strip(",; \t")]):
        raise ValueError("it is empty")
    marks = ";\t," if path.suffix.lower() == ".tsv" else ";,"  # elsewhere, tabs may only align
    delimiter = next((mark for mark in marks if mark in texts[filled[-1]]), None)
    rows = {number: row for number, text in texts.items() if (row := _cells(text, delimiter))}
    rows = _without_margins(rows, filled)
    if delimiter in (";", "\t"):
        rows = _with_points(rows)
    matrix = np.empty((len(rows), width := len(rows[min(rows)])))
    for place, (number, row) in enumerate(rows.items()):
        if len(row) != width and any(row):
            raise ValueError(f"line {number} has {len(row)} cells, not {width}. {_ADVICE}")
        try:
            matrix[place] = [
                np.nan if c in _GAPS else float(c) for c in (row if any(row) else [""])
            ]
        except ValueError as error:
            cell = str(error).partition(": ")[2]
            raise ValueError(f"line {number} has {cell}. {_ADVICE}") from None
    return matrix


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.split()
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells] if delimiter in line or line.strip() else []


def _without_margins(rows: Lines, filled: list[int]) -> Lines:
    """Less a header, pandas' column of row numbers, and a delimiter that ends every line."""
    first = rows[filled[0]]
    if all(not row[-1] for row in rows.values()):
        rows, first = {number: row[:-1] for number, row in rows.items()}, first[:-1]
    if len(filled) < 2 or not _is_header(first, rows[filled[1]]):
        return rows
    rows = {number: row for number, row in rows.items() if number > filled[0]}
    is_indexed = not first[0] and _counts([rows[number][0] for number in filled[1:]])
    return {number: row[1:] for number, row in rows.items()} if is_indexed else rows


def _is_header(first: list[str], second: list[str]) -> bool:
    """Names, or the 0, 1, 2… that pandas writes. A few of those may be a point's coordinates."""
    if len(names := first if first[0] else first[1:]) > 1 and _counts(names):
        return len(names) > 3 or any("." in cell or "," in cell for cell in second)
    return not any(map(_is_number, first)) and not _GAPS.issuperset(first)


def _with_points(rows: Lines) -> Lines:
    """Commas are decimal if no cell has a point, and one of them cannot be a thousand."""
    cells = [cell for row in rows.values() for cell in row if "," in cell or "." in cell]
    if any("." in cell for cell in cells) or all(map(_THOUSANDS.fullmatch, cells)):
        return rows
    return {number: [cell.replace(",", ".") for cell in row] for number, row in rows.items()}


def _counts(cells: list[str]) -> bool:
    return cells == list(map(str, range(len(cells))))


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


Array = NDArray[Any]
Opener = Callable[[], IO[bytes]]

_BLOCK_BYTES = 8 << 20
_MOST_LISTED = 12
_HDF5_DAMAGE = (RuntimeError, KeyError)
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    struct.error,
    zlib.error,
    zipfile.BadZipFile,
    *_HDF5_DAMAGE,
)


@dataclass(frozen=True)
class LazyArray:
    """An array that is read in blocks of rows, since it may be larger than memory."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Callable[[], Iterator[Array]]
    file: tuple[Path, str] | None = None
    """With the array's name in it."""

    @classmethod
    def of(cls, array: Any, file: tuple[Path, str] | None = None) -> Self:
        array = as_array(array)
        return cls(array.shape, array.dtype, partial(_slices, array), file)

    @property
    def nbytes(self) -> int:
        """An axis of length 0 does not make the others harmless."""
        return math.prod(max(side, 1) for side in self.shape) * max(self.dtype.itemsize, 1)

    def whole(self) -> Array:
        blocks = list(self.blocks())
        return np.concatenate(blocks) if blocks else np.empty(self.shape, self.dtype)


def as_array(data: Any) -> Array:
    """Of nested lists, a frame, a sparse matrix, or a tensor on any device."""
    if hasattr(data, "detach"):
        data = data.detach().cpu()
        data = data.float() if "bfloat" in str(data.dtype) else data  # which NumPy lacks
    try:
        return np.asarray(data.toarray() if hasattr(data, "toarray") else data)
    except ValueError:
        raise DataError("the rows of a nested list differ in length") from None


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def open_arrays(path: Path, wanted: str | None = None) -> dict[str, LazyArray]:
    """The one array of an NPY or text file is called "". A single value has the shape (1,).

    What lies in a group or a struct is `outer/inner`, and the cells of `outer` are `outer/0`….
    A MAT file is read at once, so it leaves out the other variables if it has the `wanted` one.
    """
    if not is_array_file(path):
        raise DataError(f"cannot read {path}: arrays are read from {', '.join(_READERS)} files")
    with explained(path):
        path.open("rb").close()  # so that a missing file is reported alike for every format
        read = _READERS[path.suffix.lower()]
        return dict(_mat(path, wanted) if read is _mat else read(path))


def check_promise(path: Path, arrays: Iterable[LazyArray], more_bytes: int = 0) -> None:
    """Of the shapes in a file's headers, before anything is laid out to hold them."""
    packed, promised = path.stat().st_size + more_bytes, sum(each.nbytes for each in arrays)
    is_plain = path.suffix.lower() not in (".gz", ".npz", ".h5", ".hdf5")
    if is_plain and promised > most_unpacked(packed):
        raise DataError(f"cannot read {path}: it is cut short")
    check_growth(path, packed, promised)


def read_array(path: Path, name: str | None = None) -> Array:
    """The array of that name, or the file's only one."""
    return pick(open_arrays(path, name), name, str(path)).whole()


def pick(arrays: Mapping[str, LazyArray], name: str | None, title: str) -> LazyArray:
    if len(arrays) == 1 and (not name or "" in arrays):
        return next(iter(arrays.values()))
    if name and name in arrays:
        return arrays[name]
    problem = f"has no array {name!r}" if name else "needs the name of one array"
    raise DataError(f"{title} {problem}. It has: {contents(arrays)}")


def contents(arrays: Mapping[str, LazyArray]) -> str:
    """Names and shapes, as a message shows them."""
    shown = [f"{name} {array.shape}".strip() for name, array in arrays.items()]
    more = f" and {len(shown) - _MOST_LISTED:,} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more or "nothing"


def streamed(
    opener: Opener,
    file: tuple[Path, str],
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> LazyArray:
    """The array whose rows lie one after another from `offset` on."""

    def blocks() -> Iterator[Array]:
        step, row_bytes = rows_per_block(shape, dtype), math.prod(shape[1:]) * dtype.itemsize
        with explained(file[0]), opener() as stream:
            stream.seek(offset)
            for start in range(0, shape[0], step):
                count = min(step, shape[0] - start)
                if len(content := stream.read(count * row_bytes)) < count * row_bytes:
                    raise ValueError("it is cut short")
                yield np.frombuffer(content, dtype).reshape(count, *shape[1:])
            stream.read(1)  # at its end, gzip compares its checksum

    return LazyArray(shape, dtype, blocks, file)


def opener_of(path: Path) -> Opener:
    unpacking: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return partial(unpacking, path, "rb")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns what a damaged or missing file raises into a clear error."""
    try:
        yield
    except StokerError:
        raise
    except RecursionError:
        raise DataError(f"{path} contains itself, or is nested hundreds of levels deep") from None
    except _DAMAGE as error:
        raise DataError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def rows_per_block(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return max(_BLOCK_BYTES // max(math.prod(shape[1:]) * dtype.itemsize, 1), 1)


def _slices(array: Any) -> Iterator[Array]:
    if not array.shape:
        array = np.reshape(array[()], 1)
    step = rows_per_block(array.shape, array.dtype)
    return (array[start : start + step] for start in range(0, len(array), step))


def _npy(path: Path) -> Iterator[tuple[str, LazyArray]]:
    check_promise(path, [array := _member(opener_of(path), (path, ""))])
    yield "", array


def _npz(path: Path) -> Iterator[tuple[str, LazyArray]]:
    archive = zipfile.ZipFile(path)  # open while its arrays live: its index is slow to read
    check_archive(path, archive)
    names = [member.removesuffix(".npy") for member in archive.namelist() if member[-4:] == ".npy"]
    found = {name: _member(partial(archive.open, f"{name}.npy"), (path, name)) for name in names}
    check_promise(path, found.values())
    yield from found.items()


def _member(opener: Opener, file: tuple[Path, str]) -> LazyArray:
    with opener() as stream:
        is_first = npy.read_magic(stream)[0] == 1
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        try:
            shape, is_fortran, dtype = read(stream)
        except (SyntaxError, TokenError, TypeError, MemoryError):
            raise ValueError("its header is damaged") from None
        if min(shape, default=0) < 0:
            raise ValueError("its header is damaged")
        offset = stream.tell()

    def at_once() -> Iterator[Array]:
        with explained(file[0]), opener() as stream:
            if dtype.hasobject:
                raise ValueError(
                    f"{file[1] or 'it'} holds Python objects. Save numbers or strings, and "
                    "sequences of different lengths each as an array of its own"
                )
            yield from _slices(npy.read_array(stream))

    if is_fortran or dtype.hasobject:
        return LazyArray(shape or (1,), dtype, at_once, file)
    return streamed(opener, file, offset, shape or (1,), dtype)


def _hdf5(path: Path) -> Iterator[tuple[str, LazyArray]]:
    with needs_extra("arrays", "An HDF5 file"):
        import h5py

    store = h5py.File(path, "r", locking=False)  # open while its arrays live

    def blocks(name: str) -> Iterator[Array]:
        with explained(path):
            data = store[name]
            is_text = h5py.check_string_dtype(data.dtype)
            for block in _slices(data):
                yield np.char.decode(block.astype(bytes), "utf-8") if is_text else block

    found: list[tuple[str, LazyArray]] = []

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            dtype = np.dtype(str) if h5py.check_string_dtype(node.dtype) else node.dtype
            array = LazyArray(node.shape or (1,), dtype, partial(blocks, name), (path, name))
            found.append((name, array))

    store.visititems(visit)
    arrays = [array for _, array in found]
    is_large = sum(array.nbytes for array in arrays) > most_unpacked(path.stat().st_size)
    others = {file for name, _ in found for file in _homes(store[name])} if is_large else set()
    files = {(path.parent / name).resolve() for name in others} - {path.resolve()}
    check_promise(path, arrays, sum(file.stat().st_size for file in files if file.is_file()))
    yield from found


def _homes(dataset: Any) -> list[str]:
    """The other files in which an HDF5 dataset keeps its values."""
    if dataset.is_virtual:
        return [source.file_name for source in dataset.virtual_sources()]
    return [name for name, *_ in dataset.external or ()]


def _mat(path: Path, wanted: str | None = None) -> Iterator[tuple[str, LazyArray]]:
    with needs_extra("arrays", "A MAT file"):
        from stoker.io.matlab import variables

        found = list(variables(path, wanted.partition("/")[0])) if wanted else []
        for name, array in found or variables(path):
            yield name, LazyArray.of(array, (path, name))


def _text(path: Path) -> Iterator[tuple[str, LazyArray]]:
    yield "", LazyArray.of(read_numbers(path), (path, ""))


_READERS: Mapping[str, Callable[[Path], Iterator[tuple[str, LazyArray]]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".mat": _mat,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".txt": _text,
    ".csv": _text,
    ".tsv": _text,
    ".dat": _text,
}


_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}


class Bundle(NamedTuple):
    samples: LazyArray
    labels: list[Any] | None
    columns: dict[str, Callable[[], NDArray[Any]]]


def unbundled(
    arrays: Mapping[str, LazyArray],
    candidates: Collection[str],
    *,
    title: str,
    what: str,
    split: str,
    labelled: bool,
    read_labels: Callable[[LazyArray, int, str], Any] | None = None,
) -> Bundle:
    """Of several `candidates` for the samples, as x_train and x_test, `split` takes its own."""
    word, held = {"valid": "val"}.get(split, split), contents(arrays)
    if len(candidates) > 1:
        arrays = {name: array for name, array in arrays.items() if word in name.lower()}
    if len(found := [name for name in arrays if name in candidates]) != 1:
        raise DataError(
            f"cannot tell which array of {title} holds the {split} {what}. It has: {held}"
        )
    samples = arrays[found[0]]
    beside = {
        name: array
        for name, array in arrays.items()
        if name not in candidates and samples.shape[0] in (array.shape[:1] + _length_of(array))
    }
    labels = None
    if labelled:
        usual = [name for name in arrays if _LABEL_WORDS & set(re.split(r"[\W_]", name.lower()))]
        if len(names := usual if len(usual) == 1 else list(beside)) != 1:
            raise DataError(f"{title} needs one array called `labels`, or `y`. It has: {held}")
        labels = (read_labels or class_labels)(arrays[names[0]], samples.shape[0], title)
    columns = {name: _as_column(array) for name, array in beside.items() if _length_of(array)}
    return Bundle(samples, labels, columns)


def class_labels(array: LazyArray, count: int, title: str) -> list[Any]:
    """Whole numbers or text for `count` samples, from those or from one-hot rows."""
    values = array.whole()
    if values.ndim == 2 and values.shape[1] > 1 and _length_of(array) != (count,):
        if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
            raise DataError(f"{title} has several labels for a sample. This task takes one.")
        values = values.argmax(1)
    if values.size != count:
        raise DataError(f"{title} has {count:,} samples but {values.size:,} labels")
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == values.round())).all():
            raise DataError(f"the labels of {title} are not all whole numbers, so not classes")
        values = values.astype(np.int64)
    labels = values.astype(int if values.dtype.kind in "biu" else str).reshape(-1)
    # MATLAB pads the rows of a matrix of text with spaces.
    return list((np.char.rstrip(labels) if labels.dtype.kind == "U" else labels).tolist())


def _length_of(array: LazyArray) -> tuple[int, ...]:
    """Of a vector, which MATLAB saves as a row or a column. Any other array has none."""
    return (max(array.shape),) if array.shape[:-1] in ((), (1,)) or array.shape[1:] == (1,) else ()


def _as_column(array: LazyArray) -> Callable[[], NDArray[Any]]:
    return lambda: array.whole().reshape(-1)
