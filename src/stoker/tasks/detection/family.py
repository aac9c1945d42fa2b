"""The detection family: from annotations to data sets, a detector and its boxes."""

import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import nn

from stoker.errors import ConfigError, DataError
from stoker.family.config import Output, unknown
from stoker.family.data import Part, Source, lookalike_notes
from stoker.family.training import Family, Infer, Options, Samples, use_channels_last
from stoker.io.levels import PROBES, Depth, Levels, check_unit, spread
from stoker.io.pictures import Picture, levels_of, readable_values, white_of
from stoker.io.tables import listed
from stoker.tasks.detection.config import (
    DetectionConfig,
    DetectionData,
    scaled,
    sized_defaults,
    usual_size,
)
from stoker.tasks.detection.data import (
    AnnotatedImage,
    AnnotatedImages,
    DetectionDataset,
    pictures_in_memory,
    without_boxes,
)
from stoker.tasks.detection.export import DetectionExport
from stoker.tasks.detection.formats import MissingImages, read_annotations, read_images
from stoker.tasks.detection.formats.records import Annotations, Reading
from stoker.tasks.detection.model import STRIDES, Detector, pretrained_detector, rtdetr
from stoker.tasks.detection.predictions import Detections
from stoker.tasks.detection.task import Detection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionState:
    classes: list[str]
    category_ids: list[Any]
    """The data's own id for each class."""
    labels: dict[str, str]
    """The renaming of classes."""
    size: tuple[int, int]
    count: int
    """Of the training images."""
    root: str | None
    """`data.root` when the run began."""
    format: str | None = None
    """That of the training data."""
    levels: Levels | None = None
    """For images of more than 8 bits."""
    depth: Depth = "any"

    @property
    def categories(self) -> dict[str, Any]:
        return dict(zip(self.classes, self.category_ids, strict=True))


class DetectionFamily(Family[DetectionState]):
    State = DetectionState
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {
        "rtdetr": rtdetr,
        "transformers": pretrained_detector,
    }
    suits_bf16 = True

    @classmethod
    def open(
        cls, data: DetectionData, source: Any, split: str | None, labelled: bool
    ) -> AnnotatedImages:
        reading = _reading(data)
        found = read_annotations(source, data.format, data.root, reading, split)
        return AnnotatedImages.of(found, reading, labelled)

    @classmethod
    def open_all(cls, data: DetectionData) -> dict[str, Source]:
        sources: dict[str, Any] = super().open_all(data)
        known = {name for each in sources.values() for name in each.annotations.categories}
        # YOLO's numbers are known only from the boxes, so a list may name one that has none.
        is_numbered = sources["train"].annotations.are_shares and all(map(str.isdecimal, known))
        for name in data.labels:
            if name not in known and not (is_numbered and name.isdecimal()):
                raise ConfigError(f"data.labels: {unknown('class', name, sorted(known))}")
        return AnnotatedImages.together(sources)

    @classmethod
    def fit(cls, data: DetectionData, train: Part) -> DetectionState:
        found = train.source.annotations
        classes = {name: n for name, n in found.categories.items() if name not in found.headings}
        ids = _renamed(classes, data.labels)
        if data.size == "auto":
            size = usual_size([image.size for image in train.take(train.source.images)])
        else:
            size = (data.size,) * 2 if isinstance(data.size, int) else (data.size[0], data.size[1])
        root = None if data.root is None else str(data.root)
        scale = levels_of([str(entry.path) for entry in train.take(found.entries)])
        return DetectionState(
            [*ids], [*ids.values()], dict(data.labels), size, len(train), root, found.format, *scale
        )

    @classmethod
    def refit(
        cls, data: DetectionData, train: Part, source: Family[DetectionState]
    ) -> DetectionState:
        own, before = cls.fit(data, train), source.state
        size = before.size if data.size == "auto" else own.size
        return replace(own, size=size, levels=own.levels and (before.levels or own.levels))

    def outputs(self) -> list[str]:
        return self.state.classes

    def dataset(self, part: Part) -> DetectionDataset:
        state = self.state
        images = part.source.numbered(part.index, state.classes, state.labels, state.levels)
        if part.split is not None and not any(len(image.boxes) for image in images):
            raise DataError(f"None of the {len(part):,} images of data.{part.split} has a box.")
        if part.split == "train":
            self._summarise(part, images)
        elif len(part) == len(part.source):
            part.notes.extend(self._check_unit(part.source.title, [str(i.path) for i in images]))
        augment = self.data.augment if part.training else None
        ids = self._ids_in(part.source.annotations)
        return DetectionDataset(images, self.state.size, augment, part.source.labelled, ids)

    def datasets(self, parts: Mapping[str, Part]) -> dict[str, Samples]:
        """With no origin, which would keep all the parsed annotations in memory."""
        return {name: Samples(self.dataset(part)) for name, part in parts.items()}

    def facts(self, config: DetectionConfig) -> dict[str, Any]:
        return {
            "classes": list(self.state.classes),
            "num_classes": len(self.state.classes),
            "image_size": self.state.size,
            "has_weights": self.saved is not None or config.weights is not None,
            "architecture": (self.saved or {}).get("architecture"),
        }

    def defaults(self, config: DetectionConfig) -> dict[str, Any]:
        if config.model.type == "rtdetr":
            self._check_queries(config.model.arguments["queries"], config.data.scales)
        return {"monitor": "map", **sized_defaults(self.state.count, config.batch_size)}

    def adapt(self, config: DetectionConfig, model: nn.Module) -> None:
        is_known = config.model.type == "rtdetr"
        use_channels_last(config, model, None if is_known else (3, *self.state.size))

    def output_layers(self, model: Any) -> list[Any]:
        return list(model.heads())

    def task(self, config: DetectionConfig) -> Detection:
        return Detection(self.state.classes, config.data.scales)

    def describe(self, model: nn.Module) -> dict[str, Any]:
        if not isinstance(model, Detector):
            return {}
        return {"architecture": json.loads(model.network.config.to_json_string(use_diff=False))}

    def open_new(self, source: Any, labelled: bool) -> AnnotatedImages:
        """It may come from another tool, so the config's `root` and `box_…` need not hold."""
        reader: Any = read_annotations if labelled else read_images
        format = "auto" if labelled else self.state.format

        def read(reading: Reading) -> AnnotatedImages:
            try:
                found = reader(source, format, None, reading)
            except MissingImages:
                if self.data.root is None:
                    raise
                found = reader(source, format, self.data.root, reading)
            return AnnotatedImages.of(found, reading, labelled)

        stated = read(reading := _reading(self.data))
        usual = Reading(frame=reading.frame)
        if not labelled or reading == usual:
            return stated
        if stated.annotations.format != self.state.format or stated.placement.doubts:
            with suppress(DataError):
                return stated if (other := read(usual)).placement.doubts else other
        return stated

    def read(self, source: Any, *, labelled: bool) -> Samples:
        if not labelled and (pictures := pictures_in_memory(source)):
            images = without_boxes(pictures, self.state.levels)
            for note in self._check_unit("the images", pictures):
                log.warning("%s", note)
            return Samples(DetectionDataset(images, self.state.size, labelled=False))
        return super().read(source, labelled=labelled)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        if output != "prediction":
            return infer(output)
        ids = samples.data.category_ids or self.state.categories
        return Detections.of(samples.data.images, infer(output), ids)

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
        pictures = {f"-{number}.jpg": jpeg for number, jpeg in enumerate(found.previews(), 1)}
        return {".json": json.dumps(found).encode()} | pictures

    def keys(self, samples: Samples) -> Any:
        return [image.name for image in samples.data.images]

    def export(self, config: DetectionConfig) -> DetectionExport:
        return DetectionExport(self.state.categories, self.state.size, self.state.levels)

    def _check_unit(self, title: str, pictures: Sequence[Picture | NDArray[Any]]) -> list[str]:
        found = [*readable_values(pictures[place] for place in spread(len(pictures), PROBES))]
        return check_unit(title, found, white_of, self.state.levels, self.state.depth)

    def _ids_in(self, found: Annotations) -> dict[str, Any]:
        """A class that the file lacks keeps the run's id, unless that means another class there."""
        if found.format not in ("coco", "yolo"):  # the others have no ids
            return self.state.categories
        own, ids = _renamed(found.categories, self.state.labels), {}
        taken = {*map(str, found.categories.values())}
        used = taken | {*map(str, self.state.category_ids)}
        spare = itertools.count(
            max((int(each) for each in used if each.isdecimal()), default=0) + 1
        )
        for name, usual in self.state.categories.items():
            ids[name] = own[name] if name in own else next(spare) if str(usual) in taken else usual
        return ids

    def _summarise(self, train: Part, images: list[AnnotatedImage]) -> None:
        classes, (height, width) = self.state.classes, self.state.size
        labels = np.concatenate([image.labels[~image.crowd] for image in images])
        counts = dict(zip(classes, np.bincount(labels, minlength=len(classes)), strict=True))
        train.roles["image"] = f"3×{height}×{width}"
        train.roles.update({f"class {k}": f"{n:,} boxes to train on" for k, n in counts.items()})
        train.notes.extend(lookalike_notes(classes))
        if absent := [name for name, count in counts.items() if not count]:
            train.notes.append(f"There is no box to train on for the classes {listed(absent, 10)}.")

    def _check_queries(self, queries: int, scales: list[int]) -> None:
        """RT-DETR picks its queries from the cells of its feature maps."""
        size = self.state.size
        for height, width in (size, *(scaled(size, longer) for longer in scales)):
            if (cells := sum(height * width // stride**2 for stride in STRIDES)) < queries:
                raise ConfigError(
                    f"An image of {width}×{height} has room for {cells} queries, not {queries}. "
                    "Lower model.queries, or raise data.size and data.scales."
                )


def _reading(data: DetectionData) -> Reading:
    return Reading(data.box_format, data.box_unit, data.box_frame)


def _renamed(categories: Mapping[str, Any], renaming: Mapping[str, str]) -> dict[str, Any]:
    """Classes that are made one have the id of the first."""
    ids: dict[str, Any] = {}
    for name, category in categories.items():
        ids.setdefault(renaming.get(name, name), category)
    return ids
