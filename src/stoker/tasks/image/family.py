"""The image family: from opened images to data sets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import nn

from stoker.errors import ConfigError
from stoker.family.data import Part, Source, passing_rows
from stoker.family.training import (
    Amounts,
    CachedDataset,
    Classes,
    Family,
    Samples,
    Tags,
    use_channels_last,
)
from stoker.io.levels import PROBES, Depth, check_unit, ends_of, overlap, spread
from stoker.tasks.image.config import AugmentSpec, ImageConfig, ImageData
from stoker.tasks.image.export import ImageExport
from stoker.tasks.image.images import Images
from stoker.tasks.image.models import CNN, ResNet, timm_model
from stoker.tasks.image.recipe import TIMM, Columns, preset, sized_defaults
from stoker.tasks.image.sources import is_table, open_images, open_splits
from stoker.tasks.image.view import Augmenter, View


@dataclass(frozen=True)
class ImageState(View):
    table: Columns
    keeps_whole: bool = False
    """Whether the presets of augmentation must cut nothing off."""
    depth: Depth = "any"


class ImageFamily(Family[ImageState]):
    Target = Classes, Tags, Amounts
    State = ImageState
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {
        "cnn": CNN,
        "resnet": ResNet,
        TIMM: timm_model,
    }
    suits_bf16 = True

    @classmethod
    def open(cls, data: ImageData, source: Any, split: str | None, labelled: bool) -> Images:
        return open_images(source, data.columns(), split, labelled=labelled)

    @classmethod
    def open_all(cls, data: ImageData) -> dict[str, Source]:
        if not any(map(is_table, data.sources().values())):
            for key in ("path", "target", "root"):
                if getattr(data, key) is not None:
                    raise ConfigError(f"data.{key} is for a table of paths and labels. Remove it.")
        return Images.together(open_splits(data.sources(), data.columns()))

    @classmethod
    def refit(cls, data: ImageData, train: Part, source: Family[ImageState]) -> ImageState:
        return cls.fit(data, train, source.state)

    @classmethod
    def fit(cls, data: ImageData, train: Part, kept: View | None = None) -> ImageState:
        """`kept` is what the weights to start from were trained on."""
        images, looks = train.source, train.source.looks()
        if data.channels == "auto":
            looks = looks._replace(is_grey=images.are_grey())
        levels, depth = images.depth(train.index[spread(len(train))].tolist())
        if kept and levels and not overlap(levels, kept.stored.levels):
            train.notes.append(
                f"The pixels of {images.title} get levels of their own, as they would have little "
                "contrast on the scale that `weights` was trained with."
            )
        elif kept:
            levels = kept.stored.levels
        view = kept.adapted(data, looks, levels) if kept else View.choose(data, looks, levels)
        view = view.measured(images.decoded(view.stored), train.index)
        train.roles["image"] = "×".join(map(str, (len(view.mean), *view.size)))
        if levels:
            train.roles["levels"] = "{:.6g} is black and {:.6g} is white".format(*ends_of(levels))
        has_parts = looks.is_wide() or images.kind != "multiclass"  # any of which may matter
        return ImageState(
            **vars(view),
            table=data.columns(),
            keeps_whole=has_parts and data.fit in ("pad", "stretch"),
            depth=depth,
        )

    def dataset(self, part: Part) -> CachedDataset:
        images, frame = part.source, self.state.stored
        if part.split is None or (part.split != "train" and len(part) == len(images)):
            found = [*images.deep_values(spread(len(images), PROBES))]
            notes = check_unit(images.title, found, images.white, frame.levels, self.state.depth)
            part.notes.extend(notes)
        if frame.fit == "crop" and part.split in (None, "train"):
            (least, most), ratio = images.looks().extremes, frame.width / frame.height
            if (kept := min(least / ratio, ratio / most)) < 0.5:
                part.notes.append(
                    f"The crop keeps as little as {kept:.0%} of an image of {images.title}. A "
                    "model that is trained with data.fit: pad sees all of it."
                )
        if part.split is None:
            rows = passing_rows(images.layout(frame), images.blocks(frame))
        else:
            rows = images.decoded(frame)
        augment = self._augmenter() if part.training else None
        return CachedDataset.of(part, rows, self.state, augment, self.data.resident_limit)

    def hashes(self, part: Part, samples: Samples) -> dict[str, NDArray[np.uint64]]:
        """Of the pixels, since two files may differ only in their format."""
        return {"image": samples.data.rows.hashes[part.index]}

    def facts(self, config: ImageConfig) -> dict[str, Any]:
        facts = super().facts(config)
        return {
            "in_channels": len(self.state.mean),
            "image_size": self.state.size,
            "num_classes": facts["out_features"],
            **facts,
            "has_weights": self.saved is not None or config.weights is not None,
        }

    def defaults(self, config: ImageConfig) -> dict[str, Any]:
        is_pretrained = config.data.like is not None or config.weights is not None
        count = self.target.facts()["num_samples"]
        loss = {"multilabel": "bce", "regression": "mse"}.get(self.target.kind)
        sized = sized_defaults(count, self.state.size, is_pretrained=is_pretrained)
        return {**sized, "loss": loss} if loss else sized

    def adapt(self, config: ImageConfig, model: nn.Module) -> None:
        shape = len(self.state.mean), *self.state.size
        use_channels_last(config, model, None if config.model.type in ("cnn", "resnet") else shape)

    def output_layers(self, model: Any) -> list[nn.Module]:
        if isinstance(model, CNN | ResNet):
            return [model.head]
        heads = model.get_classifier()  # a distilled model has two
        return list(heads) if isinstance(heads, tuple) else [heads]

    def open_new(self, source: Any, labelled: bool) -> Images:
        columns = self.state.table._replace(kind=self.target.kind)
        return open_images(self._as_batch(source), columns, labelled=labelled)

    def export(self, config: ImageConfig) -> ImageExport:
        return ImageExport(self.state, self.target, [self.state.stored.levels])

    def inputs(self) -> dict[str, Any]:
        """With the keys in the order that the file has always had."""
        saved = super().inputs()
        return {field.name: saved[field.name] for field in fields(View)} | saved

    def _augmenter(self) -> Augmenter | None:
        steps = self.data.augment
        if isinstance(steps, str):
            steps = preset(steps, self.state.stored[:2], keeps_whole=self.state.keeps_whole)
            steps = list(map(AugmentSpec.model_validate, steps))
        count = len(self.target.classes) if isinstance(self.target, Classes) else None
        return Augmenter(self.state, steps, count) if steps else None

    def _as_batch(self, source: Any) -> Any:
        """An array may be one image, which three axes alone do not tell from several grey ones."""
        shape: Sequence[int] = getattr(source, "shape", ())
        if hasattr(source, "columns") or len(shape) not in (2, 3):
            return source
        has_colours = shape[0] == 3 and self.state.stored.channels == 3
        return source[None] if len(shape) == 2 or shape[2] <= 4 or has_colours else source
