"""The skeleton family, as the experiment sees it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from stoker.data.batches import Batch, call
from stoker.data.cache import passing_rows
from stoker.data.classes import ClassMap
from stoker.tasks.classifier import Classifier, Part, class_counts
from stoker.tasks.family import Collect, Prepared, Samples
from stoker.tasks.skeleton.arrays import Axes
from stoker.tasks.skeleton.augment import Augmenter
from stoker.tasks.skeleton.clips import Clips, Form
from stoker.tasks.skeleton.drawing import drawn
from stoker.tasks.skeleton.efficientgcn import EfficientGCN
from stoker.tasks.skeleton.graph import SkeletonGraph
from stoker.tasks.skeleton.prepare import prepare, with_skeletons
from stoker.tasks.skeleton.recipe import sized_defaults
from stoker.tasks.skeleton.sources import Finder, open_split
from stoker.tasks.skeleton.spec import SkeletonConfig, SkeletonData
from stoker.tasks.skeleton.topology import Topology
from stoker.tasks.skeleton.view import CHANNELS, View

_DRAWINGS = 6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SkeletonPipeline(Classifier):
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {"efficientgcn": EfficientGCN}
    suits_bf16: ClassVar[bool] = True

    view: View
    form: Form
    pattern: str | None
    suffixes: Sequence[str]
    """Of the files that it was trained on."""

    @classmethod
    def prepare(cls, data: SkeletonData, inputs: Mapping[str, Any] | None) -> Prepared:
        parts, form, class_map = prepare(data, cls.restored(inputs).class_map if inputs else None)
        train, view = parts["train"], View(data.topology(), data.normalise, data.inputs)
        assert isinstance(train.collection, Clips)
        counts = class_counts(train, class_map)
        pipeline = cls(class_map, counts, view, form, data.pattern, train.collection.suffixes)
        augment = Augmenter(view, data.augment, is_flat="xy" in form.axes)
        bodies = "1 body" if form.bodies == 1 else f"{form.bodies} bodies"
        shape = f"{form.frames} frames, {bodies}, {form.joints} joints"
        return pipeline.prepared(data, parts, view, augment, shape)

    @classmethod
    def column(cls, data: SkeletonData, name: str) -> Any:
        return open_split(data.train, "train", data).column(name)

    @classmethod
    def restored(cls, inputs: Mapping[str, Any]) -> Self:
        class_map = ClassMap(inputs["classes"], inputs["labels"])
        view = View(Topology.numbered(**inputs["layout"]), inputs["normalise"], inputs["inputs"])
        files = inputs["pattern"], inputs["suffixes"]
        return cls(class_map, inputs["class_counts"], view, Form(**inputs["clip"]), *files)

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {
            "pattern": self.pattern,
            "suffixes": list(self.suffixes),
            "clip": self.form._asdict(),
            "layout": asdict(self.view.topology),
            "normalise": self.view.normalise,
            "inputs": list(self.view.inputs),
        }

    def facts(self, config: SkeletonConfig) -> dict[str, Any]:
        return {
            "adjacency": torch.tensor(self.view.topology.adjacency()),
            "edges": list(self.view.topology.edges),
            "num_inputs": len(self.view.inputs),
            "in_channels": CHANNELS,
            "num_frames": self.form.frames,
            "num_joints": self.form.joints,
            "num_bodies": self.form.bodies,
            **super().facts(config),
        }

    def defaults(self, config: SkeletonConfig) -> dict[str, Any]:
        return sized_defaults(sum(self.class_counts))

    def output_layers(self, model: EfficientGCN) -> list[Any]:
        return [model.classifier]

    def read(self, source: Any, *, labelled: bool) -> Samples:
        finder = Finder(Axes(self.form.axes, self.form.joints), self.form.variable, "test")
        if labelled:
            clips = finder.labelled(source, self.pattern)
        else:
            clips = finder.unlabelled(source, self.suffixes)
        rows = passing_rows(clips.layout(self.form), clips.blocks(self.form))
        part = with_skeletons(clips, rows, self.class_map if labelled else None)
        for note in clips.notes:
            log.warning("%s", note)
        return part.samples(self.view, None, limit=0)

    def drawings(self, samples: Samples, collect: Collect) -> dict[str, bytes]:
        part: Part = samples.origin
        assert part.labels is not None
        places = np.unique(np.linspace(0, len(part.index) - 1, _DRAWINGS).round().astype(int))
        few = Part(part.collection, part.rows, part.index[places], part.labels[places])
        found = collect(few.samples(self.view, None, limit=0), _explained)
        clips = self.view.normalised(torch.from_numpy(few.rows.take(few.index))).numpy()
        maps = found.get("activation", [None] * len(clips))
        true, said = self._named(few.labels), self._named(found["prediction"])
        titles = [
            f"{a}" if a == b else f"{a}, taken for {b}" for a, b in zip(true, said, strict=True)
        ]
        return {
            f"-{n + 1}.svg": drawn(clips[n], maps[n], self.view.topology, f"class {title}")
            for n, title in enumerate(titles)
        }

    def graph(self, config: SkeletonConfig) -> SkeletonGraph:
        return SkeletonGraph(self.view, self.form, self.class_map.classes)


def _explained(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The predicted class, with the activation of a model that gives one."""
    found = {"prediction": call(model, batch).argmax(1)}
    extract = getattr(model, "extract_features", None)
    features = call(extract, batch) if callable(extract) else None
    if isinstance(features, Mapping) and "activation" in features:
        found["activation"] = features["activation"]
    return found
