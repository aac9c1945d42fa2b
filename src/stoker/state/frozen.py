"""Tensors that training leaves alone. They are kept once, and referred to by their digests.

A digest stands for a tensor's bits, so it is right whatever has been done to the tensor, and any
copy of those bits will serve.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any

from torch import Tensor

from stoker.errors import StorageError
from stoker.io.files import digest_text, scratch_folder, sync, writing
from stoker.state.attributes import digest
from stoker.state.checkpoints import DRAFT
from stoker.state.reach import is_dense
from stoker.state.weights import read_tensors, write_tensors

_SMALLEST = 1 << 10  # bytes of a tensor
_FEWEST = 1 << 18  # bytes in all, below which repeating them is cheaper than another file
_SAMPLE = 1 << 10  # values


class Frozen:
    """Keeps them in the host's memory."""

    def __init__(self) -> None:
        self._expected: dict[str, str | None] = {}
        """By the digest of a sample: that of the whole, once it has been met."""
        self._copies: dict[str, Tensor] = {}

    def expect(self, values: Iterable[Any]) -> None:
        """These may be met again. Only samples are read, as most weights will have moved."""
        tensors = list(filter(_is_worthwhile, values))
        if sum(tensor.nbytes for tensor in tensors) >= _FEWEST:
            self._expected = dict.fromkeys(map(_sampled, tensors)) | self._expected

    def expect_as(self, other: "Frozen") -> None:
        self._expected = other._expected | self._expected

    def leave_out(self, values: Mapping[str, Any]) -> dict[str, str]:
        """By name, the digests of those that `find` can give back from now on."""
        digests = {}
        for name, value in values.items() if self._expected else ():
            if _is_worthwhile(value) and (sample := _sampled(value)) in self._expected:
                whole = digest_tensor(value)
                self._expected[sample] = self._expected[sample] or whole
                if self._expected[sample] == whole:
                    digests[name] = whole
        held = set(self._held())
        new = {whole: values[name] for name, whole in digests.items() if whole not in held}
        if sum(tensor.nbytes for tensor in new.values()) < _FEWEST:
            return {name: whole for name, whole in digests.items() if whole in held}
        self._hold(new)
        return digests

    def find(self, digests: Mapping[str, str], built: Iterable[Any] = ()) -> dict[str, Tensor]:
        """By name, and only to be read. `built` may have some that are lost otherwise."""
        return {name: self._copies[whole] for name, whole in digests.items()}

    def _held(self) -> Iterable[str]:
        return self._copies

    def _hold(self, tensors: Mapping[str, Tensor]) -> None:
        self._copies |= {k: tensor.detach().to("cpu", copy=True) for k, tensor in tensors.items()}


class FrozenFiles(Frozen):
    """Keeps them beside the checkpoints, until the run's own files of weights have them."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._contents: dict[Path, set[str]] = {}
        self.drafting = Lock()
        """Guards the folder of drafts, which a checkpoint may be using in the background."""

    def files(self) -> list[Path]:
        return sorted(self._directory.glob("frozen-*.safetensors"))

    def find(self, digests: Mapping[str, str], built: Iterable[Any] = ()) -> dict[str, Tensor]:
        found = self._search(set(digests.values()), built)
        if lost := [name for name, whole in digests.items() if whole not in found]:
            place = next(iter(self.files()), self._directory.parent / "model.safetensors")
            raise StorageError(
                f"the checkpoints in {self._directory} need frozen weights, such as "
                f"{lost[0].lstrip('/')}, that the model is not built with. They were in {place}, "
                "which is missing or damaged. Restore it from a copy. Or train the same run again, "
                "with --restart if that does not mend it."
            )
        return {name: found[whole] for name, whole in digests.items()}

    def hold_only(self, digests: set[str], built: Iterable[Any] = ()) -> None:
        """For the run's one writer. No file goes until all of these are written."""
        contents = {file: digests_in(file) for file in self.files()}
        self._contents = {file: own for file, own in contents.items() if own and own <= digests}
        if wanted := digests.difference(self._held()):
            # Copies, as Windows cannot delete a file that is mapped.
            self._hold({k: tensor.clone() for k, tensor in self._search(wanted, built).items()})
        if digests.issubset(self._held()):
            with writing(self._directory):
                for file in contents.keys() - self._contents.keys():
                    file.unlink()

    def _search(self, digests: Collection[str], built: Iterable[Any]) -> dict[str, Tensor]:
        def candidates() -> Iterator[Tensor]:
            yield from chain.from_iterable(map(_tensors_in, self.files()))
            # Listed only now, in case the run has finished meanwhile.
            for file in sorted(self._directory.parent.glob("*.safetensors"), reverse=True):
                yield from _tensors_in(file)
            yield from filter(_is_worthwhile, built)

        found: dict[str, Tensor] = {}
        for tensor in candidates() if digests else ():
            if (whole := digest_tensor(tensor)) in digests:
                found[whole] = tensor
                if len(found) == len(digests):
                    break
        return found

    def _held(self) -> Iterable[str]:
        return chain.from_iterable(own for file, own in self._contents.items() if file.exists())

    def _hold(self, tensors: Mapping[str, Tensor]) -> None:
        file = self._directory / f"frozen-{digest_text(repr(sorted(tensors)))[:16]}.safetensors"
        if tensors:
            with self.drafting, writing(file), scratch_folder(self._directory / DRAFT) as draft:
                write_tensors(tensors, draft / file.name)
                sync(draft / file.name)
                (draft / file.name).replace(file)
                sync(self._directory)  # on the disk before anything relies on it
            self._contents[file] = set(tensors)


def digest_tensor(tensor: Tensor) -> str:
    return digest_text(f"{tensor.dtype} {list(tensor.shape)} {digest(tensor)}")


def has_digest(value: Any, whole: str) -> bool:
    return _is_worthwhile(value) and digest_tensor(value) == whole


def digests_in(file: Path) -> set[str]:
    return set(map(digest_tensor, _tensors_in(file)))


def _tensors_in(file: Path) -> Iterator[Tensor]:
    with suppress(StorageError):
        yield from filter(_is_worthwhile, read_tensors(file)[0].values())


def _sampled(tensor: Tensor) -> str:
    flat = tensor.detach().reshape(-1)
    return f"{list(tensor.shape)} {digest_tensor(flat[:: len(flat) // _SAMPLE | 1])}"


def _is_worthwhile(value: Any) -> bool:
    is_plain = is_dense(value) and not (value.is_complex() or value.is_quantized)
    return is_plain and value.nbytes >= _SMALLEST
