"""Predictions and embeddings as files, in the format that the name asks for."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stoker.errors import ConfigError
from stoker.files import replacing, write_table

_FORMATS = (".csv", ".tsv", ".parquet", ".json", ".npy", ".npz")


def check_target(output: Path | None, source: Path | None) -> None:
    """Before the work is done."""
    if output is None:
        return
    if output.suffix.lower() not in _FORMATS:
        raise ConfigError(
            f"cannot tell what to write to {output}. Use one of {', '.join(_FORMATS)}."
        )
    if not output.absolute().parent.is_dir():
        raise ConfigError(f"cannot write {output}: there is no folder {output.parent}")
    if source is not None and output.exists() and output.samefile(source):
        raise ConfigError(f"{output} is the input, and would be lost. Name another file.")


def save(values: Any, name: str, path: Path, keys: Any = None) -> None:
    suffix = path.suffix.lower()
    arrays = ({} if keys is None or suffix == ".npy" else {"keys": _array(keys)}) | _arrays(
        values, name
    )
    if suffix == ".npy" and len(arrays) > 1:
        raise ConfigError(f"a .npy holds one array, and there are {', '.join(arrays)}. Use .npz.")
    if suffix in (".csv", ".tsv"):
        write_table(_table(arrays), path)
        return
    with replacing(path) as draft, draft.open("wb") as file:
        if suffix == ".npy":
            np.save(file, *arrays.values())
        elif suffix == ".npz":
            np.savez(file, allow_pickle=False, **arrays)
        elif suffix == ".parquet":
            _table(arrays).to_parquet(file, index=False)
        else:
            file.write(json.dumps(records(arrays, name)).encode())


def print_table(values: Any, name: str) -> None:
    _table(_arrays(values, name)).to_csv(sys.stdout, index=False)


def records(values: Any, name: str) -> Any:
    return json.loads(_table(_arrays(values, name)).to_json(orient="records", double_precision=15))


def _arrays(values: Any, name: str) -> dict[str, Any]:
    if isinstance(values, pd.DataFrame | Mapping):
        return {str(key): _array(part) for key, part in values.items()}
    if isinstance(values, tuple):
        return {
            k: v for n, part in enumerate(values) for k, v in _arrays(part, f"{name}_{n}").items()
        }
    return {name: _array(values)}


def _array(values: Any) -> Any:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ConfigError("the outputs differ in size, so they fit no table. Use Python.") from None
    return np.where(pd.isna(array), "", array).astype(str) if array.dtype.hasobject else array


def _table(arrays: Mapping[str, Any]) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for name, array in arrays.items():
        flat = array.reshape(len(array), -1)
        names = [name] if flat.shape[1] == 1 else [f"{name}_{n}" for n in range(flat.shape[1])]
        columns |= dict(zip(names, flat.T, strict=True))
    return pd.DataFrame(columns)
