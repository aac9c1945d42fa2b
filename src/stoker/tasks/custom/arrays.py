"""Files of arrays."""

from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.io.arrays import explained, open_arrays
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
    if path.suffix == ".safetensors":
        with explained(path):
            return read_tensors(path)[0]
    if path.suffix.lower() not in (".npy", ".npz", ".mat", ".h5", ".hdf5"):
        raise DataError(
            f"cannot read {path}: expected .npz, .npy, .mat, .h5 or .safetensors. For a table, use "
            "`task: tabular`, and for anything else a Dataset."
        )
    return {name or "inputs": array.whole() for name, array in open_arrays(path).items()}
