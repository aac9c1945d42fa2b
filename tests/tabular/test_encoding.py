import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from encoded_tables import encoded_tables
from sklearn.preprocessing import StandardScaler

from stoker.errors import DataError
from stoker.tasks.family import Infer, from_json, to_json
from stoker.tasks.tabular.data import Encoder


@pytest.fixture
def frame():
    random, count = np.random.default_rng(0), 120
    return pd.DataFrame(
        {
            "id": [f"{n:03}" for n in range(count)],
            "size": np.where(np.arange(count) % 9, random.normal(size=count), np.nan),
            "stamp": 1e9 + np.arange(count) / 100,
            "region": random.choice(["NA", "EU", "None", None], count),
            "floor": random.choice([1, 2, 3, np.nan], count),
            "new": random.random(count) < 0.5,
            "sold": pd.date_range("2023-01-01", periods=count, freq="5D"),
            "alloy": [f"Fe{n + 1}(NiO)2" for n in range(count)],
            "price": 1e9 + random.normal(size=count),
        }
    )


def prepared(train, target="price", **settings):
    return encoded_tables(train=train, target=target, **settings)


def assert_same(ours, theirs):
    for field in ("numbers", "codes", "target", "rows"):
        np.testing.assert_array_equal(getattr(ours, field), getattr(theirs, field))


def test_every_form_of_a_table_encodes_alike(frame, tmp_path):
    settings = {"id": "id", "types": {"floor": "category"}}
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    expected = prepared(frame, **settings)
    assert list(expected.roles.values()) == [
        *("id", "number", "number", "category", "category", "number", "date", "formula", "target")
    ]
    for source in (tmp_path / "t.csv", tmp_path / "t.parquet", pl.from_pandas(frame)):
        found = prepared(source, **settings)
        assert to_json(found.encoder) == to_json(expected.encoder)
        assert_same(found.splits["train"], expected.splits["train"])
    saved = json.dumps(to_json(expected.encoder), allow_nan=False, sort_keys=True)
    loaded, whole = from_json(Encoder, json.loads(saved)), expected.encoder.encode(frame, True)
    for source in (frame.iloc[:, ::-1].assign(extra=1), frame.to_dict("records")):
        assert_same(loaded.encode(source, True), whole)
    assert np.isfinite(whole.numbers).all()


def test_block_size_changes_nothing(frame, monkeypatch):
    expected = prepared(frame)
    monkeypatch.setattr("stoker.io.tables.typed.BLOCK_ROWS", 7)
    for name, encoded in prepared(frame).splits.items():
        assert_same(encoded, expected.splits[name])


def test_held_out_rows_leave_no_trace_in_the_encoder(frame):
    before = prepared(frame)
    frame.loc[before.splits["valid"].rows, ["size", "region", "price"]] = [1e6, "Mars", 0.0]
    assert to_json(prepared(frame).encoder) == to_json(before.encoder)


def test_targets_are_standardised_and_predictions_restored(frame, tmp_path):
    frame.to_csv(tmp_path / "t.csv", index=False)
    found = prepared(tmp_path / "t.csv", ["price", "size"], id="id")
    train = found.splits["train"]
    rows = frame.iloc[train.rows]
    expected = StandardScaler().fit_transform(rows[["price", "size"]])
    np.testing.assert_allclose(train.target, expected, atol=1e-5)
    valid = found.splits["valid"]
    table = found.encoder.frame(valid, Infer(lambda _: valid.truth), with_target=True)
    rows = frame.iloc[valid.rows]
    assert list(table) == ["id", "price", "size", "prediction_price", "prediction_size"]
    assert table["id"].tolist() == rows["id"].tolist()
    assert table["price"].tolist() == rows["price"].tolist()
    np.testing.assert_allclose(table["prediction_price"], rows["price"], rtol=0, atol=1e-5)


def test_large_offsets_keep_their_detail(frame):
    numbers = prepared(frame, features=["stamp"]).splits["train"].numbers
    assert (np.diff(numbers[:, 0]) > 0).all()


def test_unseen_categories_gaps_and_missing_columns(frame):
    encoder = prepared(frame, features=["size", "region"]).encoder
    rows = {"region": ["EU", "eu", "NA", "None", "", "Mars"], "size": [None, 1, 1, 1, 1, 1]}
    encoded = encoder.encode(rows, labelled=False)
    assert encoded.codes[:, 0].tolist() == [1, 1, 2, 3, 4, 0]
    assert encoded.numbers[0].tolist() == [0, 1]
    assert encoded.target is None
    with pytest.raises(DataError, match="no column 'size'"):
        encoder.encode({"region": ["EU"]}, labelled=False)


def test_class_predictions_keep_the_labels_type(frame):
    found = prepared(frame, "new")
    valid = found.splits["valid"]
    table = found.encoder.frame(valid, Infer(lambda _: np.eye(2)[valid.target]))
    assert list(table) == ["prediction", "probability_False", "probability_True"]
    assert table["prediction"].dtype == bool
    assert table["prediction"].tolist() == frame["new"][valid.rows].tolist()


def test_headerless_files_and_respelled_labels(tmp_path):
    (train := tmp_path / "a.csv").write_text("low, 1, a\nhigh, ?, b\nlow, 3, b\nhigh, 4, a\n" * 5)
    (test := tmp_path / "b.csv").write_text("high, 1, a\nlo, 2, b\n")
    (new := tmp_path / "c.csv").write_text("1, a\n2, b\n")
    with pytest.raises(DataError, match=r"data\.header"):
        prepared(train, "0")
    with pytest.raises(DataError, match=r"row 2.*'lo' is an unknown.*'high', 'low'.*labels"):
        prepared(train, "0", header=False, test=test)
    found = prepared(train, "0", header=False, test=test, labels={"lo": "low"})
    assert found.splits["test"].target.tolist() == [0, 1]
    assert (found.encoder.encode(new, False).numbers == found.splits["test"].numbers).all()


def test_notes_say_what_was_left_out_or_repeated(frame):
    frame = frame.assign(same=1, remark=[f"flat {n}" for n in range(len(frame))])
    frame.loc[[3, 119], "price"] = np.nan
    found = prepared(frame, valid=None, test=frame.tail(5))
    notes = "\n".join(found.notes)
    for part in (
        "2 of the 120 rows",
        "'id'",
        "'same'",
        "'remark'",
        "1 of its",
        "4 row(s) of test are also in train",
    ):
        assert part in notes
    assert len(found.splits["train"]) == 118


def test_splits_on_columns(frame):
    found = prepared(frame, test={"share": 0.1, "latest": "sold"}, valid={"where": {"floor": [2]}})
    assert found.splits["test"].rows.tolist() == list(range(108, 120))
    assert found.splits["valid"].rows.tolist() == frame[:108].query("floor == 2").index.tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "prize"}, "Did you mean 'price'"),
        ({"drop": ["nothing"]}, "no column 'nothing'"),
        ({"types": {"region": "number"}}, "is not a number"),
        ({"types": {"region": "formula"}}, "is not a chemical formula"),
    ],
)
def test_settings_that_do_not_fit_the_table(frame, settings, message):
    with pytest.raises(DataError, match=message):
        prepared(frame, **settings)


def test_a_row_of_totals_is_refused(frame):
    frame.loc[119, "price"] = frame["price"][:119].sum()
    with pytest.raises(DataError, match=r"row 120, column 'price'.* totals"):
        prepared(frame)


def test_a_large_table_is_fitted_on_a_sample_but_checked_throughout(frame, monkeypatch):
    monkeypatch.setattr("stoker.tasks.tabular.fitting._SAMPLE_ROWS", (50, 50))
    assert len(prepared(frame, valid=None).splits["train"]) == len(frame)
    for row in (1, 2, 3):
        spoiled = frame.astype({"size": object})
        spoiled.loc[row, "size"] = "large"
        with pytest.raises(DataError, match=f"row {row + 1}, column 'size'"):
            prepared(spoiled, valid=None)
