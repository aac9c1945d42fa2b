"""Stoker: a PyTorch training engine and experiment manager."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stoker.errors import ConfigError, DataError, StokerError, StorageError, TrainingError
from stoker.terminal import EscapingHandler

if TYPE_CHECKING:
    from stoker.api import refit, resume, train
    from stoker.engine.events import Callback, Event
    from stoker.engine.task import Loss, Task
    from stoker.experiment.baselines import baseline
    from stoker.experiment.range_test import find_lr
    from stoker.experiment.result import Result
    from stoker.inference.ensemble import Ensemble
    from stoker.inference.importance import explain
    from stoker.inference.load import load
    from stoker.inference.trained import TrainedModel
    from stoker.metrics.base import Metric
    from stoker.report.results import compare
    from stoker.tasks.family import Family
    from stoker.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "ConfigError",
    "DataError",
    "Ensemble",
    "Event",
    "Family",
    "Loss",
    "Metric",
    "Result",
    "StokerError",
    "StorageError",
    "Task",
    "TrainedModel",
    "Trainer",
    "TrainingError",
    "baseline",
    "compare",
    "explain",
    "find_lr",
    "load",
    "refit",
    "resume",
    "train",
]

# Imported on first use, so that `stoker --help` and `stoker check` never wait for torch.
_HOMES = {
    "Callback": "engine.events",
    "Ensemble": "inference.ensemble",
    "Event": "engine.events",
    "Family": "tasks.family",
    "Loss": "engine.task",
    "Metric": "metrics.base",
    "Result": "experiment.result",
    "Task": "engine.task",
    "TrainedModel": "inference.trained",
    "Trainer": "trainer",
    "baseline": "experiment.baselines",
    "compare": "report.results",
    "explain": "inference.importance",
    "find_lr": "experiment.range_test",
    "load": "inference.load",
    "refit": "api",
    "resume": "api",
    "train": "api",
}

logging.getLogger(__name__).addHandler(EscapingHandler())


def __getattr__(name: str) -> Any:
    if name == "sklearn":
        return import_module("stoker.sklearn")
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    return getattr(import_module(f"stoker.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
