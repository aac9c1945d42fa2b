"""The `weights` setting: starting from a run, a file or a model on the hub."""

import logging
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.errors import ConfigError, StorageError, needs_extra
from stoker.experiment.identify import weights_in
from stoker.state.weights import Weights, is_reshaped, load_weights

_HEAD_NAMES = ("head", "fc", "classifier", "lm_head")
_WRAPPER_PREFIXES = ("", "module.", "_orig_mod.", "model.")

log = logging.getLogger(__name__)


def locate_weights(source: Path | str) -> Path:
    if isinstance(source, Path):
        return weights_in(source) if source.is_dir() else source
    with needs_extra("hub", f"weights: {source}"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(source.removeprefix("hf:"), "model.safetensors"))
    except Exception as error:  # the hub's client has errors of many unrelated classes
        reason = str(error).strip().splitlines()[0]
        raise ConfigError(
            f"weights: {source} is not a file here, nor on the hub: {reason}"
        ) from None


def start_from(source: Path | str, model: nn.Module) -> None:
    """The head may differ, as it does for new classes. Anything else that does is an error."""
    weights = Weights(model)
    own = weights.state_dict()
    given = _aligned(_read(locate_weights(source)), own)
    fitting = {k: v for k, v in given.items() if k in own and not is_reshaped(own[k], v)}
    left = [key for key in own if key not in fitting and not key.endswith("num_batches_tracked")]
    head = _head(list(weights.parameters()))
    if misfits := [key for key in left if not (fitting and key.startswith(head))]:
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
    try:
        if path.suffix == ".safetensors":
            return load_weights(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (StorageError, OSError, RuntimeError, EOFError) as error:
        raise ConfigError(f"weights: cannot read {path}: {error}") from None
    except pickle.UnpicklingError:
        raise ConfigError(
            f"weights: {path} holds more than tensors, and reading it could run code. "
            "Save the model's state_dict() alone."
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping):
            saved = saved[key]
    if not isinstance(saved, Mapping):
        raise ConfigError(f"weights: {path} holds a {type(saved).__name__}, not a state_dict")
    return {key: value for key, value in saved.items() if isinstance(value, Tensor)}


def _aligned(given: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Without the prefix, if any, that a wrapper of the saved model added."""
    prefix = max(_WRAPPER_PREFIXES, key=lambda p: sum(p + key in given for key in own))
    return {key.removeprefix(prefix): value for key, value in given.items()}


def _head(parameters: list[str]) -> tuple[str, ...]:
    """The prefixes of the last layer, and of any part that is named as a head."""
    layer, dot, _ = parameters[-1].rpartition(".")
    return (layer + dot or parameters[-1], *(f"{name}." for name in _HEAD_NAMES))
