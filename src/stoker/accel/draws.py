"""Gives each member of a stack the random numbers that it would draw alone.

vmap would draw once for all, from one generator. So the draws of a plain pass are listed, each
member makes them under its own seed, and the stacked pass is handed the results in their place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.accel.kernels import Kernels
from stoker.accel.purity import Impure
from stoker.engine.flops import KernelWatcher

_aten = torch.ops.aten
_DROPOUT = _aten.native_dropout.default


@dataclass(frozen=True, eq=False)
class Draw:
    kernel: Callable[..., Any]
    like: Tensor | None
    """Has the layout of its first argument, where that is a tensor."""
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self) -> Tensor:
        first = () if self.like is None else (torch.empty_like(self.like),)
        result = self.kernel(*first, *self.args, **self.kwargs)
        drawn: Tensor = result[1] if self.kernel is _DROPOUT else result
        return drawn


Draws = tuple[Draw, ...]


def list_draws(forward: Callable[[], object], kernels: Kernels) -> Draws:
    """Runs the pass. `kernels` are those that it would have alone."""
    with _Listing(kernels) as listing:
        forward()
    return tuple(listing.draws)


def make_draws(members: Sequence[tuple[Draws, int]], seed: Callable[[int], object]) -> list[Tensor]:
    """Each as (members, …), from every member's list and seed. Settings often share both."""
    made = {}
    for draws, own_seed in dict.fromkeys(members):
        seed(own_seed)
        made[draws, own_seed] = [draw() for draw in draws]
    return [torch.stack(each) for each in zip(*(made[each] for each in members), strict=True)]


def _is_draw(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """One that no tensor's values go into. Any other is left to vmap, and fails the dry run."""
    if torch.Tag.nondeterministic_seeded not in kernel.tags:
        return False
    if kernel is _DROPOUT:
        return args[2] is not False
    is_filled = kernel.overloadpacket.__name__.endswith(("_", "_like"))
    rest = args[1:] if is_filled or kernel is _aten.bernoulli.p else args
    return not any(isinstance(each, Tensor | torch.Generator) for each in (*rest, *kwargs.values()))


class _Listing(KernelWatcher):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self.draws: list[Draw] = []

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if _is_draw(kernel, args, kwargs):
            like = torch.empty_like(args[0]) if isinstance(args[0], Tensor) else None
            rest = args if like is None else args[1:]
            self.draws.append(
                Draw(self._kernels.for_draw(kernel, args, kwargs), like, rest, kwargs)
            )


class Supplying(KernelWatcher):
    """Lies below vmap, so it sees each draw once, with the members as its first axis."""

    def __init__(self, drawn: Sequence[Tensor]) -> None:
        super().__init__()
        self._left = list(drawn)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_draw(func, args, kwargs or {}):
            return func(*args, **(kwargs or {}))
        if not self._left:
            raise Impure("it does not draw the same random numbers in every step")
        drawn = self._left.pop(0)
        if func is _DROPOUT:
            return args[0] * drawn * (1 / (1 - args[1]) if args[1] < 1 else 0.0), drawn.clone()
        if func.overloadpacket is _aten.randperm:  # which vmap calls for one member at a time
            self._left[:0] = [drawn[1:]] if len(drawn) > 1 else []
            return drawn[0].clone()
        if func._schema.is_mutable:
            return args[0].copy_(drawn)
        return drawn.to(args[0].dtype, copy=True) if func is _aten.bernoulli.p else drawn.clone()
