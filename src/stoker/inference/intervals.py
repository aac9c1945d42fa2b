"""The errors that finished runs made on their held-out samples, which intervals come from."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from stoker.errors import ConfigError
from stoker.metrics.error_sizes import ErrorSize
from stoker.metrics.formulas import Floats
from stoker.metrics.margins import Errors
from stoker.runs.folder import read_json, understanding
from stoker.runs.listing import Run
from stoker.runs.predictions import ERROR_SIZES, Predictions, have_predictions
from stoker.tasks.family import from_json


def held_out_errors(runs: Sequence[Run], valid: Predictions | None = None) -> dict[str, Errors]:
    """From the test folds, or else from validation, so that a test set can check the result.

    `valid` stands in for the mean of the runs' own predictions there.
    """
    if runs and all("intervals" in run.record for run in runs):
        kept = list(map(_kept, runs))
        return {name: Errors.mean([each[name] for each in kept]) for name in kept[0]}
    times = ("data.test.latest", "data.test.folds.latest")  # a forward fold is a split by time
    is_by_time = any(run.setting.get(key, "null") != "null" for run in runs for key in times)
    has_folds = not is_by_time and any(run.fold is not None for run in runs)
    splits = ["test"] if has_folds else ["valid", "test"]
    if not (splits := [each for each in splits if have_predictions(runs, each)]):
        raise ConfigError(
            "interval: this needs the held-out predictions that a finished regression keeps in "
            "its folder, and there are none. Train with `valid` or `folds`."
        )
    tables = [
        valid if valid and each == "valid" else Predictions.pooled(runs, each) for each in splits
    ]
    if tables[0].classes:
        raise ConfigError("interval: this is for regression. Classes have their probabilities.")
    errors, names = [each.residuals() for each in tables], tables[0].predicted
    sizes = {name: [ErrorSize()] * len(runs) for name in names}
    # Older runs have no sizes, and so give all rows one width.
    files = [run.folder.predictions(splits[0]).with_name(ERROR_SIZES) for run in runs]
    if all(file.is_file() for file in files):
        saved = [read_json(run.folder.verified(f)) for run, f in zip(runs, files, strict=True)]
        with understanding(files[0]):
            sizes = {k: [from_json(ErrorSize, each["models"][k]) for each in saved] for k in names}
            parts = zip(errors, splits, tables, strict=True)
            errors = [own / _sizes(saved, split, table) for own, split, table in parts]
    truths = [each.table[each.targets].to_numpy() for each in tables]  # (rows, targets)
    found = {}
    for n, name in enumerate(names):
        known = [e[~np.isnan(t[:, n]), n].tolist() for e, t in zip(errors, truths, strict=True)]
        found[name] = Errors(
            sizes[name],
            "out-of-fold" if has_folds else splits[0],
            known[0],
            known[1] if known[1:] else [],
            is_by_time,
            may_be_negative=bool((truths[0][:, n] < 0).any()),
        )
    return found


def kept_intervals(runs: Sequence[Run]) -> dict[str, Any] | None:
    """As `intervals` in the record of a run without held-out samples, these runs' serve for it."""
    try:
        errors = held_out_errors(runs)
    except ConfigError:
        return None
    is_finite = all(np.isfinite(each.own + each.tested).all() for each in errors.values())
    return {k: asdict(Errors.mean([each])) for k, each in errors.items()} if is_finite else None


def _kept(run: Run) -> dict[str, Errors]:
    with understanding(run.folder.path / "run.json"):
        return {name: from_json(Errors, each) for name, each in run.record["intervals"].items()}


def _sizes(saved: Sequence[Any], split: str, held_out: Predictions) -> Floats:
    """(rows, targets), as the runs that held each row out put it without having seen its error."""
    rows = held_out.table.iloc[:, 0]
    sizes = pd.concat([pd.DataFrame(each["sizes"][split]) for each in saved])
    return np.asarray(sizes.groupby(rows.name).mean().loc[rows], float)
