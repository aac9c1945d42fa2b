"""A first config for skeletons."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from stoker.errors import DataError
from stoker.family.config import commented, path_from, scalar
from stoker.family.data import ClassMap
from stoker.io.arrays import open_arrays
from stoker.io.folders import split_folders
from stoker.io.tables import listed
from stoker.tasks.skeleton.data import Clips, clip_files, named_clips
from stoker.tasks.skeleton.formats import PROTOCOLS, suitable_axes
from stoker.tasks.skeleton.patterns import LABEL, NTU_SUFFIX

_COLUMNS = {"a": LABEL, "action": LABEL, "class": LABEL, "s": "subject", "t": "trial", "e": "trial"}
_GLANCES = 20
_UTD = '"a{label}_s{subject}_t{trial}_skeleton.mat"'


def starter(data: Path | None, folder: Path) -> str:
    return "\n".join(
        [
            "task: skeleton",
            "data:",
            *(_blank() if data is None else _data_lines(data, folder)),
            commented("  # frames: 64", "more is slower"),
            commented("  # augment: strong", "none, light, strong, or {rotate, scale, crop}"),
            "",
            "# The defaults train a good model. To go further:",
            "# model: {type: efficientgcn, scale: 2}",
            "# epochs: 100\n",
        ]
    )


def _blank() -> list[str]:
    return [
        commented("  train: clips", "a file for each clip: .skeleton, MAT, NPY, NPZ or text"),
        f"  pattern: {_UTD}",
        commented("  axes: [joint, xyz, frame]", "of each file's array"),
        commented("  layout: utd20", "ntu25, utd20, or a list of edges"),
        commented("  valid: 0.1", "picks the weights"),
        commented("  test: {share: 0.25, by: subject}", "scored once, at the end"),
    ]


def _data_lines(data: Path, folder: Path) -> list[str]:
    sources = (split_folders(data) if data.is_dir() else {}) or {"train": data}
    lines = [f"  {name}: {path_from(folder, path)}" for name, path in sources.items()]
    found, is_bundle = clip_files(sources["train"], ()), data.is_file()
    if (clips := _labelled(sources["train"], None)) is None and not is_bundle:
        pattern = _likely_pattern(found.names or ())
        clips = _labelled(sources["train"], pattern) if pattern else None
        line = f"  pattern: {scalar(pattern)}" if pattern and clips else f"  # pattern: {_UTD}"
        lines.append(commented(line, "where names hold the {label}; do check it"))
    if clips is not None:
        classes = ClassMap.fit(clips, {}).classes
        lines.append(f"  # {len(clips):,} clips, {len(classes):,} classes: {listed(classes, 8)}")
    if found.suffixes != [NTU_SUFFIX]:
        # MATLAB drops the last axis of a clip of one frame, so a long one is looked at.
        longest = max(map(str, (clips or found).items[:_GLANCES]), key=os.path.getsize)
        lines += _array_lines(Path(longest), is_bundle=is_bundle)
    if "valid" not in sources:
        lines.append(commented("  valid: 0.1", "picks the weights"))
    return lines if "test" in sources else [*lines, _test_line(clips)]


def _labelled(source: Path, pattern: str | None) -> Clips | None:
    try:
        clips = named_clips(source, pattern)
    except (DataError, ValueError):
        return None
    return clips if len(set(clips.labels or ())) > 1 else None


def _likely_pattern(names: Sequence[str]) -> str | None:
    """The commonest name with a field for each number, called after the letters before it."""

    def field(match: re.Match[str]) -> str:
        word = match[1].lower()
        return f"{match[1]}{{{_COLUMNS.get(word, word)}}}" if word else "*"

    patterns = Counter(re.sub(r"([A-Za-z]*)[0-9]+(?=.*\.)", field, Path(n).name) for n in names)
    return next((text for text, _ in patterns.most_common(1) if "{label}" in text), None)


def _array_lines(path: Path, *, is_bundle: bool) -> list[str]:
    """The layout is left to the user, as a count of joints does not tell their order."""
    arrays = open_arrays(path)
    name = max(arrays, key=lambda name: len(arrays[name].shape), default="")
    shape = arrays[name].shape if arrays else ()
    lines = [f"  variable: {scalar(name)}"] if name and not is_bundle else []
    one = shape[1:] if is_bundle else shape
    counts = (25, 20, *(one[1:2] if one[2:] in ((2,), (3,)) else ()))
    orders = [axes for joints in counts for axes in suitable_axes(one, joints)]
    axes = f"axes: [{', '.join(orders[0])}]" if orders else "# axes: [frame, joint, xyz]"
    return [
        *lines,
        commented(f"  {axes}", f"{path.name} has the shape {shape}"),
        commented("  layout:", "FILL IN: ntu25, utd20, or edges such as [[1, 2], [2, 3]]"),
    ]


def _test_line(clips: Clips | None) -> str:
    columns = clips.columns if clips else {}
    if clips and "camera" in columns and "setup" in columns:
        protocol = "xsub120" if max(clips.labels or ()) > 60 else "xsub"
        subjects, trained = set(clips.column("subject")), set(PROTOCOLS[protocol].trained)
        if subjects & trained and subjects - trained:
            return commented(f"  protocol: {protocol}", f"the test data: {', '.join(PROTOCOLS)}")
    if clips and "subject" in columns and len(set(clips.column("subject"))) > 1:
        return commented("  test: {share: 0.25, by: subject}", "people that it has not seen")
    return commented("  test: 0.1", "scored once, at the end")
