"""Whether Python code does nothing but tensor operations, so that a replay may stand in for it.

The check is strict and reads only bytecode and attributes. What it cannot vouch for runs eagerly.
"""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from stoker.state.randomness import HOST_GENERATORS, borrowed_generators

_WRITES = frozenset(
    {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME"},
)
_CONTAINER_WRITES = frozenset({"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"})
# fmt: off
_CONTAINER_METHODS = frozenset({
    "append", "clear", "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault",
    "sort", "update",
})
_SIDE_DOORS = frozenset({
    "__dict__", "__setattr__", "add_module", "backward", "checkpoint", "checkpoint_sequential",
    "data_ptr", "eval", "get_rng_state", "grad", "initial_seed", "manual_seed", "numpy",
    "register_buffer", "register_forward_hook", "register_hook", "register_parameter",
    "requires_grad_", "save", "seed", "set_rng_state", "storage", "tensor_split", "tolist",
    "train", "untyped_storage",
})
_BUILTINS = frozenset({
    "AssertionError", "NotImplementedError", "RuntimeError", "TypeError", "ValueError", "abs",
    "all", "any", "bool", "dict", "enumerate", "float", "int", "isinstance", "len", "list", "max",
    "min", "range", "reversed", "round", "sum", "super", "tuple", "zip",
})
# fmt: on
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, range)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_REGISTRIES = ("_parameters", "_buffers", "_modules", *_HOOKS)
_TRAITS = (Tensor.data_ptr, attrgetter("requires_grad", "_backward_hooks"))
# Their models' code is not read. It is watched and audited as it runs, as all other code is.
_LIBRARIES = ("stoker", "timm", "torchvision", "transformers")


class Impure(Exception):
    """The message says what was found."""


class Pointless(Impure):
    """The step could be captured, but nothing would be gained."""


@dataclass
class Reach:
    """All that a pure step can get at."""

    tensors: list[Tensor] = field(default_factory=list)
    """It may change these in place."""
    containers: list[dict[Any, Any] | list[Any]] = field(default_factory=list)
    """Its objects' attributes among them."""
    variables: list[Callable[[], Any]] = field(default_factory=list)
    """Readers of its globals, closures and class attributes."""

    def watch(self) -> Callable[[], bool]:
        """A test that nothing else, such as a callback, has changed any of it since."""
        containers, variables = self.containers, self.variables
        readers = [functools.partial(map, trait, self.tensors) for trait in _TRAITS]

        def values() -> list[Any]:
            return [read() for read in variables] + [list(read()) for read in readers]

        copies, before = [each.copy() for each in containers], values()

        def is_unchanged() -> bool:
            try:
                return containers == copies and values() == before
            except (RuntimeError, ValueError):  # two different tensors or arrays were compared
                return False

        return is_unchanged


def require_pure(model: nn.Module, task: Any) -> Reach:
    if any(getattr(nn.modules.module, f"_global{name}") for name in _HOOKS):
        raise Impure("a global module hook is set")
    check = _Check()
    check.value(model)
    check.owner(task)
    check.members()
    if check.writes_containers and check.reaches_containers:
        raise Impure("the step may change a list or a dict that outlives it")
    return check.reach


@contextmanager
def require_torch_randomness() -> Iterator[None]:
    """Python runs once for a recording or a stack, so any other draw would be made only once."""

    def next_draws() -> list[float]:
        with borrowed_generators():
            return [generator.draw() for generator in HOST_GENERATORS[1:]]

    untouched = next_draws()
    yield
    if next_draws() != untouched:
        raise Impure("it draws from NumPy or `random`")


class _Check:
    """Follows every name that the code uses, on every module and on the task."""

    def __init__(self) -> None:
        self.writes_containers = self.reaches_containers = False
        self.reach = Reach()
        self._owners: list[Any] = []
        self._names = {"__call__", "__getitem__", "__iter__", "forward", "loss", "train"}
        self._seen: dict[int, Any] = {}  # the values stay alive, so that no id is used twice

    def value(self, value: Any) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if hasattr(value, "_torchdynamo_orig_callable") or isinstance(value, ScriptModule):
            raise Impure("it is compiled already, by torch.compile or TorchScript")
        match value:
            case Tensor() if type(value) in (Tensor, nn.Parameter):
                if value._backward_hooks or value._post_accumulate_grad_hooks:
                    raise Impure("a parameter has a hook")
                if value.layout != torch.strided:
                    raise Impure("a tensor is sparse")
                self.reach.tensors.append(value)
            case nn.Module():
                if any(getattr(value, name) for name in _HOOKS):
                    raise Impure(f"a {type(value).__name__} has a hook")
                self.value((*value.children(), *value.parameters(False), *value.buffers(False)))
                self.reach.containers += [getattr(value, name) for name in _REGISTRIES]
                self.owner(value)
            case tuple() | list() | dict():
                if not isinstance(value, tuple):
                    self.reaches_containers = True
                    self.reach.containers.append(value)
                for item in value.values() if isinstance(value, dict) else value:
                    self.value(item)
            case functools.partial():
                self.value((value.func, value.args, tuple(value.keywords.values())))
            case _ if _is_trusted(value):
                pass
            case types.FunctionType():
                self._function(value)
            case _:
                raise Impure(f"the step uses {getattr(value, '__name__', type(value).__name__)}")

    def owner(self, owner: Any) -> None:
        self._owners.append(owner)
        self._names |= _overrides(type(owner))
        self.reach.containers.append(vars(owner))
        # Trusted code is not read, but it calls what it was given: a loss, or an activation.
        for held in _attributes(owner).values():
            if callable(held) or isinstance(held, Tensor):
                self.value(held)
            elif isinstance(held, list | dict):
                self.reach.containers.append(held)
            elif isinstance(settings := getattr(held, "__dict__", None), dict):
                self.reach.containers.append(settings)

    def members(self) -> None:
        done: set[tuple[int, str]] = set()
        while pending := [
            (o, n) for o in self._owners for n in self._names if (id(o), n) not in done
        ]:
            for owner, name in pending:
                done.add((id(owner), name))
                self.value(_attributes(owner).get(name))
                for kind in type(owner).__mro__:  # super() may lead to any of them
                    if name in vars(kind) and not _is_trusted(kind):
                        member = vars(kind)[name]
                        self.value(getattr(member, "__func__", getattr(member, "fget", member)))
                        if not inspect.isfunction(member):
                            self.reach.variables.append(functools.partial(vars(kind).get, name))

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
        operations = {step.opname for step in steps}
        names = {name for each in _nested(code) for name in each.co_names}
        rebinds = any(s.opname == "STORE_DEREF" and s.argval in code.co_freevars for s in steps)
        if rebinds or operations & _WRITES or names & _SIDE_DOORS:
            raise Impure(f"{function.__qualname__} keeps state in Python, or reads tensors there")
        self.writes_containers |= bool(operations & _CONTAINER_WRITES or names & _CONTAINER_METHODS)
        self._names |= names
        for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}:
            if name in function.__globals__:
                self.value(function.__globals__[name])
                self.reach.variables.append(functools.partial(function.__globals__.get, name))
            elif name not in _BUILTINS:
                raise Impure(f"{function.__qualname__} calls {name}")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self.value(cell.cell_contents)
                self.reach.variables.append(functools.partial(getattr, cell, "cell_contents"))
        self.value((function.__defaults__, tuple((function.__kwdefaults__ or {}).values())))


def _overrides(kind: type) -> set[str]:
    """The user's own methods that the `forward` of a trusted base class leads to."""
    own = {name for base in kind.__mro__ if not _is_trusted(base) for name in vars(base)}
    bases = [vars(base) for base in kind.__mro__ if _is_trusted(base)]
    called, pending = set[str](), ["forward"] if own else []
    for name in pending:
        for member in (base[name] for base in bases if inspect.isfunction(base.get(name))):
            pending += set(inspect.unwrap(member).__code__.co_names) - called
            called.update(pending)
    return called & own - {"__init__"}


def _attributes(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _MODULE_INTERNALS}


def _is_trusted(value: Any) -> bool:
    """torch's layers and functions, `math`, and the libraries of models."""
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    package = home.partition(".")[0]
    if inspect.isclass(value):
        return (
            home.startswith(("torch.nn.modules.", "torch.distributions."))
            or package in _LIBRARIES
            or home in ("abc", "typing")
            or value is object
        )
    if inspect.ismethod(value):
        return _is_trusted(type(value.__self__))
    is_code = inspect.ismodule(value) or inspect.isroutine(value)
    return is_code and package in ("torch", "math", *_LIBRARIES)


def _nested(code: types.CodeType) -> list[types.CodeType]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [code, *(found for each in inner for found in _nested(each))]
