"""Clips in the forms in which people hold them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import savemat
from support import cli, record

import stoker
from stoker.errors import ConfigError, DataError
from stoker.io.arrays import read_array

SAVED = {
    "usual": {},
    "no index": {"index": False},
    "bare": {"index": False, "header": False},
    "semicolons": {"sep": ";", "decimal": ",", "lineterminator": "\r\n"},
    "R's gaps": {"na_rep": "NA", "index": False, "sep": " "},
    "Excel's gaps": {"na_rep": "#N/A", "index": False, "header": False},
    "UTF-16": {"encoding": "utf-16", "index": False},
}


@pytest.fixture
def clips(clip):
    return np.stack([clip(number)[:8] for number in range(24)])


@pytest.fixture
def stored(prepared, section):
    def rows_and_labels(train, split="train", **keys):
        found = prepared(train=train, layout=section["layout"], frames=8, **keys)
        part = found.splits[split].data
        classes = np.array(found.family.target.classes)
        return part.rows.take(part.index)[:, :, 0], classes[part.labels].tolist()

    return rows_and_labels


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("width", [3, 15])
def test_a_table_keeps_every_row_and_gap(clips, way, width):
    (clip := clips[0].astype(float))[2:7, 3] = np.nan  # as many rows as a whole frame has
    table = clip.reshape(-1, width)
    pd.DataFrame(table).to_csv("a.csv", **SAVED[way])
    np.testing.assert_array_equal(read_array(Path("a.csv")), table)


def test_whole_pixels_and_a_joint_that_is_never_seen():
    table = np.arange(24).reshape(4, 6) * 7
    pd.DataFrame(table).to_csv("a.csv", index=False)
    assert read_array(Path("a.csv")).tolist() == table.tolist()
    (gappy := table.astype(float))[:, -2:] = np.nan
    pd.DataFrame(gappy).to_csv("a.csv", index=False)
    np.testing.assert_array_equal(read_array(Path("a.csv")), gappy)


def test_one_file_holds_every_clip(clips, stored):
    labels, who = np.arange(24) % 3, np.arange(24) // 6
    names = np.array(["sit", "stand", "hop"])[labels]
    savemat("all.mat", {"poses": clips, "labels": names, "who": who})
    rows, found = stored("all.mat", "test", test={"where": {"who": 3}})
    assert found == names[18:].tolist()
    np.testing.assert_array_equal(rows, clips[18:])

    merged, hot = clips.reshape(24, 8, 15), np.eye(3)[labels]
    np.savez("all.npz", x_train=merged[:18], y_train=hot[:18], x_test=merged[18:], y_test=hot[18:])
    for split, part in (("train", slice(18)), ("test", slice(18, None))):
        rows, found = stored("all.npz", split, test="all.npz")
        assert found == labels[part].tolist()
        np.testing.assert_array_equal(rows, clips[part])
    with pytest.raises(ConfigError, match="names of files"):
        stored("all.npz", pattern="{label}.npz")


def test_init_tells_the_axes_of_any_number_of_joints(clips):
    np.savez("all.npz", x=clips[..., :2], y=np.arange(24) % 3)
    assert cli("init", "skeleton", "all.npz").exit_code == 0
    assert "\n  axes: [frame, joint, xy]" in Path("all.yaml").read_text()


def test_python_gives_a_pair_and_one_clip_or_many(clips, section):
    labels = ["sit", "stand", "hop"] * 8
    data = {"train": (list(clips[:18]), labels[:18]), "valid": (clips[18:], labels[18:])}
    data |= {"layout": section["layout"], "frames": 4, "inputs": "joint"}
    (run,) = stoker.train({"task": "skeleton", "data": data, "epochs": 1}, verbose=0)
    assert record(run.directory)["samples"] == {"train": 18, "valid": 6}
    model, two = stoker.load(run.directory), clips[:2]
    expected = model.predict(two, output="probabilities")
    np.save("two.npy", two)
    for many in (two.tolist(), two.reshape(2, 8, 15), list(two), "two.npy"):
        np.testing.assert_array_equal(model.predict(many, output="probabilities"), expected)
    for one in (two[0].tolist(), two[0].reshape(8, 15), torch.tensor(two[0], requires_grad=True)):
        np.testing.assert_allclose(model.predict(one, output="probabilities"), expected[:1], 1e-5)
    with pytest.raises(DataError, match="differ in length"):
        model.predict([[[1, 2], [3]]])
