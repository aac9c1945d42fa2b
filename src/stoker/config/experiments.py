"""The keys that split the data, and those that make several runs of one config."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from stoker.config.components import leaves
from stoker.config.section import Problem, Section, WrittenAs, written
from stoker.config.values import Count, Name, PathOrData, Share, listed
from stoker.config.writing import is_live

MOST_RUNS = 10_000
"""Of one setting: its seeds, times its folds."""

_USUAL_FOLDS = 5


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
    """A column of dates or numbers. Each fold trains only on the rows before its own."""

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


def _choices(value: Any) -> list[Any] | Range:
    if hasattr(value, "tolist"):  # such as np.logspace(-4, -2, 3)
        value = value.tolist()
    if type(value) is dict:
        return Range.model_validate(value)
    if type(value) is not list or not value:
        raise ValueError(f"expected a list of values, or {{min, max}} with `draws`, not {value!r}")
    if len(set(map(choice_key, value))) < len(value):
        raise ValueError("a value is listed twice")
    return value


def _dotted(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if type(value) is dict and not value.keys() & {"min", "max"}:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class Sweep(Section):
    """Every combination of the values or, with `draws`, that many random ones."""

    values: Annotated[dict[str, Annotated[Any, PlainValidator(_choices)]], Field(min_length=1)]
    draws: Count | None = None

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        for key, choices in given["values"].items():
            if key.partition(".")[0] in ("seed", "seeds", "folds", "sweep", "name", "group"):
                yield (key,), "this says which runs there are, so it cannot be swept"
            elif type(choices) is dict and given.get("draws") is None:
                yield (key,), "a range needs `draws`, the number of settings to try"

    def written(self, *, deciding_only: bool = False) -> Any:
        keys = super().written()
        return keys["values"] | ({"draws": self.draws} if self.draws else {})


def _sweep(value: Any) -> Any:
    if type(value) is not dict:
        raise ValueError("expected settings and their values, as in {optimizer.lr: [1e-3, 3e-3]}")
    values = dict(_dotted(value))
    return {"draws": values.pop("draws", None), "values": values}


SweepSection = Annotated[Sweep, BeforeValidator(_sweep), WrittenAs(dict[str, Any])]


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
