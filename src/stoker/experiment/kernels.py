"""Which kernels a run uses. They change the bits, so the model and the hardware alone decide."""

from collections.abc import Callable

import torch
from torch import nn

from stoker.accel.kernels import LARGE_MASK, WIDE, Kernels, keeps_precision
from stoker.experiment.build import Setup
from stoker.experiment.hardware import processor
from stoker.experiment.resolve import is_small

_MOSTLY_WIDE = 4 * WIDE  # what the widest product gains makes up for what narrow ones lose


def choose_kernels(setup: Setup, is_pure: Callable[[], bool], members: int = 1) -> Kernels:
    config, modules, machine = setup.config, list(setup.model.modules()), processor()
    if setup.device.type != "cpu" or config.precision != "fp32" or not machine.startswith("AMD"):
        return Kernels()
    piece = config.micro_batch or config.batch_size
    rows = members * (piece if isinstance(piece, int) else 1)
    if setup.task.has_many_tokens or any(isinstance(m, nn.MultiheadAttention) for m in modules):
        rows = _MOSTLY_WIDE
    layers = [module for module in modules if type(module) is nn.Linear]
    widest = rows * max((layer.weight.numel() for layer in layers), default=0)
    routes = widest >= WIDE and suits_one_dnn()
    drops = any(type(module) is nn.Dropout and module.p for module in modules)
    masks = drops and any(rows * layer.out_features >= LARGE_MASK for layer in layers)
    if (routes or masks) and is_small(setup.model) and is_pure():
        return Kernels("wide" if routes else "none", masks)
    return Kernels("all" if routes and widest >= _MOSTLY_WIDE else "none")


def suits_one_dnn() -> bool:
    is_zen = (machine := processor()).startswith("AMD") and machine.endswith("AVX512")
    return is_zen and torch.backends.mkldnn.is_available() and keeps_precision()
