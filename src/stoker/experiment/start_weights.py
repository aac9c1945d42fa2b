"""The `weights` setting: starting from a run, a file or a model on the hub."""

import logging
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch import Tensor, nn

from stoker.errors import ConfigError, StorageError
from stoker.experiment.saved_state import trained_preparation, training_part
from stoker.identity.weight_files import weight_files
from stoker.io.text import check_if_archive
from stoker.runs.folder import RunFolder
from stoker.state.weights import Weights, is_reshaped, load_weights
from stoker.tasks.binding import is_in_head
from stoker.tasks.family import Prepared
from stoker.tasks.prepare import SourceRun

_PREFIX_DEPTH = 3

log = logging.getLogger(__name__)


def read_start(source: Path | str | None) -> SourceRun | None:
    """None for weights that are not a run's."""
    if not isinstance(source, Path) or not source.exists():
        return None
    file = weight_files(source)[0]
    if file != (folder := RunFolder(file.parent)).weights or not folder.inputs.exists():
        return None
    return SourceRun(str(folder.path), trained_preparation(folder), partial(training_part, folder))


def start_from(source: Path | str, model: nn.Module, prepared: Prepared | None = None) -> None:
    """The head may differ, as it does for new classes. Anything else that does is an error."""
    weights = Weights(model)
    own = weights.state_dict()
    given = _aligned({k: v for file in weight_files(source) for k, v in _read(file).items()}, own)
    if prepared and prepared.source:
        given = prepared.family.carry(prepared.source, given, model)
    fitting = {k: v for k, v in given.items() if k in own and not is_reshaped(own[k], v)}
    # Files from the hub hold tied weights once.
    tied = {_storage_of(own[key]): value for key, value in fitting.items()}
    fitting = {k: tied[_storage_of(v)] for k, v in own.items() if _storage_of(v) in tied} | fitting
    left = [key for key in own if key not in fitting and not key.endswith("num_batches_tracked")]
    parameters = weights.parameters()
    if misfits := [key for key in left if not (fitting and is_in_head(key, parameters))]:
        shown = [
            f"{key} is {tuple(own[key].shape)} here and {tuple(given[key].shape)} there"
            if key in given
            else f"{key} is not there"
            for key in misfits[:5]
        ]
        more = f"; and {len(misfits) - 5} more" * (len(misfits) > 5)
        raise ConfigError(f"weights: {source} does not fit the model: {'; '.join(shown)}{more}")
    weights.load_state_dict(own | fitting)
    log.info("Starting from %d tensors of %s.", len(fitting), source)
    if left:
        log.warning("Skipped, so the head starts afresh: %s", ", ".join(left))
    if unused := [key for key in given if key not in own]:
        log.warning("Skipped, as the model has no place for them: %s", ", ".join(unused))


def _read(path: Path) -> Mapping[str, Any]:
    if path.suffix != ".safetensors":
        check_if_archive(path)
    try:
        if path.suffix == ".safetensors":
            return load_weights(RunFolder(path.parent).verified(path))
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except (StorageError, OSError, RuntimeError, EOFError) as error:
        raise ConfigError(f"weights: cannot read {path}: {error}") from None
    except (pickle.UnpicklingError, LookupError, ValueError):
        raise ConfigError(
            f"weights: {path} is not a file of tensors alone, and reading anything else could run "
            "code. Save the model's state_dict()."
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping):
            saved = saved[key]
    if not isinstance(saved, Mapping):
        raise ConfigError(f"weights: {path} holds a {type(saved).__name__}, not a state_dict")
    return {key: value for key, value in saved.items() if isinstance(value, Tensor)}


def _aligned(given: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Under the model's names, where one of the two models is wrapped in another."""
    homes = defaultdict(list)
    for key in own:
        for prefix, rest in _cuts(key):
            homes[rest].append(prefix)
    # A wrapper adds a prefix on one side. Swapping one for another could match unrelated layers.
    votes = Counter(
        (theirs, ours)
        for key in given
        for theirs, rest in _cuts(key)
        for ours in homes.get(rest, ())
        if not (theirs and ours) and not is_reshaped(own[ours + rest], given[key])
    )
    theirs, ours = max([("", ""), *votes], key=votes.__getitem__)
    renamed = {key: ours + key.removeprefix(theirs) for key in given if key.startswith(theirs)}
    return {renamed[k] if renamed.get(k, "") in own else k: value for k, value in given.items()}


def _cuts(key: str) -> list[tuple[str, str]]:
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
    return [(key[:start], key[start:]) for start in starts[: _PREFIX_DEPTH + 1]]


def _storage_of(value: Any) -> Any:
    is_dense = isinstance(value, Tensor) and not (nn.parameter.is_lazy(value) or value.is_sparse)
    return (value.data_ptr(), value.shape, value.stride()) if is_dense else id(value)
