"""Digests of live objects and data that are equal in another process, and differ after an edit."""

import copyreg
import enum
import functools
import inspect
import io
import logging
import os
import re
import time
import types
import weakref
from collections.abc import ItemsView, Iterable, KeysView, Mapping, Sequence, ValuesView
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Sampler, StackDataset, Subset, TensorDataset
from torch.utils.hooks import RemovableHandle
from xxhash import xxh3_128

from stoker.data.huggingface import is_arrow
from stoker.data.loaders import dataset_of, has_own_sampler, is_stream, loader_shuffles
from stoker.data.own_state import reach_of, reading_undone
from stoker.engine.freezing import parts_in_eval_mode
from stoker.identity.huggingface import contents
from stoker.identity.sources import Scan
from stoker.io.files import digest_file, digest_text
from stoker.ownership import is_standard, is_users, names_in
from stoker.state.attributes import OPTIMIZER_STATE
from stoker.state.imports import imports_of
from stoker.state.randomness import seed_host
from stoker.state.reach import (
    GENERATORS,
    LOCKS,
    SEEDED,
    is_bookkeeping,
    is_connected,
    is_stokers_handle,
    patches,
    slots_of,
)
from stoker.state.snapshot import Snapshot, bytes_of
from stoker.state.weights import unwrapped

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_modules", "_parameters", "_buffers"}
_SIMPLE = (bool, int, complex, bytes, range, torch.dtype)
_VALUES = (tuple, frozenset, types.CodeType, np.generic, PurePath, torch.device)
"""Whether two equal ones are the same object is an accident."""
_USUAL_DTYPES = (torch.float32, torch.int64, torch.float64, torch.uint8)
_BLOCK = 2**18  # bytes of an array that are hashed at once: their copy stays in the CPU's cache
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_OF_OPTIMIZERS = (*OPTIMIZER_STATE, "step")
_EARLIEST = 10.0  # seconds on any clock
_REFLECTION = frozenset({"__import__", "eval", "exec", "globals"})

Kinds = tuple[type, ...]


class Fingerprint(NamedTuple):
    digest: str
    doubt: str | None


def fingerprint(
    value: Any,
    saved: Iterable[Any] = (),
    unread: Kinds = (),
    *,
    outlined: Iterable[Any] = (),
    omitted: Iterable[Any] = (),
    movable: bool = False,
) -> Fingerprint:
    """The weights of the modules in `saved` count by shape, and so do the tensors, arrays and
    generators in `outlined`. What is `omitted` is passed over. So are objects of the `unread`
    classes, which make for a doubt.
    Where the objects are `movable`, the paths in them do not count, as what is read there does.
    """
    modules = [each for each in saved if isinstance(each, nn.Module)]
    weights = [tensor for each in modules for tensor in each.state_dict(keep_vars=True).values()]
    walk = _Walk({id(each): each for each in (*modules, *weights, *outlined)}, unread, movable)
    walk.omitted = frozenset(map(id, omitted))
    try:
        walk.add(value)
    except RecursionError:
        return Fingerprint("", "it is nested too deeply to be looked into")
    return Fingerprint(walk.hash.hexdigest(), walk.doubt)


def digest_beside(model: nn.Module, value: Any) -> str:
    """Of what a run cannot save, apart from the model's weights, which it can."""
    return fingerprint(value, [model], movable=True).digest


def vouches(value: Any) -> bool:
    """A chemist's `fingerprint(molecule)` is another thing."""
    method = getattr(type(value), "fingerprint", None)
    is_data = hasattr(type(value), "__getitem__") or isinstance(value, Iterable)
    return is_data and inspect.isfunction(method) and method.__code__.co_argcount == 1


class _Walk:
    def __init__(self, outlined: Mapping[int, Any], unread: Kinds, movable: bool) -> None:
        self.hash = xxh3_128()
        self.doubt: str | None = None
        self.omitted: frozenset[int] = frozenset()
        self._seen: dict[int, tuple[int, Any]] = {}  # the object is held, so that its id stays
        self._outlined, self._unread, self._movable = outlined, unread, movable

    def add(self, value: Any) -> None:
        kind = type(value)
        if value is None or kind in _SIMPLE:
            self._text(repr(value))
        elif kind is float:
            self._text("a time" if value > _EARLIEST and _is_recent(value) else repr(value))
        elif kind is str:
            self._text("a path" if self._movable and _is_path(value) else repr(value))
        elif id(value) in self._seen:
            self._text(f"again {self._seen[id(value)][0]}")
        else:
            if not isinstance(value, _VALUES):
                self._seen[id(value)] = len(self._seen), value
            try:
                self._add_object(value)
            except RecursionError:
                raise
            except Exception:  # any object's own methods may raise anything
                self._cannot_read(kind)

    def _cannot_read(self, kind: type) -> None:
        self.doubt = self.doubt or f"a {kind.__name__} cannot be looked into"

    def _text(self, text: str) -> None:
        self.hash.update(text.encode(errors="backslashreplace") + b"\0")

    def _all(self, values: Iterable[Any]) -> None:
        self._text("[")
        for value in values:
            if id(value) not in self.omitted:
                self.add(value)
        self._text("]")

    def _add_object(self, value: Any) -> None:
        match value:
            case _ if type(value) in (list, tuple, dict):  # first, as a data set may hold millions
                self._all(value.items() if type(value) is dict else value)
            case types.FunctionType() | type() | types.ModuleType():
                self._definition(value)
            case Tensor():
                self._tensor(value)
            case np.ndarray() | np.generic():
                self._array(value)
            case _ if isinstance(value, self._unread):
                self.doubt = self.doubt or f"the state of its {type(value).__name__} is not saved"
            case _ if isinstance(value, GENERATORS) and (
                id(value) in self._outlined or value in SEEDED
            ):
                self._text("a generator")
            case _ if vouches(value):
                self._all([type(value), value.fingerprint()])
            case _ if found := contents(value):
                self._all(found[0])
                self.doubt = self.doubt or found[1]
            case torch.jit.ScriptFunction():
                self._text(str(value.code))
            case torch.jit.ScriptModule():
                graph: Any = value.inlined_graph
                self._all([graph.str(False), value.state_dict(keep_vars=True)])
            case nn.Module():
                self._module(unwrapped(value))
                if id(value) in self._outlined:
                    self._if_any(parts_in_eval_mode(value))
            case torch.optim.Optimizer():
                groups = [group | {"initial_lr": None} for group in value.param_groups]
                self._all([type(value), [sorted(group.items()) for group in groups]])
                self._if_any({k: v for k, v in _own(value).items() if k not in _OF_OPTIMIZERS})
                self._if_any(list(value.state.values()))
            case Mapping() | list() | tuple():
                self._all(value.items() if isinstance(value, Mapping) else value)
                if is_users(type(value)):
                    self._all([type(value), getattr(value, "__dict__", None)])
            case KeysView() | ValuesView() | ItemsView():
                self._all(value)
            case set() | frozenset():
                self._all(sorted(map(self._apart, value)))
            case enum.Enum():
                self._all([type(value).__name__, value.name, value.value])
            case PurePath() if self._movable:
                self._text("a path")
            case datetime() if _is_recent(value.timestamp()):
                self._text("a time")
            case PurePath() | str() | int() | float():
                self._text(str(value))
            case torch.device() | logging.Logger() | RemovableHandle():
                pass
            case weakref.ref():
                self.add(type(value))
                self._if_any([] if id(value()) in self._seen else [value()])
            case functools.partial():
                self._all([value.func, value.args, value.keywords])
            case types.MethodType():
                self._all([value.__func__, value.__self__])
            case types.CodeType():
                parts = (value.co_code, value.co_exceptiontable, value.co_names, value.co_consts)
                self._all([*parts, value.co_varnames[: value.co_argcount]])
            case types.GeneratorType():
                self.add(value.gi_code)
                self._cannot_read(type(value))
            case staticmethod() | classmethod():
                self.add(value.__func__)
            case functools.cached_property() | functools.partialmethod():
                self.add(value.func)
            case property():
                self.add(value.fget)
            case _:
                self._instance(value)

    def _if_any(self, values: Any) -> None:
        """What most objects lack adds nothing to their digests, so older ones still match."""
        if values:
            self.add(values)

    def _apart(self, value: Any) -> str:
        """The digest of a set's item, which must not depend on the items before it."""
        walk = _Walk(self._outlined, self._unread, self._movable)
        walk.add(value)
        self.doubt = self.doubt or walk.doubt
        return walk.hash.hexdigest()

    def _tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self._text("lazy")
            return
        self._text(f"{tuple(tensor.shape)} {tensor.dtype} {tensor.requires_grad}")
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            self._if_any(hooks and list(hooks.values()))
        self._if_any({name: each for name, each in vars(tensor).items() if name[0] != "_"})
        if id(tensor) in self._outlined or tensor.is_meta:
            return
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse().coalesce()
            self._all([sparse.indices(), sparse.values()])
        elif tensor.dtype in _USUAL_DTYPES:
            self._bytes(tensor.numpy(force=True))
        elif tensor.numel():  # NumPy may have no such type
            self._bytes(bytes_of(tensor).cpu().numpy())

    def _array(self, array: Any) -> None:
        self._text(f"{array.shape} {_name_of(array.dtype)}")
        if id(array) in self._outlined:
            return
        if array.dtype.hasobject:
            self._all(array.ravel().tolist())
        else:
            self._bytes(array)

    def _bytes(self, array: Any) -> None:
        if array.nbytes <= _BLOCK or not array.ndim:
            self.hash.update(array.tobytes())
            return
        stride = max(_BLOCK * len(array) // array.nbytes, 1)
        for start in range(0, len(array), stride):  # it may be mapped, and larger than memory
            self.hash.update(array[start : start + stride].tobytes())

    def _module(self, module: nn.Module) -> None:
        attributes = (pair for pair in vars(module).items() if pair[0] not in _MODULE_INTERNALS)
        settings = {k: v for k, v in attributes if not _is_incidental(module, k, v)}
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        described = "" if self._movable else _ADDRESS.sub("", module.extra_repr())
        self._all([type(module), described, settings, hooks])
        self._if_any([*module._backward_pre_hooks.values(), *module._backward_hooks.values()])

    def _instance(self, value: Any) -> None:
        kind = type(value)
        self.add(kind)
        if hasattr(kind, "to_numpy") and hasattr(kind, "shape"):  # pandas and polars
            names = getattr(value, "columns", None)
            columns = [value] if names is None else [value[name] for name in names]
            self._all([None if names is None else list(names), *map(np.asarray, columns)])
        elif inspect.isroutine(value):
            self._all(
                getattr(value, name, None) for name in ("__name__", "__self__", "__wrapped__")
            )
        elif is_stokers_handle(kind):
            pass
        elif is_connected(value):
            is_log = isinstance(value, io.IOBase) and (value.closed or not value.readable())
            if not is_log:
                self.doubt = self.doubt or f"what its {kind.__name__} is told cannot be known"
        elif getattr(value, "__dict__", None) and (is_users(kind) or not _packs_itself(kind)):
            kept = (pair for pair in vars(value).items() if id(pair[1]) not in self.omitted)
            self.add({k: v for k, v in kept if not _is_incidental(value, k, v)})
            self._if_any([getattr(value, name, None) for name in slots_of(kind)])
        else:
            self._reduced(value)

    def _reduced(self, value: Any) -> None:
        """What an object says that it is made of when it is copied."""
        try:
            registered = copyreg.dispatch_table.get(type(value))
            recipe = registered(value) if registered else value.__reduce_ex__(4)
        except TypeError:
            if isinstance(value, LOCKS):  # which decide nothing
                return
            raise
        items = [] if isinstance(recipe, str) else [list(each or ()) for each in recipe[3:5]]
        self._all([recipe if isinstance(recipe, str) else recipe[1:3], items])

    def _definition(self, value: Any) -> None:
        """The user's own code counts by what it does, and a library's by its name."""
        if isinstance(value, types.FunctionType):
            self._function(vars(value).get("_torchdynamo_orig_callable", value))
        elif isinstance(value, types.ModuleType):
            self._text(value.__name__)
            if is_users(value):
                self._files(value.__name__)
        elif is_users(value):
            members = {k: v for k, v in vars(value).items() if not is_bookkeeping(k, v)}
            self._all([value.__qualname__, value.__bases__, members])
        else:
            self._text(f"{value.__module__.partition('.')[0]}.{value.__qualname__}")
            self._if_any([found for base in value.__mro__ if (found := patches(base))])

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        used = list(map(_content, function.__closure__ or ()))
        if not is_users(function):
            self._all([function.__qualname__, used])
            return
        known, named = function.__globals__, names_in(code, "LOAD_GLOBAL")
        used += [known[name] for name in named if name in known]
        if unseen := sorted(_REFLECTION.intersection(named) - known.keys()):
            self.doubt = (
                self.doubt or f"what {code.co_qualname} gets from {unseen[0]} cannot be known"
            )
        self._all(
            [function.__qualname__, code, function.__defaults__, function.__kwdefaults__, used]
        )
        self._if_any(_own(function))
        attributes = names_in(code, "LOAD_ATTR", "LOAD_METHOD")
        self._attributes(used, attributes, set())
        for each in imports_of(function):
            modules = list(each.modules.values())
            self._attributes(modules, [*each.parts, *attributes], set())
        for name in names_in(code, "IMPORT_NAME"):
            self._files(name, *(f"{name}.{part}" for part in names_in(code, "IMPORT_FROM")))

    def _attributes(self, owners: list[Any], names: Sequence[str], visited: set[Any]) -> None:
        """What is read from the user's modules as they are now, which their files may not show."""
        for owner in owners:
            if isinstance(owner, types.ModuleType) and owner not in visited and is_users(owner):
                self._all(found := [vars(owner)[name] for name in names if name in vars(owner)])
                self._attributes(found, names, visited | {owner})

    def _files(self, *modules: str) -> None:
        scan = Scan([])
        for module in modules:
            scan.follow(module)
        self._all(map(digest_file, scan.modules.values()))
        self.doubt = self.doubt or scan.doubt


@functools.lru_cache(64)  # NumPy takes longer over this than over hashing a sample
def _name_of(dtype: np.dtype[Any]) -> str:
    return str(dtype)


def _packs_itself(kind: type) -> bool:
    """As an image does, whose attributes do not show its pixels."""
    return is_standard(kind) or any("__getstate__" in vars(base) for base in kind.__mro__[:-1])


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _own(value: Any) -> dict[str, Any]:
    """Less the private attributes, in which decorators and torch keep their notes."""
    is_private = not is_users(value if isinstance(value, types.FunctionType) else type(value))
    start = "_" if is_private or isinstance(value, torch.optim.Optimizer) else "__"
    return {name: item for name, item in vars(value).items() if not name.startswith(start)}


def _is_incidental(owner: Any, name: str, value: Any) -> bool:
    """Whether an attribute differs from process to process, and decides nothing."""
    if type(value) is not int:
        return name == "generator" and isinstance(owner, Sampler)  # Stoker seeds it each epoch
    is_hash = "hash" in name and abs(value) >> 32 and not is_users(type(owner))
    return bool(is_hash or value == id(owner) or ("pid" in name and value == os.getpid()))


def _is_path(text: str) -> bool:
    return os.sep in text and (Path(text).is_absolute() or os.path.exists(text))  # noqa: PTH110


def _is_recent(moment: float) -> bool:
    """Whether this process could have read it off a clock, as in `self.started = time.time()`."""
    if round(moment, 3) == moment:  # as typed by someone
        return False
    age = time.time() - _birth(os.getpid()) + 1
    return 0 <= time.time() - moment <= age or 0 <= time.monotonic() - moment <= age


@functools.cache
def _birth(process: int) -> float:
    return psutil.Process(process).create_time()


def fingerprint_data(data: Any) -> Fingerprint:
    """A Dataset may read anything at all, so only its own `fingerprint()` can vouch for it."""
    dataset, loading = dataset_of(data), None
    if isinstance(data, DataLoader):
        own_order = [data.sampler, data.batch_sampler] if has_own_sampler(data) else None
        order = own_order or loader_shuffles(data)
        loading = [order, data.batch_size, data.drop_last, data.collate_fn]
    has_rows = not (is_stream(data) or has_own_sampler(data))  # a sampler's keys may be anything
    samples, histories = _probe(dataset) if has_rows and not _is_held(dataset) else ("", [])
    # Data that draws from a generator of its own is not exact, but its run must still be found.
    found = fingerprint([loading, dataset], unread=GENERATORS, omitted=histories)
    if (opaque := _opaque_part(dataset)) is None:
        return found
    doubt = f"what {type(opaque).__name__} reads cannot be known, as it has no fingerprint() method"
    return Fingerprint(digest_text(found.digest + ("" if found.doubt else samples)), doubt)


def _is_held(dataset: Any) -> bool:
    kind = type(dataset)
    is_plain = kind in (TensorDataset, list, torch.Tensor, np.ndarray) or is_arrow(dataset)
    return is_plain or kind.__module__.startswith("stoker.")


def _opaque_part(dataset: Any) -> Any:
    if type(dataset) in (Subset, ConcatDataset, StackDataset):
        parts = getattr(dataset, "datasets", None) or [dataset.dataset]
        found = map(_opaque_part, parts.values() if isinstance(parts, dict) else parts)
        return next((part for part in found if part is not None), None)
    return None if _is_held(dataset) or vouches(dataset) else dataset


def _probe(dataset: Any) -> tuple[str, list[Any]]:
    """A digest of three samples, if they are the same each time that they are read; and the
    containers that reading adds to. Those are caches and logs, of what was read before."""

    def read() -> str:
        seed_host(0)
        return fingerprint([dataset[n] for n in (0, len(dataset) // 2, len(dataset) - 1)]).digest

    before = Snapshot(reach_of(dataset))
    with reading_undone(dataset):
        first = read()
        histories = [before.containers[path][0] for path in before.growth()]
        return first if first == read() else "", histories
