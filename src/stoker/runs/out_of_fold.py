"""oof.csv: each sample as it was predicted by the runs that never saw it. No torch."""

import logging
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from stoker.errors import StorageError
from stoker.io.files import write_table, writing
from stoker.runs.listing import Run, folds_of, members_of
from stoker.runs.predictions import Predictions, have_predictions
from stoker.runs.remote.mirror import publish

log = logging.getLogger(__name__)


def write_out_of_fold(experiment: Path) -> Path | None:
    """Once every fold has a finished run, and if the task keeps its predictions."""
    path = experiment / "oof.csv"
    if all(run.fold is None for run in members_of(experiment)):
        return None
    # Shards end at the same time, and the one that writes last must have seen the most.
    with writing(path), FileLock(experiment / ".oof.lock"):
        members = members_of(experiment)
        finished = [run for run in members if run.is_finished]
        is_complete = {run.fold for run in finished} == folds_of(members)
        if not is_complete or not have_predictions(finished, "test"):
            return None
        try:
            predictions = Predictions.pooled(finished, "test", fold_column="fold")
        except StorageError as error:  # no reason to fail a training that went well
            log.warning("%s is not written: %s.", path, error)
            return None
        write_table(predictions.table, path)
        publish(path)
    share = (
        "" if len(finished) == len(members) else f", from {len(finished)} of {len(members)} runs"
    )
    log.info("Out-of-fold predictions are in %s%s", path, share)
    return path


def able_to_predict(runs: Sequence[Run]) -> list[Run]:
    """Of folds that go forward in time, only the last: the others know only older rows."""
    if runs[0].setting.get("data.test.folds.latest", "null") == "null":
        return list(runs)
    last = max(run.fold or 0 for run in runs)
    log.info("These folds go forward in time, so fold %d, the latest, predicts alone.", last)
    return [run for run in runs if run.fold == last]
