"""Rows that pandas computes from the others stop a table, and honest tables pass."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from stoker.errors import DataError
from stoker.io.tables import open_table

BLOCK = {"mean": "Keskiarvo", "std": "Hajonta", "min": "Pienin", "max": "Suurin", "count": "N"}


def samples(count=40, columns=4, seed=0):
    values = np.random.default_rng(seed).normal(10, 2, (count, columns))
    return pd.DataFrame(values).add_prefix("x")


def read(table):
    table = open_table(table)
    return len(table.read(table.names[-1:])[table.names[-1]])


def inserted(frame, rows, place):
    return pd.concat([frame[:place], rows, frame[place:]], ignore_index=True)


@pytest.mark.parametrize("place", [0, 13, 40])
@pytest.mark.parametrize("names", [["sum"], ["mean"], ["std"], ["min", "max"], [*BLOCK]])
def test_statistics_without_a_label_are_refused_anywhere(names, place):
    frame = samples()
    rows = "|".join(str(place + 1 + n) for n in range(len(names)))
    with pytest.raises(DataError, match=rf"row ({rows}), .* of 40 other rows"):
        read(inserted(frame, frame.agg(names), place).round(2))


def test_a_block_that_was_shuffled_in_is_found():
    frame = samples(100).round(2)
    with pytest.raises(DataError, match="other rows"):
        read(pd.concat([frame, frame.agg([*BLOCK]).round(2)]).sample(frac=1, random_state=0))


@pytest.mark.parametrize("name", ["t.csv", "german.csv", "t.xlsx", "t.parquet"])
def test_a_block_is_named_by_its_label_in_any_file(name):
    frame = samples(columns=2)
    block = frame.agg([*BLOCK]).round(1).assign(sample=[*BLOCK.values()])
    whole = inserted(frame.assign(sample=[f"S{n}" for n in range(40)]).round(3), block, 40)
    options = {"sep": ";", "decimal": ","} if name == "german.csv" else {}
    suffix = name.rpartition(".")[2].replace("xlsx", "excel")
    getattr(whole, f"to_{suffix}")(name, index=False, **options)
    with pytest.raises(DataError, match=r"row 4[1-5], column 'sample': '\w+' .* of 40 other"):
        read(name)


@pytest.mark.parametrize(("name", "size", "step"), [*product(["sum", "mean"], [3, 12], [1, -1])])
def test_subtotals_are_refused_below_and_above_their_groups(name, size, step):
    frame = samples(36, 2).round(2)
    groups = [
        part.assign(site=f"site {number}")
        for number, group in frame.groupby(frame.index // size)
        for part in [group, group.agg([name]).round(2)][::step]
    ]
    with pytest.raises(DataError, match=f"the {name} of {size} other rows"):
        read(pd.concat(groups))


@pytest.mark.parametrize("place", [0, 12_345, 30_000])
def test_a_long_file_is_checked_to_its_end(place):
    frame = samples(30_000).round(3)
    inserted(frame, frame.agg(["sum"]).round(), place).to_csv("t.csv", index=False)
    with pytest.raises(DataError, match=f"row {place + 1}, .* sum of 30,000"):
        read("t.csv")


@pytest.mark.parametrize("names", [["sum"], ["mean", "std"]])
def test_a_total_above_hides_no_statistics_below(names):
    frame = samples().round(2)
    with pytest.raises(DataError, match="of 40 other rows"):
        read(pd.concat([frame.agg(["sum"]), frame, frame.agg(names).round(2)]))


def honest_tables():
    frame, draw = samples().round(2), np.random.default_rng(1)
    corners = np.array([*product([-1, 1], repeat=5), [0] * 5])
    design = pd.DataFrame(corners * [25, 0.35, 7.5, 1.25, 110] + [175, 1.15, 32.5, 4.75, 630])
    yield design
    yield design.assign(y=design.sum(axis=1))
    yield pd.DataFrame([*np.eye(6), [1 / 6] * 6])  # a mixture's centroid
    yield pd.DataFrame(draw.permuted(np.tile([1, 2, 3], (12, 9)), axis=1).T).pipe(
        lambda runs: inserted(runs, runs.agg(["min"]), 0)
    )
    yield frame.assign(name=[*(f"Shell {n}" for n in range(39)), "Total"])
    yield inserted(frame, frame.agg(["max"]) + 0.5, 40)
    yield pd.concat([inserted(frame, frame.agg(["max"]) + 0.5, 40)] * 2)
    yield pd.DataFrame({"dose": 2.0 ** np.arange(30), "twice": 2.0 ** np.arange(1, 31)})
    yield pd.DataFrame({"n": range(41), "t": np.arange(41) * 0.37, "u": np.arange(41) ** 2})
    for cycle in ([3, 5, 8], [1, 2, 3], [0, 1, 1], [10, 20, 30, 60], [0.1, 0.5, 0.3]):
        yield pd.DataFrame({"level": cycle * 10, "next": np.multiply(cycle * 10, 7)})
    yield pd.DataFrame({"fibonacci": (1.618034 ** np.arange(1, 25) / 5**0.5).round()})
    yield pd.DataFrame({"x": [0, 0, 1, 1.6e-61, -1]})
    yield frame.cumsum()
    yield frame.expanding().mean()
    yield frame.cummax()
    for rows in ([7], [7, 20, 39]):
        gappy = frame.copy()
        gappy.iloc[rows, :3] = np.nan
        yield gappy.fillna(gappy.mean())
        yield gappy.fillna(gappy.median())


@pytest.mark.parametrize("frame", [*honest_tables()])
def test_honest_tables_pass(frame):
    assert read(frame) == len(frame)


def test_a_sample_may_be_called_total():
    draw = np.random.default_rng(0)
    for place in [0, 20, 39] * 15:
        frame = pd.DataFrame(draw.poisson([1, 4, 20], (40, 3))).assign(n=range(40), y=samples().x0)
        frame.insert(0, "name", ["Total" if n == place else f"S{n}" for n in range(40)])
        assert read(frame) == 40


def test_small_random_tables_pass():
    draw = np.random.default_rng(0)
    for _ in range(150):
        count = draw.choice([3, 4, 6, 10, 30])
        first = draw.normal(10, 1, count).round(draw.integers(3))
        columns = [first, first * 1.8 + 32, first.cumsum(), np.arange(count)]
        columns += [draw.poisson(mean, count) for mean in (0.2, 1, 20)]
        columns += [draw.lognormal(2, 2, count).round(1), draw.integers(1, 6, count)]
        assert read(pd.DataFrame(draw.permutation(columns)[: draw.integers(1, 9)].T)) == count
