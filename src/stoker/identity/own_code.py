"""What a run takes from the user in code and in live objects, and what follows from having any."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.config.components import Component, Reference, leaves
from stoker.config.schema import ExperimentConfig
from stoker.config.section import written
from stoker.config.values import Given
from stoker.config.writing import is_live
from stoker.data.datasets import Sharing
from stoker.data.loaders import as_tensors, dataset_of, is_stream
from stoker.data.own_state import reach_of, small_values
from stoker.data.sources import BatchSource, IndexedBatches
from stoker.distributed.world import World
from stoker.engine.optim import Phase
from stoker.engine.own_state import OwnState
from stoker.engine.task import Task, modules_of
from stoker.identity.fingerprint import digest_beside, fingerprint
from stoker.identity.identify import Digests, deciding, describe_all
from stoker.identity.job import Job
from stoker.identity.matching import OwnCodeIdentity
from stoker.identity.start import BUILT, Chance, Start, constants_in, values_in
from stoker.ownership import is_users, nested
from stoker.runs.identity import DIGEST, Identity
from stoker.state.attributes import OPTIMIZER_STATE, WIDEST, Attributes
from stoker.state.reach import Reach
from stoker.state.tree import Stateful
from stoker.tasks.family import Prepared, Samples
from stoker.tasks.supervised import Supervised

_WAYS_IN = frozenset({"model", "stop"})
"""What an event offers."""
_REFLECTION = frozenset(
    {"__dict__", "asdict", "astuple", "eval", "exec", "getattr", "globals", "setattr", "vars"}
)
_ENVIRONMENT = frozenset({"environ", "getenv", "putenv"})


def can_change(callback: Any, reach: Reach, run: Reach, holdings: Set[Any]) -> bool:
    """`reach` is the callback's, `run` that of all that decides the result, `holdings` its keys."""
    kind = callback if callable(callback) and hasattr(callback, "__qualname__") else type(callback)
    bases = [kind, *getattr(kind, "__mro__", ())[:-1]]
    if any(
        not is_users(base) and not base.__module__.startswith(("stoker.", "abc", "typing"))
        for base in bases
    ):
        return True  # a library's code is not read
    words = _words(reach)
    return (
        not words.isdisjoint(_WAYS_IN | _REFLECTION)
        or not (words.isdisjoint(_ENVIRONMENT) or _words(run).isdisjoint(_ENVIRONMENT))
        or any(map(_is_torchs, reach.objects.values()))  # its switches and global hooks
        or not holdings.isdisjoint(reach.changeable())
    )


def _words(reach: Reach) -> set[str]:
    codes = [code for function in reach.functions for code in nested(function.__code__)]
    texts = (each for code in codes for each in code.co_consts if each in ("model", "stop"))
    return {name for code in codes for name in code.co_names}.union(texts)


def _is_torchs(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return (
        callable(value) | isinstance(value, ModuleType) and str(home).partition(".")[0] == "torch"
    )


_GLOBAL_HOOKS = "torch's global hooks"


def callback_specs(config: ExperimentConfig) -> dict[str, Component]:
    """In the order in which they are built and called."""
    lists: dict[str, Sequence[Component]] = {
        "trackers": [spec for spec in config.trackers if not spec.is_built_in],
        "callbacks": config.callbacks,
    }
    return {f"{key}.{n}": spec for key, specs in lists.items() for n, spec in enumerate(specs)}


def own_settings(config: ExperimentConfig) -> dict[str, Any]:
    """The live objects and the references that decide the result, but for the data's."""
    return {
        key: value
        for key, value in deciding(config).items()
        if (is_live(value) or isinstance(value, Reference)) and not key.startswith("data.")
    }


def given_data(config: ExperimentConfig) -> list[Any]:
    values = (value for _, value in leaves([config.data.written(), config.valid_sets]))
    return [value.data for value in values if isinstance(value, Given)]


def data_with_code(config: ExperimentConfig) -> list[Any]:
    """The data whose own code runs when it is read."""
    arrays = (tuple, dict, list, torch.Tensor, np.ndarray)
    given = given_data(config)
    return [each for each in given if not (isinstance(each, arrays) or hasattr(each, "columns"))]


def has_own_code(config: ExperimentConfig) -> bool:
    has_callbacks = any(not spec.is_built_in for spec in callback_specs(config).values())
    return bool(own_settings(config) or has_callbacks or config.builds_data or global_hooks())


def global_hooks() -> list[Any]:
    """Less the one that torch 2.10 leaves behind when an export fails."""
    found = (v for k, v in vars(nn.modules.module).items() if k.startswith("_global_"))
    hooks = (hook for hooks in found if isinstance(hooks, dict) for hook in hooks.values())
    return [
        hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("torch._")
    ]


def changing_callbacks(
    specs: Mapping[str, Component], run: Reach, data: Sequence[Any]
) -> tuple[dict[str, Reach], list[Reach]]:
    """What those reach that can change the run, by their keys; and what the others reach."""
    changing, observing = {}, []
    own = {key: spec for key, spec in specs.items() if not spec.is_built_in}
    holdings = run.holdings().keys() | reach_of(*data).holdings().keys() if own else set()
    for key, spec in own.items():
        reach = Reach({key: spec.target(), f"{key}.arguments": spec.arguments}, widest=WIDEST)
        if can_change(spec.target(), reach, run, holdings):
            changing[key] = reach
        else:
            observing.append(reach)
    return changing, observing


@dataclass(frozen=True)
class OwnCode:
    """Of a run that has been set up."""

    job: Job
    model: nn.Module
    task: Task
    settings: Mapping[str, Any]
    """`own_settings`, with the references loaded."""
    changing: Mapping[str, Reach]
    observing: Sequence[Reach]
    sharing: Sharing

    @classmethod
    def of(cls, job: Job, model: nn.Module, task: Task, prepared: Prepared) -> "OwnCode":
        settings = {
            key: value.load() if isinstance(value, Reference) else value
            for key, value in own_settings(job.config).items()
        }
        specs = callback_specs(job.config)
        data = (
            [split.data for split in prepared.splits.values()]
            if job.config.has_own_datasets
            else []
        )
        has_callbacks = any(not spec.is_built_in for spec in specs.values())
        if not has_callbacks and all(map(as_tensors, data)):
            return cls(job, model, task, settings, {}, [], Sharing())
        run = Reach({"model": model, "task": task, **settings}, widest=WIDEST)
        changing, observing = changing_callbacks(specs, run, [data, *given_data(job.config)])
        by_callbacks = {key for reach in changing.values() for key in reach.changeable()}
        return cls(
            job, model, task, settings, changing, observing, Sharing(by_callbacks, run.changeable())
        )

    @property
    def decides(self) -> bool:
        """Not if it is all in callbacks that merely observe."""
        return bool(self.settings or self.changing or self.job.config.builds_data or global_hooks())

    def observers_code(self) -> Iterator[Any]:
        functions = (function for reach in self.observing for function in reach.functions)
        return (code for function in functions for code in nested(function.__code__))

    def reach(
        self,
        callbacks: Mapping[str, Any] | None = None,
        phases: Sequence[Phase] = (),
        *,
        with_builder: bool = False,
    ) -> tuple[Reach, set[str]]:
        """All that decides the result, and the paths of the model's part in it.

        Once they are built, the `callbacks` stand in for what the config names.
        """
        skip = [
            getattr(phase.optimizer, name, None) for phase in phases for name in OPTIMIZER_STATE
        ]
        reach = Reach({"model": self.model}, skip=skip, widest=WIDEST)
        of_model, specs = set(reach.objects), callback_specs(self.job.config)
        reach.add("task", self.task)
        for key in self.changing:
            reach.add(key, specs[key].target() if callbacks is None else callbacks.get(key))
        for key, value in self.settings.items():
            if with_builder or key != "model.type":  # what builds the model has had its effect
                reach.add(key.removesuffix(".type"), value)
        for phase in phases:
            if not self._is_built_in(phase):
                reach.add(f"optimizer of {phase.label}", phase.optimizer)
        return reach, of_model

    def callback_parts(
        self, known: Digests | None = None, **how: Any
    ) -> tuple[dict[str, str], str | None]:
        specs, config = callback_specs(self.job.config), self.job.config
        settings = dict(pair for key in self.changing for pair in leaves(written(specs[key]), key))
        paths, saved = self.job.sources.paths, [config.model.type, config.task.type]
        return describe_all(settings, paths, saved, known, movable=True, **how)

    def live_parts(self, **how: Any) -> dict[str, str]:
        """As they are now."""
        config = self.job.config
        live = {key: value for key, value in own_settings(config).items() if is_live(value)}
        parts, _ = describe_all(live, [], [config.model.type, config.task.type], **how)
        return parts | self.callback_parts(**how)[0]

    def identify(self, identity: Identity, known: Digests, chance: Chance) -> OwnCodeIdentity:
        parts, doubt = self.callback_parts(known)
        of_callbacks = frozenset(parts.keys() - identity.parts.keys())
        if hooks := global_hooks():
            parts[_GLOBAL_HOOKS] = DIGEST + fingerprint(hooks).digest
        start = self.start(chance)
        identity = identity.with_parts(parts, doubt or start.doubt)
        general = {each.name: getattr(identity, each.name) for each in fields(identity)}
        return OwnCodeIdentity(**general, start=start, of_callbacks=of_callbacks)

    def start(self, chance: Chance) -> Start:
        (reach, _), model = self.reach(), self.model
        generators = list(reach.generators.values())
        loose = [*constants_in(reach, model).values(), *generators]
        outlines, doubt = self.live_parts(outlined=loose) if loose else {}, None
        if built := self._built():
            numbers = [*values_in(reach).values(), *generators]
            outlines[BUILT], doubt = fingerprint(built, [model], outlined=numbers, movable=True)
        return Start.of(
            model, reach, outlines, chance, doubt, is_live=model is self.job.config.model.type
        )

    def is_entangled(self) -> bool:
        """Whether code that runs once for each run could change what the runs of a stack share."""
        others = [*self.changing.values()]
        others += [
            Reach({key: value}, widest=WIDEST)
            for key, value in self.settings.items()
            if key.startswith(("schedule.", "metrics."))
        ]
        if not others:
            return False
        held = Reach({"model": self.model, "task": self.task}, widest=WIDEST).holdings()
        return any(not held.keys().isdisjoint(reach.changeable()) for reach in others)

    def state(
        self,
        callbacks: Mapping[str, Any],
        phases: Sequence[Phase],
        source: BatchSource,
        splits: Mapping[str, Samples],
        device: torch.device,
        world: World,
        inexact: Callable[[str], None],
    ) -> OwnState:
        """From here on, what changes in the user's objects is saved with the run."""
        model, task, (reach, of_model) = self.model, self.task, self.reach(callbacks, phases)
        saved = {
            *map(id, model.state_dict(keep_vars=True).values()),
            *map(id, modules_of(task).buffers()),
        }
        values = {k: v for k, v in (reach.tensors | reach.arrays).items() if id(v) not in saved}
        given = [each.data for each in splits.values() if self.job.config.has_own_datasets]
        read = [each for each in given if not (is_stream(each) or as_tensors(each))]
        data = reach_of([(dataset_of(each), getattr(each, "batch_sampler", None)) for each in read])
        answering = (task, *callbacks.values())
        return OwnState(
            model,
            Attributes(
                reach,
                values,
                device,
                partial(digest_beside, model),
            ),
            Attributes(data, small_values(data), device, saves_containers=False),
            of_model,
            constants_in(reach, model)
            if any(map(is_live, own_settings(self.job.config).values()))
            else {},
            world,
            inexact,
            any(
                isinstance(each, Stateful) and not isinstance(each, nn.Module) for each in answering
            ),
            source.own_state if isinstance(source, IndexedBatches) else lambda: None,
        )

    def _built(self) -> list[Any]:
        """What the user's code has made, in which all shows that it read on the way."""
        config = self.job.config
        made = {
            "model.type": self.model,
            "task.type": self.task,
            "loss.type": self.task.criterion.function
            if isinstance(self.task, Supervised)
            else None,
        }
        named = own_settings(config)
        built = [made[key] for key in made if key in named and made[key] is not self.settings[key]]
        loaded = [
            self.settings[key] for key, value in named.items() if isinstance(value, Reference)
        ]
        specs = callback_specs(config)
        return [
            *built,
            *loaded,
            *(specs[k].target() for k in self.changing if not is_live(specs[k].type)),
        ]

    def _is_built_in(self, phase: Phase) -> bool:
        config = self.job.config
        spec = (
            config.optimizers["".join(phase.arguments)] if config.optimizers else config.optimizer
        )
        return spec is None or spec.is_built_in
