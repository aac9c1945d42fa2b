"""Rows find their counterparts, or the reader says why they cannot."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from support import cli

from stoker.errors import DataError
from stoker.experiment.plan import resolve
from stoker.tasks.prepare import OpenData

NAMES = ["pear", "fig", "apple", "quince", "date", "cherry"]
ROWS = np.arange(6.0)[:, None] + [0.5, 0.25]  # both views of pair n are about n
KINDS = ["ice cream", "hot dog", "pie"] * 2


def read(first, second, data=None, **keys):
    """Each pair's number in both views, its target, and the notes."""
    section = {"train": {"views": {"a": first, "b": second}} | keys, "valid": None} | (data or {})
    config = resolve({"task": "retrieval", "data": section})
    prepared = OpenData(config).prepare(config.data)
    samples = prepared.splits["train"]
    numbers = [items.steps[:, 0].astype(int).tolist() for items in samples.origin.items.values()]
    return numbers, samples.data.fields[-1], " ".join(prepared.notes)


def table(name, rows=ROWS, order=slice(None), **columns):
    frame = pd.DataFrame(columns | {"x": rows[:, 0], "y": rows[:, 1]})
    frame.iloc[order].to_csv(name, index=False)
    return name


@pytest.fixture
def named():
    np.savez("named.npz", **dict(zip(NAMES, ROWS, strict=True)))
    Path("named").mkdir()
    with h5py.File("named.h5", "w") as file:
        for name, row in zip(NAMES, ROWS, strict=True):
            file[name] = row
            np.save(f"named/{name}.npy", row)
    Path("ids.txt").write_text("\n".join(NAMES))


def test_the_arrays_of_an_npz_file_come_as_they_were_saved(named):
    assert read("named.npz", ROWS)[0] == [[0, 1, 2, 3, 4, 5]] * 2


@pytest.mark.parametrize("source", ["named.h5", "named"])
def test_named_items_meet_plain_rows_only_through_keys(named, source):
    for keys in ({}, {"keys": np.arange(6)}):
        with pytest.raises(DataError, match=r"have names, such as 'apple'.*Give `keys`"):
            read(source, ROWS, **keys)
    assert read(source, ROWS, keys="ids.txt")[0] == [[0, 1, 2, 3, 4, 5]] * 2
    some = [3, 3, 1, 0]
    assert read(source, ROWS[some], keys=np.array(NAMES)[some])[0] == [some] * 2


def test_labels_follow_the_view_that_has_an_order(named):
    labels = np.array([0, 0, 0, 1, 1, 1])
    (first, second), target, _ = read("named.h5", table("b.csv", id=NAMES), labels=labels)
    assert first == second and target[:, -1].tolist() == labels[first].tolist()
    with pytest.raises(DataError, match="no order"):
        read("named.h5", "named", labels=labels)


def test_one_of_several_id_columns_is_not_guessed_at():
    first = table("a.csv", subject_id=[1, 1, 2, 2, 3, 3], id=NAMES)
    second = table("b.csv", order=[5, 3, 1, 0, 2, 4], id=NAMES)
    with pytest.raises(DataError, match="which of 'subject_id', 'id'"):
        read(first, second)
    assert read(first, second, keys={"a": "a.csv:id"})[0] == [[0, 1, 2, 3, 4, 5]] * 2


@pytest.mark.parametrize("column", ["kind", "subject_id"])
def test_a_category_makes_no_hits_unless_it_is_named_as_keys(column):
    first = table("a.csv", **{column: KINDS})
    _, target, notes = read(first, ROWS)
    assert target[:, 1].tolist() == [0, 1, 2, 3, 4, 5] and "each pair stands alone" in notes
    assert read(first, ROWS, keys=f"a.csv:{column}")[1][:, 1].tolist() == [1, 0, 2] * 2


def test_captions_with_ids_of_their_own_still_share_their_image():
    target = read(ROWS[[0, 0, 0, 1, 1, 1]], table("b.csv", id=NAMES))[1]
    assert target[:, 1].tolist() in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    "lines",
    [
        KINDS,
        ["big dog", "big cat", "old dog"] * 2,
        ["None", "Low", "Severe"] * 2,
        [f"{name}.jpg {label}" for name, label in zip(NAMES, "bacbac", strict=True)],
    ],
)
def test_a_label_may_be_any_text(lines):
    Path("labels.txt").write_text("\n".join(lines), newline="\r\n")
    assert read(ROWS, ROWS, labels="labels.txt")[1][:, -1].tolist() == [1, 0, 2] * 2


def test_data_in_which_everything_is_a_hit_is_refused():
    with pytest.raises(DataError, match="one item"):
        read(ROWS, np.ones((6, 2)))
    with pytest.raises(DataError, match="one class"):
        read(ROWS, ROWS, {"relevance": "class"}, labels=np.zeros(6))


def test_labels_that_never_repeat_still_leave_a_test_share():
    assert len(read(ROWS, ROWS, {"test": 0.5}, labels=np.arange(6))[1]) == 3


def test_videos_without_their_segments_are_not_searched_in_silence(plant, train):
    run = train(plant())
    text, video = (next(Path("planted").glob(f"{view}*.h5")) for view in ("text", "video"))
    assert "one part" in cli("predict", run.directory, text, "--gallery", video).stderr
    assert "one part" not in cli("predict", run.directory, text, "--gallery", "planted").stderr


def sides(first, second, **keys):
    """The rows of each split."""
    section = {"train": {"views": {"a": first, "b": second}} | keys, "valid": 0.3}
    config = resolve({"task": "retrieval", "data": section})
    return OpenData(config).prepare(config.data).preparation.splits["train"]


def test_codes_that_differ_in_a_zero_are_different_keys():
    codes = ["0117", "117", "20", "21", "22", "23"]
    first, second = table("a.csv", id=codes), table("b.csv", order=slice(None, None, -1), id=codes)
    numbers, target, _ = read(first, second)
    assert numbers == [[0, 1, 2, 3, 4, 5]] * 2 and len({*target[:, 1].tolist()}) == 6


@pytest.mark.parametrize("kind", ["few keys", "subjects", "few repeats"])
def test_related_pairs_stay_on_one_side(kind):
    first, second = np.random.default_rng(0).normal(size=(2, 100, 2))
    owners = np.r_[np.arange(85), np.arange(15)] if kind == "few repeats" else np.arange(100) // 10
    if kind == "subjects":
        found = sides(table("a.csv", first, subject_id=owners), second)
    else:
        found = sides(first[owners], second, **({"keys": owners} if kind == "few keys" else {}))
    assert {*found} == {0, 1} and not {*owners[found == 0]} & {*owners[found == 1]}


def test_a_copy_of_the_labels_is_no_feature_wherever_it_stands():
    kinds = [3, 4, 5] * 2
    pd.DataFrame({"x": ROWS[:, 0], "kind": kinds, "y": ROWS[:, 1]}).to_csv("a.csv", index=False)
    assert "Column 1 of a.csv is no feature" in read("a.csv", ROWS, labels=np.array(kinds))[
        2
    ].replace(f"{Path.cwd()}/", "")
