"""What a worker is sent, so that a run there is the run that it would have been here."""

import io
import os
import pickle
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import cloudpickle
import torch
from torch.utils.data import TensorDataset

from stoker import __version__
from stoker.accel.purity import SWITCHES
from stoker.config.schema import ExperimentConfig
from stoker.experiment.console import verbosity
from stoker.experiment.live_state import live_values
from stoker.identity.fingerprint import fingerprint
from stoker.identity.job import Job
from stoker.identity.own_code import callback_specs, data_with_code, given_data
from stoker.state.attributes import WIDEST
from stoker.state.reach import Reach

_SHARING_SECONDS = 3.0  # for a new file to show on another machine


@dataclass(frozen=True)
class Conditions:
    """Of the process that hands out the runs."""

    folder: Path
    verbose: int
    threads: int
    random_state: bytes
    matmul_precision: str | None
    switches: list[Any]
    versions: str

    @classmethod
    def here(cls) -> Self:
        precision = None
        with suppress(RuntimeError):  # it was set for each backend, which the switches show
            precision = torch.get_float32_matmul_precision()
        return cls(
            Path.cwd(),
            verbosity(),
            torch.get_num_threads(),
            torch.get_rng_state().numpy().tobytes(),
            precision,
            [read() for read in SWITCHES],
            f"Stoker {__version__} and torch {torch.__version__}",
        )

    def adopt(self) -> str | None:
        """In a worker. Says why it cannot stand in, if it cannot."""
        with suppress(OSError):  # another machine may share only the data and the runs
            os.chdir(self.folder)
        torch.set_num_threads(self.threads)
        torch.set_rng_state(torch.frombuffer(bytearray(self.random_state), dtype=torch.uint8))
        if self.matmul_precision not in (None, torch.get_float32_matmul_precision()):
            torch.set_float32_matmul_precision(str(self.matmul_precision))
        own = self.here()
        if own.versions != self.versions:
            return f"{socket.gethostname()} has {own.versions}, and not {self.versions}"
        if own.switches != self.switches:
            return "this process has changed torch's global settings, or added a global hook"
        return None


def why_not_shared(marks: Sequence[Path]) -> str | None:
    """In a worker. `marks` are files that the other process has just made among the runs."""
    deadline = time.monotonic() + _SHARING_SECONDS
    for mark in marks:
        while not mark.exists():
            if time.monotonic() > deadline:
                return (
                    f"{socket.gethostname()} does not see the runs folder {mark.parent}. Every "
                    "node must have it under the same path. Put it on a shared disk, with --runs"
                )
            time.sleep(0.1)
            with suppress(OSError):
                list(mark.parent.iterdir())  # NFS remembers that a file is missing, until then
    return None


class Packer:
    """Each live object is packed once, and sent once to each worker, whose caches know it by id."""

    def __init__(self) -> None:
        self._live: dict[int, Any] = {}
        self._code: dict[int, tuple[bytes, str] | None] = {}  # with its fingerprint

    def why_it_stays(self, config: ExperimentConfig) -> str | None:
        """Asked between runs, while the live objects are at rest."""
        live = live_values(config)
        self._live |= {id(value): value for value in live.values()}
        observers = tuple(callback_specs(config))
        arrays = set(map(id, given_data(config)))
        arrays -= {id(each) for each in data_with_code(config) if type(each) is not TensorDataset}
        for key, value in live.items():
            if id(value) not in arrays and (key.startswith(observers) or not self._takes(value)):
                return f"{key} is an object that cannot be sent, or may collect something here"
        return None

    def pack(self, jobs: Sequence[Job], marks: Sequence[Path], sent: set[int]) -> bytes:
        """`sent` has the ids of the live objects that the worker holds, and gains the others."""
        stream, used = io.BytesIO(), set[int]()

        def name(value: Any) -> int | None:
            if id(value) not in self._live:
                return None
            used.add(id(value))
            return id(value)

        pickler = type("Naming", (cloudpickle.Pickler,), {"persistent_id": staticmethod(name)})
        pickler(stream).dump([replace(job, opened=None) for job in jobs])
        new = {
            key: self._code.get(key) or (cloudpickle.dumps(self._live[key]), None)
            for key in used - sent
        }
        sent |= used
        return pickle.dumps((new, stream.getvalue(), marks))

    def _takes(self, value: Any) -> bool:
        if id(value) not in self._code:
            self._code[id(value)], reach = None, Reach({"": value}, widest=WIDEST)
            held = reach.containers, reach.opaque, reach.tensors, reach.arrays, reach.generators
            if not (any(held) or reach.instances or any(map(_is_loading, reach.objects.values()))):
                with suppress(Exception):  # pickling runs the object's own code
                    self._code[id(value)] = cloudpickle.dumps(value), fingerprint(value).digest
        return self._code[id(value)] is not None


def _is_loading(value: Any) -> bool:
    """Whether it is of a module that trains while it is imported, and so would in a worker."""
    module = sys.modules.get(getattr(value, "__module__", ""), value)
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def unpack(parcel: bytes, held: dict[int, Any]) -> tuple[list[Job], list[Path]]:
    """In a worker, which keeps the live objects in `held`."""
    new, packed, marks = pickle.loads(parcel)
    for key, (content, digest) in new.items():
        value = pickle.loads(content)
        if digest is not None and fingerprint(value).digest != digest:
            raise pickle.UnpicklingError(f"{value!r} is not the same in another process")
        held[key] = value
    loading = {"persistent_load": staticmethod(held.__getitem__)}
    jobs: list[Job] = type("Finding", (pickle.Unpickler,), loading)(io.BytesIO(packed)).load()
    return jobs, marks
