"""Keeps a GPU's training passes to deterministic kernels for as long as there are any."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

NOT_DETERMINISTIC = ("deterministic implementation", "non-deterministic", "not deterministic")


def is_about_determinism(message: object) -> bool:
    return any(phrase in str(message) for phrase in NOT_DETERMINISTIC)


class Strictness:
    """Where torch is only to warn, attention takes its quicker form, though it has an exact one."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"

    def __call__(self, passes: Callable[[], T]) -> T:
        """If they have a kernel with no exact form, they are run again, and torch warns of it."""
        if not (self._on_gpu and torch.is_deterministic_algorithms_warn_only_enabled()):
            return passes()
        torch._C._set_deterministic_algorithms(True, warn_only=False)
        try:
            return passes()
        except RuntimeError as error:
            if not is_about_determinism(error):
                raise
        finally:
            torch._C._set_deterministic_algorithms(True, warn_only=True)
        result = passes()
        torch._C._set_deterministic_algorithms(False)  # the other exact kernels would be in vain
        return result
