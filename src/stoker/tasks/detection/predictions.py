"""What `predict` returns, and images with its boxes drawn on them."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from stoker.errors import ConfigError
from stoker.family.training import Records
from stoker.io.files import replacing, writing
from stoker.tasks.detection.data import AnnotatedImage

_GOLDEN_ANGLE = 137.5  # between the hues of neighbouring classes, however many there are


def drawn(
    image: AnnotatedImage,
    boxes: Sequence[Mapping[str, Any]],
    classes: Sequence[str],
    longest: int | None = None,
    *,
    with_truth: bool = False,
) -> Image.Image:
    """`boxes` are COCO results with their `category`, from the highest score down."""
    scale = min(longest / max(image.size), 1) if longest else 1
    height, width = (max(round(side * scale), 1) for side in image.size)
    picture: Image.Image = image.picture(min(height, width)).resize((width, height))
    pen, line = ImageDraw.Draw(picture), max(round(max(height, width) / 320), 1)
    font = ImageFont.load_default(max(6 * line, 10))
    for corners in image.boxes * scale if with_truth else ():
        pen.rectangle(corners.tolist(), outline="white")
    for box in reversed(boxes):
        x, y, wide, high = (value * scale for value in box["bbox"])
        colour = f"hsl({(215 + _GOLDEN_ANGLE * classes.index(box['category'])) % 360:.0f},85%,34%)"
        pen.rectangle((x, y, x + wide, y + high), outline=colour, width=line)
        text = f"{box['category']} {box['score']:.2f}"
        *_, right, bottom = pen.textbbox((line, 0), text, font)
        x, y = max(min(x, width - right - line), 0), max(y - bottom - line, 0)
        pen.rectangle((x, y, x + right + line, y + bottom + line), fill=colour)
        pen.text((x + line, y), text, "white", font)
    return picture


_SURE = 0.5
_SHOWN = 6
_SHOWN_SIDE = 560


class Detections(Records):
    """A list of COCO results, in the order of the images and then from the highest score down.

    Each has `image_id`, `category_id`, `bbox` (x, y, width and height in the pixels of the upright
    image) and `score`, and for people `file_name` and `category`.
    """

    def __init__(
        self,
        images: Sequence[AnnotatedImage],
        boxes: list[list[dict[str, Any]]],
        classes: Sequence[str],
    ) -> None:
        super().__init__(box for found in boxes for box in found)
        self._images, self._boxes, self._classes = images, boxes, classes

    @classmethod
    def of(
        cls,
        images: Sequence[AnnotatedImage],
        found: Mapping[str, Any],
        categories: Mapping[str, Any],
    ) -> Self:
        """`found` has a row for each image, with corners as shares of the sides.

        `categories` has the data's id for the name of each class.
        """
        classes, boxes = list(categories), []
        for number, image in enumerate(images):
            corners = found["boxes"][number].astype(float) * np.tile(image.size[::-1], 2)
            corners[:, 2:] -= corners[:, :2]
            columns = (corners.round(2), found["scores"][number])
            rows = zip(*(c.tolist() for c in (*columns, found["labels"][number])), strict=True)
            names = {"image_id": image.id, "file_name": image.name}
            boxes.append(
                [
                    names
                    | {"category_id": categories[classes[label]], "category": classes[label]}
                    | {"bbox": box, "score": score}
                    for box, score, label in rows
                ]
            )
        return cls(images, boxes, classes)

    def above(self, score: float) -> Self:
        """The boxes that score at least this."""
        boxes = [[box for box in found if box["score"] >= score] for found in self._boxes]
        return type(self)(self._images, boxes, self._classes)

    def table(self) -> Any:
        """A DataFrame with a row for each box."""
        names = ["image_id", "file_name", "category_id", "category", "score"]
        rows = [[*(box[name] for name in names), *box["bbox"]] for box in self]
        return pd.DataFrame(rows, columns=[*names, "x", "y", "width", "height"])

    def draw(self, folder: str | Path, min_score: float = _SURE) -> list[Path]:
        """Writes each image with its boxes, as `<its name>.boxes.jpg`, and returns the paths."""
        paths = [Path(folder, f"{_inside(image.name)}.boxes.jpg") for image in self._images]
        sources = (str(image.path) for image in self._images)
        if len({*zip(paths, sources, strict=True)}) > len({*paths}):
            raise ConfigError("cannot draw two images of the same name. Predict from their folder.")
        for path, image, boxes in zip(
            paths, self._images, self.above(min_score)._boxes, strict=True
        ):
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                drawn(image, boxes, self._classes).save(draft, "JPEG", quality=92)
        return paths

    def previews(self) -> list[bytes]:
        """A few small JPEGs, each with as many of the best boxes as it has true ones."""
        jpegs = []
        for n in np.unique(np.linspace(0, len(self._images) - 1, _SHOWN).round().astype(int)):
            image, boxes = self._images[n], self._boxes[n]
            count = max(len(image.boxes), sum(box["score"] >= _SURE for box in boxes))
            picture = drawn(image, boxes[:count], self._classes, _SHOWN_SIDE, with_truth=True)
            picture.save(file := io.BytesIO(), "JPEG", quality=85)
            jpegs.append(file.getvalue())
        return jpegs


def _inside(name: str) -> Path:
    """An annotation may name its image by an absolute path, or through `..`."""
    return Path(*(part for part in Path(name).parts if part not in ("..", Path(name).anchor)))
