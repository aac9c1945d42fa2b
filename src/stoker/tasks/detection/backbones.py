"""ImageNet weights for RT-DETR's ResNet, from timm's plain ResNet of the same depth.

RT-DETR's is the "vd" variant: three 3×3 convolutions stand for the 7×7 one, and a shortcut pools
before it projects. The blocks are the same, and the stem can be set to compute what the 7×7 does.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

_PATCH = 27  # channels that hold a 3×3 patch of RGB; the next holds a constant
_LIFT = 4.0  # deviations, so that a ReLU lets every pixel through


@torch.no_grad()
def transplant(plain: Any, deep: Any) -> None:
    """`deep` then gives nearly what `plain` does: only the pooling shortcuts differ."""
    _stem(plain, deep.embedder.embedder)
    stages = (plain.layer1, plain.layer2, plain.layer3, plain.layer4)
    for blocks, stage in zip(stages, deep.encoder.stages, strict=True):
        for block, layer in zip(blocks, stage.layers, strict=True):
            parts = [*block.children()][: -1 if block.downsample else None]
            _copy(nn.ModuleList(parts), layer.layer)
            if block.downsample:
                _copy(block.downsample, layer.shortcut)
            elif not isinstance(layer.shortcut, nn.Identity):
                _pass_through(layer.shortcut, *_pooled_moments(plain.bn1))


def _stem(plain: Any, layers: Any) -> None:
    """The first layer gathers 3×3 patches, the second hands them on, and nine of them are 7×7."""
    gather, relay, combine = layers
    gather.convolution.weight[:_PATCH] = torch.eye(_PATCH).view(_PATCH, 3, 3, 3)
    nn.init.dirac_(relay.convolution.weight)
    for norm, mean in ((gather.normalization, 0), (relay.normalization, _LIFT)):
        norm.running_mean[:_PATCH], norm.bias[:_PATCH] = mean, _LIFT
        norm.weight[_PATCH], norm.bias[_PATCH] = 0, 1

    kernel = plain.conv1.weight  # (64, 3, 7, 7)
    weight = combine.convolution.weight.zero_()
    patches = weight[:, :_PATCH].unflatten(1, (3, 3, 3))  # (64, RGB, y, x, patch row, patch column)
    for y, x in product(range(7), repeat=2):
        row, column = ((n > 1) + (n > 4) for n in (y, x))  # the middle patch gives all it can
        patches[:, :, y - 2 * row, x - 2 * column, row, column] = kernel[:, :, y, x]
        # Taken off through the constant channel, which the padding zeroes along with the pixels.
        weight[:, _PATCH, row, column] -= _LIFT * kernel[:, :, y, x].sum(1)
    combine.normalization.load_state_dict(plain.bn1.state_dict())


def _pooled_moments(norm: Any) -> tuple[Tensor, Tensor]:
    """Each channel's mean and deviation after ReLU and a max-pool, which adds about a deviation."""
    draws = torch.special.ndtri(torch.linspace(0.005, 0.995, 100) ** (1 / 3))
    values = (norm.bias[:, None] + norm.weight.abs()[:, None] * draws).relu()
    return values.mean(1), values.std(1)


def _pass_through(shortcut: Any, mean: Tensor, std: Tensor) -> None:
    norm = shortcut.normalization
    nn.init.dirac_(shortcut.convolution.weight)
    norm.running_mean[:], norm.running_var[:] = mean, std**2
    norm.bias[:], norm.weight[:] = mean, (std**2 + norm.eps).sqrt()


def _copy(source: nn.Module, target: nn.Module) -> None:
    ours, theirs = (
        [part for part in module.modules() if isinstance(part, nn.Conv2d | nn.BatchNorm2d)]
        for module in (target, source)
    )
    for mine, other in zip(ours, theirs, strict=True):
        mine.load_state_dict(other.state_dict())
