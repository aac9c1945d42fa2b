"""Reads, decodes and splits the images of a config."""

import numpy as np

from stoker.data.classes import ClassMap, check_renaming
from stoker.data.splits import split_rows
from stoker.errors import ConfigError
from stoker.tasks.classifier import Part, decode_all, divided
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
    rows = decode_all(opened, lambda images: images.cached(view.frame))
    wholes = {
        name: Part(images, rows[name], np.arange(len(images)), labels[name])
        for name, images in opened.items()
    }
    return divided(wholes, shared), view.measured(rows["train"], shared["train"]), class_map
