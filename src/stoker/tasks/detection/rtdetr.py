"""transformers' RT-DETR, set up and initialised as the original is."""

from typing import Any, NamedTuple

from torch import nn

from stoker.errors import ConfigError, needs_extra
from stoker.tasks.detection.backbones import transplant
from stoker.tasks.detection.detector import IMAGENET, PRIOR
from stoker.tasks.detection.rtdetr_step import RtDetr


class Variant(NamedTuple):
    block: str
    depths: list[int]
    widths: list[int]
    expansion: float
    decoder_layers: int


STRIDES = (8, 16, 32)
VARIANTS = {
    "resnet18": Variant("basic", [2, 2, 2, 2], [64, 128, 256, 512], 0.5, 3),
    "resnet34": Variant("basic", [3, 4, 6, 3], [64, 128, 256, 512], 0.5, 4),
    "resnet50": Variant("bottleneck", [3, 4, 6, 3], [256, 512, 1024, 2048], 1.0, 6),
}


def rtdetr(
    *,
    num_classes: int,
    has_weights: bool = False,
    backbone: str = "resnet18",
    pretrained: bool = True,
    queries: int = 300,
    denoising: int = 100,
    decoder_layers: int | None = None,
) -> RtDetr:
    """Nothing is downloaded for a model that `has_weights` coming from elsewhere."""
    with needs_extra("detection", "RT-DETR"):
        from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    variant = VARIANTS[backbone]
    resnet = {"depths": variant.depths, "hidden_sizes": variant.widths, "out_indices": [2, 3, 4]}
    settings: dict[str, Any] = {
        "backbone_config": RTDetrResNetConfig(layer_type=variant.block, **resnet),
        "freeze_backbone_batch_norms": False,  # `freeze` does that, for those who want it
        "encoder_in_channels": variant.widths[1:],
        "hidden_expansion": variant.expansion,
        "decoder_layers": decoder_layers or variant.decoder_layers,
        "num_labels": num_classes,
        "num_queries": queries,
        "num_denoising": denoising,
        "initializer_bias_prior_prob": PRIOR,
    }
    network: Any = RTDetrForObjectDetection(RTDetrConfig(**settings))
    _initialise(network.model)
    if pretrained and not has_weights:
        transplant(_imagenet(backbone), network.model.backbone.model)
    return RtDetr(network, *IMAGENET)


def _initialise(model: Any) -> None:
    """transformers draws most weights, and BatchNorm's scales, from N(0, 0.01²), and so a model
    trained from there starts with almost no signal. The original keeps torch's defaults."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
    decoder = model.decoder
    deformable = {part for layer in decoder.layers for part in layer.encoder_attn.modules()}
    heads = (model.enc_bbox_head, *decoder.bbox_embed)
    kept = {*deformable, model.enc_score_head, *decoder.class_embed, *model.backbone.modules()}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and module not in kept:
            module.reset_parameters()
            if name.endswith(("q_proj", "k_proj", "v_proj")):
                nn.init.xavier_uniform_(module.weight, 0.5**0.5)  # as one matrix of three
    for module in (model.enc_output[0], *decoder.query_pos_head.layers):
        nn.init.xavier_uniform_(module.weight)
    for head in (model.enc_score_head, *decoder.class_embed):
        nn.init.kaiming_uniform_(head.weight, 5**0.5)
    for head in heads:  # each box starts as its anchor
        nn.init.zeros_(head.layers[-1].weight)
        nn.init.zeros_(head.layers[-1].bias)
    if model.config.num_denoising:
        model.denoising_class_embed.reset_parameters()


def _imagenet(backbone: str) -> Any:
    with needs_extra("detection", "a pretrained backbone"):
        import timm
    try:
        return timm.create_model(f"{backbone}.a1_in1k", pretrained=True)
    except Exception as error:  # the hub's client has errors of many unrelated classes
        raise ConfigError(
            f"model: cannot fetch the ImageNet weights of {backbone}: "
            f"{str(error).strip().splitlines()[0]} Without a network, give an earlier run as "
            "`weights`, or set model.pretrained to false."
        ) from None
