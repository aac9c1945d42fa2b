"""timm's models. It takes seconds to import, so that is done only when one is asked for."""

from difflib import get_close_matches
from typing import Any, NamedTuple

from torch import nn

from stoker.errors import ConfigError, needs_extra
from stoker.tasks.image.decoding import Fit
from stoker.tasks.image.recipe import TIMM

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


def timm_inputs(name: str) -> Inputs:
    card = _card(name)
    _, height, width = card.input_size
    kept, fit = min(card.crop_pct, 1.0), _FITS.get(card.crop_mode, "crop")
    return Inputs((height, width), kept, tuple(card.mean), tuple(card.std), fit, card.interpolation)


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
