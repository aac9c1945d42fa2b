"""The image family: from opened images to data sets, and to an exported model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.errors import ConfigError
from stoker.family.data import Part, Source, passing_rows
from stoker.family.export import ClassExport, NamedArrays, NamedTensors, made_up_pictures, reading
from stoker.family.training import CachedDataset, Classes, Family, Samples, use_channels_last
from stoker.tasks.image.config import AugmentSpec, ImageConfig, ImageData
from stoker.tasks.image.images import Images
from stoker.tasks.image.models import CNN, ResNet, timm_model
from stoker.tasks.image.recipe import TIMM, Columns, preset, sized_defaults
from stoker.tasks.image.sources import is_table, open_images
from stoker.tasks.image.view import Augmenter, View


@dataclass(frozen=True)
class ImageState(View):
    table: Columns


class ImageFamily(Family[ImageState]):
    Target = Classes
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
        return Images.together(super().open_all(data))

    @classmethod
    def fit(cls, data: ImageData, train: Part) -> ImageState:
        view = View.choose(data, train.source.looks())
        view = view.measured(train.source.decoded(view.stored), train.index)
        train.roles["image"] = "×".join(map(str, (len(view.mean), *view.size)))
        return ImageState(**vars(view), table=data.columns())

    def dataset(self, part: Part) -> CachedDataset:
        images, frame = part.source, self.state.stored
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
        return {
            "in_channels": len(self.state.mean),
            "image_size": self.state.size,
            **super().facts(config),
            "has_weights": self.saved is not None or config.weights is not None,
        }

    def defaults(self, config: ImageConfig) -> dict[str, Any]:
        is_pretrained = config.data.like is not None or config.weights is not None
        count = sum(self.target.class_counts)
        return sized_defaults(count, self.state.size, is_pretrained=is_pretrained)

    def adapt(self, config: ImageConfig, model: nn.Module) -> None:
        shape = len(self.state.mean), *self.state.size
        use_channels_last(config, model, None if config.model.type in ("cnn", "resnet") else shape)

    def output_layers(self, model: Any) -> list[nn.Module]:
        if isinstance(model, CNN | ResNet):
            return [model.head]
        heads = model.get_classifier()  # a distilled model has two
        return list(heads) if isinstance(heads, tuple) else [heads]

    def open_new(self, source: Any, labelled: bool) -> Images:
        return open_images(self._as_batch(source), self.state.table, labelled=labelled)

    def export(self, config: ImageConfig) -> "ImageExport":
        return ImageExport(self.state, self.target.classes)

    def inputs(self) -> dict[str, Any]:
        """With the keys in the order that the file has always had."""
        saved = super().inputs()
        return {field.name: saved[field.name] for field in fields(View)} | saved

    def _augmenter(self) -> Augmenter | None:
        steps = self.data.augment
        if isinstance(steps, str):
            steps = list(map(AugmentSpec.model_validate, preset(steps, self.state.stored[:2])))
        return Augmenter(self.state, steps, len(self.target.classes)) if steps else None

    def _as_batch(self, source: Any) -> Any:
        """An array may be one image, which three axes alone do not tell from several grey ones."""
        shape: Sequence[int] = getattr(source, "shape", ())
        if hasattr(source, "columns") or len(shape) not in (2, 3):
            return source
        has_colours = shape[0] == 3 and self.state.stored.channels == 3
        return source[None] if len(shape) == 2 or shape[2] <= 4 or has_colours else source


@dataclass(frozen=True)
class ImageExport(ClassExport):
    view: View
    classes: Sequence[Any]

    def examples(self, count: int, random: np.random.Generator) -> Any:
        return made_up_pictures(count, self.view.stored[:2], random)

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        return {"images": samples.data.rows.take(samples.data.index)}

    def batch(self, inputs: NamedTensors) -> Tensor:
        return self.view(inputs["images"])

    def contract(self) -> dict[str, Any]:
        frame = self.view.stored
        fill = np.atleast_1d(np.asarray(frame.blank())[0, 0]).tolist()
        how = reading(frame[:2], frame.mode, frame.resample, frame.fit, fill)
        return {"inputs": {"images": how}, "classes": list(self.classes)}
