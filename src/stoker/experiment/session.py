"""One run from its config to its closed books, as every process of it goes through it."""

import logging
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from stoker.config.schema import ExperimentConfig
from stoker.config.writing import plain
from stoker.data.loaders import count_samples, is_stream
from stoker.engine.fast.compiling import Compilation
from stoker.engine.patterns import select
from stoker.engine.run import Run
from stoker.engine.world import World
from stoker.errors import ConfigError
from stoker.experiment import autos
from stoker.experiment.assembly import assemble
from stoker.experiment.books import Books, Past
from stoker.experiment.build import Setup, build_model
from stoker.experiment.capturing import capture_step, will_compile
from stoker.experiment.ending import report_scores
from stoker.experiment.identity.identify import identify, with_built_data
from stoker.experiment.machine.hardware import choose_device, hardware, versions
from stoker.experiment.plan import Job
from stoker.experiment.result import Result
from stoker.experiment.shelf import Shelf
from stoker.experiment.start_weights import start_from
from stoker.runs.folder import RunFolder
from stoker.runs.identity import Identity
from stoker.state.weights import Weights, load_weights
from stoker.tasks.family import Prepared

log = logging.getLogger(__name__)


class Session:
    """Its methods are called in their order. Nothing is written before `open`."""

    past: Past
    prepared: Prepared
    setup: Setup
    run: Run
    compiles: bool
    compilations: dict[str, Compilation]

    def __init__(self, job: Job, books: Books, world: World, shelf: Shelf) -> None:
        self.job = job
        self.books = books if world.leads else Books()  # the others keep theirs in memory
        self.world = world
        self.device = choose_device(job.config.device, world, job.config.model.type)
        self.seat: dict[str, Any] | None = None
        """The stack that this run is part of, if any: its `members` and its `seed`."""
        self._shelf = shelf

    def look(self) -> None:
        """Finds out what earlier work there is."""
        if self.job.config.builds_data:
            self.prepared = self._shelf.fetch(self.job.config)
        self.past = self.world.from_leader(lambda: self.books.look(self.job, self._identity()))
        self.seat = self.past.autos.get("stack")

    def reuse(self, result: Result) -> None:
        if len(self.job.planned) > 1:  # the experiment's summary gives the scores
            log.info("Reusing %s, which is finished.", result.directory)
        else:
            advice = "To train it anew, pass --restart, or restart=True."
            log.info("Reusing %s: the same run is finished there. %s", result.directory, advice)
            report_scores(result.metrics)
        if isinstance(model := self.job.config.model.type, nn.Module) and (
            path := result.directory
        ):
            weights = self.world.from_leader(lambda: load_weights(RunFolder(path).weights))
            Weights(model).load_state_dict(weights)
            model.eval()

    def set_up(self) -> None:
        """What the run began with comes first, then the family's rules, then the general ones."""
        config, world, earlier = self.job.config, self.world, dict(self.past.autos)
        if not config.builds_data:
            self.prepared = self._shelf.fetch(config, self.past.inputs)
        _check_splits(config, self.prepared)
        if earlier.get("device") == "cpu" and config.device == "auto":
            self.device = torch.device("cpu")
        if (
            earlier.get("threads", 0) > torch.get_num_threads()
            or earlier.get("devices") != world.size
        ):
            earlier.pop("threads", None)  # fewer cores than there were, or shared out otherwise
        for key in ("device", "devices", "compile"):
            earlier.pop(key, None)
        pipeline, train = self.prepared.pipeline, self.prepared.splits["train"].data
        config = autos.settle(
            config, autos.batching(config, train) | pipeline.defaults(config) | earlier
        )
        model = self.new_model(config)
        if config.weights is not None:
            start_from(config.weights, model)
        config = autos.settle(config, autos.execution(config, model, train, self.device, world))
        self.setup = Setup.of(config, pipeline, model, self.device, world, self.job.most_batches)

    def new_model(self, config: ExperimentConfig) -> nn.Module:
        model, freeze = build_model(config, self.prepared.pipeline, self.device), config.freeze
        parameters = Weights(model).parameters()
        frozen: Collection[str] = ()
        if freeze and not freeze.until:
            frozen = select(parameters, freeze.params, "freeze.params")
        for name, parameter in parameters.items():
            if parameter.requires_grad and name not in frozen and not self._shelf.claim(parameter):
                raise ConfigError(
                    f"model: every call returns the same {name}, so one run would start from what "
                    "another has learned. Build that part anew, or copy.deepcopy it."
                )
        return model

    def take_seat(self, seat: dict[str, Any]) -> None:
        """A stack has work for more threads than one of its members."""
        self.seat = seat
        if self.job.config.threads == "auto" and "threads" not in self.past.autos:
            config = self.setup.config.model_copy(update={"threads": autos.all_threads(self.world)})
            self.setup = replace(self.setup, config=config)

    def open(self, cleanup: ExitStack) -> None:
        pipeline = self.prepared.pipeline
        inputs = pipeline.inputs() | pipeline.describe(self.setup.model)
        cleanup.enter_context(self.books.opened(self.job, inputs))

    def begin(self, cleanup: ExitStack) -> None:
        """Builds the run, and brings it to the step that its books had reached."""
        books = self.books
        self.run = assemble(self.setup, self.prepared.splits, books, cleanup)
        members = len(self.seat["members"]) if self.seat else 1
        self.compiles = will_compile(self.setup, self.run, members, self.past.autos.get("compile"))
        self.compilations = capture_step(
            self.setup, self.run, members, self.compiles, self._inexact, cleanup
        )
        state, is_fork = self.world.from_leader(lambda: (books.starting_state(), books.is_fork))
        self._check_exactness(resumes=state is not None)
        if state is not None:
            self._restore(state, is_fork=is_fork)
        books.update(**self._particulars())
        if is_fork:
            self.run.save()  # from here on the fork needs nothing of its parent

    def _identity(self) -> Identity:
        if self.job.place is None:
            return Identity({})
        identity = identify(self.job, self._shelf.identity(self.job.config))
        return with_built_data(identity, self.prepared) if self.job.config.builds_data else identity

    def _machine(self) -> dict[str, Any]:
        return hardware(self.device, self.world, int(self.setup.config.threads))

    def _check_exactness(self, *, resumes: bool) -> None:
        reasons = [self.run.source.inexact] if self.run.source.inexact else []
        if resumes:
            record, now = self.books.record, versions() | self._machine()
            before = record.get("versions", {}) | record.get("hardware", {})
            changes = [
                f"{key} from {old} to {now.get(key)}"
                for key, old in before.items()
                if now.get(key) != old
            ]
            if changes:
                reasons.append(f"it was resumed with a change of {', '.join(changes)}")
            if "stack" in self.past.autos and self.seat is None:
                reasons.append("it began in a stack and goes on alone")
            if self.past.autos.get("compile", False) != self.compiles:
                reasons.append("it was resumed with a change of `compile`")
        for reason in reasons:
            self._inexact(reason)

    def _inexact(self, reason: str) -> None:
        if self.setup.config.deterministic is True:
            raise ConfigError(f"deterministic is true, but {reason}")
        self.books.inexact(reason)

    def _restore(self, state: dict[str, Any], *, is_fork: bool) -> None:
        run = self.run
        total, epoch = run.timeline.total_steps, run.timeline.steps_per_epoch
        if state["step"] > total:
            raise ConfigError(
                f"the run is at step {state['step']} already, past the {total} asked for"
            )
        if (before := self.books.record.get("steps_per_epoch", epoch)) != epoch:
            raise ConfigError(f"cannot resume: an epoch had {before} steps, and now has {epoch}")
        run.load_state_dict(state)
        if is_fork:
            was_stopped, run.stopped_by = run.stopped_by is not None, None
            if was_stopped:
                log.info(
                    "The run had been stopped early. It goes on, and its patience starts again."
                )
            if run.validation:
                run.validation.reopen(run.step, was_stopped=was_stopped)

    def _particulars(self) -> dict[str, Any]:
        given, settled, timeline = self.job.config, self.setup.config, self.run.timeline
        resolved = {
            key: plain(value)
            for key, value in settled.written().items()
            if autos.is_open(given, key) and not autos.is_open(settled, key)
        }
        splits = {name: split.data for name, split in self.prepared.splits.items()}
        return {
            "steps": self.run.step,
            "total_steps": timeline.total_steps,
            "steps_per_epoch": timeline.steps_per_epoch,
            "auto": resolved
            | {"device": self.device.type, "compile": self.compiles}
            | ({"stack": self.seat} if self.seat else {}),
            "versions": versions(),
            "hardware": self._machine(),
            "parameters": sum(parameter.numel() for parameter in self.setup.model.parameters()),
            "samples": {
                name: count_samples(data) for name, data in splits.items() if not is_stream(data)
            },
            "directions": {name: metric.direction for name, metric in self.setup.metrics.items()},
            "planned": list(self.job.planned),
        }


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
    for name, split in prepared.splits.items():
        own = (
            split.data.batch_size
            if name != "train" and isinstance(split.data, DataLoader)
            else None
        )
        if own and config.eval_batch_size not in ("auto", own):
            raise ConfigError(
                f"eval_batch_size is {config.eval_batch_size}, but the {name} loader has "
                f"batch_size={own}. Set one."
            )
