"""The process-wide generators that user code draws from, set from derived seeds."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch


class Generator(NamedTuple):
    seed: Callable[[int], object]
    draw: Callable[[], float]


# torch.manual_seed takes a hundred times as long as seeding the one generator that is needed.
HOST_GENERATORS = (
    Generator(torch.default_generator.manual_seed, lambda: torch.rand((), dtype=float).item()),  # type: ignore[call-overload]
    # The high half: torch takes the low one, and the same algorithm would give the same stream.
    Generator(lambda seed: np.random.seed(seed >> 32), np.random.random),
    Generator(random.seed, random.random),
)


def seed_host(seed: int) -> None:
    for generator in HOST_GENERATORS:
        generator.seed(seed)


def seeder(device: torch.device) -> Callable[[int], None]:
    """A function that seeds every generator that a step on this device may use."""
    if device.type == "cpu":
        return seed_host
    seed_device = device_seeder(device)

    def seed_all(seed: int) -> None:
        seed_host(seed)
        seed_device(seed)

    return seed_all


def device_seeder(device: torch.device) -> Callable[[int], object]:
    """For torch's generator on this device alone."""
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index].manual_seed
    return torch.mps.manual_seed if device.type == "mps" else torch.default_generator.manual_seed


@contextmanager
def borrowed_generators(device: torch.device | None = None) -> Iterator[None]:
    """Puts every generator back as it was."""
    accelerator = None if device is None or device.type == "cpu" else device
    backend = torch.get_device_module(accelerator) if accelerator else None
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    accelerated = backend.get_rng_state(device) if backend else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if backend:
            backend.set_rng_state(accelerated, device)
