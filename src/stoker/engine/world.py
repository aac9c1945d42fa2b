"""The processes that train one model. Alone, every operation here is a no-op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host_group: Any = None
    """A gloo group, so that agreeing on something never waits for a GPU."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, produce: Callable[[], T]) -> T:
        """Runs in the first process alone, and gives its result to all."""
        if self.size == 1:
            return produce()
        result = produce() if self.leads else None
        message = [cloudpickle.dumps(result)]
        dist.broadcast_object_list(message, src=0, group=self.host_group)
        shared: T = result if self.leads else cloudpickle.loads(message[0])  # type: ignore[assignment]
        return shared

    def gather(self, value: T) -> list[T]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        messages: list[Any] = [None] * self.size
        dist.all_gather_object(messages, cloudpickle.dumps(value), group=self.host_group)
        return [value if n == self.rank else cloudpickle.loads(m) for n, m in enumerate(messages)]

    def greatest(self, *values: int) -> Sequence[int]:
        if self.size == 1:
            return values
        shared = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.host_group)
        return shared.tolist()

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor with its sum over the processes."""
        self._in_buckets(tensors, dist.all_reduce)

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor with the first process's."""
        self._in_buckets(tensors, lambda bucket: dist.broadcast(bucket, src=0))

    def _in_buckets(self, tensors: Sequence[Tensor], exchange: Callable[[Tensor], Any]) -> None:
        if self.size == 1:
            return
        with torch.no_grad():
            for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
                alike = [tensor for tensor in tensors if tensor.dtype == dtype]
                bucket = torch.cat([tensor.reshape(-1) for tensor in alike])
                exchange(bucket)
                parts = bucket.split([tensor.numel() for tensor in alike])
                for tensor, part in zip(alike, parts, strict=True):
                    tensor.copy_(part.view_as(tensor))
