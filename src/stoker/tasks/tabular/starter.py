"""A first config for a table."""

import textwrap
from pathlib import Path

from stoker.tasks.starters import commented, path_from, scalar
from stoker.tasks.tabular.survey import survey

_MOST_NAMES = 40
_OPTIONS = """
# The defaults train a good model. To go further:
# model: {type: mlp, hidden: [256, 256], dropout: 0.1}
# optimizer: {type: adamw, lr: 1e-3}
# epochs: 30
"""


def starter(data: Path | None, folder: Path) -> str:
    found = survey(data) if data else None
    lines = [
        "task: tabular",
        "data:",
        commented(
            f"  train: {path_from(folder, data) if data else 'table.csv'}", "CSV, Excel or Parquet"
        ),
        commented(f"  target: {scalar(found.target) if found else 'price'}", "a guess: check it"),
        commented("  valid: 0.1", "picks the weights"),
        commented("  test: 0.1", "scored once, at the end; a file serves too"),
    ]
    if found is None:
        return "\n".join([*lines, _OPTIONS])
    if found.id is not None:
        lines.append(commented(f"  id: {scalar(found.id)}", "copied to the predictions"))
    if found.headerless:
        lines.append(commented("  header: false", "the columns are numbered from 0"))
    lines.append("  # The other columns, as found. `types` and `drop` change that.")
    inputs = {k: role for k, role in found.roles.items() if k not in (found.target, found.id)}
    for role in dict.fromkeys(inputs.values()):
        names = [scalar(name) for name in inputs if inputs[name] == role]
        fate = "" if role in ("number", "category", "date", "formula") else " (left out)"
        listing = ", ".join(names[:_MOST_NAMES]) + ", …" * (len(names) > _MOST_NAMES)
        lines += textwrap.wrap(
            f"{role}{fate}: {listing}", 96, initial_indent="  #   ", subsequent_indent="  #     "
        )
    return "\n".join([*lines, _OPTIONS])
