"""Numbers, dates and labels in their many spellings, in training and in prediction."""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from encoded_tables import encoded_tables
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, houses, write_config

import stoker
from stoker.errors import DataError
from stoker.io.tables import open_table
from stoker.io.tables.cells import Conventions, read_cells
from stoker.io.tables.dates import read_seconds
from stoker.tasks.family import from_json, to_json
from stoker.tasks.tabular.data import Encoder
from stoker.tasks.tabular.roles import infer_role

NUMBERS = [str(n * 1.5) for n in range(40)]
JANUARY_31 = 1_706_659_200


def column(source, name="x", **conventions):
    table = open_table({name: source} if isinstance(source, list) else source)
    return read_cells(table, [name], Conventions(**conventions))[0]


def trained(xs, ys=None, name="x", **settings):
    """As it comes back from inputs.json."""
    ys = ys or [n + 0.5 for n in range(len(xs))]
    found = encoded_tables(train={name: xs, "y": ys}, target="y", valid=None, **settings)
    return from_json(Encoder, json.loads(json.dumps(to_json(found.encoder)))), found.notes


def inputs(encoder, xs):
    return encoder.encode({"x": xs}, labelled=False).numbers.tolist()


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1,5", "1.234", "-2,5E-1", "n/a"], [1.5, 1234, -0.25, np.nan]),
        (["1,234", "1,234,567"], [1234, 1_234_567]),
        (["1.234", "1.234.567"], [1234, 1_234_567]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1 234", "1\u202f234,5", "12\xa0000"], [1234, 1234.5, 12_000]),
        (["1'234.50", "12,34,567"], [1234.5, 1_234_567]),
        (["(1,200.50)", "5-", "−3", "+4"], [-1200.5, -5, -3, 4]),
        (["$1,200.50", "-$3", "($4)", "$ (5)", "6"], [1200.5, -3, -4, -5, 6]),
        (["1.200,50 €", "3 €"], [1200.5, 3]),
        (["12.3%", "-5 %", "0", "#NUM!"], [0.123, -0.05, 0, np.nan]),
        ([1.234, "7.5"], [1.234, 7.5]),
        (["WAHR", "FAUX", "True", "#N/D", "k.A.", "\\N"], [1, 0, 1, np.nan, np.nan, np.nan]),
    ],
)
def test_numbers(texts, values):
    assert infer_role(column(texts)).role == "number"
    np.testing.assert_array_equal(column(texts).numbers(), values)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=8),
    st.sampled_from(["", ",", " ", "'"]),
    st.sampled_from([0, 1, 2, 3, 4]),
    st.booleans(),
    st.sampled_from(["{}", "${}", "{} €"]),
)
def test_a_number_is_read_right_or_called_ambiguous(wholes, between, digits, comma, frame):
    values = [whole / 10**digits for whole in wholes]
    texts = [frame.format(f"{value:,.{digits}f}".replace(",", between)) for value in values]
    texts = [text.translate(str.maketrans(",.", ".,")) for text in texts] if comma else texts
    table = open_table({"x": texts})
    table.doubts_points = True
    try:
        assert column(table).numbers().tolist() == values
    except DataError as error:
        assert "ambiguous" in str(error)
        assert digits in (0, 3)
        assert column(table, decimal="," if comma else ".").numbers().tolist() == values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x;z\n1.200;0,5\n3.400;2\n", [1200, 3400]),
        ("x;z\n1,200;0,5\n3,400;2\n", [1.2, 3.4]),
        ("x;z\n1.200;0.5\n3.400;2\n", [1.2, 3.4]),
        ('x,z\n"1,200",0.5\n"3,400",2\n', [1200, 3400]),
        ('x,z,w\n"1,200","0,5","2,25"\n', [1.2]),
        ("x,z\n1.200,1\n3.400,2\n", [1.2, 3.4]),
        ("x;z\n1.200;1\n3.400;2\n", None),
        ("x\tz\n1.200\t1\n950\t2\n", None),
        ('x,z\n"1,200",1\n"3,400",2\n', None),
        ('x,z\n1.200,"1,2"\n3.400,2\n', None),
        ("x;z;w\n1,200;0,5;0.5\n", None),
    ],
)
def test_other_columns_settle_a_doubtful_one(saved, text, values):
    if values:
        assert column(saved(text)).numbers().tolist() == values
        return
    with pytest.raises(DataError, match=r"row 1, column 'x': '1.200' is ambiguous.*data\.decimal"):
        column(saved(text)).numbers()


def test_one_late_cell_settles_every_block(monkeypatch):
    monkeypatch.setattr("stoker.io.tables.typed.BLOCK_ROWS", 2)
    numbers, _ = trained(NUMBERS)
    assert inputs(numbers, ["1,200"] * 5 + ["0,5"]) == inputs(numbers, [1.2] * 5 + [0.5])
    dates, _ = trained(["31/01/2024", "15/06/2024"])
    expected = inputs(dates, ["2024-01-02"] * 5 + ["2024-01-13"])
    assert inputs(dates, ["01/02/2024"] * 5 + ["01/13/2024"]) == expected


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["12%", "13"], "row 2.* no per cent sign, where the column has a per cent sign"),
        (["$12", "€13"], "row 2.* the currency €, where the column has the currency \\$"),
        ([1.234, "1,5"], "row 2.*'1,5' is written for a decimal comma"),
        (["kg", *NUMBERS], "row 1.*row of units"),
        (NUMBERS + [f"<0.{n}" for n in range(1, 9)], "row 41.* not a number"),
        (NUMBERS + [f"about {n}" for n in range(9)], "row 41.* not a number"),
        ([f'="{n}"' for n in NUMBERS] * 3, "row 1.* not a number"),
        ([f"{n} {'kg' if n % 2 else 'g'}" for n in range(30)] * 3, "row 1.* not a number"),
    ],
)
def test_spoiled_numbers_are_named_and_never_categories(texts, message):
    with pytest.raises(DataError, match=message):
        trained(texts)


def test_prediction_may_spell_numbers_otherwise_but_not_change_their_unit():
    plain, _ = trained(["1,5", "2,5", "1.000"])
    assert inputs(plain, ["1,000.0", "$2.5"]) == inputs(plain, [1000, 2.5])
    with pytest.raises(DataError, match="ambiguous"):
        inputs(plain, ["1,000"])
    with pytest.raises(DataError, match="a per cent sign, where training had no"):
        inputs(plain, ["12%"])
    shares, _ = trained(["10%", "20%"])
    with pytest.raises(DataError, match="no per cent sign, where training had a"):
        inputs(shares, [12])
    told, _ = trained(["1,500", "2,500"], decimal=",")
    assert inputs(told, ["1,500"]) == inputs(told, [1.5])


def test_an_assumed_mark_must_agree_with_the_config_and_with_training(saved):
    assert column(saved("x\tz\n1.200\t1\n3.400\t2\n"), decimal=",").numbers().tolist() == [
        1200,
        3400,
    ]
    incomes, _ = trained([n * 1000 for n in range(40)])
    with pytest.raises(DataError, match=r"row 2.*'12\.500' is ambiguous: read with decimals"):
        inputs(incomes, ["", "12.500"])
    assert inputs(incomes, ["12.5000"]) == inputs(incomes, [12.5])
    rates, _ = trained(["1.234", "1.500", "1.750"])
    assert inputs(rates, ["950.125"]) == inputs(rates, [950.125])
    with pytest.raises(DataError, match="ambiguous: read in thousands"):
        inputs(trained(["1,5", "2,5"], decimal=",")[0], ["1.250"])


@pytest.mark.parametrize("word", ["NA", "null", "None"])
def test_a_word_for_a_gap_trains_the_same_categories_as_a_gap(word):
    worded, blank = (trained(["C", "S", gap] * 5)[0] for gap in (word, ""))
    assert worded.categories == blank.categories
    assert worded.encode({"x": [word, ""]}, False).codes[:, 0].tolist() == [3, 3]
    assert trained(["C", word, ""] * 5)[0].categories[0].levels == ["C", word, None]


def test_codes_that_could_be_numbers_or_dates():
    seats = ["1E1", "10E0", "2E3", "12B"]
    assert trained(seats * 5)[0].categories[0].levels == sorted(seats)
    assert trained(NUMBERS, ["1E5", "2E3"] * 20)[0].classes == ["1E5", "2E3"]
    for ids in ([f"{n}E{n * 30}" for n in range(40)], [str(10**18 + n) for n in range(40)]):
        assert infer_role(column(ids, "id")).role == "id"
    seasons = [f"{2000 + n}-{n + 1:02}" for n in range(14)]
    assert infer_role(column(seasons * 2)).role == "category"


def test_a_year_of_two_digits_that_may_be_in_either_century():
    with pytest.raises(DataError, match=r"row 2.*'01\.10\.57' is ambiguous.* 1957 or 2057"):
        trained(["11.07.96", "01.10.57"])


def test_other_columns_show_the_order_of_a_date(saved):
    path = saved("x,end\n01/02/2024,29/02/2024\n")
    assert read_seconds(column(path), None).tolist() == [JANUARY_31 + 86_400]
    with pytest.raises(DataError, match="ambiguous"):
        read_seconds(column(saved("x,end\n01/02/2024,29.02.2024\n")), None)


def test_gaps_that_training_did_not_see_are_noted():
    encoder, _ = trained(NUMBERS)
    assert "'x' of The table has gaps" in encoder.encode({"x": ["", "1"]}, False).notes[0]


def test_a_target_in_per_cent_is_a_fraction():
    encoder, notes = trained(NUMBERS, [f"{n}%" for n in NUMBERS])
    assert encoder.target.mean == pytest.approx([0.2925])
    assert "0.12 for 12%" in notes[0]


@pytest.mark.parametrize(
    "text",
    [
        *("31.01.24", "31. 1. 2024", "31JAN2024", "31. Januar 2024", "31 janv. 2024"),
        *("2024年1月31日", "1/31/2024 12:00\u202fAM", "31.01.2024 00:00:00,0", "20240131"),
        *("Mi., 31.01.2024", "Mittwoch, 31. Januar 2024", "mer. 31 janv. 2024"),
        *("45322", "45322,0", "1706659200", "1706659200000"),
    ],
)
def test_dates(text):
    assert read_seconds(column([text, "n/a"]), None)[0] == JANUARY_31
    assert infer_role(column([text, text], "Sale date")).role == "date"


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.dates(date(1970, 1, 1), date(2029, 12, 31)), min_size=1, max_size=3),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%d.%m.%Y", "%m/%d/%y", "%d%b%Y"]),
)
def test_a_date_is_read_right_or_called_ambiguous(days, spelling):
    texts = [day.strftime(spelling) for day in days]
    seconds = [(day - date(1970, 1, 1)) / timedelta(seconds=1) for day in days]
    try:
        assert read_seconds(column(texts), None).tolist() == seconds
    except DataError as error:
        assert "ambiguous" in str(error)
        assert read_seconds(column(texts, day_first=spelling[1] == "d"), None).tolist() == seconds


def test_serials_are_dates_only_where_something_says_so():
    serials = [45322, 45400, 45000]
    assert infer_role(column(serials, "income")).role == "number"
    assert infer_role(column(serials, "updates")).role == "number"
    assert infer_role(column([2019, 2020], "date")).role == "number"
    assert infer_role(column([*serials, "31/01/2024"], "sold")).role == "date"
    encoder, _ = trained(["2024-01-31", "2024-06-15"])
    assert inputs(encoder, [45322.5]) == inputs(encoder, ["2024-01-31 12:00"])
    with pytest.raises(DataError, match="2024 is not a date"):
        inputs(encoder, [2024])


def test_an_order_is_taken_from_training_only_for_the_same_spelling_and_with_a_note():
    slashes, _ = trained(["01/31/2024", "06/15/2024"])
    assert "month first, as in training" in slashes.encode({"x": ["01/02/2024"]}, False).notes[0]
    points, _ = trained(["31.01.2024", "15.06.2024"])
    assert inputs(points, ["01.02.2024"]) == inputs(points, ["2024-02-01"])
    for encoder, text in ((points, "01/02/2024"), (slashes, "01.02.2024")):
        with pytest.raises(DataError, match="ambiguous"):
            inputs(encoder, [text])
    with pytest.raises(DataError, match="a year of four digits"):
        trained(["24-01-31", "24-02-15"] * 3)


def test_a_rare_spelling_of_a_label_is_that_label():
    encoder, notes = trained(NUMBERS, ["Yes"] * 19 + ["YES", "no."] + ["No"] * 19)
    assert encoder.classes == ["No", "Yes"]
    assert "'YES' is read as 'Yes'" in " ".join(notes)
    assert encoder.encode({"x": [1, 2], "y": ["yes", "NO"]}, True).target.tolist() == [1, 0]


def test_two_common_spellings_of_a_label_need_a_decision():
    labels = ["AA"] * 20 + ["Aa"] * 15 + ["aa"] * 5
    with pytest.raises(DataError, match=r"row 36, column 'y': 'aa' may be .*data\.labels"):
        trained(NUMBERS, labels)
    assert trained(NUMBERS, labels, kind="multiclass")[0].classes == ["AA", "Aa", "aa"]


@pytest.mark.parametrize("spelled", [["1.0", "0.0"], ["1,0", "0,0"], [" 1", "0"]])
def test_labels_that_are_numbers_match_by_value(saved, spelled):
    path = saved("x;y\n" + "".join(f"{n};{spelled[n % 2]}\n" for n in range(40)))
    encoder = encoded_tables(train=path, target="y").encoder
    assert repr(encoder.classes) == "[0, 1]"
    assert encoder.encode({"x": [1, 2], "y": ["1", "0"]}, True).target.tolist() == [1, 0]


def test_categories_forgive_typography():
    encoder, notes = trained(["men's wear"] * 20 + ["Men’s\xa0wear"] + ["AA", "Aa"] * 5)
    assert encoder.categories[0].levels == ["AA", "Aa", "men's wear"]
    assert [note.rpartition(" as ")[2] for note in notes] == ["different values.", "one value."]
    assert encoder.encode({"x": ["MEN'S WEAR.", "aa"]}, False).codes[:, 0].tolist() == [3, 0]


def test_ids_and_codes_are_told_from_amounts():
    table = {"PASSENGERID": range(1, 41), "x": NUMBERS, "y": [0, 1] * 20}
    assert "left out" in encoded_tables(train=table, target="y").roles["PASSENGERID"]
    assert infer_role(column(list(range(100, 3000, 100)), "paid")).role == "number"
    assert "leading zeros" in infer_role(column(["01067", "80331"], "zip")).remark


@pytest.mark.parametrize("ys", [[n + 0.5 for n in range(39)], [0, 1, 1] * 13])
def test_a_total_without_a_label_is_refused(ys):
    with pytest.raises(DataError, match=r"row 40, column 'y'.* sum of 39 other rows"):
        trained(NUMBERS, [*ys, sum(ys)])
    with pytest.raises(DataError, match="sum of 39 other rows"):
        trained(NUMBERS[1:], ys)[0].encode({"x": NUMBERS, "y": [*ys, sum(ys)]}, labelled=True)


def test_a_sum_by_chance_is_data():
    assert trained(NUMBERS, [0] * 38 + [1, 1])[0].classes == [0, 1]
    assert trained(NUMBERS, [-1, 1] * 19 + [1, 1])[0].classes == [-1, 1]


@pytest.mark.parametrize("value", [-1.0, 2.0])
def test_float_targets_outside_0_to_1_are_refused_by_bce(value):
    targets = torch.tensor([0.0, 0.5, 1.0, value])
    with pytest.raises(DataError, match="bce takes targets from 0 to 1"):
        stoker.Trainer(torch.nn.Linear(2, 1), loss="bce", epochs=1).fit((torch.ones(4, 2), targets))


def test_a_german_export_and_a_workbook_train_and_predict_as_the_clean_file(saved):
    table = houses()
    text = table.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    saved("Häuser\r\n\r\n" + text, "häuser.csv", "cp1252")
    with pd.ExcelWriter("book.xlsx") as book:
        table.to_excel(book, sheet_name="all", index=False)
        table[:60].to_excel(book, sheet_name="some", index=False)
    predictions, runs = set(), []
    for source in ("houses.csv", "häuser.csv", "book.xlsx:all", "book.xlsx:some"):
        (result,) = stoker.train(write_config(data={"train": source}))
        runs.append(result.directory)
        for new in ("houses.csv", "häuser.csv", "book.xlsx:all") * (source != "book.xlsx:some"):
            predictions.add(cli("predict", result.directory, new).stdout)
    assert len(predictions) == 1
    assert predictions.pop().startswith("id,prediction\n0000,")
    assert len(set(map(Path, runs))) == 4
