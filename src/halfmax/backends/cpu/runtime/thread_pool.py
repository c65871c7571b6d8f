"""The thread pool's Python side: how many threads there are, starting them, and starting afresh after a fork."""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
from typing import Any

from halfmax.backends.cpu.jit.loader import function_address, keep_forever
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.runtime import layout
from halfmax.backends.cpu.runtime.interface import SCRATCH_BYTES
from halfmax.backends.cpu.targets import current_target
from halfmax.core.arguments import as_integer

MAX_THREADS = 1024

_POINTER = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


class Pool:
    """Workers start at the first call that is large enough to use them, and never return from native code."""

    allocated: int
    """How many threads have scratch. An OpenMP team uses that too."""
    running: int
    """How many of the pool's own threads exist, counting the caller."""
    is_started: bool

    def __init__(self) -> None:
        self._chosen: int | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    @property
    def threads(self) -> int:
        return self._chosen or _default_threads()

    def set_threads(self, count: Any) -> None:
        threads = as_integer(count)
        if threads is None or not 1 <= threads <= MAX_THREADS:
            error = TypeError if threads is None else ValueError
            raise error(f"the number of threads is {count!r}; accepted: an integer from 1 to {MAX_THREADS}")
        if self.is_started:
            self.start(threads)  # If memory runs out, the count stays as it was.
        self._chosen = threads

    def start(self, threads: int | None = None) -> None:
        """Start any workers that are missing, and let calls from NumPy and JAX use them."""
        word_at(self.address + layout.POOL_THREADS).value = self.grow(threads or self.threads, start_workers=True)
        self.is_started = True

    def grow(self, threads: int, start_workers: bool) -> int:
        """Allocate scratch for this many threads, and return how many a call may use."""
        threads = min(threads, MAX_THREADS)
        word_at(self.address + layout.POOL_TEAM_ENTRY).value = native_address("team_member")
        loop = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_int64)(native_address("worker_loop"))
        with self._lock:
            while self.allocated < threads:
                self._allocate_worker()
            # If a thread cannot start, the others steal its tasks.
            with contextlib.suppress(RuntimeError):
                while start_workers and self.running < threads and not sys.is_finalizing():
                    # Count it before starting it, so that after a Ctrl-C here no two threads get the same number.
                    number, self.running = self.running, self.running + 1
                    threading.Thread(None, loop, f"halfmax-{number}", (self.address, number), daemon=True).start()
        return threads

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.address = permanent_memory(layout.POOL_WORKERS + MAX_THREADS * layout.WORKER_BYTES)
        word_at(self.address + layout.POOL_THREADS).value = 1
        self.allocated, self.running, self.is_started = 0, 1, False
        self._allocate_worker()

    def _allocate_worker(self) -> None:
        worker, lock = self.address + layout.POOL_WORKERS + self.allocated * layout.WORKER_BYTES, _new_lock()
        _take_lock(lock, 1)  # The worker sleeps by taking it again, and is woken by a release.
        word_at(worker + layout.WORKER_LOCK).value = lock
        word_at(worker + layout.WORKER_SCRATCH).value = permanent_memory(SCRATCH_BYTES)
        self.allocated += 1


def native_address(name: str) -> int:
    """The address of one of the functions that `native` lists."""
    return function_address(Recipe("halfmax.backends.cpu.runtime.native.build", current_target()), name)


def word_at(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _default_threads() -> int:
    outermost_level = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(outermost_level) if outermost_level.isdecimal() else 0
    return min(usable_cores(), limit or MAX_THREADS)


def permanent_memory(size: int) -> int:
    """The address of zeroed pages that are never freed. They cost nothing until they are touched."""
    pages = keep_forever(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


POOL = Pool()
