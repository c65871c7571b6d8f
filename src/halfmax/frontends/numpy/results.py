"""Memory for large results. Fresh pages can cost more than the kernel that fills them, so a loop gets its own back.

One freed result is kept, until a second has passed with no large call. Meanwhile the system may take its pages.
"""

import contextlib
import math
import mmap
import os
import resource
import sys
import threading
import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from halfmax.core.formats import Array

SMALLEST, LARGEST = 1 << 25, 1 << 30
"""In bytes. The C library reuses smaller blocks itself."""
SECONDS_KEPT = 1.0
MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # Builds of Python for old Linux lack the name.

_spare: deque[mmap.mmap] = deque(maxlen=1)
_watched: deque[weakref.ref[Array]] = deque(maxlen=2)
"""The latest results, whose pages become spare if they are freed while they are here."""
_expiry: threading.Timer | None = None


def large_result(shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None) -> Array:
    """An uninitialised dense array."""
    size = math.prod(shape) * dtype.itemsize
    if size >= SMALLEST:
        # Under a cap on the address space, pages count even while the system may take them.
        is_capped = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        if size <= LARGEST and not is_capped and not sys.is_finalizing():
            with contextlib.suppress(OSError, RuntimeError):  # No memory, no such advice or no thread: NumPy will try.
                return np.ndarray(shape, dtype, _lease(_take(size) or _fresh(size)), 0, strides)
        _let_go()
    return np.ndarray(shape, dtype, None, 0, strides)


def _take(size: int) -> mmap.mmap | None:
    try:
        pages = _spare.pop()
    except IndexError:
        return None
    return pages if len(pages) == size else None


def _fresh(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    pages.madvise(MADV_FREE)  # If the system refuses, let it be now.
    return pages


def _lease(pages: mmap.mmap) -> Array:
    """The base of a result and of all its views."""
    lease = np.frombuffer(pages, np.uint8)
    # One step of this iterator is the callback. A function in Python would swallow a Ctrl-C that came meanwhile.
    handing_back = zip(map(pages.madvise, [MADV_FREE]), map(_spare.append, [pages]), strict=True)
    _watched.append(weakref.ref(lease, partial(next, handing_back)))
    _restart_the_clock()
    return lease


def _restart_the_clock() -> None:
    global _expiry
    timer = threading.Timer(SECONDS_KEPT, _let_go)
    timer.daemon = True
    timer.start()
    earlier, _expiry = _expiry, timer
    if earlier:
        earlier.cancel()


def _let_go() -> None:
    _watched.clear()
    _spare.clear()


def _start_afresh() -> None:
    global _expiry
    _expiry = None  # Its thread is gone, and may have held its lock.
    _let_go()


os.register_at_fork(after_in_child=_start_afresh)
