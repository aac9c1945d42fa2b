"""The detectors: RT-DETR from a ResNet, and any of transformers' from a checkpoint."""

import copy
import logging
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.errors import ConfigError, needs_extra
from stoker.family.config import unknown
from stoker.family.hub import load_pretrained, loading_from, without_code
from stoker.family.training import bind_outputs, places_among
from stoker.tasks.detection.losses import DenoisingGroups, GroundTruth, noisy_copies, set_loss

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
UNCHANGED = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
"""Like IMAGENET, a mean and a deviation."""
PRIOR = 0.01
"""The score that every class starts with."""

# RT-DETR's anchors, and so its boxes, take the dtype of the first. bf16 would place them only to
# one part in 256, and would give many boxes the same score.
_PRECISE = re.compile(r"\.(decoder_input_proj|class_embed)\.\d+$")
# transformers' names for the layers that give scores and boxes, in the DETRs and in YOLOS.
_HEADS = re.compile(r"(class_(embed|labels_classifier)|score_head|bbox_(embed|head|predictor))$")


class Detector(nn.Module):
    """One of transformers' detectors, with the normalisation that its weights were trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        for name, module in network.named_modules():
            if _PRECISE.search(name):
                module.register_forward_hook(_in_full_precision)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(3, 1, 1))

    def forward(
        self, images: Tensor, labels: list[dict[str, Tensor]] | None = None
    ) -> dict[str, Any]:
        """From RGB in 0 to 1, `logits` (batch, query, class) and `pred_boxes` (batch, query, 4).

        With labels, also `loss`, a mean over the boxes, and its parts in `loss_dict`.
        """
        output = self.network(pixel_values=self.normalised(images), labels=labels)
        return {k: output[k] for k in ("logits", "pred_boxes", "loss", "loss_dict") if k in output}

    def heads(self) -> list[nn.Module]:
        return [module for name, module in self.network.named_modules() if _HEADS.search(name)]

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def _in_full_precision(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


# transformers' `forward` makes the host wait for the device dozens of times, and launches most of
# its kernels for one image or one head. It is still what predicts.
MODEL_TYPES = ("rt_detr", "rt_detr_v2")


class RtDetr(Detector):
    def train(self, mode: bool = True) -> Self:
        """In training, an encoder layer waits for the device to look for infinities, which a
        closing LayerNorm cannot give. All else that its own flag does is to turn on dropout."""
        super().train(mode)
        config = self.network.config
        if not (config.dropout or config.normalize_before):
            for stage in self.network.model.encoder.aifi:
                for layer in stage.layers:
                    layer.training = False
        return self

    def forward(
        self, images: Tensor, labels: list[dict[str, Tensor]] | None = None
    ) -> dict[str, Any]:
        if labels is None:
            return super().forward(images)
        config, truth = self.network.config, GroundTruth.of(labels)
        groups = DenoisingGroups.fitting(truth, config.num_denoising if self.training else 0)
        logits, boxes = self._heads(self._features(images), truth, groups)
        with torch.autocast(images.device.type, enabled=False):
            loss, terms = set_loss(logits.float(), boxes.float(), truth, groups, config)
        last = -1, slice(None), slice(groups.queries, None)
        return {"logits": logits[last], "pred_boxes": boxes[last], "loss": loss, "loss_dict": terms}

    def _features(self, images: Tensor) -> list[Tensor]:
        model = self.network.model
        maps = model.backbone.model(self.normalised(images)).feature_maps
        maps = [project(each) for project, each in zip(model.encoder_input_proj, maps, strict=True)]
        maps = model.encoder(maps).last_hidden_state
        # Any further levels are made from the coarsest map.
        projections = enumerate(model.decoder_input_proj)
        return [project(maps[min(level, len(maps) - 1)]) for level, project in projections]

    def _heads(
        self, maps: list[Tensor], truth: GroundTruth, groups: DenoisingGroups
    ) -> tuple[Tensor, Tensor]:
        """The logits and boxes of the encoder and of each decoder layer: (head, batch, query, _)"""
        model, config = self.network.model, self.network.config
        shapes = [tuple(each.shape[2:]) for each in maps]
        tokens = torch.cat([each.flatten(2).transpose(1, 2) for each in maps], 1)
        queries, logits, boxes = self._proposals(tokens, shapes)
        starts, mask = boxes.detach(), None
        if groups.number:
            classes, copies = noisy_copies(truth, groups, config)
            queries = torch.cat([model.denoising_class_embed(classes), queries], 1)
            starts = torch.cat([copies, starts], 1)
            mask = groups.mask(config.num_queries, tokens.device)
        decoded = model.decoder(
            inputs_embeds=queries,
            encoder_hidden_states=tokens,
            encoder_attention_mask=mask,
            reference_points=starts,
            spatial_shapes=torch.tensor(shapes),  # is only checked, which is free on the host
            spatial_shapes_list=shapes,
        )

        def joined(first: Tensor, layers: Tensor) -> Tensor:
            if not config.auxiliary_loss:
                return layers[None, :, -1]
            padded = F.pad(first, (0, 0, groups.queries, 0))
            return torch.cat([padded[None], layers.transpose(0, 1)])

        return (
            joined(logits, decoded.intermediate_logits),
            joined(boxes.sigmoid(), decoded.intermediate_reference_points),
        )

    def _proposals(
        self, tokens: Tensor, shapes: list[tuple[int, ...]]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that score best, as queries, with their logits and those of their boxes."""
        model, config = self.network.model, self.network.config
        anchors, is_inside = model.generate_anchors(
            tuple(shapes), device=tokens.device, dtype=tokens.dtype
        )
        tokens = model.enc_output(tokens * is_inside.to(tokens.dtype))
        logits = model.enc_score_head(tokens)
        best = logits.detach().amax(2).topk(config.num_queries).indices[..., None]
        tokens, logits, anchors = (
            each.expand(len(best), -1, -1).gather(1, best.expand(-1, -1, each.shape[2]))
            for each in (tokens, logits, anchors)
        )
        boxes = model.enc_bbox_head(tokens) + anchors
        if config.learn_initial_query:
            return model.weight_embedding.weight.expand_as(tokens), logits, boxes
        return tokens.detach(), logits, boxes


# RT-DETR's is the "vd" variant: three 3×3 convolutions stand for the 7×7 one, and a shortcut pools
# before it projects. The blocks are the same, and the stem can be set to compute what the 7×7 does.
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


log = logging.getLogger(__name__)


def pretrained_detector(
    *,
    name: str | Path,
    settings: Mapping[str, Any],
    classes: list[str],
    architecture: Mapping[str, Any] | None = None,
) -> Detector:
    """Given the `architecture` that a run has saved, this reads nothing: the weights follow."""
    with needs_extra("detection", f"the model {name}"):
        import transformers
    models = transformers.AutoModelForObjectDetection
    if architecture is not None:
        config = without_code(transformers.AutoConfig.for_model(**architecture))
        return _wrapped(models.from_config(config, trust_remote_code=False), *UNCHANGED)
    with loading_from(name, "a detector"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if strays := settings.keys() - (known := config.to_dict().keys()):
        raise ConfigError(f"model.settings: {unknown('setting', min(strays), known)}")
    labels = {
        "id2label": dict(enumerate(classes)),
        "label2id": {c: n for n, c in enumerate(classes)},
    }
    config.update(dict(settings))
    published = copy.deepcopy(config)
    config.update(labels)
    with loading_from(name, "a detector"):
        network, new = load_pretrained(models, name, config, use_safetensors=True)
        before = [label for _, label in sorted(published.id2label.items())]
        is_named = not all(str(label).startswith("LABEL_") for label in before)
        if is_named and (len(before) == len(classes) or max(places_among(classes, before)) >= 0):
            source, _ = load_pretrained(models, name, published, use_safetensors=True)
            new = _bind_classes(network, classes, source.state_dict(), before, new)
    log.info("Starting from %s. These start afresh: %s.", name, ", ".join(new) or "none")
    for key, parameter in network.named_parameters():
        # A bias with no place for the background is that of sigmoids, which start as rarely true.
        if key in new and key.endswith(".bias") and parameter.shape == (len(classes),):
            torch.nn.init.constant_(parameter, math.log(PRIOR / (1 - PRIOR)))
    return _wrapped(network, *_normalisation(name, config, transformers))


def _bind_classes(
    network: Any, classes: list[str], given: dict[str, Tensor], before: list[str], new: list[str]
) -> list[str]:
    """Gives each class the checkpoint's rows of that name. Returns all that starts afresh."""
    bound = bind_outputs(given, network, classes, before)
    moved = {key: value for key, value in bound.items() if value is not given[key]}
    network.load_state_dict(moved, strict=False)
    for key in (lost := sorted(given.keys() - bound.keys())):
        network.get_submodule(key.rpartition(".")[0]).reset_parameters()
    return sorted({*new, *lost} - moved.keys())


def _wrapped(network: Any, mean: Any, std: Any) -> Detector:
    return (RtDetr if network.config.model_type in MODEL_TYPES else Detector)(network, mean, std)


def _normalisation(name: str | Path, config: Any, transformers: Any) -> tuple[Any, Any]:
    """That of the checkpoint's image processor, or else the default of its kind of model."""
    kind = transformers.RTDetrConfig if config.model_type in MODEL_TYPES else type(config)
    if not isinstance(name, Path) or (name / "preprocessor_config.json").exists():
        with loading_from(name, "a detector"):
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
    elif kind in transformers.IMAGE_PROCESSOR_MAPPING:
        processor = transformers.IMAGE_PROCESSOR_MAPPING[kind]["pil"]()
    else:
        raise ConfigError(
            f"model: {name} has no preprocessor_config.json, which says how its images are "
            "normalised. Save its image processor there too, with `save_pretrained`."
        )
    return (processor.image_mean, processor.image_std) if processor.do_normalize else UNCHANGED
