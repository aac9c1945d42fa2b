"""Where the relevant items of a gallery come for each query, in memory that stays small."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Scores = NDArray[np.float32]
Mask = NDArray[np.bool_]
Judge = Callable[[Scores, slice], Any]
"""Gives a result for each query of a slice, from their (queries, items) similarities."""

_BLOCK = 6 << 20  # similarities that are multiplied out at once
_PIECE = 1 << 18  # and those that are judged at once, within the processor's cache


def similarities(queries: Tensor, items: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Blocks of (queries, items), each with its first query. The next overwrites each."""
    step = max(_BLOCK // len(items), 1)
    block = queries.new_empty(min(step, len(queries)), len(items))
    for start in range(0, len(queries), step):
        part = queries[start : start + step]
        yield start, torch.mm(part, items.T, out=block[: len(part)])


def judge_all(queries: Tensor, items: Tensor, judge: Judge) -> NDArray[Any]:
    """For float32 embeddings of length 1. NumPy sorts many times faster than torch on a CPU."""
    step, results = max(_PIECE // len(items), 1), list[Any]()

    def piece(scores: Scores, first: int, start: int) -> Any:
        part = scores[start : start + step]
        return judge(part, slice(first + start, first + start + len(part)))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for first, block in similarities(queries, items):
            scores = block.cpu().numpy()
            pieces = pool.map(partial(piece, scores, first), range(0, len(scores), step))
            results.append(np.concatenate(list(pieces)))  # small arrays would pin a thread's heap
    return np.concatenate(results)


def first_ranks(scores: Scores, relevant: Mask) -> NDArray[Any]:
    """Of each row's best relevant item, from 1. A tie counts against it, so collapse scores 0."""
    best = np.where(relevant, scores, -np.inf).max(axis=1, keepdims=True)
    ranks: NDArray[Any] = 1 + ((scores >= best) > relevant).sum(axis=1, dtype=np.int32)
    return ranks


def average_precisions(scores: Scores, relevant: Mask) -> NDArray[Any]:
    """Of each row, for scores within ±2. In a tie the relevant items come last."""
    # Integers in the scores' order, with relevance in the last bit: a sort is then all it takes.
    bits = scores.view(np.int32)
    keys = ~(bits ^ (bits >> 31 & 0x7FFFFFFF)) << 1 | relevant
    keys.sort(axis=1)
    hits = np.flatnonzero((keys & 1).astype(bool))
    firsts = np.searchsorted(hits, np.arange(len(keys)) * keys.shape[1])
    counts = np.diff(firsts, append=len(hits))
    found = np.arange(1, len(hits) + 1) - np.repeat(firsts, counts)
    seen = hits + 1 - np.repeat(np.arange(len(keys)) * keys.shape[1], counts)
    precisions: NDArray[Any] = np.add.reduceat(found / seen, firsts) / counts
    return precisions


def nearest(queries: Tensor, items: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each query's highest similarities, and those items' numbers: (queries, count) each."""
    found = [block.topk(min(count, len(items))) for _, block in similarities(queries, items)]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])
