"""Records the kernels that a function runs, and writes them out as straight-line Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.engine.fast.audit import Audit
from stoker.engine.fast.products import as_routed
from stoker.engine.fast.purity import Pointless
from stoker.engine.fast.signature import Flat

_MOST_BYTES = 256 << 20  # a recording keeps every intermediate tensor for a moment


@dataclass(frozen=True)
class _Line:
    targets: list[str]
    code: str
    reads: set[str]
    has_effect: bool


def record(function: Flat, inputs: Sequence[Tensor]) -> Flat:
    """Runs the function. Tensors other than `inputs` that it reads are held by reference."""
    with _Recorder(inputs) as recorder:
        outputs = function(*inputs)
    return recorder.program(list(outputs))


class _Recorder(Audit):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs[0].device)
        self._lines: list[_Line] = []
        self._constants: dict[str, Any] = {"no_autograd": torch._C._AutoDispatchBelowAutograd}
        # Autograd hands saved tensors back as new objects, so they are known by their memory.
        self._variables: dict[Any, str] = {}
        self._storages: set[int] = set()
        self._alive: list[Tensor] = []
        self._bytes = 0
        self._inputs = [self._define(tensor) for tensor in inputs]

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        super().saw(kernel, args, kwargs, result)
        if torch.Tag.inplace_view in kernel.tags or kernel.name() == "aten::as_strided":
            self.object(f"it depends on where a tensor lies in memory ({kernel.name()})")
        if self._objection:
            return
        results = result if isinstance(result, tuple | list) else [result]
        reads: set[str] = set()
        arguments = [self._spell(value, reads) for value in args]
        arguments += [f"{name}={self._spell(value, reads)}" for name, value in kwargs.items()]
        if kernel.is_view and (
            not reads or all(_memory(each) in self._variables for each in results)
        ):
            return  # a view of a constant is a constant, and one seen before has a name already
        # What a kernel changed in place keeps the name that it has.
        is_new = [isinstance(each, Tensor) and not (args and each is args[0]) for each in results]
        targets = [self._define(r) if new else "_" for r, new in zip(results, is_new, strict=True)]
        names = f"{', '.join(targets)}," if isinstance(result, tuple | list) else targets[0]
        callee = self._constant(as_routed(kernel, kernel._op))
        code = f"{names if targets else '_'} = {callee}({', '.join(arguments)})"
        self._lines.append(_Line(targets, code, reads, not kernel.is_view))

    def program(self, outputs: list[Any]) -> Flat:
        needed: set[str] = set()
        body = [f"return {self._spell(outputs, needed)}"]
        self.require_no_objection()
        for line in reversed(self._lines):
            if line.has_effect or needed & set(line.targets):
                # Freed at once, a tensor's memory serves the next while it is still in the cache.
                if last_uses := sorted(line.reads - needed):
                    body.append(f"del {', '.join(last_uses)}")
                body.append(line.code)
                needed |= line.reads
        head = f"def run({', '.join(self._inputs)}):\n with no_autograd():"
        scope = dict(self._constants)
        exec(compile("\n  ".join([head, *reversed(body)]), "<replayed step>", "exec"), scope)
        run: Flat = scope["run"]
        return run

    def _define(self, tensor: Tensor) -> str:
        self._alive.append(tensor)  # so that no later tensor takes its memory
        if (storage := tensor.untyped_storage()).data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            self._bytes += storage.nbytes()
        if self._bytes > _MOST_BYTES:
            raise Pointless("its kernels are large enough to set the pace")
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
            self.object("a tensor is sparse")
        elif name := self._variables.get(_memory(value)):
            reads.add(name)
            return name
        elif value.numel() and value.untyped_storage().data_ptr() in self._storages:
            self.object("a tensor was viewed out of sight")
        return self._constant(value)


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
