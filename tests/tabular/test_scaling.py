import json

import numpy as np
import pytest

from stoker.tasks.tabular.columns import Scaler

rng = np.random.default_rng(0)
COLUMNS = {
    "normal": rng.normal(5, 3, 1000),
    "offset": 1e9 + rng.normal(0, 1e-2, 1000),
    "tiny": rng.normal(0, 1e-12, 1000),
    "heavy tails": rng.standard_cauchy(1000),
    "mostly zero": np.where(rng.random(1000) < 0.9, 0, rng.lognormal(8, 1, 1000)),
    "sampled": rng.lognormal(0, 2, 300_000),
}
each_column = pytest.mark.parametrize("values", COLUMNS.values(), ids=COLUMNS)


@each_column
def test_a_column_is_standardised_and_its_tails_are_tamed(values):
    scaled = Scaler.fit(values)(values)
    assert scaled.dtype == np.float32
    assert scaled.mean() == pytest.approx(0, abs=0.02)
    assert scaled.std() == pytest.approx(1, abs=0.02)
    assert np.abs(scaled).max() < 12


@each_column
def test_order_survives_beyond_the_training_range(values):
    span = np.ptp(values)
    wider = np.linspace(values.min() - 10 * span, values.max() + 10 * span, 500)
    assert np.all(np.diff(Scaler.fit(values)(wider)) > 0)


@each_column
def test_fitting_is_repeatable_and_survives_json(values):
    saved = json.dumps(vars(Scaler.fit(values)), allow_nan=False)
    assert Scaler(**json.loads(saved)) == Scaler.fit(values)


def test_one_wild_value_does_not_flatten_the_rest():
    values = COLUMNS["normal"]
    assert Scaler.fit(np.append(values, 1e12))(values).std() > 0.5


@pytest.mark.parametrize("length", [2, 100, 1_000_000])
def test_a_flag_stays_one_apart_however_rare(length):
    values = np.full(length, 3.0)
    values[1] = 10
    off, on = Scaler.fit(values)(np.array([3.0, 10.0]))
    assert on - off == pytest.approx(1)


def test_a_constant_column_becomes_zero():
    values = np.full(10, 0.1)
    assert not Scaler.fit(values)(values).any()


def test_a_gap_stays_a_gap():
    scaled = Scaler.fit(COLUMNS["normal"])(np.array([1.0, np.nan]))
    assert np.isnan(scaled).tolist() == [False, True]


def test_a_value_that_overflows_when_shifted_is_one_more_outlier():
    values = np.append(COLUMNS["tiny"], -1.797e308)
    scaled = Scaler.fit(values)(values)
    assert scaled.argmin() == len(values) - 1
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=1e-4)
