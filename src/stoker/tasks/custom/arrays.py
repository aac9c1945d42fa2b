"""Files of arrays."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from stoker.errors import DataError
from stoker.state.weights import read_tensors


def read_arrays(path: Path, *, labelled: bool) -> Any:
    """`target` or `y` is the target. One other array is a positional input; more are keywords."""
    inputs = _read(path)
    target = inputs.pop("target" if "target" in inputs else "y", None)
    if not inputs:
        raise DataError(f"{path} holds no array of inputs")
    if target is None or not labelled:
        return inputs if len(inputs) > 1 else inputs.popitem()[1]
    return inputs | {"target": target} if len(inputs) > 1 else (inputs.popitem()[1], target)


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return read_tensors(path)[0]
        if path.suffix == ".npy":
            return {"inputs": np.load(path)}
        if path.suffix == ".npz":
            with np.load(path) as archive:
                return dict(archive)
    except (OSError, ValueError, EOFError, TypeError, BadZipFile) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    raise DataError(
        f"cannot read {path}: expected .npz, .npy or .safetensors. For a table, use "
        "`task: tabular`, and for anything else a Dataset."
    )
