"""The config of the skeleton task, with its graphs of joints and its default recipe. No torch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from stoker.errors import DataError
from stoker.family.config import (
    BatchingConfig,
    Count,
    Fraction,
    LabelledData,
    ModelSpec,
    Name,
    PathOrData,
    Presettable,
    Problem,
    Section,
    WrittenAs,
    expecting,
    listed,
    locate,
    unknown,
)
from stoker.io.text import read_json
from stoker.tasks.skeleton.patterns import Pattern

Pair = tuple[int, int]

_HOPS = 2
_COUNTED_HOPS = 10


@dataclass(frozen=True)
class Topology:
    """Joints are numbered from 0."""

    edges: tuple[Pair, ...]
    centre: int
    """The joint that positions are relative to, and from which the bones point away."""
    spine: Pair | None = None
    """From the lower joint to the upper."""
    shoulders: Pair | None = None
    """From the left joint to the right."""

    @classmethod
    def numbered(
        cls,
        edges: Sequence[Sequence[int]],
        centre: int | None = None,
        spine: Sequence[int] | None = None,
        shoulders: Sequence[int] | None = None,
    ) -> Self:
        """From joints numbered as a user does: from 0 if an edge has a 0, and otherwise from 1."""
        joints = {joint for edge in edges for joint in edge}
        first = min(*joints, 1)
        named = {*([] if centre is None else [centre]), *(spine or ()), *(shoulders or ())}
        gap = next((n for n in range(first, max(joints)) if n not in joints), None)
        if strays := (named - joints) | ({gap} if gap is not None else set()):
            raise ValueError(f"no edge has the joint {min(strays)}")

        def pair(ends: Sequence[int]) -> Pair:
            return ends[0] - first, ends[1] - first

        pairs = tuple(map(pair, edges))
        middle = cls(pairs, 0)._middle() if centre is None else centre - first
        return cls(pairs, middle, *(pair(each) if each else None for each in (spine, shoulders)))

    @property
    def joints(self) -> int:
        return max(map(max, self.edges)) + 1

    @cached_property
    def hops(self) -> list[dict[int, int]]:
        """For each joint, the length of the shortest path to each of those that it is joined to."""
        neighbours: list[set[int]] = [set() for _ in range(self.joints)]
        for a, b in self.edges:
            neighbours[a].add(b)
            neighbours[b].add(a)
        return [_distances(start, neighbours) for start in range(self.joints)]

    def adjacency(self) -> list[list[list[float]]]:
        """(hops, from, to). As published, the divisor counts the joints within ten hops."""
        near = [sum(hops <= _COUNTED_HOPS for hops in each.values()) for each in self.hops]
        return [
            [
                [(each.get(to) == ring) / count for to, count in enumerate(near)]
                for each in self.hops
            ]
            for ring in range(_HOPS + 1)
        ]

    def parents(self) -> list[int]:
        """Each joint's neighbour towards the centre. A separate piece leads to its first joint."""
        parents = []
        for joined in self.hops:
            from_root = self.hops[self.centre if self.centre in joined else min(joined)]
            parents.append(min((from_root[n], n) for n, hops in joined.items() if hops <= 1)[1])
        return parents

    def _middle(self) -> int:
        """The joint that is nearest to all the others, in the largest piece."""
        return min((-len(each), sum(each.values()), n) for n, each in enumerate(self.hops))[2]


def _distances(start: int, neighbours: Sequence[set[int]]) -> dict[int, int]:
    hops, queue = {start: 0}, [start]
    for joint in queue:
        reached = neighbours[joint] - hops.keys()
        hops |= dict.fromkeys(reached, hops[joint] + 1)
        queue += reached
    return hops


def _chains(*chains: Sequence[int]) -> list[Pair]:
    return [edge for chain in chains for edge in pairwise(chain)]


LAYOUTS: Final[Mapping[str, Topology]] = {
    "ntu25": Topology.numbered(
        _chains(
            (1, 2, 21, 3, 4),
            (21, 5, 6, 7, 8, 23, 22),
            (21, 9, 10, 11, 12, 25, 24),
            (1, 13, 14, 15, 16),
            (1, 17, 18, 19, 20),
        ),
        centre=2,
        spine=(1, 2),
        shoulders=(5, 9),
    ),
    "utd20": Topology.numbered(
        _chains(
            (4, 3, 2, 1),
            (2, 5, 6, 7, 8),
            (2, 9, 10, 11, 12),
            (4, 13, 14, 15, 16),
            (4, 17, 18, 19, 20),
        ),
        centre=3,
        spine=(4, 2),  # the short bone from 4 to 3 leans backwards
        shoulders=(5, 9),
    ),
}


DEFAULTS: Final[dict[str, Any]] = {
    "data": {"augment": "light"},
    "model": "efficientgcn",
    "optimizer": {"type": "adamw", "lr": 5e-3, "weight_decay": 0.05},
    "schedule": {"type": "cosine", "warmup": "10%"},
    "loss": {"type": "cross_entropy", "label_smoothing": 0.1},
}

PRESETS: Final[dict[str, dict[str, float]]] = {
    "none": {},
    "light": {"rotate": 10.0, "scale": 0.1, "crop": 0.2},
    "strong": {"rotate": 25.0, "scale": 0.2, "crop": 0.4},
}


def sized_defaults(count: int) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training clips."""
    epochs = min(max(round(1200 / math.sqrt(count)), 30), 60)
    return {"epochs": epochs, "batch_size": 16 if count < 4000 else 64}


Axis = Literal["frame", "body", "joint", "xyz", "xy"]
Input = Literal["joint", "velocity", "bone"]
ProtocolName = Literal["xsub", "xview", "xsub120", "xset120"]

Joint = Annotated[int, Field(ge=0)]
Joints = Annotated[list[Joint], Field(min_length=2, max_length=2)]
Degrees = Annotated[float, Field(ge=0, le=180)]

NEEDS_LAYOUT = f"say how the joints are connected: {', '.join(LAYOUTS)}, or a list of edges"


class OwnLayout(Section):
    """Joints are numbered from 0 if an edge has a 0, and otherwise from 1."""

    bare_type = list[Joints]

    edges: Annotated[list[Joints], Field(min_length=1)]
    """The pairs of joints that a bone connects."""
    centre: Joint | None = None
    """The joint that positions are relative to; by default the one nearest to all the others."""
    spine: Joints | None = None
    """For `normalise: view`, a lower and an upper joint of the trunk."""
    shoulders: Joints | None = None
    """For `normalise: view`, the left and the right shoulder."""

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        return {"edges": shorthand}

    @model_validator(mode="after")
    def _check_joints(self) -> Self:
        self.topology()
        return self

    def topology(self) -> Topology:
        return Topology.numbered(self.edges, self.centre, self.spine, self.shoulders)


def _name_or_edges(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(value, str):
        return handler(value)
    if value.lower() not in LAYOUTS:
        raise ValueError(f"{unknown('layout', value, LAYOUTS)} Your own is a list of edges.")
    return value.lower()


def _distinct(names: list[Any]) -> list[Any]:
    if not names or len(set(names)) < len(names):
        raise ValueError(f"expected one or more, each once, not {names}")
    return names


def _whole_clip(axes: list[Axis]) -> list[Axis]:
    if not {"frame", "joint"} <= set(axes) or ("xyz" in axes) == ("xy" in axes):
        raise ValueError("expected frame, joint and xyz (or xy), with body if there are several")
    return axes


def _pattern(text: str) -> str:
    Pattern(text)
    return str(text)


class Augment(Presettable):
    """The largest of each random change. Omitted ones are as in `light`."""

    presets = PRESETS

    rotate: Annotated[
        Degrees | Annotated[list[Degrees], Field(min_length=3, max_length=3)],
        expecting("degrees up to 180, or three of them for x, y and z"),
    ] = 0.0
    """Degrees either way, about every axis or about each of x, y and z."""
    scale: Fraction = 0.0
    """The share by which each axis is stretched or squeezed."""
    crop: Fraction = 0.0
    """The share of a clip's time that is cut from its ends, while the rest is slowed to fill it."""


class SkeletonData(LabelledData):
    train: PathOrData
    """A folder with a file for each clip (.skeleton, MAT, NPY, NPZ, HDF5, text), or one for all."""
    protocol: ProtocolName | None = None
    """One of NTU RGB+D's published divisions, whose evaluation side becomes `test`."""
    pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    """A file's name, with `{label}` and any `{column}` to split by; NTU's need none."""
    variable: Name | None = None
    """The array to read, in files that hold several."""
    axes: Annotated[list[Axis], AfterValidator(_distinct), AfterValidator(_whole_clip)] | None = (
        None
    )
    """The order of an array's axes; by default frame, joint, xyz."""
    drop: Annotated[list[int], BeforeValidator(listed)] = Field([])
    """Columns of each array that are no coordinates, from 0 or back from -1; by default those
    that count frames or joints, and a confidence."""
    layout: Annotated[
        OwnLayout | None,
        WrapValidator(_name_or_edges),
        WrittenAs(Literal["ntu25", "utd20"] | OwnLayout | None),
    ] = None
    """How the joints are connected, which only .skeleton files need not be told."""
    frames: Annotated[Count, Field(ge=3)] = 32
    """The length to which every clip is brought."""
    fit: Literal["resample", "pad", "loop"] = "resample"
    """How: by interpolation, or by cutting long clips and filling short ones up."""
    bodies: Count | None = None
    """How many people to keep; by default 2 where the files tell bodies apart."""
    normalise: Literal["origin", "view", "none"] = "origin"
    """`origin` moves a clip to start at 0, and `view` centres each frame and turns the body."""
    inputs: Annotated[list[Input], BeforeValidator(listed), AfterValidator(_distinct)] = Field(
        ["joint", "velocity", "bone"]
    )
    """What the model is given, with a branch for each."""
    augment: Augment = Field(default_factory=lambda: Augment.model_validate("light"))
    """The name of a preset, or the changes to make."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        if given.get("protocol") and given.get("test") is not None:
            yield ("protocol",), "a protocol decides the test data, so set no `test` or `folds`"
        layout, pattern = given.get("layout"), given.get("pattern")
        if layout is None and isinstance(pattern, str) and Pattern.names_arrays(pattern):
            yield ("layout",), NEEDS_LAYOUT
        named = layout if isinstance(layout, dict) else {}
        is_oriented = named.get("spine") and named.get("shoulders")
        if given.get("normalise") == "view" and isinstance(layout, list | dict) and not is_oriented:
            yield (
                ("layout",),
                "`normalise: view` needs {edges: …, spine: [a, b], shoulders: [c, d]}",
            )
        axes = given.get("axes")
        if given.get("normalise") == "view" and isinstance(axes, list) and "xy" in axes:
            yield ("normalise",), "`view` turns a body in space, so it needs xyz"

    def topology(self) -> Topology:
        layout: OwnLayout | str = self.layout or "ntu25"
        return LAYOUTS[layout] if isinstance(layout, str) else layout.topology()


class EfficientGCNOptions(Section):
    """A graph convolutional network with a branch for each input."""

    scale: Annotated[int, Field(ge=0, le=8)] = 0
    """0, 2 and 4 give the published B0, B2 and B4."""
    layer: Literal["sg", "epsep"] = "sg"
    """The temporal layer: sandglass, or expanded separable."""
    attention: bool = True
    """End each block with attention over frames and joints."""
    dropout: Fraction = 0.25
    """Before the classifier."""


class SkeletonModel(ModelSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = {"efficientgcn": EfficientGCNOptions}


class SkeletonConfig(BatchingConfig):
    family: ClassVar[str] = "stoker.tasks.skeleton.family:SkeletonFamily"
    defaults: ClassVar[Mapping[str, Any]] = DEFAULTS
    caption: ClassVar[str] = (
        "Some {split} clips, evenly spread, with time running to the right. The redder a joint, "
        "the more it speaks for the predicted class."
    )

    data: SkeletonData
    """The clips, and how they are split and prepared."""
    model: SkeletonModel
    """EfficientGCN, or your own for (batch, input, channel, frame, joint, body)."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        data = given.get("data")
        if given.get("folds") and isinstance(data, dict) and data.get("protocol"):
            yield ("folds",), "each fold is the test data, so remove `data.protocol`"

    def without_splits(self) -> dict[str, Any]:
        return super().without_splits() | {"data.protocol": None}

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Clips are prepared as they were for the run that `weights` names."""
        with suppress(DataError, LookupError, TypeError, ValueError):  # it names no such run
            saved = read_json(locate(given["weights"]) / "inputs.json", "run's inputs")
            kept = {key: saved[key] for key in ("normalise", "inputs")}
            kept |= {key: saved["clip"][key] for key in ("frames", "fit")}
            return DEFAULTS | {"data": DEFAULTS["data"] | kept}
        return DEFAULTS

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str:
        from stoker.tasks.skeleton.starter import starter

        return starter(data, folder)
