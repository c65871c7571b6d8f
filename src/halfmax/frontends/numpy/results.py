"""Memory for large results. Fresh pages can cost more than the kernel that fills them, so a loop gets its own back.

One freed result is kept, until a second has passed with no large call. Meanwhile the system may take its pages.
"""

import contextlib
import math
import mmap
import os
import resource
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from halfmax.formats import Array

SMALLEST, LARGEST = 1 << 25, 1 << 30
"""In bytes. The C library reuses smaller blocks itself."""
SECONDS_KEPT = 1.0

_spare: deque[mmap.mmap] = deque(maxlen=1)
_expiry: threading.Timer | None = None


def large_result(shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None) -> Array:
    """An uninitialised dense array."""
    size = math.prod(shape) * dtype.itemsize
    # Under a cap on the address space, pages count even while the system may take them.
    if SMALLEST <= size <= LARGEST and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        with contextlib.suppress(OSError, RuntimeError):  # No memory or no thread: NumPy will try, and say why.
            pages = _take(size) or mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            _restart_the_clock()
            lease = np.frombuffer(pages, np.uint8)  # The base of the result and of all its views.
            weakref.finalize(lease, _keep, pages).atexit = False
            return np.ndarray(shape, dtype, lease, 0, strides)
    _spare.clear()
    return np.ndarray(shape, dtype, None, 0, strides)


def _take(size: int) -> mmap.mmap | None:
    try:
        pages = _spare.pop()
    except IndexError:
        return None
    return pages if len(pages) == size else None


def _keep(pages: mmap.mmap) -> None:
    with contextlib.suppress(OSError, AttributeError):  # Not every system and build of Python has this advice.
        pages.madvise(mmap.MADV_FREE)
    _spare.append(pages)
    if _expiry is None:  # Asked last, so that the clock cannot run out between the question and the keeping.
        _spare.clear()


def _restart_the_clock() -> None:
    global _expiry
    timer = threading.Timer(SECONDS_KEPT, _let_go)
    timer.daemon = True
    timer.start()
    earlier, _expiry = _expiry, timer
    if earlier:
        earlier.cancel()


def _let_go() -> None:
    global _expiry
    _expiry = None
    _spare.clear()


os.register_at_fork(after_in_child=_let_go)
