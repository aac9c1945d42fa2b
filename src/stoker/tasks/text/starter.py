"""A first config for texts."""

from pathlib import Path
from statistics import fmean

from stoker.errors import DataError
from stoker.family.config import commented, path_from, scalar
from stoker.family.data import TwoReadings
from stoker.family.labels import LABEL_NAMES, are_flags
from stoker.io.tables import Table, listed, open_table
from stoker.tasks.text.texts import labels_in, texts_in

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_KINDS = "multiclass, multilabel or regression"
_PAIR = 0.25  # of the longest column's words, from which another may be the second of a pair


def starter(data: Path | None, folder: Path) -> str:
    texts, targets, kind = ["text"], ["label"], []
    if data is not None:
        texts, targets = _guess_columns(table := open_table(data))
        try:
            found = labels_in(table, data, texts_in(table, texts), targets, "auto", [])[0]
            kind = [commented(f"  kind: {found}", _KINDS)]
        except TwoReadings as doubt:
            kind = [commented(f"  kind: {doubt.guess}", f"a guess: {_KINDS}")]
    return "\n".join(
        [
            "task: text",
            "data:",
            f"  train: {path_from(folder, data) if data else 'texts.csv'}",
            commented(f"  text: {_names(texts)}", "a column, or the two of a pair"),
            commented(f"  target: {_names(targets)}", "a column, or several"),
            *kind,
            commented("  valid: 0.1", "picks the weights"),
            commented("  test: 0.1", "scored once, at the end"),
            commented(f"model: {_MODEL}", "small, for English"),
            "",
            "# The defaults train a good model. To go further:",
            commented("# lora: {rank: 8}", "for a large model"),
            "# epochs: 10\n",
        ]
    )


def _names(names: list[str]) -> str:
    return f"[{', '.join(map(scalar, names))}]" if names[1:] else scalar(names[0])


def _guess_columns(table: Table) -> tuple[list[str], list[str]]:
    """Texts are the cells with the most words that seldom repeat. Labels tend to come last."""
    cells = {name: table.first_cells(name) for name in table.names}
    words = {name: fmean(len(cell.split()) for cell in each) for name, each in cells.items()}
    varied = [name for name, each in cells.items() if len(set(each)) > len(each) / 4]
    first, *rest = sorted(varied or table.names, key=words.__getitem__, reverse=True)
    seconds = [name for name in rest if words[name] >= max(_PAIR * words[first], 3)]
    texts = [name for name in table.names if name in (first, *seconds[:1])]
    others = [name for name in table.names if name not in texts]
    if not others:
        raise DataError(f"{table.title} has no column of labels, only {listed(texts)}")
    usual = [name for name in others if name.lower() in LABEL_NAMES]
    flags = [name for name in others if not usual and are_flags(table, [name])]
    repeating = [name for name in others if len(set(cells[name])) < len(cells[name])]
    return texts, usual[:1] or (flags if flags[1:] else (repeating or others)[-1:])
