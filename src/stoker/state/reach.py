"""All the state that some Python objects can get at.

The walk follows attributes, containers, classes, closures and the globals that the user's functions
name. Replaying, stacking, saving and reusing all ask it what the user's code holds.
"""

import argparse
import collections
import functools
import io
import logging
import random
import socket
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.ownership import is_standard, is_users, names_in
from stoker.state.imports import imports_of, is_users_package

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "MISSING"})()
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
SEEDED = (random.random.__self__, np.random.mtrand._rand, torch.default_generator)  # type: ignore[attr-defined]
"""The process's generators. Stoker seeds them for each step, so they are nobody's state."""
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_IMMUTABLE = 1 << 8  # of a class written in C, such as Tensor's base with its 700 members
_CONTAINERS = (dict, list, set, collections.deque, bytearray)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_TENSOR_FLAGS = ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CONNECTIONS = (io.IOBase, threading.Thread, socket.socket, *LOCKS)
_RECORDS = (
    *(types.SimpleNamespace, argparse.Namespace, functools.cached_property),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
)
"""The classes of Python's own whose attributes are the user's values."""
_WRAPPED: Mapping[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_INERT = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, logging.Logger, torch.dtype, torch.layout, torch.memory_format),
    *LOCKS,
)


class Names:
    """Values under names: an object's attributes, a class's members, or one variable."""

    def __init__(self, path: str, owner: Any, only: tuple[str, ...] | None = None) -> None:
        """`owner` is a dict, a class or, with `only`, any object."""
        self.path, self.owner, self.only = path, owner, only

    def read(self) -> dict[str, Any]:
        if self.only is not None:
            return {name: value for name in self.only if (value := self.get(name)) is not MISSING}
        if isinstance(self.owner, type):  # Python notes things on a class as it is used
            return {k: v for k, v in vars(self.owner).items() if not is_bookkeeping(k, v)}
        return dict(self.owner)

    def get(self, name: str) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(name, MISSING)
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):  # a slot or a cell that is empty
            return MISSING

    def set(self, name: str, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, dict):
            owner.pop(name, None) if value is MISSING else owner.update({name: value})
        else:
            delattr(owner, name) if value is MISSING else setattr(owner, name, value)

    @property
    def key(self) -> Any:
        return id(self.owner), self.only

    @property
    def is_variable(self) -> bool:
        """A global, or one of a closure. Its path is its name already."""
        return self.only is not None and type(self.owner) in (dict, types.CellType)

    def path_of(self, name: str) -> str:
        return self.path if self.is_variable else f"{self.path}.{name}"


class Reach:
    """Each thing has a path, such as `model.layers.0.scale`, that is the same in every process."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        skip: Iterable[Any] = (),
        widest: int | None = None,
        lazy: bool = False,
    ) -> None:
        """The items of a container longer than `widest` are not looked into. A `lazy` walk leaves
        out the variables of the user's functions, until each is handed to `open`."""
        self.objects: dict[str, Any] = {}
        self.names: list[Names] = []
        self.containers: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, np.ndarray[Any, Any]] = {}
        self.generators: dict[str, Any] = {}
        self.opaque: dict[str, Any] = {}
        """What may hold state out of sight, such as an iterator or a connection."""
        self.functions: list[types.FunctionType] = []
        """The user's own."""
        self.unimported: list[str] = []
        """The user's modules that those functions may yet import, and whose values are unknown."""
        self.instances: list[Any] = []
        self._widest, self._lazy = widest, lazy
        self._seen: dict[Any, Any] = {id(each): each for each in (*SEEDED, *skip)}
        self._pending: collections.deque[tuple[str, Any]] = collections.deque()
        self._modules: set[int] = set()
        for path, root in roots.items():
            self.add(path, root)

    def add(self, path: str, root: Any) -> None:
        """The paths of what was found before stay as they are."""
        self._pending.append((path, root))
        self._walk()

    def open(self, function: types.FunctionType) -> None:
        self._variables(function)
        self._walk()

    def holdings(self) -> dict[Any, str]:
        """A key for each thing that can be changed, by which two walks see what they share."""
        own = (each for each in self.names if not _is_librarys(each.owner))
        found: dict[Any, str] = {each.key: each.path for each in own}
        for kind in (self.containers, self.generators, self.arrays, self.tensors, self.opaque):
            found |= {memory_of(value): path for path, value in kind.items()}
        return found

    def first_iterator(self) -> str | None:
        """Where one stands can neither be saved nor put back."""
        held = self.opaque.items()
        return next(
            (k for k, v in held if isinstance(v, Iterator) and not isinstance(v, io.IOBase)), None
        )

    def changeable(self) -> set[Any]:
        """The holdings, less the variables that the code here only reads."""
        codes = [function.__code__ for function in self.functions]
        stored = {name for code in codes for name in names_in(code, "STORE_GLOBAL", "STORE_DEREF")}
        return self.holdings().keys() - {
            each.key
            for each in self.names
            if each.is_variable and id(each.owner) not in self._modules
            if each.path.split("`")[1] not in stored
        }

    def _walk(self) -> None:
        while self._pending:
            path, value = self._pending.popleft()
            if id(value) not in self._seen and type(value) not in SCALARS:
                self._seen[id(value)] = value
                path = self._unique(path)
                self.objects[path] = value
                self._visit(path, value)

    def _unique(self, path: str) -> str:
        return f"{path}#{len(self.objects)}" if path in self.objects else path

    def _follow(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self._pending.extend(pair for pair in pairs if type(pair[1]) not in SCALARS)

    def _hold(self, names: Names) -> None:
        self.names.append(names)
        for name, value in names.read().items():
            if type(value) not in SCALARS:
                self._pending.append((names.path_of(name), value))

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if kind in (dict, list, tuple, set, collections.OrderedDict):
            self._items(path, value)
        elif issubclass(kind, Tensor):
            self.tensors[path] = value
            self._hold(Names(path, value, _TENSOR_FLAGS))
            self._attributes(path, value)
        elif kind is types.FunctionType:
            self._function(path, value)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, types.ModuleType):
            if is_users(value):
                self._modules.add(id(vars(value)))
                for name in [name for name in vars(value) if not name.startswith("__")]:
                    self._variable(name, vars(value))
        elif kind in _WRAPPED:
            self._follow((f"{path}.{name}", getattr(value, name)) for name in _WRAPPED[kind])
        elif issubclass(kind, np.ndarray):
            self.arrays[path] = value
        elif issubclass(kind, GENERATORS) and kind is not random.SystemRandom:
            self.generators[path] = value
        elif issubclass(kind, weakref.ref):
            self._follow([(path, value())])
        elif not (issubclass(kind, _INERT) or is_stokers_handle(kind)):
            self._instance(path, value)

    def _items(self, path: str, value: Any) -> None:
        if not isinstance(value, tuple):
            self.containers[path] = value
        if not value or (self._widest and len(value) > self._widest):
            return
        if isinstance(value, dict):  # keys of other kinds, such as a hook's number, may vary
            pairs = enumerate(value.items())
            self._follow((f"{path}.{k if type(k) is str else n}", v) for n, (k, v) in pairs)
        elif not isinstance(value, set | bytearray):
            self._follow((f"{path}.{number}", item) for number, item in enumerate(value))

    def _instance(self, path: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, (tuple, *_CONTAINERS)):
            self._items(path, value)
        elif is_connected(value) or (isinstance(value, Iterator) and not is_users(kind)):
            self.opaque[path] = value
            return
        elif not is_users(kind) and not isinstance(value, _RECORDS):
            has_parts = hasattr(value, "__dict__") or bool(slots_of(kind))
            if is_standard(kind) or not has_parts:
                hashes: Any = kind.__hash__
                is_constant = hashes not in (None, object.__hash__)  # it compares by value
                if not (is_constant or callable(value) or kind.__module__ in _MARKERS):
                    self.opaque[path] = value
                return
        self._attributes(path, value)

    def _attributes(self, path: str, value: Any) -> None:
        self.instances.append(value)
        self._pending.append((type(value).__qualname__, type(value)))
        if slots := slots_of(type(value)):
            self._hold(Names(path, value, slots))
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict) or id(attributes) in self._seen:
            return
        registries = [attributes.get(key) for key in _REGISTRIES if isinstance(value, nn.Module)]
        for namespace in (attributes, *registries):
            if isinstance(namespace, dict) and id(namespace) not in self._seen:
                self._seen[id(namespace)] = namespace
                self._hold(Names(path, namespace))

    def _class(self, kind: type) -> None:
        if kind.__module__ == "builtins" and not is_users(kind):
            return
        self._follow((base.__qualname__, base) for base in kind.__bases__)
        members = Names(self._unique(f"class {kind.__qualname__}"), kind)
        self.objects[members.path] = kind
        if is_users(kind):
            self._hold(members)
        elif not kind.__flags__ & _IMMUTABLE:
            self.names.append(members)
            self._follow((members.path_of(name), each) for name, each in patches(kind).items())

    def _function(self, path: str, function: types.FunctionType) -> None:
        if not (is_own := is_users(function)):  # torch notes things on one at its first call
            kept = tuple(name for name in vars(function) if not name.startswith("__dynamo"))
            self._hold(Names(path, function, kept))
        else:
            self._hold(Names(path, vars(function)))
            self.functions.append(function)
            self._hold(Names(path, function, ("__code__", "__defaults__", "__kwdefaults__")))
        if not (is_own and self._lazy):
            self._variables(function)

    def _variables(self, function: types.FunctionType) -> None:
        """A library's function may close over one of the user's, as a decorator's does."""
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = self.objects[path := self._unique(f"`{name}`")] = cell
                self._hold(Names(path, cell, ("cell_contents",)))
        if not is_users(function):
            return
        for name in names_in(code, "LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            self._variable(name, function.__globals__)
        for each in imports_of(function):
            self._follow(each.modules.items())
            self.unimported += filter(is_users_package, each.missing)

    def _variable(self, name: str, scope: dict[str, Any]) -> None:
        if (id(scope), name) not in self._seen:
            self._seen[id(scope), name] = self.objects[path := self._unique(f"`{name}`")] = scope
            self._hold(Names(path, scope, (name,)))


_MARKERS = ("builtins", "_abc", "typing", "dataclasses", "enum", "_collections", "collections")
"""Where objects with no state come from, such as `object()` and the fields of a namedtuple."""


def is_bookkeeping(name: str, member: Any) -> bool:
    if type(member) is types.FunctionType:
        return False
    return name == "_abc_impl" or (name.startswith("__") and name.endswith("__"))


def patches(kind: type) -> dict[str, Any]:
    """The user's functions that stand in a library's class."""
    members = vars(kind).items()
    return {k: v for k, v in members if type(v) is types.FunctionType and is_users(v)}


def is_stokers_handle(kind: type) -> bool:
    """Such as a `Trainer` or a `Result`, which a callback may hold."""
    return str(kind.__module__).startswith(
        ("stoker.experiment.", "stoker.inference.", "stoker.trainer")
    )


def is_connected(value: Any, depth: int = 4) -> bool:
    """Whether this is a library's handle on the outside, such as a tracker's client or a file."""
    kind = type(value)
    if issubclass(kind, _CONNECTIONS):
        return depth < 4 or kind not in LOCKS
    if not depth or kind in SCALARS or issubclass(kind, _UNCONNECTED) or is_users(kind):
        return False
    parts = value if kind is dict and depth < 4 else getattr(value, "__dict__", None)
    if not isinstance(parts, dict) or len(parts) > 256 or isinstance(value, _RECORDS):
        return False
    return any(is_connected(part, depth - 1) for part in parts.values())


_UNCONNECTED = (
    *(nn.Module, Tensor, torch.utils.data.Dataset, torch.utils.data.DataLoader, logging.Logger),
    *(type, types.ModuleType, types.FunctionType),
)


def slots_of(kind: type) -> tuple[str, ...]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (pair for base in bases for pair in vars(base).items())
    return tuple(name for name, each in members if type(each) is types.MemberDescriptorType)


def _is_librarys(owner: Any) -> bool:
    return isinstance(owner, type) and not is_users(owner)


def memory_of(value: Any) -> Any:
    """The same for a tensor, its views and the array that it was made from."""
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        return "memory", value.ctypes.data or id(value)
    if is_dense(value) and (address := value.untyped_storage().data_ptr()):
        return "memory", address
    return id(value)


def is_dense(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter)
    return is_plain and value.layout is torch.strided and not (value.is_nested or value.is_meta)
