"""Reads, decodes and splits the images of a config."""

from functools import partial

import numpy as np

from stoker.data.cache import Rows, cached_rows
from stoker.data.classes import ClassMap, check_renaming
from stoker.data.splits import split_rows
from stoker.errors import ConfigError
from stoker.files import digest_text
from stoker.tasks.classifier import Part, decode_all, divided
from stoker.tasks.image.decoding import VERSION, Frame
from stoker.tasks.image.images import Images
from stoker.tasks.image.sources import is_table, open_images
from stoker.tasks.image.spec import ImageData
from stoker.tasks.image.view import View


def prepare(
    data: ImageData, view: View | None, class_map: ClassMap | None
) -> tuple[dict[str, Part], View, ClassMap]:
    """What is cheap to check comes before the decoding."""
    sources = data.sources()
    if not any(map(is_table, sources.values())):
        for key in ("path", "target", "root"):
            if getattr(data, key) is not None:
                raise ConfigError(f"data.{key} is for a table of paths and labels. Remove it.")
    opened = {name: open_images(source, data.columns(), name) for name, source in sources.items()}
    train = opened["train"]
    check_renaming(data.labels, opened.values())
    class_map = class_map or ClassMap.fit(train, data.labels)
    labels = {name: class_map.numbers(images) for name, images in opened.items()}
    shared = split_rows(
        len(train),
        valid=data.valid,
        test=data.test,
        seed=data.split_seed,
        classes=labels["train"],
        column=train.column,
    )
    view = view or View.choose(data, train.looks())
    rows = decode_all(opened, partial(_decoded, frame=view.frame))
    wholes = {
        name: Part(images, rows[name], np.arange(len(images)), labels[name])
        for name, images in opened.items()
    }
    return divided(wholes, shared), view.measured(rows["train"], shared["train"]), class_map


def _decoded(images: Images, frame: Frame) -> Rows:
    key = digest_text(f"image {VERSION} {images.content} {frame}")
    return cached_rows(key, images.layout(frame), images.blocks(frame), "images")
