"""Runs a step without its Python and without autograd.

Its kernels are recorded once for each shape of batch and each way that its Python goes: as
straight-line calls on a CPU, and as a graph on a GPU. A recording is trusted only after it has
given the eager bits on another batch, so a run is the same run wherever it is captured, and it can
go back to the eager step at any time.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import call, is_not
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from stoker.accel.audit import (
    Flat,
    Flattened,
    ForwardBackward,
    LossAndGradients,
    copies,
    distance,
    dry_running,
    replicas,
    require_no_older_graph,
    take_apart,
)
from stoker.accel.compiling import Compilation, Compiled
from stoker.accel.graphs import Graphs
from stoker.accel.guards import Guards, Miss, Outcome
from stoker.accel.ledger import Ledger, has_room
from stoker.accel.purity import Impure, Pointless, Prove, Pure
from stoker.accel.recording import record
from stoker.accel.tape import Tape
from stoker.data.batches import Batch
from stoker.engine.optim import Phase
from stoker.engine.position import POSITION, Position
from stoker.engine.step import Backend, Step
from stoker.engine.task import Loss

_WATCH_AFTER = 4  # batches of one shape
_MOST_BRANCHES = 8  # recordings of one shape, where the pass follows the step or reads values
_MOST_CHANGES = 3  # of the model from outside, after each of which it is recorded anew
_NOISE = 3  # times as far as two eager passes lie apart, where a kernel is not deterministic

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaptureContext:
    """What capturing needs to know of a run."""

    device: torch.device
    prove: Prove
    seed_all: Callable[[int], None]
    seed_played: Callable[[int], object]
    """Seeds at least torch's generator on the device, which is all that a recording draws from."""


@dataclass(frozen=True)
class Update:
    """What follows the gradients, and the tensors outside the model that it changes."""

    apply: Callable[[list[Tensor | None]], None]
    tensors: Callable[[], Sequence[Tensor]]

    def after(self, passes: ForwardBackward, batch: Batch) -> LossAndGradients:
        loss, gradients = passes(batch)
        self.apply(gradients)
        return loss, gradients


@dataclass(frozen=True, eq=False)
class Recording:
    eager: Flattened
    kernels: Flat
    nbytes: int
    guards: Guards
    tape: Tape | None
    """None where the pass does not follow the step."""

    def may_serve(self, outcome: Outcome) -> bool:
        """Ask before each `run`. The `outcome` is what other recordings have read of this pass."""
        if outcome and not self.guards.allow(outcome):
            return False
        return self.tape is None or self.tape.holds((POSITION.get() or Position()).step)

    def run(self, *inputs: Tensor) -> Sequence[Any]:
        """May raise `Miss`."""
        if self.tape is None:
            return self.guards.run(self.kernels, inputs)
        self.tape.load_scalars()
        return self.tape.filled(self.guards.run(self.kernels, inputs))


class Capture:
    _on_trial: dict[Any, list[Recording]]
    _trusted: dict[Any, list[Recording]]
    """By shape. The one that served last comes first."""
    _tensors: list[Tensor]
    _graphs: Graphs | None
    _watches: list[Callable[[], bool]]
    _code: set[CodeType]

    def __init__(
        self,
        passes: ForwardBackward,
        context: CaptureContext,
        compilation: Compilation | None = None,
        update: Update | None = None,
        watch_after: int | None = None,
    ) -> None:
        self._compiled = Compiled(passes, context.prove, compilation) if compilation else None
        self._passes, self._context, self._update = passes, context, update
        self._on_gpu = context.device.type == "cuda"
        self._ledger = Ledger(watch_after or _WATCH_AFTER)
        self._changes = 0
        self._given_up = self._has_refused = self.has_played = False
        self._forget()

    def __call__(
        self, batch: Batch, seed: int, *, undisturbed: bool = False, only_replays: bool = False
    ) -> LossAndGradients | None:
        """None, where the caller must take the step eagerly.

        The model is `undisturbed` if no code but Stoker's own has run since the last step.
        """
        if self._given_up and not self._compiled:
            return None
        inputs, shape = take_apart(batch)
        if shape in self._trusted and not (undisturbed and self.has_played):
            self._look_for_changes()
        self.has_played = False
        outcome: Outcome = ()
        for recording in (trusted := self._trusted.get(shape, [])):
            if not recording.may_serve(outcome):
                continue
            self._context.seed_played(seed)
            try:
                played = self._play(recording, inputs)
            except Miss as miss:
                outcome = miss.outcome
                continue
            except (RuntimeError, IndexError):
                if self._on_gpu:
                    raise
                return None  # the eager pass fails too, and with a better message
            if recording is not trusted[0]:
                _keep(recording, trusted)
            self._ledger.replays += 1
            self.has_played = True
            return played
        if only_replays:
            return None
        is_compiled = self._compiled is not None and self._compiled.takes(batch, shape)
        # A CPU's recording cannot see into compiled code, and has nothing to add to it.
        if not self._given_up and (self._on_gpu or not is_compiled):
            try:
                self._learn(batch, seed, outcome, is_compiled)
            except Exception as error:  # whatever went wrong, the eager pass needs no recording
                self._give_up(error)
        if not is_compiled:
            return None
        self._context.seed_played(seed)
        return self._step(True)(batch)

    def end_with(self, update: Update | None) -> None:
        """In place of the one so far."""
        self._update = update
        self._forget()

    def _step(self, is_compiled: bool) -> ForwardBackward:
        passes = self._compiled if is_compiled and self._compiled else self._passes
        return partial(self._update.after, passes) if self._update else passes

    def _play(self, recording: Recording, inputs: Sequence[Tensor]) -> LossAndGradients:
        return recording.eager.result(recording.run(*inputs))

    def _learn(self, batch: Batch, seed: int, outcome: Outcome, is_compiled: bool) -> None:
        """Records one step, and tries that out on the next of its kind, without a trace."""
        inputs, shape = take_apart(batch)
        if not inputs:
            raise Impure("its batches are not made of separate tensors alone")
        if self._on_trial.get(shape):
            self._look_for_changes()
        for recording in self._on_trial.get(shape, []):
            if not recording.may_serve(outcome):
                continue
            self._context.seed_all(seed)
            try:
                self._try_out(recording, inputs)
            except Miss as miss:
                outcome = miss.outcome
                continue
            self._on_trial[shape].remove(recording)
            _keep(recording, self._trusted[shape])
            return
        if not self._ledger.is_due(shape, outcome) or not self._has_room():
            return
        if not self._look_for_changes():
            self._ledger.recordings += 1
            self._context.seed_all(seed)
            try:
                recording = self._record(batch, is_compiled)
            except Impure as error:
                self._refuse(shape, outcome, error)
            else:
                _keep(recording, self._on_trial[shape])

    def _recordings(self) -> list[Recording]:
        return list(chain(*self._trusted.values(), *self._on_trial.values()))

    def _has_room(self) -> bool:
        return has_room([each.nbytes for each in self._recordings()])

    def _watch(self, pure: Pure) -> None:
        if self._watches and pure.code <= self._code:
            return
        updated = self._update.tensors() if self._update else ()
        self._tensors = list(dict.fromkeys([*self._tensors, *pure.tensors, *updated]))
        self._code |= pure.code
        # A graph takes a scalar on the host for a constant.
        elsewhere = [each for each in pure.tensors if each.device != self._context.device]
        self._watches.append(pure.watch(*(each.item for each in elsewhere if not each.ndim)))

    def _record(self, batch: Batch, is_compiled: bool) -> Recording:
        """Each shape and each branch is proven anew, as it may lead through other code."""
        inputs, device = take_apart(batch)[0], self._context.device
        flat, tape = Flattened(self._passes, batch), Tape(device)
        self._watch(pure := tape.prove(self._context.prove, lambda: flat(*replicas(inputs))))
        if self._on_gpu:
            require_no_older_graph(self._tensors)
            self._graphs = self._graphs or Graphs(device)
        recorder = self._graphs.record if self._graphs else record
        eager = Flattened(self._step(is_compiled), batch)
        taped = Flattened(self._step(is_compiled), batch, tape.run if tape.is_used else call)
        guards = Guards(self._tensors, own := replicas(inputs), pure.catches and not self._on_gpu)
        with dry_running(self._tensors, device):
            kernels, nbytes = recorder(taped, own, guards)
        return Recording(eager, kernels, nbytes, guards, tape if tape.is_used else None)

    def _try_out(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        def result(function: Flat) -> list[Any]:
            with dry_running(self._tensors, self._context.device):
                return copies([*function(*replicas(inputs)), *self._tensors])

        # The recording goes first: past its guards, the Python takes the way that is proven.
        found, expected = result(recording.run), result(recording.eager)
        error = distance(found, expected)
        if error and not error <= _NOISE * distance(result(recording.eager), expected):
            raise Impure("a recording of it gave other numbers")

    def _look_for_changes(self) -> bool:
        """Starts over if there are any."""
        if all(map(call, self._watches)):
            return False
        self._changes += 1
        self._forget()
        self._ledger.start_over()
        if self._changes > _MOST_CHANGES:
            self._give_up(Impure("the model keeps changing in Python"))
        return True

    def _refuse(self, shape: Any, outcome: Outcome, error: Impure) -> None:
        """A rare branch that prints, say, is no reason to drop the usual one."""
        if not any(self._trusted.values()):
            raise error
        self._ledger.refuse(shape, outcome)
        if not self._has_refused:
            _explain("Some steps run", error)
        self._has_refused = True

    def _give_up(self, error: Exception) -> None:
        self._given_up = True
        self._forget()
        _explain("The step runs", error)

    def _forget(self) -> None:
        self._on_trial, self._trusted, self._tensors = defaultdict(list), defaultdict(list), []
        self._graphs, self._watches, self._code = None, [], set()
        self._ledger.recordings = 0


def _keep(recording: Recording, recordings: list[Recording]) -> None:
    others = (each for each in recordings if each is not recording)
    recordings[:] = [recording, *others][:_MOST_BRANCHES]


def _explain(subject: str, error: Exception) -> None:
    reason = str(error) if isinstance(error, Impure) else repr(error)[:200]
    level = logging.DEBUG if isinstance(error, Pointless) else logging.INFO
    log.log(level, "%s eagerly: %s.", subject, reason)


class Replay(Backend):
    """Records the whole step or, where its update needs the host, each forward and backward."""

    records = True

    def __init__(
        self,
        step: Step,
        context: CaptureContext,
        compilations: Mapping[str, Compilation],
        is_watched: bool,
        is_undisturbed: Callable[[int], bool],
    ) -> None:
        """Where it `is_watched`, a callback may keep a step's gradients, or drop them.
        `is_undisturbed` tells of a step that no code but Stoker's has run since the last."""
        super().__init__()
        self._step, self._compilations = step, compilations
        self.parts = {f"compiled/{label}": each for label, each in compilations.items()}
        self._is_watched, self._is_undisturbed = is_watched, is_undisturbed
        self._update = update = None if step.needs_host else Update(step.apply, step.tensors)
        self._captures = {
            phase: Capture(
                partial(step.forward_backward, phase),
                context,
                compilations.get(phase.label),
                update,
            )
            for phase in step.phases
        }
        self._shown: list[Tensor | None] = []

    def whole_step(self, batch: Batch, number: int) -> Loss | None:
        if not self._update:
            return None
        step, phase, undisturbed = self._step, self._step.phases[0], self._is_undisturbed(number)
        step.load_scalars()
        played = self._captures[phase](batch, step.seed_of(phase, number), undisturbed=undisturbed)
        if not played:
            self._shown = []
            return None
        loss, gradients = played
        if self._is_watched:
            own = iter(torch._foreach_mul([each for each in gradients if each is not None], 1))
            phase.show([None if each is None else next(own) for each in gradients])
        elif not self._shown or any(map(is_not, gradients, self._shown)):
            self._shown = gradients
            phase.show(gradients)
        return loss

    def add_gradients(self, phase: Phase, batch: Batch, seed: int) -> Loss | None:
        if self._update:
            return None
        if self._step.precision.scales:
            self._step.precision.load_scale()
        if not (played := self._captures[phase](batch, seed)):
            return None
        loss, gradients = played
        for parameter, gradient in zip(phase.parameters, gradients, strict=True):
            if gradient is None:
                continue
            if parameter.grad is not None:
                parameter.grad.add_(gradient)
            else:  # the recording will write over its own
                parameter.grad = gradient.clone()
        return loss

    def before_thaw(self) -> None:
        for compilation in self._compilations.values():
            compilation.renew()

    def close(self) -> None:
        self._captures, self._update = {}, None
