"""Runs a step without its Python and without autograd.

Its kernels are recorded once for each shape of batch: as straight-line calls on a CPU, and as a
graph on a GPU. A recording is trusted only after it has given the eager bits on another batch, so
a run is the same run wherever it is captured, and it can go back to the eager step at any time.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
from stoker.accel.purity import Impure, Pointless, Prove, Pure
from stoker.accel.recording import record
from stoker.accel.tape import Tape
from stoker.data.batches import Batch
from stoker.engine.optim import Phase
from stoker.engine.position import POSITION, Position
from stoker.engine.step import Backend, Step
from stoker.engine.task import Loss

_WATCH_AFTER = 4  # batches of one shape; a recording costs about as much as ten steps
_MOST_SHAPES = 4
_MOST_BRANCHES = 4  # recordings of one shape that are kept, where the pass follows the step
_FREE_BRANCHES = 12  # recordings of such a pass, after which each must be earned
_EARNED_AFTER = 500  # passes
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
    tape: Tape | None
    """None where the pass does not follow the step. Otherwise ask whether it holds, first."""

    def run(self, *inputs: Tensor) -> Sequence[Any]:
        if self.tape is None:
            return self.kernels(*inputs)
        self.tape.load_scalars()
        return self.tape.filled(self.kernels(*inputs))


def _for_this_step(recordings: Sequence[Recording]) -> Recording | None:
    for each in recordings:
        if each.tape is None or each.tape.holds((POSITION.get() or Position()).step):
            return each
    return None


class Capture:
    _on_trial: dict[Any, list[Recording]]
    _trusted: dict[Any, list[Recording]]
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
        watch_after: int = _WATCH_AFTER,
    ) -> None:
        self._watch_after = watch_after
        self._compiled = Compiled(passes, context.prove, compilation) if compilation else None
        self._passes, self._context, self._update = passes, context, update
        self._on_gpu = context.device.type == "cuda"
        self._seen: Counter[Any] = Counter()
        self._changes = self._passes_made = self._branches = 0
        self._given_up = self.has_played = False
        self._forget()

    def __call__(
        self, batch: Batch, seed: int, *, undisturbed: bool = False, only_replays: bool = False
    ) -> LossAndGradients | None:
        """None, where the caller must take the step eagerly.

        The model is `undisturbed` if no code but Stoker's own has run since the last step.
        """
        inputs, shape = take_apart(batch)
        if not (undisturbed and self.has_played) and not all(map(call, self._watches)):
            self._start_over()
        self._passes_made += 1
        trusted = _for_this_step(self._trusted.get(shape, ()))
        self.has_played = trusted is not None
        if trusted:
            self._context.seed_played(seed)
            try:
                return self._play(trusted, inputs)
            except (RuntimeError, IndexError):
                if self._on_gpu:
                    raise
                return None  # the eager pass fails too, and with a better message
        if only_replays:
            return None
        is_compiled = self._compiled is not None and self._compiled.takes(batch, shape)
        # A CPU's recording cannot see into compiled code, and has nothing to add to it.
        if not self._given_up and (self._on_gpu or not is_compiled):
            self._seen[shape] += 1
            if not inputs:
                self._give_up(Impure("its batches are not made of separate tensors alone"))
            elif len(self._seen) > _MOST_SHAPES:
                self._give_up(Impure("its batches come in many shapes"))
            elif self._seen[shape] >= self._watch_after:
                self._learn(batch, seed, is_compiled)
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

    def _learn(self, batch: Batch, seed: int, is_compiled: bool) -> None:
        """Records one step, and tries that out on the next, without a trace."""
        inputs, shape = take_apart(batch)
        try:
            self._context.seed_all(seed)
            if on_trial := _for_this_step(self._on_trial[shape]):
                self._on_trial[shape].remove(on_trial)
                self._try_out(on_trial, inputs)
                _keep(on_trial, self._trusted[shape])
            elif self._branches < _FREE_BRANCHES + self._passes_made // _EARNED_AFTER:
                _keep(self._record(batch, is_compiled), self._on_trial[shape])
        except Exception as error:  # whatever went wrong, the eager pass does not need a recording
            self._give_up(error)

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
        self._watch(tape.prove(self._context.prove, lambda: flat(*replicas(inputs))))
        self._branches += tape.is_used
        if self._on_gpu:
            require_no_older_graph(self._tensors)
            self._graphs = self._graphs or Graphs(device)
        recorder = self._graphs.record if self._graphs else record
        eager = Flattened(self._step(is_compiled), batch)
        taped = Flattened(self._step(is_compiled), batch, tape.run if tape.is_used else call)
        with dry_running(self._tensors, device):
            kernels = recorder(taped, replicas(inputs))
        return Recording(eager, kernels, tape if tape.is_used else None)

    def _try_out(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        def outcome(function: Flat) -> list[Any]:
            with dry_running(self._tensors, self._context.device):
                return copies([*function(*replicas(inputs)), *self._tensors])

        eager = recording.eager
        expected = outcome(eager)
        error = distance(outcome(recording.run), expected)
        if error and not error <= _NOISE * distance(outcome(eager), expected):
            raise Impure("a recording of it gave other numbers")

    def _start_over(self) -> None:
        self._changes += 1
        self._forget()
        self._seen.clear()
        if self._changes > _MOST_CHANGES:
            self._give_up(Impure("the model keeps changing in Python"))

    def _give_up(self, error: Exception) -> None:
        self._given_up = True
        self._forget()
        reason = str(error) if isinstance(error, Impure) else repr(error)[:200]
        level = logging.DEBUG if isinstance(error, Pointless) else logging.INFO
        log.log(level, "The step runs eagerly: %s.", reason)

    def _forget(self) -> None:
        self._on_trial, self._trusted, self._tensors = defaultdict(list), defaultdict(list), []
        self._graphs, self._watches, self._code = None, [], set()


def _keep(recording: Recording, recordings: list[Recording]) -> None:
    recordings[:] = [recording, *recordings][:_MOST_BRANCHES]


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
