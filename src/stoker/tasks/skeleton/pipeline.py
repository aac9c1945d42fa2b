"""The skeleton family, as the experiment sees it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from stoker.config.experiments import Split
from stoker.data.batches import Batch, call
from stoker.data.cache import Rows, passing_rows
from stoker.data.classes import ClassMap, check_renaming
from stoker.data.splits import split_rows
from stoker.errors import ConfigError, DataError
from stoker.io.folders import left_out
from stoker.tasks.classifier import Classifier, Part, class_counts, decode_all, divided
from stoker.tasks.family import Collect, Prepared, Samples
from stoker.tasks.skeleton.data import ClipFinder, ClipFormat, Clips, open_split
from stoker.tasks.skeleton.drawing import drawn
from stoker.tasks.skeleton.export import SkeletonGraph
from stoker.tasks.skeleton.formats import ALL_AXES, PROTOCOLS, USUAL_AXES, Axes
from stoker.tasks.skeleton.model import EfficientGCN
from stoker.tasks.skeleton.spec import (
    NEEDS_LAYOUT,
    NTU_SUFFIX,
    SkeletonConfig,
    SkeletonData,
    Topology,
    sized_defaults,
)
from stoker.tasks.skeleton.transforms import CHANNELS, Augmenter, Preprocessing


def prepare(
    data: SkeletonData, class_map: ClassMap | None
) -> tuple[dict[str, Part], ClipFormat, ClassMap]:
    opened = {name: open_split(source, name, data) for name, source in data.sources().items()}
    train = opened["train"]
    form = _form(data, is_ntu=all(clips.suffixes == [NTU_SUFFIX] for clips in opened.values()))
    check_renaming(data.labels, opened.values())
    if "0" in data.labels and not {0, "0"} & set(train.labels or ()):
        raise ConfigError(
            "data.labels: a list names the labels 0, 1, 2…, and there is no label 0. Write a "
            "mapping, as in {1: drink, 2: eat}."
        )
    class_map = class_map or ClassMap.fit(train, data.labels)
    rows = decode_all(opened, lambda clips: clips.cached(form))
    wholes = {name: with_skeletons(clips, rows[name], class_map) for name, clips in opened.items()}
    whole = wholes["train"]
    shared = split_rows(
        len(whole.index),
        valid=data.valid,
        test=data.test if data.protocol is None else _evaluation_side(data.protocol, whole),
        seed=data.split_seed,
        classes=whole.labels,
        column=lambda name: train.column(name)[whole.index],
    )
    return divided(wholes, shared), form, class_map


def with_skeletons(clips: Clips, rows: Rows, class_map: ClassMap | None) -> Part:
    """All but the clips that show nobody, which are noted. A `class_map` gives them labels."""
    is_empty = rows.hashes == np.uint64(xxh3_64_intdigest(bytes(rows.array[0].nbytes)))
    if is_empty.all():
        raise DataError(f"there is no skeleton in {clips.title}")
    if clips.names is None and is_empty.any():  # nothing would tell which rows had moved up
        raise DataError(f"clip {is_empty.argmax()} has no skeleton: it is empty, or all 0 or NaN")
    empty = [name for name, lacks in zip(clips.names or (), is_empty, strict=False) if lacks]
    clips.notes += left_out(empty, f"in {clips.title} with no skeleton")
    index = np.flatnonzero(~is_empty)
    return Part(clips, rows, index, None if class_map is None else class_map.numbers(clips)[index])


def _form(data: SkeletonData, *, is_ntu: bool) -> ClipFormat:
    if data.layout is None and not is_ntu:
        raise ConfigError(f"data.layout: {NEEDS_LAYOUT}")
    for key in ("variable", "axes"):
        if is_ntu and getattr(data, key) is not None:
            raise ConfigError(
                f"data.{key} is for arrays, and these are .skeleton files. Remove it."
            )
    axes = list(ALL_AXES if is_ntu else data.axes or USUAL_AXES)
    if "body" not in axes and (data.bodies or 1) > 1:
        raise ConfigError("data.bodies: the arrays hold one body, since data.axes has no `body`")
    bodies = data.bodies or (2 if "body" in axes else 1)
    return ClipFormat(data.variable, axes, data.frames, bodies, data.topology().joints, data.fit)


def _evaluation_side(protocol: str, whole: Part) -> Split:
    _, column, trained = PROTOCOLS[protocol]
    values = set(whole.collection.column(column)[whole.index].tolist())
    if not (held := values - set(trained)) or held == values:
        raise DataError(
            f"data.protocol: {protocol} puts every clip of {whole.collection.title} on the "
            f"{'evaluation' if held else 'training'} side, as their {column}s are {sorted(values)}"
        )
    return Split(where={column: sorted(held)})


_DRAWINGS = 6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SkeletonPipeline(Classifier):
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {"efficientgcn": EfficientGCN}
    suits_bf16: ClassVar[bool] = True

    preprocessing: Preprocessing
    form: ClipFormat
    pattern: str | None
    suffixes: Sequence[str]
    """Of the files that it was trained on."""

    @classmethod
    def prepare(cls, data: SkeletonData, inputs: Mapping[str, Any] | None) -> Prepared:
        parts, form, class_map = prepare(data, cls.restored(inputs).class_map if inputs else None)
        train, preprocessing = (
            parts["train"],
            Preprocessing(data.topology(), data.normalise, data.inputs),
        )
        assert isinstance(train.collection, Clips)
        counts = class_counts(train, class_map)
        pipeline = cls(
            class_map, counts, preprocessing, form, data.pattern, train.collection.suffixes
        )
        augment = Augmenter(preprocessing, data.augment, is_flat="xy" in form.axes)
        bodies = "1 body" if form.bodies == 1 else f"{form.bodies} bodies"
        shape = f"{form.frames} frames, {bodies}, {form.joints} joints"
        return pipeline.prepared(data, parts, preprocessing, augment, shape)

    @classmethod
    def column(cls, data: SkeletonData, name: str) -> Any:
        return open_split(data.train, "train", data).column(name)

    @classmethod
    def restored(cls, inputs: Mapping[str, Any]) -> Self:
        class_map = ClassMap(inputs["classes"], inputs["labels"])
        preprocessing = Preprocessing(
            Topology.numbered(**inputs["layout"]), inputs["normalise"], inputs["inputs"]
        )
        files = inputs["pattern"], inputs["suffixes"]
        return cls(
            class_map, inputs["class_counts"], preprocessing, ClipFormat(**inputs["clip"]), *files
        )

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {
            "pattern": self.pattern,
            "suffixes": list(self.suffixes),
            "clip": self.form._asdict(),
            "layout": asdict(self.preprocessing.topology),
            "normalise": self.preprocessing.normalise,
            "inputs": list(self.preprocessing.inputs),
        }

    def facts(self, config: SkeletonConfig) -> dict[str, Any]:
        return {
            "adjacency": torch.tensor(self.preprocessing.topology.adjacency()),
            "edges": list(self.preprocessing.topology.edges),
            "num_inputs": len(self.preprocessing.inputs),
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
        finder = ClipFinder(Axes(self.form.axes, self.form.joints), self.form.variable, "test")
        if labelled:
            clips = finder.labelled(source, self.pattern)
        else:
            clips = finder.unlabelled(source, self.suffixes)
        rows = passing_rows(clips.layout(self.form), clips.blocks(self.form))
        part = with_skeletons(clips, rows, self.class_map if labelled else None)
        for note in clips.notes:
            log.warning("%s", note)
        return part.samples(self.preprocessing, None, limit=0)

    def drawings(self, samples: Samples, collect: Collect) -> dict[str, bytes]:
        part: Part = samples.origin
        assert part.labels is not None
        places = np.unique(np.linspace(0, len(part.index) - 1, _DRAWINGS).round().astype(int))
        few = Part(part.collection, part.rows, part.index[places], part.labels[places])
        found = collect(few.samples(self.preprocessing, None, limit=0), _explained)
        clips = self.preprocessing.normalised(torch.from_numpy(few.rows.take(few.index))).numpy()
        maps = found.get("activation", [None] * len(clips))
        true, said = self._named(few.labels), self._named(found["prediction"])
        titles = [
            f"{a}" if a == b else f"{a}, taken for {b}" for a, b in zip(true, said, strict=True)
        ]
        return {
            f"-{n + 1}.svg": drawn(clips[n], maps[n], self.preprocessing.topology, f"class {title}")
            for n, title in enumerate(titles)
        }

    def graph(self, config: SkeletonConfig) -> SkeletonGraph:
        return SkeletonGraph(self.preprocessing, self.form, self.class_map.classes)


def _explained(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The predicted class, with the activation of a model that gives one."""
    found = {"prediction": call(model, batch).argmax(1)}
    extract = getattr(model, "extract_features", None)
    features = call(extract, batch) if callable(extract) else None
    if isinstance(features, Mapping) and "activation" in features:
        found["activation"] = features["activation"]
    return found
