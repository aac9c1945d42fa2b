"""Records the kernels that a function runs, and writes them out as straight-line Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.engine.fast.purity import Impure
from stoker.engine.flops import KernelWatcher

_UNPREDICTABLE = frozenset(
    {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
)
# The first wraps values that were read out of sight; the second bakes in a place in memory.
_OPAQUE = ("aten::lift_fresh", "aten::as_strided")


@dataclass(frozen=True)
class Program:
    run: Callable[..., list[Any]]
    """From tensors like the recorded inputs to the outputs. It needs gradients to be off."""
    is_random: bool


@dataclass(frozen=True)
class _Line:
    targets: list[str]
    code: str
    reads: set[str]
    has_effect: bool


def record(function: Callable[[], list[Any]], inputs: Sequence[Tensor]) -> Program:
    """Runs the function. Tensors other than `inputs` that it reads are held by reference."""
    with _Recorder(inputs) as recorder:
        outputs = function()
    return recorder.program(outputs)


class _Recorder(KernelWatcher):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._lines: list[_Line] = []
        self._constants: dict[str, Any] = {}
        # Autograd hands saved tensors back as new objects, so they are known by their memory.
        self._variables: dict[Any, str] = {}
        self._storages: set[int] = set()
        self._alive: list[Tensor] = []
        self._inputs = [self._define(tensor) for tensor in inputs]
        self._is_random = False
        self._objection: str | None = None

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tags, results = set(kernel.tags), result if isinstance(result, tuple | list) else [result]
        if kernel is torch.ops.aten.index.Tensor and all(
            i is None or i.dtype == torch.int64 for i in args[1]
        ):
            tags -= _UNPREDICTABLE  # only a mask makes its shape depend on the data
        is_plain = all(
            each is None
            or (type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided)
            for each in results
        )
        if tags & _UNPREDICTABLE or kernel.name() in _OPAQUE or not is_plain:
            self._objection = (
                self._objection or f"{kernel.name()} depends on the values in a tensor"
            )
            return
        reads: set[str] = set()
        arguments = [self._spell(value, reads) for value in args]
        arguments += [f"{name}={self._spell(value, reads)}" for name, value in kwargs.items()]
        if kernel.is_view and (
            not reads or all(_memory(each) in self._variables for each in results)
        ):
            return  # a view of a constant is a constant, and one seen before has a name already
        is_random = torch.Tag.nondeterministic_seeded in tags
        self._is_random |= is_random
        targets = ["_" if each is None else self._define(each) for each in results]
        names = f"{', '.join(targets)}," if isinstance(result, tuple | list) else targets[0]
        code = f"{names if targets else '_'} = {self._constant(kernel._op)}({', '.join(arguments)})"
        self._lines.append(_Line(targets, code, reads, not kernel.is_view))

    def program(self, outputs: list[Any]) -> Program:
        needed: set[str] = set()
        body = [f"return {self._spell(outputs, needed)}"]
        if self._objection:
            raise Impure(self._objection)
        for line in reversed(self._lines):
            if line.has_effect or needed & set(line.targets):
                # Freed at once, a tensor's memory serves the next while it is still in the cache.
                if last_uses := sorted(line.reads - needed):
                    body.append(f"del {', '.join(last_uses)}")
                body.append(line.code)
                needed |= line.reads
        source = "\n    ".join([f"def run({', '.join(self._inputs)}):", *reversed(body)])
        scope = dict(self._constants)
        exec(compile(source, "<replayed step>", "exec"), scope)
        return Program(scope["run"], self._is_random)

    def _define(self, tensor: Tensor) -> str:
        self._alive.append(tensor)  # so that no later tensor takes its memory
        self._storages.add(tensor.untyped_storage().data_ptr())
        name = self._variables[_memory(tensor)] = f"v{len(self._alive)}"
        return name

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _spell(self, value: Any, reads: set[str]) -> str:
        """The source holds nothing but generated names, and those of keyword arguments."""
        if isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value):
            return f"[{', '.join(self._spell(item, reads) for item in value)}]"
        if not isinstance(value, Tensor):
            return self._constant(value)
        if value.layout != torch.strided:
            self._objection = self._objection or "a tensor is sparse"
        elif name := self._variables.get(_memory(value)):
            reads.add(name)
            return name
        elif value.numel() and value.untyped_storage().data_ptr() in self._storages:
            self._objection = self._objection or "a tensor was viewed out of sight"
        return self._constant(value)


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
