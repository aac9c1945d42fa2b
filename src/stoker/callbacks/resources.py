"""How busy the machine is, for the `system` part of each log row."""

import math
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, process_time

import psutil
import torch

_REFRESH_SECONDS = 1.0  # some of these readings take as long as many small steps
_MB = 2**20


class Gauges:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._since = monotonic(), process_time()
        self._read_at = -math.inf
        self._readings: dict[str, float] = {}

    def __call__(self) -> dict[str, float]:
        now = monotonic()
        if now - self._read_at >= _REFRESH_SECONDS:
            self._read_at, self._readings = now, self._read(now)
        return self._readings

    def _read(self, now: float) -> dict[str, float]:
        (then, used), self._since = self._since, (now, process_time())
        readings = {"cpu_percent": 100 * (self._since[1] - used) / max(now - then, 1e-9)}
        for name, read in _gauges(self._device).items():
            # Not every system tells, and each refuses in its own way: NVML, for a partitioned
            # GPU, with an error of its own class. A run must never end over a reading.
            with suppress(Exception):
                readings[name] = float(read())
        return readings


def _gauges(device: torch.device) -> dict[str, Callable[[], float]]:
    gauges: dict[str, Callable[[], float]] = {
        "memory_mb": lambda: psutil.Process().memory_info().rss / _MB,
        "cpu_mhz": lambda: psutil.cpu_freq().current,  # type: ignore[union-attr]
    }
    if device.type == "cuda":
        gauges["gpu_memory_mb"] = lambda: torch.cuda.max_memory_allocated(device) / _MB
        gauges["gpu_percent"] = lambda: torch.cuda.utilization(device)  # needs the extra `gpu`
    elif device.type == "mps":
        gauges["gpu_memory_mb"] = lambda: torch.mps.current_allocated_memory() / _MB
    return gauges
