"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from stoker.state.weights import Weights

_WARM_UP = 10  # the decay after n updates is at most (1 + n) / (_WARM_UP + n)


class MovingAverage:
    """Covers the parameters that train and BatchNorm's running statistics."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        plain = Weights(model).plain
        live: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
        statistics = ("running_mean", "running_var")
        live |= {name: value for name, value in model.named_buffers() if name.endswith(statistics)}
        self._names = [plain(name) for name in live]
        self._live = list(live.values())
        self._average = [tensor.detach().clone() for tensor in self._live]

    def update(self, updates: int) -> None:
        decay = min(self._decay, (1 + updates) / (_WARM_UP + updates))
        with torch.no_grad():
            torch._foreach_lerp_(self._average, self._live, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average for a while."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        with torch.no_grad():
            for live, average in zip(self._live, self._average, strict=True):
                held = live.clone()
                live.copy_(average)
                average.copy_(held)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self._average, strict=True))

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, average, live in zip(self._names, self._average, self._live, strict=True):
            average.copy_(state.get(name, live.detach()))
