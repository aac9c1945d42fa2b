"""What happens once the loop is done: the chosen weights, the test score, the closing summary."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from stoker.callbacks.progress import scores
from stoker.distributed.world import World
from stoker.engine.run import Run
from stoker.experiment.build import Setup
from stoker.experiment.run_store import RunStore
from stoker.identity.fingerprint import fingerprint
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


def finish(
    run: Run, setup: Setup, prepared: Prepared, books: RunStore, note_end: Callable[[], None]
) -> None:
    """What is scored and saved is the model as it is left, whatever a callback did to it last."""
    best = run.validation.best if run.validation else None
    _choose_weights(run)
    # Its attributes are the last step's, so with an earlier step's weights it is another model.
    is_mixed = bool(best and best.step != run.step and _has_changed_attributes(run))
    _keep(run, setup, prepared, books, is_validated=not is_mixed)
    end = partial(run.reporter.notify, "on_end", run.step, split=best and "valid")
    if run.reporter.may_change("on_end"):
        books.update()
        before = _digest(run)
        end(metrics=books.record["metrics"].get("valid", {}))
        if any(run.world.greatest(_digest(run) != before)):
            setup.model.to(setup.device).eval()
            _keep(run, setup, prepared, books, is_validated=False)
    note_end()
    books.update(status="finished")
    if not run.reporter.may_change("on_end"):
        end(metrics=books.record["metrics"].get("valid", {}))


def _keep(
    run: Run, setup: Setup, prepared: Prepared, books: RunStore, *, is_validated: bool
) -> None:
    best = run.validation.best if run.validation else None
    attributes = run.own.of_the_model(with_constants=True) if run.own else {}
    metrics = {}
    if best is not None:
        metrics["valid"] = best.metrics if is_validated else setup.score(prepared.splits["valid"])
    if "test" in prepared.splits:
        metrics["test"] = setup.score(prepared.splits["test"])
        run.reporter.report_evaluation(run.step, "test", metrics["test"])
    books.log.state_dict()  # on the disk before the record says so
    predictions = _predictions(setup, prepared) if books.directory else {}
    books.keep(
        Weights(setup.model).state_dict(), any(attributes.values()) and attributes, predictions
    )
    books.record |= {
        "steps": run.step,
        "best_step": best and best.step,
        "stopped_by": run.stopped_by,
        "monitor": best and {"metric": best.goal.metric, "mode": best.goal.mode},
        "metrics": metrics,
    }


def _has_changed_attributes(run: Run) -> bool:
    return any(run.world.greatest(bool(run.own and run.own.has_changed_the_model())))


def _digest(run: Run) -> str:
    return fingerprint(
        [Weights(run.update.model).state_dict(), run.own and run.own.of_the_model()]
    ).digest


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


def _choose_weights(run: Run) -> None:
    """The best that were validated; or else the last, averaged if there is an average."""
    model, average = run.update.model, run.update.average
    weights, best = Weights(model), run.validation.best if run.validation else None
    for phase in run.update.phases:
        phase.set_mode("eval")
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
