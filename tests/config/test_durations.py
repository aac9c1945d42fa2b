import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.config.durations import Duration, Timeline, parse_duration
from stoker.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("200 steps", 200),
        ("1 step", 1),
        ("1e2 steps", 100),
        ("2 epochs", 80),
        ("0.5 Epoch", 20),
        ("2epochs", 80),
        ("10%", 100),
        ("0.001 %", 1),
        (0, 0),
    ],
)
def test_durations_become_steps(text, steps):
    assert Timeline(1000, 40).steps(parse_duration(text)) == steps


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (5, "needs a unit"),
        ("1.5 steps", "whole number"),
        ("101%", "at most 100%"),
        ("-1 epochs", "expected a duration"),
        ("2 weeks", "expected a duration"),
        ("5 min", "depend on the machine"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        parse_duration(text)


def test_times():
    times = ["30 s", "1.5 min", "2 hours"]
    assert [parse_duration(text, times=True).seconds for text in times] == [30, 90, 7200]


def test_a_stream_has_no_epochs():
    with pytest.raises(ConfigError, match="no epochs"):
        Timeline(100, None).steps(parse_duration("1 epoch"))


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(1e-9, 100), st.sampled_from(["epochs", "%", "s", "min", "h"]))
def test_a_duration_is_read_back_as_written(amount, unit):
    assert parse_duration(str(Duration(amount, unit)), times=True) == Duration(amount, unit)
