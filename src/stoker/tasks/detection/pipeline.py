"""The detection family, as the experiment sees it."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import nn

from stoker.config.scoring import Output
from stoker.errors import ConfigError
from stoker.tasks.channels_last import use_channels_last
from stoker.tasks.detection.annotations import Annotations
from stoker.tasks.detection.dataset import Scenes
from stoker.tasks.detection.detector import Detector
from stoker.tasks.detection.graph import DetectionGraph
from stoker.tasks.detection.prepare import prepare
from stoker.tasks.detection.pretrained import pretrained_detector
from stoker.tasks.detection.recipe import scaled, sized_defaults, usual_size
from stoker.tasks.detection.results import Detections
from stoker.tasks.detection.rtdetr import STRIDES, rtdetr
from stoker.tasks.detection.scenes import Classes, scenes_in_memory, scenes_of
from stoker.tasks.detection.sources import MissingImages, read_annotations, read_images
from stoker.tasks.detection.spec import DetectionConfig, DetectionData
from stoker.tasks.detection.task import Detection
from stoker.tasks.family import Infer, Options, Prepared, Samples
from stoker.tasks.pipeline import Pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionPipeline(Pipeline):
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {
        "rtdetr": rtdetr,
        "transformers": pretrained_detector,
    }
    suits_bf16: ClassVar[bool] = True

    classes: Classes
    size: tuple[int, int]
    count: int
    """Of the training images."""
    root: str | None
    """Where new annotations' images are looked for, if they are not in the usual place."""
    is_trained: bool = False
    architecture: Mapping[str, Any] | None = None

    @classmethod
    def prepare(cls, data: DetectionData, inputs: Mapping[str, Any] | None) -> Prepared:
        before = cls.restored(inputs) if inputs else None
        parts = prepare(data, before.classes if before else None)
        train = parts.splits["train"]
        if data.size == "auto":
            size = before.size if before else usual_size([scene.size for scene in train])
        else:
            size = (data.size,) * 2 if isinstance(data.size, int) else (data.size[0], data.size[1])
        splits = {
            name: Samples(Scenes(scenes, size, data.augment if name == "train" else None))
            for name, scenes in parts.splits.items()
        }
        roles = {"image": f"3×{size[0]}×{size[1]}"} | {
            f"class {name}": f"{count:,} boxes to train on"
            for name, count in parts.classes.counts(train).items()
        }
        root = None if data.root is None else str(data.root)
        return Prepared(cls(parts.classes, size, len(train), root), splits, parts.notes, roles)

    @classmethod
    def column(cls, data: DetectionData, name: str) -> Any:
        return read_annotations(data.train, data.format, data.root).column(name)

    @classmethod
    def restored(cls, inputs: Mapping[str, Any]) -> Self:
        ids = dict(zip(inputs["classes"], inputs["category_ids"], strict=True))
        classes, (height, width) = Classes(ids, inputs["labels"]), inputs["size"]
        architecture = inputs.get("architecture")
        return cls(classes, (height, width), inputs["count"], inputs["root"], True, architecture)

    def inputs(self) -> dict[str, Any]:
        return {
            "classes": self.classes.names,
            "category_ids": list(self.classes.ids.values()),
            "labels": dict(self.classes.renaming),
            "size": list(self.size),
            "count": self.count,
            "root": self.root,
        }

    def describe(self, model: nn.Module) -> dict[str, Any]:
        if not isinstance(model, Detector):
            return {}
        return {"architecture": json.loads(model.network.config.to_json_string(use_diff=False))}

    def facts(self, config: DetectionConfig) -> dict[str, Any]:
        return {
            "classes": self.classes.names,
            "num_classes": len(self.classes.ids),
            "image_size": self.size,
            "has_weights": self.is_trained or config.weights is not None,
            "architecture": self.architecture,
        }

    def defaults(self, config: DetectionConfig) -> dict[str, Any]:
        if config.model.type == "rtdetr":
            self._check_queries(config.model.arguments["queries"], config.data.scales)
        return {"monitor": "map", **sized_defaults(self.count, config.batch_size)}

    def adapt(self, config: DetectionConfig, model: nn.Module) -> None:
        is_known = config.model.type == "rtdetr"
        use_channels_last(config, model, None if is_known else (3, *self.size))

    def output_layers(self, model: Any) -> list[Any]:
        return list(model.heads())

    def task(self, config: DetectionConfig) -> Detection:
        return Detection(self.classes.names, config.data.scales)

    def read(self, source: Any, *, labelled: bool) -> Samples:
        def opened(root: Path | None) -> Annotations:
            return read_annotations(source, "auto", root) if labelled else read_images(source, root)

        if not labelled and (held := scenes_in_memory(source)):
            return Samples(Scenes(held, self.size, labelled=False))
        try:
            annotations = opened(None)
        except MissingImages:
            if self.root is None:
                raise
            annotations = opened(Path(self.root))
        scenes, notes = scenes_of(annotations, self.classes if labelled else None)
        for note in notes:
            log.info("%s", note)
        return Samples(Scenes(scenes, self.size, labelled=labelled))

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        if output != "prediction":
            return infer(output)
        return Detections.of(samples.data.scenes, infer(output), self.classes)

    def answer(self, predictions: Any, options: Options) -> Any:
        if not options:
            return predictions
        if not isinstance(predictions, Detections):
            raise ConfigError("`min_score` and `draw` are for boxes, and not for raw outputs")
        least = options.get("min_score")
        if (folder := options.get("draw")) is not None:
            predictions.draw(folder, *([] if least is None else [least]))
            log.info("Drew the boxes in %s", folder)
        return predictions.above(least or 0)

    def attachments(self, samples: Samples, infer: Infer) -> dict[str, bytes]:
        found: Detections = self.predictions(samples, infer, "prediction")
        pictures = {f"-{number}.jpg": jpeg for number, jpeg in enumerate(found.exhibits(), 1)}
        return {".json": json.dumps(found).encode()} | pictures

    def keys(self, samples: Samples) -> Any:
        return [scene.name for scene in samples.data.scenes]

    def graph(self, config: DetectionConfig) -> DetectionGraph:
        return DetectionGraph(self.classes, self.size)

    def _check_queries(self, queries: int, scales: list[int]) -> None:
        """RT-DETR picks its queries from the cells of its feature maps."""
        for height, width in (self.size, *(scaled(self.size, longer) for longer in scales)):
            if (cells := sum(height * width // stride**2 for stride in STRIDES)) < queries:
                raise ConfigError(
                    f"An image of {width}×{height} has room for {cells} queries, not {queries}. "
                    "Lower model.queries, or raise data.size and data.scales."
                )
