"""The machine: which device to use, what to record about it, and the process-wide settings."""

import ctypes
import os
import platform
import subprocess
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil
import torch

from stoker.accel.kernels import processor
from stoker.config.schema import TrainingConfig
from stoker.distributed.launchers import has_own_gpus
from stoker.distributed.world import World
from stoker.engine import evaluate
from stoker.engine.gradients import NOT_DETERMINISTIC, is_about_determinism
from stoker.errors import ConfigError, TrainingError
from stoker.experiment.spinning import giving_way

# Left alone it hands activations back to the kernel after every step, and a small convolutional
# network then spends a fifth of its time on faulting the same pages in again.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_USUAL_BLOCK = 32 << 20  # the ceiling to which glibc itself raises the threshold as it runs
_LARGEST_BLOCK = 256 << 20  # an older glibc refuses this, and stays at the usual one
_MOST_KEPT = 1 << 30
# Blocks that are gathered and freed in turn leave holes in the heap, as large as the model in all.
_SPARING_BLOCK = 1 << 20


@contextmanager
def keeping_freed_memory(*, sparingly: bool = False) -> Iterator[None]:
    """On leaving, what was kept is given back. A user's own tuning is left as it is."""
    is_tuned = any(name.endswith(("_THRESHOLD_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _USUAL_BLOCK)
    libc.mallopt(_MMAP_THRESHOLD, _SPARING_BLOCK if sparingly else _LARGEST_BLOCK)
    libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _USUAL_BLOCK)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_BLOCK)
        libc.malloc_trim(0)


@contextmanager
def advising_on_memory(config: TrainingConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        files = {Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)}
        advice = _advice(config, evaluating=Path(evaluate.__file__) in files)
        raise TrainingError(f"the GPU ran out of memory {advice}") from error


def _advice(config: TrainingConfig, *, evaluating: bool) -> str:
    size = config.eval_batch_size if evaluating else config.micro_batch or config.batch_size
    if size == "auto" and not evaluating:  # which halves for the passes, so they are not at fault
        return "while updating the weights. Freeze some, or use an optimiser with less state."
    half = size // 2 if isinstance(size, int) else "N"
    if not half:
        return "on a single sample. Use a smaller model or smaller inputs, or precision=bf16."
    if evaluating:
        return f"while evaluating. Try eval_batch_size={half}."
    return f"in a step. Try micro_batch={half} or auto, which make each update in smaller pieces."


def choose_device(wanted: str, world: World, model: Any = None) -> torch.device:
    """`auto` leaves a live model on the accelerator that it is on."""
    held = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    if wanted == "auto" and world.size == 1 and held is not None and held.device.type != "cpu":
        return held.device
    has_mps = torch.backends.mps.is_available()
    if wanted == "auto":
        wanted = (
            "cuda" if torch.cuda.is_available() else "mps" if has_mps and world.size == 1 else "cpu"
        )
    device = torch.device(wanted)
    if device.type == "cpu":
        return device
    if device.type == "mps":
        if not has_mps or world.size > 1:
            raise ConfigError("device: mps needs an Apple GPU, and serves one process")
        return torch.device("mps", 0)
    first, count = device.index or 0, torch.cuda.device_count()
    if first + world.local_size <= count:
        return torch.device("cuda", first + world.local_rank)
    if first < count and has_own_gpus():
        return torch.device("cuda", first)
    raise ConfigError(
        f"device: {wanted} with {world.local_size} process(es) on this machine needs "
        f"{first + world.local_size} GPU(s), and torch sees {count}. Set device: cpu."
    )


def usable_cores() -> frozenset[int]:
    process = psutil.Process()
    is_bound = hasattr(process, "cpu_affinity")  # macOS binds no process to cores
    return frozenset(process.cpu_affinity() if is_bound else range(psutil.cpu_count() or 1))


def hardware(device: torch.device, world: World, threads: int) -> dict[str, Any]:
    """All of this can change the bits of a result."""
    found = {"device": device.type, "devices": world.size, "threads": threads, "cpu": processor()}
    return found | ({"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {})


@lru_cache(maxsize=1)
def git_commit(folder: Path, asked_at: float) -> str | None:
    """Git is asked once for all the runs of a command, which `asked_at` stands for."""
    if not any((place / ".git").exists() for place in (folder, *folder.parents)):
        return None
    try:
        command = ["git", "rev-parse", "--verify", "HEAD"]
        answer = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.stdout.strip() or None


@contextmanager
def running_on(device: torch.device, threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with (
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            torch.enable_grad(),
            giving_way(threads, usable_cores()),
        ):
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def deterministic_kernels(setting: bool | str, inexact: Callable[[str], None]) -> Iterator[None]:
    """Under `auto`, a kernel that has no deterministic form runs, and `inexact` hears of it."""
    if setting is False:
        inexact("deterministic is false")
        yield
        return
    enabled = torch._C._get_deterministic_algorithms()
    warn_only = torch._C._get_deterministic_algorithms_warn_only()
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    benchmark = torch.backends.cudnn.benchmark
    # torch.use_deterministic_algorithms would spend a second importing the compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=setting == "auto")
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    torch.backends.cudnn.benchmark = False
    try:
        with environment(CUBLAS_WORKSPACE_CONFIG=":4096:8"), _hearing_of_kernels(inexact):
            yield
    except RuntimeError as error:
        if isinstance(error, TrainingError) or not is_about_determinism(error):
            raise
        raise TrainingError(f"deterministic is true, but {_kernel(error)}") from error
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)
        torch._C._set_deterministic_fill_uninitialized_memory(fills)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def environment(**defaults: str) -> Iterator[None]:
    """Sets for a while those of the variables that the user has not."""
    added = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextmanager
def _hearing_of_kernels(inexact: Callable[[str], None]) -> Iterator[None]:
    with warnings.catch_warnings():
        show = warnings.showwarning

        def intercept(message: Any, *details: Any, **more: Any) -> None:
            if is_about_determinism(message):
                inexact(_kernel(message))
            else:
                show(message, *details, **more)

        warnings.showwarning = intercept
        warnings.filterwarnings("default", f".*({'|'.join(NOT_DETERMINISTIC)})")
        yield


def _kernel(message: object) -> str:
    return str(message).partition(". ")[0].partition(", but you set")[0]
