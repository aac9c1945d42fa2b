"""A tree of state as named tensors plus JSON, and back. Nothing is pickled."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from stoker.errors import TrainingError

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def take_apart(tree: Any) -> tuple[Any, dict[str, Tensor]]:
    """JSON in which `{"$tensor": name}` stands for each tensor, and the tensors by name."""
    tensors: dict[str, Tensor] = {}
    names: dict[tuple[Any, ...], str] = {}

    def store(tensor: Tensor, path: str) -> str:
        view = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if view not in names:  # tied weights are stored once
            names[view] = path if path not in tensors else f"{path}#{len(tensors)}"
            tensors[names[view]] = tensor
        return names[view]

    def encode(value: Any, path: str) -> Any:
        match value:
            case np.ndarray() | np.generic() if value.dtype.kind in "biuf":
                array = torch.from_numpy(np.array(value))
                return {"$array": store(array, path), "scalar": isinstance(value, np.generic)}
            case float() if not math.isfinite(value):
                return {"$float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case Tensor() if value.is_sparse:
                return {"$sparse": store(value.to_dense(), path), "axes": value.sparse_dim()}
            case Tensor():
                return {"$tensor": store(value.detach(), path)}
            case bytes():
                return {"$bytes": value.hex()}
            case list():
                return [encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            case deque():
                return {"$deque": encode(list(value), path), "most": value.maxlen}
            case tuple() | set() | frozenset():
                kind = next(name for name, cls in _COLLECTIONS.items() if isinstance(value, cls))
                return {f"${kind}": encode(list(value), path)}
            case Mapping() if all(isinstance(key, str) and key[:1] != "$" for key in value):
                return {key: encode(item, f"{path}/{key}") for key, item in value.items()}
            case Mapping():
                pairs = [
                    [encode(k, path), encode(item, f"{path}/{k}")] for k, item in value.items()
                ]
                return {"$pairs": pairs}
        raise TrainingError(
            f"cannot save {path.lstrip('/')}, which is a {type(value).__name__}. A state_dict may "
            "hold tensors, numeric arrays, numbers and text, in lists, tuples, sets and dicts."
        )

    return encode(tree, ""), tensors


def put_together(skeleton: Any, tensors: Mapping[str, Tensor]) -> Any:
    def decode(value: Any) -> Any:
        match value:
            case list():
                return [decode(item) for item in value]
            case {"$tensor": name}:
                return tensors[name].clone()
            case {"$sparse": name, "axes": axes}:
                return tensors[name].to_sparse(axes)
            case {"$array": name, "scalar": scalar}:
                array = tensors[name].numpy().copy()
                return array[()] if scalar else array
            case {"$float": text}:
                return float(text)
            case {"$bytes": text}:
                return bytes.fromhex(text)
            case {"$deque": items, "most": most}:
                return deque(decode(items), most)
            case {"$pairs": pairs}:
                return dict(decode(pairs))
            case dict():
                for name, collection in _COLLECTIONS.items():
                    if f"${name}" in value:
                        return collection(decode(value[f"${name}"]))
                return {key: decode(item) for key, item in value.items()}
        return value

    return decode(skeleton)


def snapshot(tree: Any) -> Any:
    """A copy in host memory that further training leaves alone."""
    skeleton, tensors = take_apart(tree)
    return put_together(skeleton, {name: tensor.cpu() for name, tensor in tensors.items()})
