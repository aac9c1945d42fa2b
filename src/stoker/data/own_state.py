"""Whether a data set has state of its own, which worker processes would each keep apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from stoker.data.batches import cloned, map_leaves
from stoker.state.randomness import borrowed_generators, seed_host
from stoker.state.reach import Reach
from stoker.state.snapshot import Snapshot, has_same_bits, is_writable, unchanged_values

_WIDEST = 1000  # a longer container holds samples, not settings
_SMALL_BYTES = 1 << 12  # a larger array does too


def reach_of(dataset: Any, *more: Any) -> Reach:
    """What reading can get at. A generator that only a constructor uses is not part of that."""
    reach = Reach({"data": dataset, "collate": more}, widest=_WIDEST, lazy=True)
    for function in reach.functions:  # which grows meanwhile
        if function.__name__ not in ("__init__", "__post_init__"):
            reach.open(function)
    return reach


@contextmanager
def reading_undone(*datasets: Any) -> Iterator[Callable[[], str | None]]:
    """For a look at the data that training is not to feel. It tells what has counted the reads."""
    reach = reach_of(*datasets)
    before = Snapshot(reach)

    def counter() -> str | None:
        rebound = ((names, name) for names, name, _ in before.rebound())
        numbers = (each.path_of(n) for each, n in rebound if type(each.get(n)) in (int, float))
        return next(numbers, None) or next(changed(tensors=True), None)

    with unchanged_values(small_values(reach)) as changed:
        try:
            yield counter
        finally:
            before.restore()


def small_values(reach: Reach) -> dict[str, Any]:
    values = (reach.tensors | reach.arrays).items()
    return {
        path: value for path, value in values if is_writable(value) and value.nbytes <= _SMALL_BYTES
    }


def own_randomness(reach: Reach) -> str | None:
    """Why the seed does not decide these samples, if it does not."""
    name = next((path.removeprefix("data.") for path in reach.generators), None)
    return name and f"the data set draws from a generator of its own, {name}"


def own_state(dataset: Any, collate: Any, index: Any) -> str | None:
    """Why a sample may depend on those that were read before it.

    A cache, or a file that is opened at the first read, changes no sample.
    """
    reach = reach_of(dataset, collate)
    if reason := own_randomness(reach):
        return reason
    if path := reach.first_iterator():
        return f"the data set takes from an iterator, {path}"

    def sample(seed: int) -> list[Any]:
        seed_host(seed)
        leaves: list[Any] = []
        map_leaves(leaves.append, collate([dataset[index]]))
        return list(map(cloned, leaves))

    before = Snapshot(reach)
    with borrowed_generators(), reading_undone(dataset, collate) as counter:
        sample(0)
        if not (path := counter()) and (path := before.first_change()):
            second = sample(1)
            before.restore()
            path = None if _are_equal(second, sample(1)) else path
    return path and f"reading changes {path}"


def _are_equal(leaves: list[Any], others: list[Any]) -> bool:
    return len(leaves) == len(others) and all(
        has_same_bits(one, other) if isinstance(one, Tensor) else repr(one) == repr(other)
        for one, other in zip(leaves, others, strict=True)
    )
