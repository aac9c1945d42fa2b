"""How busy the machine is, for the `system` part of each log row."""

import math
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
        readings = {
            "cpu_percent": 100 * (self._since[1] - used) / max(now - then, 1e-9),
            "memory_mb": psutil.Process().memory_info().rss / _MB,
        }
        with suppress(AttributeError, NotImplementedError, OSError):  # not every system tells
            if frequency := psutil.cpu_freq():
                readings["cpu_mhz"] = frequency.current
        if self._device.type == "cuda":
            readings["gpu_memory_mb"] = torch.cuda.max_memory_allocated(self._device) / _MB
            with suppress(ModuleNotFoundError, RuntimeError):  # needs the extra `gpu`
                readings["gpu_percent"] = torch.cuda.utilization(self._device)
        elif self._device.type == "mps":
            readings["gpu_memory_mb"] = torch.mps.current_allocated_memory() / _MB
        return readings
