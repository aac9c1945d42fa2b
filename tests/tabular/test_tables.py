import csv
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.errors import DataError
from stoker.io.tables import open_table


def cells(source, header=True):
    table = open_table(source, header)
    return {name: column.to_pylist() for name, column in table.read(table.names).items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", b"a,b\n007,x\n2,y\n"),
        ("t.CSV", b"\xef\xbb\xbfa,b\r\n007,x\r\n2,y"),
        ("t.csv", b'\n a , b\n\n"007",x\n  \n2,y\n\n'),
        ("t.tsv", b"a\tb\n007\tx\n2\ty\n"),
        ("t.csv.gz", gzip.compress(b"a,b\n007,x\n2,y\n", mtime=0)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert cells(tmp_path / name) == {"a": ["007", "2"], "b": ["x", "y"]}


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.text('a1 ,"\né', max_size=5)] * 2), max_size=6))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows):
    path, rows = tmp_path_factory.getbasetemp() / "written.csv", [*rows, ("last", "row")]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("a", "b"), *rows])
    written = [(a.strip(), b.strip()) for a, b in rows if (a + b).strip()]
    assert [(a.strip(), b.strip()) for a, b in zip(*cells(path).values(), strict=True)] == written


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"a,b\n", "no rows"),
        (b"a,b", "no rows"),
        (b"a,a\n1,2\n", "several columns named 'a'"),
        (b"a,b\n1,2\n3\n", "row 2: 1 cell"),
        (b"a,b\n1,2\n3,4,5\n", "row 2: 3 cells"),
        (b'a,b\n1,"x\n2,y\n', "never closed"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "UTF-8"),
    ],
)
def test_broken_files_are_explained(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        cells(tmp_path / "t.csv")


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz"])
def test_other_formats_are_explained(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK not a table")
    with pytest.raises(DataError, match=name):
        cells(tmp_path / name)


def test_files_without_a_header(tmp_path):
    (path := tmp_path / "t.csv").write_text("1,1\n")
    assert cells(path, False) == {"0": ["1"], "1": ["1"]}
    assert cells(path, ["a", "b"]) == {"a": ["1"], "b": ["1"]}
    with pytest.raises(DataError, match="2 columns, but 3"):
        cells(path, ["a", "b", "c"])


def test_tables_in_memory():
    columns = {"a": [1, 2], "b": ["x", None]}
    rows = [{"a": 1, "b": "x"}, {"a": 2}]
    frames = [
        pd.DataFrame(columns, index=[5, 3]).astype({"b": "category"}),
        pl.DataFrame(columns).cast({"b": pl.Categorical}),
    ]
    for source in (columns, rows, pd.DataFrame(columns), pl.DataFrame(columns), *frames):
        assert cells(source) == columns
    assert cells({"a": [1, "x"]}) == {"a": ["1", "x"]}
    assert cells({"a": pd.cut([1], [0, 2])}) == {"a": ["(0, 2]"]}
    assert cells({"a": 1, "b": "x"}) == {"a": [1], "b": ["x"]}


def test_columns_bind_by_name_in_any_case_unless_that_is_doubtful():
    table = open_table({"Sale Price": [1], "x": [2]})
    assert table.require(["x", "sale_price"]) == ["x", "Sale Price"]
    with pytest.raises(DataError, match="no column 'X'"):
        table.require(["x", "X"])


def test_chosen_rows_across_blocks(tmp_path):
    pd.DataFrame({"n": np.arange(150_000)}).to_parquet(path := tmp_path / "t.parquet")
    rows = np.array([0, 65_535, 65_536, 149_999])
    assert open_table(path).read(["n"], rows)["n"].to_pylist() == rows.tolist()


def test_a_held_table_is_not_read_again(tmp_path):
    path = tmp_path / "held.csv"
    path.write_text("a,b,c\n1,x,\n2,y,z\n")
    table = open_table(path)
    expected = table.read(["c", "a"])
    table.hold()
    path.unlink()
    assert open_table(table).read(["c", "a"]) == expected
