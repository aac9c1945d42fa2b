"""The keys that split the data, and those that make several runs of one config."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo

from stoker.config.components import leaves
from stoker.config.section import Problem, Section, WrittenAs, written
from stoker.config.values import Count, Name, PathOrData, Share, expecting, listed
from stoker.config.writing import is_live

MOST_RUNS = 10_000
"""Of one setting: its seeds, times its folds."""

_USUAL_FOLDS = 5
_AUTO = {"draws": 32, "search": "tpe", "prune": "halving"}
_OF_THE_SCORE = (
    *("monitor", "metrics", "valid_sets"),
    *(f"data.{key}" for key in ("train", "valid", "test", "split_seed")),
    *(f"data.{key}" for key in ("target", "kind", "labels", "positive")),
)


def _seeds(value: Any) -> Any:
    count = len(value) if type(value) is list else value
    if type(count) is int and count > MOST_RUNS:
        advice = "" if type(value) is list else " This key counts them: for one seed, set `seed`."
        raise ValueError(f"there can be at most {MOST_RUNS:,} seeds.{advice}")
    is_list = type(value) is list and all(type(seed) is int for seed in value)
    if (type(value) is int and value > 0) or (is_list and 0 < len(value) == len(set(value))):
        return value
    raise ValueError(f"expected a number of seeds, or a list of different seeds, not {value!r:.80}")


Seeds = Annotated[
    int | list[int],
    PlainValidator(_seeds),
    WrittenAs(Annotated[int, Field(ge=1, le=MOST_RUNS)] | list[int]),
]


class Folds(Section):
    bare_key = "count"

    count: Annotated[int, Field(ge=2, le=MOST_RUNS)] | None = None
    """How many folds; by default 5."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Decides the folds; by default `data.split_seed`."""
    by: Name | None = None
    """A column whose groups stay whole."""
    column: Name | None = None
    """A column that names each row's fold."""
    latest: Name | None = None
    """A column of dates or numbers. Each fold trains only on the rows before its own. They are
    `TimeSeriesSplit`'s, but never part equal dates or ids."""

    @property
    def stated_count(self) -> int | None:
        """None where the column decides it."""
        return None if self.column else self.count or _USUAL_FOLDS

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        keys = {key for key, value in given.items() if value is not None}
        if "column" in keys and len(keys) > 1:
            yield (), "`column` says everything about the folds, so it goes alone"
        elif "latest" in keys and keys & {"seed", "by"}:
            yield (), "`latest` goes only with `count`. To keep groups whole, name them as data.id"

    def written(self, *, deciding_only: bool = False) -> Any:
        return {key: value for key, value in self if value is not None}


class Range(Section):
    """Values to draw from at random. Two whole numbers give whole numbers."""

    min: int | float
    """The lowest value."""
    max: int | float
    """The highest value."""
    log: bool = False
    """Draw evenly over the orders of magnitude."""

    @property
    def is_whole(self) -> bool:
        return isinstance(self.min, int) and isinstance(self.max, int)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        low, high = given.get("min"), given.get("max")
        if isinstance(low, int | float) and isinstance(high, int | float):
            if low >= high:
                yield (), "`min` must be below `max`"
            elif given.get("log") and low <= 0:
                yield (), "a `log` range must lie above 0"


def choice_key(choice: Any) -> str:
    """Live objects that print alike may still differ."""
    return repr([(key, id(leaf) if is_live(leaf) else leaf) for key, leaf in leaves(choice)])


def _choices(value: Any, info: ValidationInfo) -> list[Any] | Range:
    if hasattr(value, "tolist"):  # such as np.logspace(-4, -2, 3)
        value = value.tolist()
    if type(value) is dict:
        return Range.model_validate(value)
    if type(value) is not list or not value:
        raise ValueError(f"expected a list of values, or {{min, max}} with `draws`, not {value!r}")
    if len(set(map(choice_key, value))) < len(value):
        raise ValueError("a value is listed twice")
    return _with_ranges(value) if info.data.get("draws") else value


def _dotted(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if type(value) is dict and not value.keys() & {"min", "max"}:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class SweepOptions(Section):
    draws: Count | None = None
    """How many settings to try; by default every combination."""
    search: Literal["random", "tpe"] | None = None
    """How they are drawn. A search also tries the default setting, and confirms its finalists."""
    prune: Literal["none", "halving"] = "none"
    """`halving` stops three quarters of a search's trials after a fifth of their steps."""
    confirm: Annotated[
        Literal[0] | Annotated[int, Field(ge=3, le=100)], expecting("from 3 to 100 folds, or 0")
    ] = _USUAL_FOLDS
    """On how many fresh folds a search's finalists are confirmed. With 0 they are not."""


class Sweep(SweepOptions):
    values: dict[str, Annotated[Any, PlainValidator(_choices)]]
    """Empty for the family's own space."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        is_search = given.get("search") is not None
        if "confirm" in given and not is_search:
            yield ("confirm",), "only a search is confirmed. Add search: random, or tpe."
        for key, choices in given["values"].items():
            if key.partition(".")[0] in ("seed", "seeds", "folds", "sweep", "name", "group"):
                yield (key,), "this says which runs there are, so it cannot be swept"
            elif is_search and any(_overlap(key, fixed) for fixed in _OF_THE_SCORE):
                yield (key,), "a search ranks its trials on one score, which this would change"
            elif given.get("draws") is None and _has_range(choices, is_search):
                yield (key,), "a range needs `draws`, the number of settings to try"

    def written(self, *, deciding_only: bool = False) -> Any:
        keys = super().written()
        options = SweepOptions.model_fields if self.search else ["draws"]
        return keys["values"] | {key: keys[key] for key in options if keys[key] is not None}


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _is_range(value: Any) -> bool:
    return type(value) is dict and {"min", "max"} <= value.keys() <= Range.model_fields.keys()


def _has_range(choices: Any, at_any_depth: bool) -> bool:
    if at_any_depth and type(choices) is list:
        keys = [key for key, _ in leaves(choices)]
        return any(key.endswith(".min") and f"{key[:-3]}max" in keys for key in keys)
    return type(choices) is dict


def _with_ranges(value: Any) -> Any:
    if _is_range(value):
        return Range.model_validate(value)
    if type(value) is dict:
        return {key: _with_ranges(item) for key, item in value.items()}
    return list(map(_with_ranges, value)) if type(value) is list else value


def _sweep(value: Any) -> Any:
    if value != "auto" and not (type(value) is dict and value):
        raise ValueError(
            "expected auto, or settings and their values, as in {optimizer.lr: [1e-3, 3e-3]}"
        )
    values: dict[str, Any] = {}
    for key, own in () if value == "auto" else _dotted(value):  # sweep.model.dropout.max=0.3 adds
        values[key] = values[key] | own if type(values.get(key)) is type(own) is dict else own
    given = {key: values.pop(key) for key in SweepOptions.model_fields if key in values}
    options = {key: option for key, option in given.items() if option is not None}
    if not values:
        options = _AUTO | options
    elif options.get("prune", "none") != "none":
        options = {"search": "random"} | options
    return options | {"values": values}


SweepSection = Annotated[
    Sweep, BeforeValidator(_sweep), WrittenAs(Literal["auto"] | dict[str, Any])
]


class Split(Section):
    bare_type = PathOrData | Share

    path: PathOrData | None = None
    """Data of its own, apart from `train`."""
    share: Share | None = None
    """A share of the rows, stratified for classes."""
    by: Name | None = None
    """With `share`: a column whose groups stay whole."""
    latest: Name | None = None
    """With `share`: a column whose highest values are held out."""
    where: dict[str, Annotated[list[Any], BeforeValidator(listed)]] | None = None
    """The rows in which each of these columns has one of the given values."""
    fold: Annotated[int, Field(ge=0)] | None = None
    """Filled in for each run of a cross-validation: the fold that it is tested on."""
    folds: Folds | None = None
    """Filled in from the config's `folds`, in the saved config of each run."""

    @property
    def groups(self) -> str | None:
        """The column whose groups this split keeps whole."""
        return self.by or (self.folds and (self.folds.by or self.folds.column)) or None

    @property
    def ordered_by(self) -> str | None:
        """The column in whose order this split follows the rows that train."""
        return self.latest or (self.folds and self.folds.latest) or None

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        if isinstance(shorthand, int | float) and not shorthand:
            raise ValueError("to do without this split, write null")
        return {"share" if isinstance(shorthand, int | float) else "path": shorthand}

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        keys = {key for key, value in given.items() if value is not None}
        if len(keys & {"path", "share", "where", "folds"}) != 1:
            yield (), "give exactly one of a path, a `share` and `where`"
        elif keys & {"by", "latest"} and "share" not in keys:
            yield (), "`by` and `latest` go with a `share`"
        if len(keys & {"fold", "folds"}) == 1:
            yield (), "for a cross-validation, set `folds` at the top of the config"
        if keys >= {"by", "latest"}:
            yield (), "give `by` or `latest`, not both"

    def written(self, *, deciding_only: bool = False) -> Any:
        return {key: written(value) for key, value in self if value is not None}
