"""Saves what training changes outside any state_dict: counters, plain tensors, lists, globals."""

import collections
import enum
import logging
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from stoker.state.objects import (
    TORCHS_CLASSES,
    Lost,
    act_alike,
    is_plain_class,
    is_record,
    lost_error,
    returns_nothing,
)
from stoker.state.reach import MISSING, SCALARS, Names, Reach, is_dense, memory_of
from stoker.state.snapshot import (
    Snapshot,
    bytes_of,
    contents,
    generator_state,
    is_same,
    is_writable,
    overwrite,
    refill,
    set_generator_state,
)

Changes = dict[str, dict[str, Any]]
"""By kind (`names`, `contents`, `values`, `generators`, `unsaved`), and then by path."""

OPTIMIZER_STATE = ("state", "param_groups", "defaults")
"""The attributes that an optimiser's own state_dict stands for."""

WIDEST = 10_000
"""The items of a longer container are taken for data, which nothing changes."""

_IMPORT = "import"
_KINDS = ("names", "contents", "values", "generators")
_CONTAINERS = {
    kind.__name__: kind for kind in (list, set, dict, collections.OrderedDict, collections.Counter)
}
_SEQUENCES = {kind.__name__: kind for kind in (tuple, frozenset, torch.Size)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_HOOKS = re.compile(r"\._\w+_hooks\w*(#\d+)?$")
_OTHER_HOOKS = re.compile(r"[. ]_\w*(backward|grad|state_dict)\w*_hooks?(#\d+)?$")
_WATCHING = "watching "
"""Begins the digest of hooks that return nothing."""
_MOST_BYTES = 256 << 20  # under one name. More is a cache, not what a run has learned

log = logging.getLogger(__name__)


class _Unsavable(Exception):
    pass


@dataclass
class _Scope:
    """Of one pass over the changes."""

    paths: Mapping[int, str]
    """The objects that may be referred to."""
    learning: Collection[int] = ()
    makes_objects: bool = True
    has_made_objects: bool = False
    depth: int = 0
    """Of new objects within each other."""
    met: dict[Any, bool] = field(default_factory=dict)

    def meet(self, value: Any) -> None:
        """A part that a new object shares with anything would come back as two."""
        key, is_part = memory_of(value), self.depth > 0
        if key in self.met and (is_part or self.met[key]):
            raise _Unsavable
        self.met[key] = is_part


class Attributes:
    """Compares all that some objects can reach with what it was when the run began."""

    def __init__(
        self,
        reach: Reach,
        values: Mapping[str, Any],
        device: torch.device,
        describe: Callable[[Any], str] = lambda value: type(value).__name__,
        *,
        saves_containers: bool = True,
    ) -> None:
        """`values` are the tensors and arrays whose numbers are not kept elsewhere. `describe`
        gives a digest of what cannot be saved."""
        self._saves_containers = saves_containers
        self._reach, self._start = reach, Snapshot(reach)
        self._describe, self._device = describe, device
        self._paths = {id(value): path for path, value in reach.objects.items()}
        self._holders: dict[str, Names] = {}
        for names in reach.names:  # a module has several under one path
            label = names.path
            while label in self._holders:
                label += "'"
            self._holders[label] = names
        self._labels = {id(names): label for label, names in self._holders.items()}
        self._values = {path: value for path, value in values.items() if is_writable(value)}
        self._digests = {path: digest(value) for path, value in self._values.items()}
        self._memory = {memory_of(value) for value in reach.tensors.values()}
        self._known: Changes = collections.defaultdict(dict)
        """What has been a change stays one, even on objects that had it when they came."""
        self._expected: dict[str, str] = {}
        optimizers = (each for each in reach.instances if isinstance(each, torch.optim.Optimizer))
        self._optimizers = {id(vars(each)) for each in optimizers}
        self._bytes, self._scope = 0, _Scope({})

    def changes(self, *, makes_objects: bool = True) -> Changes:
        """For going on with the run."""
        if makes_objects:
            found = self._changes(_Scope(self._paths, self._learning()))
            # What is not saved may hold the old object, and would be cut off from a new one.
            if not (found["unsaved"] and self._scope.has_made_objects):
                return self._remembered(found)
        return self._remembered(self._changes(_Scope(self._paths, makes_objects=False)))

    def changes_within(self, paths: Collection[str]) -> Changes:
        """For predicting, where only the objects at `paths` will be at hand."""
        found = self._changes(_Scope({k: v for k, v in self._paths.items() if v in paths}), paths)
        return {kind: self._within(paths, kind, entries) for kind, entries in found.items()}

    def _within(self, paths: Collection[str], kind: str, entries: Mapping[str, Any]) -> Any:
        return {key: each for key, each in entries.items() if self.owner(kind, key) in paths}

    def _learning(self) -> set[int]:
        """An optimiser would not know such a parameter again, if it were made anew."""
        model = self._reach.objects.get("model")
        held = [*model.parameters()] if isinstance(model, nn.Module) else []
        for each in self._reach.instances:
            if isinstance(each, torch.optim.Optimizer):
                held += (parameter for group in each.param_groups for parameter in group["params"])
        return set(map(id, held))

    def _remembered(self, found: Changes) -> Changes:
        for kind in _KINDS:
            self._known[kind] |= {
                key: [saved[0]] if kind == "names" else None for key, saved in found[kind].items()
            }
        return found

    def _changes(self, scope: _Scope, owners: Collection[str] | None = None) -> Changes:
        start, known, self._scope = self._start, self._known, scope
        found: Changes = {kind: {} for kind in (*_KINDS, "unsaved")}

        def note(kind: str, key: str, encode: Callable[[Any], Any] | None) -> None:
            if owners is None or self.owner(kind, key) in owners:
                self._note(found, kind, key, encode)

        rebound = {
            f"{self._labels[id(names)]} {name}": before if type(before) in _PLAIN else None
            for names, name, before in start.rebound()
            if isinstance(name, str)
            if not (id(names.owner) in self._optimizers and name in OPTIMIZER_STATE)
        }
        for key, before in (rebound | {k: v[0] for k, v in known["names"].items()}).items():
            note("names", key, partial(self._rebinding, before))
        for path in dict.fromkeys([*start.refilled(), *known["contents"]]):
            note("contents", path, lambda held: self._items(contents(held)))
        for path, value in self._values.items():
            if path in known["values"] or digest(value) != self._digests[path]:
                note("values", path, self._numbers)
        for path in dict.fromkeys([*start.advanced(), *known["generators"]]):
            found["generators"][path] = generator_state(self._reach.generators[path])
        for key in known["unsaved"]:
            kind, _, path = key.partition(" ")
            note(kind, path, None)
        # Such a module was not watched, and matches nothing that a later process has.
        found["unsaved"] |= {f"{_IMPORT} {name}": "" for name in self.late_imports()}
        return found

    def restore(
        self,
        changes: Changes,
        *,
        is_used: bool = False,
        is_fork: bool = False,
        keeps_growth: bool = False,
    ) -> None:
        """Objects that are `is_used` have been through this run, so their paths may have moved.
        In a fork, a number that the user has set otherwise since stays so. With `keeps_growth`,
        so does a container that has more in it now."""
        known = self._known
        for kind in _KINDS:
            for key, saved in changes[kind].items():
                try:
                    if (
                        keeps_growth
                        and kind == "contents"
                        and len(contents(self._find(kind, key))) > len(saved)
                    ):
                        continue
                    self._restore(kind, key, saved, is_used, is_fork)
                    known[kind][key] = [saved[0]] if kind == "names" else None
                except (_Unsavable, KeyError):  # a fork's code may have no such thing
                    known["unsaved"][f"{kind} {key}"] = None
        known["unsaved"] |= changes["unsaved"]
        self._expected = changes["unsaved"]

    def lost(self) -> str | None:
        """After `restore`, a thing that was not saved, and is not as it was at the checkpoint."""
        now = self.changes()["unsaved"] if self._expected else {}
        for key, then in self._expected.items():
            if now.get(key) != then or key.startswith(_IMPORT):
                return self.title(*key.split(" ", 1))
        return self._reach.first_iterator()

    def refuse_lost(self) -> None:
        """After `restore`, for predicting: the objects must not pass for what they are not."""
        now = self._changes(_Scope(self._paths))["unsaved"] if self._known["unsaved"] else {}
        for key in filter(bears_on_predictions, self._known["unsaved"]):
            then, (kind, _, path) = self._expected.get(key), key.partition(" ")
            try:
                value = self._find(kind, path)
            except KeyError:  # a checkpoint has the task's and the callbacks' too
                continue
            if then is not None and then == now.get(key, self._describe(value)):
                continue
            title, (label, _, name) = self.title(kind, path), path.rpartition(" ")
            if then and then.startswith(_WATCHING):
                log.warning("Predicting without the hooks that training left in %s.", title)
            elif kind == "names" and id(self._holders[label].owner) in self._attribute_dicts():
                self._holders[label].set(name, Lost(title))  # the model may only ever write it
            else:
                raise lost_error(title)

    def _attribute_dicts(self) -> set[int]:
        return {id(getattr(each, "__dict__", None)) for each in self._reach.instances}

    def late_imports(self) -> list[str]:
        """The user's modules that were first imported since the run began."""
        return [name for name in self._reach.unimported if name in sys.modules]

    def histories(self) -> Collection[str]:
        """The containers that have only been added to."""
        return self._start.growth().keys()

    def owner(self, kind: str, key: str) -> str:
        """The path of the object that a change is in."""
        if kind == "unsaved":
            kind, _, key = key.partition(" ")
        return key.rpartition(" ")[0].rstrip("'") if kind == "names" else key

    def title(self, kind: str, key: str) -> str:
        label, _, name = key.rpartition(" ")
        return (
            self._holders[label].path_of(name)
            if kind == "names" and label in self._holders
            else key
        )

    def _find(self, kind: str, key: str) -> Any:
        if kind == "names":
            label, _, name = key.rpartition(" ")
            return self._holders[label].get(name)
        return self._reach.objects[key]

    def _note(
        self, found: Changes, kind: str, key: str, encode: Callable[[Any], Any] | None
    ) -> None:
        try:
            value, self._bytes = self._find(kind, key), 0
        except KeyError:
            return
        try:
            if encode is None and key in found[kind]:
                return
            if kind == "contents" and isinstance(value, dict) and _HOOKS.search(key):
                value = list(value.values())  # their numbers are this process's
                if encode and act_alike(value, self._start.containers[key][1][1::2]):
                    return
                encode = None
            if encode is None:
                raise _Unsavable
            found[kind][key] = encode(value)
        except (_Unsavable, RecursionError):
            is_watching = isinstance(value, list) and _HOOKS.search(key) and returns_nothing(value)
            mark = _WATCHING if is_watching else ""
            found["unsaved"][f"{kind} {key}"] = mark + self._describe(value)

    def _restore(self, kind: str, key: str, saved: Any, is_used: bool, is_fork: bool) -> None:
        now = self._find(kind, key)
        if kind == "names":
            first, value = saved[0], self._decode(saved[1], is_used)
            is_edited = first is not None and type(now) in _PLAIN and not is_same(now, first)
            if not (is_fork and is_edited):
                label, _, name = key.rpartition(" ")
                if not is_same(now, value):
                    self._holders[label].set(name, value)
        elif kind == "contents":
            refill(self._reach.containers[key], [self._decode(item, is_used) for item in saved])
        elif kind == "generators":
            set_generator_state(self._reach.generators[key], saved)
        elif type(saved) is np.ndarray and saved.shape != self._values[key].shape:
            raise _Unsavable
        else:
            overwrite(self._values[key], saved)

    def _rebinding(self, first: Any, value: Any) -> list[Any]:
        return [first, self._encode(value)]

    def _items(self, items: Collection[Any]) -> list[Any]:
        if not self._saves_containers:
            raise _Unsavable
        return [self._encode(item) for item in items]

    def _numbers(self, value: Any) -> Any:
        self._bytes += value.nbytes
        if self._bytes > _MOST_BYTES or (
            isinstance(value, np.ndarray) and value.dtype.kind not in "biufc"
        ):
            raise _Unsavable
        return value

    def _encode(self, value: Any) -> Any:
        """A list is a tag and its arguments. All else stands for itself."""
        kind = type(value)
        if kind in _PLAIN or value is None or isinstance(value, np.number | np.bool_):
            return value
        if value is MISSING:
            return ["missing"]
        if kind in _SEQUENCES.values():
            return [kind.__name__, self._items(value)]
        if id(value) in self._scope.paths:
            return ["object", self._scope.paths[id(value)]]
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return ["member", self._name_of(kind), value.name]
        if is_record(kind):
            return ["record", self._name_of(kind), self._items(value)]
        self._scope.meet(value)
        if kind is np.ndarray:
            return self._numbers(value)
        # A view of a weight would come back as a copy, which the updates pass by.
        if kind is Tensor and is_dense(value) and memory_of(value) not in self._memory:
            return [
                "tensor",
                self._numbers(value.detach()),
                value.is_cpu,
                value.is_leaf and value.requires_grad,
            ]
        if kind in _CONTAINERS.values():
            return [kind.__name__, self._items(contents(value))]
        if kind is collections.deque:
            return ["deque", self._items(value), value.maxlen]
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaultdict", self._items(contents(value)), value.default_factory.__name__]
        if kind is nn.Parameter and is_dense(value) and memory_of(value) not in self._memory:
            is_idle = id(value) not in self._scope.learning and not value._backward_hooks
            if is_idle and self._scope.makes_objects and not vars(value):
                self._scope.has_made_objects = True
                numbers = self._numbers(value.detach())
                return ["parameter", numbers, value.is_cpu, value.requires_grad]
        return self._object(value)

    def _object(self, value: Any) -> list[Any]:
        scope, kind = self._scope, type(value)
        if not (scope.makes_objects and is_plain_class(kind)):
            raise _Unsavable
        # The numbers of hooks are this process's.
        if any(_HOOKS.search(f".{name}") and held for name, held in vars(value).items()):
            raise _Unsavable
        name, scope.has_made_objects = self._name_of(kind), True
        scope.met[id(value)] = True
        scope.depth += 1
        try:
            return ["instance", name, self._items(contents(vars(value)))]
        finally:
            scope.depth -= 1

    def _name_of(self, kind: type) -> str:
        if TORCHS_CLASSES.get(name := f"torch {kind.__name__}") is kind:
            return name
        is_at_hand = id(kind) in self._scope.paths
        if is_at_hand and self._reach.objects.get(name := f"class {kind.__qualname__}") is kind:
            return name
        raise _Unsavable

    def _class(self, name: str, fits: Callable[[type], bool]) -> Any:
        """Never one that is looked up or imported because a file says so."""
        kind = TORCHS_CLASSES.get(name) or self._reach.objects[name]
        if not (isinstance(kind, type) and fits(kind)):
            raise _Unsavable
        return kind

    def _decode(self, saved: Any, is_used: bool) -> Any:
        match saved:
            case np.ndarray():
                return saved.copy()
            case ["missing"]:
                return MISSING
            case ["object", path]:
                if is_used:
                    raise _Unsavable
                return self._reach.objects[path]
            case ["tensor", tensor, on_host, learns]:
                device = "cpu" if on_host else self._device
                return tensor.to(device, copy=True).requires_grad_(learns)
            case ["parameter", tensor, on_host, learns]:
                return nn.Parameter(self._decode(["tensor", tensor, on_host, False], False), learns)
            case ["member", name, member]:
                return self._class(name, lambda kind: issubclass(kind, enum.Enum))[member]
            case ["record", name, items]:
                items = [self._decode(item, is_used) for item in items]
                return tuple.__new__(self._class(name, is_record), items)
            case ["instance", name, items]:
                instance = object.__new__(self._class(name, is_plain_class))
                refill(vars(instance), [self._decode(item, is_used) for item in items])
                return instance
            case [tag, items, *option]:
                items = [self._decode(item, is_used) for item in items]
                if tag in _SEQUENCES:
                    return _SEQUENCES[tag](items)
                if tag == "deque":
                    return collections.deque(items, *option)
                made: Any = (
                    collections.defaultdict(_FACTORIES[option[0]]) if option else _CONTAINERS[tag]()
                )
                refill(made, items)
                return made
        return saved


_PLAIN = SCALARS - {complex, type(None)}


def restore_model(
    model: nn.Module,
    changes: Changes,
    device: torch.device,
    describe: Callable[[Any], str] | None = None,
) -> None:
    """Onto a model that is as it was before training. Its weights come afterwards.

    With the `describe` that training had, what was not saved must be there already.
    """
    reach = Reach({"model": model}, widest=WIDEST)
    values = {k: v for k, v in (reach.tensors | reach.arrays).items() if k in changes["values"]}
    attributes = Attributes(reach, values, device, describe or (lambda _: ""))
    attributes.restore(changes)
    if describe:
        attributes.refuse_lost()


def bears_on_predictions(key: str) -> bool:
    return not _OTHER_HOOKS.search(key)


def digest(value: Any) -> str:
    if isinstance(value, Tensor):
        return xxh3_128(bytes_of(value).cpu().numpy().data).hexdigest()
    if value.dtype.hasobject:
        return xxh3_128(repr(value.tolist()).encode(errors="replace")).hexdigest()
    return xxh3_128(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).hexdigest()


def paths_in(changes: Mapping[str, Mapping[str, Any]]) -> set[tuple[str, str]]:
    return {(kind, key) for kind, entries in changes.items() for key in entries}
