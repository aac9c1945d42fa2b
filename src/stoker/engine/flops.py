"""How much work a model is: by its weights and layers, and by the arithmetic of a real step.

torch's own counter imports the compiler, which would add over a second to every run.
"""

from typing import Any, Self

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

SMALL_MODEL = 5_000_000  # parameters
_HEAVY_LAYERS = (nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention)


def count_weights(model: nn.Module, *, own: bool = False) -> int:
    """Its `own` are those that lie in none of its parts."""
    return sum(p.numel() for p in model.parameters(not own) if not nn.parameter.is_lazy(p))


def is_small(model: nn.Module) -> bool:
    return count_weights(model) < SMALL_MODEL


def is_light(model: nn.Module) -> bool:
    """Few weights, each used once for a sample: Python, not arithmetic, may set the pace."""
    return is_small(model) and not any(isinstance(m, _HEAVY_LAYERS) for m in model.modules())


class KernelWatcher(TorchDispatchMode):
    """While entered, it is shown every kernel that runs, in the backward pass too."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __enter__(self) -> Self:
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw(func, args, kwargs or {}, result)
        return result


class FlopCounter(KernelWatcher):
    """Matrix products, convolutions and attention, at two operations for each multiply-add."""

    total = 0

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.total += 2 * _multiply_adds(kernel.__name__.partition(".")[0], args, result)


def _multiply_adds(name: str, args: Any, result: Any) -> int:
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        left = args[0] if name in ("mm", "bmm") else args[1]
        return int(result.numel() * left.shape[-1])
    if name == "convolution":
        values, weight, transposed = args[0], args[1], args[6]
        return int((values if transposed else result).numel() * weight[0].numel())
    if name == "convolution_backward":
        gradient, values, weight, transposed, wanted = (args[n] for n in (0, 1, 2, 7, 10))
        return int(
            (values if transposed else gradient).numel() * weight[0].numel() * sum(wanted[:2])
        )
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key, value = args[1:4] if backward else args[:3]  # (batch, head, token, width)
        pairs, keys, values = (
            query.shape[:-1].numel() * key.shape[-2],
            query.shape[-1],
            value.shape[-1],
        )
        return int(pairs * (3 * keys + 2 * values if backward else keys + values))
    return 0
