"""The variables of a MAT file of any version, in the shapes that MATLAB shows. No torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy import io, sparse

Named = Iterator[tuple[str, NDArray[Any]]]


def variables(path: Path, only: str | None = None) -> Named:
    """A struct's fields are `name/field`, and cells `name/0`…. Cells of text are one array."""
    for name, value in _load(path, only).items():
        if not name.startswith(("__", "#")):
            yield from _flattened(name, value)


def _load(path: Path, only: str | None) -> dict[str, Any]:
    try:
        if io.matlab.matfile_version(str(path))[0] < 2:
            return dict(io.loadmat(str(path), variable_names=only and [only]))
        with h5py.File(path, "r", locking=False) as store:  # version 7.3
            names = [name for name in store if name[0] != "#" and only in (None, name)]
            return {name: _from_hdf5(store[name]) for name in names}
    except (io.matlab.MatReadError, ValueError, TypeError, IndexError, KeyError) as error:
        raise ValueError(f"it is not a MAT file, or is damaged ({error})") from None


def _from_hdf5(node: Any) -> Any:
    """As SciPy gives the same variable from an older file. HDF5 has the axes in reverse."""
    if "MATLAB_sparse" in node.attrs:
        parts = (node.get("data", []), node.get("ir", []), node["jc"])
        shape = (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
        return sparse.csc_array(tuple(np.asarray(part) for part in parts), shape)
    if isinstance(node, h5py.Group):
        return {name: _from_hdf5(member) for name, member in node.items()}
    if node.attrs.get("MATLAB_empty"):
        return np.empty(tuple(node[()]))
    array = np.asarray(node[()]).T
    if h5py.check_ref_dtype(node.dtype):
        return np.frompyfunc(lambda cell: _from_hdf5(node.file[cell]), 1, 1)(array)
    if node.attrs.get("MATLAB_class") == b"char":
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in array])
    return array


def _flattened(name: str, value: Any) -> Named:
    if isinstance(value, dict):
        for field, member in value.items():
            yield from _flattened(f"{name}/{field}", member)
    elif sparse.issparse(value):
        yield name, value.toarray()
    elif not isinstance(value, np.ndarray):
        return
    elif value.dtype.names:
        for field in value.dtype.names:
            members = value[field]
            yield from _flattened(f"{name}/{field}", members.item() if value.size == 1 else members)
    elif value.dtype.hasobject:
        cells = value.ravel(order="F")
        if all(isinstance(c, np.ndarray) and c.dtype.kind == "U" and c.size == 1 for c in cells):
            yield name, np.array([cell.item() for cell in cells], str)
            return
        for number, cell in enumerate(cells):
            yield from _flattened(f"{name}/{number}", cell)
    else:
        yield name, value
