import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.model_selection import TimeSeriesSplit
from support import cli, houses, write_config

import stoker
from stoker.config.experiments import Split
from stoker.data.splits import Ties, TooManyFolds, split_rows

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def folds(times, count, valid=None, groups=None):
    return [
        split_rows(
            len(times),
            valid=valid and Split(share=valid),
            test=Split(fold=fold, folds={"count": count, "latest": "day"}),
            seed=0,
            classes=None,
            column=lambda _: np.asarray(times),
            ties=Ties(groups),
        )
        for fold in range(count)
    ]


@quick
@given(st.integers(8, 200), st.integers(2, 7))
def test_without_ties_they_are_scikit_learns(rows, count):
    times = np.random.default_rng(rows).permutation(rows)
    theirs = TimeSeriesSplit(count).split(times)
    for own, (train, test) in zip(folds(times, count), theirs, strict=True):
        assert sorted(times[own["train"]]) == train.tolist()
        assert sorted(times[own["test"]]) == test.tolist()


@quick
@given(st.lists(st.integers(1, 12), min_size=12, max_size=30), st.integers(2, 4))
def test_no_cut_parts_a_day_and_validation_is_the_latest(sizes, count):
    days = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    assume(len(set(days[folds(days, count)[0]["train"]])) > 1)
    parts = folds(days, count, valid=0.2)
    for own in parts:
        train, valid, test = (days[own[name]] for name in ("train", "valid", "test"))
        assert train.max() < valid.min() <= valid.max() < test.min()
        assert len(train) + len(valid) + len(test) == (days <= test.max()).sum()
    tested = np.concatenate([own["test"] for own in parts])
    assert sorted(tested) == np.flatnonzero(days >= days[parts[0]["test"]].min()).tolist()


def test_a_group_is_as_late_as_its_last_row():
    groups = np.repeat(np.arange(40), 3)
    days = groups + np.tile([0, 1, 2], 40)
    for own in folds(days, 3, valid=0.2, groups=groups):
        assert sum(len(set(groups[rows])) for rows in own.values()) == len(
            set(groups[np.concatenate(list(own.values()))])
        )
        assert days[own["train"]].max() < days[own["test"]].max()


def test_validation_can_go_forward_before_a_test_by_time():
    valid = Split(fold=1, folds={"count": 3, "latest": "day"})
    test, days = Split(share=0.2, latest="day"), np.arange(100)
    parts = split_rows(100, valid=valid, test=test, seed=0, classes=None, column=lambda _: days)
    assert [(rows[0], rows[-1]) for rows in parts.values()] == [(0, 39), (40, 59), (80, 99)]


def test_too_few_days():
    with pytest.raises(TooManyFolds, match="3 forward folds need 4 different values of 'day'"):
        folds([1, 1, 2, 2, 3, 3], 3)


def test_an_experiment_tests_the_later_rows_and_predicts_with_its_last_fold():
    config = write_config(folds={"latest": "sold", "count": 3})
    days = pd.Timestamp("2020-11-20") + pd.to_timedelta(np.arange(120)[::-1], "D")
    table = houses().assign(sold=days.strftime("%d/%m/%Y"))  # out of order as text
    table.to_csv("houses.csv", index=False)
    results = stoker.train(config)
    oof = pd.read_csv("runs/houses/base/oof.csv")
    assert oof["row"].tolist() == list(range(90))
    assert oof["fold"].tolist() == [2] * 30 + [1] * 30 + [0] * 30
    valid = pd.read_csv(results[1].directory / "predictions/valid.csv")["row"]
    assert valid.tolist() == list(range(60, 60 + len(valid)))
    last = stoker.load(results[2].directory).predict(table, interval=0.8)
    assert (
        "30 test rows"
        in cli("predict", "houses", "houses.csv", "--ensemble", "--interval", 0.5).stderr
    )
    pd.testing.assert_frame_equal(stoker.load("houses/base").predict(table, interval=0.8), last)
    assert "goes only with `count`" in cli("check", config, "folds.by=street").stderr
