"""Which objects can be made again from their attributes, and what stands in for one that cannot."""

import abc
import dis
from collections.abc import Iterable, Sequence
from itertools import pairwise
from types import FunctionType
from typing import Any, Generic, NoReturn

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.optim.swa_utils import AveragedModel

from stoker.errors import StorageError
from stoker.ownership import is_users
from stoker.state.reach import slots_of

TORCHS_CLASSES: dict[str, type] = {
    f"torch {kind.__name__}": kind
    for kind in (*vars(nn.modules).values(), nn.modules.linear.NonDynamicallyQuantizableLinear)
    if isinstance(kind, type) and issubclass(kind, nn.Module)
} | {"torch AveragedModel": AveragedModel}
_BASES = {base for kind in TORCHS_CLASSES.values() for base in kind.__mro__} | {abc.ABC, Generic}


def is_plain_class(kind: type) -> bool:
    """Whether an instance is its `__dict__` and nothing more."""
    return (
        bool(kind.__dictoffset__)
        and not (slots_of(kind) or hasattr(kind, "__del__"))
        and not any("__new__" in vars(base) for base in kind.__mro__[:-1])
        and all(base in _BASES or is_users(base) for base in kind.__mro__)
    )


def is_record(kind: type) -> bool:
    """A named tuple."""
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__


def act_alike(hooks: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whichever way torch has pruned a tensor, its hook applies the mask, which is a buffer."""

    def effect(hook: Any) -> object:
        is_pruning = type(hook).__call__ is BasePruningMethod.__call__ and not is_users(type(hook))
        return hook._tensor_name if is_pruning else id(hook)

    return list(map(effect, hooks)) == list(map(effect, others))


def returns_nothing(hooks: Iterable[Any]) -> bool:
    functions = [getattr(hook, "__func__", hook) for hook in hooks]
    return bool(functions) and all(
        isinstance(function, FunctionType) and not any(_returns_of(function))
        for function in functions
    )


def _returns_of(function: FunctionType) -> Iterable[bool]:
    """For each `return`, whether it may give a value."""
    for before, step in pairwise(dis.get_instructions(function)):
        if step.opname == "RETURN_CONST":
            yield step.argval is not None
        elif step.opname == "RETURN_VALUE":
            yield step.is_jump_target or (before.opname, before.argval) != ("LOAD_CONST", None)


def lost_error(title: str) -> StorageError:
    return StorageError(
        f"training changed {title} to something that a folder cannot hold, and this model has "
        "another. Make the same change to a model, and pass it: stoker.load(directory, model=...). "
        "Or load the run's model.safetensors into a model yourself."
    )


class Lost:
    """In place of an attribute that was not saved. A model may set it anew, but not use it."""

    def __init__(self, title: str) -> None:
        self._title = title

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "_title":  # as `copy` asks for
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise lost_error(self._title)

    __call__ = __bool__ = __len__ = __getitem__ = __eq__ = __str__ = __float__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _refuse
