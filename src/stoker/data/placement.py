"""Puts a batch on the model's device, in the dtypes that the model wants."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from stoker.config.problems import unknown
from stoker.data.batches import Batch, has_target, inputs_and_target, map_leaves
from stoker.errors import ConfigError

_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Placement:
    """Floats take the model's dtype and integers stay, unless the config names a dtype."""

    device: torch.device
    floats: torch.dtype = torch.float32
    input_dtype: Any = None
    target_dtype: Any = None
    labelled: bool = True

    def __call__(self, batch: Batch) -> Batch:
        if self.input_dtype is None and self.target_dtype is None:
            return map_leaves(self._place, batch)
        if not (self.labelled and has_target(batch)):
            return self._cast(batch, self.input_dtype, "input_dtype")
        inputs, target = inputs_and_target(batch)
        inputs = self._cast(inputs, self.input_dtype, "input_dtype")
        target = self._cast(target, self.target_dtype, "target_dtype")
        return {**inputs, "target": target} if isinstance(inputs, dict) else (*inputs, target)

    def unlabelled(self) -> Self:
        return replace(self, labelled=False)

    def move(self, tensor: Tensor) -> Tensor:
        """The host does not wait for the copy, and a large one runs beside the GPU's other work.

        Only CUDA allows it: MPS would read the source once it is freed (pytorch/pytorch#189690).
        """
        if self.device.type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided:
            lacks_doubles = self.device.type == "mps" and tensor.dtype == torch.float64
            return tensor.to(self.device, torch.float32 if lacks_doubles else None)
        pinned = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
        if tensor.nbytes < _LARGE_BYTES:
            return pinned.to(self.device, non_blocking=True)
        working = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copying):
            moved = pinned.to(self.device, non_blocking=True)
        working.wait_stream(self._copying)
        moved.record_stream(working)
        return moved

    @cached_property
    def _copying(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def _cast(self, fields: Batch, dtypes: Any, key: str) -> Batch:
        if isinstance(dtypes, dict):
            names = list(fields) if isinstance(fields, Mapping) else []
            if strays := dtypes.keys() - names:
                raise ConfigError(f"{key}: {unknown('field', min(strays), names)}")
            return {name: self._cast(fields[name], dtypes.get(name), key) for name in names}
        if isinstance(dtypes, list):
            fields = fields if isinstance(fields, tuple | list) else (fields,)
            if len(fields) != len(dtypes):
                raise ConfigError(f"{key} lists {len(dtypes)} dtypes for {len(fields)} fields")
            return tuple(self._cast(*pair, key) for pair in zip(fields, dtypes, strict=True))
        dtype = getattr(torch, dtypes) if dtypes else None
        return map_leaves(lambda leaf: self._place(leaf, dtype), fields)

    def _place(self, leaf: Any, dtype: torch.dtype | None = None) -> Any:
        if not isinstance(leaf, Tensor):  # such as a graph that knows how to move itself
            return leaf.to(self.device) if callable(getattr(leaf, "to", None)) else leaf
        dtype = dtype or (self.floats if leaf.is_floating_point() else leaf.dtype)
        if leaf.dtype == dtype and leaf.device == self.device:
            return leaf
        if self.device.type == "cuda":
            leaf = self.move(leaf)
        return leaf.to(self.device, dtype)
