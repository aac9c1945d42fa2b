"""What a run has learned beside its weights, read back to predict with or to go on training."""

from typing import Any

from stoker.config.schema import ExperimentConfig
from stoker.runs.folder import RunFolder, read_json, understanding
from stoker.state.attributes import Changes
from stoker.state.weights import load_weights
from stoker.tasks.prepare import restored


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
