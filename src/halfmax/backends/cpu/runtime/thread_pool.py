"""The thread pool's Python side: how many threads there are, starting them, and starting afresh after a fork."""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
from typing import Any

from halfmax.backends.cpu import job
from halfmax.backends.cpu.jit.loader import function_address, keep_forever
from halfmax.backends.cpu.targets import current_target
from halfmax.core.arguments import as_integer

MAX_THREADS = 1024

_POINTER = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


class Pool:
    """Workers are started by the first job large enough to use them, and then live in native code."""

    def __init__(self) -> None:
        self._chosen: int | None = None
        self.seats: int
        """How many threads have scratch."""
        self.staffed: int
        """How many of the seats have a thread of the pool's own, the caller included."""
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
        if self.is_staffed:
            self.staff(threads)  # If memory runs out, the count stays as it was.
        self._chosen = threads

    def staff(self, threads: int | None = None) -> None:
        """Start any workers that are missing, and let NumPy's and JAX's jobs use them."""
        threads = self.make_room(threads or self.threads, start_workers=True)
        word_at(self.address + job.POOL_THREADS).value = threads
        self.is_staffed = True

    def make_room(self, threads: int, start_workers: bool) -> int:
        """Give this many threads their scratch, and return how many a job may use."""
        threads = min(threads, MAX_THREADS)
        word_at(self.address + job.POOL_JOIN).value = function_address(current_target(), "join")
        serve = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_int64)(function_address(current_target(), "serve"))
        with self._lock:
            while self.seats < threads:
                self._add_seat()
            # If a thread cannot start, its seat stays empty and the others take its tasks.
            with contextlib.suppress(RuntimeError):
                while start_workers and self.staffed < threads and not sys.is_finalizing():
                    # Counted first: if Ctrl-C interrupts the start, an empty seat is harmless but a shared one is not.
                    number, self.staffed = self.staffed, self.staffed + 1
                    threading.Thread(None, serve, f"halfmax-{number}", (self.address, number), daemon=True).start()
        return threads

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.address = permanent_memory(job.POOL_SEATS + MAX_THREADS * job.SEAT_BYTES)
        word_at(self.address + job.POOL_THREADS).value = 1
        self.seats, self.staffed, self.is_staffed = 0, 1, False
        self._add_seat()

    def _add_seat(self) -> None:
        seat, lock = self.address + job.POOL_SEATS + self.seats * job.SEAT_BYTES, _new_lock()
        _take_lock(lock, 1)
        word_at(seat + job.SEAT_LOCK).value = lock
        word_at(seat + job.SEAT_SCRATCH).value = permanent_memory(job.SCRATCH_BYTES)
        self.seats += 1


def word_at(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _default_threads() -> int:
    outermost_level = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(outermost_level) if outermost_level.isdecimal() else 0
    return min(usable_cores(), limit or MAX_THREADS)


def permanent_memory(size: int) -> int:
    """Zeroed pages, which cost nothing until touched."""
    pages = keep_forever(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


POOL = Pool()
