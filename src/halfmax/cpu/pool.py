"""The thread pool's Python side: how many threads there are, starting them, and starting afresh after a fork."""

import contextlib
import ctypes
import mmap
import os
import threading
from typing import Any

from halfmax.arguments import as_integer
from halfmax.cpu import job
from halfmax.cpu.loader import function_address, keep_forever
from halfmax.cpu.targets import current_target

MOST_THREADS = 1024

_POINTER = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


class Pool:
    """Workers are started by the first job large enough to use them, and then live in native code."""

    def __init__(self) -> None:
        self._chosen: int | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    @property
    def threads(self) -> int:
        return self._chosen or _default_threads()

    def set_threads(self, count: Any) -> None:
        threads = as_integer(count)
        if threads is None or not 1 <= threads <= MOST_THREADS:
            error = TypeError if threads is None else ValueError
            raise error(f"the number of threads is {count!r}; accepted: an integer from 1 to {MOST_THREADS}")
        with self._lock:
            self._chosen, self.is_staffed = threads, False

    def staff(self) -> None:
        """Start any workers that are missing, and let jobs use them."""
        serve = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_int64)(function_address(current_target(), "serve"))
        with self._lock:
            threads = self.threads
            # If the system refuses more threads, those that there are can do the work.
            with contextlib.suppress(RuntimeError):
                while self._seats < threads:
                    self._start_worker(serve)
            self._word(job.POOL_THREADS).value = min(threads, self._seats)
            self.is_staffed = True

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.address = _permanent_memory(job.POOL_SEATS + MOST_THREADS * job.SEAT_BYTES)
        self._word(job.POOL_THREADS).value = 1
        self._word(job.POOL_SEATS + job.SEAT_SCRATCH).value = _permanent_memory(job.SCRATCH_BYTES)
        self._seats, self.is_staffed = 1, False

    def _start_worker(self, serve: Any) -> None:
        number = self._seats
        seat, lock = job.POOL_SEATS + number * job.SEAT_BYTES, _new_lock()
        _take_lock(lock, 1)
        self._word(seat + job.SEAT_LOCK).value = lock
        self._word(seat + job.SEAT_SCRATCH).value = _permanent_memory(job.SCRATCH_BYTES)
        # Counted first: if Ctrl-C interrupts the start, an empty seat is harmless, but a shared one is not.
        self._seats += 1
        threading.Thread(target=serve, args=(self.address, number), name=f"halfmax-{number}", daemon=True).start()

    def _word(self, offset: int) -> ctypes.c_int64:
        return ctypes.c_int64.from_address(self.address + offset)


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    outermost_level = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(outermost_level) if outermost_level.isdecimal() else 0
    return min(cores, limit or MOST_THREADS)


def _permanent_memory(size: int) -> int:
    """Zeroed pages, which cost nothing until touched."""
    pages = keep_forever(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


POOL = Pool()
