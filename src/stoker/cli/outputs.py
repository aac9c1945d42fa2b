"""Predictions and embeddings as files, in the format that the name asks for."""

import io
import json
import math
import os
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stoker.cli.shared import show
from stoker.errors import ConfigError
from stoker.io.files import check_folder_of, replacing, write_table
from stoker.io.spreadsheets import write_delimited
from stoker.tasks.family import Records

_FORMATS = (".csv", ".tsv", ".parquet", ".json", ".npy", ".npz")


def check_target(output: Path | None, *sources: Path | None) -> None:
    """Before the work is done."""
    if output is None:
        return
    if output.suffix.lower() not in _FORMATS:
        raise ConfigError(
            f"cannot tell what to write to {output}. Use one of {', '.join(_FORMATS)}."
        )
    check_folder_of(output)
    files = (file for source in sources if source for file in _files_in(str(source)))
    if output.exists() and any(map(output.samefile, files)):
        raise ConfigError(f"{output} is the input, and would be lost. Name another file.")


def _files_in(word: str) -> list[str]:
    """An input may be written `name=file:part`."""
    tails = (word, word.partition("=")[2])
    heads = (head for tail in tails for head in accumulate(tail.split(":"), "{}:{}".format))
    return list(filter(os.path.isfile, heads))


def save(values: Any, name: str, path: Path, keys: Any = None) -> None:
    suffix = path.suffix.lower()
    parts = _parts(values, name)
    if keys is not None and suffix != ".npy":
        parts = _parts(keys, "keys") | parts
    if suffix == ".npy" and len(parts) > 1:
        raise ConfigError(f"a .npy holds one array, and there are {', '.join(parts)}. Use .npz.")
    if suffix in (".csv", ".tsv"):
        write_table(_table(parts), path)
        return
    with replacing(path) as draft, draft.open("wb") as file:
        if suffix == ".npy":
            np.save(file, *map(_unpickled, parts.values()))
        elif suffix == ".npz":
            np.savez(file, **{k: _unpickled(v) for k, v in parts.items()})
        elif suffix == ".parquet":
            _table(parts).to_parquet(file, index=False)
        else:
            file.write(json.dumps(records(parts if keys is not None else values, name)).encode())


def print_table(values: Any, name: str) -> None:
    write_delimited(_table(_parts(values, name)), _Shown())


class _Shown(io.StringIO):
    def write(self, text: str) -> int:
        show(text, end="")
        return len(text)


def records(values: Any, name: str) -> list[dict[str, Any]]:
    """Not through pandas' JSON, which rounds a small number to 0."""
    if isinstance(values, Records):
        return values
    table = _table(_parts(values, name))
    columns = [_json_cells(cells) for _, cells in table.items()]
    names = list(table)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _json_cells(cells: pd.Series) -> list[Any]:
    is_plain = cells.dtype.kind in "biuf" and np.isfinite(cells).all()
    return list(cells.tolist() if is_plain else map(_as_json, cells.tolist()))


def _as_json(cell: Any) -> Any:
    if pd.isna(cell) or cell in (math.inf, -math.inf):
        return None
    return cell if isinstance(cell, bool | int | float) else str(cell)


def _parts(values: Any, name: str) -> dict[str, Any]:
    values = values.table() if isinstance(values, Records) else values
    if isinstance(values, pd.DataFrame | Mapping):
        return {str(key): part for key, part in values.items()}
    if isinstance(values, tuple):
        named = [_parts(part, f"{name}_{n}") for n, part in enumerate(values)]
        return {key: part for each in named for key, part in each.items()}
    return {name: values}


def _array(values: Any) -> Any:
    try:
        return np.asarray(values)
    except ValueError:
        raise ConfigError("the outputs differ in size, so they fit no table. Use Python.") from None


def _unpickled(values: Any) -> Any:
    array = _array(values)
    return np.where(pd.isna(array), "", array).astype(str) if array.dtype.hasobject else array


def _table(parts: Mapping[str, Any]) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for name, array in zip(parts, map(_array, parts.values()), strict=True):
        flat = array.reshape(len(array), math.prod(array.shape[1:]))
        names = [name] if flat.shape[1] == 1 else [f"{name}_{n}" for n in range(flat.shape[1])]
        columns |= dict(zip(names, flat.T, strict=True))
    if len(set(map(len, columns.values()))) > 1:
        raise ConfigError("these arrays differ in length, so they fit no table. Use .npz.")
    return pd.DataFrame(columns)
