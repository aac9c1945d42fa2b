"""Matrix products through oneDNN. On AMD processors MKL leaves AVX-512 unused, and takes twice as
long on wide ones.

torch hands fp32 products to oneDNN only when it may round them to bf16. oneDNN does that only on
processors with AMX, and `keeps_precision` makes sure.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

WIDE = 1_500_000  # multiply-adds, above which oneDNN repays its set-up
_NARROWEST = 16

_setting = partial(torch._C._get_fp32_precision_getter, "mkldnn", "matmul")
_set = partial(torch._C._set_fp32_precision_setter, "mkldnn", "matmul")
_aten = torch.ops.aten
_PRODUCTS = frozenset(op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm))


@contextmanager
def all_products() -> Iterator[None]:
    """For a model whose narrow products do not matter."""
    before = _setting()
    _set("bf16")
    try:
        yield
    finally:
        _set(before)


def is_wide_product(kernel: Any, args: Any) -> bool:
    if kernel not in _PRODUCTS:
        return False
    left, right = args[-2:]
    sides = (*left.shape[-2:], right.shape[-1])
    return bool(min(sides) >= _NARROWEST and left.numel() * sides[-1] >= WIDE)


def is_routed(kernel: Any) -> bool:
    """Whether the kernel would go to oneDNN now."""
    return kernel in _PRODUCTS and _setting() == "bf16"


def keeps_precision() -> bool:
    ones = torch.full((128, 128), 1 + 2**-12, dtype=torch.float32)  # bf16 rounds this to 1
    with all_products():
        return torch.equal(ones @ torch.eye(128, dtype=torch.float32), ones)


def through_one_dnn(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:  # `all_products`, at a third of its cost
        before = _setting()
        _set("bf16")
        try:
            return function(*args, **kwargs)
        finally:
            _set(before)

    return call
