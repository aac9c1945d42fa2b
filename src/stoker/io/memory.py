"""How much of the host's memory is to be had."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Within the limits of a container or a Slurm job too."""
    free: int = psutil.virtual_memory().available
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition(":/")[2].strip())
        for group in (CGROUP / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # there is no limit
                used = int((group / "memory.stat").read_text().split()[1])  # less the file cache
                free = min(free, int((group / "memory.max").read_text()) - used)
    return free
