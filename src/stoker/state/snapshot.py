"""What Python objects held at one time: to see what has changed since, and to put it back."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import call, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.state.reach import MISSING, SCALARS, Names, Reach, is_dense, memory_of

SMALL_ARRAY = 1 << 16
"""The bytes of an array that can be compared before each step."""


class Snapshot:
    """What each name and container held at one time. The values in tensors are not part of it."""

    def __init__(self, reach: Reach, only: Collection[Any] | None = None) -> None:
        """`only` has keys of `Reach.holdings`."""

        def chosen(kind: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in kind.items() if only is None or memory_of(v) in only}

        names = (n for n in reach.names if only is None or n.key in only)
        self.reach = reach
        self._arrays = [
            each for each in chosen(reach.arrays).values() if each.nbytes <= SMALL_ARRAY
        ]
        self.names = [(each, each.read()) for each in names]
        self.containers = {k: (v, contents(v)) for k, v in chosen(reach.containers).items()}
        self.generators = {k: (v, generator_state(v)) for k, v in chosen(reach.generators).items()}

    def rebound(self) -> Iterator[tuple[Names, str, Any]]:
        """Each name that stands for another thing now, with what it stood for."""
        for names, before in self.names:
            now = names.read()
            if list(now) == list(before) and all(map(is_, now.values(), before.values())):
                continue
            for name in before | now:
                if not is_same(before.get(name, MISSING), now.get(name, MISSING)):
                    yield names, name, before.get(name, MISSING)

    def refilled(self) -> Iterator[str]:
        for path, (container, before) in self.containers.items():
            now = contents(container)
            if len(now) != len(before) or not all(map(is_same, before, now)):
                yield path

    def growth(self) -> dict[str, list[Any]]:
        """Of the containers that have only been added to, the new items."""
        grown = {}
        for path in self.refilled():
            container, first = self.containers[path]
            now = contents(container)
            if isinstance(container, set) and container.issuperset(first):
                grown[path] = list(container.difference(first))
            elif len(now) > len(first) and all(map(is_same, first, now)):
                grown[path] = now[len(first) :]
        return grown

    def advanced(self) -> Iterator[str]:
        return (k for k, (v, before) in self.generators.items() if generator_state(v) != before)

    def first_change(self) -> str | None:
        paths = (names.path_of(name) for names, name, _ in self.rebound())
        return next(chain(paths, self.refilled(), self.advanced()), None)

    def restore(self) -> None:
        for names, name, before in list(self.rebound()):
            names.set(name, before)
        for path in list(self.refilled()):
            refill(*self.containers[path])
        for path in list(self.advanced()):
            set_generator_state(*self.generators[path])

    def watch(self, readers: Iterable[Callable[[], Any]] = ()) -> Callable[[], bool]:
        """A test that nothing has changed, quick enough for each step. `readers` add values."""
        views: list[Collection[Any]] = []
        variables: list[Callable[[], Any]] = []
        for names, _ in self.names:
            if names.only is None:
                is_class = isinstance(names.owner, type)
                views.append((vars(names.owner) if is_class else names.owner).values())
            elif isinstance(names.owner, dict):
                variables += [functools.partial(names.owner.get, name) for name in names.only]
            else:
                read = (
                    getattr if isinstance(names.owner, Tensor) else lambda _, n, s=names: s.get(n)
                )
                variables += [functools.partial(read, names.owner, name) for name in names.only]
        for container, _ in self.containers.values():
            has_values = container and isinstance(container, dict)
            views += [container, container.values()] if has_values else [container]
        # Most are a module's empty tables of hooks, for which one look is enough.
        empty, views = [view for view in views if not view], list(filter(None, views))
        readers = [
            *readers,
            *(functools.partial(generator_state, g) for g, _ in self.generators.values()),
        ]
        readers += [array.tobytes for array in self._arrays]
        readers.append(lambda: list(map(type, self.reach.instances)))

        def held() -> list[Any]:
            return [*map(call, variables), *chain.from_iterable(views)]

        sizes, objects, values = list(map(len, views)), held(), list(map(call, readers))

        def is_unchanged() -> bool:
            nonlocal sizes, objects
            if list(map(call, readers)) != values:
                return False
            has_same_sizes = not any(empty) and list(map(len, views)) == sizes
            if has_same_sizes and all(map(is_, held(), objects)):
                return True
            if self.first_change():
                return False
            sizes, objects = list(map(len, views)), held()  # a number was replaced by its equal
            return True

        return is_unchanged


def is_same(one: Any, other: Any) -> bool:
    return one is other or (
        type(one) is type(other) and type(one) in SCALARS and repr(one) == repr(other)
    )


def contents(container: Any) -> list[Any]:
    """A dict's keys and values take turns."""
    return list(
        chain.from_iterable(container.items()) if isinstance(container, dict) else container
    )


def refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def generator_state(generator: Any) -> Any:
    """Made of numbers, text and bytes, so that it can be compared and saved."""

    def listed(state: Any) -> Any:
        if isinstance(state, dict):
            return {key: listed(part) for key, part in state.items()}
        return state.tolist() if isinstance(state, np.ndarray) else state

    match generator:
        case torch.Generator():
            return generator.get_state().numpy().tobytes()
        case np.random.Generator():
            return listed(generator.bit_generator.state)
        case np.random.RandomState():
            return listed(generator.get_state(legacy=False))
    return generator.getstate()


def set_generator_state(generator: Any, state: Any) -> None:
    match generator:
        case torch.Generator():
            generator.set_state(torch.tensor(list(state), dtype=torch.uint8))
        case np.random.Generator():
            generator.bit_generator.state = state
        case np.random.RandomState():
            generator.set_state(state)
        case _:
            generator.setstate(state)


@contextmanager
def unchanged_values(values: Mapping[str, Any]) -> Iterator[Callable[..., Iterator[str]]]:
    """These tensors and arrays are as they were afterwards. Meanwhile, it tells which arrays have
    changed and which tensors have been given other memory or, with `tensors`, other values."""
    before = {path: copy_of(value) for path, value in values.items() if is_writable(value)}
    places = {path: value.data for path, value in values.items() if is_dense(value)}

    def moved() -> list[str]:
        return [path for path, was in places.items() if values[path].data_ptr() != was.data_ptr()]

    def changed(paths: Iterable[str]) -> Iterator[str]:
        return (path for path in paths if not has_same_bits(values[path], before[path]))

    arrays = [path for path in before if path not in places]
    try:
        yield lambda tensors=False: chain(moved(), changed(before if tensors else arrays))
    finally:
        for path in moved():
            values[path].data = places[path]
        # A GPU is not asked, and what the host holds may be read-only memory.
        on_device = {path for path in before if path in places and not values[path].is_cpu}
        for path in (*on_device, *changed(before.keys() - on_device)):
            overwrite(values[path], before[path])


def is_writable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not isinstance(value, np.memmap)
    return is_dense(value) and 0 not in value.stride()


def copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value.copy()


def has_same_bits(one: Any, other: Any) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if isinstance(one, np.ndarray):
        return bool(one.tobytes() == other.tobytes())
    return one.device == other.device and torch.equal(bytes_of(one), bytes_of(other))


def bytes_of(tensor: Tensor) -> Tensor:
    whole = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return whole.as_strided([whole.numel()], [1]).view(torch.uint8)


def overwrite(value: Any, saved: Any) -> None:
    if isinstance(value, np.ndarray):
        value[...] = saved
    elif (value.shape, value.dtype) == (saved.shape, saved.dtype):
        value.data.copy_(saved)
    else:
        value.data = saved.to(value.device, copy=True)
