"""Hashes that know a sample of the user's own data again."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset

from stoker.family.data import Hashes, cell_hashes, singles_out, value_bits
from stoker.family.training import has_target, inputs_and_target, map_leaves

TELLING = ("inputs", "inputs and target")
"""The kinds under which equal hashes are the same sample. The first that suffices is used."""
KINDS = (*TELLING, "inputs, target and place")

_BLOCK = 1 << 18  # numbers
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 2048, 512


def fitting_kind(fields: Any) -> str:
    for kind in TELLING:
        matrices = _matrices(fields, kind)
        if matrices and singles_out(_sampled_columns(matrices), len(matrices[0])):
            return kind
    return KINDS[-1]


def row_hashes(fields: Any, kind: str) -> Hashes:
    matrices = _matrices(fields, kind)
    hashes = np.arange(len(matrices[0]), dtype=np.uint64) * (kind not in TELLING)
    for number, matrix in enumerate(matrices):
        factors = cell_hashes(np.arange(matrix.shape[1], dtype=np.uint64), str(number)) | 1
        rows = max(_BLOCK // max(matrix.shape[1], 1), 1)
        hashes += np.concatenate([_bits(block) @ factors for block in matrix.split(rows)])
    return hashes


def place_hashes(dataset: Any) -> dict[str, Hashes]:
    """A data set's samples are not read. One of the same class and length may have the same."""
    if isinstance(dataset, Subset):
        return {k: v[np.asarray(dataset.indices)] for k, v in place_hashes(dataset.dataset).items()}
    kind = f"place among the {len(dataset)} of a {type(dataset).__name__}"
    return {kind: np.arange(len(dataset), dtype=np.uint64)}


def _matrices(fields: Any, kind: str) -> list[Tensor]:
    """Each (samples, numbers)."""
    inputs, target = inputs_and_target(fields) if has_target(fields) else (fields, ())
    found: list[Tensor] = []
    for part in (inputs,) if kind == "inputs" else (inputs, target):
        map_leaves(found.append, dict(sorted(part.items())) if isinstance(part, dict) else part)
    real = (torch.view_as_real(each) if each.is_complex() else each for each in found)
    return [each.reshape(len(each), each[0].numel()) for each in real]


def _sampled_columns(matrices: list[Tensor]) -> Iterator[NDArray[np.uint32]]:
    for matrix in matrices:
        rows, columns = len(matrix) // _SAMPLE_ROWS + 1, matrix.shape[1] // _SAMPLE_COLUMNS + 1
        yield from _bits(matrix[::rows, ::columns]).T


def _bits(block: Tensor) -> NDArray[np.uint32]:
    return value_bits(block.detach().to("cpu", torch.float32).numpy())
