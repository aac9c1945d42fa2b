"""What a run has learned beside its weights, read back to predict with or to go on training."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from stoker.config.schema import ExperimentConfig
from stoker.data.opened import Part
from stoker.errors import DataError, StokerError, StorageError
from stoker.experiment.saved import config_to_predict
from stoker.identity.identify import identify, identify_data, is_data_part, with_built_data
from stoker.identity.job import Job
from stoker.io.files import write_json
from stoker.runs.folder import RunFolder, read_json, understanding
from stoker.state.attributes import Changes
from stoker.state.randomness import borrowed_generators
from stoker.state.weights import load_weights, read_tensors, save_weights
from stoker.tasks.family import Preparation, Prepared
from stoker.tasks.prepare import OpenData, restored, signatures_of, with_valid_sets


def saved_attributes(folder: RunFolder) -> Changes | None:
    if not folder.attributes.exists() and folder.is_intact(folder.attributes, folder.read()):
        return None
    changes: Changes = load_weights(folder.verified(folder.attributes))["changes"]
    return changes


def read_inputs(folder: RunFolder, config: ExperimentConfig) -> dict[str, Any]:
    """Once its checksum is right, and its family has understood it."""
    inputs: dict[str, Any] = read_json(folder.verified(folder.inputs))
    with understanding(folder.inputs):
        restored(config, inputs).inputs()
    return inputs


def read_preparation(folder: RunFolder, inputs: dict[str, Any]) -> Preparation:
    if not folder.samples.exists():
        if not folder.is_intact(folder.samples, folder.peek() or {}):
            raise StorageError(f"{folder.samples} is missing. Train the same run again to get it.")
        return Preparation(inputs)
    groups: dict[str, dict[str, Any]] = {"splits": {}, "trained": {}, "spared": {}}
    with understanding(folder.samples):
        for key, tensor in read_tensors(folder.verified(folder.samples))[0].items():
            group, name = key.split("/", 1)
            groups[group][name] = tensor.numpy()
    return Preparation(inputs, **groups)


def trained_preparation(folder: RunFolder) -> Preparation:
    """A run from 0.1.0 did not save what it trained on, so its data is read, if that is there."""
    preparation = read_preparation(folder, read_json(folder.verified(folder.inputs)))
    if preparation.splits is None and (part := training_part(folder)):
        return replace(preparation, trained=signatures_of(part))
    return preparation


def training_part(folder: RunFolder) -> Part | None:
    """None where the data has changed, or where opening it would run code."""
    with suppress(StokerError), borrowed_generators():
        config = config_to_predict(folder, (), trust_code=False)[0]
        if not config.runs_code_for_data():
            return prepare_again(folder, config, read_inputs(folder, config)).splits["train"].part
    return None


def prepare_again(folder: RunFolder, config: ExperimentConfig, inputs: dict[str, Any]) -> Prepared:
    """The run's own splits, and only from data that has not changed."""
    opened = OpenData(config)
    prepared = opened.prepare(config.data, read_preparation(folder, inputs), training=False)
    prepared = with_valid_sets(prepared, config)
    only_data = config.model_copy(update={"weights": None})
    identity = identify(Job(only_data), identify_data(only_data, opened))
    if config.builds_data:
        identity = with_built_data(identity, prepared)
    changes = identity.differences(folder.read())
    if changed := [text for key, text in changes.items() if is_data_part(key)]:
        raise DataError(
            f"since this run was trained, {changed[0]}, so its splits cannot be found again. "
            "Name the data to use."
        )
    return prepared


def write_preparation(folder: RunFolder, preparation: Preparation) -> None:
    write_json(folder.inputs, preparation.inputs)
    groups: dict[str, Any] = {"splits": preparation.splits, "trained": preparation.trained}
    groups["spared"] = preparation.spared
    arrays = {f"{group}/{k}": v for group, each in groups.items() for k, v in each.items()}
    save_weights({key: torch.from_numpy(array) for key, array in arrays.items()}, folder.samples)
