"""The stages that write nothing: prepare, identify, find and resolve."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.utils.data import DataLoader

from stoker.config.components import PathArgument, leaves
from stoker.config.problems import unknown
from stoker.config.schema import ExperimentConfig
from stoker.data.own_state import reading_undone
from stoker.distributed.world import World
from stoker.engine.flops import count_weights
from stoker.engine.freezing import select
from stoker.errors import ConfigError
from stoker.experiment.blocks import sharded
from stoker.experiment.build import Setup, build_model
from stoker.experiment.data_cache import DataCache
from stoker.experiment.deciding import check_decision
from stoker.experiment.first_release import first_release_preparation, with_check
from stoker.experiment.hardware import choose_device
from stoker.experiment.mps import CPU, DeviceTrial, needs_trial
from stoker.experiment.resolve import resolve_for_data, resolve_for_model
from stoker.experiment.run_store import Past, RunStore
from stoker.experiment.start_weights import start_from
from stoker.identity.identify import identify as identify_config
from stoker.identity.identify import with_built_data
from stoker.identity.job import Job
from stoker.identity.own_code import OwnCode, data_with_code, global_hooks, has_own_code
from stoker.identity.reads import Reads
from stoker.identity.start import Chance
from stoker.identity.weight_files import at_one_commit
from stoker.runs.identity import Identity
from stoker.state.weights import Weights
from stoker.tasks.family import Preparation, Prepared

_FEW_WEIGHTS = 1_000_000


@dataclass(frozen=True)
class Context:
    """What every stage of a run works with."""

    job: Job
    store: RunStore
    world: World
    cache: DataCache
    reads: Reads
    chance: Chance
    """The process's random state, as the user's script left it."""
    weights: Any
    """The config's, with a hub model's commit filled in."""

    @classmethod
    def for_each(
        cls,
        jobs: Sequence[Job],
        stores: Sequence[RunStore],
        world: World,
        cache: DataCache,
        reads: Reads,
    ) -> list[Self]:
        """Only the first process writes, so the others keep their runs in memory."""
        chance, pinned = Chance.now(), world.from_leader(lambda: list(map(at_one_commit, jobs)))
        return [
            cls(job, store if world.leads else RunStore(), world, cache, reads, chance, weights)
            for job, store, weights in zip(jobs, stores, pinned, strict=True)
        ]


@dataclass(frozen=True)
class Draft:
    """A run's data and model, set up."""

    prepared: Prepared
    setup: Setup
    own: OwnCode | None
    notes: tuple[str, ...]
    """What the user should be told about the device."""


@dataclass(frozen=True)
class Found:
    context: Context
    identity: Identity
    past: Past
    prepared: Prepared | None
    draft: Draft | None


@dataclass(frozen=True)
class Pending:
    """A run that is to be trained, with no `auto` left."""

    context: Context
    identity: Identity
    past: Past
    draft: Draft
    stack: Mapping[str, Any] | None
    """As the record holds it: the `members`, this one's `slot`, and what the dry run found."""

    @property
    def slot(self) -> int | None:
        if not (self.stack and (place := self.context.job.place)):
            return None
        is_old = "slot" not in self.stack  # then it held only the seeds and folds of one setting
        slot: int = self.stack["members"].index(place.member) if is_old else self.stack["slot"]
        return slot

    def inexact(self, reason: str) -> None:
        if self.context.job.config.deterministic is True:
            raise ConfigError(f"deterministic is true, but {reason}")
        self.context.store.inexact(reason)


def prepare(context: Context) -> Prepared | None:
    """Data that the user's code builds. Files can be identified unread, so they wait."""
    if not (config := context.job.config).builds_data:
        return None
    own = context.world.from_leader(lambda: first_release_preparation(context.job))
    with reading_undone(data_with_code(config)):
        return _fetch(context, own)


def _fetch(context: Context, own: Preparation | None) -> Prepared:
    config, cache = context.job.config, context.cache
    with context.reads.paused():
        return cache.fetch(config, cache.start(config, context.world), own)


def identify(context: Context, prepared: Prepared | None) -> tuple[Identity, Draft | None]:
    """The user's own code has to show what it builds, so then there is a draft too."""
    job, cache, world = context.job, context.cache, context.world
    identity, draft, is_kept = Identity({}), None, job.place and world.leads
    if is_kept:
        pinned = replace(job, config=job.config.model_copy(update={"weights": context.weights}))
        with context.reads.paused():
            identity = identify_config(pinned, cache.identity(job.config), cache.digests)
            identity = with_built_data(identity, prepared) if prepared else identity
    if has_own_code(job.config):
        named = (value for _, value in leaves(job.config.written()))  # they count by content
        paths = [Path(each).absolute() for each in named if isinstance(each, Path | PathArgument)]
        context.reads.ignored_paths += [path for path in paths if path.is_file()]
        draft = _set_up(context, Past(), prepared, None)
    own = draft and draft.own
    if own and is_kept:
        identity = own.identify(identity, cache.digests, context.chance)
    # With code that only some have, they would train apart, and wait in different exchanges.
    if len(set(world.gather((own is None, len(global_hooks()))))) > 1:
        raise ConfigError(
            "the processes differ in their own code, such as a global module hook, which "
            "`devices` does not copy. Put the hook on the model, or launch with torchrun."
        )
    return identity, draft


def find(
    context: Context,
    prepared: Prepared | None,
    identity: Identity,
    draft: Draft | None,
    *,
    is_next: bool,
) -> Found:
    """What earlier work there is. Runs that wait for their turn let go of a large model."""
    checked = with_check(identity, context.job)
    with context.reads.paused():
        past = context.world.from_leader(lambda: context.store.look(context.job, checked))
    is_kept = draft and (is_next or count_weights(draft.setup.model) <= _FEW_WEIGHTS)
    return Found(context, identity, past, prepared, draft if is_kept else None)


def resolve(found: Found) -> Pending:
    draft = _set_up(found.context, found.past, found.prepared, found.draft)
    return Pending(found.context, found.identity, found.past, draft, found.past.autos.get("stack"))


def _set_up(context: Context, past: Past, prepared: Prepared | None, before: Draft | None) -> Draft:
    """Keeps as much of the draft from `before` as earlier work leaves standing."""
    job, world, given = context.job, context.world, context.job.config
    if prepared is None:
        prepared = _fetch(context, past.preparation)
    _check_splits(given, prepared)
    before = before if before and before.prepared is prepared else None
    family, train = prepared.family, prepared.splits["train"]

    device, notes = choose_device(given.device, world, given.model.type), tuple[str, ...]()
    if before:
        device, notes = before.setup.device, before.notes
    if past.autos.get("device") == "cpu" and given.device == "auto":
        device = CPU
    config = resolve_for_data(given, train.data, family, past.autos, world)
    model = before.setup.model if before else new_model(context, config, prepared, device)
    if not before and needs_trial(config, device):
        why = DeviceTrial(config, family, model, train, device).of_training()
        device, notes = (CPU, (why,)) if why else (device, ())
    config = resolve_for_model(config, model, train.data, device, world)
    if before and (config, device) == (before.setup.config, before.setup.device):
        return before

    is_sharded = _shards(context) > 1
    setup = Setup.of(config, family, model, CPU if is_sharded else device, world, job.most_batches)
    setup = setup.observed(prepared.splits)
    check_decision(setup, prepared.splits)
    notes = tuple(dict.fromkeys((*notes, *setup.notes())))
    own = OwnCode.of(job, model, setup.task, prepared) if has_own_code(given) else None
    if is_sharded:
        setup = sharded(setup, prepared, own, device)
    if own is None:
        return Draft(prepared, setup, None, notes)
    context.reads.ignored_code.update(own.observers_code())
    return Draft(prepared, replace(setup, sharing=own.sharing), own if own.decides else None, notes)


def new_model(
    context: Context, config: ExperimentConfig, prepared: Prepared, device: torch.device
) -> nn.Module:
    model, freeze = build_model(config, prepared.family, device, _shards(context)), config.freeze
    parameters = Weights(model).parameters()
    frozen: Collection[str] = ()
    if freeze and not freeze.until:
        frozen = select(parameters, freeze.params, "freeze.params")
    for name, parameter in parameters.items():
        if parameter.requires_grad and name not in frozen and not context.cache.claim(parameter):
            raise ConfigError(
                f"model: every call returns the same {name}, so one run would start from what "
                "another has learned. Build that part anew, or copy.deepcopy it."
            )
    if config.weights is not None:
        source = context.weights if isinstance(context.weights, str) else config.weights
        start_from(source, model, prepared)
    return model


def _shards(context: Context) -> int:
    return context.world.size if context.job.config.fsdp else 1


def _check_splits(config: ExperimentConfig, prepared: Prepared) -> None:
    needs_valid = {
        "monitor": config.monitor,
        "early_stopping": config.early_stopping,
        "eval_every": config.eval_every and not prepared.validated,
        "schedule: plateau": config.schedule and config.schedule.type == "plateau",
    }
    monitored = config.monitor and config.monitor.split
    if monitored and monitored not in prepared.validated:
        raise ConfigError(f"monitor: {unknown('validation set', monitored, prepared.validated)}")
    for key, is_set in needs_valid.items():
        if is_set and not monitored and "valid" not in prepared.splits:
            other = ", or name a set as `monitor.split`" if prepared.validated else ""
            raise ConfigError(
                f"`{key}` needs validation data. Give `valid`, such as valid: 0.1{other}."
            )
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
