"""A forward and backward pass, fused by torch's compiler.

That changes the rounding. So the first shape of batch is compiled before its first step and all
others never are, and which one that was is saved with the run.
"""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from stoker.accel.audit import (
    Audit,
    Flat,
    Flattened,
    ForwardBackward,
    LossAndGradients,
    copies,
    distance,
    dry_running,
    take_apart,
)
from stoker.accel.kernels import Kernels, MasksInOrder
from stoker.accel.purity import Impure, Prove
from stoker.accel.tape import Tape
from stoker.data.batches import Batch, at_own_start
from stoker.engine.precision import WithoutAutocast

_TOLERANCE = 0.01  # of the values' norm; rounding can flip a ReLU
_ROUNDING = 2  # times as far from fp32's result as the eager step's lies, under autocast
_MOST_ROUNDING = 0.1  # beyond which fp32's result is too far off to judge by

log = logging.getLogger(__name__)


@dataclass
class Compilation:
    """How far a run has come with one loss: no shape yet, compiled for one, or given up."""

    kernels: Kernels
    inexact: Callable[[str], None]
    batching: str
    """What decides the shapes. Once a fork or a resume changes it, the saved one never comes."""
    shape: str | None = None
    given_up: bool = False
    is_unchanged: Callable[[], bool] | None = None

    def holds(self) -> bool:
        if not self.given_up and self.is_unchanged and not self.is_unchanged():
            self.give_up("something outside the step has changed the model")
        return not self.given_up

    def renew(self) -> None:
        """For a change that the run makes itself, after which a resumed run would compile too."""
        if self.holds():
            self.is_unchanged = None

    def give_up(self, reason: str) -> None:
        self.given_up = True
        log.warning("The step is not compiled: %s.", reason)

    def state_dict(self) -> dict[str, Any]:
        return {"batching": self.batching, "shape": self.shape, "given_up": not self.holds()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["batching"] == self.batching:
            self.shape, self.given_up = state["shape"], state["given_up"]


class Compiled:
    def __init__(self, derive: ForwardBackward, prove: Prove, state: Compilation) -> None:
        self._derive, self._prove, self._state = derive, prove, state
        self._shape: Any = None
        self._run: Callable[[Sequence[Tensor]], LossAndGradients]

    def takes(self, batch: Batch, shape: Any) -> bool:
        """Compiles, if this is the first batch of the shape to compile."""
        state = self._state
        if self._shape is not None and state.is_unchanged:
            return bool(shape == self._shape) and state.holds()
        if shape is None or state.given_up or state.shape not in (None, repr(shape)):
            return False
        try:
            self._compile(Flattened(self._in_order, batch), take_apart(batch)[0])
        except Exception as error:  # the compiler's errors are of many unrelated classes
            state.give_up(_reason(error))
            if state.shape:
                state.inexact("it began compiled, and goes on without the compiler")
            return False
        self._shape, state.shape = shape, repr(shape)
        return True

    def __call__(self, batch: Batch) -> LossAndGradients:
        return self._run(take_apart(at_own_start(batch))[0])

    def _in_order(self, batch: Batch) -> LossAndGradients:
        with MasksInOrder():
            return self._derive(batch)

    def _compile(self, eager: Flattened, given: Sequence[Tensor]) -> None:
        with _disable_current_modes():
            reach = (tape := Tape()).prove(self._prove, lambda: eager(*copies(given)))
        if tape.is_used:
            raise Impure("it reads the task's step or progress")
        device, inputs = given[0].device, copies(given)
        changing = [*reach.tensors, *inputs]

        def outcome(function: Flat) -> tuple[list[Any], ...]:
            with dry_running(changing, device):
                values = copies(function(*inputs))
                return values[: eager.sums], values[eager.sums :], copies(reach.tensors)

        def precise(*tensors: Tensor) -> Any:
            with WithoutAutocast():
                return eager(*tensors)

        with _disable_current_modes():  # such as the first step's count of FLOPs
            with Audit(device) as audit:
                outcome(eager)
            audit.require_no_objection()
            is_unchanged = reach.watch()
            log.info("Compiling the step.")
            with dry_running(changing, device), warnings.catch_warnings(action="ignore"):
                compiled = _fused(eager, inputs, self._state.kernels)
            found = outcome(compiled)
            if not _agrees(found, outcome(eager), cache(lambda: outcome(precise))):
                raise Impure("the compiler's version of it gave other numbers")
        if not is_unchanged():
            raise Impure("the model keeps changing in Python")
        self._state.is_unchanged = is_unchanged
        # The compiled code takes the copies' strides for granted.
        has_gaps = [each.stride() for each in inputs] != [each.stride() for each in given]
        laid_out = copies if has_gaps else tuple
        self._run = lambda tensors: eager.result(compiled(*laid_out(tensors)))


def _agrees(
    found: Sequence[list[Any]],
    expected: Sequence[list[Any]],
    precise: Callable[[], Sequence[list[Any]]],
) -> bool:
    """Fused kernels round less often, so under autocast they may lie far from the eager ones.
    They must then be about as near to the result in full precision as those are."""
    for part, (compiled, eager) in enumerate(zip(found, expected, strict=True)):
        if distance(compiled, eager) <= _TOLERANCE:
            continue
        truth = [  # fp16 overflows on purpose now and then
            true.where(own.isfinite(), own) if isinstance(own, Tensor) else true
            for true, own in zip(precise()[part], eager, strict=True)
        ]
        rounding = distance(eager, truth)
        if not (rounding <= _MOST_ROUNDING and distance(compiled, truth) <= _ROUNDING * rounding):
            return False
    return True


def _fused(function: Flat, inputs: Sequence[Tensor], kernels: Kernels) -> Flat:
    """Inductor, the compiler behind torch.compile, on a trace of both passes. With no Dynamo
    in front, there are no guards to check on each call, and nothing is ever recompiled."""
    from torch._inductor import compile as inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    values: list[Any] = []

    def tensors_alone(*tensors: Tensor) -> list[Tensor]:
        values.extend(function(*tensors))
        return [value for value in values if isinstance(value, Tensor)]

    traced = make_fx(tensors_alone)(*inputs)
    constants = [(n, value) for n, value in enumerate(values) if not isinstance(value, Tensor)]
    held = _lift_tensors(traced)
    # Random numbers come from torch's own kernels, so that they are the eager ones.
    options: dict[str, Any] = {"fallback_random": True}
    # Otherwise, on a GPU, a stopwatch chooses among kernels that round differently.
    options |= {"cpp_wrapper": True} if inputs[0].is_cpu else {"deterministic": True}
    with torch.no_grad():
        kernel: Any = inductor(traced, [*held, *inputs], options)

    def run(*tensors: Tensor) -> list[Any]:
        with torch.no_grad(), torch._C._DisableTorchDispatch(), kernels.unwatched():
            results = list(kernel(*held, *tensors))
        for place, value in constants:
            results.insert(place, value)
        return results

    return run


def _lift_tensors(traced: torch.fx.GraphModule) -> list[Tensor]:
    """Makes the weights the first inputs. As attributes they would be taken for constants."""
    graph = traced.graph
    lifted: dict[Tensor, torch.fx.Node] = {}
    first = next(iter(graph.nodes))
    for node in list(graph.nodes):
        node.meta.clear()
        if node.op == "get_attr":
            tensor = getattr(traced, node.target)
            if tensor not in lifted:
                with graph.inserting_before(first):
                    lifted[tensor] = graph.placeholder(f"held_{len(lifted)}")
            node.replace_all_uses_with(lifted[tensor])
            graph.erase_node(node)
    traced.recompile()
    return [tensor.detach() for tensor in lifted]


def _reason(error: Exception) -> str:
    if "C++ compiler" in str(error) or "C compiler" in str(error):
        return "this machine has no C++ compiler"
    first_line = str(error).strip().partition("\n")[0][:200]
    return first_line if isinstance(error, Impure) else f"the compiler failed ({first_line})"
