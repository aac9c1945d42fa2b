"""YOLO's text files, one for each image."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stoker.errors import DataError
from stoker.io.folders import left_out
from stoker.tasks.detection.formats.descriptions import (
    Description,
    descriptions_in,
    disagreement,
    is_description,
)
from stoker.tasks.detection.formats.paths import (
    as_path,
    common_folder,
    files_under,
    first_existing,
    identified,
    images_by_stem,
    images_under,
    is_split,
    lines_of,
    located,
)
from stoker.tasks.detection.formats.records import (
    Annotations,
    DoubtfulBoxes,
    ImageRecord,
    Mark,
    Reading,
    around,
    corners_of,
    numbers,
)

_MOST_SHARE = 1.5  # boxes may stick out of the image, but a larger number is one of pixels
_DECIMAL_COMMA = re.compile(r"(?<=\s\d),(?=\d)")


class YoloFiles(NamedTuple):
    home: Path
    """The folder from which the images' names start."""
    images: list[Path]
    labels: list[Path]
    """Each image's text file, which a background need not have."""
    notes: list[str]

    def has_labels(self) -> bool:
        return any(file.is_file() for file in self.labels)


class Line(NamedTuple):
    place: str
    number: float
    values: list[float]


def read_yolo(
    source: Path, root: Path | None, reading: Reading | None, split: str | None = None
) -> Annotations:
    """`source` is a folder, a list of images or a data.yaml. With no `reading`, it has no boxes."""
    named = Description.read(source) if is_description(source) else None
    parts, notes = _described(named, split, root) if named else ([yolo_files(source, root)], [])
    for part in parts if reading else ():
        if part.images and not part.has_labels():
            raise DataError(
                f"Found no boxes for the images of {part.home}. There is no {part.labels[0]}. If "
                "the folder holds several splits, `stoker init detection` finds them."
            )
    files = YoloFiles(common_folder(part.home for part in parts), [], [], notes)
    for part in parts:
        known = {*files.images}  # a folder and a list may overlap
        for image, file in zip(part.images, part.labels, strict=True):
            if image not in known:
                files.images.append(image)
                files.labels.append(file)
        files.notes.extend(part.notes)
    if not files.images:
        return Annotations(source, [])
    descriptions = _descriptions(source, files, named) if named or files.has_labels() else []
    names = {number: name for each in descriptions for number, name in each.names.items()}
    names = names or {n: str(n) for each in descriptions for n in range(each.count)}
    marks: list[list[Mark]] = [[] for _ in files.images]
    if reading:
        lines = [_lines(file) if file.is_file() else [] for file in files.labels]
        stated = max((each.keypoint_values for each in descriptions), default=0)
        extra = stated or _keypoint_values([line for own in lines for line in own], reading)
        marks = [[_mark(line, names, extra, reading) for line in own] for own in lines]
    names = names or {int(mark.label): mark.label for own in marks for mark in own}
    images = zip(identified(files.home, files.images), marks, strict=True)
    entries = [ImageRecord(*image, own) for image, own in images]
    categories = {name: number for number, name in sorted(names.items())}
    return Annotations(source, entries, categories, "yolo", files.notes)


def _described(
    named: Description, split: str | None, root: Path | None
) -> tuple[list[YoloFiles], list[str]]:
    """New data is the file's `test`, or else its `val`, as `evaluate` chooses among a run's."""
    chosen = split or next(filter(named.has, ("test", "valid")), "train")
    if not (places := named.places(chosen)):
        raise DataError(f"{named.file} names no images for {chosen}. Is it YOLO's data.yaml?")
    if missing := [place for place in places if not place.exists()]:
        raise DataError(f"{named.file}: there is no {missing[0]}, its `{named.key(chosen)}`.")
    notes = [] if split else [f"Took the images that {named.file} has as `{named.key(chosen)}`."]
    return [yolo_files(place, root) for place in places], notes


def yolo_files(source: Path, root: Path | None) -> YoloFiles:
    if not source.is_dir():
        written = [as_path(line) for _, line in lines_of(source)]
        home, near = root or source.parent, [source.parent, source.parent.parent]
        images = located(written, [root] if root else near, told=root is not None)
        labels = [_label_file(image) for image in images]
        if root and not any(file.is_file() for file in labels):  # they have stayed with the list
            labels = [_swapped(path, "images", "labels").with_suffix(".txt") for path in written]
            labels = located(labels, near)
        return YoloFiles(home, images, labels, [])
    home = first_existing([source / "images"]) or source
    if not (images := images_under(home)):
        return _files_from_labels(source, root or _swapped(source, "labels", "images"))
    if root is not None:
        raise DataError(f"data.root has no effect, as {source} is itself the folder of images.")
    labels = [_label_file(image) for image in images]
    present = {file for folder in {file.parent for file in labels} for file in _labels_in(folder)}
    strays = sorted(map(str, present - {*labels}))
    return YoloFiles(home, images, labels, left_out(strays, "of boxes that have no image"))


def _files_from_labels(source: Path, pictures: Path) -> YoloFiles:
    """The text files say which images are meant, as their folder may hold other splits' too."""
    if pictures == source or not (labels := _labels_in(source)):
        return YoloFiles(source, [], [], [])
    by_stem, start = images_by_stem(pictures), common_folder(file.parent for file in labels)
    images = []
    for file in labels:
        stem, longer = (file.relative_to(each).with_suffix("") for each in (start, start.parent))
        images.append(by_stem.get(longer) or by_stem.get(stem) or pictures / f"{stem}.jpg")
    unmarked = sorted(map(str, {*by_stem.values()} - {*images}))
    return YoloFiles(pictures, images, labels, left_out(unmarked, f"with no text file in {source}"))


def _labels_in(folder: Path) -> list[Path]:
    """Exports keep names, lists of images and a README among them."""
    return [
        file
        for file in files_under(folder, [".txt"])
        if not (file.name == "classes.txt" or is_split(file.stem) or file.stem.startswith("README"))
    ]


def _label_file(image: Path) -> Path:
    """In `labels` where the image is in `images`, or else beside it."""
    beside = image.with_suffix(".txt")
    apart = _swapped(beside, "images", "labels")
    return apart if apart == beside else first_existing([apart, beside]) or apart


def _swapped(path: Path, old: str, new: str) -> Path:
    """With another name for the last folder of this name, if it has one."""
    parts = path.parts
    if old not in parts:
        return path
    last = len(parts) - 1 - parts[::-1].index(old)
    return Path(*parts[:last], new, *parts[last + 1 :])


def _descriptions(source: Path, files: YoloFiles, named: Description | None) -> list[Description]:
    """The one that was named, if it has the names, or else all that lie near. Those must agree."""
    own = dict.fromkeys(file.parent for file in files.labels)
    folders = dict.fromkeys([*own, *[source] * source.is_dir(), *source.parents[:2]])
    near = [each for folder in folders for each in descriptions_in(folder)]
    if named and named.names:
        lists = [each for each in near if not is_description(each.file)]
        if other := disagreement([named, *lists]):
            files.notes.append(f"{other}. The names are those of {named.file.name}.")
        return [named]
    near = [each for each in near if any(map(each.describes, (*own, files.images[0].parent)))]
    if other := disagreement(near):
        raise DataError(
            f"{other}. Give the data.yaml that is meant in place of {source}, or remove the file "
            "that is wrong."
        )
    return near


def _lines(file: Path) -> list[Line]:
    lines = []
    for number, text in lines_of(file):
        place = f"{file}, line {number}"
        first, *values = numbers(_DECIMAL_COMMA.sub(".", text).split(), place)
        lines.append(Line(place, first, values))
    return lines


def _keypoint_values(lines: list[Line], reading: Reading) -> int:
    """How many numbers follow each box where no `kpt_shape` says so. Outlines have none."""
    long = [line for line in lines if len(line.values) > 5]
    if reading.format != "auto" or len({len(line.values) for line in long}) != 1:
        return 0
    rows = np.array([line.values for line in long])
    count = rows.shape[1] - 4
    flags = rows[:, 6::3]  # whether each point is visible, if points are of three numbers
    has_flags = count % 3 == 0 and np.isin(flags, (0, 1, 2)).all()
    if has_flags and (count % 2 or flags.max() == 2):
        return int(count)
    if count % 2:
        return 0
    if count == 4 and np.allclose(
        rows[:, :2] + rows[:, 4:6], rows[:, 2:4] + rows[:, 6:], atol=2e-3
    ):
        return 0  # the corners of rotated boxes
    centres, sides = rows[:, None, :2], rows[:, None, 2:4]
    points = rows[:, 4:].reshape(len(rows), -1, 3 if has_flags else 2)[..., :2]
    is_held = (abs(points - centres) <= 0.6 * sides).all(2) | (points <= 0).all(2)  # or unmarked
    is_inside = (abs(centres - 0.5) + sides / 2 <= 0.52).all((1, 2))
    if (is_inside & (is_held.mean(1) > 0.7)).mean() < 0.8:
        return 0
    raise DoubtfulBoxes(
        f"{long[0].place}: its {count + 4} numbers may be a box and its keypoints, or a polygon. "
        "Set data.box_format to cxcywh for the first, or to polygon for the second."
    )


def _mark(line: Line, names: dict[int, str], extra: int, reading: Reading) -> Mark:
    place, number, values = line
    starts_with_box = len(values) > 4 and reading.format not in ("auto", "polygon")
    if len(values) in (4, 4 + extra) or starts_with_box:
        corners = corners_of(values := values[:4], reading.format_or("cxcywh"))
    elif extra:
        raise DataError(
            f"{place}: expected a box and {extra} numbers of keypoints, not {len(values)} in all."
        )
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = around(values)
    else:
        expected = f"{place}: expected `class x y width height`, not {len(values) + 1} numbers."
        if len(values) < 4:
            raise DataError(expected)
        raise DoubtfulBoxes(
            f"{expected} If the rest are scores, track ids or keypoints, and no rotation, set "
            "data.box_format to cxcywh."
        )
    if max(values) > _MOST_SHARE and reading.unit == "auto":
        raise DoubtfulBoxes(
            f"{place}: {max(values):g} is too large for a share of the image's side. If these are "
            "pixels or per cent, set data.box_unit to pixel or percent."
        )
    if number < 0 or not number.is_integer() or (names and number not in names):
        known = f" There are names for {min(names)} to {max(names)}." if names else ""
        raise DataError(f"{place}: {number:g} is not the number of a class.{known}")
    return Mark(names.get(int(number), str(int(number))), corners)
