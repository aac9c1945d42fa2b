"""Whether a pass does nothing but tensor operations, so that its kernels may stand in for it.

The pass is run once, watched call by call, and undone. If it called nothing but torch and left all
that it can reach as it was, then the next one would do the same, for as long as nothing else
changes that state.
"""

import builtins
import dis
import gc
import importlib._bootstrap
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from stoker.accel.substitutes import numpy_tanh
from stoker.ownership import is_users_code, nested
from stoker.state.randomness import HOST_GENERATORS, borrowed_generators
from stoker.state.reach import Reach, is_dense
from stoker.state.snapshot import SMALL_ARRAY, Snapshot, unchanged_values

# fmt: off
_PACKAGES = frozenset({
    "einops", "stoker", "timm", "torch", "torchvision", "transformers",
    "_abc", "_collections_abc", "_functools", "_operator", "abc", "cmath", "collections",
    "contextlib", "copy", "dataclasses", "enum", "functools", "itertools", "math", "typing",
})
"""What the user's code may call."""
_BUILTINS = frozenset({
    "abs", "all", "any", "callable", "divmod", "format", "getattr", "hasattr", "isinstance",
    "issubclass", "iter", "len", "max", "min", "next", "pow", "round", "setattr", "sorted", "sum",
})
_SIDE_DOORS = frozenset({
    "__array__", "__dlpack__", "__format__", "__repr__", "backward", "checkpoint",
    "checkpoint_sequential", "data_ptr", "get_rng_state", "get_state", "initial_seed", "load",
    "manual_seed", "numpy", "register_hook", "retain_grad", "save", "seed", "set_rng_state",
    "set_state", "storage", "tensor_split", "tolist", "untyped_storage",
})
"""Ways in which torch reads a tensor, or acts, out of sight of a recording."""
# fmt: on
_UNGUARDED = frozenset({"apply_", "map_", "map2_", "numpy", "tensor_split", "tolist"})
"""Ways to a tensor's values that no guard covers, whoever takes them."""
_RECURRENT = frozenset({"gru", "lstm", "rnn_relu", "rnn_tanh"})
_CONVERSIONS = frozenset({"__bool__", "__complex__", "__float__", "__index__", "__int__"})
_BUILDERS = frozenset({"as_tensor", "asarray", "new", "new_tensor", "tensor"})
_VALUES = (dict, list, tuple, set, frozenset, str, int, float, range, slice)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GRAD = vars(torch._C.TensorBase)["grad"]
_TRAITS = (Tensor.data_ptr, Tensor.stride, attrgetter("shape", "dtype"))


class Impure(Exception):
    """The message says what was found."""


class Pointless(Impure):
    """The step could be captured, but nothing would be gained."""


@dataclass(frozen=True)
class Pure:
    """All that a pure pass can get at."""

    reach: Reach
    code: frozenset[CodeType]
    """What it runs."""
    written: list[Tensor]
    """Those that it has changed in place, where that was asked."""
    readers: list[Callable[[], Any]]
    """Of what it depends on beyond that: the libraries' functions and switches."""

    @property
    def tensors(self) -> list[Tensor]:
        """It may change these in place."""
        return list(filter(is_dense, self.reach.tensors.values()))

    @property
    def users_code(self) -> frozenset[CodeType]:
        """The part of `code` that is the user's own."""
        own = (code for function in self.reach.functions for code in nested(function.__code__))
        return self.code.intersection(own)

    @property
    def catches(self) -> bool:
        """Whether the user's code may go on after an error, as with `try: svd(x)`."""
        return any(map(_catches, self.users_code))

    def watch(self, *more: Callable[[], Any]) -> Callable[[], bool]:
        """A test that nothing else, such as a callback, has changed any of it since."""
        tensors = self.tensors
        traits = [lambda trait=trait: list(map(trait, tensors)) for trait in _TRAITS]
        return Snapshot(self.reach).watch([*self.readers, *traits, *more])


def _catches(code: CodeType) -> bool:
    steps = pairwise(step.opname for step in dis.get_instructions(code))
    handles = (one == "PUSH_EXC_INFO" and other != "WITH_EXCEPT_START" for one, other in steps)
    return "suppress" in code.co_names or any(handles)


Prove = Callable[[Callable[[], object]], Pure]
"""`require_pure`, for one model and its task."""


def require_pure(
    model: nn.Module,
    task: Any,
    device: torch.device,
    passes: Callable[[], object],
    *,
    tells_writes: bool = False,
    may_settle: bool = False,
) -> Pure:
    """`passes` runs the model and the loss, forward and backward. It leaves no trace.

    If the model `may_settle`, as by filling a cache, its second pass is the one that is judged.
    """
    reach = Reach({"model": model, "task": task}, lazy=True)
    require_plain(reach)
    with borrowed_generators(device), require_torch_randomness(), ExitStack() as undo:
        trial = _Trial(reach, undo)
        if changed := trial.run(passes):
            if may_settle:
                return require_pure(model, task, device, passes, tells_writes=tells_writes)
            raise Impure(f"{changed} changes in Python as it trains")
        written = (
            [reach.tensors[path] for path in trial.changed(tensors=True)] if tells_writes else []
        )
    require_plain(reach)  # it has grown by what the code names
    return Pure(reach, frozenset(trial.ran), written, [*trial.library_functions(), *SWITCHES])


def require_plain(reach: Reach) -> None:
    """What can be seen without running anything."""
    if any(getattr(nn.modules.module, f"_global{name}") for name in _HOOKS):
        raise Impure("a global module hook is set")
    for path, tensor in reach.tensors.items():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise Impure(f"{path} has a hook")
        if tensor.grad_fn is not None:  # a trial's backward pass would use its graph up
            raise Impure(f"{path} is kept from an earlier pass")
        if not is_dense(tensor):
            raise Impure(f"{path} is sparse, or a subclass of Tensor")
    for path, value in reach.objects.items():
        is_function = isinstance(value, FunctionType)
        if isinstance(value, ScriptModule | torch.jit.ScriptFunction) or (
            is_function and "_torchdynamo_orig_callable" in vars(value)
        ):
            raise Impure("it is compiled already, by torch.compile or TorchScript")
        if isinstance(value, nn.Module) and any(vars(value).get(name) for name in _HOOKS):
            raise Impure(f"{path} has a hook")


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


class _Abort(BaseException):
    """Stops a pass before the call that is objected to. No `except Exception` swallows it."""


class _Trial:
    def __init__(self, reach: Reach, undo: ExitStack) -> None:
        self._reach, self._undo = reach, undo
        self._snapshots: list[Snapshot] = []
        self._values: list[Callable[..., Iterator[str]]] = []
        self._kept: set[str] = set()
        self._held: set[Any] = set()
        self.ran: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self._is_users: dict[int, bool] = {}  # by the code's id
        self._opened: set[int] = set()
        self._named: set[str] = set()
        self._reflects = False
        self._objection: str | None = None
        # A dispatch mode around the whole run is part of the device: replays pass through it.
        self._kernels = {
            id(type(mode).__torch_dispatch__.__code__)
            for mode in _get_current_dispatch_mode_stack()
        }
        self._kernels.add(id(numpy_tanh.__code__))
        # A library may import another on first use. Stopped halfway, that one would stay broken.
        importers: Any = vars(importlib._bootstrap)["_find_and_load"], builtins.__import__
        self._imports = {id(each.__code__) for each in importers if hasattr(each, "__code__")}
        self._unwatched: FrameType | None = None
        self._keep()

    def run(self, passes: Callable[[], object]) -> str | None:
        """Returns the first thing that has changed in Python."""
        earlier: Any = sys.getprofile()
        if gc.isenabled():  # others' finalisers would be taken for the model's code, and aborted
            gc.disable()
            self._undo.callback(gc.enable)
        try:
            # Other threads would go unseen.
            with torch.autograd.set_multithreading_enabled(False), _HiddenReads(self._object):
                sys.setprofile(self._see)
                try:
                    passes()
                finally:
                    sys.setprofile(earlier if callable(earlier) else None)
        except _Abort:
            pass
        finally:
            if hasattr(earlier, "enable"):  # cProfile
                earlier.enable()
        if self._objection:
            raise Impure(self._objection)
        rebound = filter(None, (snapshot.first_change() for snapshot in self._snapshots))
        return next(chain(rebound, self.changed()), None)

    def changed(self, *, tensors: bool = False) -> Iterator[str]:
        return chain.from_iterable(changed(tensors) for changed in self._values)

    def library_functions(self) -> list[Callable[[], Any]]:
        """A reader for each that the code names, such as `F.relu`. Someone may replace it."""
        readers = {}
        for code, scope in self.ran.items():
            modules = [
                each for name in code.co_names if type(each := scope.get(name)) is ModuleType
            ]
            for space in (scope, *map(vars, modules)):
                for name in space.keys() & set(code.co_names):
                    if callable(space[name]) and not space["__name__"].startswith("stoker"):
                        readers[id(space), name] = partial(space.get, name)
        return list(readers.values())

    def _keep(self) -> None:
        """Whatever has come into reach, as it is now."""
        holdings = self._reach.holdings().keys()
        snapshot = Snapshot(self._reach, holdings - self._held if self._held else None)
        self._held |= holdings
        self._undo.callback(snapshot.restore)
        arrays = self._reach.arrays.items()
        values = self._reach.tensors | {k: v for k, v in arrays if v.nbytes <= SMALL_ARRAY}
        new = {path: value for path, value in values.items() if path not in self._kept}
        self._kept.update(new)
        self._snapshots.append(snapshot)
        self._values.append(self._undo.enter_context(unchanged_values(new)))

    def _see(self, frame: FrameType, event: str, called: Any) -> None:
        if self._unwatched:
            if event == "return" and frame is self._unwatched:
                self._unwatched = None
        elif event == "call" and (id(frame.f_code) in self._kernels or self._is_import(frame)):
            self._unwatched = frame
        elif event == "call":
            code, caller = frame.f_code, frame.f_back
            if id(code) not in self._is_users:
                self._meet(code, frame.f_globals)
            is_own = self._is_users[id(code)]
            if not is_own and caller and self._is_users.get(id(caller.f_code)):
                home = frame.f_globals.get("__name__", "")
                self._check(
                    "collections" if "_tuple_new" in frame.f_globals else home, code.co_name
                )
        elif event == "c_call" and self._is_users.get(id(frame.f_code)):
            name, owner = called.__name__, called.__self__
            if called is getattr and not self._reflects:
                self._reflects = True
                self._require_all_in_sight()
            if called.__module__ == "builtins" and name in _BUILTINS:
                return
            kind = owner if isinstance(owner, type) else type(owner)
            if not (issubclass(kind, _VALUES) or kind is object):
                is_torchs = issubclass(kind, Tensor | torch.autograd.Function)
                self._check("torch" if is_torchs else called.__module__ or kind.__module__, name)
        elif event == "c_call" and called.__name__ in _UNGUARDED and _is_torchs(called):
            self._object(f"{frame.f_code.co_qualname} calls torch.{called.__name__}")

    def _is_import(self, frame: FrameType) -> bool:
        is_import = id(frame.f_code) in self._imports
        return is_import and not (frame.f_back and self._is_users.get(id(frame.f_back.f_code)))

    def _meet(self, code: CodeType, scope: dict[str, Any]) -> None:
        self.ran[code] = scope
        self._undo.callback(id, code)  # held, so that its id stays its own
        self._is_users[id(code)] = is_own = is_users_code(code, scope)
        if not is_own:
            return
        found = [f for f in self._reach.functions if any(c is code for c in nested(f.__code__))]
        if not found:
            self._object(f"it runs {code.co_qualname}, which neither the model nor the loss holds")
        # Closures of one function share their code, and opening one may lead to another.
        self._opened.update(id(function.__code__) for function in found)
        done = 0
        while pending := self._reach.functions[done:]:
            done += len(pending)
            for function in pending:
                if id(function.__code__) in self._opened:
                    self._reach.open(function)
        self._named.update(
            code.co_names, code.co_freevars, (c for c in code.co_consts if type(c) is str)
        )
        self._require_all_in_sight()
        self._keep()

    def _require_all_in_sight(self) -> None:
        """Before the code runs: what it takes from an iterator cannot be put back."""
        large = [path for path, array in self._reach.arrays.items() if array.nbytes > SMALL_ARRAY]
        for path in (*self._reach.opaque, *large):
            words = re.findall(r"[^\W\d]\w*", path.removeprefix("model.").removeprefix("task."))
            if self._reflects or not self._named.isdisjoint(words):
                self._object(f"it uses {path}, which may change unseen")

    def _check(self, module: str, name: str) -> None:
        if module.partition(".")[0] not in _PACKAGES or name in _SIDE_DOORS:
            self._object(f"it calls {name if module == 'builtins' else f'{module}.{name}'}")

    def _object(self, reason: str) -> None:
        if not (self._unwatched and id(self._unwatched.f_code) in self._imports):
            self._objection = reason
            raise _Abort


class _HiddenReads(TorchFunctionMode):
    """Those that neither a guard nor the profile sees: calls from C, as by `map`, and the tensors
    in a list of which torch makes another."""

    def __init__(self, objection: Callable[[str], None]) -> None:
        super().__init__()
        self._object = objection

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _UNGUARDED:
            self._object(f"it calls torch.{name}")
        elif getattr(func, "__self__", None) is _GRAD:  # which an eager step clears, and adds to
            self._object("it uses a tensor's `grad`")
        elif _reads_a_list(name, [*args, *kwargs.values()]):
            self._object("it makes a tensor of a list of tensors")
        elif _unpacks(name, args):
            self._object("it reads the lengths of a packed sequence")
        return func(*args, **kwargs)


def _unpacks(name: str, args: Any) -> bool:
    """These read `batch_sizes` from its memory, and hand their kernels plain numbers."""
    if name in _RECURRENT:
        return any(isinstance(each, Tensor) and each.dtype == torch.int64 for each in args[1:2])
    return name == "_pad_packed_sequence"


def _reads_a_list(name: str, arguments: list[Any]) -> bool:
    if name in _CONVERSIONS:  # in `torch.Tensor([x])`, where dispatch modes are switched off
        return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    if name in ("__getitem__", "__setitem__"):
        arguments = list(arguments[1]) if type(arguments[1]) is tuple else arguments[1:2]
    elif name not in _BUILDERS:
        return False
    return any(not isinstance(each, Tensor) and _holds_tensor(each) for each in arguments)


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, Tensor):
        return True
    if isinstance(value, str | np.ndarray | np.generic) or not hasattr(type(value), "__getitem__"):
        return False
    return any(map(_holds_tensor, value))


def _is_torchs(builtin: Any) -> bool:
    return isinstance(builtin.__self__, Tensor) or builtin.__module__ == "torch"


def _global_hooks() -> list[int]:
    return [len(getattr(nn.modules.module, f"_global{name}")) for name in _HOOKS]


SWITCHES = (
    _global_hooks,
    torch.is_grad_enabled,
    torch.is_anomaly_enabled,
    torch.get_default_dtype,
    torch.get_num_threads,
    partial(torch.is_autocast_enabled, "cpu"),
    partial(torch.is_autocast_enabled, "cuda"),
    partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"),
    partial(torch._C._get_fp32_precision_getter, "cuda", "conv"),
    partial(torch._C._get_fp32_precision_getter, "mkldnn", "matmul"),
    torch._C._get_mkldnn_enabled,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._len_torch_function_stack,
)
