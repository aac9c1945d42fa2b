"""One run inside the loop: its batches, its step, and what it does between steps."""

import logging
import math
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

from torch import nn

from stoker.config.durations import Duration, Timeline
from stoker.config.schema import TrainingConfig
from stoker.data.batches import Batch, has_target, inputs_and_target, tensors_of
from stoker.data.sources import BatchSource
from stoker.data.streams import StreamBatches
from stoker.distributed.world import World
from stoker.engine.evaluate import Validation
from stoker.engine.events import Callbacks, Event
from stoker.engine.freezing import set_modes
from stoker.engine.logged import Logged
from stoker.engine.own_state import OwnState
from stoker.engine.precision import all_finite
from stoker.engine.scalars import LossMeter
from stoker.engine.sharded import ShardedState
from stoker.engine.step import Backend, Step
from stoker.errors import ConfigError, TrainingError
from stoker.state.background import Write
from stoker.state.devices import paths_on_host, put_back
from stoker.state.store import MemoryStore, Store
from stoker.state.tree import Stateful

T = TypeVar("T")

_SHOW_SECONDS = 0.05
_REMEDY = "Lower the learning rate or set clip_norm, and look for a log or a division of zero."

log = logging.getLogger(__name__)


class Cadence:
    """When to log and to evaluate."""

    def __init__(self, config: TrainingConfig, timeline: Timeline, *, validates: bool) -> None:
        self._validates = validates
        epoch, evaluations = timeline.steps_per_epoch, config.eval_every
        self._log_every = epoch if epoch and epoch <= 500 else 100
        if config.log_every:
            self._log_every = timeline.steps(config.log_every)
        self._eval_every = epoch or timeline.steps(Duration(10.0, "%"))
        if evaluations:
            self._eval_every = timeline.steps(evaluations.every)
        self._denser_after, self._denser_every = math.inf, 1
        if evaluations and evaluations.after and evaluations.then:
            self._denser_after = timeline.steps(evaluations.after)
            self._denser_every = timeline.steps(evaluations.then)

    def logs(self, step: int) -> bool:
        return step % self._log_every == 0

    def next_log(self, step: int) -> int:
        return step + self._log_every - step % self._log_every

    def evaluates(self, step: int) -> bool:
        every = self._denser_every if step > self._denser_after else self._eval_every
        return self._validates and step % every == 0

    def first_evaluation(self, start: int, stop: int) -> int:
        return next(filter(self.evaluates, range(start, stop)), stop) if self._validates else stop


@dataclass(frozen=True)
class FiniteCheck:
    meter: LossMeter
    labels: frozenset[str]
    """The losses that are trained on, as against their terms."""
    parameters: Mapping[str, nn.Parameter]
    source: BatchSource
    shards: World
    """The processes that each have a part of every parameter."""

    def check_losses(self) -> None:
        for step, name, value in self.meter.fetch():
            if name in self.labels:
                what = "NaN" if value != value else "infinite"
                raise TrainingError(f"the {name} is {what} at step {step + 1}. {self._cause(step)}")

    def check_all(self, step: int) -> None:
        self.check_losses()
        name = None
        if not all_finite(list(self.parameters.values())):
            name = next(name for name, value in self.parameters.items() if not all_finite([value]))
        if name := next(filter(None, self.shards.gather(name)), None):
            raise TrainingError(f"{name} holds NaN or infinity after step {step}. {_REMEDY}")

    def _cause(self, step: int) -> str:
        """A batch is a function of its step, so the one at fault can be looked at again."""
        if self.source.steps_per_epoch is None:
            return _REMEDY
        with closing(self.source.batches(step, step + 1)) as batches:
            micro_batches = next(batches)
        for batch in micro_batches:
            parts = inputs_and_target(batch) if has_target(batch) else (batch,)
            for name, part in zip(("inputs", "targets"), parts, strict=False):
                if not all_finite(tensors_of(part)):
                    return f"That batch has NaN or infinity in its {name}. Fill or drop them."
        return _REMEDY


class Recorder(Protocol):
    def append(self, row: Mapping[str, Any]) -> None: ...


@dataclass
class Reporter:
    update: Step
    timeline: Timeline
    samples_per_step: float | None
    recorder: Recorder
    callbacks: Callbacks
    gauges: Callable[[], Mapping[str, float]]
    directory: Path | None
    changing: Collection[str]
    """The hooks in which a callback may change the run."""
    share: Callable[[], None] | None
    """Hands such changes to the other processes, if there are any."""
    display: Callbacks | None = None
    stop_asked: bool = False
    waited: float = 0.0
    """Seconds spent waiting for data since the last log."""
    _since: tuple[int, float] = field(default=(0, 0.0), init=False)  # step, time
    _logged: Logged = field(default_factory=Logged, init=False)
    _next_shown: float = field(default=0.0, init=False)

    def start(self, step: int) -> None:
        self._since = step, monotonic()
        self.notify("on_start", step)

    def may_change(self, hook: str) -> bool:
        return hook in self.changing

    def notify(self, hook: str, step: int, **details: Any) -> None:
        hooks = self.callbacks.hooks[hook]
        if self.display and self.display.hooks[hook] and (hook != "on_step" or self._is_shown()):
            hooks = self.display.hooks[hook] + hooks
        if hooks:
            self._call(hooks, step, details, hook in self.changing)
            if self._logged.parts:
                self._record_logged(hook, step, details.get("split"))
        if self.share and hook in self.changing and hook != "on_checkpoint":  # the leader's alone
            self.share()

    def _is_shown(self) -> bool:
        """An event for every step would slow a small model by several per cent."""
        if is_due := (now := monotonic()) >= self._next_shown:
            self._next_shown = now + _SHOW_SECONDS
        return is_due

    def _call(self, hooks: list[Any], step: int, details: Any, may_change: bool) -> None:
        model, total = self.update.model, self.timeline.total_steps
        where = step, total, self.timeline.epoch(step)
        event = Event(*where, model, self._stop, self.directory, **details, _logged=self._logged)
        modes = [(part, part.training) for part in model.modules()] if may_change else None
        for call in hooks:
            call(event)
        if modes and modes[0][1]:
            if not model.training:  # a callback that sampled from the model
                set_modes(modes)
            self.update.freezer.hold()

    def _record_logged(self, hook: str, step: int, split: str | None) -> None:
        """The log is to be that of a run that was never stopped."""
        row = self._logged.take(split if hook == "on_eval" else None)
        if hook == "on_checkpoint":
            raise ConfigError(
                "a callback logs in on_checkpoint, which a resumed run could not repeat. Log in "
                "on_log or on_eval."
            )
        if hook != "on_start" or step == 0:
            self.recorder.append(self._position(step) | {"split": "callback"} | row)

    def _position(self, step: int) -> dict[str, Any]:
        epoch = round(self.timeline.epoch(step), 4)
        return {"step": step, "epoch": int(epoch) if epoch.is_integer() else epoch}

    def report_training(self, step: int, losses: Mapping[str, float]) -> None:
        (first, started), self._since = self._since, (step, monotonic())
        seconds = max(self._since[1] - started, 1e-9)
        system = {"steps_per_second": (step - first) / seconds}
        if self.samples_per_step:
            system["samples_per_second"] = system["steps_per_second"] * self.samples_per_step
        system["data_wait"], self.waited = min(self.waited / seconds, 1.0), 0.0
        self._report(
            "on_log", step, "train", {**losses, **self._rates()}, {**system, **self.gauges()}
        )

    def report_evaluation(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        self._report("on_eval", step, split, metrics, {})

    def _report(
        self,
        hook: str,
        step: int,
        split: str,
        metrics: Mapping[str, float],
        system: dict[str, float],
    ) -> None:
        row = {"split": split, "metrics": metrics, "system": system}
        self.recorder.append(self._position(step) | row)
        frozen = {"metrics": MappingProxyType(metrics), "system": MappingProxyType(system)}
        self.notify(hook, step, split=split, **frozen)

    def _rates(self) -> dict[str, float]:
        """The rate of each optimiser's first group, as the last update used it."""
        return {
            "/".join(("lr", *phase.arguments)): float(rate)
            for phase in self.update.phases
            if (rate := phase.optimizer.param_groups[0].get("lr")) is not None
        }

    def _stop(self) -> None:
        self.stop_asked = True


# They keep the tensors that they are given, so each must come back where it was.
_USERS_PARTS = ("task", "callbacks")


@dataclass(frozen=True)
class Restoring:
    is_fork: bool = False
    """Whether the state was reached under other settings."""
    is_used: bool = False
    """Whether the user's objects are those that the run left, and not new ones."""
    redrawn: Collection[str] = ()
    """The tensors that a script with no seed has drawn anew."""


@dataclass(eq=False)
class Run:
    source: BatchSource
    update: Step
    backend: Backend
    validation: Validation | None
    finite: FiniteCheck
    reporter: Reporter
    store: Store
    parts: dict[str, Stateful]
    """All that the run has learned. Everything else follows from the config and the step."""
    timeline: Timeline
    cadence: Cadence
    world: World
    own: OwnState | None
    """None where the run has no code of the user's."""
    before_save: Callable[[], None]
    sharded: ShardedState | None = None
    step: int = 0
    stopped_by: str | None = None
    error: TrainingError | None = None
    pause_step: float = math.inf
    """Where it is saved and left, for a search to decide whether it goes on."""
    _batches: Generator[list[Batch], None, None] = field(init=False)
    _after_start: Callable[[], None] | None = field(default=None, init=False)
    writing: Write | None = field(default=None, init=False)
    """The checkpoint that is on its way to the disk."""
    is_stopping: bool = field(default=False, init=False)
    """For a signal or the time limit."""

    @property
    def has_ended(self) -> bool:
        return self.step >= self.timeline.total_steps or bool(self.stopped_by or self.error)

    @property
    def is_paused(self) -> bool:
        return self.step >= self.pause_step and not self.has_ended

    @property
    def done(self) -> bool:
        return self.step >= self.pause_step or self.has_ended

    def pause_after(self, share: float) -> None:
        """At a validation that it has anyway, so that the pause changes nothing."""
        total = self.timeline.total_steps
        self.pause_step = self.cadence.first_evaluation(math.ceil(share * total), total)

    def start(self) -> None:
        source = self.update.halving or self.source
        self._batches = source.batches(self.step, self.timeline.total_steps)
        self.reporter.start(self.step)
        if self._after_start:
            self._after_start()
            self._after_start = None

    def next_batch(self) -> Sequence[Batch]:
        asked = monotonic()
        micro_batches = next(self._batches)
        self.reporter.waited += monotonic() - asked
        return micro_batches

    def next_batches(self, count: int) -> list[Batch]:
        """For so many steps, of a run that has no micro-batches."""
        asked = monotonic()
        batches = [batch for (batch,) in islice(self._batches, count)]
        self.reporter.waited += monotonic() - asked
        return batches

    def quiet_steps(self, most: int) -> int:
        """How many it can take now, after none of which it has anything to do or to tell."""
        if self.reporter.callbacks.hooks["on_step"]:
            return 0
        stop = int(min(self.step + most + 1, self.timeline.total_steps, self.pause_step))
        stop = min(stop, self.cadence.next_log(self.step))
        return self.cadence.first_evaluation(self.step + 1, stop) - self.step - 1

    def log(self) -> None:
        self.finite.check_losses()
        self.reporter.report_training(self.step, self.update.meter.take_means())

    def evaluate(self) -> None:
        if self.validation is None:
            return
        self.finite.check_all(self.step)
        scores, patience_ran_out = self.validation.judge(self.step)
        if patience_ran_out and not self.has_ended:
            self.stopped_by = "early_stopping"
        for split, metrics in scores.items():
            self.reporter.report_evaluation(self.step, split, metrics)

    def wind_up(self) -> None:
        """The last step is always logged and evaluated."""
        if not self.cadence.logs(self.step):
            self.log()
        if not self.cadence.evaluates(self.step):
            self.evaluate()

    def save(self) -> None:
        """If training goes on, a large checkpoint is written meanwhile, unless a callback is
        to find the model as it was saved."""
        self.finish_saving()
        if self.has_ended and isinstance(self.store, MemoryStore):
            fused = (phase.optimizer for phase in self.update.phases if phase.is_fused)
            self.store.take_over(moment for each in fused for moment in each.tensors())
        waits = self.done or self.is_stopping or self.reporter.may_change("on_checkpoint")
        saved = self._write(self.store.save if waits else self.store.begin_saving)
        if isinstance(saved, Write):
            self.writing = saved
        else:
            self._announce(saved, self.step)

    def finish_saving(self) -> None:
        if write := self.writing:
            write.wait()
            self.writing = None
            self._announce(write.result(), write.step)

    def state_dict(self) -> dict[str, Any]:
        learned = {name: part.state_dict() for name, part in self.parts.items()}
        if self.update.precision.device.type != "cpu":
            learned["on_host"] = {name: paths_on_host(learned.get(name)) for name in _USERS_PARTS}
        state = {"step": self.step, "stopped_by": self.stopped_by} | learned
        state["modes"] = self.update.freezer.state_dict()
        if isinstance(self.source, StreamBatches):
            state["passes"] = self.source.passes
        return state | ({"attributes": self.own.state_dict()} if self.own else {})

    def restore(self, state: Mapping[str, Any], how: Restoring) -> None:
        self.step, self.stopped_by = state["step"], state["stopped_by"]
        freezer = self.update.freezer
        freezer.load_state_dict(state.get("modes"))
        freezer.start(self.step)
        if isinstance(self.source, StreamBatches):
            self.source.begin_pass(state.get("passes", 0))
        self._load(state, self.parts, how)
        if self.update.average and "ema" not in state:  # a fork added it
            self.update.average.load_state_dict({})
        if how.is_fork:
            freezer.apply(self.step)  # which may name other parts now
            self._reopen()
        else:
            self._after_start = partial(self._restore_again, state, how)

    def branch_off(self) -> None:
        """From here on a fork needs nothing of its parent. Callbacks hear of it once started."""
        written = self._write(self.store.save)
        self._after_start = partial(self._announce, written, self.step)

    def _reopen(self) -> None:
        was_stopped, self.stopped_by = self.stopped_by is not None, None
        if was_stopped:
            log.info("The run had been stopped early. It goes on, and its patience starts again.")
        if self.validation:
            self.validation.reopen(self.step, was_stopped=was_stopped)

    def _restore_again(self, state: Mapping[str, Any], how: Restoring) -> None:
        """An unbroken run had no `on_start` here, so what that has reset is put back."""
        if self.reporter.may_change("on_start"):
            names = [name for name in self.parts if name.startswith(("model", "task", "optimizer"))]
            self._load(state, names, how, keeps_growth=True)
        if self.own:
            self.own.check_restored()

    def _load(
        self, state: Mapping[str, Any], names: Collection[str], how: Restoring, **more: bool
    ) -> None:
        device, on_host = self.update.precision.device, {}
        for name in _USERS_PARTS if device.type != "cpu" else ():
            if name in names and name in state:
                # A checkpoint from a CPU does not say, and then the new part's own tensors do.
                told = state.get("on_host", {}).get(name)
                on_host[name] = told or paths_on_host(self.parts[name].state_dict())
        if self.own and "attributes" in state:  # first, as they may give a buffer its shape
            self.own.restore(
                state["attributes"], how.redrawn, is_used=how.is_used, is_fork=how.is_fork, **more
            )
        for name in filter(state.__contains__, names):
            saved = put_back(state[name], on_host[name], device) if name in on_host else state[name]
            self.parts[name].load_state_dict(saved)

    def _write(self, save: Callable[[int, Any, int | None], T]) -> T | Path | None:
        self.finite.check_all(self.step)
        if self.own:
            self.own.collect()
        if not (self.world.leads or self.sharded):
            return None
        self.before_save()
        best_step = self.validation.best.step if self.validation else None
        if self.sharded:
            return self.sharded.save(self.store, self.step, self.state_dict(), best_step)
        return save(self.step, self.state_dict(), best_step)

    def _announce(self, path: Path | None, step: int) -> None:
        if path:
            self.reporter.notify("on_checkpoint", step, checkpoint=path)
