"""When a run may take a faster path: a replayed step, other kernels, or a seat in a stack."""

import logging
from typing import Any

import torch
from torch import nn

from stoker.config.schema import TrainingConfig
from stoker.data.loaders import as_tensors, has_own_sampler
from stoker.engine.fast.linear import WIDE
from stoker.engine.fast.purity import Impure, Reach, require_pure
from stoker.experiment.autos import is_light
from stoker.experiment.build import Setup
from stoker.experiment.machine.hardware import processor

log = logging.getLogger(__name__)


def irregularity(config: TrainingConfig) -> str | None:
    """What keeps a step from being one forward and one backward pass, the same every time."""
    optimizer = config.optimizer
    obstacles = {
        "it has several optimizers": optimizer is None,
        "its optimizer is LBFGS, or your own": optimizer
        and (not optimizer.is_built_in or optimizer.type == "lbfgs"),
        "it has a micro_batch": config.micro_batch,
        "it runs in several processes": config.devices not in ("auto", 1),
        "fp16 may skip updates": config.precision == "fp16",
        "it thaws parameters on the way": config.freeze and config.freeze.until,
        "it has a collate function": config.collate,
        "it is compiled": config.compile is True,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def has_regular_batches(train: Any) -> bool:
    collate = getattr(train, "collate_fn", None)
    is_stacked = collate is None or collate.__module__.startswith("torch.utils.data")
    return as_tensors(train) is not None and is_stacked and not has_own_sampler(train)


def replayable(setup: Setup) -> Reach | None:
    """What the step can get at, if it may be replayed. Nothing but the speed depends on this."""
    config = setup.config
    if config.compile is False or setup.device.type != "cpu" or not is_light(setup.model):
        return None
    reason = irregularity(config) or _obstacle(config)
    if reason is None:
        try:
            return require_pure(setup.model, setup.task)
        except Impure as impurity:
            reason = str(impurity)
    log.debug("The step is not replayed: %s.", reason)
    return None


def prefers_one_dnn(setup: Setup) -> bool:
    """This does change the rounding, so it rests on the model and the hardware alone."""
    config = setup.config
    sizes = [m.weight.numel() for m in setup.model.modules() if type(m) is nn.Linear]
    rows = config.micro_batch or config.batch_size
    if setup.device.type != "cpu" or config.precision != "fp32" or config.compile is True:
        return False
    is_wide = bool(sizes) and isinstance(rows, int) and rows * max(sizes) >= WIDE
    if not (is_wide or setup.task.has_many_tokens):
        return False
    machine = processor()
    suits = (
        machine.startswith("AMD")
        and machine.endswith("AVX512")
        and torch.backends.mkldnn.is_available()
    )
    return suits and (setup.task.has_many_tokens or _is_pure(setup))


def _obstacle(config: TrainingConfig) -> str | None:
    if config.callbacks or not all(tracker.is_built_in for tracker in config.trackers):
        return "a callback may change the model"
    return "it runs in mixed precision" if config.precision != "fp32" else None


def _is_pure(setup: Setup) -> bool:
    try:
        require_pure(setup.model, setup.task)
    except Impure:
        return False
    return True
