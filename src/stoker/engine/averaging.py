"""An average of the weights: an exponential one, or a plain one of the late updates."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from stoker.engine.scalars import DeviceScalar
from stoker.state.weights import Weights

_WARM_UP = 10  # the decay after n updates is at most (1 + n) / (_WARM_UP + n)
_STATISTICS = ("running_mean", "running_var")
_NARROW = (torch.float16, torch.bfloat16)


Share = Callable[[int], float]
"""How far the average moves towards the weights, after this many updates."""


def exponential(decay: float) -> Share:
    return lambda updates: 1 - min(decay, (1 + updates) / (_WARM_UP + updates))


def plain_after(start: int) -> Share:
    """Until then, the average is the weights."""
    return lambda updates: 1 / max(updates - start, 1)


class MovingAverage:
    """Covers the parameters that train and BatchNorm's running statistics."""

    def __init__(self, model: nn.Module, share: Share) -> None:
        self._share = share
        plain = Weights(model).plain
        buffers = model.named_buffers(remove_duplicate=False)
        named: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        statistics = {name: value for name, value in buffers if name.endswith(_STATISTICS)}
        self._waiting = {plain(name): value for name, value in (named | statistics).items()}
        self._live: list[Tensor] = []
        self._average: list[Tensor] = []
        self._places: dict[str, int] = {}
        self.refresh(list(map(plain, statistics)))
        self._weight = DeviceScalar(self._average[0].device, self._average[0].dtype.to_real())

    def refresh(self, also: Collection[str] = ()) -> None:
        """Takes in what has been thawed. Having stood still, that is its own average."""
        names = [name for name, each in self._waiting.items() if each.requires_grad or name in also]
        if not names:
            return
        places = {tensor: place for place, tensor in enumerate(self._live)}
        for name in names:
            if (tensor := self._waiting.pop(name)) not in places:
                places[tensor] = len(self._live)
                self._live.append(tensor)
                # In 16 bits, a thousandth of a difference would be rounded away.
                self._average.append(_widened(tensor).clone())
            self._places[name] = places[tensor]
        self._is_narrow = any(tensor.dtype in _NARROW for tensor in self._live)

    def load_weight(self, updates: int) -> Tensor:
        return self._weight.at(self._share(updates))

    def update(self, updates: int) -> None:
        weight = self.load_weight(updates)
        with torch.no_grad():
            live = [_widened(tensor) for tensor in self._live] if self._is_narrow else self._live
            if weight.is_cpu:
                torch._foreach_lerp_(self._average, live, [weight] * len(live))
            else:  # where that would launch a kernel for each tensor
                moves = torch._foreach_sub(live, self._average)
                torch._foreach_mul_(moves, weight)
                torch._foreach_add_(self._average, moves)

    def tensors(self) -> list[Tensor]:
        return self._average

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average for a while."""
        held = [tensor.detach().clone() for tensor in self._live]
        self._put(self._average)
        try:
            yield
        finally:
            self._put(held)

    def _put(self, values: list[Tensor]) -> None:
        with torch.no_grad():
            for live, value in zip(self._live, values, strict=True):
                live.copy_(value)

    def state_dict(self) -> dict[str, Tensor]:
        """Tied weights under each of their names, as in the model's own."""
        return {name: self._average[place] for name, place in self._places.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.refresh(state)
        for name, place in self._places.items():
            self._average[place].copy_(state.get(name, self._live[place].detach()))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.dtype in _NARROW else tensor.detach()
