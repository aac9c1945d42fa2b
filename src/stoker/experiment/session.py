"""One run from start to finish, as every process of it goes through it."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import torch
from torch import nn

from stoker.callbacks.progress import scores
from stoker.config.schema import ExperimentConfig
from stoker.config.writing import plain
from stoker.engine.loop import Loop
from stoker.engine.world import World
from stoker.errors import ConfigError
from stoker.experiment import autos
from stoker.experiment.assembly import assemble
from stoker.experiment.books import Books, Past
from stoker.experiment.build import Setup, build_model, prepare_data
from stoker.experiment.console import silent
from stoker.experiment.hardware import (
    choose_device,
    deterministic_kernels,
    hardware,
    running_on,
    versions,
)
from stoker.experiment.identify import identify, with_built_data
from stoker.experiment.plan import Job
from stoker.experiment.result import Result
from stoker.experiment.start_weights import start_from
from stoker.experiment.user_code import UserCode
from stoker.runs.folder import RunFolder
from stoker.runs.identity import Identity
from stoker.state.randomness import borrowed_generators
from stoker.state.tree import snapshot
from stoker.state.weights import Weights, load_weights
from stoker.tasks.family import Pipeline, Prepared

log = logging.getLogger(__name__)


@dataclass
class Shelf:
    """The data of the last run, which the next one may share, as seeds do."""

    section: Any = None
    prepared: Prepared | None = None

    def fetch(self, config: ExperimentConfig, inputs: Mapping[str, Any] | None = None) -> Prepared:
        held = self.prepared if self.section is config.data and not config.builds_data else None
        if held is None or inputs not in (None, held.pipeline.inputs()):
            self.prepared = held = None  # not two data sets in memory at once
            self.section, self.prepared = config.data, prepare_data(config, inputs)
        assert self.prepared is not None
        return self.prepared


def run_session(
    job: Job, books: Books, world: World, shelf: Shelf
) -> tuple[Result, Pipeline | None]:
    """`books` serves the first process. The others keep theirs in memory."""
    config, books = job.config, books if world.leads else Books()
    device = choose_device(config.device, world, config.model.type)
    quiet = nullcontext() if world.leads else silent()
    with quiet, UserCode(job.sources).active(), borrowed_generators(device):
        prepared = shelf.fetch(config) if config.builds_data else None
        past: Past = world.from_leader(lambda: books.look(job, _identity(job, prepared)))
        if past.finished is not None:
            _reuse(past.finished, config, world)
            return past.finished, prepared.pipeline if prepared else None

        prepared = prepared or shelf.fetch(config, past.inputs)
        _check_splits(config, prepared)
        if past.autos.get("device") == "cpu" and config.device == "auto":
            device = torch.device("cpu")
        setup = _set_up(job, prepared, past, device, world)
        with (
            books.opened(job, prepared.pipeline.inputs()),
            running_on(device, int(setup.config.threads)),
        ):
            for note in prepared.notes:
                log.info("%s", note)
            with deterministic_kernels(config.deterministic, books.inexact), ExitStack() as cleanup:
                _train(job, setup, prepared, books, cleanup)
        return world.from_leader(books.result), prepared.pipeline


def _identity(job: Job, prepared: Prepared | None) -> Identity:
    if job.place is None:
        return Identity({})
    return with_built_data(identify(job), prepared) if prepared else identify(job)


def _reuse(result: Result, config: ExperimentConfig, world: World) -> None:
    log.info(
        "Reusing %s: the same run is finished there. Restart to train it anew.", result.directory
    )
    _report_scores(result.metrics)
    if isinstance(model := config.model.type, nn.Module) and (directory := result.directory):
        Weights(model).load_state_dict(
            world.from_leader(lambda: load_weights(RunFolder(directory).weights))
        )
        model.eval()


def _check_splits(config: ExperimentConfig, prepared: Prepared) -> None:
    needs_valid = {
        "monitor": config.monitor,
        "early_stopping": config.early_stopping,
        "eval_every": config.eval_every,
        "schedule: plateau": config.schedule and config.schedule.type == "plateau",
    }
    for key, is_set in needs_valid.items():
        if is_set and "valid" not in prepared.splits:
            raise ConfigError(f"`{key}` needs validation data. Give `valid`, such as valid: 0.1.")


def _set_up(job: Job, prepared: Prepared, past: Past, device: torch.device, world: World) -> Setup:
    """What the run began with comes first, then the family's rules, then the general ones."""
    config, pipeline, train = job.config, prepared.pipeline, prepared.splits["train"].data
    batching = autos.batching(config, train)
    earlier = {key: value for key, value in past.autos.items() if key not in ("device", "devices")}
    if past.autos.get("threads", 0) > torch.get_num_threads():
        del earlier["threads"]  # a smaller machine
    config = autos.settle(config, batching | pipeline.defaults(config) | earlier)
    model = build_model(config, pipeline)
    if config.weights is not None:
        start_from(config.weights, model)
    config = autos.settle(config, autos.execution(config, model, train, device, world))
    return Setup.of(config, pipeline, model, device, world, job.most_batches)


def _train(job: Job, setup: Setup, prepared: Prepared, books: Books, cleanup: ExitStack) -> None:
    started, world = monotonic(), setup.world
    loop = assemble(setup, prepared.splits, books, cleanup)
    state, is_fork = world.from_leader(lambda: (books.starting_state(), books.is_fork))
    _check_exactness(setup, loop, books, resumes=state is not None)
    if state is not None:
        _restore(loop, state, books, is_fork=is_fork)
        del state
    resolved = setup.config.written()
    books.update(
        steps=loop.step,
        total_steps=loop.timeline.total_steps,
        steps_per_epoch=loop.timeline.steps_per_epoch,
        auto={
            key: plain(resolved[key])
            for key in resolved
            if _was_resolved(job.config, setup.config, key)
        }
        | {"device": setup.device.type},
        versions=versions(),
        hardware=hardware(setup.device, world, int(setup.config.threads)),
        parameters=sum(parameter.numel() for parameter in setup.model.parameters()),
    )
    _announce(setup, loop, books)
    if is_fork:
        loop.save()  # from here on the fork needs nothing of its parent
    loop.update.freezer.apply(loop.step)
    loop.reporter.start(loop.step)
    loop.run()
    _finish(setup, loop, prepared, books)
    _report_end(loop, books, monotonic() - started)


def _was_resolved(given: ExperimentConfig, settled: ExperimentConfig, key: str) -> bool:
    return key != "deterministic" and autos.is_open(given, key) and not autos.is_open(settled, key)


def _check_exactness(setup: Setup, loop: Loop, books: Books, *, resumes: bool) -> None:
    reasons = [loop.source.inexact] if loop.source.inexact else []
    if resumes:
        now = versions() | hardware(setup.device, setup.world, int(setup.config.threads))
        before = books.record.get("versions", {}) | books.record.get("hardware", {})
        changes = [
            f"{key} from {old} to {now.get(key)}"
            for key, old in before.items()
            if now.get(key) != old
        ]
        if changes:
            reasons.append(f"it was resumed with a change of {', '.join(changes)}")
    for reason in reasons:
        if setup.config.deterministic is True:
            raise ConfigError(f"deterministic is true, but {reason}")
        books.inexact(reason)


def _restore(loop: Loop, state: dict[str, Any], books: Books, *, is_fork: bool) -> None:
    total, epoch = loop.timeline.total_steps, loop.timeline.steps_per_epoch
    if state["step"] > total:
        raise ConfigError(f"the run is at step {state['step']} already, past the {total} asked for")
    if (before := books.record.get("steps_per_epoch", epoch)) != epoch:
        raise ConfigError(f"cannot resume: an epoch had {before} steps, and now has {epoch}")
    loop.load_state_dict(state)
    if is_fork:
        was_stopped, loop.stopped_by = loop.stopped_by is not None, None
        if was_stopped:
            log.info("The run had been stopped early. It goes on, and its patience starts again.")
        if loop.validation:
            loop.validation.reopen(loop.step, was_stopped=was_stopped)


def _announce(setup: Setup, loop: Loop, books: Books) -> None:
    total, epoch = loop.timeline.total_steps, loop.timeline.steps_per_epoch
    length = f"{total:,} steps" + (f" ({total / epoch:.4g} epochs)" if epoch else "")
    devices = f"{setup.world.size} × {setup.device.type}" if setup.world.size > 1 else setup.device
    verb = f"Continuing from step {loop.step:,} of" if loop.step else "Training for"
    where = f", in {books.directory}" if books.directory else ""
    log.info(
        "%s %s: %s parameters on %s%s",
        verb,
        length,
        f"{books.record['parameters']:,}",
        devices,
        where,
    )


def _finish(setup: Setup, loop: Loop, prepared: Prepared, books: Books) -> None:
    """Puts the chosen weights in the model, scores the test data, and closes the books."""
    weights, average = Weights(setup.model), loop.update.average
    best = loop.validation.best if loop.validation else None
    metrics = {}
    if best is not None and best.weights is not None:
        weights.load_state_dict(best.weights)
        metrics["valid"] = best.metrics
        if best.goal.cost(best.metrics) == float("inf"):
            log.warning(
                "The validation %s was never finite, so the last weights are kept.",
                best.goal.metric,
            )
    elif average is not None:
        with average.applied():
            averaged = snapshot(weights.state_dict())
        weights.load_state_dict(averaged)
    setup.model.eval()
    if "test" in prepared.splits:
        metrics["test"] = setup.score(prepared.splits["test"])
        loop.reporter.report_evaluation(loop.step, "test", metrics["test"])
    books.log.state_dict()  # on the disk before the record says so
    books.keep(weights.state_dict(), _predictions(setup, prepared) if books.directory else {})
    books.update(
        status="finished",
        steps=loop.step,
        best_step=best and best.step,
        stopped_by=loop.stopped_by,
        monitor=best and {"metric": best.goal.metric, "mode": best.goal.mode},
        metrics=metrics,
    )
    loop.reporter.notify(
        "on_end", loop.step, split="valid" if best else None, metrics=metrics.get("valid", {})
    )


def _predictions(setup: Setup, prepared: Prepared) -> dict[str, Any]:
    if setup.most_batches:
        return {}
    alone = replace(setup, world=World())
    tables = {
        name: setup.pipeline.record(samples, alone.infer(samples, labelled=True))
        for name, samples in prepared.splits.items()
        if name != "train"
    }
    return {name: table for name, table in tables.items() if table is not None}


def _report_end(loop: Loop, books: Books, seconds: float) -> None:
    record = books.record
    how = {"early_stopping": "Stopped early", "callback": "Stopped by a callback"}.get(
        record["stopped_by"], "Finished"
    )
    chosen = (
        f" The weights are those of step {record['best_step']:,}." if record["best_step"] else ""
    )
    log.info("%s after %s steps, in %.1f s.%s", how, f"{loop.step:,}", seconds, chosen)
    _report_scores(record["metrics"])
    if books.directory:
        log.info("Results are in %s", books.directory)


def _report_scores(metrics: Mapping[str, Mapping[str, float]]) -> None:
    for split, values in metrics.items():
        log.info("  %-5s  %s", split, scores(values))
