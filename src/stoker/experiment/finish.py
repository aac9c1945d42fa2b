"""What happens once the loop is done: the chosen weights, the test score, the closing summary."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from itertools import chain

from torch import nn

from stoker.callbacks.progress import scores
from stoker.distributed.exchange import batch_norms
from stoker.distributed.world import World
from stoker.engine.position import POSITION
from stoker.engine.run import Run
from stoker.engine.selection import Best
from stoker.experiment.assembly import Built
from stoker.experiment.deciding import decide, tell_of_decision
from stoker.experiment.held_out import held_out_files
from stoker.experiment.result import Result
from stoker.experiment.saved_state import saved_attributes
from stoker.experiment.stages import Context, Found
from stoker.identity.fingerprint import fingerprint
from stoker.runs.folder import RunFolder
from stoker.state.attributes import restore_model
from stoker.state.seeds import derive_seed
from stoker.state.tree import snapshot
from stoker.state.weights import Weights, load_weights, unwrapped

_ENDINGS = {
    "early_stopping": "Stopped early",
    "callback": "Stopped by a callback",
    None: "Finished",
}

log = logging.getLogger(__name__)


def finish(built: Built, *, is_alone: bool) -> None:
    """What is scored and saved is the model as it is left, whatever a callback did to it last."""
    run, setup, store = built.run, built.setup, built.store
    if run.error and is_alone:
        raise run.error
    if run.error:
        log.warning("%s failed: %s", store.directory, run.error)
        store.error = run.error
        store.update(status="failed", error=str(run.error))
        return
    best = _best(run)
    if run.is_paused:
        rung = built.pending.context.job.rung
        so_far = {best.goal.split: best.metrics} if best else {}
        store.update(status="pruned", rung=rung, steps=run.step, metrics=so_far)
        return
    _choose_weights(run)
    POSITION.set(position := run.update.position_after(best.step or 0 if best else run.step))
    store.record["updates"] = position.step
    is_renewed = _renew_statistics(built, best.step if best else run.step)
    # Its attributes are the last step's, so with an earlier step's weights it is another model.
    is_mixed = bool(best and best.step != run.step and _has_changed_attributes(run))
    is_completed = _complete(built)
    _keep(built, is_validated=not (is_mixed or is_renewed or is_completed))
    if run.reporter.may_change("on_end"):
        store.update()
        before = _digest(run)
        _tell_of_end(built)
        if any(run.world.greatest(_digest(run) != before)):
            setup.model.to(setup.device).eval()
            _keep(built, is_validated=False)
    built.traces.before_finish(run.own)
    store.update(status="finished")
    if not run.reporter.may_change("on_end"):
        _tell_of_end(built)


def _complete(built: Built) -> bool:
    """Whether the family has added to the model. Each process fits the same, on all the data."""
    setup, record = replace(built.setup, world=World()), built.store.record
    record.pop("completed_with", None)  # a fork's is its parent's
    if setup.most_batches:
        return False
    splits = built.pending.draft.prepared.splits
    if used := setup.family.complete(setup.config, setup.model, setup.task, splits, setup.collect):
        record["completed_with"] = used
    return bool(used)


def _tell_of_end(built: Built) -> None:
    run, store, best = built.run, built.store, _best(built.run)
    split, length = best.goal.split if best else None, store.log.state_dict()
    run.reporter.notify(
        "on_end", run.step, split=split, metrics=store.record["metrics"].get(split, {})
    )
    if store.folder and store.log.state_dict() != length:  # a callback has logged
        store.update(checksums=store.folder.checksums(finished=True))


def reuse(found: Found, result: Result) -> None:
    """A live model gets what the finished run has learned."""
    job, world = found.context.job, found.context.world
    if job.rung:  # a search meets its trials again at each rung
        log.debug("Reusing %s, which is %s.", result.directory, result.status)
    elif len(job.planned) > 1:  # the experiment's summary gives the scores
        log.info("Reusing %s, which is finished.", result.directory)
    else:
        advice = "To train it anew, pass --restart, or restart=True."
        log.info("Reusing %s: the same run is finished there. %s", result.directory, advice)
        _report_scores(result.metrics)
    if isinstance(model := job.config.model.type, nn.Module) and result.directory and found.draft:
        folder = RunFolder(result.directory)
        if changes := world.from_leader(lambda: saved_attributes(folder)):
            restore_model(model, changes, found.draft.setup.device)
        Weights(model).load_state_dict(world.from_leader(lambda: load_weights(folder.weights)))
        model.eval()
        found.context.store.record = world.from_leader(folder.read)
    found.context.store.reused = result


def _keep(built: Built, *, is_validated: bool) -> None:
    run, setup, store, prepared = built.run, built.setup, built.store, built.pending.draft.prepared
    best = _best(run)
    attributes = run.own.of_the_model(with_constants=True) if run.own else {}
    setup = decide(setup, prepared.splits.get("valid"))
    is_validated &= setup is built.setup
    metrics = {}
    for name, samples in prepared.validated.items():
        is_known = best and is_validated and name == best.goal.split
        metrics[name] = best.metrics if best and is_known else setup.score(samples)
    if "test" in prepared.splits:
        metrics["test"] = setup.score(prepared.splits["test"])
        run.reporter.report_evaluation(run.step, "test", metrics["test"])
    store.log.state_dict()  # on the disk before the record says so
    has_folder, sharding = store.directory is not None, setup.sharding
    if sharding:  # the first process cannot predict without the others
        has_folder = any(run.world.greatest(has_folder))
    predictions = held_out_files(setup, prepared) if has_folder else {}
    weights = sharding.gather_weights() if sharding else Weights(setup.model).to_save()
    store.keep(weights, any(attributes.values()) and attributes, predictions)
    for key in ("threshold", "calibration"):  # a fork's are its parent's
        store.record.pop(key, None)
    store.record |= setup.output.decision.written() if setup.output.decision else {}
    store.record |= {
        "steps": run.step,
        "best_step": best and best.step,
        "stopped_by": run.stopped_by,
        "monitor": best and asdict(best.goal),
        "metrics": metrics,
    }


def _best(run: Run) -> Best | None:
    best = run.validation.best if run.validation else None
    return best if best and best.step is not None else None


def _renew_statistics(built: Built, step: int | None) -> bool:
    """Averaged weights have activations of their own, so BatchNorm measures them over an epoch."""
    run, swa = built.run, built.setup.config.swa
    update, steps = run.update, run.timeline.steps_per_epoch
    if not (swa and steps and step and step > run.timeline.steps(swa.after) + 1):
        return False
    update.freezer.start(run.step)  # in the modes of training
    norms = {each: each.momentum for each in batch_norms(update.model) if each.training}
    with closing(run.source.batches(0, steps if norms else 0)) as batches:
        for count, batch in enumerate(chain.from_iterable(batches), 1):
            for each in norms:
                each.momentum = 1 / count
            update.seed_all(derive_seed(update.seed, "statistics", count, run.world.rank))
            with update.precision.autocast():
                update.loss(update.model, batch, *update.phases[0].arguments)
    for each, momentum in norms.items():
        each.momentum = momentum
    run.world.follow_leader(list(update.model.buffers()))
    update.model.eval()
    return bool(norms)


def _has_changed_attributes(run: Run) -> bool:
    return any(run.world.greatest(bool(run.own and run.own.has_changed_the_model())))


def _digest(run: Run) -> str:
    return fingerprint(
        [Weights(run.update.model).state_dict(), run.own and run.own.of_the_model()]
    ).digest


def report_end(context: Context, seconds: float) -> None:
    record, directory = context.store.record, context.store.directory
    if record["status"] == "pruned":
        log.info("Paused after %s steps, in %.1f s.", f"{record['steps']:,}", seconds)
        return
    chosen = (
        f" The weights are those of step {record['best_step']:,}." if record["best_step"] else ""
    )
    how, steps = _ENDINGS[record["stopped_by"]], f"{record['steps']:,}"
    log.info("%s after %s steps, in %.1f s.%s", how, steps, seconds, chosen)
    tell_of_decision(record)
    _report_scores(record["metrics"])
    if directory and not context.job.most_batches:
        log.info("Results are in %s", directory)


def report_settings(members: Sequence[Context]) -> None:
    """Of a stack. A setting with more runs has a summary of its own, and so has a search."""
    for each in members:
        record, directory = each.store.record, each.store.directory
        is_single = len(each.job.planned) == 1 and not each.job.rung
        if is_single and directory and record["status"] == "finished":
            how, steps = _ENDINGS[record["stopped_by"]], f"{record['steps']:,}"
            log.info("%s after %s steps: %s", how, steps, directory)
            _report_scores(record["metrics"])


def _report_scores(metrics: Mapping[str, Mapping[str, float]]) -> None:
    for split, values in metrics.items():
        log.info("  %-5s  %s", split, scores(values))


def _choose_weights(run: Run) -> None:
    """The best that were validated; or else the last, averaged if there is an average."""
    model, average = run.update.model, run.update.average
    weights, best = Weights(model), _best(run)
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


def describe_model(model: nn.Module, flops: int) -> str:
    """model.txt."""
    parameters = Weights(model).parameters()
    width = max(map(len, parameters))
    rows = [
        f"{name:<{width}}  {value.numel():>13,}  {tuple(value.shape)}"
        + "  frozen" * (not value.requires_grad)
        for name, value in parameters.items()
    ]
    trainable = sum(value.numel() for value in parameters.values() if value.requires_grad)
    totals = [
        f"Parameters: {sum(value.numel() for value in parameters.values()):,}",
        f"Trainable at the start: {trainable:,}",
        f"FLOPs in the first update: {flops:,} (forward and backward; matrix products, "
        "convolutions and attention)",
    ]
    return "\n".join([*totals, "", repr(unwrapped(model)), "", *rows, ""])
