from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from stoker.config.experiments import Split
from stoker.data.splits import Ties, count_identical, split_rows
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


RULES = [
    {"share": 0.25},
    {"share": 0.25, "by": "site"},
    {"share": 0.25, "latest": "day"},
    {"fold": 1, "folds": {"count": 3}},
    {"fold": 1, "folds": {"count": 3, "by": "site"}},
]


@quick
@given(st.sampled_from(RULES), st.booleans(), st.booleans(), st.integers(0, 2**32 - 1))
def test_no_split_parts_a_group_or_holds_out_what_was_trained_on(rule, by_class, tuned, seed):
    random = np.random.default_rng(seed)
    groups = np.sort(random.integers(0, 150, 300))
    day, site = groups + random.integers(0, 3, 300), (groups + (random.random(300) < 0.02)) // 4
    trained = (random.random(300) < 0.03) & tuned
    names = np.where(random.random(300) < 0.1, None, groups.astype(str))
    parts = split_rows(
        300,
        valid=Split(share=0.15),
        test=Split(**rule),
        seed=seed,
        classes=groups % 3 if by_class else None,
        column={"day": day, "site": site}.get,
        ties=Ties(names, None, trained),
    )
    for first, second in combinations(parts.values(), 2):
        assert not set(first) & set(second)
        assert not set(names[first]) & set(names[second]) - {None}
        assert "site" not in str(rule) or not set(site[first]) & set(site[second])
    assert not trained[parts["valid"]].any()
    assert not trained[parts["test"]].any()
    if "latest" in rule:
        assert day[parts["train"]].max() < day[parts["valid"]].max() < day[parts["test"]].max()
    else:
        assert sum(map(len, parts.values())) == 300
    assert tuned or 45 < len(parts["test"]) < 135


def test_valid_is_the_latest_of_what_a_split_by_time_leaves():
    parts = split(100, {"share": 0.1}, {"share": 0.2, "latest": "day"}, day=np.arange(100)[::-1])
    assert parts["valid"].tolist() == list(range(20, 30))


@pytest.mark.parametrize("rule", [{"share": 0.2, "latest": "day"}, {"where": {"day": [9]}}])
def test_a_stated_split_through_every_group_is_refused(rule):
    shops, days = np.divmod(np.arange(100), 10)
    with pytest.raises(DataError, match=r"some samples of '0'.*data\.drop"):
        split_rows(
            100,
            valid=None,
            test=Split(**rule),
            seed=0,
            classes=None,
            column={"day": days}.get,
            ties=Ties(shops),
        )


def test_codes_are_groups_of_their_own():
    codes = np.array(["0117", "117", "118"] * 4, object)
    assert split(12, None, {"where": {"code": ["0117"]}}, code=codes)["test"].tolist() == [
        0,
        3,
        6,
        9,
    ]


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%b %d, %Y", "%Y-%m-%d", "day %-j"])
def test_the_latest_of_texts_are_the_latest_in_time(form):
    days = pd.date_range("2023-01-01", periods=200).strftime(form).to_numpy(object)
    parts = split(200, None, {"share": 0.1, "latest": "day"}, day=days)
    assert parts["test"].tolist() == list(range(180, 200))
