"""The report's chart of what `stoker explain` has found."""

import logging
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd

from stoker.report.charts import Scale, bar, block, strips, zero_line
from stoker.report.comparison import Comparison
from stoker.runs.folder import IMPORTANCE

_NUMBERS = ["low", "importance", "high"]
_MOST_COLUMNS = 30

log = logging.getLogger(__name__)


def importance(comparison: Comparison) -> Element | None:
    """Of the first setting that has been explained, as a whole or in one of its runs."""
    homes = (
        (comparison.label(setting) + f"/{home.name}" * (home != run.homes[0]), home / IMPORTANCE)
        for setting in comparison.settings
        for run in setting.finished
        for home in run.homes
    )
    name, path = next(((name, path) for name, path in homes if path.is_file()), ("", None))
    if path is None:
        return None
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        table[_NUMBERS] = table[_NUMBERS].apply(pd.to_numeric, errors="coerce")
        metric, split, _ = table[["metric", "split", "column"]].iloc[0]
    except (OSError, LookupError, ValueError) as error:
        log.warning("The report leaves out %s, which cannot be read: %s", path, error)
        return None
    known = table[np.isfinite(table[_NUMBERS]).all(axis=1)]
    shown = known.sort_values("importance", ascending=False, kind="stable")[:_MOST_COLUMNS]
    numbers = shown[_NUMBERS].to_numpy(float).tolist()
    scale = Scale.over([0, *(value for row in numbers for value in row)])
    marks = {
        place: [zero_line(scale), *bar(scale, low, middle, high, "c0" if low > 0 else "")]
        for place, (low, middle, high) in enumerate(numbers)
    }
    panel = {f"how much worse {split} {metric} gets when the column is shuffled": (scale, marks)}
    caption = "A bar is the interval. Where it is grey, the column may not matter."
    if len(shown) < len(table):
        caption += f" These are the first {len(shown)} of {len(table):,} columns."
    chart = strips(dict(enumerate(shown["column"])), panel)
    return block(f"Columns that matter to {name}", caption, chart)
