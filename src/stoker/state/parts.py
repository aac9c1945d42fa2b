"""The files of a sharded checkpoint. Each has one process's rows, under the same names."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from stoker.io.files import digest_file, sync
from stoker.state.checkpoints import part_name
from stoker.state.weights import read_tensors, write_tensors


def write_part(tensors: Mapping[str, Tensor], draft: Path, rank: int) -> dict[str, str]:
    """Returns the file's name with its digest, once it is on the disk."""
    file = draft / part_name(rank)
    # NFS may remember the name as an earlier draft's, which is a checkpoint by now.
    list(draft.parent.iterdir())
    write_tensors(tensors, file)
    sync(file)
    return {file.name: digest_file(file)}


def read_parts(files: Iterable[Path], rank: int = 0, ranks: int = 1) -> dict[str, Tensor]:
    """The files are mapped, so only the rows that are asked for are read."""
    parts = [read_tensors(file)[0] for file in files]
    names = parts[0] if parts else ()
    return {name: own_rows([part[name] for part in parts], rank, ranks) for name in names}


def own_rows(pieces: Sequence[Tensor], rank: int, ranks: int) -> Tensor:
    """Of the pieces laid end to end. As in FSDP2, the last processes may get fewer, or none."""
    share = -(-sum(map(len, pieces)) // ranks)
    start, taken = rank * share, []
    for piece in pieces:
        if len(rows := piece[max(start, 0) : max(start + share, 0)]):
            taken.append(rows)
        start -= len(piece)
    return torch.cat(taken) if len(taken) > 1 else taken[0] if taken else pieces[0][:0]
