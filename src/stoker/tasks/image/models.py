"""Small models for little images.

Both pool straight after a convolution, so that BatchNorm and ReLU, whose cost is that of moving
memory, work on a quarter of the values.
"""

from itertools import pairwise

from torch import Tensor, nn

_SMALLEST_MAP = 7  # the ResNet halves its feature map until the shorter side is at most this


class CNN(nn.Module):
    """A convolution for each of `channels`, each halving the image, and then an MLP."""

    def __init__(
        self,
        in_channels: int,
        image_size: tuple[int, int],
        num_classes: int,
        channels: list[int],
        hidden: list[int],
        dropout: float,
    ) -> None:
        super().__init__()
        pairs = pairwise([in_channels, *channels])
        self.features = nn.Sequential(*(_convolution(*pair, halves=True) for pair in pairs))
        widths = [channels[-1] * _area(image_size, len(channels)), *hidden]
        layers = [nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in pairwise(widths)]
        self.neck = nn.Sequential(nn.Flatten(), *layers, nn.Dropout(dropout))
        self.head = nn.Linear(widths[-1], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.neck(self.features(images)))
        return logits


class ResNet(nn.Module):
    """Stages that halve the image and double the channels, each with one residual block."""

    def __init__(
        self,
        in_channels: int,
        image_size: tuple[int, int],
        num_classes: int,
        width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        stages = 1
        while min(image_size) > _SMALLEST_MAP * 2**stages:
            stages += 1
        widths = [in_channels, *(width * 2 ** min(stage, 3) for stage in range(stages))]
        self.stages = nn.Sequential(*(_Stage(*pair) for pair in pairwise(widths)))
        self.neck = nn.Sequential(nn.Flatten(), nn.Dropout(dropout))
        self.head = nn.Linear(widths[-1] * _area(image_size, stages), num_classes)
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor) -> Tensor:
        # Adam moves each of the head's many inputs at the same rate, which would be too fast.
        logits: Tensor = self.head(self.neck(self.stages(images)) / 8)
        return logits


class _Stage(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.down = _convolution(before, after, halves=True)
        self.block = nn.Sequential(_convolution(after, after), _convolution(after, after))

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.down(maps)
        summed: Tensor = maps + self.block(maps)
        return summed


def _convolution(before: int, after: int, *, halves: bool = False) -> nn.Module:
    pool = [nn.MaxPool2d(2, ceil_mode=True)] if halves else []
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    return nn.Sequential(convolution, *pool, nn.BatchNorm2d(after), nn.ReLU(inplace=True))


def _area(size: tuple[int, int], halvings: int) -> int:
    return int(-(-size[0] // 2**halvings) * -(-size[1] // 2**halvings))
