"""The processes that train one model. Alone, every operation here is a no-op."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from stoker.data.batches import copy_into
from stoker.errors import TrainingError


def classes_in(value: Any) -> list[type]:
    """In the same order in every process that holds such a value."""
    found: dict[type, None] = {}

    def note(part: Any) -> int | None:
        if isinstance(part, type):
            found[part] = None
        return 0 if isinstance(part, type | Tensor) else None

    _pickled(value, note)
    return sorted(found, key=lambda each: (each.__module__, each.__qualname__))


def pack(value: Any, classes: Sequence[type] = ()) -> bytes:
    """The receiver has `classes`. Sent whole, one from a script would overwrite its methods."""
    places = {id(each): place for place, each in enumerate(classes)}
    tensors: list[Tensor] = []

    def place_of(part: Any) -> int | None:
        if isinstance(part, Tensor) and id(part) not in places:
            places[id(part)] = len(places)
            tensors.append(part)
        return places.get(id(part))

    torch.save((_pickled(value, place_of), tensors), buffer := io.BytesIO(), pickle_protocol=5)
    return buffer.getvalue()


def unpack(message: bytes, classes: Sequence[type] = ()) -> Any:
    """What was on the sender's GPU arrives on this process's own."""

    def here(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else storage

    rest, tensors = torch.load(io.BytesIO(message), map_location=here, weights_only=False)
    parts = [*classes, *tensors]

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return parts[place]

    return Reader(io.BytesIO(rest)).load()


def _pickled(value: Any, stand_in: Callable[[Any], int | None]) -> bytes:
    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | None:
            return stand_in(part)

    Writer(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


T = TypeVar("T")

_BUCKET_BYTES = 25 * 2**20


class LostProcess(TrainingError):
    """An exchange broke off, because another process failed or was killed."""


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host_group: Any = None
    """A gloo group with no time limit. Agreeing on something through it never waits for a GPU."""
    cause: Callable[[], Exception | None] = lambda: None
    """What happened to the process with which an exchange broke off."""
    cores: int | None = None
    """Of each process, where there are several. All count the fewest, to get the same bits."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, produce: Callable[[], T]) -> T:
        """Runs in the first process alone, and gives its result to all."""
        if self.size == 1:
            return produce()
        result = produce() if self.leads else None
        message = [pack(result)]
        self._exchange(dist.broadcast_object_list, message, src=0, group=self.host_group)
        shared: T = result if self.leads else unpack(message[0])  # type: ignore[assignment]
        return shared

    def gather(self, value: T, *, like: Any = None) -> list[T]:
        """Every process's value, by rank. All hold `like`, so its classes are not sent."""
        if self.size == 1:
            return [value]
        classes, messages = classes_in(like), [b""] * self.size
        self._exchange(dist.all_gather_object, messages, pack(value, classes), self.host_group)
        return [value if n == self.rank else unpack(m, classes) for n, m in enumerate(messages)]

    def greatest(self, *values: int) -> Sequence[int]:
        if self.size == 1:
            return values
        shared = torch.tensor(values, dtype=torch.int64)
        self._exchange(dist.all_reduce, shared, dist.ReduceOp.MAX, group=self.host_group)
        return shared.tolist()

    def wait_for_all(self) -> None:
        """After the first process has worked alone, since a GPU's exchange would time out."""
        self.greatest(0)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor with its sum over the processes."""
        self._in_buckets(tensors, dist.all_reduce)

    def begin_adding_up(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Sums it in place, beside other work. Gives a function that waits for that."""
        work = self._exchange(dist.all_reduce, tensor, group=self._group_for(tensor), async_op=True)

        def wait() -> Tensor:
            self._exchange(work.wait)
            return tensor

        return wait

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor with the first process's. Sparse ones are taken as constant."""
        dense = [tensor for tensor in tensors if tensor.layout is torch.strided]
        self._in_buckets(dense, dist.broadcast, src=0)

    def _in_buckets(self, tensors: Sequence[Tensor], operation: Any, **how: Any) -> None:
        if self.size == 1:
            return
        with torch.no_grad():
            for members in buckets(tensors):
                if len(members) == 1 and members[0].is_contiguous():
                    self._exchange(operation, members[0], group=self._group_for(members[0]), **how)
                    continue
                bucket = torch.cat([tensor.reshape(-1) for tensor in members])
                self._exchange(operation, bucket, group=self._group_for(bucket), **how)
                if operation is dist.broadcast and self.leads:
                    continue
                parts = bucket.split([tensor.numel() for tensor in members])
                for tensor, part in zip(members, parts, strict=True):
                    copy_into(tensor, part.view_as(tensor))  # position ids are often expanded

    def _group_for(self, tensor: Tensor) -> Any:
        return self.host_group if tensor.is_cpu else None

    def _exchange(self, operation: Any, *arguments: Any, **how: Any) -> Any:
        try:
            return operation(*arguments, **how)
        except RuntimeError as error:
            raise self.cause() or LostProcess(f"another process is gone: {error}") from None


def buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Few exchanges, with little memory beside the tensors themselves."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        members: list[Tensor] = []
        size = 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            if members and size + tensor.nbytes > _BUCKET_BYTES:
                yield members
                members, size = [], 0
            members.append(tensor)
            size += tensor.nbytes
        yield members
