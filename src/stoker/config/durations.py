"""Lengths of training: `200 steps`, `2 epochs`, `10%` and, for checkpoints, `1 min`."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PlainValidator

from stoker.config.section import Wording, WrittenAs
from stoker.errors import ConfigError

Unit = Literal["steps", "epochs", "%", "s", "min", "h"]

_SPELLINGS: dict[Unit, str] = {
    "steps": "steps?",
    "epochs": "epochs?",
    "%": "%",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hours?",
}
_SECONDS = {"s": 1, "min": 60, "h": 3600}
_NUMBER = r"(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?"


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: Unit

    @property
    def seconds(self) -> float | None:
        """None unless this is a time."""
        return self.amount * _SECONDS[self.unit] if self.unit in _SECONDS else None

    def __str__(self) -> str:
        amount = int(self.amount) if self.amount.is_integer() else self.amount
        if self.unit == "%":
            return f"{amount}%"
        singular = amount == 1 and self.unit in ("steps", "epochs")
        return f"{amount} {self.unit[:-1] if singular else self.unit}"


@dataclass(frozen=True)
class Timeline:
    """The one place where durations become steps."""

    total_steps: int
    steps_per_epoch: int | None
    """None for a stream."""

    def steps(self, duration: Duration) -> int:
        if duration.unit == "steps":
            steps = duration.amount
        elif duration.unit == "%":
            steps = duration.amount * self.total_steps / 100
        elif self.steps_per_epoch is None:
            raise ConfigError(f"a stream has no epochs, so write '{duration}' in steps or as a %")
        else:
            steps = duration.amount * self.steps_per_epoch
        return max(round(steps), 1) if duration.amount else 0

    def epoch(self, step: int) -> float:
        """Epochs completed after this many steps. A stream stays at 0."""
        return step / self.steps_per_epoch if self.steps_per_epoch else 0.0


def parse_duration(value: Any, *, times: bool = False) -> Duration:
    text = str(value).strip().lower().replace("_", "")
    for unit, spelling in _SPELLINGS.items():
        if match := re.fullmatch(rf"({_NUMBER})\s*(?:{spelling})", text):
            duration = Duration(float(match[1]), unit)
            if duration.seconds is not None and not times:
                raise ValueError("a time would make the result depend on the machine. Use steps.")
            if unit == "steps" and not duration.amount.is_integer():
                raise ValueError(f"expected a whole number of steps, not {value!r}")
            if unit == "%" and duration.amount > 100:
                raise ValueError(f"expected at most 100% of the run, not {value!r}")
            return duration
    if text == "0":
        return Duration(0.0, "steps")
    if text.isdecimal():
        raise ValueError(f"{value} needs a unit: write '{value} steps' or '{value} epochs'")
    examples = "'200 steps', '2 epochs', '10%'" + (", '5 min'" if times else "")
    raise ValueError(f"expected a duration such as {examples}, not {value!r}")


def _positive(duration: Duration) -> Duration:
    if not duration.amount:
        raise ValueError("expected a duration above 0")
    return duration


def _time(value: Any) -> Duration:
    with suppress(ValueError):
        if (duration := parse_duration(value, times=True)).seconds:
            return duration
    raise ValueError(f"expected a time such as '90 min' or '2 h', not {value!r}")


def _text(noun: str, units: Iterable[Unit]) -> Any:
    spellings = "|".join(_SPELLINGS[unit] for unit in units)
    return Annotated[str, Wording(noun, rf"^[0-9._]+(e[+-]?[0-9]+)? *({spellings})$")]


_LENGTH = _text("duration", ("steps", "epochs", "%"))

Span = Annotated[
    Duration,
    PlainValidator(lambda value: parse_duration(value)),
    WrittenAs(_LENGTH | Literal[0]),
]
Period = Annotated[Span, AfterValidator(_positive), WrittenAs(_LENGTH)]
PeriodOrTime = Annotated[
    Duration,
    PlainValidator(lambda value: _positive(parse_duration(value, times=True))),
    WrittenAs(_text("duration or time", _SPELLINGS)),
]
Time = Annotated[Duration, PlainValidator(_time), WrittenAs(_text("time", ("s", "min", "h")))]
