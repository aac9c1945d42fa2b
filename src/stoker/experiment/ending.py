"""What happens once the loop is done: the chosen weights, the test score, the closing summary."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from stoker.callbacks.progress import scores
from stoker.engine.run import Run
from stoker.engine.world import World
from stoker.experiment.books import Books
from stoker.experiment.build import Setup
from stoker.runs.folder import Record
from stoker.state.tree import snapshot
from stoker.state.weights import Weights
from stoker.tasks.family import Prepared

_ENDINGS = {
    "early_stopping": "Stopped early",
    "callback": "Stopped by a callback",
    None: "Finished",
}

log = logging.getLogger(__name__)


def finish(run: Run, setup: Setup, prepared: Prepared, books: Books) -> None:
    best = run.validation.best if run.validation else None
    metrics = {"valid": best.metrics} if best else {}
    weights = _choose_weights(run)
    if "test" in prepared.splits:
        metrics["test"] = setup.score(prepared.splits["test"])
        run.reporter.report_evaluation(run.step, "test", metrics["test"])
    books.log.state_dict()  # on the disk before the record says so
    books.keep(weights.state_dict(), _predictions(setup, prepared) if books.directory else {})
    books.update(
        status="finished",
        steps=run.step,
        best_step=best and best.step,
        stopped_by=run.stopped_by,
        monitor=best and {"metric": best.goal.metric, "mode": best.goal.mode},
        metrics=metrics,
    )
    run.reporter.notify(
        "on_end", run.step, split=best and "valid", metrics=metrics.get("valid", {})
    )


def report_end(record: Record, seconds: float) -> None:
    chosen = (
        f" The weights are those of step {record['best_step']:,}." if record["best_step"] else ""
    )
    how, steps = _ENDINGS[record["stopped_by"]], f"{record['steps']:,}"
    log.info("%s after %s steps, in %.1f s.%s", how, steps, seconds, chosen)
    report_scores(record["metrics"])


def report_scores(metrics: Mapping[str, Mapping[str, float]]) -> None:
    for split, values in metrics.items():
        log.info("  %-5s  %s", split, scores(values))


def _choose_weights(run: Run) -> Weights:
    """The best that were validated; or else the last, averaged if there is an average."""
    model, average = run.update.model, run.update.average
    weights, best = Weights(model), run.validation.best if run.validation else None
    if best is not None and best.weights is not None:
        weights.load_state_dict(best.weights)
        if best.goal.cost(best.metrics) == math.inf:
            log.warning(
                "The validation %s was never finite, so the last weights are kept.",
                best.goal.metric,
            )
    elif average is not None:
        with average.applied():
            averaged = snapshot(weights.state_dict())
        weights.load_state_dict(averaged)
    model.eval()
    return weights


def _predictions(setup: Setup, prepared: Prepared) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    alone, pipeline = replace(setup, world=World()), setup.pipeline
    for name, samples in prepared.splits.items():
        if name == "train" or setup.most_batches:
            continue
        infer = alone.infer(samples, labelled=True)
        files = pipeline.attachments(samples, infer)
        files |= pipeline.drawings(samples, partial(alone.collect, labelled=True))
        tables |= {name + end: file for end, file in files.items()}
        if (table := pipeline.record(samples, infer)) is not None:
            tables[name] = table
            tables |= {f"{name}-{kind}": part for kind, part in pipeline.summaries(table).items()}
    return tables
