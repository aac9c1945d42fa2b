"""Stand-ins for some of torch's kernels: chiefly for MKL's, which are slow on AMD processors."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from stoker.engine.fast.products import all_products, is_wide_product, through_one_dnn
from stoker.engine.flops import KernelWatcher

LARGE_MASK = 4096  # values, above which a few more kernels do not matter
_LEAST_CHANCE = 0.01  # 16 bits meet this to within a thousandth of it


@dataclass(frozen=True)
class Kernels:
    """Looking at each kernel takes time, so `wide` and `masks` are for steps that are replayed."""

    products: Literal["none", "wide", "all"] = "none"
    """Which go to oneDNN."""
    masks: bool = False
    """Whether dropout draws four values at a time."""

    def __call__(self) -> AbstractContextManager[Any]:
        if self.masks or self.products == "wide":
            return _Substituting(self)
        return self.unwatched()

    def unwatched(self) -> AbstractContextManager[Any]:
        """The nearest thing for code whose kernels cannot be looked at one by one."""
        return nullcontext() if self.products == "none" else all_products()


class _Substituting(KernelWatcher):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._kernels.products == "wide" and is_wide_product(func, args):
            if func is torch.ops.aten.addmm.default and not kwargs:  # oneDNN adds a bias slowly
                return through_one_dnn(torch.mm)(*args[1:]).add_(args[0])
            func = through_one_dnn(func)
        elif self._kernels.masks and not kwargs and _is_large_mask(func, *args):
            func = _draw_mask
        return func(*args, **(kwargs or {}))


class MasksInOrder(KernelWatcher):
    """Dropout's own kernels follow a tensor's layout, which a compiler is free to change."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def mask(like: Tensor, chance: float = 0.5) -> Tensor:
            return torch.rand(like.shape, dtype=torch.float32, device=like.device) < chance

        if func is torch.ops.aten.bernoulli_.float and not kwargs:
            return args[0].copy_(mask(*args))
        if func is torch.ops.aten.native_dropout.default and args[2] and args[1] < 1:
            kept = mask(args[0], 1 - args[1])
            return args[0] * kept / (1 - args[1]), kept
        return func(*args, **(kwargs or {}))


def _is_large_mask(kernel: Any, mask: Any = None, chance: Any = 0.5, *_: Any) -> bool:
    return (
        kernel is torch.ops.aten.bernoulli_.float
        and mask.numel() >= LARGE_MASK
        and mask.dtype == torch.float32
        and _LEAST_CHANCE <= chance <= 1 - _LEAST_CHANCE
    )


def _draw_mask(mask: Tensor, chance: float = 0.5) -> Tensor:
    words = torch.randint(-(2**63), 2**63 - 1, (-(-mask.numel() // 4),))
    draws = words.view(torch.int16)[: mask.numel()].view(mask.shape)
    return mask.copy_(draws).lt_(round(chance * 2**16) - 2**15)
