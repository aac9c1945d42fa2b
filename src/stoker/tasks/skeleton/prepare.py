"""Reads, parses and splits the clips of a config."""

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.config.experiments import Split
from stoker.data.cache import Rows
from stoker.data.classes import ClassMap, check_renaming
from stoker.data.splits import split_rows
from stoker.errors import ConfigError, DataError
from stoker.io.folders import left_out
from stoker.tasks.classifier import Part, decode_all, divided
from stoker.tasks.skeleton.arrays import ALL_AXES, USUAL_AXES
from stoker.tasks.skeleton.clips import Clips, Form
from stoker.tasks.skeleton.ntu import PROTOCOLS
from stoker.tasks.skeleton.patterns import NTU_SUFFIX
from stoker.tasks.skeleton.sources import open_split
from stoker.tasks.skeleton.spec import NEEDS_LAYOUT, SkeletonData


def prepare(
    data: SkeletonData, class_map: ClassMap | None
) -> tuple[dict[str, Part], Form, ClassMap]:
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


def _form(data: SkeletonData, *, is_ntu: bool) -> Form:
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
    return Form(data.variable, axes, data.frames, bodies, data.topology().joints, data.fit)


def _evaluation_side(protocol: str, whole: Part) -> Split:
    _, column, trained = PROTOCOLS[protocol]
    values = set(whole.collection.column(column)[whole.index].tolist())
    if not (held := values - set(trained)) or held == values:
        raise DataError(
            f"data.protocol: {protocol} puts every clip of {whole.collection.title} on the "
            f"{'evaluation' if held else 'training'} side, as their {column}s are {sorted(values)}"
        )
    return Split(where={column: sorted(held)})
