"""Separators, encodings, titles and workbooks: the cells come out as they went in."""

import csv
import gzip
import io
from datetime import date, datetime

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.errors import DataError
from stoker.io.tables import open_table

CLEAN = "id,town,price\n007,Crème,1.5\n008,España,2\n009,Århus €,3\n"
CELLS = {
    "id": ["007", "008", "009"],
    "town": ["Crème", "España", "Århus €"],
    "price": ["1.5", "2", "3"],
}


def cells(source, header=True):
    table = open_table(source, header)
    columns = table.read([name for name in table.names if not name.startswith("Unnamed")])
    return {name: [cell.strip() for cell in values.to_pylist()] for name, values in columns.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_any_separator_in_any_encoding(saved, separator, encoding):
    content = CLEAN.replace(",", separator).replace("\n", "\r\n").encode(encoding)
    assert cells(saved(content, "t.txt")) == CELLS
    assert cells(saved(gzip.compress(content), "t.CSV.GZ")) == CELLS
    assert ("Windows-1252" in str(open_table("t.txt").notes)) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "text",
    [
        "Sales\n" + CLEAN,
        "Sales, 2024\n\n" + CLEAN,
        "Sales,2024\n" + CLEAN.replace(",", ";"),
        "For 1,5 years\n\n" + CLEAN.replace(",", "\t"),
        "North;South\n" + CLEAN,
        "Sales,,\n,,\n" + CLEAN,
        '"Sales\nof 2024",,\n' + CLEAN,
        "Exported,2024-01-31,\nBy,Kim,\n" + CLEAN,
        "# made by a, b, c, and d\n" + CLEAN,
        "Where,,Money\n" + CLEAN,
        "sep=,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\ufeffsep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", ",\n", 1),
        CLEAN.replace("\n", ",\n").replace("price,", "price"),
        CLEAN.replace("\n008", "\n,,\n \n008") + ",,\n,\n\n",
        CLEAN.replace("price\n", "price\n---,----,-\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",Crème", ', "Crème"').replace("town", ' "town"'),
    ],
)
def test_what_surrounds_a_table_is_no_part_of_it(saved, text):
    assert cells(saved(text)) == CELLS


@pytest.mark.parametrize("text", ["1.5 2 3\n4 5 6\n", "  1.5   2  3\n    4   5  6\n"])
def test_spaces_separate_in_plain_text(saved, text):
    assert cells(saved(text, "t.txt"), False) == {
        "0": ["1.5", "4"],
        "1": ["2", "5"],
        "2": ["3", "6"],
    }
    assert cells(saved('"a" "b"\n"Smith, Jo" 1\n"Li" 2\n', "t.txt"))["a"] == ["Smith, Jo", "Li"]
    assert cells(saved("a,b\nx y z,1\nu v w,2\n", "t.txt"))["a"] == ["x y z", "u v w"]


def test_what_is_skipped_is_said(saved):
    table = open_table(saved("Sales\n" + CLEAN + ",,\n"))
    table.read(["id"])
    assert "'Sales'" in table.notes[0]
    assert "no value: 1 of its rows, of which row 4" in table.notes[1]


@pytest.mark.parametrize(
    ("text", "header", "expected"),
    [
        (",x\n0,a\n1,b\n", True, {"x": ["a", "b"]}),
        ("a,b,\n1,2,remark\n3,4,\n", True, {"a": ["1", "3"], "b": ["2", "4"]}),
        ("Sales\nland,2023,2024\nx,1,2\n", True, {"land": ["x"], "2023": ["1"], "2024": ["2"]}),
        ("a,b\n,1\n,2\n", True, {"a": ["", ""], "b": ["1", "2"]}),
        ('x\n1\n""\n2\n', True, {"x": ["1", "", "2"]}),
        ('a, b\n1, "x, y"\n2, "z"\n', True, {"a": ["1", "2"], "b": ["x, y", "z"]}),
        ("x\n\n1\n\n\n2\n\n", True, {"x": ["", "1", "", "", "2"]}),
        ("x\r\r\n1\r\r\n2\r\r\n", True, {"x": ["1", "2"]}),
        ("x\n1,5\n2\n", True, {"x": ["1,5", "2"]}),
        ('a,b\n"Big" Jo,"x\ny, z"\n\n', True, {"a": ["Big Jo"], "b": ["x\ny, z"]}),
        ("how,n\nGood,1\nPoor,2\nGood,5\nAverage,4\n", True, None),
        ("how,n\n" + "Men,1\n" * 600 + "Total,2\n" * 4, True, None),
        ("how,n\nsum,1\nmean,2\nmax,3\nsum,4\n", True, None),
        ("1,,\n2,3,4\n", False, {"0": ["1", "2"], "1": ["", "3"], "2": ["", "4"]}),
        ("|remark\n1,2,3\n4,5,6\n", False, {"0": ["1", "4"], "1": ["2", "5"], "2": ["3", "6"]}),
        ("1,2,\n3,4,\n", ["a", "b"], {"a": ["1", "3"], "b": ["2", "4"]}),
    ],
)
def test_thin_rows_and_odd_headers_lose_nothing(saved, text, header, expected):
    found = cells(saved(text), header)
    assert found == expected if expected else len(found["n"]) == text.count("\n") - 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Sales\n\n" + CLEAN + "010,Ulm\n", r"row 4: 2 cells, where the table has 3 .*'010,Ulm'"),
        (CLEAN + "Source: a survey\n", "row 4: 1 cell.*remark"),
        ("x,y\n1,5,a\n2,5,b\n", "row 1: 3 cells.*numbers with a comma"),
        ('a,b\n1,"5 inch\n2,x\n3,"7 inch\n4,y\n', "line 2: .*never closed.*down to 4"),
        ('a,b\r"x,1\ry,2\r"z,3', "line 2: .*never closed"),
        ('a,b\n1,"x\n2,y', "line 2: .*never closed"),
        ("a,n,m\nx,1,2\ny,2,7\nTotal,3,9\n", "row 3, column 'a': 'Total'"),
        ("a;n;m\nx;1;2,5\ny;2;7\nz;2;1\nMean;1,7;3,5\n", "row 4, column 'a': 'Mean'"),
        ('a, b\n1, "x"\n2\n', "row 2: 1 cell"),
        (CLEAN + "Total,,6.5\n", "row 4, column 'id': 'Total' starts a row of totals"),
        (CLEAN + ",Summe:,6\n,,\n", "row 4, column 'town': 'Summe:'"),
        ("a,b, a\n1,2,3\n", "several columns named 'a': columns 1, 3"),
        ("Sales\na,b\n", "no rows"),
    ],
)
def test_faults_are_named(saved, text, message):
    with pytest.raises(DataError, match=message):
        cells(saved(text))


def test_a_header_under_a_full_row_is_pointed_at(saved):
    with pytest.raises(DataError, match=r"no column 'price'.*in row 1 below"):
        open_table(saved("Key,Where,Money\n" + CLEAN)).require(["price"])


def test_a_late_accent_is_read_or_named(saved, monkeypatch):
    monkeypatch.setattr("stoker.io.text.SAMPLE_BYTES", 100)
    text = "n,town\n" + "1,Ulm\n" * 5000 + "2,Köln\n"
    assert cells(saved(text))["town"][-1] == "Köln"
    with pytest.raises(DataError, match="row 5001, column 'town': this cell is not UTF-8"):
        cells(saved(text, encoding="cp1252"))


def test_cells_and_rows_may_be_long(saved):
    long = "word " * 300_000
    assert cells(saved(f"a,b\n1,x\n2,{long}\n"))["b"] == ["x", long.strip()]


COLUMNS = [
    st.integers(-5000, 5000).map(str),
    st.floats(-1e4, 1e4).map("{:.2f}".format),
    st.floats(-1e4, 1e4).map(lambda value: f"{value:.2f}".replace(".", ",")),
    st.dates().map(str),
    st.sampled_from(["yes", "no", "", "n/a"]),
    st.sampled_from(["Drama|War|Crime", "Comedy", "Action|Crime"]),
    st.sampled_from(["a;b;c", "d;e", "f"]),
    *map(st.just, ["1;2;3;4", "1|2|3|4", "[1, 2, 3]"]),
    st.sampled_from(["Smith, Jo", "O'Neil", 'the "Ox"', "two\nlines", "C:\\a\\b", "'s"]),
]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.data(), st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_whatever_a_spreadsheet_exports_is_read_back(tmp_path_factory, data, separator, quoting):
    kinds = data.draw(st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=5))
    rows = data.draw(st.lists(st.tuples(COLUMNS[0], *kinds), min_size=1, max_size=12))
    names = [f"column {n}" for n in range(len(kinds) + 1)]
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows(
        [names, *rows]
    )
    (path := tmp_path_factory.getbasetemp() / "exported.csv").write_bytes(text.getvalue().encode())
    assert cells(path) == dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text('a1,;"\n\r \t.#\\\0é', max_size=30) | st.binary(max_size=20), st.booleans())
def test_no_content_gives_a_traceback(tmp_path_factory, content, header):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        table = open_table(path, header)
        assert len({len(column) for column in table.read(table.names).values()}) == 1
    except DataError as error:
        assert "any.csv" in str(error)


def test_a_sheet_gives_what_its_cells_hold(workbook):
    rows = [
        ["Sales"],
        [],
        [None, "id", "n", "when", "new"],
        [None, "007", 1.234, datetime(2024, 1, 31, 12, 30), True],
        [],
        [None, 8, "#N/A", date(2024, 2, 1), None],
    ]
    assert cells(workbook(data=rows)) == {
        "id": ["007", "8"],
        "n": ["1.2340", ""],
        "when": ["2024-01-31 12:30:00", "2024-02-01"],
        "new": ["True", ""],
    }


def test_the_sheet_is_the_only_table_or_the_one_named(workbook):
    old, new = [["a", "b"], [1, 2]], [["a", "b"], [3, 4]]
    path = workbook(hidden=["old"], notes=[["Read me"]], empty=[], old=old, new=new)
    assert cells(path) == {"a": ["3"], "b": ["4"]}
    path = workbook(old=old, new=new)
    assert cells(f"{path}:NEW") == {"a": ["3"], "b": ["4"]}
    with pytest.raises(DataError, match=r"sheets 'old', 'new'.*'t\.xlsx:old'"):
        cells(path)
    with pytest.raises(DataError, match="no sheet 'newer', only 'old', 'new'"):
        cells(f"{path}:newer")


def test_a_merged_cell_is_the_value_of_each_of_its_rows():
    index = pd.MultiIndex.from_product([["north", "south"], ["a", "b", "c"]], names=["site", "run"])
    frame = pd.DataFrame({"y": [5, 1, 9, 2, 7, 7]}, index)
    frame.to_excel("t.xlsx", startrow=2, startcol=1)
    assert cells("t.xlsx") == frame.reset_index().astype(str).to_dict("list")


def test_moments_with_and_without_an_offset_stay_as_they_are():
    moments = [pd.Timestamp("2024-01-01 12:00", tz="Asia/Tokyo"), pd.Timestamp("2024-01-01 12:00")]
    assert cells({"when": moments}) == {"when": [str(moment) for moment in moments]}


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_tabs_without_quoting_lose_no_row_and_no_quote(tmp_path, end):
    texts = ['"Well, he said', "it is long", 'five"', '"This" and that', '"all"']
    lines = ["text\tlabel", *(f"{text}\tx" for text in texts)]
    (tmp_path / "texts.tsv").write_text(end.join(lines) + end, newline="")
    assert open_table(tmp_path / "texts.tsv").read(["text"])["text"].to_pylist() == texts
