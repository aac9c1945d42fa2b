"""Tensors that lie in temporary files, for a model that is too large to be held whole."""

import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stoker.errors import StorageError

_SMALLEST = 1 << 18  # bytes of a tensor that is worth it
_FILE_BYTES = 1 << 28  # several share a file, as each keeps a descriptor open
_RESIDENT_SECONDS = 0.05


class Pager:
    """What it makes outlives it. A file goes with the last of its tensors, or with the process."""

    def __init__(self) -> None:
        self._files = ExitStack()
        self._open: tuple[IO[bytes], mmap.mmap] | None = None
        self._end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._open = None
        self._files.close()

    def copy_of(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < _SMALLEST:
            return tensor.cpu()
        try:
            memory, start = self._reserve(tensor.nbytes)
        except OSError as error:
            raise StorageError(
                f"fsdp: the whole model passes through files in {tempfile.gettempdir()}, which "
                f"failed: {error.strerror}. Set TMPDIR to a folder on a disk with more room."
            ) from None
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        strides = torch.empty_like(tensor, device="meta").stride()  # random draws follow the layout
        return flat.as_strided(tensor.shape, strides).copy_(tensor.detach())

    def _reserve(self, size: int) -> tuple[mmap.mmap, int]:
        if self._open is None or self._end + size > len(self._open[1]):
            self._files.close()
            file: IO[bytes] = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            file.truncate(max(size, _FILE_BYTES))
            self._open, self._end = (file, mmap.mmap(file.fileno(), 0)), 0
            if hasattr(mmap, "MADV_DONTNEED"):
                mapped = weakref.ref(self._open[1])
                threading.Thread(target=_keep_out, args=[mapped], daemon=True).start()
        (file, memory), start = self._open, self._end
        if hasattr(os, "posix_fallocate"):  # or a full disk would end the process with SIGBUS
            os.posix_fallocate(file.fileno(), start, size)
        self._end += size + -size % mmap.PAGESIZE
        return memory, start


def _keep_out(mapped: weakref.ref[mmap.mmap]) -> None:
    """Hands the pages that have been touched back to the file, whoever has touched them."""
    while (memory := mapped()) is not None:
        memory.madvise(mmap.MADV_DONTNEED)
        del memory
        time.sleep(_RESIDENT_SECONDS)


class _PagedClones(TorchFunctionMode):
    """`copy.deepcopy` of a layer registers no parameter."""

    def __init__(self, pager: Pager) -> None:
        super().__init__()
        self._pager = pager

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        is_copy = func is Tensor.clone and _is_plain(made) and not made.requires_grad
        return self._pager.copy_of(made) if is_copy else made


@contextmanager
def paged_parameters() -> Iterator[None]:
    """A model that is built inside runs its own code on real values, so it starts as ever."""

    waiting: list[Tensor] = []

    def page() -> None:
        """Not one whose memory another tensor shares: the model may yet write through that."""
        for parameter in waiting:
            if _is_resident(parameter) and not _is_shared(parameter):
                parameter.data = pager.copy_of(parameter.data)
        waiting[:] = filter(_is_resident, waiting)

    def note(module: nn.Module, name: str, parameter: Tensor) -> None:
        waiting.append(parameter)
        page()

    register = nn.modules.module.register_module_parameter_registration_hook
    with Pager() as pager, register(note), _PagedClones(pager):
        yield
        page()


def _is_resident(tensor: Tensor) -> bool:
    """One that cannot be resized is mapped already, as a tied or a pretrained one is."""
    is_large = _is_plain(tensor) and tensor.nbytes >= _SMALLEST
    return is_large and tensor.untyped_storage().resizable()


def _is_shared(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor's own use, and `storage`


def _is_plain(tensor: Any) -> bool:
    is_usual = type(tensor) in (Tensor, nn.Parameter)
    return is_usual and tensor.is_cpu and tensor.layout is torch.strided
