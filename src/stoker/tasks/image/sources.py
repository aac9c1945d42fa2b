"""Tells the forms of input apart. No torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.family.data import kind_of
from stoker.io.arrays import LazyArray, open_arrays
from stoker.io.folders import IMAGE_SUFFIXES
from stoker.io.pictures import Picture
from stoker.io.spreadsheets import PARQUET, TEXTS, WORKBOOKS, split_sheet, table_suffix
from stoker.tasks.image.images import Arrays, Images, Pictures, idx_images, is_idx, named_arrays
from stoker.tasks.image.recipe import Columns


def open_images(
    source: Any, columns: Columns, split: str | None = None, *, labelled: bool = True
) -> Images:
    """`split` is None for new data, which a trained model is given."""
    images = _open(
        Path(source) if isinstance(source, str | os.PathLike) else source, columns, split, labelled
    )
    if labelled and images.labels is None:
        raise DataError(
            f"{images.title}: there are no labels. Give class folders, a table of paths and "
            "labels, or arrays of images and labels."
        )
    if labelled:
        images.kind = kind_of(images, columns.kind)
    return images


def open_splits(sources: Mapping[str, Any], columns: Columns) -> dict[str, Images]:
    """The training labels decide what kind all of them are."""
    train = open_images(sources["train"], columns, "train")
    if (columns.kind, train.kind) == ("auto", "regression") and isinstance(
        (train.labels or [0])[0], int | float
    ):
        train.notes.append(
            f"The labels of {train.title} are read as amounts. If they are classes, set data.kind "
            "to multiclass."
        )
    columns = columns._replace(kind=train.kind)
    others = {name: each for name, each in sources.items() if name != "train"}
    return {"train": train} | {k: open_images(each, columns, k) for k, each in others.items()}


def is_table(source: Any) -> bool:
    if isinstance(source, Path):
        return split_sheet(source)[0].is_file() and table_suffix(source) in (
            *TEXTS,
            *WORKBOOKS,
            *PARQUET,
        )
    if isinstance(source, Mapping):
        return not any(getattr(value, "ndim", 0) > 2 for value in source.values())
    return hasattr(source, "columns")


def _open(source: Any, columns: Columns, split: str | None, labelled: bool) -> Images:
    if is_table(source):
        from stoker.tasks.image.listings import listed_images  # pyarrow is slow to import

        return listed_images(source, columns, labelled=labelled, is_new=split is None)
    kind = columns.kind if labelled else None
    if isinstance(source, Path):
        return _on_disk(source, split or "test", kind)
    if isinstance(source, tuple) and len(source) == 2 and getattr(source[0], "ndim", 0) > 2:
        source = {"images": source[0], "labels": source[1]}
    if isinstance(source, Mapping):
        sources = {str(name): LazyArray.of(array) for name, array in source.items()}
        return named_arrays(sources, "the data", split or "test", kind)
    pictures = source if isinstance(source, Sequence) else [source]
    pictures = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in pictures]
    if pictures and all(isinstance(each, Picture) for each in pictures):
        names = pictures if all(isinstance(each, str) for each in pictures) else None
        return Pictures(title="the images", paths=pictures, names=names, labels=None)
    return Arrays(title="the array", source=LazyArray.of(source), labels=None)


def _on_disk(path: Path, split: str, kind: str | None) -> Images:
    """`kind` is None where no labels are wanted."""
    labelled = kind is not None
    if path.is_dir():
        return Pictures.in_folder(path, IMAGE_SUFFIXES, labelled=labelled)
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if path.name.lower().endswith(IMAGE_SUFFIXES):
        return Pictures(title=str(path), paths=[str(path)], names=[str(path)], labels=None)
    if path.suffix.lower() in (".npz", ".npy"):
        return named_arrays(open_arrays(path), str(path), split, kind)
    if is_idx(path):
        return idx_images(path, labelled=labelled)
    raise DataError(
        f"cannot tell what {path} is. Give a folder, an image ({', '.join(IMAGE_SUFFIXES)}), a "
        "table (.csv, .xlsx, .parquet), an .npz, or an IDX file such as train-images-idx3-ubyte.gz."
    )
