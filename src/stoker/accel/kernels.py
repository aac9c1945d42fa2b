"""Faster kernels for the same mathematics: which go to oneDNN, and which have a substitute."""

import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from stoker.accel.substitutes import SUBSTITUTES, is_traced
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
    rows, (depth, columns) = left.shape[-2], right.shape[-2:]
    work = left.numel() * columns / (share or 1)
    if kernel in _BATCHED or share:
        return bool(min(rows, depth, columns) >= _NARROWEST and work >= WIDE)
    if columns < _NARROWEST:  # MKL is several times slower for these
        return bool(columns > 1 and depth >= _NARROWEST and work >= WIDE / 5)
    return bool(rows > 1 and depth >= _NARROWEST and work >= WIDE)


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
    """Looking at each kernel takes time, so all but "all" is for steps that are replayed."""

    products: Literal["none", "wide", "all"] = "none"
    """Which go to oneDNN."""
    masks: bool = False
    """Whether dropout draws four values at a time."""
    substitutes: bool = False
    """Whether those in `SUBSTITUTES` stand in for their kernels."""
    share: Fraction | None = None
    """Of its first size, for a stack that may shrink. Its products must round as they did."""

    def __call__(self) -> AbstractContextManager[Any]:
        aligns = self.share and self.products == "none"
        if self.masks or self.substitutes or self.products == "wide" or aligns:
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
        substitute = self._kernels.substitutes and not kwargs and SUBSTITUTES.get(func)
        if substitute and not is_traced():
            with _Substituting(replace(self._kernels, substitutes=False)):  # for its products
                result = substitute(*args)
            if result is not None:
                return result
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


def processor() -> str:
    name = platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:  # Linux alone has it
        name = next(
            (x.partition(":")[2].strip() for x in lines if x.startswith("model name")), name
        )
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"
