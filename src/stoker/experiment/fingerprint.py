"""Digests of live objects that are equal in another process, and differ after an edit."""

import dis
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data
from xxhash import xxh3_128

from stoker.data.resident import Tensors
from stoker.data.sources import dataset_of, has_own_sampler, is_stream, loader_shuffles
from stoker.files import digest_file
from stoker.runs.sources import is_library
from stoker.state.randomness import seed_host
from stoker.state.weights import unwrapped

_DEEPEST = 24
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}
_COLLECTING = ("append", "extend")


class Fingerprint(NamedTuple):
    digest: str
    doubt: str | None


def fingerprint(value: Any) -> Fingerprint:
    walk = _Walk()
    walk.add(value)
    return Fingerprint(walk.hash.hexdigest(), walk.doubt)


def fingerprint_data(data: Any) -> Fingerprint:
    """A Dataset may read anything at all, so only its own `fingerprint()` can vouch for it."""
    dataset, loading = dataset_of(data), None
    if isinstance(data, torch_data.DataLoader):
        order = data.batch_sampler if has_own_sampler(data) else loader_shuffles(data)
        loading = [order, data.batch_size, data.drop_last, data.collate_fn]
    if callable(getattr(dataset, "fingerprint", None)):
        return fingerprint([loading, type(dataset), dataset.fingerprint()])
    if _is_transparent(dataset):
        return fingerprint([loading, dataset])
    seed_host(0)
    probes = (
        [] if is_stream(data) else [dataset[n] for n in (0, len(dataset) // 2, len(dataset) - 1)]
    )
    doubt = (
        f"what {type(dataset).__name__} reads cannot be known, as it has no fingerprint() method"
    )
    return Fingerprint(fingerprint([loading, probes, dataset]).digest, doubt)


def _is_transparent(dataset: Any) -> bool:
    if type(dataset) is torch_data.Subset:
        return hasattr(dataset.dataset, "fingerprint") or _is_transparent(dataset.dataset)
    if type(dataset) is torch_data.ConcatDataset:
        return all(map(_is_transparent, dataset.datasets))
    in_stoker = type(dataset).__module__.startswith("stoker.")
    return in_stoker or type(dataset) in (Tensors, torch_data.TensorDataset, list)


class _Walk:
    def __init__(self) -> None:
        self.hash = xxh3_128()
        self.doubt: str | None = None
        self._open: set[int] = set()
        self._code_seen: set[Any] = set()

    def add(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str, bytes, range):
            self._text(repr(value))
        elif id(value) in self._open or len(self._open) > _DEEPEST:
            self._text("…")
        else:
            self._open.add(id(value))
            self._add_object(value)
            self._open.remove(id(value))

    def _text(self, text: str) -> None:
        self.hash.update(text.encode(errors="backslashreplace") + b"\0")

    def _all(self, values: Iterable[Any]) -> None:
        self._text("[")
        for value in values:
            self.add(value)
        self._text("]")

    def _add_object(self, value: Any) -> None:
        match value:
            case nn.Parameter():
                lazy = nn.parameter.is_lazy(value)
                self._text(
                    "lazy" if lazy else f"{tuple(value.shape)} {value.dtype} {value.requires_grad}"
                )
            case Tensor() | np.ndarray() | np.generic():
                self._array(value)
            case nn.Module():
                self._module(unwrapped(value))
            case torch.optim.Optimizer():
                self._all([type(value), value.param_groups])
            case Mapping():
                self._all(value.items())
            case list() | tuple():
                self._all(value)
            case set() | frozenset():
                self._all(sorted(fingerprint(item).digest for item in value))
            case PurePath() | enum.Enum() | torch.dtype():
                self._text(str(value))
            case torch.device():
                pass
            case functools.partial():
                self._all([value.func, value.args, value.keywords])
            case types.MethodType():
                self._all([value.__func__, value.__self__])
            case types.FunctionType() | type() | types.ModuleType():
                self._definition(value)
            case types.CodeType():
                self._all([value.co_code, value.co_names, value.co_consts])
            case types.GeneratorType():
                self.add(value.gi_code)
            case staticmethod() | classmethod():
                self.add(value.__func__)
            case property():
                self.add(value.fget)
            case _:
                self._instance(value)

    def _array(self, array: Any) -> None:
        self._text(f"{tuple(array.shape)} {array.dtype}")
        if isinstance(array, np.memmap) and array.filename:  # it may be larger than memory
            status = Path(array.filename).stat()
            self._all([array.offset, status.st_size, status.st_mtime_ns, np.array(array[:1])])
        elif isinstance(array, Tensor):
            flat = array.detach().to_dense().cpu().contiguous().reshape(-1)
            self.hash.update(flat.view(torch.uint8).numpy().data)
        elif array.dtype.hasobject:
            self._all(array.flat)
        else:
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _module(self, module: nn.Module) -> None:
        """Not its weights: a script that is run again builds them at random."""
        shapes = {
            name: "lazy" if nn.parameter.is_lazy(buffer) else tuple(buffer.shape)
            for name, buffer in module.named_buffers(recurse=False)
        }
        has_weights = any(True for _ in module.parameters())
        settings = {
            name: list(value.values()) if name.endswith("_hooks") else value
            for name, value in _settings(module).items()
            if name not in _MODULE_INTERNALS and not (isinstance(value, Tensor) and has_weights)
        }
        constants = module._buffers if "loss" in type(module).__name__.lower() else shapes
        self._all([type(module), module.extra_repr(), module._parameters, constants, settings])

    def _instance(self, value: Any) -> None:
        kind = type(value)
        self.add(kind)
        if hasattr(value, "to_numpy") and hasattr(value, "shape"):  # pandas and polars
            names = getattr(value, "columns", None)
            columns = [value] if names is None else [value[name] for name in names]
            self._all([None if names is None else list(names), *map(np.asarray, columns)])
        elif hasattr(value, "__dict__") and (
            not _is_standard(kind) or "Namespace" in kind.__name__
        ):
            self.add(_settings(value))
        elif slots := [name for name in getattr(kind, "__slots__", ()) if name != "__weakref__"]:
            self._all(getattr(value, name, None) for name in slots)
        elif inspect.isroutine(value):
            self._all([getattr(value, "__name__", None), getattr(value, "__wrapped__", None)])
        elif " at 0x" not in (text := repr(value)):
            self._text(text)
        elif not _is_standard(kind):
            self.doubt = self.doubt or f"a {kind.__name__} cannot be looked into"

    def _definition(self, value: Any) -> None:
        """The user's own code counts by what it does, and a library's by its name."""
        self._text(getattr(value, "__qualname__", value.__name__))
        if isinstance(value, types.FunctionType):
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            changed = _changed_by(value.__code__)
            self._all(_content(cell) for name, cell in cells.items() if name not in changed)
        if value in self._code_seen or not _is_users(value):
            return
        self._code_seen.add(value)
        if isinstance(value, types.ModuleType):
            self._text(digest_file(Path(str(value.__file__))))
        elif isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if not _is_bookkeeping(k, v)}
            self._all([value.__bases__, members])
        else:
            self._all([value.__code__, value.__defaults__, value.__kwdefaults__])
            used = _globals_of(value.__code__) - _changed_by(value.__code__)
            self._all(value.__globals__[name] for name in sorted(used & value.__globals__.keys()))


def _settings(value: Any) -> dict[str, Any]:
    """An object's attributes, less those in which its own methods collect things."""
    owners = [kind for kind in type(value).__mro__ if _is_users(kind)]
    methods = [
        m
        for kind in owners
        for n, m in vars(kind).items()
        if inspect.isfunction(m) and n != "__init__"
    ]
    collected = {name for method in methods for name in _changed_by(method.__code__)}
    return {name: item for name, item in vars(value).items() if name not in collected}


def _changed_by(code: types.CodeType) -> set[str]:
    """Names that the code rebinds or appends to. They hold its history, not its settings."""
    steps = list(dis.get_instructions(code))
    rebound = {s.argval for s in steps if s.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    return rebound | {
        step.argval
        for step, following in pairwise(steps)
        if following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval in _COLLECTING
        if isinstance(step.argval, str)
    }


def _globals_of(code: types.CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_of(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_users(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        file = value.__code__.co_filename
        return not (is_library(file) or file.startswith("<frozen"))
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    if home := getattr(module, "__file__", None):
        return not is_library(home)
    # Defined in a notebook, or by exec: it has no file, but it does have Python methods.
    return (
        isinstance(value, type)
        and not _is_standard(value)
        and any(map(inspect.isfunction, vars(value).values()))
    )


def _is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


def _is_bookkeeping(name: str, member: Any) -> bool:
    return name == "_abc_impl" or (name.startswith("__") and not inspect.isfunction(member))
