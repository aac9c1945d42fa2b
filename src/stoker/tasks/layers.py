"""Changes to a built model's layers: the memory layout, and the precision of the last ones."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from stoker.config.schema import ExperimentConfig
from stoker.engine.precision import in_full_precision

_ANY_LAYOUT = ("adam", "adamw", "sgd")  # others may take a gradient as a flat view


def use_channels_last(
    config: ExperimentConfig, model: nn.Module, shape: tuple[int, ...] | None
) -> None:
    """The weights decide the layout, so the model still takes and gives what it did.

    It is tried on an input of this `shape` first. One that is known to allow it needs none.
    """
    if isinstance(config.model.type, nn.Module) or not may_be_laid_out(config, model):
        return
    if shape is None or _allows_it(model, shape):
        model.to(memory_format=torch.channels_last)


def may_be_laid_out(config: ExperimentConfig, model: nn.Module) -> bool:
    optimizer = config.optimizer
    if optimizer is None or optimizer.type not in _ANY_LAYOUT or optimizer.arguments.get("fused"):
        return False
    if config.device in ("auto", "mps") and torch.backends.mps.is_available():
        return False  # BatchNorm's gradients have been wrong in it there (pytorch/pytorch#175189)
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


def _allows_it(model: nn.Module, shape: tuple[int, ...]) -> bool:
    """Code such as `x.view(len(x), -1)` does not. A copy is tried, and no draw is used up."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            trial = copy.deepcopy(model).to(memory_format=torch.channels_last)
            for training in (True, False):
                trial.train(training)(torch.zeros(2, *shape))
    except Exception:  # a fault that is not the layout's will come again, with its traceback
        return False
    return True


class PreciseLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return in_full_precision(super().forward, input)


class PreciseConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return in_full_precision(super().forward, input)


def keep_in_full_precision(heads: Iterable[nn.Module]) -> None:
    """Changes the layers' class, since a hook would keep the step from being captured."""
    for layer in (layer for head in heads for layer in head.modules()):
        # timm's own Linear differs from torch's only under TorchScript.
        if isinstance(layer, nn.Linear) and type(layer).__name__ == "Linear":
            layer.__class__ = PreciseLinear
        elif type(layer) is nn.Conv2d:
            layer.__class__ = PreciseConv2d
