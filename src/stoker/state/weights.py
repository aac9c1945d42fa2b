"""A module's weights under its plain keys, and safetensors files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from stoker.errors import StorageError
from stoker.io.files import replacing, scratch_folder
from stoker.state.tree import put_together, take_apart

# By class name, because importing the compiler's wrapper would import the compiler.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
}


_LARGE_BYTES = 1 << 22


class _Tie(str):
    """Stands for the tensor under this other key."""


def unwrapped(model: nn.Module) -> nn.Module:
    inner = _WRAPPERS.get(type(model).__name__)
    return unwrapped(getattr(model, inner)) if inner else model


class Weights:
    """A model's state, with no trace of wrappers such as torch.compile's in the keys."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._wrappers = [  # innermost first
            (f"{name}.".lstrip("."), _WRAPPERS[type(module).__name__])
            for name, module in reversed(list(model.named_modules(remove_duplicate=False)))
            if type(module).__name__ in _WRAPPERS
        ]

    def plain(self, key: str) -> str:
        for prefix, inner in self._wrappers:
            if key.startswith(f"{prefix}{inner}."):
                key = prefix + key.removeprefix(f"{prefix}{inner}.")
        return key

    def parameters(self, *, with_ties: bool = False) -> dict[str, nn.Parameter]:
        named = self._model.named_parameters(remove_duplicate=not with_ties)
        return {self.plain(name): value for name, value in named}

    def state_dict(self) -> dict[str, Any]:
        return {self.plain(key): value for key, value in self._model.state_dict().items()}

    def parameters_in_state(self) -> dict[str, nn.Parameter]:
        """By their keys there, which a hook may have changed, as `checkpoint_wrapper`'s does."""
        own = {_view(parameter): parameter for parameter in self._model.parameters()}
        views = {key: _view(each) for key, each in self.state_dict().items() if _is_storable(each)}
        return {key: own[view] for key, view in views.items() if view in own}

    def to_save(self) -> dict[str, Any]:
        """The state, in which a large frozen weight that is tied has only its first key."""
        state, firsts = self.state_dict(), dict[Tensor, str]()
        for name, weight in self._model.named_parameters(remove_duplicate=False):
            is_idle = not weight.requires_grad and _is_storable(weight)
            if is_idle and weight.nbytes >= _LARGE_BYTES and (key := self.plain(name)) in state:
                first = firsts.setdefault(weight, key)
                state[key] = state[key] if first == key else _Tie(first)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The model's own dict is refilled because it carries the modules' format versions.
        own = self._model.state_dict()
        if misfits := differences({self.plain(key): value for key, value in own.items()}, state):
            shown = "; ".join(misfits[:5]) + ("; …" if len(misfits) > 5 else "")
            raise StorageError(f"the saved weights do not fit this model: {shown}")
        for key in own:
            own[key] = state[self.plain(key)]
        self._model.load_state_dict(own)


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def differences(own: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    return [
        *(f"{key} was not saved" for key in own if key not in saved),
        *(f"the model has no {key}" for key in saved if key not in own),
        *(
            f"{key} has the shape {tuple(value.shape)}, not {tuple(saved[key].shape)}"
            for key, value in own.items()
            if key in saved and is_reshaped(value, saved[key])
        ),
    ]


def is_reshaped(own: Any, saved: Any) -> bool:
    are_tensors = isinstance(own, Tensor) and isinstance(saved, Tensor)
    return are_tensors and not nn.parameter.is_lazy(own) and own.shape != saved.shape


def save_weights(state: Mapping[str, Any], path: Path) -> None:
    """Tied weights are in the file under each key, unless `Weights.to_save` has marked them."""
    ties = {key: str(value) for key, value in state.items() if isinstance(value, _Tie)}
    state = {key: value for key, value in state.items() if key not in ties}
    tensors = {key: value for key, value in state.items() if _is_storable(value)}
    rest, nested = take_apart({key: value for key, value in state.items() if key not in tensors})
    metadata = {"stoker": json.dumps(rest)} if rest else None
    if ties:  # under one key, since safetensors writes several in any order
        metadata = {"stoker.tied": json.dumps([ties, rest])}
    # safetensors writes under a random name first, which a kill would leave lying for ever.
    with replacing(path) as draft, scratch_folder(draft.with_name(f"{draft.name}.d")) as folder:
        write_tensors(tensors | nested, folder / path.name, metadata)
        (folder / path.name).replace(draft)


def _is_storable(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and value.dtype != torch.complex128


def load_weights(path: Path) -> dict[str, Any]:
    tensors, metadata = read_tensors(path)
    try:
        plain = f"[{{}}, {metadata.get('stoker', '{}')}]"
        ties, tree = json.loads(metadata.get("stoker.tied", plain))
        rest = dict(put_together(tree, tensors)) | {k: tensors[v] for k, v in dict(ties).items()}
    except (LookupError, TypeError, ValueError, RuntimeError):
        raise StorageError(f"cannot read {path}: its metadata is damaged") from None
    return {key: value for key, value in tensors.items() if not key.startswith("/")} | rest


def write_tensors(
    tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().to("cpu").contiguous()
        storage = tensor.untyped_storage()
        # safetensors refuses tensors that share memory.
        shares = storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes
        separate[name] = tensor.clone(memory_format=torch.contiguous_format) if shares else tensor
        storages.add(storage.data_ptr())
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors would leave the file to its owner alone
    try:
        save_file(separate, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(usual_mode)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise StorageError(f"cannot read {path}: {error}") from error
