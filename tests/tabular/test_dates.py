from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.errors import DataError
from stoker.io.tables import open_table
from stoker.io.tables.cells import Conventions, read_cells
from stoker.io.tables.dates import read_seconds
from stoker.tasks.tabular.columns import Quantity

SPELLINGS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y/%m/%d %H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%m/%d/%y %I:%M:%S %p",
    "%d-%b-%Y %H:%M:%S",
    "%B %d, %Y %H:%M:%S",
    "%a, %d %b %Y %H:%M:%S GMT",
]


def cells(values):
    return read_cells(open_table({"when": values}), ["when"], Conventions())[0]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(0, 2**31), st.sampled_from(SPELLINGS))
def test_whatever_strftime_writes_is_read_back(second, spelling):
    second %= 1_893_456_000 if "%y" in spelling else 2**32  # from 2030, two digits are in doubt
    seconds = [second, 1_706_659_200]  # 31 January settles the order
    texts = [datetime.fromtimestamp(s, UTC).strftime(spelling) for s in seconds]
    assert read_seconds(cells(texts), None).tolist() == seconds


def test_offsets_and_gaps_agree_with_pandas():
    texts = ["2024-03-01T10:00:00+05:30", "2024-03-01 10:00:00.25-0800", None, "2024-03-01"]
    moments = pd.to_datetime(texts, utc=True, format="mixed")
    expected = (moments - pd.Timestamp(0, tz="UTC")) // pd.Timedelta("1ms") / 1000
    for values in (texts, moments.tz_convert("Asia/Tokyo")):
        np.testing.assert_array_equal(read_seconds(cells(values), None), expected)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/01/2024", "01/02/2024"], "row 2, column 'when': '01/02/2024' is ambiguous"),
        (["13/01/2024", "01/14/2024"], "is not a date with the"),
        (["2024-01-01", "2024-02-30"], "row 2.* is not a date"),
    ],
)
def test_doubtful_dates_are_refused(texts, message):
    with pytest.raises(DataError, match=message):
        read_seconds(cells(texts), None)


def test_the_order_found_in_training_serves_prediction():
    date = Quantity.fit(cells(["31/01/2024", "15/06/2024"]), "date")
    assert (date.encode(cells(["01/02/2024"])) == date.encode(cells(["2024-02-01"]))).all()


def test_only_cycles_that_vary_and_were_seen_whole_are_kept():
    date = Quantity.fit(cells(pd.date_range("2024-01-01", periods=60)), "date")
    assert list(dict(date.scalers)) == ["trend", "week sine", "week cosine"]


@pytest.mark.parametrize("hours", [6, 12])
def test_the_rounding_of_a_sine_is_not_taken_for_a_difference(hours):
    """That of noon is 1e-16, which an exported model does not reproduce."""
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        [0, 0, 12, 12, 24, 36, hours, 48 - hours], "h"
    )
    assert all(scaler.width > 0.1 for _, scaler in Quantity.fit(cells(days), "date").scalers)
