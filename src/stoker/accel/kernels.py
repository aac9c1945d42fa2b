"""Faster kernels for the same mathematics: for products, dropout's masks and pooling."""

import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stoker.engine.flops import KernelWatcher

# torch hands fp32 products to oneDNN only when it may round them to bf16. oneDNN does that only on
# processors with AMX, and `keeps_precision` makes sure.
WIDE = 1_500_000  # multiply-adds, above which oneDNN repays its set-up
_NARROWEST = 16
CACHE_LINE = 64  # bytes

_setting = partial(torch._C._get_fp32_precision_getter, "mkldnn", "matmul")
_set = partial(torch._C._set_fp32_precision_setter, "mkldnn", "matmul")
_aten = torch.ops.aten
_PRODUCTS = frozenset(op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm))
_BATCHED = (_aten.bmm.default, _aten.baddbmm.default)


@contextmanager
def all_products() -> Iterator[None]:
    """For a model whose narrow products do not matter."""
    before = _setting()
    _set("bf16")
    try:
        yield
    finally:
        _set(before)


def is_wide_product(kernel: Any, args: Any, share: Fraction | None = None) -> bool:
    if kernel not in _PRODUCTS:
        return False
    left, right = args[-2:]
    sides = (*left.shape[-2:], right.shape[-1])
    return bool(min(sides) >= _NARROWEST and left.numel() * sides[-1] >= WIDE * (share or 1))


def is_routed(kernel: Any) -> bool:
    """Whether the kernel would go to oneDNN now."""
    return kernel in _PRODUCTS and _setting() == "bf16"


def keeps_precision() -> bool:
    ones = torch.full((128, 128), 1 + 2**-12, dtype=torch.float32)  # bf16 rounds this to 1
    with all_products():
        return torch.equal(ones @ torch.eye(128, dtype=torch.float32), ones)


def suits_one_dnn() -> bool:
    is_zen = (machine := processor()).startswith("AMD") and machine.endswith("AVX512")
    return is_zen and torch.backends.mkldnn.is_available() and keeps_precision()


def through_one_dnn(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:  # `all_products`, at a third of its cost
        before = _setting()
        _set("bf16")
        try:
            return function(*args, **kwargs)
        finally:
            _set(before)

    return call


LARGE_MASK = 4096  # values, above which a few more kernels do not matter
_LEAST_CHANCE = 0.01  # 16 bits meet this to within a thousandth of it


@dataclass(frozen=True)
class Kernels:
    """Looking at each kernel takes time, so `wide` and `masks` are for steps that are replayed."""

    products: Literal["none", "wide", "all"] = "none"
    """Which go to oneDNN."""
    masks: bool = False
    """Whether dropout draws four values at a time."""
    share: Fraction | None = None
    """Of its first size, for a stack that may shrink. Its products must round as they did."""

    def __call__(self) -> AbstractContextManager[Any]:
        if self.masks or self.products == "wide" or (self.share and self.products == "none"):
            return _Substituting(self)
        return self.unwatched()

    def unwatched(self) -> AbstractContextManager[Any]:
        """The nearest thing for code whose kernels cannot be looked at one by one."""
        return nullcontext() if self.products == "none" else all_products()

    def for_draw(self, kernel: Any, args: Any, kwargs: Any) -> Any:
        return _draw_mask if self.masks and not kwargs and _is_large_mask(kernel, *args) else kernel


class _Substituting(KernelWatcher):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._kernels.products == "wide" and is_wide_product(func, args, self._kernels.share):
            if func is torch.ops.aten.addmm.default and not kwargs:  # oneDNN adds a bias slowly
                return through_one_dnn(torch.mm)(*args[1:]).add_(args[0])
            func = through_one_dnn(func)
        elif self._kernels.share and func in _BATCHED:
            return _aligned_product(func, *args, **(kwargs or {}))
        else:
            func = self._kernels.for_draw(func, args, kwargs)
        return func(*args, **(kwargs or {}))


def aligned_slots(like: Tensor, size: int) -> Tensor:
    """Room for so many such tensors, each starting a cache line. The rounding of a small product
    follows where its matrices start, and so would differ from slot to slot."""
    step = like.numel() + -like.numel() % max(CACHE_LINE // like.element_size(), 1)
    strides = torch.empty_like(like).stride()
    return like.new_empty_strided((size, *like.shape), (step, *strides))


def _aligned_product(kernel: Any, *operands: Tensor, **factors: Any) -> Any:
    def aligned(each: Tensor) -> Tensor:
        is_aligned = each.stride(0) * each.element_size() % CACHE_LINE == 0
        return each if is_aligned else aligned_slots(each[0], len(each)).copy_(each)

    *bias, left, right = operands
    shape, operands = (left.shape[1], right.shape[2]), (*bias, aligned(left), aligned(right))
    if shape[0] * shape[1] * left.element_size() % CACHE_LINE == 0:
        return kernel(*operands, **factors)
    result = aligned_slots(left.new_empty(shape), len(left))
    return kernel.overloadpacket.out(*operands, **factors, out=result).contiguous()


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


_VECTORS = 32  # values that a CPU's pointwise kernel takes at a time, at most


class Remainders(KernelWatcher):
    """A pointwise kernel takes the values that fill no vector one by one, and some then round
    otherwise. In a stack those are the last slot's, and so few that a trial could miss them."""

    def __init__(self, slots: int) -> None:
        super().__init__()
        self._slots = slots
        self.round_otherwise = False

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_pointwise = torch.Tag.pointwise in kernel.tags and isinstance(result, Tensor)
        if not (is_pointwise and result.numel() % (_VECTORS * self._slots)):
            return

        def in_vectors(place: int, each: Tensor) -> Tensor:
            return torch.linspace(0.1, 0.9 + place, 64 * _VECTORS).to(each.dtype)

        def one_by_one(place: int, each: Tensor) -> Tensor:
            return in_vectors(place, each).repeat_interleave(2)[::2]

        one, other = (
            kernel(
                *(lay(n, x) if isinstance(x, Tensor) else x for n, x in enumerate(args)), **kwargs
            )
            for lay in (in_vectors, one_by_one)
        )
        self.round_otherwise |= not torch.equal(one.nan_to_num(), other.nan_to_num())


# Both keep order, so the outputs and the gradients are the same to the bit.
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


def processor() -> str:
    name = platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:  # Linux alone has it
        name = next(
            (x.partition(":")[2].strip() for x in lines if x.startswith("model name")), name
        )
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"
