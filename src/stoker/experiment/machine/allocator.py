"""Has glibc keep the memory that one step frees, for the next step to use.

Left alone it hands activations back to the kernel after every step, and a small convolutional
network then spends a fifth of its time on faulting the same pages in again.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_USUAL_BLOCK = 32 << 20  # the ceiling to which glibc itself raises the threshold as it runs
_LARGEST_BLOCK = 256 << 20  # an older glibc refuses this, and stays at the usual one
_MOST_KEPT = 1 << 30


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """On leaving, what was kept is given back. A user's own tuning is left as it is."""
    is_tuned = any(name.endswith(("_THRESHOLD_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _USUAL_BLOCK)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _USUAL_BLOCK)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_BLOCK)
        libc.malloc_trim(0)
