"""What `predict` returns."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from stoker.errors import ConfigError
from stoker.io.files import replacing, writing
from stoker.tasks.detection.drawing import drawn
from stoker.tasks.detection.scenes import Classes, Scene
from stoker.tasks.family import Records

_SURE = 0.5
_SHOWN = 6
_SHOWN_SIDE = 560


class Detections(Records):
    """A list of COCO results, in the order of the images and then from the highest score down.

    Each has `image_id`, `category_id`, `bbox` (x, y, width and height in the pixels of the upright
    image) and `score`, and for people `file_name` and `category`.
    """

    def __init__(
        self, scenes: Sequence[Scene], boxes: list[list[dict[str, Any]]], classes: Sequence[str]
    ) -> None:
        super().__init__(box for found in boxes for box in found)
        self._scenes, self._boxes, self._classes = scenes, boxes, classes

    @classmethod
    def of(cls, scenes: Sequence[Scene], found: Mapping[str, Any], classes: Classes) -> Self:
        """`found` has a row for each scene, with corners as shares of the sides."""
        categories, boxes = list(classes.ids.items()), []
        for number, scene in enumerate(scenes):
            corners = found["boxes"][number].astype(float) * np.tile(scene.size[::-1], 2)
            corners[:, 2:] -= corners[:, :2]
            columns = (corners.round(2), found["scores"][number])
            rows = zip(*(c.tolist() for c in (*columns, found["labels"][number])), strict=True)
            image = {"image_id": scene.id, "file_name": scene.name}
            boxes.append(
                [
                    image
                    | {"category_id": categories[label][1], "category": categories[label][0]}
                    | {"bbox": box, "score": score}
                    for box, score, label in rows
                ]
            )
        return cls(scenes, boxes, classes.names)

    def above(self, score: float) -> Self:
        """The boxes that score at least this."""
        boxes = [[box for box in found if box["score"] >= score] for found in self._boxes]
        return type(self)(self._scenes, boxes, self._classes)

    def table(self) -> Any:
        """A DataFrame with a row for each box."""
        names = ["image_id", "file_name", "category_id", "category", "score"]
        rows = [[*(box[name] for name in names), *box["bbox"]] for box in self]
        return pd.DataFrame(rows, columns=[*names, "x", "y", "width", "height"])

    def draw(self, folder: str | Path, min_score: float = _SURE) -> list[Path]:
        """Writes each image with its boxes, as `<its name>.boxes.jpg`, and returns the paths."""
        paths = [Path(folder, f"{_inside(scene.name)}.boxes.jpg") for scene in self._scenes]
        sources = (str(scene.path) for scene in self._scenes)
        if len({*zip(paths, sources, strict=True)}) > len({*paths}):
            raise ConfigError("cannot draw two images of the same name. Predict from their folder.")
        for path, scene, boxes in zip(
            paths, self._scenes, self.above(min_score)._boxes, strict=True
        ):
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                drawn(scene, boxes, self._classes).save(draft, "JPEG", quality=92)
        return paths

    def exhibits(self) -> list[bytes]:
        """A few small JPEGs, each with as many of the best boxes as it has true ones."""
        pictures = []
        for n in np.unique(np.linspace(0, len(self._scenes) - 1, _SHOWN).round().astype(int)):
            scene, boxes = self._scenes[n], self._boxes[n]
            count = max(len(scene.boxes), sum(box["score"] >= _SURE for box in boxes))
            image = drawn(scene, boxes[:count], self._classes, _SHOWN_SIDE, with_truth=True)
            image.save(file := io.BytesIO(), "JPEG", quality=85)
            pictures.append(file.getvalue())
        return pictures


def _inside(name: str) -> Path:
    """An annotation may name its image by an absolute path, or through `..`."""
    return Path(*(part for part in Path(name).parts if part not in ("..", Path(name).anchor)))
