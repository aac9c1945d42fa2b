import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from stoker.config.experiments import Split
from stoker.data.splits import count_identical, split_rows
from stoker.errors import DataError

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def split(count, valid=None, test=None, seed=0, classes=None, **columns):
    return split_rows(
        count,
        valid=valid and Split(**valid),
        test=test and Split(**test),
        seed=seed,
        classes=classes,
        column=lambda name: np.asarray(columns[name]),
    )


@quick
@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.floats(0.05, 0.4), st.integers(0))
def test_shares_partition_the_rows_and_every_class_trains(members, share, seed):
    classes = np.repeat(np.arange(len(members) + 1), [*members, 40])
    count, held = len(classes), {"share": share}
    parts = split(count, held, held, seed, classes)
    assert sorted(np.concatenate(list(parts.values()))) == list(range(count))
    assert all((np.diff(rows) > 0).all() for rows in parts.values())
    assert set(classes[parts["train"]]) == set(classes)
    assert len(parts["test"]) == len(parts["valid"]) == round(count * share)
    assert (parts["test"] == split(count, None, held, seed, classes)["test"]).all()


def test_class_counts_are_those_of_scikit_learn():
    classes = np.repeat([0, 1, 2], [703, 251, 46])
    _, theirs = train_test_split(classes, test_size=0.2, stratify=classes, random_state=0)
    ours = classes[split(1000, test={"share": 0.2}, classes=classes)["test"]]
    assert np.bincount(ours).tolist() == np.bincount(theirs).tolist()


def test_the_seed_decides():
    first, again, other = (split(100, {"share": 0.2}, seed=s)["valid"].tolist() for s in (1, 1, 2))
    assert first == again != other


@quick
@given(st.lists(st.integers(1, 20), min_size=2, max_size=15), st.floats(0.05, 0.95), st.integers(0))
def test_groups_stay_whole_however_they_are_spelled(members, share, seed):
    groups = np.repeat(np.arange(len(members)), members)
    test = {"share": share, "by": "g"}
    parts = split(len(groups), test=test, seed=seed, g=groups)
    assert not set(groups[parts["train"]]) & set(groups[parts["test"]])
    spelled = np.array([f"{g}.0" for g in groups], dtype=object)
    assert (split(len(groups), test=test, seed=seed, g=spelled)["test"] == parts["test"]).all()


@pytest.mark.parametrize(("count", "whole"), [(20, True), (4, False)])
def test_a_plain_valid_share_follows_the_test_groups_where_there_are_enough(count, whole):
    groups = np.arange(400) % count
    parts = split(400, {"share": 0.1}, {"share": 0.25, "by": "g"}, g=groups)
    assert set(groups[parts["train"]]).isdisjoint(groups[parts["valid"]]) == whole


@quick
@given(st.lists(st.integers(0, 9), max_size=50), st.floats(0.05, 0.95))
def test_latest_never_cuts_a_tie(times, share):
    times = np.array([*times, 3, 4])
    parts = split(len(times), test={"share": share, "latest": "t"}, t=times)
    assert times[parts["train"]].max() < times[parts["test"]].min()


def test_latest_valid_comes_just_before_latest_test():
    held = {"share": 0.2, "latest": "t"}
    parts = split(10, held, held, t=np.datetime64("2024-01-10") - np.arange(10))
    assert (parts["test"].tolist(), parts["valid"].tolist()) == ([0, 1], [2, 3])


@pytest.mark.parametrize("values", [[1, 2, 3, 2], [1.0, 2.0, 3.0, 2.0], ["1", "2", "3", "2.0"]])
def test_where_matches_any_spelling(values):
    assert split(4, test={"where": {"s": [2]}}, s=values)["test"].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("test", "values", "message"),
    [
        ({"where": {"s": [1, 9]}}, [1, 2, 3], "no row has 9"),
        ({"where": {"s": [1]}}, [1, 1, 1], "none to train on"),
        ({"share": 0.3, "by": "s"}, [1, 1, 1], "more distinct values"),
        ({"share": 0.3, "latest": "s"}, [1, 1, 1], "more distinct values"),
        ({"share": 0.3, "latest": "s"}, [1, np.nan, 2], "gap"),
        ({"share": 0.3, "by": "s"}, ["a", None, "b"], "gap"),
    ],
)
def test_impossible_splits_are_explained(test, values, message):
    with pytest.raises(DataError, match=message):
        split(3, test=test, s=values)


def test_identical_samples_are_counted():
    hashes = {"train": [1, 2, 2], "valid": [2, 2, 9], "test": [9, 7]}
    counts = count_identical({name: np.array(h, np.uint64) for name, h in hashes.items()})
    assert counts == {("valid", "train"): 2, ("test", "valid"): 1}
