"""Small pictures of an image run's samples, for the report. No torch."""

import io
import logging
from collections.abc import Sequence
from typing import Any

from stoker.errors import DataError, StokerError
from stoker.runs.identity import DIGEST
from stoker.runs.listing import Run

_SIDE = 160

log = logging.getLogger(__name__)


def thumbnails(run: Run, split: str, rows: Sequence[int]) -> list[bytes]:
    """A JPEG for each of these rows of a split's predictions, or none at all."""
    if run.setting.get("task.type") != "image":
        return []
    try:
        return [_jpeg(pixels) for pixels in _pixels(run, split, rows)]
    except StokerError as error:  # a report is often made away from the data
        log.info("The report shows no images: %s", error)
        return []


def _pixels(run: Run, split: str, rows: Sequence[int]) -> list[Any]:
    from stoker.config.document import Origin, read_file
    from stoker.config.schema import validate
    from stoker.tasks.image.decoding import Frame, decode
    from stoker.tasks.image.images import Pictures
    from stoker.tasks.image.sources import open_images
    from stoker.tasks.image.spec import ImageData

    if (section := read_file(run.folder.config, Origin("")).child("data")) is None:
        raise DataError(f"{run.folder.config} names no data")
    data = validate(ImageData, section.without("augment"))  # which may name the user's code
    home = split if split in data.sources() else "train"
    images = open_images(data.sources()[home], data.columns(), home)
    key = "data.train" if home == "train" else f"data.{home}.path"
    if run.setting.get(key) != DIGEST + images.digest():
        raise DataError(f"{images.title} has changed since {run.name} was trained")
    places = rows if images.rows is None else images.rows.searchsorted(rows).tolist()
    if isinstance(images, Pictures):
        return [decode(images.pictures[place], Frame(_SIDE, _SIDE, 3, "crop")) for place in places]
    height, width = (min(side, _SIDE) for side in images.looks().usual)
    every = (each for block in images.blocks(Frame(height, width, 3, "crop")) for each in block)
    found = {n: each for n, each in zip(range(max(places) + 1), every, strict=False) if n in places}
    return [found[place] for place in places]


def _jpeg(pixels: Any) -> bytes:
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return file.getvalue()
