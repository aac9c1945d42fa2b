"""Keeps a GPU's training passes to deterministic kernels for as long as there are any."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

NOT_DETERMINISTIC = ("deterministic implementation", "non-deterministic", "not deterministic")


def is_about_determinism(message: object) -> bool:
    return any(phrase in str(message) for phrase in NOT_DETERMINISTIC)


def is_writable(buffer: Tensor) -> bool:
    """Whether its values can be copied, and put back in place."""
    is_whole = buffer.layout is torch.strided and not nn.parameter.is_lazy(buffer)
    return is_whole and 0 not in buffer.stride()


class Strictness:
    """Where torch is only to warn, attention takes its quicker form, though it has an exact one."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._has_run = False

    def __call__(self, passes: Callable[[], T], model: nn.Module) -> T:
        """If they have a kernel with no exact form, they are run again, and torch warns of it."""
        if not (self._on_gpu and torch.is_deterministic_algorithms_warn_only_enabled()):
            return passes()
        # That nearly always shows at once, and BatchNorm must not then count its batch twice.
        buffers = [] if self._has_run else [each for each in model.buffers() if is_writable(each)]
        before, self._has_run = [each.clone() for each in buffers], True
        torch._C._set_deterministic_algorithms(True, warn_only=False)
        try:
            return passes()
        except RuntimeError as error:
            if not is_about_determinism(error):
                raise
        finally:
            torch._C._set_deterministic_algorithms(True, warn_only=True)
        for buffer, value in zip(buffers, before, strict=True):
            buffer.detach().copy_(value)
        result = passes()
        torch._C._set_deterministic_algorithms(False)  # the other exact kernels would be in vain
        return result
