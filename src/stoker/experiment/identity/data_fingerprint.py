"""The digest of data that was handed over from Python, or built by the user's code."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset

from stoker.data.loaders import dataset_of, has_own_sampler, is_stream, loader_shuffles
from stoker.data.own_state import reach_of, reading_undone
from stoker.experiment.identity.fingerprint import Fingerprint, fingerprint, vouches
from stoker.files import digest_text
from stoker.state.randomness import seed_host
from stoker.state.reach import GENERATORS
from stoker.state.snapshot import Snapshot


def fingerprint_data(data: Any) -> Fingerprint:
    """A Dataset may read anything at all, so only its own `fingerprint()` can vouch for it."""
    dataset, loading = dataset_of(data), None
    if isinstance(data, DataLoader):
        own_order = [data.sampler, data.batch_sampler] if has_own_sampler(data) else None
        order = own_order or loader_shuffles(data)
        loading = [order, data.batch_size, data.drop_last, data.collate_fn]
    has_rows = not (is_stream(data) or has_own_sampler(data))  # a sampler's keys may be anything
    samples, histories = _probe(dataset) if has_rows and not _is_held(dataset) else ("", [])
    # Data that draws from a generator of its own is not exact, but its run must still be found.
    found = fingerprint([loading, dataset], unread=GENERATORS, omitted=histories)
    if (opaque := _opaque_part(dataset)) is None:
        return found
    doubt = f"what {type(opaque).__name__} reads cannot be known, as it has no fingerprint() method"
    return Fingerprint(digest_text(found.digest + ("" if found.doubt else samples)), doubt)


def _is_held(dataset: Any) -> bool:
    kind = type(dataset)
    return kind in (TensorDataset, list, torch.Tensor, np.ndarray) or kind.__module__.startswith(
        "stoker."
    )


def _opaque_part(dataset: Any) -> Any:
    if type(dataset) in (Subset, ConcatDataset, StackDataset):
        parts = getattr(dataset, "datasets", None) or [dataset.dataset]
        found = map(_opaque_part, parts.values() if isinstance(parts, dict) else parts)
        return next((part for part in found if part is not None), None)
    return None if _is_held(dataset) or vouches(dataset) else dataset


def _probe(dataset: Any) -> tuple[str, list[Any]]:
    """A digest of three samples, if they are the same each time that they are read; and the
    containers that reading adds to. Those are caches and logs, of what was read before."""

    def read() -> str:
        seed_host(0)
        return fingerprint([dataset[n] for n in (0, len(dataset) // 2, len(dataset) - 1)]).digest

    before = Snapshot(reach_of(dataset))
    with reading_undone(dataset):
        first = read()
        histories = [before.containers[path][0] for path in before.growth()]
        return first if first == read() else "", histories
