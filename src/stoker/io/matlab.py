"""The variables of a MAT file of any version, in the shapes that MATLAB shows. No torch."""

import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy import io, sparse

from stoker.errors import DataError
from stoker.io.text import check_growth

Named = Iterator[tuple[str, NDArray[Any]]]

_HEADER_BYTES, _COMPRESSED = 128, 15  # of version 5
_PIECE_BYTES = 16 << 10  # which unpacks to at most 17 MB
_NODE_BYTES = 16 << 10  # cells may refer to one another, so that a few stand for billions
_SPARSITY = 100  # a real matrix of words or tags is far emptier than anything that is compressed


class _Growth:
    """What a file has unpacked to so far."""

    def __init__(self, path: Path) -> None:
        self._path, self._packed, self._unpacked, self._dense = path, path.stat().st_size, 0, 0

    def add(self, size: int) -> None:
        self._unpacked += size
        check_growth(self._path, self._packed, self._unpacked)

    def add_sparse(self, matrix: Any) -> None:
        self._dense += math.prod(map(int, matrix.shape)) * matrix.dtype.itemsize
        check_growth(self._path, _SPARSITY * self._packed, self._dense)


def variables(path: Path, only: str | None = None) -> Named:
    """A struct's fields are `name/field`, and cells `name/0`…. Cells of text are one array."""
    growth = _Growth(path)
    for name, value in _load(path, only, growth).items():
        if not name.startswith(("__", "#")):
            yield from _flattened(name, value, growth)


def _load(path: Path, only: str | None, growth: _Growth) -> dict[str, Any]:
    try:
        if (version := io.matlab.matfile_version(str(path))[0]) < 2:
            for size in _unpacked_sizes(path) if version else ():
                growth.add(size)
            for _, shape, kind in io.whosmat(str(path)):  # SciPy lays these out before it reads
                growth.add(8 * math.prod(map(int, shape)) if kind in ("cell", "struct") else 0)
            return dict(io.loadmat(str(path), variable_names=only and [only]))
        with h5py.File(path, "r", locking=False) as store:  # version 7.3
            names = [name for name in store if name[0] != "#" and only in (None, name)]
            return {name: _from_hdf5(store[name], growth) for name in names}
    except DataError:
        raise
    except (io.matlab.MatReadError, ValueError, TypeError, LookupError, MemoryError) as error:
        raise ValueError(f"it is not a MAT file, or is damaged ({error})") from None


def _unpacked_sizes(path: Path) -> Iterator[int]:
    """Piece by piece. A compressed variable states its size, but SciPy does not hold it to that."""
    with path.open("rb") as file:
        tag = struct.Struct("<II" if file.read(_HEADER_BYTES).endswith(b"IM") else ">II")
        while len(start := file.read(tag.size)) == tag.size:
            kind, size = tag.unpack(start)
            end, unpacker = file.tell() + size, zlib.decompressobj()
            while kind == _COMPRESSED and (
                piece := file.read(min(end - file.tell(), _PIECE_BYTES))
            ):
                yield len(unpacker.decompress(piece))
            file.seek(end)


def _from_hdf5(node: Any, growth: _Growth) -> Any:
    """As SciPy gives the same variable from an older file. HDF5 has the axes in reverse."""
    growth.add(_NODE_BYTES + getattr(node, "nbytes", 0))
    if "MATLAB_sparse" in node.attrs:
        parts = (node.get("data", []), node.get("ir", []), node["jc"])
        growth.add(sum(getattr(part, "nbytes", 0) for part in parts))
        shape = (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
        return sparse.csc_array(tuple(np.asarray(part) for part in parts), shape)
    if isinstance(node, h5py.Group):
        return {name: _from_hdf5(member, growth) for name, member in node.items()}
    if node.attrs.get("MATLAB_empty"):
        sides = [int(side) for side in node[()]]
        growth.add(8 * math.prod(sides))
        return np.empty(sides)
    array = np.asarray(node[()]).T
    if h5py.check_ref_dtype(node.dtype):
        cells = np.empty(array.shape, object)
        for place, cell in np.ndenumerate(array):  # recursion through a ufunc overflows C's stack
            cells[place] = _from_hdf5(node.file[cell], growth)
        return cells
    if node.attrs.get("MATLAB_class") == b"char":
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in array])
    return array


def _flattened(name: str, value: Any, growth: _Growth) -> Named:
    if isinstance(value, dict):
        for field, member in value.items():
            yield from _flattened(f"{name}/{field}", member, growth)
    elif sparse.issparse(value):
        growth.add_sparse(value)
        yield name, value.toarray()
    elif not isinstance(value, np.ndarray):
        return
    elif value.dtype.names:
        for field in value.dtype.names:
            members = value[field].item() if value.size == 1 else value[field]
            yield from _flattened(f"{name}/{field}", members, growth)
    elif value.dtype.hasobject:
        cells = value.ravel(order="F")
        if all(isinstance(c, np.ndarray) and c.dtype.kind == "U" and c.size == 1 for c in cells):
            yield name, np.array([cell.item() for cell in cells], str)
            return
        for number, cell in enumerate(cells):
            yield from _flattened(f"{name}/{number}", cell, growth)
    else:
        yield name, value
