"""One run from its config to its closed books, as every process of it goes through it."""

import logging
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from stoker.accel.compiling import Compilation
from stoker.accel.stack import Membership
from stoker.config.components import PathArgument, leaves
from stoker.config.schema import ExperimentConfig
from stoker.config.writing import plain
from stoker.data.loaders import count_samples, is_stream
from stoker.data.own_state import reading_undone
from stoker.data.sources import BatchSource
from stoker.distributed.world import World
from stoker.engine.freezing import select
from stoker.engine.run import Restoring, Run
from stoker.errors import ConfigError, StorageError
from stoker.experiment import resolve
from stoker.experiment.assembly import assemble
from stoker.experiment.build import Setup, build_model
from stoker.experiment.capturing import capture_step, seems_pure, will_compile
from stoker.experiment.data_cache import DataCache
from stoker.experiment.ending import report_scores
from stoker.experiment.hardware import choose_device, hardware, versions
from stoker.experiment.mps import CPU, DeviceTrial, needs_trial
from stoker.experiment.plan import Job
from stoker.experiment.result import Result
from stoker.experiment.run_store import Past, RunStore
from stoker.experiment.saved_state import saved_attributes
from stoker.experiment.start_weights import start_from
from stoker.experiment.weight_files import at_one_commit
from stoker.identity.identify import identify, with_built_data
from stoker.identity.matching import WEIGHTS, OwnCodeIdentity
from stoker.identity.own_code import OwnCode, given_data, global_hooks, has_own_code
from stoker.identity.reads import Reads
from stoker.identity.start import Chance, digest_weights
from stoker.runs.folder import RunFolder
from stoker.runs.identity import Identity
from stoker.state.attributes import restore_model
from stoker.state.weights import Weights, load_weights
from stoker.tasks.family import Prepared

_FEW_WEIGHTS = 1_000_000

log = logging.getLogger(__name__)


class Session:
    """Its methods are called in their order. Nothing is written before `open`."""

    past: Past
    prepared: Prepared
    setup: Setup
    run: Run
    compiles: bool
    compilations: dict[str, Compilation]
    membership: Membership
    own: OwnCode | None = None
    identity: Identity

    def __init__(
        self, job: Job, books: RunStore, world: World, shelf: DataCache, reads: Reads
    ) -> None:
        self.job = job
        self.books = books if world.leads else RunStore()  # the others keep theirs in memory
        self.world = world
        self.device = choose_device(job.config.device, world, job.config.model.type)
        self.seat: dict[str, Any] | None = None
        """The stack that this run is part of, if any: its `members` and its `seed`."""
        self.reads = reads
        self.notes: list[str] = []
        """What the user should be told about the device."""
        self._is_tried = False
        self._shelf, self._chance = shelf, Chance.now()
        self._model: nn.Module | None = None
        self._is_pure: bool | None = None

    def look(self) -> None:
        """Finds out what earlier work there is, once the user's code has shown what it builds."""
        job, config, self.past = self.job, self.job.config, Past()
        self.identity = Identity({})
        self._weights = self.world.from_leader(lambda: at_one_commit(job))
        with self.reads.paused():
            if config.builds_data:
                with reading_undone(_readable(given_data(config))):
                    self.prepared = self._shelf.fetch(config)
            if job.place and self.world.leads:
                pinned = replace(job, config=config.model_copy(update={"weights": self._weights}))
                self.identity = identify(pinned, self._shelf.identity(config), self._shelf.digests)
                if config.builds_data:
                    self.identity = with_built_data(self.identity, self.prepared)
        if has_own_code(config):
            self._ignore_reads_of_others()
            self.set_up()
            if self.own and job.place and self.world.leads:
                self.identity = self.own.identify(self.identity, self._shelf.digests, self._chance)
        # With code that only some have, they would train apart, and wait in different exchanges.
        if len(set(self.world.gather((self.own is None, len(global_hooks()))))) > 1:
            raise ConfigError(
                "the processes differ in their own code, such as a global module hook, which "
                "`devices` does not copy. Put the hook on the model, or launch with torchrun."
            )
        self.past = self.world.from_leader(lambda: self.books.look(job, self.identity))
        self.seat = self.past.autos.get("stack")

    def put_model_away(self) -> None:
        """Of many runs that wait for their turn, each would otherwise hold one."""
        if self._model is not None and resolve.count_weights(self._model) > _FEW_WEIGHTS:
            self._model = self.own = None
            del self.setup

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
            if changes := self.world.from_leader(lambda: saved_attributes(RunFolder(path))):
                restore_model(model, changes, self.device)
            weights = self.world.from_leader(lambda: load_weights(RunFolder(path).weights))
            Weights(model).load_state_dict(weights)
            model.eval()

    def set_up(self) -> None:
        """What the run began with comes first, then the family's rules, then the general ones."""
        config, world, earlier = self.job.config, self.world, dict(self.past.autos)
        if not config.builds_data:
            before = getattr(self, "prepared", None)
            with self.reads.paused():
                self.prepared = self._shelf.fetch(config, self.past.inputs)
            self._model = self._model if self.prepared is before else None
        _check_splits(config, self.prepared)
        if earlier.get("device") == "cpu" and config.device == "auto":
            self.device = torch.device("cpu")
        if (
            earlier.get("threads", 0) > torch.get_num_threads()
            or earlier.get("devices") != world.size
        ):
            earlier.pop("threads", None)  # fewer cores than there were, or shared out otherwise
        for key in ("device", "devices", "compile", "workers"):
            earlier.pop(key, None)
        pipeline, train = self.prepared.pipeline, self.prepared.splits["train"].data
        config = resolve.settle(
            config, resolve.batching(config, train) | pipeline.defaults(config) | earlier
        )
        is_new = self._model is None
        model = self._model = self._new_model(config) if self._model is None else self._model
        self._try_device(config, model)
        config = resolve.settle(config, resolve.execution(config, model, train, self.device, world))
        if not is_new and (config, self.device) == (self.setup.config, self.setup.device):
            return
        self.setup = Setup.of(config, pipeline, model, self.device, world, self.job.most_batches)
        if has_own_code(self.job.config):
            own = OwnCode.of(self.job, self.setup, self.prepared)
            self.own, self.setup = (
                own if own.decides else None,
                replace(self.setup, sharing=own.sharing),
            )
            self.reads.ignored_code.update(own.observers_code())

    def _try_device(self, config: ExperimentConfig, model: nn.Module) -> None:
        if needs_trial(config, self.device) and not self._is_tried:
            self._is_tried, train = True, self.prepared.splits["train"]
            trial = DeviceTrial(config, self.prepared.pipeline, model, train, self.device)
            if why := trial.of_training():
                self.device, self.notes = CPU, [why]

    def builds_the_same_again(self) -> bool:
        again = self._new_model(self.setup.config)
        return digest_weights(again) == digest_weights(self.setup.model)

    def is_pure(self, source: BatchSource) -> bool:
        """Decided once for a run, as the kernels and the layout that follow change its bits."""
        if self._is_pure is None:
            self._is_pure = self.past.autos.get("pure")
        if self._is_pure is None:
            self._is_pure = seems_pure(self.setup, source)
        return self._is_pure

    def _new_model(self, config: ExperimentConfig) -> nn.Module:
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
        if config.weights is not None:
            start_from(self._weights if isinstance(self._weights, str) else config.weights, model)
        return model

    def take_seat(self, seat: dict[str, Any]) -> None:
        """A stack has work for more threads than one of its members."""
        self.seat = seat
        if self.job.config.threads == "auto" and "threads" not in self.past.autos:
            config = self.setup.config.model_copy(
                update={"threads": resolve.all_threads(self.world)}
            )
            self.setup = replace(self.setup, config=config)

    def open(self, cleanup: ExitStack) -> None:
        pipeline = self.prepared.pipeline
        inputs = pipeline.inputs() | pipeline.describe(self.setup.model)
        cleanup.enter_context(self.books.opened(self.job, inputs))

    def begin(self, cleanup: ExitStack) -> None:
        """Builds the run, and brings it to the step that its books had reached."""
        books = self.books
        self.run = assemble(
            self.setup, self.prepared.splits, books, self.own, self.is_pure, self._inexact, cleanup
        )
        self.run.before_save = self._note_reads
        cleanup.callback(setattr, self.run, "before_save", None)  # or a cycle would keep the run
        self.membership = Membership()
        if self.seat:
            self.run.parts["in_stack"] = self.membership
        members = len(self.seat["members"]) if self.seat else 1
        self.compiles = will_compile(self.setup, self.run, members, self.past.autos.get("compile"))
        self.compilations = capture_step(
            self.setup, self.run, members, self.compiles, self._inexact, cleanup
        )
        state, is_fork = self.world.from_leader(lambda: (books.starting_state(), books.is_fork))
        self._check_exactness(resumes=state is not None)
        if state is not None:
            self._restore(state, is_fork=is_fork)
        if isinstance(self.identity, OwnCodeIdentity):
            first = state.get("start") if state and not is_fork else None
            self.run.constants["start"] = first or self.identity.start.to_json()
        books.update(**self._particulars(), **self._reads())
        self._tell_of_modes()
        if is_fork:
            self.run.branch_off()

    def leave(self, *_: object) -> None:
        """Notes how the user's objects are left, so that they are known when they come again."""
        own, identity, record = self.own, self.identity, self.books.record
        if not (own and isinstance(identity, OwnCodeIdentity) and hasattr(self, "run")):
            return
        state, is_finished = self.run.own, record["status"] == "finished"
        # Of several runs each meets the objects as the first did, and none can be resumed on them.
        if is_finished and len(self.job.planned) > 1:
            return
        left = None
        if state and (is_finished or state.can_be_put_back()):
            with self.reads.paused():
                left = own.live_parts()
                if _readable(given_data(self.job.config)):
                    left |= with_built_data(Identity({}), self.prepared).parts
            if identity.start.is_live:
                left[WEIGHTS] = digest_weights(self.setup.model)
        if left != record.get("left") and (left or record.get("left")):
            with suppress(StorageError):  # an error in hand matters more
                self.books.update(left=left)

    def note_end(self) -> None:
        if self.own and isinstance(self.identity, OwnCodeIdentity):
            with self.reads.paused():
                self.reads.add_named(self.own.reach(with_builder=True)[0])
            self.books.record |= self._reads()

    def _note_reads(self) -> None:
        if any(self.books.record.get(key) != value for key, value in self._reads().items()):
            self.books.update(**self._reads())

    def _reads(self) -> dict[str, Any]:
        record, reads = self.books.record, self.reads
        if reads.unsteady:
            self._inexact(f"the variable {reads.unsteady} changes as it trains, and is not saved")
        doubt = record.get("doubt") or reads.doubt
        return (
            {"reads": record.get("reads", {}) | reads.found, "doubt": doubt}
            if record.get("start")
            else {}
        )

    def _ignore_reads_of_others(self) -> None:
        """What the config names counts by its content already."""
        named = (value for _, value in leaves(self.job.config.written()))
        paths = [Path(each).absolute() for each in named if isinstance(each, Path | PathArgument)]
        self.reads.ignored_paths += [path for path in paths if path.is_file()]

    def _tell_of_modes(self) -> None:
        freezer = self.run.update.freezer
        if resting := _outermost(freezer.resting):
            log.info("These parts were in eval mode, and stay so: %s.", _some(resting))
        if drifting := freezer.drifting():
            log.info(
                "BatchNorm goes on updating its statistics in parts with no gradients (%s). To "
                "keep them in eval mode, name them in `freeze`.",
                _some(drifting),
            )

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
        loss = getattr(getattr(self.setup.task, "criterion", None), "function", None)
        if "modes" not in state and getattr(loss, "reduction", None) == "sum":
            self._inexact("an earlier Stoker began it, which averaged a loss that sums")
        run.restore(state, Restoring(is_fork, self.past.is_used, self.past.redrawn))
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
            if resolve.is_open(given, key) and not resolve.is_open(settled, key)
        }
        splits = {name: split.data for name, split in self.prepared.splits.items()}
        return {
            "steps": self.run.step,
            "total_steps": timeline.total_steps,
            "steps_per_epoch": timeline.steps_per_epoch,
            "auto": resolved
            | {"device": self.device.type, "compile": self.compiles}
            | ({"pure": self._is_pure} if self._is_pure is not None else {})
            | ({"stack": self.seat} if self.seat else {}),
            "hub": {given.weights: self._weights} if isinstance(given.weights, str) else {},
            "versions": versions(),
            "hardware": self._machine(),
            "parameters": sum(parameter.numel() for parameter in self.setup.model.parameters()),
            "samples": {
                name: count_samples(data) for name, data in splits.items() if not is_stream(data)
            },
            "directions": {name: metric.direction for name, metric in self.setup.metrics.items()},
            "planned": list(self.job.planned),
        }


def _readable(data: list[Any]) -> list[Any]:
    """The data whose own code runs when it is read."""
    arrays = (tuple, dict, list, torch.Tensor, np.ndarray)
    return [each for each in data if not (isinstance(each, arrays) or hasattr(each, "columns"))]


def _outermost(names: list[str]) -> list[str]:
    return [name for name in names if name.rpartition(".")[0] not in names]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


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
