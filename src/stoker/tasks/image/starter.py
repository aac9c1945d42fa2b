"""A first config for images."""

from pathlib import Path

from stoker.family.config import commented, path_from, scalar
from stoker.family.data import ClassMap, TwoReadings
from stoker.io.folders import split_folders
from stoker.io.tables import listed, open_table
from stoker.tasks.image.listings import find_columns
from stoker.tasks.image.recipe import Columns, suited_defaults
from stoker.tasks.image.sources import is_table, open_images

_KINDS = "multiclass, multilabel or regression"
_REMARKS = {
    "train": "class folders, a table of paths and labels, IDX or NPZ",
    "valid": "picks the weights",
    "test": "scored once, at the end",
}


def starter(data: Path | None, folder: Path) -> str:
    sources = {} if data is None else _sources(data)
    values = {"train": "photos", "valid": "0.1", "test": "0.1"}
    values |= {name: path_from(folder, path) for name, path in sources.items()}
    lines = ["task: image", "data:"]
    lines += [commented(f"  {name}: {value}", _REMARKS[name]) for name, value in values.items()]
    looks = None
    if train := sources.get("train"):
        if is_table(train):
            path, targets = find_columns(open_table(train), Columns(), labelled=True)
            named = ", ".join(map(scalar, targets))
            lines += [
                f"  path: {scalar(path)}",
                f"  target: {f'[{named}]' if targets[1:] else named}",
            ]
        try:
            images, remark = open_images(train, Columns(), "train"), _KINDS
        except TwoReadings as doubt:
            images = open_images(train, Columns(kind=doubt.guess), "train")
            remark = f"a guess: {_KINDS}"
        looks = images.looks()
        if not train.is_dir():
            lines.append(commented(f"  kind: {images.kind}", remark))
        height, width = looks.usual
        lines.append(f"  # {len(images):,} images, about {width} wide and {height} high")
        if images.kind == "multiclass":
            classes = ClassMap.fit(images, {}).classes
            lines.append(f"  # {len(classes):,} classes: {listed(classes, 8)}")
    return "\n".join(
        [
            *lines,
            commented("  # size: 160", "smaller is faster"),
            commented("  # augment: strong", "none, light, strong, or a list"),
            "",
            "# The defaults train a good model. To go further:",
            commented(
                f"# model: {suited_defaults({}, looks)['model']}", "cnn, resnet or timm/NAME"
            ),
            "# epochs: 30\n",
        ]
    )


def _sources(data: Path) -> dict[str, Path]:
    """A folder may hold the splits, as folders or as the IDX files of MNIST and its kin."""
    if not data.is_dir():
        return {"train": data}
    patterns = {"train": "*train-images*idx*", "test": "*t[1e][0s][kt]-images*idx*"}
    found = {name: file for name, each in patterns.items() for file in sorted(data.glob(each))[:1]}
    return found if "train" in found else split_folders(data) or {"train": data}
