"""The files that describe YOLO data: a data.yaml, Darknet's obj.data, or a list of names."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from stoker.errors import ConfigError, DataError
from stoker.family.config import Origin, listed, read_file
from stoker.io.keys import tidy
from stoker.tasks.detection.formats.paths import SPLITS, as_path, is_split, lines_of, located

_NAME_FILES = ("classes.txt", "*.names", "_darknet.labels")
_MOST_CLASSES = 100_000


def is_description(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".data") and path.is_file()


@dataclass(frozen=True)
class Description:
    file: Path
    content: dict[str, Any]
    """With its keys in lower case."""

    @classmethod
    def read(cls, file: Path) -> Self:
        content: dict[str, Any]
        if not is_description(file):
            return cls(file, {"names": [line for _, line in lines_of(file)]})
        if file.suffix.lower() == ".data":
            pairs = (line.partition("#")[0].partition("=") for _, line in lines_of(file))
            content = {key.strip(): value.strip() for key, _, value in pairs}
        else:
            try:
                document = read_file(file, Origin(""))
                content = document.plain()
                if "names" in content:  # as written, so that 0117 is not 117
                    content["names"] = document.value["names"].plain(are_labels=True)
            except ConfigError as error:
                raise DataError(str(error)) from None
        return cls(file, {str(key).lower(): value for key, value in content.items()})

    @cached_property
    def names(self) -> dict[int, str]:
        names, count = self.content.get("names") or [], self.content.get("nc")
        if isinstance(names, str):  # a file of them
            names = self.read(*located([as_path(names)], [self.file.parent])).content.get("names")
        if not isinstance(names, list | dict):
            raise DataError(f"{self.file}: `names` needs a list or a mapping, not {names!r}.")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        named = {str(number): "" if name is None else tidy(str(name)) for number, name in pairs}
        if strays := [number for number in named if not number.isdecimal()]:
            raise DataError(f"{self.file}: `names` needs class numbers, not {strays[0]!r}.")
        if unnamed := [number for number, name in named.items() if not name]:
            raise DataError(f"{self.file}: the class {unnamed[0]} has no name.")
        if named and count is not None and str(count) != str(len(named)):
            raise DataError(f"{self.file}: `nc` is {count}, but there are {len(named)} `names`.")
        return {int(number): name for number, name in named.items()}

    @property
    def count(self) -> int:
        """Of the classes, which a file may give without their names."""
        count = self.content.get("nc")
        return count if isinstance(count, int) and count <= _MOST_CLASSES else 0

    @property
    def keypoint_values(self) -> int:
        """How many numbers follow each box."""
        match self.content.get("kpt_shape"):
            case None:
                return 0
            case [int(points), int(values)]:
                return points * values
        raise DataError(f"{self.file}: `kpt_shape` needs two whole numbers, such as [17, 3].")

    def key(self, split: str) -> str | None:
        return next((key for key in SPLITS[split] if self.content.get(key)), None)

    def written(self, split: str) -> list[str]:
        return list(map(str, listed(self.content[key]))) if (key := self.key(split)) else []

    def places(self, split: str) -> list[Path]:
        """The folders and lists that it names for a split, whether or not they exist."""
        return [self._place(as_path(written)) for written in self.written(split)]

    def has(self, split: str) -> bool:
        return any(place.exists() for place in self.places(split))

    def holds_out(self, split: str) -> bool:
        """Sample data sets name their training images under `val` too."""
        return self.has(split) and self.places(split) != self.places("train")

    def describes(self, folder: Path) -> bool:
        """Whether this is a folder of its data set, and not of another one that lies nearby."""
        places = [place for split in SPLITS for place in self.places(split) if place.exists()]
        if not places:
            return not self.key("train") or self.file.stem in ("data", "dataset")
        return any(folder.is_relative_to(_data_set_of(place)) for place in places)

    def _place(self, written: Path) -> Path:
        """`path` is often that of another machine, or starts from a folder of data sets."""
        here = self.file.parent
        base = as_path(str(self.content.get("path") or "")).expanduser()
        homes = dict.fromkeys([here / base, *located([base], [here]), here])
        place = Path(os.path.normpath(*located([written.expanduser()], [*homes])))
        # Roboflow writes ../train/images for a folder that lies beside the file.
        beside = here.joinpath(*written.parts[1:])
        if written.parts[:1] != ("..",) or base.parts or place == beside or not beside.exists():
            return place
        if "roboflow" in self.content:
            return beside
        raise DataError(f"{self.file}: {written} may mean {place} or {beside}. Write which.")


def _data_set_of(place: Path) -> Path:
    """The folder that holds images/train, train/images, train or train.txt."""
    if place.is_file() or place.parent.name == "images":
        place = place.parent
    while (place.name == "images" or is_split(place.name)) and place != place.parent:
        place = place.parent
    return place


def descriptions_in(folder: Path) -> list[Description]:
    """Other YAML files are passed over."""
    found = []
    for file in sorted(f for name in (*_NAME_FILES, "*.yaml", "*.yml") for f in folder.glob(name)):
        try:
            found += [] if file.name.startswith(".") else [Description.read(file)]
        except DataError:
            if file.stem in ("data", "dataset") or not is_description(file):
                raise
    return [each for each in found if each.content.keys() & {"names", "nc", "kpt_shape"}]


def disagreement(descriptions: list[Description]) -> str | None:
    """The first class number to which two of them give different names."""
    first: dict[int, Description] = {}
    for each in descriptions:
        for number, name in each.names.items():
            if (other := first.setdefault(number, each)).names[number] != name:
                return (
                    f"Class {number} is {other.names[number]!r} in {other.file}, but {name!r} in "
                    f"{each.file}"
                )
    return None
