"""A Ray cluster as a host: each worker is the child of an actor, which passes its messages on."""

import logging
import math
import os
import signal
import socket
import threading
from contextlib import suppress
from typing import Any

from stoker.distributed.children import inherited_variables
from stoker.distributed.workers import Child, Worker
from stoker.errors import ConfigError, needs_extra

with needs_extra("ray", "cluster"):
    import ray
    from ray.exceptions import RayError

_PASSED_ON = ("STOKER_CACHE", "XDG_STATE_HOME", "HF_HOME")
_CONNECT_SECONDS = 5.0

log = logging.getLogger(__name__)


class RayCluster:
    is_remote = True

    def __init__(self, address: str, threads: int, *, may_use_gpus: bool) -> None:
        """`threads` are those that this process would compute with."""
        self._is_own = not ray.is_initialized()
        if self._is_own:
            _connect(address)
        self._on_gpus = may_use_gpus and any(node.get("GPU") for node in _nodes())
        cores = sum(node.get("CPU", 0) for node in _nodes())
        log.info("Training on a Ray cluster. Nodes: %d. Cores: %d.", len(_nodes()), cores)
        self._variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        self._variables["OMP_NUM_THREADS"] = str(threads)  # Ray would set its own

    def room(self, threads: int) -> int:
        """One more than there is room for waits, which asks an autoscaler for another node."""
        kind, share = ("GPU", 1) if self._on_gpus else ("CPU", _cores(threads))
        return int(sum(node.get(kind, 0) // share for node in _nodes())) + 1

    def holds(self) -> float:
        """Ray watches the memory of its nodes, and a worker that it kills is replaced."""
        return math.inf

    def start(self, number: int, threads: int) -> Worker:
        needs = {"num_gpus": 1, "num_cpus": 1} if self._on_gpus else {"num_cpus": _cores(threads)}
        # Threads: one waits in `receive` while others send.
        actor: Any = ray.remote(_Relay).options(
            max_concurrency=3, scheduling_strategy="SPREAD", **needs
        )
        return _Remote(actor.remote(self._variables))

    def close(self) -> None:
        if self._is_own:
            ray.shutdown()


class _Relay(Child):
    def __init__(self, variables: dict[str, str]) -> None:
        super().__init__(inherited_variables() | variables)


class _Remote:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def send(self, message: bytes | int | None) -> None:
        with suppress(RayError):
            ray.get(self._actor.send.remote(message))

    def receive(self) -> bytes | None:
        with suppress(RayError):
            message: bytes | None = ray.get(self._actor.receive.remote())
            return message
        return None

    def end(self) -> str:
        ray.kill(self._actor)
        return "was lost"


def _nodes() -> list[dict[str, float]]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [node["Resources"] for node in nodes if node["Alive"]]


def _cores(threads: int) -> int:
    """No more than some node has."""
    return max(min(threads, int(max(node.get("CPU", 0) for node in _nodes()))), 1)


def _connect(address: str) -> None:
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "ray":  # Ray would keep trying for minutes
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init("auto" if address == "ray" else address, logging_level=logging.ERROR)
    except OSError as error:
        where = "is running here" if address == "ray" else f"answers at {address} ({error})"
        raise ConfigError(
            f"cluster: no Ray cluster {where}. Start one with `ray start --head`, give its "
            "address as HOST:PORT, or train on this machine with cluster=null."
        ) from None
    except RuntimeError as error:
        raise ConfigError(
            f"cluster: Ray does not let this process join ({error}). Run the command on one of "
            "the cluster's nodes, with the same versions of Python and Ray."
        ) from None
    finally:
        if is_main and handler is not None:
            signal.signal(signal.SIGTERM, handler)  # Ray's own would leave nothing saved
