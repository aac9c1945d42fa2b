"""A step as a CUDA graph: the host launches all its kernels with one call.

A step that reads a tensor's value is several graphs, and the host checks each value between two.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from stoker.accel.audit import Audit, Flat, Flattened, replicas
from stoker.accel.guards import Check, Guards, gives_number
from stoker.accel.purity import Impure, Pointless
from stoker.data.batches import tensors_of
from stoker.engine.flops import KernelWatcher

_STRIDE = 4  # the host stays at most twice this many steps ahead


class Graphs:
    """One run's graphs. They never run at once, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._launches = 0
        self._marks = [torch.cuda.Event() for _ in range(2)]

    def record(
        self, function: Flattened, inputs: Sequence[Tensor], guards: Guards
    ) -> tuple[Flat, int]:
        """Runs the function. The gradients that a graph returns last until the next launch. With
        it come the bytes that it keeps for itself."""
        self._require_room()
        given = replicas(inputs)
        with self._aside():
            # This pass also gives the stream its workspaces, which must not be made in a graph.
            with _WaitingAudit(self._device, guards) as audit, audit.listening():
                function(*replicas(inputs))
            audit.require_no_objection()
            with _Pieces(self._pool, audit.reads).capturing() as pieces:
                outputs = function(*given)
        places, (*guarded, (last, _)) = [each.detach() for each in given], pieces
        sums, gradients = outputs[: function.sums], outputs[function.sums :]

        def launch(*tensors: Tensor) -> list[Any]:
            for place, tensor in zip(places, tensors, strict=True):
                place.copy_(tensor.detach() if tensor.requires_grad else tensor)
            for graph, read in guarded:
                graph.replay()
                read()
            last.replay()
            self._keep_pace()
            return [each.clone() if type(each) is Tensor else each for each in sums] + gradients

        return launch, sum(each.nbytes for each in tensors_of([places, gradients]))

    def _require_room(self) -> None:
        """A graph keeps a step's memory for good, and evaluation needs its own beside that."""
        step = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        if 2 * step > torch.cuda.mem_get_info(self._device)[0]:
            raise Pointless("a graph of it would take too much of the GPU's memory")

    def _keep_pace(self) -> None:
        """The GPU is never left idle, but a long queue would delay a stop and pile up batches."""
        self._launches += 1
        if self._launches % _STRIDE == 0:
            self._marks.reverse()
            self._marks[0].record()
            self._marks[1].synchronize()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)


class _WaitingAudit(Audit):
    """Some kernels wait for the GPU inside, and a capture that meets one fails half-way."""

    def __init__(self, device: torch.device, guards: Guards) -> None:
        super().__init__(device, guards)
        self.reads: list[tuple[Any, Any]] = []
        """Each number that the pass has waited for, with its check."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not gives_number(func):
            return super().__torch_dispatch__(func, types, args, kwargs)
        with _sync_debug_mode("default"):
            number = super().__torch_dispatch__(func, types, args, kwargs)
        self.reads.append((number, self.check))
        return number

    @contextmanager
    def listening(self) -> Iterator[None]:
        with (
            warnings.catch_warnings(record=True, action="always") as heard,
            _sync_debug_mode("warn"),
        ):
            yield
        if any("called a synchronizing" in str(warning.message) for warning in heard):
            self.object("one of its kernels waits for the GPU")


@contextmanager
def _sync_debug_mode(mode: str) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _Pieces(KernelWatcher):
    """Cuts a capture wherever the pass reads a number. Nothing runs during a capture, so the pass
    is told the one that it read before."""

    def __init__(self, pool: Any, reads: Sequence[tuple[Any, Check]]) -> None:
        super().__init__()
        self._pool, self._reads = pool, reads
        self._pieces: list[tuple[torch.cuda.CUDAGraph, Callable[[], object]]] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def capturing(self) -> Iterator[list[tuple[torch.cuda.CUDAGraph, Callable[[], object]]]]:
        """Each graph, with the read that follows it. It is torch.cuda.graph, less its full
        collection of garbage, which takes longer than the rest."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with ExitStack() as stack:
            if gc.isenabled():
                gc.disable()  # freeing an older graph now would spoil this one
                stack.callback(gc.enable)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # between two reads
            # transformers asks, and would then take another way than the eager pass does.
            asking = torch.cuda.is_current_stream_capturing
            stack.callback(setattr, torch.cuda, "is_current_stream_capturing", asking)
            torch.cuda.is_current_stream_capturing = lambda: False
            self._begin()
            stack.callback(self._end, lambda: None)
            if self._reads:  # one thread must begin and end each graph, in the backward pass too
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(self)
            yield self._pieces
        if len(self._pieces) != len(self._reads) + 1:
            raise Impure("it does not read the same values in every pass")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not gives_number(func):
            return func(*args, **(kwargs or {}))
        number, check = self._reads[len(self._pieces)]
        held = [each.detach() if isinstance(each, Tensor) else each for each in args]
        self._end(lambda: check(func(*held, **(kwargs or {}))))
        self._begin()
        return number

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._graph = graph

    def _end(self, read: Callable[[], object]) -> None:
        graph, self._graph = self._graph, None
        if graph is None:
            return
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(self._pool)
            raise
        self._pieces.append((graph, read))


def _recover(pool: Any) -> None:
    """A failed capture leaves the allocator and the generator capturing. One that succeeds
    releases the generator, and keeps it the one that other graphs draw from."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device="cuda")
