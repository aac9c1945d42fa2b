"""Which library multiplies a run's matrices. That changes the rounding, so the choice rests on
the model and the hardware alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from stoker.engine.fast.products import WIDE, WideProducts, all_products, keeps_precision
from stoker.engine.fast.purity import Impure, require_pure
from stoker.experiment.autos import is_small
from stoker.experiment.build import Setup
from stoker.experiment.machine.hardware import processor

_MOSTLY_WIDE = 4 * WIDE  # what the widest product gains makes up for what narrow ones lose


def choose_kernels(setup: Setup, members: int = 1) -> Callable[[], AbstractContextManager[Any]]:
    config, modules = setup.config, list(setup.model.modules())
    if setup.device.type != "cpu" or config.precision != "fp32":
        return nullcontext
    rows = config.micro_batch or config.batch_size
    sizes = [module.weight.numel() for module in modules if type(module) is nn.Linear]
    widest = max(sizes, default=0) * members * (rows if isinstance(rows, int) else 1)
    has_tokens = setup.task.has_many_tokens or any(
        isinstance(module, nn.MultiheadAttention) for module in modules
    )
    if not (has_tokens or widest >= WIDE) or not _suits_one_dnn():
        return nullcontext
    if is_small(setup.model) and _is_pure(setup):
        return WideProducts
    return all_products if has_tokens or widest >= _MOSTLY_WIDE else nullcontext


def _suits_one_dnn() -> bool:
    machine = processor()
    is_zen = machine.startswith("AMD") and machine.endswith("AVX512")
    return is_zen and torch.backends.mkldnn.is_available() and keeps_precision()


def _is_pure(setup: Setup) -> bool:
    try:
        require_pure(setup.model, setup.task)
    except Impure:
        return False
    return True
