"""Times of day and durations, however they are written and saved."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from encoded_tables import encoded_tables

from stoker.errors import DataError
from stoker.io.tables import open_table
from stoker.io.tables.cells import Conventions, read_cells
from stoker.io.tables.times import duration_unit, read_durations, read_times, time_unit
from stoker.tasks.tabular.roles import infer_role

HALF_PAST_TWO = 14.5 * 3600


def cells(values, name="x"):
    return read_cells(open_table({name: values}), [name], Conventions())[0]


def times(values):
    return read_times(column := cells(values), time_unit(column)).tolist()


def durations(values):
    return read_durations(column := cells(values), duration_unit(column)).tolist()


def test_spellings_of_a_time():
    spellings = ["14:30", "14:30:00.000", "2:30 PM", "02:30:00\u202fpm", "2.30 p.m.", "14h30"]
    spellings += ["14.30 Uhr", "14時30分", "午後2:30", "오후 2:30", "１４：３０", "14:30:00+02:00"]
    assert times(spellings) == [HALF_PAST_TWO] * len(spellings)
    assert times(["12:05 AM", "12 pm", "noon", "24:00"]) == [300, 43_200, 43_200, 86_400]
    for numbers in ([1430, 5], [14.5, 7], [14.5 / 24, 0.25], ["14.30", "7.05", "8.45", "9.10"]):
        assert times(numbers)[0] == HALF_PAST_TWO


def test_spellings_of_a_duration():
    spellings = ["1:30:00", "90 min", "1h 30m", "1h30", "1.5 hours", "1,5 Std.", "PT1H30M", "5400s"]
    spellings += ["1 hour and 30 minutes", "0 days 01:30:00", "0.01:30:00", "90:00.0", "1時間30分"]
    assert durations(spellings) == [5400] * len(spellings)
    assert durations(["-1:30:00", "-1.02:00:00", "27:00:00"]) == [-5400, -93_600, 97_200]
    assert durations(["59:30", "1:02:03"]) == [3570, 3723]
    assert durations(["1:23", "1:23.5"]) == [83, 83.5]
    for seconds in (-200_000.5, -1, 0, 59.25, 86_400, 1e7):
        span = pd.Timedelta(seconds=seconds)
        written = [str(span), str(span.to_pytimedelta())] + [span.isoformat()] * (seconds >= 0)
        assert durations(written) == [seconds] * len(written)


@pytest.mark.parametrize(
    ("read", "values", "message"),
    [
        (times, ["14:30", "25:10"], "row 2.*not a time of day"),
        (times, ["14:30", "13:00 PM"], "row 2.*not a time of day"),
        (times, [1430, 1475], "row 2.*not a time of day"),
        (durations, ["0:03:45", "3:45"], "row 2.*ambiguous"),
        (durations, ["90 min", "45"], "row 2.*has no unit"),
        (durations, ["90 min", "1,200 min"], "row 2.*not a duration"),
    ],
)
def test_doubt_gets_a_message(read, values, message):
    with pytest.raises(DataError, match=message):
        read(values)


def test_new_rows_are_read_as_training_was():
    assert read_durations(cells(["3:45"]), "m:ss") == [225]
    assert read_durations(cells(["03:45:00"]), "h:mm") == [13_500]
    with pytest.raises(DataError, match="has seconds, where training"):
        read_durations(cells(["0:03:45"]), "h:mm")


def test_roles():
    def role(values, name="x"):
        return infer_role(cells(values, name)).role

    clock = [f"{n % 24:02}:{n:02}" for n in range(30)]
    assert role(clock) == role(["8 am", "1 pm"] * 5) == "time"
    assert role(clock, "lap_time") == role([*clock, "31:00"]) == "duration"
    assert role([f"{n} min" for n in range(30)]) == role([f"{n}h" for n in range(23)]) == "duration"
    assert role(["1:10", "1:20", "1:50"] * 9) == role(["3 days", "5 days"] * 9) == "category"
    assert role(["08:00-10:00", "10:00-12:00"] * 9) == "category"
    assert role([f"1.{n}.10" for n in range(20, 50)] * 3) == "category"
    assert role([f"{n} m" for n in range(30)]) == "number"  # metres, which then stop at the unit


def test_every_format_gives_the_same_inputs():
    seconds = np.random.default_rng(0).integers(86_400, size=60)
    frame = pd.DataFrame({"took": pd.to_timedelta(3 * seconds, unit="s"), "y": seconds / 7})
    frame["at"] = [dt.time(s // 3600, s // 60 % 60, s % 60) for s in seconds]
    frame.loc[3, ["took", "at"]] = None
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [list(frame), *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]:
        book.active.append(row)
    book.save("t.xlsx")

    found = encoded_tables(train=frame, target="y")
    took, at = found.encoder.quantities
    assert (took.role, at.role) == ("duration", "time")
    assert took.ranges["seconds"][1] in 3 * seconds
    assert [*dict(at.scalers)] == ["clock", "day sine", "day cosine"]
    expected = found.encoder.encode(frame, labelled=False).numbers
    for path in ("t.csv", "t.parquet", "t.xlsx"):
        assert encoded_tables(train=path, target="y").encoder.quantities == [took, at]
        np.testing.assert_array_equal(found.encoder.encode(path, labelled=False).numbers, expected)
