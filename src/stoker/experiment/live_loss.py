"""A folder cannot hold a live loss. It notes the class, which is all that predictions depend on."""

from functools import partial
from typing import Any

from stoker.config.schema import ExperimentConfig
from stoker.config.scoring import LossSpec
from stoker.config.values import is_placeholder
from stoker.config.writing import is_live
from stoker.engine.task import Task
from stoker.runs.folder import Record
from stoker.tasks.losses import TORCH_LOSSES, Criterion, TorchLoss
from stoker.tasks.supervised import Supervised

_KEY = "loss_class"
_OWN = "own"
"""Any loss that says nothing about the target."""


def note_live_loss(config: ExperimentConfig, task: Task) -> dict[str, Any]:
    criterion, classes = getattr(task, "criterion", None), getattr(task, "classes", None)
    notes = {}
    if isinstance(task, Supervised) and classes and len(classes) == 2 and task.kind != "multilabel":
        notes["positive"] = classes[task.positive]
    if config.loss and is_live(config.loss.type) and isinstance(criterion, Criterion):
        is_torch = isinstance(criterion, TorchLoss)
        notes[_KEY] = type(criterion.function).__name__ if is_torch else _OWN
    return notes


def note_output(config: ExperimentConfig, setup: Any) -> dict[str, Any]:
    return note_live_loss(config, setup.task)


def with_stand_in(config: ExperimentConfig, record: Record) -> ExperimentConfig:
    """For a loss that was not passed again: it reads outputs alike, and refuses to score them."""
    name = record.get(_KEY)
    if not (config.loss and is_placeholder(config.loss.type) and isinstance(name, str)):
        return config
    loss: Any = partial(_refuse, config.loss)
    if name != _OWN:
        if name not in TORCH_LOSSES:
            return config
        (module := TORCH_LOSSES[name]()).register_forward_pre_hook(loss)
        loss = module
    return config.model_copy(update={"loss": LossSpec.model_validate({"type": loss})})


def _refuse(spec: LossSpec, *_: Any) -> None:
    spec.target()  # which says how to pass it again
