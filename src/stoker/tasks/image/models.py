"""The built-in models, and timm's, which takes seconds to import and so waits until needed."""

from difflib import get_close_matches
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from stoker.errors import ConfigError, needs_extra
from stoker.tasks.image.images import Fit
from stoker.tasks.image.recipe import TIMM

# Both pool straight after a convolution, so that BatchNorm and ReLU, whose cost is that of moving
# memory, work on a quarter of the values.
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


_FITS: dict[str, Fit] = {"squash": "stretch", "border": "pad"}  # by timm's `crop_mode`


class Inputs(NamedTuple):
    """What pretrained weights were trained on."""

    size: tuple[int, int]
    kept: float
    """The share of each side that the centre crop keeps."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fit: Fit = "crop"
    resample: str = "bicubic"
    is_fixed: bool = False
    """Whether the weights suit this size alone, as a transformer's do."""


def timm_inputs(name: str) -> Inputs:
    card = _card(name)
    _, height, width = card.input_size
    kept, fit = min(card.crop_pct, 1.0), _FITS.get(card.crop_mode, "crop")
    mean, std, is_fixed = tuple(card.mean), tuple(card.std), card.fixed_input_size
    return Inputs((height, width), kept, mean, std, fit, card.interpolation, is_fixed)


def timm_model(
    name: str,
    *,
    num_classes: int,
    in_channels: int,
    image_size: tuple[int, int],
    has_weights: bool,
    pretrained: bool = True,
    **arguments: Any,
) -> nn.Module:
    """Nothing is downloaded for a model that `has_weights` coming from elsewhere."""
    card = _card(name)
    if pretrained and not card.has_weights:
        raise ConfigError(f"model: {name} has no pretrained weights. Set pretrained: false.")
    if card.fixed_input_size and tuple(image_size) != tuple(card.input_size[1:]):
        arguments = {"img_size": tuple(image_size)} | arguments
    arguments = {"num_classes": num_classes, "in_chans": in_channels} | arguments
    try:
        model: nn.Module = _timm().create_model(
            name.removeprefix(TIMM), pretrained=pretrained and not has_weights, **arguments
        )
    except (TypeError, AssertionError) as error:
        raise ConfigError(f"model: timm cannot build {name} with {arguments}: {error}") from None
    except Exception as error:  # the hub's client has errors of many unrelated classes
        if has_weights or not pretrained:
            raise
        raise ConfigError(
            f"model: cannot fetch the weights of {name}: {str(error).strip().splitlines()[0]} "
            "Without a network, give a file as `weights`, or set `model: resnet`."
        ) from None
    return model


def _card(name: str) -> Any:
    timm, own = _timm(), name.removeprefix(TIMM)
    try:
        card = timm.get_pretrained_cfg(own)
    except RuntimeError:  # an unknown tag
        card = None
    if card is None:
        nearest = get_close_matches(own, timm.list_models() + timm.list_pretrained(), n=1)
        hint = f" Did you mean {TIMM}{nearest[0]}?" if nearest else ""
        raise ConfigError(f"timm has no model {own!r}.{hint}")
    return card


def _timm() -> Any:
    with needs_extra("vision", "a timm model"):
        import timm
    return timm
