"""The digest of data that was handed over from Python, or built by the user's code."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset

from stoker.data.loaders import dataset_of, has_own_sampler, is_stream, loader_shuffles
from stoker.data.own_state import reading_undone
from stoker.experiment.identity.fingerprint import Fingerprint, fingerprint, vouches
from stoker.files import digest_text
from stoker.state.randomness import seed_host
from stoker.state.reach import GENERATORS


def fingerprint_data(data: Any) -> Fingerprint:
    """A Dataset may read anything at all, so only its own `fingerprint()` can vouch for it."""
    dataset, loading = dataset_of(data), None
    if isinstance(data, DataLoader):
        own_order = [data.sampler, data.batch_sampler] if has_own_sampler(data) else None
        order = own_order or loader_shuffles(data)
        loading = [order, data.batch_size, data.drop_last, data.collate_fn]
    # Data that draws from a generator of its own is not exact, but its run must still be found.
    found = fingerprint([loading, dataset], unread=GENERATORS)
    if (opaque := _opaque_part(dataset)) is None:
        return found
    has_rows = not (is_stream(data) or has_own_sampler(data))  # a sampler's keys may be anything
    samples = _probe(dataset) if has_rows and found.doubt is None else ""
    doubt = f"what {type(opaque).__name__} reads cannot be known, as it has no fingerprint() method"
    return Fingerprint(digest_text(found.digest + samples), doubt)


def _opaque_part(dataset: Any) -> Any:
    if type(dataset) in (Subset, ConcatDataset, StackDataset):
        parts = getattr(dataset, "datasets", None) or [dataset.dataset]
        found = map(_opaque_part, parts.values() if isinstance(parts, dict) else parts)
        return next((part for part in found if part is not None), None)
    is_held = type(dataset) in (TensorDataset, list, torch.Tensor, np.ndarray)
    is_known = is_held or vouches(dataset) or type(dataset).__module__.startswith("stoker.")
    return None if is_known else dataset


def _probe(dataset: Any) -> str:
    """A digest of three samples, if they are the same each time that they are read."""

    def read() -> str:
        seed_host(0)
        return fingerprint([dataset[n] for n in (0, len(dataset) // 2, len(dataset) - 1)]).digest

    with reading_undone(dataset):
        first = read()
        return first if first == read() else ""
