import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.errors import DataError
from stoker.io.tables import open_table
from stoker.io.tables.cells import Conventions, read_cells
from stoker.tasks.tabular.roles import infer_role
from stoker.tasks.tabular.starter import survey
from stoker.tasks.tabular.targets import find_target

NUMBERS = [str(n * 1.5) for n in range(40)]


def cells(values, name="x", missing=()):
    return read_cells(open_table({name: values}), [name], Conventions(missing))[0]


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("x", [*NUMBERS, " ", "?", "NA", "#N/A", "none"], "number"),
        ("x", ["True", "false"], "number"),
        ("year", list(range(1990, 2020)), "number"),
        ("paid", [10, 20, 30], "number"),
        ("PassengerId", [1, 2, 3], "id"),
        ("store_id", ["a", "b", "a"], "category"),
        ("x", ["0", "1", "2", "3", "4", "5+"] * 5, "category"),
        ("invoice id", [*map(str, range(30)), "C7"], "id"),
        ("x", ["None", "NA", "EU"] * 5, "category"),
        ("x", ["3*", "4*", "5*"] * 5, "category"),
        ("x", [f"{n % 30}{'ABC'[n % 3]}" for n in range(200)], "category"),
        ("x", ["36 months", "60 months"] * 5, "category"),
        ("x", ["10-19", "20-29", "30-39"] * 5, "category"),
        ("x", [f"person {n}" for n in range(40)], "text"),
        ("x", ["2024-01-05", "2024-02-05", "n/a"], "date"),
        ("x", ["NaCl", "Fe2O3", "SiO2", "GaAs", "Na"] * 2 + ["ZnO"], "formula"),
        ("x", ["", "n/a"], "empty"),
    ],
)
def test_roles(name, values, role):
    assert infer_role(cells(values, name)).role == role


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*NUMBERS, "oops"], r"row 41, column 'x': 'oops' .*data.missing.*data.types"),
        ([*NUMBERS, *["unknown"] * 100], "'unknown' is not a number"),
        ([*NUMBERS, "-inf"], "row 41.* is infinite"),
        ([*NUMBERS, "1,5"], "row 41.* a decimal comma, and other numbers for a decimal point"),
        (["1,200", "3,400"] * 9, "between thousands"),
        ([f"< {n}" for n in NUMBERS], "not a number"),
        ([f"{n} kg" for n in NUMBERS], "not a number"),
    ],
)
def test_spoiled_numbers_are_an_error_and_never_categories(values, message):
    assert infer_role(cells(values)).role == "number"
    with pytest.raises(DataError, match=message):
        cells(values).numbers()


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.floats(allow_infinity=False), min_size=1), st.sampled_from(["{}", " {:+.17e} "]))
def test_numbers_are_read_to_the_last_bit(values, spelling):
    texts = ["n/a" if np.isnan(value) else spelling.format(value) for value in values]
    np.testing.assert_array_equal(cells(texts).numbers(), values)


@pytest.mark.parametrize("values", [["1", "-999.0", "inf"], [1, -999, np.inf]])
def test_declared_gaps_match_text_and_numbers(values):
    numbers = cells(values, missing=["-999", "inf"]).numbers()
    np.testing.assert_array_equal(numbers, [1, np.nan, np.nan])


@pytest.mark.parametrize(
    ("values", "kind", "classes", "noted"),
    [
        (["yes", "no"], "binary", ["no", "yes"], False),
        (["TRUE", "FALSE"], "binary", [False, True], False),
        (["1.0", "0", "NA"], "binary", [0, 1], False),
        (["01", "02"], "binary", ["01", "02"], False),
        ([str(n % 12) for n in range(48)], "multiclass", list(range(12)), False),
        (["120", "250", "310"], "regression", [], False),
        (NUMBERS, "regression", [], False),
    ],
)
def test_kinds_of_target(values, kind, classes, noted):
    target, notes = find_target([cells(values)], "auto", {}, from_text=True)
    assert (target.kind, repr(target.classes), bool(notes)) == (kind, repr(classes), noted)


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        (["a", "a"], "auto", "only one class"),
        (["a", "b", "c"], "binary", "3 classes"),
        ([*NUMBERS, "oops"], "auto", "'oops' is not a number"),
        ([f"person {n}" for n in range(40)], "auto", "neither numbers nor a few classes"),
    ],
)
def test_unusable_targets(values, kind, message):
    with pytest.raises(DataError, match=message):
        find_target([cells(values)], kind, {}, from_text=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,label,x\n1,a,0.5\n2,a,0.7\n", ("label", "id", False)),
        ("39, a, no\n50, a, no\n", ("2", None, True)),
        ("0,0,no\n5,1,no\n", ("2", None, True)),
        ("age,2019,2020\n39,1,2\n50,3,4\n", ("2020", None, False)),
    ],
)
def test_survey(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text)
    found = survey(tmp_path / "t.csv")
    assert (found.target, found.id, found.headerless) == expected
