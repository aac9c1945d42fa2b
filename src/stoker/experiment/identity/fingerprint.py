"""Digests of live objects that are equal in another process, and differ after an edit."""

import copyreg
import enum
import functools
import inspect
import logging
import pickle
import types
from collections.abc import ItemsView, Iterable, KeysView, Mapping, ValuesView
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from xxhash import xxh3_128

from stoker.experiment.identity.definitions import (
    is_standard,
    is_users,
    names_in,
    settings_of,
    variables_changed_by,
)
from stoker.files import digest_file
from stoker.runs.imports import Scan
from stoker.state.weights import unwrapped

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_modules", "_parameters", "_buffers"}
_SIMPLE = (bool, int, float, complex, str, bytes, range, torch.dtype)
_VALUES = (tuple, frozenset, types.CodeType, np.generic, PurePath, torch.device)
"""Whether two equal ones are the same object is an accident."""
_USUAL_DTYPES = (torch.float32, torch.int64, torch.float64, torch.uint8)
_BLOCK = 2**18  # bytes of an array that are hashed at once: their copy stays in the CPU's cache

Kinds = tuple[type, ...]


class Fingerprint(NamedTuple):
    digest: str
    doubt: str | None


def fingerprint(value: Any, saved: Iterable[Any] = (), unread: Kinds = ()) -> Fingerprint:
    """The weights of the modules in `saved` count by shape, since the run restores them.

    Objects of the `unread` classes are passed over, and make for a doubt.
    """
    walk = _Walk(saved, unread)
    try:
        walk.add(value)
    except RecursionError:
        return Fingerprint("", "it is nested too deeply to be looked into")
    return Fingerprint(walk.hash.hexdigest(), walk.doubt)


def vouches(value: Any) -> bool:
    """A chemist's `fingerprint(molecule)` is another thing."""
    method = getattr(type(value), "fingerprint", None)
    is_data = hasattr(type(value), "__getitem__") or isinstance(value, Iterable)
    return is_data and inspect.isfunction(method) and method.__code__.co_argcount == 1


class _Walk:
    def __init__(self, saved: Iterable[Any], unread: Kinds) -> None:
        self.hash = xxh3_128()
        self.doubt: str | None = None
        self._seen: dict[int, tuple[int, Any]] = {}  # the object is held, so that its id stays
        self._unread = unread
        self._saved = [module for module in saved if isinstance(module, nn.Module)]
        self._restored = {
            id(tensor)
            for each in self._saved
            for tensor in each.state_dict(keep_vars=True).values()
        }

    def add(self, value: Any) -> None:
        if value is None or type(value) in _SIMPLE:
            self._text(repr(value))
        elif id(value) in self._seen:
            self._text(f"again {self._seen[id(value)][0]}")
        else:
            if not isinstance(value, _VALUES):
                self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _text(self, text: str) -> None:
        self.hash.update(text.encode(errors="backslashreplace") + b"\0")

    def _all(self, values: Iterable[Any]) -> None:
        self._text("[")
        for value in values:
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
            case _ if vouches(value):
                self._all([type(value), value.fingerprint()])
            case torch.jit.ScriptFunction():
                self._text(str(value.code))
            case torch.jit.ScriptModule():
                graph: Any = value.inlined_graph
                self._all([graph.str(False), value.state_dict(keep_vars=True)])
            case nn.Module():
                self._module(unwrapped(value))
            case torch.optim.Optimizer():
                groups = [group | {"initial_lr": None} for group in value.param_groups]
                self._all([type(value), [sorted(group.items()) for group in groups]])
            case Mapping() | list() | tuple():
                self._all(value.items() if isinstance(value, Mapping) else value)
                if is_users(type(value)):
                    self._all([type(value), getattr(value, "__dict__", None)])
            case KeysView() | ValuesView() | ItemsView():
                self._all(value)
            case set() | frozenset():
                self._all(sorted(fingerprint(item, self._saved).digest for item in value))
            case enum.Enum():
                self._all([type(value).__name__, value.name, value.value])
            case PurePath() | str() | int() | float():
                self._text(str(value))
            case torch.device() | logging.Logger() | RemovableHandle():
                pass
            case functools.partial():
                self._all([value.func, value.args, value.keywords])
            case types.MethodType():
                self._all([value.__func__, value.__self__])
            case types.CodeType():
                parts = (value.co_code, value.co_exceptiontable, value.co_names, value.co_consts)
                self._all([*parts, value.co_varnames[: value.co_argcount]])
            case types.GeneratorType():
                self.add(value.gi_code)
            case staticmethod() | classmethod():
                self.add(value.__func__)
            case functools.cached_property() | functools.partialmethod():
                self.add(value.func)
            case property():
                self.add(value.fget)
            case _:
                self._instance(value)

    def _tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self._text("lazy")
            return
        self._text(f"{tuple(tensor.shape)} {tensor.dtype} {tensor.requires_grad}")
        if id(tensor) in self._restored or tensor.is_meta:
            return
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse().coalesce()
            self._all([sparse.indices(), sparse.values()])
        elif tensor.dtype in _USUAL_DTYPES:
            self._bytes(tensor.numpy(force=True))
        elif tensor.numel():  # NumPy may have no such type
            whole = tensor.detach().cpu().resolve_conj().contiguous()
            self._bytes(whole.as_strided([whole.numel()], [1]).view(torch.uint8).numpy())

    def _array(self, array: Any) -> None:
        self._text(f"{array.shape} {_name_of(array.dtype)}")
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
        # A library's own tensors, such as the one that weight_norm keeps, follow from the weights.
        derives = not is_users(type(module)) and any(True for _ in module.parameters())
        settings = {
            name: value
            for name, value in settings_of(module).items()
            if name not in _MODULE_INTERNALS and not (derives and isinstance(value, Tensor))
        }
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        self._all([type(module), module.extra_repr(), settings, hooks])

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
        elif getattr(value, "__dict__", None) and (is_users(kind) or not _packs_itself(kind)):
            self.add(settings_of(value))
        else:
            self._reduced(value)

    def _reduced(self, value: Any) -> None:
        """What an object says that it is made of when it is copied."""
        try:
            registered = copyreg.dispatch_table.get(type(value))
            recipe = registered(value) if registered else value.__reduce_ex__(4)
        except (TypeError, RuntimeError, NotImplementedError, pickle.PicklingError):
            kind = type(value)  # locks and open files decide nothing, but extensions say "builtins"
            if kind.__module__ == "builtins" or not is_standard(kind):
                self.doubt = self.doubt or f"a {kind.__name__} cannot be looked into"
            return
        contents = [] if isinstance(recipe, str) else [list(items or ()) for items in recipe[3:5]]
        self._all([recipe if isinstance(recipe, str) else recipe[1:3], contents])

    def _definition(self, value: Any) -> None:
        """The user's own code counts by what it does, and a library's by its name."""
        if isinstance(value, types.FunctionType):
            self._function(vars(value).get("_torchdynamo_orig_callable", value))
        elif isinstance(value, types.ModuleType):
            self._text(value.__name__)
            if is_users(value):
                self._files(value.__name__)
        elif is_users(value):
            members = {k: v for k, v in vars(value).items() if not _is_bookkeeping(k, v)}
            self._all([value.__qualname__, value.__bases__, members])
        else:
            self._text(f"{value.__module__.partition('.')[0]}.{value.__qualname__}")

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        changed = variables_changed_by(code) if code.co_freevars or is_users(function) else set()
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        used = [_content(cell) for name, cell in cells.items() if name not in changed]
        if not is_users(function):
            self._all([function.__qualname__, used])
            return
        known = function.__globals__
        used += [
            known[name] for name in sorted(names_in(code, "LOAD_GLOBAL") - changed) if name in known
        ]
        self._all(
            [function.__qualname__, code, function.__defaults__, function.__kwdefaults__, used]
        )
        self._attributes(used, sorted(names_in(code, "LOAD_ATTR", "LOAD_METHOD")), set())
        for name in sorted(names_in(code, "IMPORT_NAME")):
            self._files(name, *(f"{name}.{part}" for part in sorted(names_in(code, "IMPORT_FROM"))))

    def _attributes(self, owners: list[Any], names: list[str], visited: set[Any]) -> None:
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


def _is_bookkeeping(name: str, member: Any) -> bool:
    return name == "_abc_impl" or (name.startswith("__") and not inspect.isfunction(member))
