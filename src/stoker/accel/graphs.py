"""A step as a CUDA graph: the host launches all its kernels with one call."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from stoker.accel.audit import Audit, Flattened, replicas
from stoker.accel.purity import Pointless

_STRIDE = 4  # the host stays at most twice this many steps ahead


class Graphs:
    """One run's graphs. They never run at once, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._launches = 0
        self._marks = [torch.cuda.Event() for _ in range(2)]

    def record(self, function: Flattened, inputs: Sequence[Tensor]) -> Any:
        """Runs the function. The gradients that a graph returns last until the next launch."""
        places, graph = replicas(inputs), torch.cuda.CUDAGraph()
        self._require_room()
        with self._aside():
            # This pass also gives the stream its workspaces, which must not be made in a graph.
            with Audit(self._device) as audit, _waiting_is_an_objection(audit):
                function(*places)
            audit.require_no_objection()
            with _capturing(graph, self._pool):
                outputs = function(*places)
        sums, gradients = outputs[: function.sums], outputs[function.sums :]

        def launch(*tensors: Tensor) -> list[Any]:
            for place, tensor in zip(places, tensors, strict=True):
                place.copy_(tensor)
            graph.replay()
            self._keep_pace()
            return [each.clone() if type(each) is Tensor else each for each in sums] + gradients

        return launch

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


@contextmanager
def _waiting_is_an_objection(audit: Audit) -> Iterator[None]:
    """Some kernels wait for the GPU inside, and a capture that meets one fails half-way."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as heard:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(warning.message) for warning in heard):
        audit.object("one of its kernels waits for the GPU")


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """torch.cuda.graph, less its full collection of garbage, which takes longer than the rest."""
    collects = gc.isenabled()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    gc.disable()  # freeing an older graph now would spoil this one
    try:
        yield
    finally:
        if collects:
            gc.enable()
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(pool)
            raise


def _recover(pool: Any) -> None:
    """A failed capture leaves the allocator and the generator capturing. One that succeeds
    releases the generator, and keeps it the one that other graphs draw from."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device="cuda")
