"""The `optimizer`, `optimizers` and `schedule` sections."""

import ast
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field

from stoker.config.components import Component, NoOptions
from stoker.config.durations import Period, Span, parse_duration
from stoker.config.problems import unknown
from stoker.config.section import Problem, Section, refusal, unknown_keys
from stoker.config.values import Names, Positive, Several, Share, listed

Floor = Annotated[float, Field(ge=0, le=1)]


class Group(Section):
    """Other arguments for the parameters that match. The first matching group wins."""

    model_config = ConfigDict(extra="allow")
    params: Names
    """Patterns over parameter names. Further keys are the optimiser's arguments for them."""


class OptimizerSpec(Component):
    noun: ClassVar[str] = "optimizer"
    groups: Several[Group] = Field(default=[])
    """Other arguments for some of the parameters. The first matching group wins."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        name, groups = str(given.get("type")).lower(), listed(given.get("groups")) or []
        for index, group in enumerate(groups if name in torch_optimizers() else ()):
            if isinstance(group, dict):
                arguments = {key: value for key, value in group.items() if key != "params"}
                for location, text in _argument_problems(name, arguments):
                    yield ("groups", index, *location), text

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if name not in torch_optimizers():
            raise refusal([(("type",), unknown("optimizer", name, torch_optimizers()))])
        if problems := _argument_problems(name, given, tuple(cls.model_fields)):
            raise refusal(problems)
        return given


class PhaseSpec(OptimizerSpec):
    """One of several optimisers."""

    params: Names
    """Patterns for the parameters that it updates."""


class StepSchedule(Section):
    """As torch's `StepLR` or `MultiStepLR`."""

    every: Period | None = None
    """How often the rate drops."""
    at: Several[Period] = Field(default=[])
    """The points at which the rate drops, in place of `every`."""
    factor: Positive = 0.1
    """What each drop multiplies the rate by."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        if bool(given.get("every")) == bool(given.get("at")):
            yield (), "a step schedule takes `every: 10 epochs` or `at: [50%, 75%]`"


class CosineSchedule(Section):
    """As torch's `CosineAnnealingLR`, over the steps after the warm-up."""

    floor: Floor = 0.0
    """The final rate, as a share of the optimiser's."""


class LinearSchedule(Section):
    """As torch's `LinearLR`, falling over the steps after the warm-up."""

    floor: Floor = 0.0
    """The final rate, as a share of the optimiser's."""


class OneCycleSchedule(Section):
    """As torch's `OneCycleLR`, in the rise too. Momentum is not cycled."""

    start: Floor = 0.04
    """The first rate, as a share of the optimiser's, which is the peak."""
    floor: Floor = 4e-6
    """The final rate, as a share of the peak."""


class PlateauSchedule(Section):
    """As torch's `ReduceLROnPlateau` on the monitored score, but one evaluation sooner."""

    patience: Period = parse_duration("3 epochs")
    """How long the score may go without improving before the rate drops."""
    factor: Share = 0.1
    """What each drop multiplies the rate by."""
    floor: Floor = 0.0
    """The lowest rate, as a share of the optimiser's."""
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    """A smaller gain does not count as an improvement."""
    relative: bool = False
    """Take `min_delta` as a share of the best score's magnitude."""


class ScheduleSpec(Component):
    noun: ClassVar[str] = "schedule"
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "constant": NoOptions,
        "step": StepSchedule,
        "linear": LinearSchedule,
        "cosine": CosineSchedule,
        "onecycle": OneCycleSchedule,
        "plateau": PlateauSchedule,
    }
    usual_type: ClassVar[str | None] = "constant"

    warmup: Span | None = None
    """A linear rise to the full rate. For `onecycle` it is the rising part, by default 30%."""

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if name in cls.built_in:
            known = [*cls.built_in[name].model_fields, "warmup"]
            if problems := unknown_keys(given, known):
                raise refusal(problems)
        return super().check_built_in(name, given)


@cache
def torch_optimizers() -> Mapping[str, tuple[str, Path]]:
    """Each class of torch.optim, with its file, by lower-case name.

    They are read from torch's source: importing it would take `stoker check` over a second.
    """
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    package = Path(spec.origin).parent / "optim"
    return {
        alias.name.lower(): (alias.name, package / f"{statement.module.rpartition('.')[2]}.py")
        for statement in ast.parse((package / "__init__.py").read_bytes()).body
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
        if alias.name[0].isupper() and alias.name != "Optimizer"
    }


@cache
def optimizer_defaults(name: str) -> Mapping[str, Any]:
    """The arguments of a torch optimiser, with their defaults (None where not a literal)."""
    title, file = torch_optimizers()[name]
    # The constructor alone: parsing each whole file would slow `schema` and `init` by a twentieth.
    pattern = rf"(?ms)^class {title}\b.*?^    (def __init__\(.*?)^(?:    def|    @|\S)"
    constructor: Any = ast.parse(re.findall(pattern, file.read_text("utf-8"))[0]).body[0]
    signature = constructor.args
    optional = signature.args[len(signature.args) - len(signature.defaults) :]
    pairs = zip(
        [*optional, *signature.kwonlyargs],
        [*signature.defaults, *signature.kw_defaults],
        strict=True,
    )
    return {argument.arg: _literal(default) for argument, default in pairs}


def _literal(node: Any) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None


def _argument_problems(
    name: str, given: Mapping[str, Any], other_keys: tuple[str, ...] = ()
) -> list[Problem]:
    defaults = optimizer_defaults(name)
    problems = unknown_keys(given, [*defaults, *other_keys])
    for key in given.keys() & defaults.keys():
        value, default = given[key], defaults[key]
        if isinstance(default, bool) and not isinstance(value, bool):
            problems.append(((key,), f"expected true or false, not {value!r}"))
        elif _is_amount(default) and not _is_amount(value):
            problems.append(((key,), f"expected a number, 0 or above, not {value!r}"))
        elif key == "betas" and not _are_betas(value):
            problems.append(((key,), f"expected two numbers from 0 to below 1, not {value!r}"))
    return problems


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < float("inf")


def _are_betas(value: Any) -> bool:
    return type(value) is list and len(value) == 2 and all(_is_amount(b) and b < 1 for b in value)
