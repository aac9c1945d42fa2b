"""A tree of state as named tensors plus JSON, and back. Nothing is pickled."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from stoker.errors import TrainingError

_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_LAYOUTS = {str(layout): layout for layout in (torch.sparse_csr, torch.sparse_csc)}


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Elsewhere:
    """Stands for a tensor that is saved apart from the tree, under this name."""

    name: str


def take_apart(tree: Any) -> tuple[Any, dict[str, Tensor]]:
    """JSON in which `{"$tensor": name}` stands for each tensor, and the tensors by name."""
    encoder = _Encoder()
    return encoder.encode(tree, ""), encoder.tensors


class _Encoder:
    """Not a recursive closure, which would hold the tensors until a full garbage collection."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def _store(self, tensor: Tensor, path: str) -> str:
        view = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if view not in self._names:  # tied weights are stored once
            self._names[view] = path if path not in self.tensors else f"{path}#{len(self.tensors)}"
            self.tensors[self._names[view]] = tensor
        return self._names[view]

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.layout in _LAYOUTS.values():
            return {"$compressed": self.encode(tensor.to_sparse(), path), "as": str(tensor.layout)}
        if tensor.is_sparse:
            parts = [tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced()]
            return {"$sparse": self.encode(parts, path)}
        if tensor.is_complex():
            return {"$complex": self.encode([tensor.real, tensor.imag.resolve_neg()], path)}
        if tensor.is_contiguous():
            return {"$tensor": self._store(tensor, path)}
        # Fused optimisers need a moment to lie in memory as its parameter does: channels last, say.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        return {"$tensor": self._store(tensor, path), "order": order}

    def encode(self, value: Any, path: str) -> Any:
        encode = self.encode
        match value:
            case np.ndarray() | np.generic() if value.dtype.kind in "biufc":
                array = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
                return {"$array": encode(array, path), "scalar": isinstance(value, np.generic)}
            case float() if not math.isfinite(value):
                return {"$float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case Tensor():
                return self._tensor(value.detach(), path)
            case Elsewhere():
                return {"$tensor": value.name}
            case bytes():
                return {"$bytes": value.hex()}
            case list():
                return [encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            case deque():
                return {"$deque": encode(list(value), path), "most": value.maxlen}
            case tuple() | set() | frozenset():
                tag = next(tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind))
                return {tag: encode(list(value), path)}
            case Counter():
                return {"$counter": encode(dict(value), path)}
            case defaultdict() if value.default_factory in _DEFAULTS.values():
                of = next(name for name, cls in _DEFAULTS.items() if cls is value.default_factory)
                return {"$default": encode(dict(value), path), "of": of}
            case Mapping() if all(isinstance(key, str) and key[:1] != "$" for key in value):
                return {key: encode(item, f"{path}/{key}") for key, item in value.items()}
            case Mapping():
                pairs = value.items()
                return {"$pairs": [[encode(k, path), encode(v, f"{path}/{k}")] for k, v in pairs]}
        raise TrainingError(
            f"cannot save {path.lstrip('/')}, which is a {type(value).__name__}. A state_dict may "
            "hold tensors, numeric arrays, numbers and text, in lists, tuples, sets and dicts."
        )


def put_together(skeleton: Any, tensors: Mapping[str, Tensor], *, copy: bool = True) -> Any:
    """With `copy`, no tensor of the tree shares memory with another, or with those given."""
    decode = partial(put_together, tensors=tensors, copy=copy)
    match skeleton:
        case list():
            return [decode(item) for item in skeleton]
        case {"$tensor": name, "order": order}:
            saved = tensors[name]
            return torch.empty_permuted(saved.shape, order, dtype=saved.dtype).copy_(saved)
        case {"$tensor": name}:
            return tensors[name].to("cpu", copy=copy)
        case {"$complex": parts}:
            return torch.complex(*decode(parts))
        case {"$sparse": parts}:
            *arguments, coalesced = decode(parts)
            return torch.sparse_coo_tensor(
                *arguments, is_coalesced=coalesced, check_invariants=True
            )
        case {"$compressed": sparse, "as": layout}:
            return decode(sparse).to_sparse(layout=_LAYOUTS[layout])
        case {"$array": tensor, "scalar": scalar}:
            array = decode(tensor).numpy()
            return array[()] if scalar else array
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return bytes.fromhex(text)
        case {"$deque": items, "most": most}:
            return deque(decode(items), most)
        case {"$counter": counts}:
            return Counter(decode(counts))
        case {"$default": items, "of": kind}:
            return defaultdict(_DEFAULTS[kind], decode(items))
        case {"$pairs": pairs}:
            return dict(decode(pairs))
        case dict():
            for tag in _COLLECTIONS.keys() & skeleton.keys():
                return _COLLECTIONS[tag](decode(skeleton[tag]))
            return {key: decode(item) for key, item in skeleton.items()}
    return skeleton


def snapshot(tree: Any) -> Any:
    """A copy in host memory that further training leaves alone."""
    return put_together(*take_apart(tree))


@dataclass(frozen=True)
class Constant:
    """An entry of each checkpoint that nothing changes."""

    value: Any

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        pass
