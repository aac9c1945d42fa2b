"""Keeps a built-in model's last layers in fp32. In bf16 an output has only 8 significant bits."""

from collections.abc import Iterable

from torch import Tensor, nn

from stoker.engine.precision import in_full_precision


class PreciseLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return in_full_precision(super().forward, input)


class PreciseConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return in_full_precision(super().forward, input)


def keep_in_full_precision(heads: Iterable[nn.Module]) -> None:
    """Changes the layers' class, since a hook would keep the step from being captured."""
    for layer in (layer for head in heads for layer in head.modules()):
        # timm's own Linear differs from torch's only under TorchScript.
        if isinstance(layer, nn.Linear) and type(layer).__name__ == "Linear":
            layer.__class__ = PreciseLinear
        elif type(layer) is nn.Conv2d:
            layer.__class__ = PreciseConv2d
