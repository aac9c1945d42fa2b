"""A first config for a table, from a first look at it."""

import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import DataError
from stoker.family.config import commented, path_from, scalar
from stoker.io.tables import Header, Table, TextTable, open_table
from stoker.io.tables.numbers import marks_that_fit
from stoker.tasks.tabular.columns import MOST_LEVELS
from stoker.tasks.tabular.roles import Role, first_cells, first_roles, looks_headerless
from stoker.tasks.tabular.source import LEFT_OUT_AS, open_training
from stoker.tasks.tabular.spec import TabularData
from stoker.tasks.tabular.words import are_phrases

# The surest first.
_TARGET_NAMES = ("target|label", "class|outcome|y", "survived|churn|fraud", ".*(price|_value)")


@dataclass(frozen=True)
class Survey:
    roles: dict[str, Role]
    target: str  # a guess: a column with a telling name, or else the last that could be one
    id: str | None
    headerless: bool  # if so, the columns are named as under `header: false`
    types: dict[str, str]  # that serve a column better than the one that training would infer


def survey(path: Path, header: Header = True) -> Survey:
    """The roles of a table's columns, judged on its first block of rows."""
    try:
        table = open_table(path, header)
    except DataError:
        table = open_table(path, header=False)  # a first row of data may repeat a value
        if header is not True or not _starts_with_numbers(table):
            raise
        header = False
    if header is True and looks_headerless(table):
        table, header = open_table(path, header=False), False
    roles = first_roles(table, table.names)
    types = _better_types(table, roles)
    candidates = [
        k for k, role in roles.items() if role in ("number", "category") and k not in types
    ]
    telling = [n for names in _TARGET_NAMES for n in candidates if re.fullmatch(names, n.lower())]
    target = telling[0] if telling else (candidates or table.names)[-1]
    identifier = next((name for name, role in roles.items() if role == "id"), None)
    is_headerless = isinstance(table, TextTable) and header is not True
    return Survey(roles, target, identifier, is_headerless, types)


def _better_types(table: Table, roles: dict[str, Role]) -> dict[str, str]:
    types = {name: "composition" for name, role in roles.items() if role == "formula"}
    names = [name for name, role in roles.items() if role in ("text", "category")]
    for cells in first_cells(table, names) if names else ():
        texts = cells.levels().spellings
        # Sentences may repeat. Towns and products, which are better as categories, repeat more.
        is_free = roles[cells.name] == "text" or len(texts) > max(MOST_LEVELS, len(cells) / 4)
        if is_free and are_phrases(texts[:: len(texts) // 500 + 1]):
            types[cells.name] = "text"
    return types


def _starts_with_numbers(table: Table) -> bool:
    _, block = next(table.blocks(table.names))
    return any(marks_that_fit(str(values[0])) for values in block)


_WHY = {
    "number": "a guess: drop it if it only counts the rows",
    "composition": "adds the elements' properties, from the extra `materials`",
    "text": "learns from the words",
}
_MOST_NAMES = 40
_OPTIONS = """
# The defaults train a good model. To go further:
# model: {type: mlp, hidden: [256, 256], dropout: 0.1}
# optimizer: {type: adamw, lr: 1e-3}
# epochs: 30
"""


def _guesses(found: Survey, path: Path) -> tuple[list[str], set[str | None]]:
    """The lines for what training would decide or ask, and the columns that they settle."""
    settings: dict[str, tuple[str, str]] = {}
    identifier, counters = found.id, {}
    given = {"train": path, "target": found.target, "header": not found.headerless}
    with suppress(DataError):  # the target is a guess, and training says what is wrong with it
        source = open_training(TabularData.model_validate(given))
        if source.doubt is None:
            settings["kind"] = source.target.kind, "regression, binary or multiclass"
        else:
            settings["kind"] = source.doubt.guess, "a guess: regression or multiclass"
            source = open_training(TabularData.model_validate(given | {"kind": source.doubt.guess}))
        if (positive := source.target.positive) is not None:
            settings["positive"] = scalar(str(positive)), "the class that f1 is about"
        counters = {k: sure for k, sure in source.counters.items() if found.roles[k] == "number"}
        unique = (
            k for k, sure in counters.items() if sure and len({*source.column(k)}) == len(source)
        )
        if len(found.roles) > 2:
            identifier = identifier or next(unique, None)
        else:
            counters = dict.fromkeys(counters, False)
    if identifier is not None:
        settings["id"] = scalar(identifier), "copied to the predictions"
    if dropped := [scalar(name) for name, sure in counters.items() if sure and name != identifier]:
        settings["drop"] = f"[{', '.join(dropped)}]", "a count of the rows"
    types = {name: "number" for name, sure in counters.items() if not sure}
    types |= {name: kind for name, kind in found.types.items() if name != found.target}
    if types:
        pairs = ", ".join(f"{scalar(name)}: {kind}" for name, kind in types.items())
        settings["types"] = (
            f"{{{pairs}}}",
            "; ".join(dict.fromkeys(map(_WHY.__getitem__, types.values()))),
        )
    lines = [commented(f"  {key}: {value}", remark) for key, (value, remark) in settings.items()]
    return lines, {found.target, identifier, *counters, *types}


def starter(data: Path | None, folder: Path) -> str:
    found = survey(data) if data else None
    lines = [
        "task: tabular",
        "data:",
        commented(
            f"  train: {path_from(folder, data) if data else 'table.csv'}", "CSV, Excel or Parquet"
        ),
        commented(f"  target: {scalar(found.target) if found else 'price'}", "a guess: check it"),
        commented("  # valid: valid.csv", "picks the weights; by default, shares of `train` do"),
        commented("  test: 0.1", "scored once, at the end; a file serves too"),
    ]
    if found is None:
        return "\n".join([*lines, _OPTIONS])
    assert data is not None
    if dates := [name for name, role in found.roles.items() if role == "date"]:
        by_time = f"  # test: {{share: 0.1, latest: {scalar(dates[0])}}}"
        lines.append(commented(by_time, "instead, if the model is to predict the future"))
    guesses, decided = _guesses(found, data)
    lines += guesses
    if found.headerless:
        lines.append(commented("  header: false", "the columns are numbered from 0"))
    lines.append("  # The other columns, as found. `types` and `drop` change that.")
    inputs = {k: role for k, role in found.roles.items() if k not in decided}
    for role in dict.fromkeys(inputs.values()):
        names = [scalar(name) for name in inputs if inputs[name] == role]
        fate = "" if role not in LEFT_OUT_AS else " (left out)"
        listing = ", ".join(names[:_MOST_NAMES]) + ", …" * (len(names) > _MOST_NAMES)
        lines += textwrap.wrap(
            f"{role}{fate}: {listing}", 96, initial_indent="  #   ", subsequent_indent="  #     "
        )
    return "\n".join([*lines, _OPTIONS])
