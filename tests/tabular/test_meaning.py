"""What a table's columns and target are taken to mean, and what predictions say of their rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from encoded_tables import encoded_tables
from sklearn import metrics
from support import cli

import stoker
from stoker.data.positive import positive_class
from stoker.errors import ConfigError, DataError
from stoker.io.keys import are_codes

N = 300
ROWS = np.arange(N)
SORTED = np.repeat(list("pqr"), [60, 100, 140])


def noise(seed=0, count=N):
    return np.random.default_rng(seed).normal(size=count)


def prepared(x, y, **data):
    table = pd.DataFrame({"x": x, "a": noise(9, len(y)), "y": y})
    return encoded_tables(train=table, target="y", **data)


def trained(table, data=None, **settings):
    table.to_csv("t.csv", index=False)
    config = {"task": "tabular", "data": {"train": "t.csv", "target": "y"} | (data or {})}
    config |= {"model": {"type": "mlp", "hidden": [16]}, "epochs": 2}
    return stoker.train(config | settings, verbose=0)


SOME = np.sort(np.random.default_rng(0).choice(3 * N, N, replace=False))
COUNTERS = {
    "from 0": ROWS,
    "from 1001": ROWS + 1001,
    "in steps": 500 + 10 * ROWS,
    "downwards": 7000 - ROWS,
    "rows deleted": SOME + 52_000,
    "floats": [f"{n}.0" for n in ROWS],
    "gaps": np.where(ROWS % 17, ROWS, np.nan),
}


@pytest.mark.parametrize("y", [SORTED, np.sort(noise()), noise()], ids=["classes", "sorted", "any"])
@pytest.mark.parametrize("name", COUNTERS)
def test_a_count_of_the_rows_is_no_input(name, y):
    assert [each.name for each in prepared(COUNTERS[name], y).encoder.quantities] == ["a"]


def test_a_count_is_found_shuffled_by_class_and_among_rows_without_a_target():
    order = np.random.default_rng(0).permutation(N)
    by_class = pd.Series(SORTED).groupby(SORTED).cumcount() + 1
    for x, y in [
        (order, SORTED[order]),
        (by_class, SORTED),
        (ROWS, np.where(ROWS % 3, SORTED, "")),
    ]:
        assert "count of the rows" in prepared(x, y).roles["x"]


@pytest.mark.parametrize("seed", range(10))
def test_measurements_are_not_taken_for_counts(seed):
    random = np.random.default_rng(seed)
    count, span = int(random.integers(12, 400)), int(10 ** random.uniform(1, 6))
    measured = random.integers(span, size=count)
    for x in (measured, np.sort(measured), np.arange(count) % 6, np.arange(count) / 10):
        assert prepared(x, noise(1, count)).roles["x"] == "number"


def test_a_sweep_has_two_readings_and_a_key_settles_it():
    heat = 300 + 5 * ROWS
    for y in (np.sin(heat / 200) + 0.1 * noise(), np.exp(-900 / heat) + heat / 900):
        with pytest.raises(DataError, match=r"'x' is evenly spaced.*data\.drop.*data\.types"):
            prepared(heat, y)
        assert prepared(heat, y, types={"x": "number"}).roles["x"] == "number"
        assert prepared(heat, y, features=["x", "a"]).roles["x"] == "number"


def test_a_toy_table_trains_with_notes():
    found = encoded_tables(train={"x": ROWS, "y": 2 * ROWS}, target="y")
    assert found.roles["x"] == "number"
    assert "'x' copies the target 'y'" in " ".join(found.notes)


AMOUNTS = (50 + 9 * noise()).round(2)
COPIES = {
    "equal": (AMOUNTS, AMOUNTS),
    "other units": ((AMOUNTS * 1.8 + 32).round(1), AMOUNTS),
    "rounded": (AMOUNTS.round(), AMOUNTS),
    "to fives": ((AMOUNTS / 5).round() * 5, AMOUNTS),
    "negated, with gaps": (np.where(ROWS % 5, -AMOUNTS, np.nan), AMOUNTS),
    "logarithm": (np.log(AMOUNTS), AMOUNTS),
    "reciprocal": (1240 / AMOUNTS, AMOUNTS),
    "numbered classes": (pd.factorize(SORTED)[0] * 7 % 3, SORTED),
    "renamed classes": (np.char.upper(SORTED), SORTED),
    "ticked": (np.where(SORTED == "p", "x", ""), SORTED == "p"),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_the_target_is_named(name):
    for given in ({}, {"features": ["x", "a"]}):
        notes = " ".join(prepared(*COPIES[name], **given).notes)
        assert "'x' copies the target 'y'" in notes and "data.drop" in notes


def test_strong_predictors_train():
    dose = ROWS % 10
    for x, y in [
        (AMOUNTS + 0.05 * noise(1), AMOUNTS),
        (dose, 10 * dose + 0.3 * noise()),
        (dose > 4, 100 * (dose > 4) + noise()),
        (np.abs(noise(1)).cumsum(), np.abs(noise(2)).cumsum()),
        (dose, dose > 4),
        (np.where(ROWS == 7, "q", SORTED), SORTED),
    ]:
        assert "copies" not in " ".join(prepared(x, y).notes)


def test_free_text_among_the_features_is_read_as_text():
    texts = [f"{['cracked', 'bent', 'whole'][n % 3]} at {n}" for n in ROWS]
    (text,) = prepared(texts, SORTED, features=["x", "a"]).encoder.texts
    assert {"bent", "cracked", "whole"} <= {*" ".join(text.terms).split()}


def test_a_rare_flag_is_kept_though_the_sample_missed_it(monkeypatch):
    monkeypatch.setattr("stoker.tasks.tabular.fitting._SAMPLE_ROWS", (20, 20))
    for row in (3, 150):
        assert prepared(row == ROWS, noise(), valid=None).roles["x"] == "number"


@pytest.mark.parametrize("seed", range(20))
def test_what_programs_write_for_numbers_is_never_codes(seed):
    random = np.random.default_rng(seed)
    numbers = [1.0, *(random.integers(-400, 400, 30) / 4).tolist()]
    formats = random.choice(["{}", "{:g}", "{:.2f}", "{:.3f}"], 2)
    assert not are_codes([form.format(number) for form in formats for number in numbers])
    assert not are_codes([f"{number:04}" for number in random.integers(20_000, size=30)])


@pytest.mark.parametrize(
    "codes", [["0117", "117", "230"], ["345.1", "345.10", "250.0", "250.00", "V10"]]
)
def test_codes_stay_apart(codes):
    which = np.random.default_rng(0).integers(len(codes), size=N)
    column = np.array(codes)[which]
    found = prepared(noise(), column)
    train = found.splits["train"]
    assert np.array(found.encoder.classes)[train.target].tolist() == column[train.rows].tolist()
    renamed = prepared(noise(), column, labels={codes[0]: "first"}).encoder.classes
    assert renamed == sorted(["first", *codes[1:]])

    encoder = prepared(column, noise()).encoder
    alone = [encoder.encode({"x": code, "a": 0}, False).codes[0, 0] for code in sorted(codes)]
    assert alone == list(range(1, len(codes) + 1))
    held = prepared(column, noise(), test={"where": {"x": [codes[0]]}}).splits["test"]
    assert held.rows.tolist() == np.flatnonzero(which == 0).tolist()


def test_one_number_in_two_spellings_is_one_value():
    column = ["1", "1.0", "2", "2.00", "0.5", "0.50"] * 50
    found = prepared(column, noise(), types={"x": "category"})
    assert found.encoder.categories[0].levels == ["0.5", "1", "2"]
    assert prepared(noise(), column, kind="multiclass").encoder.classes == ["0.5", "1", "2"]


@pytest.mark.parametrize(
    ("y", "kind"),
    [
        (ROWS % 9 == 0, "binary"),
        (np.random.default_rng(0).integers(10, size=100), "multiclass"),
        (ROWS % 3 + 1, "multiclass"),
        ((1000 * AMOUNTS).round(), "regression"),
        (AMOUNTS.round(), None),
        (np.random.default_rng(0).poisson(2, N), None),
        (ROWS % 5 + 1, None),
        (ROWS % 3 * 100 + 200, None),
        (["345.1", "345.10", "250.01", "401.9"] * 75, None),
    ],
)
def test_whole_numbers_are_asked_about_unless_they_are_plain(y, kind):
    x = noise(1, len(y))
    if kind is None:
        with pytest.raises(DataError, match=r"amounts or classes\. Set data\.kind"):
            prepared(x, y)
    else:
        assert prepared(x, y).encoder.target.kind == kind


def test_times_with_and_without_an_offset_are_not_mixed():
    aware = pd.Series(pd.date_range("2024-03-01", periods=N, freq="7h", tz="Asia/Tokyo"))
    naive = aware.dt.tz_localize(None)
    for one, other, has in ((aware, naive, "no"), (naive, aware, "an")):
        encoder = prepared(one, noise()).encoder
        for cells in (other, other.astype(str), other.dt.strftime("%d %b %Y %H:%M %z")):
            with pytest.raises(DataError, match=f"row 1, column 'x'.* has {has} offset"):
                encoder.encode({"x": cells, "a": noise()}, labelled=False)
        mixed = [*one.astype(str)[:200], *other.astype(str)[200:]]
        for data in ({}, {"drop": ["x"], "test": {"share": 0.2, "latest": "x"}}):
            with pytest.raises(DataError, match=f"row 20., column 'x'.* has {has} offset"):
                prepared(mixed, noise(), **data)
    encoder = prepared(aware, noise()).encoder
    same = (aware, aware.dt.tz_convert("UTC").astype(str), aware.map(pd.Timestamp.timestamp))
    first, *others = (encoder.encode({"x": x, "a": noise()}, False).numbers for x in same)
    assert all((each == first).all() for each in others)


@pytest.mark.parametrize("y", [noise(1), SORTED])
def test_unfamiliar_rows_are_flagged(y):
    alloys = np.random.default_rng(0).choice(["FeNi", "Fe2O3", "NiO", "AlNi", "Al2O3"], N)
    table = pd.DataFrame({"f": alloys, "kiln": ["gas", "arc"] * 150, "heat": AMOUNTS, "y": y})
    run = trained(table, folds=2, stack=False)[0].directory
    new = pd.DataFrame({"f": ["NiO", "NiTe", "NiO", "NiO"], "kiln": ["gas", "gas", "sun", "arc"]})
    new["heat"] = [AMOUNTS.max() + 1, 50, 50, 500]
    options = {} if y is SORTED else {"interval": 0.9}
    for model in (stoker.load(run), stoker.load(run.parent)):
        found = model.predict(new, **options)
        assert found.columns[-1] == "unfamiliar"
        assert [text.partition(":")[0] for text in found.unfamiliar] == ["", "f", "kiln", "heat"]
        assert all(map(str.__contains__, found.unfamiliar[1:], ["Te", "'sun'", "far outside"]))
        assert list(model.predict(new[:1], **options)) == list(found)[:-1]
    new.to_csv("new.csv", index=False)
    for suffix in ("csv", "npz", "parquet"):
        assert "3 of the 4 rows" in cli("predict", run, "new.csv", "-o", f"out.{suffix}").stderr
    assert np.load("out.npz")["unfamiliar"][0] == ""


@pytest.mark.parametrize(("loss", "named"), [(None, None), ("bce", None), ("bce", "pass")])
def test_binary_metrics_are_about_the_positive_class(loss, named):
    table = pd.DataFrame({"a": noise(), "y": np.where(noise() + noise(1) > 1, "fail", "pass")})
    settings = {"loss": loss, "epochs": 30, "metrics": ["f1", "recall", "average_precision"]}
    (result,) = trained(table, {"test": 0.3, "positive": named}, **settings)
    test, label = pd.read_csv(result.directory / "predictions/test.csv"), named or "fail"
    expected = {
        "f1": metrics.f1_score(test.y, test.prediction, pos_label=label),
        "recall": metrics.recall_score(test.y, test.prediction, pos_label=label),
        "average_precision": metrics.average_precision_score(
            test.y == label, test[f"probability_{label}"]
        ),
    }
    scores = stoker.load(result.directory).evaluate()
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ConfigError, match="the classes are 'fail', 'pass'"):
        prepared(table.a, table.y, positive="scrap")


def test_intervals_under_a_split_by_time_hold_the_latest_rows():
    days = pd.date_range("2022-01-01", periods=N)
    table = pd.DataFrame({"day": days, "a": noise(1), "y": noise() * np.exp(ROWS / 40)})
    (result,) = trained(table, {"test": {"share": 0.2, "latest": "day"}})
    late = table[240:]
    late.to_csv("late.csv", index=False)
    done = cli("predict", result.directory, "late.csv", "--interval", "0.9", "--json")
    bounds = pd.DataFrame(json.loads(done.stdout)["predictions"], late.index)
    assert late.y.between(bounds.lower, bounds.upper).mean() >= 0.9
    valid, test = (
        pd.read_csv(result.directory / f"predictions/{split}.csv") for split in ("valid", "test")
    )
    assert valid.row.tolist() == list(range(210, 240))
    early, later = (np.sort(abs(t.y - t.prediction))[n] for t, n in ((valid, 27), (test, 54)))
    assert np.allclose(bounds.upper - bounds.prediction, 2 * later - early)
    assert "60 test rows" in done.stderr and "errors grow with time" in done.stderr


def test_init_writes_its_guesses_down():
    table = pd.DataFrame({"S.No": ROWS + 1, "heat": 300 + 5 * ROWS, "a": noise(1)})
    table["made on"] = pd.date_range("2022-01-01", periods=N)
    for y, lines in [
        ((ROWS / 20 + 50 + noise()).round(), ["kind: regression", "types: {heat: number}"]),
        (np.where(noise() > 1, "fail", "pass"), ["positive: fail", "drop: [heat]"]),
    ]:
        table.assign(y=y).to_csv("t.csv", index=False)
        Path("t.yaml").unlink(missing_ok=True)
        cli("init", "tabular", "t.csv")
        text = Path("t.yaml").read_text()
        for line in (*lines, "id: S.No", '# test: {share: 0.1, latest: "made on"}'):
            assert f"\n  {line} " in text
        assert cli("check", "t.yaml", "--data").exit_code == 0


def test_the_minutes_of_a_smooth_curve_are_asked_about_and_a_drift_is_not():
    with pytest.raises(DataError, match="'x' is evenly spaced"):
        prepared(ROWS, np.exp(-ROWS / 80))
    for y in (ROWS / 10 + noise(), noise().cumsum(), np.repeat([1.5, 9.5, 4.5], 100) + noise()):
        (run,) = trained(pd.DataFrame({"x": ROWS, "a": noise(9), "y": y}), epochs=1)
        assert len(stoker.load(run.directory).predict({"a": [0.5]})) == 1


@pytest.mark.parametrize("no, yes", [("N", "Y"), ("neg", "pos"), ("F", "T"), ("y", "x")])
def test_short_words_for_yes_are_positive_beside_their_opposites(no, yes):
    counts = [9, 1] if yes == "x" else [1, 9]
    assert positive_class([no, yes], counts) == 1


def test_a_tuned_run_keeps_the_meaning_of_its_target():
    table = pd.DataFrame({"a": noise(), "y": np.where(ROWS < 60, "sick", "well")})
    (source,) = trained(table)
    table = pd.DataFrame({"a": noise(1), "y": np.where(ROWS < 240, "sick", "well")})
    (tuned,) = trained(table, weights=source.directory, name="tuned")
    valid = pd.read_csv(Path(tuned.directory, "predictions/valid.csv"))
    expected = metrics.f1_score(valid.y, valid.prediction, pos_label="sick", zero_division=0)
    assert tuned.metrics["valid"]["f1"] == pytest.approx(expected)
    assert json.loads(Path(tuned.directory, "run.json").read_text())["positive"] == "sick"

    (source,) = trained(table.assign(y=noise(2)), name="amounts")
    with pytest.raises(DataError, match="was regression for the starting weights"):
        trained(table.assign(a=noise(3), y=ROWS % 3), weights=source.directory, name="few")


def test_a_total_of_the_target_alone_is_found_in_a_long_table():
    table = pd.DataFrame({name: noise(seed, 21_000) for seed, name in enumerate("abcd")})
    table["y"] = (5 + noise(5, 21_000)).round(1)
    table.loc[len(table)] = [None] * 4 + [table.y.sum().round(1)]
    table.to_csv("long.csv", index=False)
    with pytest.raises(DataError, match=r"row 21001.*totals"):
        encoded_tables(train="long.csv", target="y")
