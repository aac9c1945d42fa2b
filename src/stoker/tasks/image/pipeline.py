"""The image family, as the experiment sees it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from torch import nn

from stoker.data.cache import passing_rows
from stoker.data.classes import ClassMap
from stoker.tasks.channels_last import use_channels_last
from stoker.tasks.classifier import Classifier, Part, class_counts
from stoker.tasks.family import Prepared, Samples
from stoker.tasks.image.augment import Augmenter
from stoker.tasks.image.graph import ImageGraph
from stoker.tasks.image.models import CNN, ResNet
from stoker.tasks.image.prepare import prepare
from stoker.tasks.image.pretrained import timm_model
from stoker.tasks.image.recipe import TIMM, preset, sized_defaults
from stoker.tasks.image.sources import open_images
from stoker.tasks.image.spec import AugmentSpec, Columns, ImageConfig, ImageData
from stoker.tasks.image.view import View

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImagePipeline(Classifier):
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {
        "cnn": CNN,
        "resnet": ResNet,
        TIMM: timm_model,
    }
    suits_bf16: ClassVar[bool] = True

    view: View
    columns: Columns
    is_trained: bool = False

    @classmethod
    def prepare(cls, data: ImageData, inputs: Mapping[str, Any] | None) -> Prepared:
        before = cls.restore(inputs) if inputs else None
        parts, view, class_map = (
            prepare(data, before.view, before.class_map) if before else prepare(data, None, None)
        )
        steps = data.augment
        if isinstance(steps, str):
            steps = [AugmentSpec.model_validate(step) for step in preset(steps, view.frame[:2])]
        augment = Augmenter(view, steps, len(class_map.classes)) if steps else None
        pipeline = cls(class_map, class_counts(parts["train"], class_map), view, data.columns())
        shape = "×".join(map(str, (len(view.mean), *view.size)))
        return pipeline.prepared(data, parts, view, augment, shape)

    @classmethod
    def column(cls, data: ImageData, name: str) -> Any:
        return open_images(data.train, data.columns(), "train").column(name)

    @classmethod
    def restore(cls, inputs: Mapping[str, Any]) -> Self:
        class_map = ClassMap(inputs["classes"], inputs["labels"])
        columns = Columns(**inputs["table"])
        return cls(class_map, inputs["class_counts"], View.from_json(inputs), columns, True)

    def inputs(self) -> dict[str, Any]:
        return self.view.to_json() | super().inputs() | {"table": self.columns._asdict()}

    def facts(self, config: ImageConfig) -> dict[str, Any]:
        return {
            "in_channels": len(self.view.mean),
            "image_size": self.view.size,
            **super().facts(config),
            "has_weights": self.is_trained or config.weights is not None,
        }

    def defaults(self, config: ImageConfig) -> dict[str, Any]:
        is_pretrained = config.data.like is not None or config.weights is not None
        return sized_defaults(sum(self.class_counts), self.view.size, is_pretrained=is_pretrained)

    def adapt(self, config: ImageConfig, model: nn.Module) -> None:
        shape = len(self.view.mean), *self.view.size
        use_channels_last(config, model, None if config.model.type in ("cnn", "resnet") else shape)

    def output_layers(self, model: Any) -> list[nn.Module]:
        if isinstance(model, CNN | ResNet):
            return [model.head]
        heads = model.get_classifier()  # a distilled model has two
        return list(heads) if isinstance(heads, tuple) else [heads]

    def read(self, source: Any, *, labelled: bool) -> Samples:
        images = open_images(self._as_batch(source), self.columns, labelled=labelled)
        for note in images.notes:
            log.info("%s", note)
        labels, frame = self.class_map.numbers(images) if labelled else None, self.view.frame
        rows = passing_rows(images.layout(frame), images.blocks(frame))
        return Part(images, rows, np.arange(len(images)), labels).samples(self.view, None, limit=0)

    def graph(self, config: ImageConfig) -> ImageGraph:
        return ImageGraph(self.view, self.class_map.classes)

    def _as_batch(self, source: Any) -> Any:
        """An array may be one image, which three axes alone do not tell from several grey ones."""
        shape: Sequence[int] = getattr(source, "shape", ())
        if hasattr(source, "columns") or len(shape) not in (2, 3):
            return source
        has_colours = shape[0] == 3 and self.view.frame.channels == 3
        return source[None] if len(shape) == 2 or shape[2] <= 4 or has_colours else source
