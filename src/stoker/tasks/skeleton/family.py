"""The skeleton family: from clips to data sets, and to drawings of what a model looks at."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from stoker.errors import ConfigError, DataError
from stoker.family.config import Split
from stoker.family.data import Part, Source
from stoker.family.training import Batch, CachedDataset, Classes, Collect, Family, Samples, call
from stoker.tasks.skeleton.config import (
    NEEDS_LAYOUT,
    SkeletonConfig,
    SkeletonData,
    Topology,
    sized_defaults,
)
from stoker.tasks.skeleton.data import ClipFinder, ClipFormat, Clips, covered_by
from stoker.tasks.skeleton.drawing import drawn
from stoker.tasks.skeleton.export import SkeletonExport
from stoker.tasks.skeleton.formats import ALL_AXES, PROTOCOLS, USUAL_AXES, Axes
from stoker.tasks.skeleton.model import EfficientGCN
from stoker.tasks.skeleton.patterns import NTU_SUFFIX, SUBJECT
from stoker.tasks.skeleton.transforms import CHANNELS, Augmenter, Preprocessing

_DRAWINGS = 6


@dataclass(frozen=True)
class SkeletonState:
    pattern: str | None
    suffixes: list[str]
    """Of the files that it was trained on."""
    clip: ClipFormat
    layout: Topology
    normalise: str
    inputs: list[str]

    def __post_init__(self) -> None:
        Topology.numbered(**asdict(self.layout))  # refuses a saved graph that skips joints


class SkeletonFamily(Family[SkeletonState]):
    Target = Classes
    State = SkeletonState
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {"efficientgcn": EfficientGCN}
    suits_bf16 = True
    note_level = logging.WARNING  # each says that some files get no prediction

    @classmethod
    def open(cls, data: SkeletonData, source: Any, split: str | None, labelled: bool) -> Clips:
        assert split is not None, "new data is for `open_new`"
        axes = Axes(data.axes or USUAL_AXES, data.topology().joints)
        clips = ClipFinder(axes, data.variable, split).labelled(source, data.pattern)
        if data.pattern is not None and clips.names is None and split == "train":
            raise ConfigError(f"data.pattern reads the names of files, and {clips.title} has none")
        return clips if data.protocol is None else covered_by(data.protocol, clips)

    @classmethod
    def open_all(cls, data: SkeletonData) -> dict[str, Source]:
        opened: dict[str, Any] = super().open_all(data)
        form = _clip_format(data, all(each.suffixes == [NTU_SUFFIX] for each in opened.values()))
        if "0" in data.labels and not {0, "0"} & set(opened["train"].labels):
            raise ConfigError(
                "data.labels: a list names the labels 0, 1, 2…, and there is no label 0. Write a "
                "mapping, as in {1: drink, 2: eat}."
            )
        opened["train"].by_subject = _splits_by_subject(opened["train"], data)
        return Clips.together({name: replace(each, form=form) for name, each in opened.items()})

    @classmethod
    def held_out(cls, data: SkeletonData, train: Clips) -> dict[str, Split]:
        """A protocol's evaluation side is the test data."""
        rules = super().held_out(data, train)
        if data.protocol is None:
            return rules
        _, column, trained = PROTOCOLS[data.protocol]
        values = set(train.column(column)[train.usable()].tolist())
        if not (held := values - set(trained)) or held == values:
            raise DataError(
                f"data.protocol: {data.protocol} puts every clip of {train.title} on the "
                f"{'evaluation' if held else 'training'} side, as their {column}s are "
                f"{sorted(values)}"
            )
        return rules | {"test": Split(where={column: sorted(held)})}

    @classmethod
    def fit(cls, data: SkeletonData, train: Part) -> SkeletonState:
        form, suffixes = train.source.form, train.source.suffixes
        bodies = "1 body" if form.bodies == 1 else f"{form.bodies} bodies"
        train.roles["clip"] = f"{form.frames} frames, {bodies}, {form.joints} joints"
        inputs: list[str] = list(data.inputs)
        return SkeletonState(data.pattern, suffixes, form, data.topology(), data.normalise, inputs)

    @classmethod
    def refit(cls, data: SkeletonData, train: Part, source: Family[SkeletonState]) -> SkeletonState:
        """Nothing is learned from the clips, and the config's defaults are that run's."""
        return cls.fit(data, train)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """The same for training, prediction and export."""
        return Preprocessing(self.state.layout, self.state.normalise, self.state.inputs)

    def dataset(self, part: Part) -> CachedDataset:
        is_flat, limit = "xy" in self.state.clip.axes, self.data.resident_limit
        augment = (
            Augmenter(self.preprocessing, self.data.augment, is_flat) if part.training else None
        )
        return CachedDataset.of(part, part.source.stored, self.preprocessing, augment, limit)

    def facts(self, config: SkeletonConfig) -> dict[str, Any]:
        return {
            "adjacency": torch.tensor(self.state.layout.adjacency()),
            "edges": list(self.state.layout.edges),
            "num_inputs": len(self.state.inputs),
            "in_channels": CHANNELS,
            "num_frames": self.state.clip.frames,
            "num_joints": self.state.clip.joints,
            "num_bodies": self.state.clip.bodies,
            **super().facts(config),
        }

    def defaults(self, config: SkeletonConfig) -> dict[str, Any]:
        return sized_defaults(sum(self.target.class_counts))

    def output_layers(self, model: EfficientGCN) -> list[Any]:
        return [model.classifier]

    def open_new(self, source: Any, labelled: bool) -> Clips:
        form = self.state.clip
        finder = ClipFinder(Axes(form.axes, form.joints), form.variable, "test")
        if labelled:
            clips = finder.labelled(source, self.state.pattern)
        else:
            clips = finder.unlabelled(source, self.state.suffixes)
        return replace(clips, form=form, is_new=True)

    def export(self, config: SkeletonConfig) -> SkeletonExport:
        return SkeletonExport(self.preprocessing, self.state.clip, self.target.classes)

    def drawings(self, samples: Samples, collect: Collect) -> dict[str, bytes]:
        part: Part = samples.origin
        assert part.targets is not None
        places = np.unique(np.linspace(0, len(part) - 1, _DRAWINGS).round().astype(int))
        few = self.dataset(Part(part.source, part.index[places], part.targets[places]))
        found = collect(Samples(few), _explained)
        clips = self.preprocessing.normalised(torch.from_numpy(few.rows.take(few.index))).numpy()
        maps = found.get("activation", [None] * len(clips))
        true, said = self.target.named(few.labels), self.target.named(found["prediction"])
        titles = [
            f"{a}" if a == b else f"{a}, taken for {b}" for a, b in zip(true, said, strict=True)
        ]
        return {
            f"-{n + 1}.svg": drawn(clips[n], maps[n], self.state.layout, f"class {title}")
            for n, title in enumerate(titles)
        }


def _splits_by_subject(clips: Clips, data: SkeletonData) -> bool:
    """Unless a split names another column, or too few people would be left to train on."""
    if SUBJECT not in clips.columns:
        return False
    subjects = set(clips.column(SUBJECT).tolist())
    named, needed = set[str | None](), 1
    if data.protocol:
        _, column, trained = PROTOCOLS[data.protocol]
        named, subjects = {column}, subjects & set(trained)
    for rule in filter(None, (data.valid, data.test)):
        named |= {rule.groups, rule.ordered_by, *(rule.where or ())}
        share = round((rule.share or 0) * len(subjects))
        needed += len((rule.where or {}).get(SUBJECT, ())) or max(share, 1)
        needed += rule.folds.stated_count - 2 if rule.folds and rule.folds.stated_count else 0
    return named <= {SUBJECT, None} and len(subjects) >= max(needed + 1, 3)


def _clip_format(data: SkeletonData, is_ntu: bool) -> ClipFormat:
    if data.layout is None and not is_ntu:
        raise ConfigError(f"data.layout: {NEEDS_LAYOUT}")
    for key in ("variable", "axes", "drop"):
        if is_ntu and getattr(data, key):
            raise ConfigError(
                f"data.{key} is for arrays, and these are .skeleton files. Remove it."
            )
    axes = list(ALL_AXES if is_ntu else data.axes or USUAL_AXES)
    if "body" not in axes and (data.bodies or 1) > 1:
        raise ConfigError("data.bodies: the arrays hold one body, since data.axes has no `body`")
    bodies = data.bodies or (2 if "body" in axes else 1)
    joints = data.topology().joints
    return ClipFormat(data.variable, axes, data.frames, bodies, joints, data.fit, tuple(data.drop))


def _explained(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The predicted class, with the activation of a model that gives one."""
    found = {"prediction": call(model, batch).argmax(1)}
    extract = getattr(model, "extract_features", None)
    features = call(extract, batch) if callable(extract) else None
    if isinstance(features, Mapping) and "activation" in features:
        found["activation"] = features["activation"]
    return found
