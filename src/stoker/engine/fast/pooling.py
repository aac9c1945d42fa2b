"""Runs a max-pool before the ReLU that precedes it, which then has a quarter of the values.

Both keep order, so the outputs and the gradients are the same to the bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

# After these, nothing else holds the tensor that an in-place ReLU would have changed.
_MAKERS = (nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm)


def with_early_pooling(function: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """The model is reordered only while `function` runs."""
    if any(
        hasattr(each, "_orig_mod") or getattr(each, "_compiled_call_impl", None)
        for each in model.modules()
    ):
        return function  # the compiler fuses the two anyway
    chains = [
        module
        for module in model.modules()
        if type(module) is nn.Sequential
        and "forward" not in vars(module)
        and _reordered(module) != list(module)
    ]

    def call(*arguments: Any) -> Any:
        for chain in chains:
            vars(chain)["forward"] = partial(_run, chain)
        try:
            return function(*arguments)
        finally:
            for chain in chains:
                del vars(chain)["forward"]

    return call if chains else function


def _reordered(chain: nn.Sequential) -> list[nn.Module]:
    layers = list(chain)
    for place in range(1, len(layers) - 1):
        maker, relu, pool = trio = layers[place - 1 : place + 2]
        fits = type(maker) in _MAKERS and type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d
        if fits and not pool.return_indices and not any(map(_is_watched, trio)):
            layers[place : place + 2] = pool, relu
    return layers


def _is_watched(layer: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(layer).items() if name.endswith("_hooks"))


def _run(chain: nn.Sequential, input: Any) -> Any:
    # Activation checkpointing runs the chain again later, and must find the same order then.
    is_recomputed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    for layer in chain if is_recomputed else _reordered(chain):
        input = layer(input)
    return input
