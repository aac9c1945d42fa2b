"""The sum of an update's gradients over the processes, begun while the backward pass goes on.

Buckets follow from the parameters alone, and every process sends all of them in one order, whatever
its passes did. So collectives always match, and a resumed run rounds as the unbroken one.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from stoker.distributed.world import World, buckets
from stoker.errors import ConfigError

T = TypeVar("T")


class GradientSum:
    """Serves one update of one optimiser."""

    def __init__(
        self, parameters: Mapping[str, Tensor], world: World, order: Iterable[Tensor] | None
    ) -> None:
        """`order` is that in which a forward pass is likely to use them. With none, all is sent
        after the passes, as it must be if they have collectives of their own."""
        self._parameters, self._world = parameters, world
        self._early = [] if order is None else _early_buckets(parameters.values(), order)
        self._start()

    def _start(self) -> None:
        self._unsent = deque(self._early)
        self._sums: list[Callable[[], Tensor]] = []
        self._found: set[Tensor] = set()  # the sent parameters that had a gradient here
        self._carried: dict[Tensor, int] = {}  # how many of the last pass's arrivals each took

    def over(self, attempts: Callable[[], Iterable[T]]) -> Iterator[T]:
        """One process's attempts at the passes. If they are given up, as when memory runs out,
        it still sends every bucket, since the others may have. All may then begin again."""
        self._start()
        yield from attempts()
        while self._unsent:
            self._send()
        for wait in self._sums:
            wait()

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around the backward pass of the last micro-batch."""
        arrivals = Counter[Tensor]()

        def arrive(parameter: Tensor, *_: Any) -> None:
            arrivals[parameter] += 1
            if arrivals[parameter] == self._carried.get(parameter):
                parameter.grad = None  # the pass is being repeated, and this much has been sent
            while self._unsent and all(map(arrivals.get, reversed(self._unsent[0]))):
                self._carried |= {member: arrivals[member] for member in self._send()}

        # On autograd's nodes, so that the user's parameters are left as they are.
        nodes = {
            p: get_gradient_edge(p).node for each in self._early for p in each if p.requires_grad
        }
        with ExitStack() as hooks:
            for parameter, node in nodes.items():
                hooks.enter_context(node.register_hook(partial(arrive, parameter)))
            yield

    def finish(self, count: Any, *, has_samples: bool, allow_unused: bool) -> Tensor:
        """Leaves the sums in `.grad`, and returns that of the loss's count."""
        sent = {parameter for members in self._early for parameter in members}
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad or p in sent}
        if not trained:
            return torch.ones(())
        if has_samples and not allow_unused:
            self._check_used(trained)
        # What no process used keeps no gradient, and so stands still as it would on one device.
        rest, used = list(trained.values()), set()
        if sent or allow_unused:
            # Reentrant checkpointing may add to a gradient after its bucket has gone.
            marks = [p.grad is not None for p in rest] + [p in self._found for p in rest]
            agreed = self._world.greatest(*marks)
            used = {p for p, mark in zip(rest, agreed[len(rest) :], strict=True) if mark}
            rest = [p for p, mark in zip(rest, agreed, strict=False) if mark]
        for parameter in rest:
            parameter.grad = _dense_gradient(parameter)
        first = next(iter(self._parameters.values()))
        dtype = torch.promote_types(first.dtype, torch.float32)
        total = torch.as_tensor(count, device=first.device).detach().to(dtype, copy=True)
        self._world.add_up([*map(_dense_gradient, rest), total])
        for members in reversed(self._early):
            parts = self._sums.pop()().split([member.numel() for member in members])
            for parameter, part in zip(members, parts, strict=True):
                if parameter in used:
                    _add_to_gradient(parameter, part.view_as(parameter))
        return total

    def _send(self) -> list[Tensor]:
        """The gradients move into the bucket, so they are never held twice."""
        members = self._unsent[0]
        with torch.no_grad():
            bucket = torch.cat([_dense_gradient(member).reshape(-1) for member in members])
        self._sums.append(self._world.begin_adding_up(bucket))
        self._found.update(member for member in members if member.grad is not None)
        for member in members:
            member.grad = None
        return self._unsent.popleft()

    def _check_used(self, trained: Mapping[str, Tensor]) -> None:
        lacking = (name for name, p in trained.items() if p.grad is None and p not in self._found)
        if unused := [name for name in lacking if trained[name].requires_grad]:
            raise ConfigError(
                f"{', '.join(unused[:5])} got no gradient in process {self._world.rank}. If the "
                "model leaves parts out on purpose, set find_unused_parameters: true."
            )


def _early_buckets(parameters: Iterable[Tensor], order: Iterable[Tensor]) -> list[list[Tensor]]:
    """As the backward pass would fill them. The last is left out: it goes with the count."""
    places = {parameter: place for place, parameter in enumerate(order)}

    def place_of(parameter: Tensor) -> int:
        return -places.get(parameter, len(places))

    trained = sorted((p for p in parameters if p.requires_grad), key=place_of)
    plain = [p for p in trained if getattr(p, "grad_dtype", p.dtype) == p.dtype]
    return sorted(buckets(plain), key=lambda members: place_of(members[-1]))[:-1]


def _dense_gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        return torch.zeros_like(parameter)
    if parameter.grad.is_sparse:
        raise ConfigError("several devices need dense gradients. Build embeddings without sparse.")
    return parameter.grad


def _add_to_gradient(parameter: Tensor, values: Tensor) -> None:
    if parameter.grad is not None:
        parameter.grad.add_(values)
    elif parameter.is_contiguous():
        parameter.grad = values
    else:  # fused optimisers need it to lie in memory as its parameter does
        parameter.grad = torch.empty_like(parameter).copy_(values)
