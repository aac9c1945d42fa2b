import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from stoker.errors import ConfigError, DataError


def stored(prepared, split="train"):
    data = prepared.splits[split].data
    return data.rows.array[data.index], np.array(prepared.family.target.classes)[data.labels]


def write_idx(name, array, opener=open):
    with opener(name, "wb") as file:
        file.write(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape))
        file.write(array.astype(np.uint8).tobytes())


def listing(root):
    files = sorted(root.rglob("*.png"), key=lambda file: int(file.stem))
    paths = [file.relative_to(root.parent).as_posix() for file in files]
    return pd.DataFrame({"file": paths, "label": [file.parent.name for file in files]})


def test_a_folder_gives_its_images_and_nothing_else(write_folder, prepare):
    root = write_folder()
    (root / "red/0.png").rename(root / "red/0.PNG")
    (root / "red/more").mkdir()
    (root / "red/3.png").rename(root / "red/more/3.png")
    (root / "red/more/loop").symlink_to(root / "red")
    (root / "empty").mkdir()
    shutil.copytree(root / "blue", root / ".ipynb_checkpoints")
    shutil.copytree(root / "blue", root / "__MACOSX")
    shutil.copy(root / "blue/2.png", root / "cover.png")
    for stray in ("LICENSE.txt", "red/._6.png", "red/notes.txt"):
        (root / stray).write_text("no image")
    prepared = prepare(valid=None)
    pixels, labels = stored(prepared)
    assert prepared.family.inputs()["classes"] == ["blue", "green", "red"]
    assert len(labels) == 30
    assert (np.array(["red", "green", "blue"])[pixels.mean((1, 2)).argmax(1)] == labels).all()
    assert "2 file(s)" in prepared.notes[0] and "cover.png" in prepared.notes[1]


def test_a_class_missing_from_the_validation_folder_shifts_no_label(write_folder, prepare):
    write_folder()
    write_folder("valid", [30, 31, 33])
    assert stored(prepare(valid="valid"), "valid")[1].tolist() == ["green", "red", "red"]
    Path("valid/red").rename("valid/pink")
    with pytest.raises(DataError, match="lacks: 'pink'"):
        prepare(valid="valid")
    with pytest.raises(DataError, match="renames 'bleu'"):
        prepare(valid="valid", labels={"pink": "red", "bleu": "b"})
    assert "red" in stored(prepare(valid="valid", labels={"pink": "red"}), "valid")[1]


def test_all_unreadable_images_are_named_at_once(write_folder, train):
    write_folder()
    write_folder("test", range(30, 36))
    broken = ["photos/red/0.png", "photos/blue/29.png", "test/green/31.png"]
    for name, length in zip(broken, (0, 60, 3), strict=True):
        Path(name).write_bytes(Path(name).read_bytes()[:length])
    Path("photos/red/gone.jpg").symlink_to("nowhere")
    with pytest.raises(DataError, match="4 images cannot be read") as caught:
        train(data={"test": "test"})
    assert all(name in str(caught.value) for name in [*broken, "gone.jpg"])
    assert not list(Path("runs").rglob("run.json"))


def test_folders_of_splits_are_not_taken_for_classes(write_folder, prepare):
    write_folder("photos/train")
    write_folder("photos/val")
    with pytest.raises(DataError, match="splits, not classes"):
        prepare()


def test_an_image_in_two_splits_is_reported(write_folder, prepare):
    write_folder()
    write_folder("test", [0, 1, 40])
    assert "2 image(s) of test are also in train" in prepare(valid=None, test="test").notes[0]


@pytest.mark.parametrize("form", ["csv", "parquet", "frame", "windows", "root"])
def test_a_table_lists_paths_and_labels(write_folder, prepare, arrays, form):
    table, source, keys = listing(write_folder()), "list.csv", {}
    if form == "windows":
        table["file"] = table["file"].str.replace("/", "\\")
    if form == "root":
        table["file"], keys = table["file"].str.removeprefix("photos/"), {"root": "photos"}
    table.to_csv("list.csv")
    table.to_parquet("list.parquet")
    source = {"parquet": "list.parquet", "frame": table}.get(form, source)
    pixels, labels = stored(prepare(source, valid=None, **keys))
    assert (pixels == arrays[0]).all() and labels.tolist() == table["label"].tolist()


def test_a_table_is_split_by_its_columns(write_folder, prepare):
    table = listing(write_folder()).assign(patient=np.arange(30) // 3, day=np.arange(30))
    table.loc[1, "label"] = None
    table.to_csv("list.csv", index=False)
    prepared = prepare(
        "list.csv", test={"share": 0.1, "latest": "day"}, valid={"where": {"patient": 2}}
    )
    assert prepared.family.keys(prepared.splits["test"]).tolist() == table["file"][27:].tolist()
    assert prepared.family.keys(prepared.splits["valid"]).tolist() == table["file"][6:9].tolist()
    assert "want of a label: 1" in prepared.notes[0]


def test_a_guessed_column_and_a_misspelt_class_are_pointed_out(write_folder, prepare):
    table = listing(write_folder()).rename(columns={"label": "kind"})
    table.loc[0, "kind"] = "Red."
    guess, misspelt = prepare(table).notes
    assert "column 'kind'" in guess and "'Red.', 'red'" in misspelt
    assert prepare(table, labels={"Red.": "red"}).family.target.class_counts == [8, 8, 8]


def test_a_table_that_cannot_be_understood_says_what_to_set(write_folder, prepare):
    table = listing(write_folder()).rename(columns={"label": "kind"})
    table.assign(site=1).to_csv("two.csv", index=False)
    table.to_csv("bare.csv", index=False, header=False)
    table.to_csv("photos/moved.csv", index=False)
    for source, advice in (
        ("two", "data.target"),
        ("bare", "header"),
        ("photos/moved", "data.root"),
    ):
        with pytest.raises(DataError, match=advice):
            prepare(f"{source}.csv")
    with pytest.raises(ConfigError, match="is for a table"):
        prepare(target="kind")


@pytest.mark.parametrize(("suffix", "opener"), [("", open), (".gz", gzip.open)])
def test_idx_files_find_their_labels(arrays, prepare, suffix, opener):
    images, labels = arrays[0][..., 0], arrays[1] * 5
    write_idx(name := f"train-images-idx3-ubyte{suffix}", images, opener)
    with pytest.raises(DataError, match="train-labels-idx1-ubyte"):
        prepare(name)
    write_idx(f"train-labels-idx1-ubyte{suffix}", labels, opener)
    pixels, found = stored(prepare(name, valid=None))
    assert (pixels[..., 0] == images).all() and (found == labels).all()
    Path(name).write_bytes(Path(name).read_bytes()[:-200])
    with pytest.raises(DataError, match="cannot read"):
        prepare(name)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: {"x": x, "y": y},
        lambda x, y: {"arr_0": x.transpose(0, 3, 1, 2), "arr_1": y[:, None]},
        lambda x, y: {"images": x / np.float32(255), "labels": np.eye(3)[y]},
        lambda x, y: {"images": x.astype(float), "labels": y.astype(float), "ids": np.arange(30)},
        lambda x, y: {"images": x.astype(np.uint16) * 257, "labels": y},
        lambda x, y: {"images": np.asfortranarray(x), "labels": y},
        lambda x, y: {"x_test": 0 * x, "y_test": 0 * y, "x_train": x, "y_train": y},
    ],
)
def test_arrays_of_any_layout_give_the_same_pixels(arrays, prepare, convert):
    np.savez_compressed("a.npz", **convert(*arrays))
    live = {name: torch.from_numpy(array) for name, array in convert(*arrays).items()}
    for source in ("a.npz", live):
        pixels, labels = stored(prepare(source, valid=None))
        assert (pixels == arrays[0]).all() and (labels == arrays[1]).all()


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x, y: {"x": x[..., :2] - 100.0, "y": y}, "2 channels of float64"),
        (lambda x, y: {"x": x * np.nan, "y": y}, "run from nan"),
        (lambda x, y: {"x": x, "y": y[:-1]}, "30 samples but 29 labels"),
        (lambda x, y: {"x": x.reshape(30, -1), "y": y}, "which array"),
        (lambda x, y: {"x": x, "y": np.arange(30) * 4}, "whole numbers"),
        (lambda x, y: {"x": x, "y": y * 0}, "one class"),
        (lambda x, y: {"x": x, "y": y.astype(object)}, "Python objects"),
    ],
)
def test_wrong_arrays_are_refused(arrays, prepare, convert, message):
    np.savez("a.npz", **convert(*arrays))
    with pytest.raises(DataError, match=message):
        prepare("a.npz")


def test_normalisation_comes_from_the_training_images_alone(arrays, prepare):
    images, labels = arrays
    site = np.arange(30) // 24
    images[site == 1] = 255
    source = {"images": images, "labels": labels, "site": site}
    data = prepare(source, valid={"where": {"site": 1}}).splits["train"].data
    inputs = torch.stack([data[n][0] for n in range(len(data))])
    assert inputs.shape == (24, 3, 12, 12)
    assert inputs.mean((0, 2, 3)).abs().max() < 1e-3
    assert (inputs.std((0, 2, 3)) - 1).abs().max() < 1e-3


def test_little_grey_images_are_stored_as_they_are_and_enlarged_later(write_folder, prepare):
    for file in write_folder().rglob("*.png"):
        Image.open(file).convert("L").save(file)
    data = prepare(size=48).splits["train"].data
    assert data.rows.array.shape[1:] == (12, 12, 1) and data[0][0].shape == (1, 48, 48)
    assert prepare(size=[6, 9], channels=3).splits["train"].data[0][0].shape == (3, 6, 9)


def test_one_image_in_colour_among_many_grey_ones_keeps_it(prepare):
    for number in range(520):
        (folder := Path("photos", str(number // 260))).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number % 256).save(folder / f"{number:03}.bmp")
    assert prepare(valid=None).family.state.stored.channels == 1
    Image.new("RGB", (2, 2), "red").save("photos/0/001.bmp")
    assert stored(prepare(valid=None))[0][1, 0, 0].tolist() == [255, 0, 0]
