"""The image family, as the experiment sees it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from torch import nn

from stoker.config.scoring import LossSpec, Output
from stoker.data.cache import Layout, passing_rows
from stoker.data.stored import Stored
from stoker.errors import ConfigError
from stoker.tasks.family import Infer, Pipeline, Prepared, Samples
from stoker.tasks.image.augment import Augmenter
from stoker.tasks.image.classes import ClassMap
from stoker.tasks.image.models import CNN, ResNet
from stoker.tasks.image.prepare import Part, prepare
from stoker.tasks.image.pretrained import timm_model
from stoker.tasks.image.recipe import TIMM, preset, sized_defaults
from stoker.tasks.image.sources import open_images
from stoker.tasks.image.spec import AugmentSpec, Columns, ImageConfig, ImageData
from stoker.tasks.image.view import View
from stoker.tasks.layout import use_channels_last
from stoker.tasks.losses import build_criterion
from stoker.tasks.supervised import Supervised

log = logging.getLogger(__name__)


class Classification(Supervised):
    def metrics(self) -> Sequence[str]:
        return ("accuracy", "top5", "f1") if len(self.classes or ()) > 5 else ("accuracy", "f1")


@dataclass(frozen=True)
class ImagePipeline(Pipeline):
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {
        "cnn": CNN,
        "resnet": ResNet,
        TIMM: timm_model,
    }

    view: View
    class_map: ClassMap
    class_counts: list[int]
    columns: Columns
    is_trained: bool = False

    @classmethod
    def prepare(cls, data: ImageData, inputs: Mapping[str, Any] | None) -> Prepared:
        before = cls.restore(inputs) if inputs else None
        parts = (
            prepare(data, before.view, before.class_map) if before else prepare(data, None, None)
        )
        view, classes = parts.view, parts.class_map.classes
        trained: Any = parts.splits["train"].labels
        counts = np.bincount(trained, minlength=len(classes)).tolist()
        steps = data.augment
        if isinstance(steps, str):
            steps = [AugmentSpec.model_validate(step) for step in preset(steps, view.frame[:2])]
        augment = Augmenter(view, steps, len(classes)) if steps else None
        limit = None if data.resident_limit is None else data.resident_limit * 1e9
        splits = {
            name: Samples(Stored(part.rows, part.index, part.labels, view, augment, limit), part)
            for name, part in parts.splits.items()
        }
        roles = {"image": "×".join(map(str, (len(view.mean), *view.size)))}
        roles |= {
            f"class {name}": f"{n:,} to train on" for name, n in zip(classes, counts, strict=True)
        }
        return Prepared(
            cls(view, parts.class_map, counts, data.columns()), splits, parts.notes, roles
        )

    @classmethod
    def column(cls, data: ImageData, name: str) -> Any:
        return open_images(data.train, data.columns(), "train").column(name)

    @classmethod
    def restore(cls, inputs: Mapping[str, Any]) -> Self:
        class_map = ClassMap(inputs["classes"], inputs["labels"])
        columns = Columns(**inputs["table"])
        return cls(View.from_json(inputs), class_map, inputs["class_counts"], columns, True)

    def inputs(self) -> dict[str, Any]:
        return self.view.to_json() | {
            "classes": list(self.class_map.classes),
            "labels": dict(self.class_map.renaming),
            "class_counts": self.class_counts,
            "table": self.columns._asdict(),
        }

    def facts(self, config: ImageConfig) -> dict[str, Any]:
        return {
            "in_channels": len(self.view.mean),
            "image_size": self.view.size,
            "num_classes": len(self.class_counts),
            "out_features": len(self.class_counts),
            "class_counts": self.class_counts,
            "num_samples": sum(self.class_counts),
            "has_weights": self.is_trained or config.weights is not None,
        }

    def defaults(self, config: ImageConfig) -> dict[str, Any]:
        is_pretrained = config.data.like is not None or config.weights is not None
        return sized_defaults(sum(self.class_counts), self.view.size, is_pretrained=is_pretrained)

    def adapt(self, config: ImageConfig, model: nn.Module) -> None:
        shape = len(self.view.mean), *self.view.size
        use_channels_last(config, model, None if config.model.type in ("cnn", "resnet") else shape)

    def task(self, config: ImageConfig) -> Supervised:
        spec = config.loss or LossSpec.model_validate("cross_entropy")
        criterion = build_criterion(spec, self.facts(config), (0, len(self.class_counts) - 1))
        if criterion.kind not in (None, "multiclass"):
            raise ConfigError(
                f"loss: a {criterion.kind} loss does not suit classes of images. Use "
                "cross_entropy, which serves for two classes as well."
            )
        return Classification(criterion, "multiclass", classes=self.class_map.classes)

    def read(self, source: Any, *, labelled: bool) -> Samples:
        images = open_images(self._as_batch(source), self.columns, labelled=labelled)
        for note in images.notes:
            log.info("%s", note)
        labels, frame = self.class_map.numbers(images) if labelled else None, self.view.frame
        rows = passing_rows(Layout((len(images), *frame[:3])), images.blocks(frame))
        part = Part(images, rows, np.arange(len(images)), labels)
        return Samples(Stored(rows, part.index, labels, self.view, resident_limit=0), part)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        return self._table(samples.origin, infer) if output == "prediction" else infer(output)

    def record(self, samples: Samples, infer: Infer) -> Any:
        part: Part = samples.origin
        table = self._table(part, infer)
        table.insert(0, "row", _row_numbers(part))
        table.insert(table.columns.get_loc("prediction"), "target", self._named(part.labels))
        return table

    def summaries(self, record: Any) -> dict[str, Any]:
        """The confusion matrix, with a row for each true class and a column for each predicted."""
        classes = self.class_map.classes
        counts = pd.crosstab(record["target"], record["prediction"])
        table = counts.reindex(index=classes, columns=classes, fill_value=0)
        table.insert(0, "target", classes, allow_duplicates=True)
        return {"confusion": table}

    def keys(self, samples: Samples) -> Any:
        part: Part = samples.origin
        return _row_numbers(part) if part.images.names is None else _paths(part)

    def _as_batch(self, source: Any) -> Any:
        """An array may be one image, which three axes alone do not tell from several grey ones."""
        shape: Sequence[int] = getattr(source, "shape", ())
        if hasattr(source, "columns") or len(shape) not in (2, 3):
            return source
        has_colours = shape[0] == 3 and self.view.frame.channels == 3
        return source[None] if len(shape) == 2 or shape[2] <= 4 or has_colours else source

    def _table(self, part: Part, infer: Infer) -> Any:
        probabilities = infer("probabilities")
        names = [f"probability_{name}" for name in self.class_map.classes]
        if probabilities.shape[1] != len(names):
            raise ConfigError(
                f"the model has {probabilities.shape[1]} outputs, for {len(names)} classes"
            )
        table = pd.DataFrame(probabilities, columns=names)
        table.insert(0, "prediction", self._named(probabilities.argmax(1)))
        if part.images.names is not None:
            table.insert(0, "path", _paths(part))
        return table

    def _named(self, numbers: Any) -> Any:
        return np.asarray(self.class_map.classes)[numbers]


def _paths(part: Part) -> Any:
    return np.asarray(part.images.names, dtype=object)[part.index]


def _row_numbers(part: Part) -> Any:
    return part.index if part.images.rows is None else part.images.rows[part.index]
