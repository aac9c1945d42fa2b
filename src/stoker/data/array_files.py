"""The arrays in NPY, NPZ, MAT, HDF5 and text files, by name. Nothing is unpickled. No torch."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from stoker.data.numbers import read_numbers
from stoker.errors import DataError, StokerError, needs_extra
from stoker.texts import check_archive, check_growth, most_unpacked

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
        from stoker.data.matlab import variables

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
