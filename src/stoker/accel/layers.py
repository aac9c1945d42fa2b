"""Gives some of torch's layers a faster `forward`, for as long as a training pass runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoker.accel.gru import FusedGRU

# After these, nothing else holds the tensor that an in-place ReLU would have changed.
_MAKERS = (nn.Conv1d, nn.Conv2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm)
_POOLS = (nn.MaxPool1d, nn.MaxPool2d)


def with_faster_layers(function: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """The model is changed only while `function` runs."""
    if any(
        hasattr(each, "_orig_mod") or getattr(each, "_compiled_call_impl", None)
        for each in model.modules()
    ):
        return function  # the compiler has its own ways
    forwards = {
        module: partial(_run, faster, module)
        for module in model.modules()
        if "forward" not in vars(module) and (faster := _faster_forward(module))
    }

    def call(*arguments: Any) -> Any:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        try:
            return function(*arguments)
        finally:
            for module in forwards:
                del vars(module)["forward"]

    return call if forwards else function


def _faster_forward(module: nn.Module) -> Callable[..., Any] | None:
    if type(module) is nn.Sequential and _reordered(module) != list(module):
        return _pool_early
    return _fused_gru if isinstance(module, nn.GRU) else None


def _run(faster: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Activation checkpointing runs the layer again later, and must find the same kernels then.
    is_recomputed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return (type(module).forward if is_recomputed else faster)(module, *args, **kwargs)


def _fused_gru(module: nn.GRU, *args: Any, **kwargs: Any) -> Any:
    with FusedGRU():
        return type(module).forward(module, *args, **kwargs)


def _pool_early(chain: nn.Sequential, input: Any) -> Any:
    for layer in _reordered(chain):
        input = layer(input)
    return input


def _reordered(chain: nn.Sequential) -> list[Any]:
    """A ReLU and a max-pool both keep order, so outputs and gradients are the same to the bit."""
    layers: list[Any] = list(chain)
    for place in range(1, len(layers) - 1):
        maker, relu, pool = trio = layers[place - 1 : place + 2]
        fits = type(maker) in _MAKERS and type(relu) is nn.ReLU and type(pool) in _POOLS
        if fits and not pool.return_indices and not any(map(_is_watched, trio)):
            layers[place : place + 2] = pool, _rectified
    return layers


def _rectified(pooled: Tensor) -> Tensor:
    """`relu` would keep its result for the gradient, and the model may change that in place."""
    return torch.threshold(pooled, 0, 0)


def _is_watched(layer: nn.Module) -> bool:
    hooks = (each for name, each in vars(layer).items() if name.endswith("_hooks"))
    return "forward" in vars(layer) or any(hooks) or bool(nn.modules.module._has_any_global_hook())
