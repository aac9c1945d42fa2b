"""A run's inputs.json, read back to predict with or to go on training."""

from typing import Any

from stoker.config.schema import ExperimentConfig
from stoker.runs.folder import RunFolder, read_json, understanding
from stoker.tasks.catalog import pipeline_of


def read_inputs(folder: RunFolder, config: ExperimentConfig) -> dict[str, Any]:
    """Once its checksum is right, and its family has understood it."""
    inputs: dict[str, Any] = read_json(folder.verified(folder.inputs))
    family = pipeline_of(config)
    with understanding(folder.inputs):
        family.restore(inputs).inputs()
    return inputs
