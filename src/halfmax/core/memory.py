"""Refusing work that cannot fit, before anything is allocated."""

import contextlib
import resource
from pathlib import Path

import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_memory(needed: int, what: str) -> None:
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # No container, or one whose limit is "max".
        available = min(available, int(_CONTAINER_LIMIT.read_text()))
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:  # As `ulimit -v` and batch schedulers set.
        available = min(available, max(address_space - psutil.Process().memory_info().vms, 0))
    if needed > available:
        raise MemoryError(f"{what} needs {needed >> 20:,} MiB of memory, but {available >> 20:,} MiB is available")
